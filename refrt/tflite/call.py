"""One operator as its lowering sees it: its options and outputs, and the steps with which a result is finished."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from refrt.errors import InvalidModelError
from refrt.tflite import quantized
from refrt.tflite.graph import Graph, Term
from refrt.tflite.operand import Operand
from refrt.tflite.program import Program
from refrt.tflite.reader import Operator, Quantization, Tensor
from refrt.values.dtypes import DType

RANGES = {"RELU": (0.0, math.inf), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}
"""The activations that only clamp."""


@dataclass(frozen=True)
class TfliteCall:
    """One operator in a subgraph."""

    program: Program
    operator: Operator
    subgraph: int
    tensors: Sequence[Tensor]

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def graph(self) -> Graph:
        return self.program.graph

    @property
    def options(self) -> SimpleNamespace:
        return self.operator.options

    @property
    def outputs(self) -> list[Tensor]:
        return [self.tensors[index] for index in self.operator.outputs]

    @property
    def dtype(self) -> DType:
        """The first output's element type."""
        return self.output_dtype(0)

    def output_dtype(self, position: int) -> DType:
        if position >= len(self.outputs) or (dtype := self.outputs[position].element.dtype) is None:
            raise InvalidModelError(f"its output {position} must be a tensor of numbers.")
        return dtype

    @property
    def is_quantized(self) -> bool:
        return self.dtype.itemsize <= 2 and self.outputs[0].quantization is not None

    @property
    def quantization(self) -> Quantization:
        """The first output's one scale and zero point."""
        found = self.outputs[0].quantization if self.outputs else None
        if found is None or found.axis is not None:
            raise InvalidModelError("its output must have one scale and one zero point.")
        return found

    @property
    def activation(self) -> str:
        return getattr(self.options, "activation", "NONE")

    def finish(self, y: Operand) -> Operand:
        """The output for a real result: the fused activation is applied, and the output's quantization."""
        if not self.is_quantized:
            return y.holding(activate(y.stored, self.activation))
        if self.activation not in RANGES:
            y = y.holding(activate(y.stored, self.activation))
        return self._clamped(quantized.quantize(y, self.quantization, self.dtype))

    def finish_levels(self, y: Operand) -> Operand:
        """The output for integers that already have its quantization: only the fused activation remains."""
        if self.activation in RANGES or self.activation == "NONE":
            return self._clamped(y)
        return self.finish(quantized.real(Operand(y.stored, y.order, self.quantization)))

    def finish_steps(self, y: Operand) -> Operand:
        """The output for wide integers that count its steps from the zero point."""
        zero_point = int(self.quantization.zero_point)
        levels = y.stored + zero_point if zero_point else y.stored
        return self.finish_levels(y.holding(quantized.saturate(levels, self.dtype)))

    def _clamped(self, y: Operand) -> Operand:
        if self.activation not in RANGES:
            return y
        low, high = (quantized.level(bound, self.quantization, self.dtype) for bound in RANGES[self.activation])
        extent = np.iinfo(self.dtype)
        return y if (low, high) == (extent.min, extent.max) else y.holding(y.stored.clip(low, high))

    def update(self, position: int, value: Term) -> None:
        """Give a variable tensor among the inputs its next value."""
        index = self.operator.inputs[position]
        if index is None or not self.tensors[index].is_variable:
            raise InvalidModelError(f"its input {position} holds state, so it must be a variable tensor.")
        self.program.variables[variable_name(self.subgraph, index)] = value


def variable_name(subgraph: int, tensor: int) -> str:
    return f"tensor_{subgraph}_{tensor}"


def activate(x: Term, activation: str) -> Term:
    if activation == "RELU" and x.dtype == np.float32:
        return x.op("Relu")
    if activation in RANGES:
        low, high = RANGES[activation]
        return x.op("Clip", low) if high == math.inf else x.clip(low, high)
    if activation == "SIGN_BIT":
        return (x < 0).cast(x.dtype)
    return x.op("Tanh") if activation == "TANH" else x
