"""Comparisons, logic and selection. WebNN's truth values are uint8, and ONNX's are bool."""

import onnx_ir as ir

from refrt.webnn.call import BuilderCall, Operators
from refrt.webnn.descriptors import Shape
from refrt.webnn.recording import MLOperand, value_of


def _as_bool(call: BuilderCall, operand: MLOperand) -> ir.Value:
    """A comparison's own result where there is one, so that chains of logic need no casts."""
    truth: ir.Value | None = value_of(operand).meta.get("truth")
    return call.cast(operand, "bool") if truth is None else truth


def _as_operand(call: BuilderCall, truth: ir.Value, shape: Shape) -> MLOperand:
    value = call.cast(truth, "uint8")
    value.meta["truth"] = truth
    return call.result(value, shape, "uint8")


class Logic(Operators):
    def _compare(self, name: str, op_type: str, a: MLOperand, b: MLOperand, label: str) -> MLOperand:
        call = self._begin(name, label, a, b)
        return _as_operand(call, call.node(op_type, a, b), call.broadcast(a.shape, b.shape))

    def _connect(self, name: str, op_type: str, a: MLOperand, b: MLOperand, label: str) -> MLOperand:
        call = self._begin(name, label, a, b)
        truth = call.node(op_type, _as_bool(call, a), _as_bool(call, b))
        return _as_operand(call, truth, call.broadcast(a.shape, b.shape))

    def equal(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """A uint8 of 1 where a == b, and of 0 elsewhere."""
        return self._compare("equal", "Equal", a, b, label)

    def greater(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """A uint8 of 1 where a > b, and of 0 elsewhere."""
        return self._compare("greater", "Greater", a, b, label)

    def greater_or_equal(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """A uint8 of 1 where a >= b, and of 0 elsewhere."""
        return self._compare("greater_or_equal", "GreaterOrEqual", a, b, label)

    def lesser(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """A uint8 of 1 where a < b, and of 0 elsewhere."""
        return self._compare("lesser", "Less", a, b, label)

    def lesser_or_equal(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """A uint8 of 1 where a <= b, and of 0 elsewhere."""
        return self._compare("lesser_or_equal", "LessOrEqual", a, b, label)

    def not_equal(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """A uint8 of 1 where a != b, and of 0 elsewhere."""
        call = self._begin("not_equal", label, a, b)
        return _as_operand(call, call.node("Not", call.node("Equal", a, b)), call.broadcast(a.shape, b.shape))

    def logical_and(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """1 where neither of two uint8 operands is 0."""
        return self._connect("logical_and", "And", a, b, label)

    def logical_or(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """1 where at least one of two uint8 operands is not 0."""
        return self._connect("logical_or", "Or", a, b, label)

    def logical_xor(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """1 where exactly one of two uint8 operands is not 0."""
        return self._connect("logical_xor", "Xor", a, b, label)

    def logical_not(self, a: MLOperand, *, label: str = "") -> MLOperand:
        """1 where a uint8 operand is 0."""
        call = self._begin("logical_not", label, a)
        return _as_operand(call, call.node("Not", _as_bool(call, a)), a.shape)

    def is_nan(self, a: MLOperand, *, label: str = "") -> MLOperand:
        """A uint8 of 1 for each NaN, and of 0 elsewhere."""
        call = self._begin("is_nan", label, a)
        return _as_operand(call, call.node("IsNaN", a), a.shape)

    def is_infinite(self, a: MLOperand, *, label: str = "") -> MLOperand:
        """A uint8 of 1 for each infinity, and of 0 elsewhere."""
        call = self._begin("is_infinite", label, a)
        return _as_operand(call, call.node("IsInf", a), a.shape)

    def where(
        self, condition: MLOperand, true_value: MLOperand, false_value: MLOperand, *, label: str = ""
    ) -> MLOperand:
        """`true_value` where `condition` is not 0, and elsewhere `false_value`, with broadcasting."""
        call = self._begin("where", label, condition, true_value, false_value)
        shape = call.broadcast(condition.shape, true_value.shape, false_value.shape)
        chosen = call.node("Where", _as_bool(call, condition), true_value, false_value)
        return call.result(chosen, shape, true_value.data_type)
