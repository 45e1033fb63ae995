"""The ONNX nodes that a builder has recorded, the operands that stand for their values, and the model they make."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from refrt._version import __version__
from refrt.errors import InvalidInputError, quoted
from refrt.model import graphs, tensors
from refrt.model.names import Names
from refrt.tflite.inference import IR_VERSION, OPSET  # A graph may hold the nodes of a TFLite model.
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.webnn.descriptors import Described, MLOperandDescriptor
from refrt.webnn.resources import Resource, require_open


class MLOperand(Described):
    """A value in a graph under construction. Its shape and data type are known from the start."""

    def __init__(self, recording: "Recording", value: ir.Value, descriptor: MLOperandDescriptor) -> None:
        self.descriptor = descriptor
        self._recording = recording
        self._value = _declare(value, descriptor)


Source: TypeAlias = MLOperand | ir.Value | Array | Sequence[int]


def onnx_type(data_type: str) -> ir.DataType:
    return ir.DataType(dtypes.to_code(np.dtype(data_type)))


def _declare(value: ir.Value, descriptor: MLOperandDescriptor) -> ir.Value:
    value.type, value.shape = ir.TensorType(onnx_type(descriptor.data_type)), ir.Shape(descriptor.shape)
    return value


def constant_value(array: Array) -> ir.Value:
    tensor = tensors.from_array(array)
    return ir.Value(name="constant", type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)


def value_of(source: Source) -> ir.Value:
    if isinstance(source, MLOperand):
        return source._value
    if isinstance(source, ir.Value):
        return source
    return constant_value(source if isinstance(source, np.ndarray) else np.array(source, np.int64))


def check_name(kind: str, name: object) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidInputError(f"the name of an {kind} is {name!r:.80}, but must be a string that is not empty.")
    if name.encode(errors="replace").decode() != name:
        raise InvalidInputError(f"the name of the {kind} {quoted(name)} is not valid Unicode.")
    return name


class Recording:
    def __init__(self, context: Resource) -> None:
        self.nodes = ir.Graph([], [], nodes=[])
        """All that is recorded, whether an output will need it or not."""
        self._tape = ir.tape.Tape(self.nodes)
        self.inputs: dict[str, MLOperand] = {}
        self._constants: list[ir.Value] = []
        self._context = context
        self._finished = False

    def require_open(self) -> None:
        require_open(self._context)
        if self._finished:
            raise InvalidInputError("the builder has built its graph, and builds only one.\nMake a new MLGraphBuilder.")

    def own(self, what: str, operand: object) -> MLOperand:
        if not isinstance(operand, MLOperand):
            raise InvalidInputError(
                f"{what} is {type(operand).__name__}, but must be an MLOperand.\n"
                "Make one with the builder's input() or constant()."
            )
        if operand._recording is not self:
            raise InvalidInputError(f"{what} is an operand of another builder.\nBuild a graph with one builder alone.")
        return operand

    def add_input(self, name: str, descriptor: MLOperandDescriptor) -> MLOperand:
        self.check_input_name(name)
        self.inputs[name] = MLOperand(self, ir.Value(name=name), descriptor)
        return self.inputs[name]

    def add_constant(self, array: Array) -> MLOperand:
        self._constants.append(constant_value(array))
        return MLOperand(self, self._constants[-1], MLOperandDescriptor(array.shape, array.dtype))

    def check_input_name(self, name: str) -> None:
        if check_name("input", name) in self.inputs:
            raise InvalidInputError(f"the builder already has an input {quoted(name)}.\nGive each its own name.")

    def add_node(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any], count: int, name: str
    ) -> Sequence[ir.Value]:
        outputs = [ir.Value(name=name) for _ in range(count)]
        return self._tape.op_multi_out(op_type, inputs, attributes, outputs=outputs, name=name)

    def finish(self, outputs: Mapping[str, MLOperand]) -> ir.Model:
        """The model of all that `outputs` depend on."""
        self._finished = True
        results: dict[ir.Value, str] = {}
        for name, operand in outputs.items():
            value = operand._value
            if value in results or value.producer() is None:
                (value,) = self.add_node("Identity", [value], {}, 1, "identity")
            results[_declare(value, operand.descriptor)] = name
        nodes, used = _needed(self.nodes, list(results))
        inputs = [operand._value for operand in self.inputs.values() if operand._value in used]
        constants = [value for value in used if value.const_value is not None]
        _name_all(inputs, results, constants, nodes)
        for value in self._constants:
            if value not in used:
                value.const_value = None
        self.nodes.remove(list(self.nodes))
        self._tape, self._constants = ir.tape.Tape(), []
        graph = ir.Graph(
            inputs, list(results), nodes=nodes, initializers=constants, opset_imports={"": OPSET}, name="webnn"
        )
        return ir.Model(graph, ir_version=IR_VERSION, producer_name="refrt.webnn", producer_version=__version__)


def _name_all(
    inputs: Sequence[ir.Value], results: Mapping[ir.Value, str], constants: Sequence[ir.Value], nodes: Sequence[ir.Node]
) -> None:
    """ONNX has one name space, so an output that is named like an input gets a suffix."""
    fed = {str(value.name) for value in inputs}
    names = Names([*fed, *results.values()])
    for value, name in results.items():
        value.name = names.fresh(f"{name}_output") if name in fed else name
    for value in (*constants, *_inner_values(nodes)):
        if value not in results:
            value.name = names.fresh(value.name or "value")
    for node in (inner for outer in nodes for inner in _with_bodies(outer)):
        node.name = node.outputs[0].name


def _with_bodies(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for body in graphs.subgraphs(node).values():
        yield from body.all_nodes()


def _needed(nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> tuple[list[ir.Node], dict[ir.Value, None]]:
    """The nodes that `results` depend on, and the values that those read, both in a repeatable order."""
    used = dict.fromkeys(results)
    kept = []
    for node in reversed(nodes):
        if any(value in used for value in node.outputs):
            kept.append(node)
            used.update((value, None) for inner in _with_bodies(node) for value in inner.inputs if value is not None)
    return kept[::-1], used


def _inner_values(nodes: Sequence[ir.Node]) -> Iterator[ir.Value]:
    for outer in nodes:
        for node in _with_bodies(outer):
            yield from node.outputs
            for body in graphs.subgraphs(node).values():
                yield from body.inputs
