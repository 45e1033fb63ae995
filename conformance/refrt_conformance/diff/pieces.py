"""Cuts a part of a graph out as a model of its own, fed with the values that the whole graph gives it."""

import collections
import functools
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from refrt.model import graphs
from refrt.model.types import write_type
from refrt.model.write import to_proto
from refrt.values import dtypes
from refrt.values.arrays import Value
from refrt_conformance.arbiter.program import as_lists, trace, varying_values, with_inner_nodes
from refrt_conformance.arbiter.trial import Arbiter, Trial

_QUANTIZERS = ("DynamicQuantize", "QGemm", "QLinear", "QuantizeLinear")
_FEWEST_STRETCHES, _LONGEST_STRETCH = 16, 32


class Pieces:
    def __init__(self, arbiter: Arbiter) -> None:
        self._program, self._feeds = arbiter.program, arbiter.trial.feeds
        self.nodes = list(self._program.graph)

    @functools.cached_property
    def _proto(self) -> onnx.ModelProto:
        return to_proto(self._program.model)

    @functools.cached_property
    def _node_protos(self) -> dict[ir.Node, onnx.NodeProto]:
        return dict(zip(self.nodes, self._proto.graph.node, strict=True))

    @functools.cached_property
    def _weights(self) -> dict[str, onnx.TensorProto]:
        return {tensor.name: tensor for tensor in self._proto.graph.initializer}

    @functools.cached_property
    def _traces(self) -> list[dict[ir.Value, Value]]:
        return [trace(self._program, feeds) for feeds in self._feeds]

    @functools.cached_property
    def _varying(self) -> set[ir.Value]:
        return varying_values(self._program)

    def ancestors(self, outputs: Sequence[str]) -> list[ir.Node]:
        needed = {value for value in self._program.graph.outputs if value.name in outputs}
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(graphs.operands(node))
        return [node for node in self.nodes if not needed.isdisjoint(node.outputs)]

    def stages(self) -> list[list[ir.Node]]:
        """The graph, divided wherever it quantizes."""
        depths: dict[ir.Value, int] = {}
        stages: dict[int, list[ir.Node]] = collections.defaultdict(list)
        for node in self._varying_nodes():
            depth = max((depths.get(value, 0) for value in graphs.operands(node)), default=0)
            depths.update(dict.fromkeys(node.outputs, depth + node.op_type.startswith(_QUANTIZERS)))
            stages[depth].append(node)
        return [self._with_preparation(stage) for _, stage in sorted(stages.items())]

    def stretches(self) -> list[list[ir.Node]]:
        """The graph in short runs of nodes, within which little rounding builds up."""
        nodes = self._varying_nodes()
        length = min(len(nodes) // _FEWEST_STRETCHES + 1, _LONGEST_STRETCH)
        return [self._with_preparation(nodes[start : start + length]) for start in range(0, len(nodes), length)]

    def _varying_nodes(self) -> list[ir.Node]:
        return [node for node in self.nodes if not self._varying.isdisjoint(node.outputs)]

    def _with_preparation(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        """These nodes and those that prepare their weights, in graph order."""
        chosen = set(nodes)
        for node in reversed(self.nodes):
            if any(use.node in chosen for v in node.outputs if v not in self._varying for use in v.uses()):
                chosen.add(node)
        return [node for node in self.nodes if node in chosen]

    def cut(self, nodes: Sequence[ir.Node]) -> Trial:
        """A model of `nodes`. Its only outputs are values that left them before, so no fusion among them is lost."""
        inside = {inner for node in nodes for inner in with_inner_nodes(node)}
        produced = [value for node in nodes for value in node.outputs if value.name]
        outputs = [v for v in produced if v.is_graph_output() or any(use.node not in inside for use in v.uses())]
        outputs += [value for node in nodes for value in _unread_result(node)]
        graph = onnx.GraphProto(name="part", node=[self._node_protos[node] for node in nodes])
        fed = []
        for value in self._read_from_outside(nodes, produced):
            name, sample = str(value.name), self._traces[0].get(value)
            if value not in self._traces[0]:
                graph.initializer.append(self._weights[name])
            elif value not in self._varying and value.producer() is not None and isinstance(sample, np.ndarray):
                graph.initializer.append(numpy_helper.from_array(sample, name))
            else:
                fed.append(value)
                graph.input.append(self._declaration(value, with_sizes=True))
        graph.output.extend(self._declaration(value, with_sizes=False) for value in outputs)
        model = onnx.ModelProto(
            ir_version=max(self._proto.ir_version, 4), opset_import=self._proto.opset_import, graph=graph
        )
        return Trial(model, [{str(value.name): as_lists(values[value]) for value in fed} for values in self._traces])

    def _read_from_outside(self, nodes: Iterable[ir.Node], produced: Collection[ir.Value]) -> list[ir.Value]:
        read = (value for node in nodes for inner in with_inner_nodes(node) for value in inner.inputs)
        own = set(produced)
        return [v for v in dict.fromkeys(read) if v is not None and v.graph is self._program.graph and v not in own]

    def _declaration(self, value: ir.Value, with_sizes: bool) -> onnx.ValueInfoProto:
        samples = [values[value] for values in self._traces]
        info = onnx.ValueInfoProto(name=str(value.name))
        is_tensor = isinstance(samples[0], np.ndarray) and not isinstance(value.type, ir.OptionalType)
        if value.is_graph_input():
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


def size_or_symbol(sizes: Sequence[int]) -> int | str:
    """One axis, given its size in each data set. Axes that vary alike get one name."""
    return sizes[0] if len(set(sizes)) == 1 else "n" + "_".join(map(str, sizes))


def _unread_result(node: ir.Node) -> list[ir.Value]:
    unread = not any(value.is_graph_output() or value.uses() for value in node.outputs)
    return [value for value in node.outputs if value.name][:1] if unread else []
