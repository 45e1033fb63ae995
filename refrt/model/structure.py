"""Checks on a model's structure that come before a graph is built: node order, nesting and expansion."""

import heapq
from collections.abc import Iterator, Mapping, Sequence

from onnx import FunctionProto, GraphProto, NodeProto

from refrt import limits
from refrt.errors import InvalidModelError, LimitError, listed, quoted

FunctionKey = tuple[str, str, str]


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def function_key(domain: str, name: str, overload: str) -> FunctionKey:
    return canonical_domain(domain), name, overload


def bodies(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def sorted_nodes(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The nodes with each producer before its readers, otherwise in their given order."""
    producers = _producers(nodes)
    needs = [{producers[name] for name in _names_read(node) if name in producers} for node in nodes]
    if all(max(needed, default=-1) < index for index, needed in enumerate(needs)):
        return list(nodes)
    readers: list[list[int]] = [[] for _ in nodes]
    for index, needed in enumerate(needs):
        for producer in needed:
            readers[producer].append(index)
    ready, order = [index for index, needed in enumerate(needs) if not needed], []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            needs[reader].remove(index)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        stuck = [name for node, needed in zip(nodes, needs, strict=True) if needed for name in node.output]
        raise InvalidModelError(f"the graph has a cycle: {listed(stuck)} can never be computed.")
    return order


def _producers(nodes: Sequence[NodeProto]) -> dict[str, int]:
    """For each value, the index of its node."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise InvalidModelError(
                    f"the value {quoted(name)} has two producers, {quoted(nodes[producers[name]].op_type)} and "
                    f"{quoted(node.op_type)}.\nEvery value needs a name of its own; export the model again."
                )
            producers[name] = index
    return producers


def _names_read(node: NodeProto) -> set[str]:
    names = set(node.input)
    for body in bodies(node):
        read = {output.name for output in body.output}.union(*map(_names_read, body.node))
        own = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        own.update(tensor.values.name for tensor in body.sparse_initializer)
        own.update(*(inner.output for inner in body.node))
        names |= read - own
    return names


def check_expansion(graph: GraphProto, functions: Mapping[FunctionKey, FunctionProto]) -> None:
    """Refuse recursive functions, and ones that would expand beyond the limit, without expanding any."""
    count, size = _measure(graph.node, (), functions, {}) if functions else (len(graph.node), 0)
    check_node_count(count)
    if size > limits.MAX_EXPANDED_BYTES:
        raise LimitError(
            f"the model's functions expand to {size:,} bytes; the limit is {limits.MAX_EXPANDED_BYTES:,}.\n"
            "If that is intended, raise refrt.limits.MAX_EXPANDED_BYTES."
        )


def _measure(
    nodes: Sequence[NodeProto],
    callers: tuple[FunctionKey, ...],
    functions: Mapping[FunctionKey, FunctionProto],
    sizes: dict[FunctionKey, tuple[int, int]],
) -> tuple[int, int]:
    """How many nodes these become, and how many bytes of functions they take in."""
    check_depth(len(callers))
    parts = [(len(nodes), 0)]
    for node in nodes:
        parts += [_measure(body.node, callers, functions, sizes) for body in bodies(node)]
        key = function_key(node.domain, node.op_type, node.overload)
        if key in callers:
            raise InvalidModelError(f"the function {quoted(node.op_type)} calls itself, which ONNX forbids.")
        if key in functions:
            if key not in sizes:
                count, size = _measure(functions[key].node, (*callers, key), functions, sizes)
                sizes[key] = count, size + functions[key].ByteSize()
            parts.append(sizes[key])
    return sum(count for count, _ in parts), sum(size for _, size in parts)


def check_node_count(count: int) -> None:
    if count > limits.MAX_NODES:
        raise LimitError(
            f"the model has at least {count:,} nodes once its functions and gradients are expanded; "
            f"the limit is {limits.MAX_NODES:,}.\nIf that is intended, raise refrt.limits.MAX_NODES."
        )


def check_depth(depth: int) -> None:
    if depth > limits.MAX_NESTING:
        raise LimitError(
            f"subgraphs and function calls nest more than {limits.MAX_NESTING} deep.\n"
            "If that is intended, raise refrt.limits.MAX_NESTING."
        )
