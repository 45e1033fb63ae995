"""A plugin inside the real onnxruntime, to tell a fault of the plugin from one of its host."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refrt.errors import InvalidInputError, ProviderError, quoted
from refrt_capi.host.library import registration_name
from refrt_conformance.backends.base import Declined, Model, Settings, as_path_or_bytes
from refrt_conformance.backends.ort import OnnxRuntime
from refrt_conformance.backends.plugin_names import IN_ONNXRUNTIME, split_devices, split_options
from refrt_conformance.results import without_sources

_FATAL = 4
_COPIES = ("MemcpyFromHost", "MemcpyToHost")
_SESSION_KEYS = ("ep.", "session.")


@dataclass(frozen=True)
class Registration:
    """What onnxruntime is told about a plugin."""

    path: str
    name: str
    numbers: list[int]
    """Which of the library's devices to use."""
    options: dict[str, str]
    entries: dict[str, str]
    """The session's config entries."""

    @staticmethod
    def of(backend: str) -> "Registration":
        argument, given = split_options(backend.removeprefix(IN_ONNXRUNTIME))
        for key in given:
            if key.startswith("refrt."):
                raise InvalidInputError(f"{quoted(key)} is an option of refrt's host.\nLeave it out for onnxruntime.")
        entries = {key: value for key, value in given.items() if key.startswith(_SESSION_KEYS)}
        options = {key: value for key, value in given.items() if key not in entries}
        file, numbers = split_devices(argument)
        path = Path(os.path.abspath(os.path.expanduser(file)))
        return Registration(str(path), registration_name(path), numbers, options, entries)


class PluginInOnnxRuntime(OnnxRuntime):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._plugin = plugin = Registration.of(name)
        offered = self._offered() or self._register()  # Several backends of one process may share a library.
        if max(plugin.numbers) >= len(offered):
            raise ProviderError(
                f"{quoted(plugin.path)} has no device {max(plugin.numbers)} under onnxruntime: it offers "
                f"{len(offered)} on this machine, counted from 0."
            )
        self._devices = [offered[number] for number in plugin.numbers]
        self._provider = self._devices[0].ep_name

    def _register(self) -> list[Any]:
        path = self._plugin.path
        if not os.path.isfile(path):
            raise ProviderError(f"there is no plugin library {quoted(path)}.\nWrite {IN_ONNXRUNTIME}PATH.")
        try:
            self._ort.register_execution_provider_library(self._plugin.name, path)
        except Exception as error:
            raise ProviderError(f"onnxruntime cannot load {quoted(path)}: {without_sources(str(error))}") from error
        return self._offered()

    def _offered(self) -> list[Any]:
        devices = self._ort.get_ep_devices()
        return [device for device in devices if device.ep_metadata.get("library_path") == self._plugin.path]

    def _session(self, model: Model, settings: Settings, log_level: int = _FATAL) -> Any:
        options = self._ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = log_level, 1
        if not settings.optimize:
            options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for key, value in {**self._plugin.entries, "session.record_ep_graph_assignment_info": "1"}.items():
            options.add_session_config_entry(key, value)
        options.add_provider_for_devices(self._devices, self._plugin.options)
        return self._ort.InferenceSession(
            as_path_or_bytes(model), options, disabled_optimizers=set(settings.disabled), enable_fallback=False
        )

    def check_placement(self, session: Any, fallback: bool) -> None:
        """onnxruntime lists a provider that got no node, and folds constants on its CPU provider, without a word."""
        placed = [
            (part.ep_name, node)
            for part in session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
            if node.op_type not in _COPIES
        ]
        elsewhere = [(provider, node) for provider, node in placed if provider != self._provider]
        if not placed:
            raise Declined("no node is left to run once constants are folded")
        if elsewhere and (not fallback or len(elsewhere) == len(placed)):
            provider, node = elsewhere[0]
            raise Declined(f"node {quoted(node.name)} ({node.op_type}) runs on {provider}")
