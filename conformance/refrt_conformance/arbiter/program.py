"""Runs a graph literally on the reference kernels, and lets the caller see or change each step."""

import collections
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from refrt.errors import InvalidInputError, listed, quoted
from refrt.model import graphs
from refrt.model.source import ModelLike
from refrt.ops.failures import located
from refrt.ops.kernel import Kernel
from refrt.ops.subgraphs import DeclaredInput
from refrt.passes import pipeline
from refrt.passes.inference import infer_shapes
from refrt.passes.nodes import Semantics
from refrt.session.calls.feeds import InputChecker
from refrt.session.loading import load_model
from refrt.values.arrays import Value
from refrt.values.dtypes import DType
from refrt.values.sequence import TensorSequence
from refrt_conformance.case import Feeds

Compute: TypeAlias = Callable[..., list[Value]]
Step: TypeAlias = Callable[[ir.Node, Compute, list[Value]], list[Value]]
"""Takes a node, its kernel and its inputs, and gives its outputs."""

Scope: TypeAlias = collections.ChainMap[ir.Value, Value]
Keep: TypeAlias = Callable[[ir.Graph, Scope], None]
"""Takes a graph that has just run, and all of its values."""


class Program:
    """A model with its functions expanded and its Constant nodes turned into initializers."""

    def __init__(self, model: ModelLike, signature: str | None = None) -> None:
        loaded = load_model(model, signature)
        self.model = loaded.source.build()
        self.declared = [
            (v.name, v.type, v.shape) for v in self.model.graph.outputs if v.name not in loaded.state.values()
        ]
        """Each output's name, type and shape, as the file has them."""
        nodes = (node for node in self.model.graph.all_nodes() if node.op_type == "Constant" and not node.domain)
        self.constant_nodes = {node.outputs[0].name: node.name for node in nodes}
        """The names of the Constant nodes, by those of the initializers that they become."""
        pipeline.normalize(self.model, Semantics())
        self.graph, self.has_state = self.model.graph, bool(loaded.state)
        if any(node.op_type in ("Loop", "Scan") for node in self.graph.all_nodes()):
            infer_shapes(self.model)  # For the results of a loop that never runs.
        self.outputs = [value for value in self.graph.outputs if value.name not in loaded.state.values()]
        self.output_names = [str(value.name) for value in self.outputs]
        self.kernel = functools.cache(_kernel)
        self.owners = {inner: node for node in self.graph for inner in with_inner_nodes(node)}
        """For each node, the node of the main graph that it is, or lies within."""
        self._last_readers = {
            value: node
            for graph in graphs.all_graphs(self.graph)
            for node in graph
            for value in graphs.operands(node)
            if value.graph is graph and not value.is_graph_output()
        }

    def run(self, feeds: Feeds, step: Step, double: bool = False, keep: Keep | None = None) -> list[Value]:
        """The outputs, as a session gives them."""
        scope: Scope = collections.ChainMap(self.admit(feeds))
        with np.errstate(all="ignore"):
            self._run_graph(self.graph, scope, step, double, keep)
        return [as_lists(read(value, scope)) for value in self.outputs]

    def showing(self, values: Mapping[str, ir.Value]) -> "Program":
        """The same graph with any values of the main graph as its outputs, under the names that are given."""
        other, shown = copy.copy(self), set(values.values())
        other.outputs, other.output_names = list(values.values()), list(values)
        other.declared = [(name, None, None) for name in values]
        other._last_readers = {value: node for value, node in self._last_readers.items() if value not in shown}
        return other

    def admit(self, feeds: Feeds) -> dict[ir.Value, Value]:
        inputs = {str(value.name): value for value in self.graph.inputs}
        if strangers := [name for name in feeds if name not in inputs]:
            raise InvalidInputError(f"the model has no input {quoted(strangers[0])}; it has {listed(inputs)}.")
        return {
            value: InputChecker(value).admit(feeds.get(name), None)
            for name, value in inputs.items()
            if name in feeds or value.const_value is None
        }

    def _run_graph(self, graph: ir.Graph, scope: Scope, step: Step, double: bool, keep: Keep | None) -> None:
        for node in graph:
            inputs = [read(value, scope) for value in node.inputs]
            bodies = {
                name: _Body(body, scope, functools.partial(self._run_graph, step=step, double=double, keep=keep))
                for name, body in graphs.subgraphs(node).items()
            }
            try:
                results = step(node, functools.partial(self.kernel(node, double), **bodies), inputs)
            except Exception as error:
                raise located(error, graphs.describe_node(node), inputs)  # noqa: B904 (it sets the cause)
            scope.update(zip(node.outputs, results, strict=True))
            for value in node.inputs if keep is None else ():
                if value is not None and self._last_readers.get(value) is node:
                    scope.maps[0].pop(value, None)
        if keep is not None:
            keep(graph, scope)


@dataclass(frozen=True)
class _Body:
    graph: ir.Graph
    outer: Scope
    run: Callable[[ir.Graph, Scope], None]

    @property
    def declared_outputs(self) -> Sequence[tuple[DType | None, tuple[int | None, ...] | None]]:
        return [(graphs.dtype_of(value), _known_sizes(value)) for value in self.graph.outputs]

    @property
    def declared_inputs(self) -> Sequence[DeclaredInput]:
        return [DeclaredInput(str(v.name), graphs.dtype_of(v), _known_sizes(v)) for v in self.graph.inputs]

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        fed = [value for value in self.graph.inputs if value.const_value is None]
        scope = self.outer.new_child(dict(zip(fed, inputs, strict=True)))
        self.run(self.graph, scope)
        return [read(value, scope) for value in self.graph.outputs]


def _known_sizes(value: ir.Value) -> tuple[int | None, ...] | None:
    return None if value.shape is None else tuple(size if isinstance(size, int) else None for size in value.shape)


def with_inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in graphs.subgraphs(node).values() for inner in body.all_nodes())]


def _kernel(node: ir.Node, double: bool) -> Kernel:
    return Semantics(double=double).kernel(node)


def read(value: ir.Value | None, scope: Mapping[ir.Value, Value]) -> Value:
    return scope[value] if value is not None and value in scope else graphs.constant(value)


def as_lists(value: Value) -> Value:
    """A value as a session returns it."""
    return [as_lists(item) for item in value] if isinstance(value, TensorSequence) else value


def literally(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
    """The step that changes nothing."""
    return compute(*inputs)


def trace(program: Program, feeds: Feeds, step: Step = literally, double: bool = False) -> dict[ir.Value, Value]:
    """Every value of the main graph but the constants."""
    scopes: dict[ir.Graph, Scope] = {}
    program.run(feeds, step, double, scopes.__setitem__)
    return dict(scopes[program.graph])


def varying_values(program: Program, through_shapes: bool = True) -> set[ir.Value]:
    """The values that depend on a feed; without `through_shapes`, on more of a feed than its shape."""
    varying = {v for graph in graphs.all_graphs(program.graph) for v in graph.inputs if v.const_value is None}
    for node in program.graph.all_nodes():
        if not through_shapes and node.op_type in ("Shape", "Size"):
            continue
        if graphs.subgraphs(node) or node.op_type.startswith("Random") or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    return varying
