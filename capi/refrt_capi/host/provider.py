"""A plugin as one of a session's providers."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from refrt import _forks
from refrt.errors import InvalidInputError, ProviderError, listed, quoted
from refrt.providers import ep_context
from refrt.providers.context import RunContext
from refrt.providers.protocol import Claim, GraphContext, Partition, Program, Provider, ProviderSettings
from refrt.providers.streams import Stream
from refrt.values.device import HOST, Memory
from refrt_capi.abi.table import CONSTANTS
from refrt_capi.api.devices import EpDevice, HardwareType, device_memory
from refrt_capi.api.views import ModelView, whole_graph
from refrt_capi.host import registry
from refrt_capi.host.claims import PluginClaim
from refrt_capi.host.compiling import COMPATIBILITY_KEY, CONTEXT_KEYS, CompiledProgram, Saved, Staging, compile_together
from refrt_capi.host.ep import Ep, option_prefix
from refrt_capi.host.library import Library
from refrt_capi.host.negotiation import negotiate
from refrt_capi.host.programs import KernelProgram, Prepared
from refrt_capi.host.runs import graph_capture, start_run

HARDWARE, _STREAMS = "refrt.hardware", "refrt.streams"
_MAX_STREAMS = 64


def create_provider(argument: str, settings: ProviderSettings) -> "PluginProvider":
    """The provider "plugin:`argument`". Packages find this through the entry point; users need not call it."""
    options = {str(key): str(value) for key, value in settings.options.items()}
    for key in options:
        if key.startswith("refrt.") and key not in (HARDWARE, _STREAMS):
            raise InvalidInputError(f"the host has no option {quoted(key)}; it has {listed((HARDWARE, _STREAMS))}.")
        if key in CONTEXT_KEYS:
            raise InvalidInputError(f"{quoted(key)} is the session's to set.\nGive it an EpContextDumpConfig instead.")
    if settings.strict:  # Some plugins then take nodes that they would rather leave to the CPU.
        options.setdefault("session.disable_cpu_ep_fallback", "1")
    if settings.semantics.double:
        raise InvalidInputError('a plugin computes in the model\'s own types.\nLeave out precision="float64".')
    with registry.lock:
        library, devices = registry.find(argument, options.pop(HARDWARE, None))
        streams = _stream_count(library, devices[0], options.pop(_STREAMS, None))
        provider = PluginProvider(library, devices, session_config(devices, options), streams)
        registry.attach(library, provider)
    return provider


def session_config(devices: Sequence[EpDevice], options: Mapping[str, str]) -> dict[str, str]:
    """A plugin finds its options among the session's config entries, after the devices' defaults."""
    prefix = option_prefix(devices[0].ep_name)
    defaults = {key: value for device in reversed(devices) for key, value in device.ep_options.items()}
    return {k if k.startswith(("ep.", "session.")) else prefix + k: v for k, v in (defaults | dict(options)).items()}


def _stream_count(library: Library, device: EpDevice, asked: str | None) -> int:
    if asked is None:
        return int(library.has_streams(device))
    if asked not in map(str, range(_MAX_STREAMS + 1)):
        raise InvalidInputError(f"{_STREAMS} is a number from 0 to {_MAX_STREAMS}, not {quoted(asked)}.")
    if int(asked) and not library.has_streams(device):
        raise InvalidInputError(f"{quoted(device.ep_name)} has no streams.\nLeave out the option {_STREAMS}.")
    return int(asked)


@dataclass
class _Offer:
    """One graph that the plugin was shown, and the partitions of it that are to be compiled together."""

    claim: PluginClaim
    programs: list[CompiledProgram] = field(default_factory=list)
    awaited: int = 0
    """The claimed nodes that placement has yet to hand in."""


class PluginProvider(Provider):
    needs_shapes = rewrites = takes_run_options = True

    def __init__(self, library: Library, devices: Sequence[EpDevice], config: Mapping[str, str], streams: int) -> None:
        self.name = f"plugin:{devices[0].ep_name}"
        self.accelerator = devices[0].device.type != HardwareType.CPU or device_memory(devices[0]) is not None
        self.stream_count = streams
        self._library, self._devices, self._config = library, devices, config
        self._releases = contextlib.ExitStack()
        self._releases.callback(registry.detach, library, self)
        self._prepared: dict[ir.Model, Prepared] = {}
        self._offers: dict[ir.Graph, _Offer] = {}
        self._runs: dict[RunContext, contextlib.ExitStack] = {}
        self._staging: Staging | None = None
        self._first_staging: Staging | None = None

    @_forks.cached_property
    def ep(self) -> Ep:
        """It is made late, because it must be told at the start if its work will be saved."""
        self._first_staging = self._staging
        ep = Ep(self._library, self._devices, {**self._config, **(self._staging.config if self._staging else {})})
        self._releases.callback(ep.close)
        self._releases.callback(self._release_plans)
        self.stream_count *= ep.memory is not None
        self.recorder = graph_capture(ep)
        return ep

    @_forks.cached_property
    def memory(self) -> Memory:
        return (device_memory(self._devices[0]) and self.ep.memory) or HOST

    def claim(self, nodes: Sequence[ir.Node], context: GraphContext) -> Claim:
        self.ep.check_open()
        if context.model not in self._prepared:
            self._release_dropped_plans()
            self._check_compatibility(context.model)
            self._prepared[context.model] = Prepared(self.ep, ModelView(context.model, context.path))
        claim = negotiate(self.ep, self._prepared[context.model].model, context.graph, nodes, self.stream_count > 1)
        self._offers[context.graph] = _Offer(claim, awaited=len(claim.drops_constants))
        return claim

    def compile(self, partition: Partition) -> Program:
        prepared, offer = self._prepared[partition.context.model], self._offers[partition.context.graph]
        first = partition.nodes[0]
        if first in offer.claim.kernels:
            return KernelProgram(prepared, partition, *offer.claim.kernels[first])
        program = CompiledProgram(prepared, partition, offer.claim.drops_constants[first], self._save)
        offer.programs.append(program)
        offer.awaited -= len(partition.nodes)
        if not offer.awaited:  # Partitions may share a context, so the plugin must get them all at once.
            batch, offer.programs = offer.programs, []
            infos, nodes = compile_together(prepared, batch)
            if self._first_staging is not None:
                self._first_staging.add(self.ep, batch, nodes)
            for compiled, info in zip(batch, infos, strict=True):
                compiled.info = info
        return program

    def _release_dropped_plans(self) -> None:
        """A session plans one model at a time, and keeps only so many plans."""
        self._offers.clear()
        for model, prepared in list(self._prepared.items()):
            if prepared.unstarted or not prepared.programs:  # Its planning has failed, or its plan has gone.
                self._prepared.pop(model).close()

    def _release_plans(self) -> None:
        self._offers.clear()
        while self._prepared:
            self._prepared.popitem()[1].close()

    def _check_compatibility(self, model: ir.Model) -> None:
        information = model.metadata_props.get(COMPATIBILITY_KEY.format(self.ep.name))
        if not information or not any(map(ep_context.is_context_node, model.graph.all_nodes())):
            return
        if self.ep.compatibility(information) == CONSTANTS["OrtCompiledModelCompatibility_EP_UNSUPPORTED"]:
            raise ProviderError(
                f"{quoted(self.ep.name)} cannot use this compiled model, which is for {quoted(information)}.\n"
                "Compile the original model again."
            )

    def prepare_to_save(self, file_name: str, embed: bool) -> None:
        if self._staging is None or self._staging.request != (file_name, embed):
            self._staging = Staging(file_name, embed)
            self._releases.callback(self._staging.close)

    def _save(self, program: CompiledProgram) -> Saved | None:
        staging = self._staging
        if staging is not None and program not in staging.seen:
            self._compile_again(program.prepared, staging)
        return staging.saved(program) if staging else None

    def _compile_again(self, prepared: Prepared, staging: Staging) -> None:
        """The session's `OrtEp` was not asked for a context like this, so another one makes it."""
        batches = defaultdict(list)
        for program in prepared.programs:
            if isinstance(program, CompiledProgram):
                batches[program.partition.context.graph].append(program)
        ep = Ep(self._library, self._devices, {**self._config, **staging.config})
        with contextlib.closing(ep), contextlib.closing(Prepared(ep, prepared.model)) as again:
            for graph, programs in batches.items():
                ep.capability(whole_graph(prepared.model, graph))  # A plugin may prepare there for its Compile.
                staging.add(ep, programs, compile_together(again, programs)[1])

    def create_stream(self) -> Stream:
        self.ep.check_open()
        return self.ep.create_stream()

    def on_planned(self, model: ir.Model) -> None:
        if model in self._prepared:
            self._prepared[model].start()
        self.ep.end_initialization()

    def set_dynamic_options(self, options: Mapping[str, str]) -> bool:
        return self.ep.set_dynamic_options(options)

    def on_run_start(self, context: RunContext) -> None:
        self._runs[context] = start_run(self.ep, context, self.recorder is not None)

    def on_run_end(self, context: RunContext) -> None:
        self._runs.pop(context).close()

    def close(self) -> None:
        self._releases.close()
