"""Turns a plugin's answer to `GetCapability` into groups of nodes that the host can give it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from refrt.errors import quoted
from refrt.model import graphs
from refrt.model.types import type_string
from refrt.providers.protocol import Claim
from refrt.session.planning.placement import cut
from refrt.values import dtypes
from refrt.values.dtypes import DType
from refrt_capi.abi import trace
from refrt_capi.api import containers, values
from refrt_capi.api.kernels import EpGraphSupportInfo, Fusion, KernelDef
from refrt_capi.api.views import Node, values_read


class PluginClaim(Claim):
    def __init__(self, offered: Sequence[ir.Node], support: EpGraphSupportInfo, on_device: bool, split: bool) -> None:
        """With `split`, a group is cut at its forks and joins, so that its branches can run on different streams."""
        super().__init__()
        self.kernels: dict[ir.Node, tuple[Node, KernelDef]] = {}
        self.drops_constants: dict[ir.Node, bool] = {}
        """For each node that is to be compiled."""
        self._on_device = on_device
        self._free = {node: position for position, node in enumerate(offered)}
        _report_cycles(support.fusions)
        for fusion in support.fusions:
            self._add_fusion(fusion, split)
        for view in support.singles:
            self._add_single(view, support.kernel_for(view))
        for node in self._free:
            if support.registry is not None and graphs.subgraphs(node):
                self.declined.setdefault(node, "the host runs control flow, and offers its bodies")
            else:
                self.declined.setdefault(node, "the plugin does not claim it")

    @property
    def nodes(self) -> set[ir.Node]:
        return {*self.kernels, *self.drops_constants}

    def _add_fusion(self, fusion: Fusion, split: bool) -> None:
        wanted = {view.node for view in fusion.nodes if view.node in self._free}
        group = self._with_passable_border(sorted(wanted, key=self._free.__getitem__))
        if group:
            self.groups += _chains(group) if split else [group]
        for node in group:
            self.drops_constants[node] = fusion.drop_constants
            del self._free[node]

    def _add_single(self, view: Node, kernel: KernelDef | None) -> None:
        node = view.node
        if node not in self._free or graphs.subgraphs(node):
            return
        if kernel is None:
            trace.violation(f"GetCapability added a single {graphs.operator_name(node)} for which it has no kernel")
            self.declined[node] = "the plugin claims it, but its registry has no kernel for it"
        elif self._with_passable_border([node]):
            self.groups.append([node])
            self.kernels[node] = view, kernel
            del self._free[node]

    def _with_passable_border(self, group: list[ir.Node]) -> list[ir.Node]:
        """The group, less the nodes that would need a value to cross the C boundary that cannot."""
        while True:
            inside = set(group)
            refused = {node: reason for node in group if (reason := self._obstacle(node, inside))}
            if not refused:
                return group
            self.declined |= refused
            group = [node for node in group if node not in refused]

    def _obstacle(self, node: ir.Node, inside: set[ir.Node]) -> str | None:
        entering = [v for v in values_read([node]) if v.producer() not in inside and v.type is not None]
        leaving = [v for v in node.outputs if v.is_graph_output() or any(use.node not in inside for use in v.uses())]
        for value in entering:
            dtype = graphs.dtype_of(value) if self._on_device else containers.content_dtype(value.type)
            if not self._can_hold(dtype):
                return f"{quoted(value.name)} would pass to the plugin, but its type is {type_string(value.type)}"
        for value in leaving:
            if not self._can_hold(graphs.dtype_of(value)):
                return f"{quoted(value.name)} would come from the plugin, but its type is {type_string(value.type)}"
        return None

    def _can_hold(self, dtype: DType | None) -> bool:
        return dtype is not None and values.can_cross(dtype) and not (self._on_device and dtype == dtypes.STRING)


def _report_cycles(fusions: Sequence[Fusion]) -> None:
    """refrt cuts such a group into pieces, but onnxruntime drops the whole claim or fails to load."""
    owners = {view.node: number for number, fusion in reversed([*enumerate(fusions)]) for view in fusion.nodes}
    if len(owners) < 2 or (graph := next(iter(owners)).graph) is None:
        return
    groups: dict[int | ir.Node, list[ir.Node]] = defaultdict(list)
    for node in graph:
        groups[owners.get(node, node)].append(node)
    if max(Counter(number for number, _ in cut(graph, [*groups.values()])).values()) > 1:
        trace.violation(
            "GetCapability fused nodes between which a path leads through other nodes, which makes a cycle; "
            "onnxruntime refuses that"
        )


def _chains(group: Sequence[ir.Node]) -> list[list[ir.Node]]:
    """The sorted nodes in runs without forks or joins."""
    inside = set(group)
    sources = {node: {value.producer() for value in graphs.operands(node)} & inside for node in group}
    readers: dict[ir.Node | None, int] = defaultdict(int)
    for source in (source for found in sources.values() for source in found):
        readers[source] += 1
    result: list[list[ir.Node]] = []
    chain_of: dict[ir.Node | None, list[ir.Node]] = {}
    for node in group:
        source = next(iter(sources[node]), None)
        if len(sources[node]) == 1 and readers[source] == 1:
            chain_of[node] = chain_of[source]
        else:
            result.append(chain_of.setdefault(node, []))
        chain_of[node].append(node)
    return result
