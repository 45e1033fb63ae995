"""Turns recorded nodes into an `onnx_ir` graph: dead ones are dropped, and every value gets a name of its own."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from refrt.model import tensors
from refrt.model.names import Names
from refrt.tflite.graph import Body, Node, Term
from refrt.tflite.inference import OPSET
from refrt.values import dtypes


def to_graph(
    body: Body, name: str, inputs: Mapping[str, Term], outputs: Mapping[str, Term], defaults: Mapping[str, Term]
) -> ir.Graph:
    """`defaults` holds the constants that some of the inputs have when they are not fed."""
    body.outputs = list(outputs.values())
    exporter = _Exporter([*inputs, *outputs])
    exporter.prune(body)
    graph = exporter.graph(body, name, inputs, list(outputs))
    for value in graph.inputs:
        if value.name and value.name in defaults:
            value.const_value = _tensor(defaults[value.name], value.name)
            exporter.initializers.append(value)
    for value in exporter.initializers:
        graph.register_initializer(value)
    graph.opset_imports[""] = OPSET
    return graph


def _tensor(term: Term, name: str | None) -> ir.TensorProtocol:
    return tensors.from_array(np.asarray(term.constant, order="C"), name)


class _Exporter:
    def __init__(self, reserved: Iterable[str]) -> None:
        self.initializers: list[ir.Value] = []
        self._names = Names(reserved)
        self._live: set[Term | None] = set()
        self._values: dict[Term, ir.Value] = {}

    def prune(self, body: Body) -> None:
        self._live.update(body.outputs)
        kept = []
        for node in reversed(body.nodes):
            if not self._live.isdisjoint(node.outputs):
                kept.append(node)
                self._live.update(node.inputs)
                for attribute in node.attributes.values():
                    if isinstance(attribute, Body):
                        self.prune(attribute)
        body.nodes = kept[::-1]

    def graph(self, body: Body, name: str, inputs: Mapping[str, Term], output_names: Sequence[str]) -> ir.Graph:
        sources = [self._declare(term, label) for label, term in inputs.items()]
        tape = ir.tape.Tape()
        unclaimed = {value for node in body.nodes for value in self._write(node, tape)}
        results = []
        for label, term in zip(output_names, body.outputs, strict=True):
            value = self._value(term)
            if value not in unclaimed and value.name != label:
                value = tape.op("Identity", [value], output=_typed(term, label))
            unclaimed.discard(value)
            value.name = label
            results.append(value)
        return ir.Graph(sources, results, nodes=tape.nodes, name=name)

    def _subgraph(self, body: Body, name: str) -> ir.Graph:
        inputs = {self._names.fresh(term.name or f"{name}_input"): term for term in body.inputs}
        return self.graph(body, name, inputs, [self._names.fresh(f"{name}_output") for _ in body.outputs])

    def _write(self, node: Node, tape: ir.tape.Tape) -> Sequence[ir.Value]:
        inputs = [None if term is None else self._value(term) for term in node.inputs]
        attributes = {
            key: self._subgraph(value, key) if isinstance(value, Body) else value
            for key, value in node.attributes.items()
        }
        outputs = [self._declare(term, self._names.fresh(term.name or node.op_type)) for term in node.outputs]
        return tape.op_multi_out(node.op_type, inputs, attributes, outputs=outputs, name=outputs[0].name)

    def _value(self, term: Term) -> ir.Value:
        if term not in self._values:
            value = self._declare(term, self._names.fresh(term.name or "constant"))
            value.const_value = _tensor(term, value.name)
            self.initializers.append(value)
        return self._values[term]

    def _declare(self, term: Term, name: str) -> ir.Value:
        self._values[term] = _typed(term, name)
        return self._values[term]


def _typed(term: Term, name: str) -> ir.Value:
    shape = None if term.known_shape is None else ir.Shape(term.known_shape)
    return ir.Value(name=name, type=ir.TensorType(ir.DataType(dtypes.to_code(term.dtype))), shape=shape)
