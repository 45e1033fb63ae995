"""Elementwise arithmetic, functions of one operand, and casts."""

import math

import numpy as np
from numpy.typing import DTypeLike

from refrt.webnn.call import Operators
from refrt.webnn.descriptors import data_type_name
from refrt.webnn.recording import MLOperand
from refrt.webnn.signatures import FLOATS


class Arithmetic(Operators):
    def _binary(self, name: str, op_type: str, a: MLOperand, b: MLOperand, label: str) -> MLOperand:
        call = self._begin(name, label, a, b)
        shape = call.broadcast(a.shape, b.shape)
        return call.result(call.node(op_type, a, b), shape)

    def add(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """a + b, with broadcasting."""
        return self._binary("add", "Add", a, b, label)

    def sub(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """a - b, with broadcasting."""
        return self._binary("sub", "Sub", a, b, label)

    def mul(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """a * b, with broadcasting."""
        return self._binary("mul", "Mul", a, b, label)

    def div(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """a / b, with broadcasting. Integers round toward zero."""
        return self._binary("div", "Div", a, b, label)

    def max(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """The greater of each pair of elements, with broadcasting."""
        return self._binary("max", "Max", a, b, label)

    def min(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """The lesser of each pair of elements, with broadcasting."""
        return self._binary("min", "Min", a, b, label)

    def pow(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """a to the power of b, with broadcasting."""
        call = self._begin("pow", label, a, b)
        shape = call.broadcast(a.shape, b.shape)
        if a.data_type in (*FLOATS, "int32", "int64"):
            return call.result(call.node("Pow", a, b), shape)
        # ONNX takes no other base. The low bits of a power are the same in a wider type.
        exponent = b if b.data_type == "uint64" else call.cast(b, "int64")
        return call.result(call.cast(call.node("Pow", call.cast(a, "int64"), exponent), a.data_type), shape)

    def abs(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The magnitude of each element."""
        return self._unary("abs", "Abs", input, label)

    def ceil(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Each element rounded up to a whole number."""
        return self._unary("ceil", "Ceil", input, label)

    def cos(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The cosine of each element, in radians."""
        return self._unary("cos", "Cos", input, label)

    def erf(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The Gauss error function of each element."""
        return self._unary("erf", "Erf", input, label)

    def exp(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """e to the power of each element."""
        return self._unary("exp", "Exp", input, label)

    def floor(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Each element rounded down to a whole number."""
        return self._unary("floor", "Floor", input, label)

    def identity(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The same values, as a new operand."""
        return self._unary("identity", "Identity", input, label)

    def log(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The natural logarithm of each element."""
        return self._unary("log", "Log", input, label)

    def neg(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Each element with its sign changed."""
        return self._unary("neg", "Neg", input, label)

    def reciprocal(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """1 divided by each element."""
        return self._unary("reciprocal", "Reciprocal", input, label)

    def round_even(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Each element rounded to the nearest whole number, with ties to the even one."""
        return self._unary("round_even", "Round", input, label)

    def sin(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The sine of each element, in radians."""
        return self._unary("sin", "Sin", input, label)

    def sqrt(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The square root of each element."""
        return self._unary("sqrt", "Sqrt", input, label)

    def tan(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The tangent of each element, in radians."""
        return self._unary("tan", "Tan", input, label)

    def sign(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """1 above zero, -1 below it, and 0 for all else, NaN included."""
        call = self._begin("sign", label, input)
        if input.data_type not in FLOATS:
            return call.result(call.node("Sign", input))
        zero = np.zeros((), input.data_type)
        above, below = (call.cast(call.node(test, input, zero), input.data_type) for test in ("Greater", "Less"))
        return call.result(call.node("Sub", above, below))

    def clamp(
        self, input: MLOperand, *, min_value: float | None = None, max_value: float | None = None, label: str = ""
    ) -> MLOperand:
        """The bounds are cast to the input's type. For floats, a bound that is NaN does not apply."""
        call = self._begin("clamp", label, input)
        bounds = []
        for name, given, unbounded in (("min_value", min_value, -math.inf), ("max_value", max_value, math.inf)):
            bound = call.number(name, unbounded if given is None else given, input.data_type)
            bounds.append(np.array(unbounded, input.data_type) if np.isnan(bound) else bound)
        call.require(bounds[0] <= bounds[1], f"min_value is {bounds[0]}, above max_value, {bounds[1]}.")
        return call.result(call.node("Clip", input, *bounds))

    def cast(self, input: MLOperand, data_type: DTypeLike, *, label: str = "") -> MLOperand:
        """Each element converted to `data_type`."""
        call = self._begin("cast", label, input)
        name = data_type_name(data_type)
        return call.result(call.cast(input, name), data_type=name)
