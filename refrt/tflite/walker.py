"""Walks subgraphs operator by operator, and hands each to its lowering."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError, LimitError, RefrtError, UnsupportedError, quoted, suggestion
from refrt.tflite import schema
from refrt.tflite.call import TfliteCall, variable_name
from refrt.tflite.inference import Shape
from refrt.tflite.operand import Operand, expect
from refrt.tflite.operators.registry import Lowering, lowerings
from refrt.tflite.program import Program
from refrt.tflite.reader import Model, Operator, Tensor
from refrt.values.arrays import Array

_RECONVERT = "Convert the model again."
_AVOID = "Convert the model with other builtin operators in its place."


class _Located(Exception):
    """Carries an error that already names its operator past the operators that enclose it."""


class Walker(Program):
    def __init__(self, model: Model, state_shapes: Mapping[str, Shape | None], reference_rounding: bool) -> None:
        super().__init__(state_shapes, reference_rounding)
        self._model = model
        self._running: list[int] = []
        self._constants: dict[tuple[int, int], Operand] = {}

    def run_main(self, subgraph: int, arguments: Sequence[Operand]) -> dict[int, Operand]:
        """The value of each of a subgraph's inputs and outputs, by tensor index."""
        try:
            results = self.run(subgraph, arguments)
        except _Located as carrier:
            raise carrier.args[0] from carrier.__cause__
        return dict(zip(self._model.subgraphs[subgraph].outputs, results, strict=True))

    def run(self, subgraph: int, arguments: Sequence[Operand]) -> list[Operand]:
        expect(subgraph in range(len(self._model.subgraphs)), f"it names subgraph {subgraph}, which does not exist.")
        expect(subgraph not in self._running, f"subgraph {subgraph} runs itself.")
        if len(self._running) > limits.MAX_NESTING:
            raise LimitError(f"subgraphs nest more than {limits.MAX_NESTING} deep.\nRaise refrt.limits.MAX_NESTING.")
        body = self._model.subgraphs[subgraph]
        wanted = len(body.inputs)
        expect(len(arguments) == wanted, f"it passes {len(arguments)} values to a subgraph that takes {wanted}.")
        values = {i: _bound(x, body.tensors[i]) for i, x in zip(body.inputs, arguments, strict=True)}
        self._running.append(subgraph)
        for position, operator in enumerate(body.operators):
            try:
                self._lower(TfliteCall(self, operator, subgraph, body.tensors), values)
            except (RefrtError, ValueError, IndexError, ArithmeticError) as error:
                raise _Located(_located(error, operator, position, subgraph, body.tensors)) from error
        self._running.pop()
        return [self._operand(subgraph, index, values) for index in body.outputs]

    def _lower(self, call: TfliteCall, values: dict[int, Operand]) -> None:
        self.graph.spend()
        operator = call.operator
        lowering = _lowering(operator)
        inputs = [None if i is None else self._operand(call.subgraph, i, values) for i in operator.inputs]
        if lowering.takes_complex or all(x is None or x.imaginary is None for x in inputs):
            results = lowering(call, inputs)
        else:
            results = _by_parts(lowering, call, inputs)
        count = len(operator.outputs)
        expect(len(results) == count, f"it has {count} outputs, but gives {len(results)}.")
        for index, result in zip(operator.outputs, results, strict=True):
            values[index] = _declared(_bound(result, call.tensors[index]), call.tensors[index])
            if call.tensors[index].is_variable:
                self.variables[variable_name(call.subgraph, index)] = values.pop(index).term

    def _operand(self, subgraph: int, index: int, values: dict[int, Operand]) -> Operand:
        if index in values:
            return values[index]
        tensor = self._model.subgraphs[subgraph].tensors[index]
        if tensor.is_variable:
            name = variable_name(subgraph, index)
            if name not in self.initial:
                self.initial[name] = self.graph.constant(_at_rest(tensor))
            return _bound(Operand(self.read(name)), tensor)
        if (subgraph, index) not in self._constants:
            self._constants[subgraph, index] = self._constant(tensor, index)
        return self._constants[subgraph, index]

    def _constant(self, tensor: Tensor, index: int) -> Operand:
        try:
            content = _at_rest(tensor) if 0 in tensor.shape else tensor.content()
            if content is None:
                raise InvalidModelError("it has no data, and no earlier operator writes it.")
        except InvalidModelError as error:
            raise InvalidModelError(f"tensor {index} {quoted(tensor.name)} is corrupt: {error}") from None
        if content.dtype.kind == "c":
            return Operand(self.graph.constant(content.real), imaginary=self.graph.constant(content.imag))
        term = self.graph.constant(content)
        term.name = term.name or tensor.name
        return Operand(term, None, tensor.quantization, packed_bits=tensor.element.packed_bits)


def _lowering(operator: Operator) -> Lowering:
    found = lowerings().get(operator.name)
    if found is not None and operator.is_custom != (operator.name in schema.OPERATORS):
        return found
    if operator.is_custom and operator.name.startswith("Flex"):
        raise UnsupportedError("this custom operator needs TensorFlow itself.\nConvert without SELECT_TF_OPS.")
    if operator.is_custom:
        near = suggestion(operator.name, (name for name in lowerings() if name not in schema.OPERATORS))
        raise UnsupportedError(f"refrt has no such custom operator.{near}")
    raise UnsupportedError("refrt does not implement this builtin operator.")


def _by_parts(lowering: Lowering, call: TfliteCall, inputs: Sequence[Operand | None]) -> list[Operand]:
    if not lowering.moves:
        raise UnsupportedError("it is not implemented for complex tensors.")
    real = lowering(call, [None if x is None else dataclasses.replace(x, imaginary=None) for x in inputs])
    imaginary = lowering(call, [x if x is None or x.imaginary is None else Operand(x.imaginary) for x in inputs])
    return [Operand(a.term, imaginary=b.term) for a, b in zip(real, imaginary, strict=True)]


def _at_rest(tensor: Tensor) -> Array:
    """Zeros. Only for int8 does TFLite start from the zero point."""
    dtype, quantization = tensor.element.dtype, tensor.quantization
    if dtype is None or dtype.kind == "O":
        raise InvalidModelError(f"tensor {quoted(tensor.name)} is a {tensor.element.name} without a value.")
    limits.check_tensor_size(tensor.shape, dtype.itemsize)
    zero = quantization.zero_point.flat[0] if quantization and dtype == np.int8 else 0
    return np.broadcast_to(np.asarray(zero).astype(dtype), tensor.shape)


def _bound(value: Operand, tensor: Tensor) -> Operand:
    """A value as that of a tensor, whose type it must have and whose quantization it takes."""
    if value.resource is not None:
        return value
    dtype = value.dtype if value.imaginary is None else np.result_type(value.dtype, np.complex64)
    if tensor.element.dtype is None:
        raise UnsupportedError(f"tensor {quoted(tensor.name)} is a {tensor.element.name}, which refrt cannot hold.")
    expect(dtype == tensor.element.dtype, f"tensor {quoted(tensor.name)} is {tensor.element.name}, but gets {dtype}.")
    return dataclasses.replace(value, quantization=tensor.quantization, packed_bits=tensor.element.packed_bits)


def _declared(value: Operand, tensor: Tensor) -> Operand:
    """Name a result, and complete its shape. A shape without a signature may be stale, so it gives the rank alone."""
    term = value.stored
    if term.known_shape is None and tensor.shape:
        term.refined((None,) * len(tensor.shape))
    if tensor.signature is not None and len(tensor.signature) == term.rank:
        term.refined(tuple(value.by_axis(tensor.signature)))
    if tensor.name and not term.name:
        term.name = tensor.name if value.order is None else f"{tensor.name}/axes_{''.join(map(str, value.order))}"
    return value


def _located(
    error: Exception, operator: Operator, position: int, subgraph: int, tensors: Sequence[Tensor]
) -> Exception:
    name = quoted(operator.name) if operator.is_custom else operator.name
    output = tensors[operator.outputs[0]].name if operator.outputs else ""
    writes = f", which writes {quoted(output)}" if output else ""
    where = f"operator {position} ({name}) of subgraph {subgraph}{writes}"
    if not isinstance(error, RefrtError):
        return InvalidModelError(f"{where}: its operands and options do not fit ({str(error)[:200]}).\n{_RECONVERT}")
    remedy = "" if "\n" in str(error) else f"\n{_AVOID if isinstance(error, UnsupportedError) else _RECONVERT}"
    return type(error)(f"{where}: {error}{remedy}")
