"""The modules that stand in for onnxruntime's under `refrt exec`, and the way to the real ones."""

import functools
import importlib
import os
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from refrt import _forks
from refrt.compat._environment import API_VERSION
from refrt.compat._exec import journal
from refrt.errors import ProviderError

_API, _STATE = "refrt.compat", "refrt.compat.capi.onnxruntime_pybind11_state"
# For each module of onnxruntime, those of refrt whose public names it has.
_SERVED = {
    "onnxruntime": (_API,),
    "onnxruntime.capi": (),
    "onnxruntime.capi._pybind_state": (_API, _STATE),
    "onnxruntime.capi.onnxruntime_inference_collection": (_API,),
    "onnxruntime.capi.onnxruntime_pybind11_state": (_API, _STATE),
    "onnxruntime.transformers": (),
    "onnxruntime.transformers.io_binding_helper": ("refrt.compat.transformers.io_binding_helper",),
}
_PACKAGES = {name.rpartition(".")[0] for name in _SERVED}
_swapping = _forks.lock()


def find_spec(name: str) -> ModuleSpec | None:
    """Tools such as `onnxruntime.quantization` are left to the real package's files, where it is installed."""
    real = PathFinder.find_spec("onnxruntime")
    folders = list(real.submodule_search_locations or ()) if real is not None else []
    if name not in _SERVED or (name == "onnxruntime.transformers" and PathFinder.find_spec(name, folders)):
        return None
    spec = ModuleSpec(name, _Loader(), origin=sys.modules[_API].__file__)
    spec.has_location = True
    if name in _PACKAGES:
        spec.submodule_search_locations = (folders or _stub_package()) if name == "onnxruntime" else []
    return spec


def _stub_package() -> list[str]:
    """Clients such as onnxruntime-genai look for the library in the package's folder."""
    library = journal.settings().get("library")
    return [str(Path(library).parent.parent)] if library else []


def find_distributions() -> list[Distribution]:
    return [] if PathFinder.find_spec("onnxruntime") else [_Distribution()]


class _Distribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {API_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Loader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        for source in map(importlib.import_module, _SERVED[module.__name__]):
            vars(module).update({name: getattr(source, name) for name in source.__all__ if name != "capi"})
        if module.__name__ == "onnxruntime":
            vars(module)["__getattr__"] = _explain_absence
            journal.note("import")
            for name in _SERVED:
                if name.startswith("onnxruntime.capi."):
                    importlib.import_module(name)


def _explain_absence(name: str) -> NoReturn:
    raise AttributeError(f"module 'onnxruntime' has no attribute {name!r} under `refrt exec`, where it is refrt.compat")


@functools.cache
def real_onnxruntime() -> ModuleType:
    """The installed onnxruntime, for use as an oracle, also in a program that `refrt exec` runs."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    journal.note("oracle")  # So that `refrt exec` does not warn of it.
    with _swapping:
        finders = journal.import_hooks()
        stand_ins = _unload() if finders else {}
        for finder in finders:
            sys.meta_path.remove(finder)
        try:
            return importlib.import_module("onnxruntime")
        except ImportError as error:
            raise ProviderError(f"onnxruntime cannot be imported: {error}.\nRun `pip install onnxruntime`.") from error
        finally:
            sys.meta_path[:0] = finders
            if finders:
                _unload()
                sys.modules.update(stand_ins)


def _unload() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "onnxruntime"}
