"""Cuts a part of a graph out as a model of its own, fed with the values that the whole graph gives it."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from refrt.model import graphs
from refrt.model.types import write_type
from refrt.model.write import to_proto
from refrt.values import dtypes
from refrt.values.arrays import Value
from refrt_conformance.arbiter.program import Program, as_lists, literally, varying_values, with_inner_nodes
from refrt_conformance.arbiter.trial import Arbiter, Trial
from refrt_conformance.diff.labels import Label, label

_MAX_SIZES = 16
Values: TypeAlias = Mapping[ir.Value, Value]


def pieces_of(arbiter: Arbiter) -> list["Pieces"]:
    """The main graph, and then each body that has run, inner ones first. A body's first and last run are kept."""
    traces: dict[ir.Graph, list[Values]] = {arbiter.program.graph: []}
    for run in arbiter.runs:
        kept: dict[ir.Graph, list[Values]] = collections.defaultdict(list)

        def keep(graph: ir.Graph, values: Values, kept: dict[ir.Graph, list[Values]] = kept) -> None:
            kept[graph][1:] = [values]

        arbiter.program.run(run.feeds, run.draws.shared(literally), keep=keep)
        for graph, runs in kept.items():
            traces.setdefault(graph, []).extend(runs)
    written = _Written(arbiter.program)
    return [Pieces(written, graph, values) for graph, values in traces.items()]


class _Written:
    """A program as protobuf messages. Writing renames a body's values that hide those around it."""

    def __init__(self, program: Program) -> None:
        self.program, self.model = program, to_proto(program.model)
        self.varying = varying_values(program)
        self.varying_in_content = varying_values(program, through_shapes=False)
        self.nodes: dict[ir.Node, onnx.NodeProto] = {}
        self.names: dict[ir.Value, str] = {}
        self.weights: dict[ir.Value, onnx.TensorProto] = {}
        self._index(program.graph, self.model.graph)

    def _index(self, graph: ir.Graph, proto: onnx.GraphProto) -> None:
        self.weights.update(zip(graph.initializers.values(), proto.initializer, strict=True))
        for node, written in zip(graph, proto.node, strict=True):
            self.nodes[node] = written
            for values, names in (node.inputs, written.input), (node.outputs, written.output):
                self.names.update({value: name for value, name in zip(values, names, strict=False) if value})
            for attribute in written.attribute:
                if attribute.HasField("g"):
                    self._index(graphs.subgraphs(node)[attribute.name], attribute.g)


class Pieces:
    def __init__(self, written: _Written, graph: ir.Graph, traces: Sequence[Values]) -> None:
        self._written, self._graph, self.program = written, graph, written.program
        self.nodes = list(graph)
        self.traces = traces
        """All values from each of the graph's runs, which become the data sets of a part."""

    def ancestors(self, outputs: Sequence[str]) -> list[ir.Node]:
        needed = graphs.ancestors(value for value in self._graph.outputs if value.name in outputs)
        return [node for node in self.nodes if node in needed]

    @functools.cached_property
    def members(self) -> list[ir.Node]:
        """The nodes that work on the data, and not only on weights or sizes."""
        varying = self._written.varying
        return [node for node in self.nodes if any(v in varying and not self._is_size(v) for v in node.outputs)]

    def _is_size(self, value: ir.Value) -> bool:
        """Whether it is a short list of integers that comes from shapes, and is the same in each data set."""
        first, *others = (values.get(value) for values in self.traces)
        if value in self._written.varying_in_content or not isinstance(first, np.ndarray):
            return False
        is_short = first.dtype.kind in "ib" and first.ndim <= 1 and first.size <= _MAX_SIZES
        return is_short and all(np.array_equal(first, np.asarray(other)) for other in others)

    def stretch(self, nodes: Sequence[ir.Node]) -> Trial:
        """A model of these nodes and of those that prepare their weights, so that all fuse as they do in the whole."""
        chosen, waiting = set(nodes), [value for node in nodes for value in graphs.operands(node)]
        while waiting:
            value = waiting.pop()
            source = value.producer()
            if source and source.graph is self._graph and source not in chosen and value not in self._written.varying:
                chosen.add(source)
                waiting += graphs.operands(source)
        return self.cut(sorted(chosen, key=self._positions.__getitem__), as_written=True)

    @functools.cached_property
    def _positions(self) -> dict[ir.Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    def name_of(self, node: ir.Node) -> Label:
        return label(node)

    def results_of(self, nodes: Sequence[ir.Node]) -> list[ir.Value]:
        """The outputs of a part: only the values that left its nodes before, so that no fusion among them is lost."""
        inside = {inner for node in nodes for inner in with_inner_nodes(node)}
        produced = [value for node in nodes for value in node.outputs if value.name]
        outputs = [v for v in produced if v.is_graph_output() or any(use.node not in inside for use in v.uses())]
        return outputs + [value for node in nodes for value in _unread_result(node)]

    def cut(self, nodes: Sequence[ir.Node], as_written: bool = False) -> Trial:
        """A model of `nodes`, in which all keep their names.

        With `as_written`, a backend meets them as it does in the whole model: lists of sizes are known in advance, and
        Constant nodes stay nodes. Without, all is an input or an initializer, which can be shrunk.
        """
        written = self._written
        graph, fed = onnx.GraphProto(name="part"), []
        for value in _read_from_outside(nodes):
            sample = self.traces[0].get(value)
            is_fixed = value not in written.varying and value.producer() is not None and isinstance(sample, np.ndarray)
            if value not in self.traces[0] and as_written and value.name in self.program.constant_nodes:
                name, weight = self.program.constant_nodes[value.name], written.weights[value]
                graph.node.append(helper.make_node("Constant", [], [weight.name], name, value=weight))
            elif value not in self.traces[0]:
                graph.initializer.append(written.weights[value])
            elif is_fixed or (as_written and self._is_size(value)):
                graph.initializer.append(numpy_helper.from_array(np.asarray(sample), written.names[value]))
            else:
                fed.append(value)
                graph.input.append(self._declaration(value, with_sizes=True))
        graph.node.extend(written.nodes[node] for node in nodes)
        graph.output.extend(self._declaration(value, with_sizes=False) for value in self.results_of(nodes))
        model = onnx.ModelProto(
            ir_version=max(written.model.ir_version, 4), opset_import=written.model.opset_import, graph=graph
        )
        return Trial(model, [{written.names[v]: as_lists(values[v]) for v in fed} for values in self.traces])

    def _declaration(self, value: ir.Value, with_sizes: bool) -> onnx.ValueInfoProto:
        samples = [values[value] for values in self.traces]
        info = onnx.ValueInfoProto(name=self._written.names[value])
        is_tensor = isinstance(samples[0], np.ndarray) and not isinstance(value.type, ir.OptionalType)
        if value.is_graph_input() and value.graph is self.program.graph:
            write_type(info.type, value.type, value.shape)
        elif is_tensor:
            sizes = [
                size_or_symbol(axis) if with_sizes else None for axis in zip(*(x.shape for x in samples), strict=False)
            ]
            ranked = len({x.ndim for x in samples}) == 1
            info.type.CopyFrom(
                helper.make_tensor_type_proto(dtypes.to_code(samples[0].dtype), sizes if ranked else None)
            )
        elif value.type is not None:
            write_type(info.type, value.type, None)
        elif (dtype := getattr(samples[0], "dtype", None)) is not None:
            write_type(info.type, ir.SequenceType(ir.TensorType(ir.DataType(dtypes.to_code(dtype)))), None)
        return info


def _read_from_outside(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    inside = [inner for node in nodes for inner in with_inner_nodes(node)]
    own = {value for node in nodes for value in node.outputs}
    bodies = {body for node in inside for body in graphs.subgraphs(node).values()}
    read = dict.fromkeys(value for node in inside for value in node.inputs)
    return [value for value in read if value is not None and value.graph not in bodies and value not in own]


def size_or_symbol(sizes: Sequence[int]) -> int | str:
    """One axis, given its size in each data set. Axes that vary alike get one name."""
    return sizes[0] if len(set(sizes)) == 1 else "n" + "_".join(map(str, sizes))


def _unread_result(node: ir.Node) -> list[ir.Value]:
    unread = not any(value.is_graph_output() or value.uses() for value in node.outputs)
    return [value for value in node.outputs if value.name][:1] if unread else []
