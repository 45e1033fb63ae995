"""What `refrt ep info` shows of a library."""

import contextlib
from typing import Any

from refrt.errors import RefrtError
from refrt_capi.abi.native import Native
from refrt_capi.api.devices import EpDevice, memories
from refrt_capi.check.subject import Subject
from refrt_capi.host import registry
from refrt_capi.host.ep import Ep
from refrt_capi.host.library import Library, is_stream_aware
from refrt_capi.host.provider import HARDWARE, session_config


def describe(subject: Subject) -> dict[str, Any]:
    options = dict(subject.options)
    library = registry.library_for(subject.argument, options.pop(HARDWARE, None))
    return {
        "library": str(library.path),
        "api_versions": list(library.api_versions),
        "hardware": [str(device) for device in library.hardware],
        "factories": [_factory(factory) for factory in library.factories],
        "devices": [_device(library, device, options) for device in library.devices],
    }


def _factory(factory: Native) -> dict[str, Any]:
    return {
        "name": factory.text("GetName"),
        "vendor": factory.text("GetVendor"),
        "version": factory.text("GetVersion"),
        "api_version": factory.version,
        "stream_aware": is_stream_aware(factory),
        "functions": factory.functions(),
    }


def _device(library: Library, device: EpDevice, options: dict[str, str]) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "index": device.index,
        "provider": device.ep_name,
        "hardware": str(device.device),
        "metadata": device.ep_metadata,
        "options": device.ep_options,
        "memory": [{"name": info.name, "on_host": info.device.on_host} for info in memories(device)],
        "streams": library.has_streams(device),
    }
    try:
        with contextlib.closing(Ep(library, [device], session_config([device], options))) as ep:
            kernels = ep.registry.kernels if ep.registry else {}
            operators = sorted(f"{domain}::{name}" if domain else name for domain, name in kernels)
            return facts | {
                "compiles": ep.native.has("Compile"),
                "kernels": operators,
                "functions": ep.native.functions(),
            }
    except RefrtError as error:
        return facts | {"error": str(error)}
