"""`OrtEp`: refrt's part in one session of the host's."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from refrt.errors import InvalidInputError, ProviderError, listed, quoted, suggestion
from refrt.model import graphs
from refrt.providers.protocol import Claim
from refrt.providers.registry import create_provider
from refrt.session.options import Options, parse_option
from refrt.session.planning.resources import SessionResources
from refrt_capi.abi import c, handles, table
from refrt_capi.abi.slots import Exported, slot_of
from refrt_capi.host.ep import option_prefix
from refrt_capi.plugin.claims import choose
from refrt_capi.plugin.devices import EpTarget
from refrt_capi.plugin.fused import NodeComputeInfo
from refrt_capi.plugin.reading import HostGraph
from refrt_capi.plugin.tensors import Constants

_AS_IN_LOAD = ("threads", "optimization", "disabled_passes", "memory_limit", "kernel_cache_size")
_TAKE_ALL, _NO_FALLBACK = "take_all", "session.disable_cpu_ep_fallback"
_INFO = table.CONSTANTS["ORT_LOGGING_LEVEL_INFO"]


class Ep(Exported):
    struct = "OrtEp"

    def __init__(self, name: str, target: EpTarget, config: Mapping[str, str], logger: int) -> None:
        """`config` has the session's config entries, among which are the provider's options."""
        super().__init__(target.host)
        self.name, self.target, self._logger = name, target, logger
        prefix = option_prefix(name)
        given = {key.removeprefix(prefix): value for key, value in config.items() if key.startswith(prefix)}
        options = _checked_options(given, target)
        self._take_all = _switch(given, _TAKE_ALL) or config.get(_NO_FALLBACK) == "1"
        self._resources = resources = SessionResources(options, options.settings(), None, None)
        for provider, own in options.provider_list():
            resources.providers.append(create_provider(provider, dataclasses.replace(resources.settings, options=own)))
        resources.providers[0].stream_count = 0  # The host owns the streams, and gives one to each call.
        self.kernels = target.new_kernel_registry(name)

    def claim(self, graph: int, support: int) -> None:
        host = self.target.host
        shown = HostGraph(host, graph, Constants(host))
        fusion = c.ffi.new(c.struct_type("OrtNodeFusionOptions"), (table.API_VERSION, True))  # It drops its weights.
        with shown.owned:
            claim = choose(shown, self._resources.providers[0], self._take_all)
            self._explain(claim)
            for group in claim.groups:
                nodes = [shown.handles[node] for node in group]
                host.EpGraphSupportInfo_AddNodesToFuse(support, nodes, len(nodes), c.address_of(fusion))

    def _explain(self, claim: Claim) -> None:
        host = self.target.host
        if host.Logger_GetLoggingSeverityLevel(self._logger) > _INFO:
            return
        taken = sum(map(len, claim.groups))
        reasons = Counter((graphs.operator_name(node), reason) for node, reason in claim.declined.items())
        lines = [f"{self.name} takes {taken} of {taken + len(claim.declined)} nodes. Partitions: {len(claim.groups)}."]
        lines += [f"{self.name} leaves {count} {operator}: {why}" for (operator, why), count in reasons.items()]
        for line in lines:
            with c.strings(line, "refrt", "GetCapability") as (message, file, function):
                host.Logger_LogMessage(self._logger, _INFO, message, file, 0, function)

    def compile(self, partitions: Iterable[tuple[int, int]]) -> list[NodeComputeInfo]:
        """Each is a graph, and the fused node that stands for it."""
        constants = Constants(self.target.host)
        with contextlib.ExitStack() as on_failure:
            models = []
            for graph, fused in partitions:
                models.append(HostGraph(self.target.host, graph, constants).owned)
                on_failure.push(models[-1])
                self._check_border(models[-1].model.graph, fused)
            constants.move_out()
            nodes = [NodeComputeInfo(owned, self._resources, self.target) for owned in models]
            on_failure.pop_all()
        return nodes

    def _check_border(self, graph: ir.Graph, fused: int) -> None:
        """A run gives operands by their positions in the fused node."""
        host = self.target.host
        for side, values in (("Inputs", graph.inputs), ("Outputs", graph.outputs)):
            names = [c.read_text(host.GetValueInfoName(info)) for info in host.listed("Node", side, fused)]
            if names != [value.name for value in values]:
                raise ProviderError(f"the host's fused node has other {side.lower()} than its graph: {listed(names)}.")

    def on_release(self) -> None:
        if self.kernels:
            self.target.host.ReleaseKernelRegistry(self.kernels)
        self._resources.release()


def _checked_options(given: Mapping[str, str], target: EpTarget) -> Options:
    known = [*_AS_IN_LOAD, _TAKE_ALL, *target.options]
    for name in given:
        if name not in known:
            raise InvalidInputError(
                f"the plugin has no option {quoted(name)}.{suggestion(name, known)}\nIt has {listed(known)}."
            )
    own = {name: text for name, text in given.items() if name in target.options}
    shared = {name: parse_option(name, text) for name, text in given.items() if name in _AS_IN_LOAD}
    return Options.of(shared | {"providers": [(target.provider, own)]})


def _switch(given: Mapping[str, str], name: str) -> bool:
    if given.get(name, "0") not in ("0", "1"):
        raise InvalidInputError(f'the option {name} is "0" or "1", not {quoted(given[name])}.')
    return given.get(name) == "1"


@slot_of("OrtEp")
def GetName(ep: Ep) -> str:
    return ep.name


@slot_of("OrtEp")
def GetCapability(ep: Ep, graph: int, support: int) -> None:
    ep.claim(graph, support)


@slot_of("OrtEp")
def Compile(ep: Ep, graphs: c.Pointer, fused: c.Pointer, count: int, infos: c.Pointer, contexts: c.Pointer) -> None:
    for position, node in enumerate(ep.compile(zip(graphs[0:count], fused[0:count], strict=True))):
        infos[position] = node.give().handle


@slot_of("OrtEp")
def ReleaseNodeComputeInfos(ep: Ep, infos: c.Pointer, count: int) -> None:
    for info in infos[0:count]:
        handles.release(info, NodeComputeInfo, "OrtEp.ReleaseNodeComputeInfos")


@slot_of("OrtEp")
def GetKernelRegistry(ep: Ep) -> int:
    return ep.kernels


@slot_of("OrtEp")
def IsConcurrentRunSupported(ep: Ep) -> bool:
    return True
