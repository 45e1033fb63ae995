"""Gives each node to the first provider that claims it, and cuts the claims into partitions without cycles."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from refrt.errors import UnsupportedError, quoted
from refrt.model import graphs
from refrt.providers.ep_context import is_context_node, source_of
from refrt.providers.protocol import GraphContext, Partition, Provider


@dataclass(frozen=True)
class ExecutionProviderDecline:
    """Why a provider did not take a node."""

    node: str
    operator: str
    provider: str
    reason: str


@dataclass(frozen=True)
class NodePlacement:
    """Who runs a node, and who declined it before."""

    node: str
    operator: str
    provider: str
    partition: int
    """Nodes of one graph with the same number run as one step."""
    declines: tuple[ExecutionProviderDecline, ...]


def place(
    context: GraphContext, providers: Sequence[Provider]
) -> tuple[list[tuple[Provider, Partition]], list[NodePlacement]]:
    """The graph's partitions in an order in which they can run, and a record of each node."""
    left = list(context.graph)
    taken: set[ir.Node] = set()
    groups: list[tuple[Provider, list[ir.Node]]] = []
    declines: dict[ir.Node, list[ExecutionProviderDecline]] = defaultdict(list)
    for provider in providers:
        if not left:
            break
        claim = provider.claim(left, context)
        groups += [(provider, group) for group in claim.groups]
        taken.update(node for group in claim.groups for node in group)
        left = [node for node in context.graph if node not in taken]  # The provider may have rewritten its share.
        for node in left:
            reason = claim.declined.get(node, "not claimed")
            declines[node].append(ExecutionProviderDecline(*_names(node), provider.name, reason))
    if left:
        raise _unsupported(left, declines[left[0]])
    partitions, records = [], []
    for number, (group, nodes) in enumerate(cut(context.graph, [nodes for _, nodes in groups])):
        provider = groups[group][0]
        partitions.append((provider, _partition(nodes, context)))
        records += [NodePlacement(*_names(node), provider.name, number, tuple(declines[node])) for node in nodes]
    return partitions, records


def cut(graph: ir.Graph, groups: list[list[ir.Node]]) -> Iterator[tuple[int, list[ir.Node]]]:
    """The groups, which hold each node once, in pieces that can run one after another, each with its group's number."""
    return _with_weights_late(list(_schedule(list(graph), groups)))


def _partition(nodes: Sequence[ir.Node], context: GraphContext) -> Partition:
    produced = [value for node in nodes for value in node.outputs]
    inside = {*nodes, *(inner for n in nodes for body in graphs.subgraphs(n).values() for inner in body.all_nodes())}
    known = set(produced)
    read = dict.fromkeys(value for node in nodes for value in graphs.operands(node))
    inputs = [value for value in read if value not in known and value.const_value is None]
    outputs = [v for v in produced if v.is_graph_output() or any(use.node not in inside for use in v.uses())]
    return Partition(tuple(nodes), tuple(inputs), tuple(outputs), context)


def _names(node: ir.Node) -> tuple[str, str]:
    return graphs.node_name(node), graphs.operator_name(node)


def _unsupported(nodes: list[ir.Node], declines: list[ExecutionProviderDecline]) -> UnsupportedError:
    if is_context_node(nodes[0]):
        return _unrestorable(nodes[0], declines)
    lines = [f"{graphs.describe_node(nodes[0])}: {declines[-1].reason}"]
    lines.append(f"Providers tried: {', '.join(decline.provider for decline in declines)}.")
    if others := sorted({graphs.operator_name(node) for node in nodes} - {graphs.operator_name(nodes[0])}):
        lines.append(f"Also without a provider: {', '.join(map(quoted, others[:8]))}.")
    return UnsupportedError("\n".join(lines))


def _unrestorable(node: ir.Node, declines: list[ExecutionProviderDecline]) -> UnsupportedError:
    reasons = "".join(f"{item.provider}: {item.reason}\n" for item in declines if item.provider != "reference")
    return UnsupportedError(
        f"{graphs.describe_node(node)} was compiled by {quoted(source_of(node))}, and no provider here "
        f"restores it.\n{reasons}Add the provider that wrote it, or load the original model."
    )


def _with_weights_late(stretches: list[tuple[int, list[ir.Node]]]) -> Iterator[tuple[int, list[ir.Node]]]:
    """Move each node that reads only constants, such as a dequantized weight, to the stretch of its first reader."""
    home = {node: number for number, (_, nodes) in enumerate(stretches) for node in nodes}
    arrivals: dict[int, list[ir.Node]] = defaultdict(list)
    for number, (group, nodes) in enumerate(stretches):
        staying = arrivals[number]
        for node in nodes:
            readers = [home.get(use.node, number) for value in node.outputs for use in value.uses()]
            first = min(readers, default=number)
            moves = stretches[first][0] == group and all(v.const_value is not None for v in graphs.operands(node))
            (arrivals[first] if moves else staying).append(node)
        if staying:
            yield group, staying


def _schedule(nodes: list[ir.Node], groups: list[list[ir.Node]]) -> Iterator[tuple[int, list[ir.Node]]]:
    """Sort the nodes so that each group's stay together as far as possible, and yield each such stretch.

    A group that can run to its end goes before one that would have to be cut.
    """
    index = {node: i for i, node in enumerate(nodes)}
    group_of = {index[node]: g for g, group in enumerate(groups) for node in group}
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    foreign = [0] * len(groups)  # For each group, the edges into it from other groups' nodes that have yet to run.
    for i, node in enumerate(nodes):
        for producer in {value.producer() for value in graphs.operands(node)}:
            if producer is not None and producer in index:
                readers[index[producer]].append(i)
                waiting[i] += 1
                foreign[group_of[i]] += group_of[index[producer]] != group_of[i]
    ready: list[list[int]] = [[] for _ in groups]
    queue: list[tuple[bool, int, int]] = []

    def offer(group: int) -> None:
        if ready[group]:
            heapq.heappush(queue, (foreign[group] > 0, ready[group][0], group))

    for i in range(len(nodes)):
        if not waiting[i]:
            ready[group_of[i]].append(i)
    for group in range(len(groups)):
        offer(group)
    while queue:
        _, first, group = heapq.heappop(queue)
        if not ready[group] or ready[group][0] != first:
            continue
        stretch, touched = [], set()
        while ready[group]:
            i = heapq.heappop(ready[group])
            stretch.append(nodes[i])
            for reader in readers[i]:
                waiting[reader] -= 1
                if group_of[reader] != group:
                    foreign[group_of[reader]] -= 1
                    touched.add(group_of[reader])
                if not waiting[reader]:
                    heapq.heappush(ready[group_of[reader]], reader)
        yield group, stretch
        for other in touched:
            offer(other)
