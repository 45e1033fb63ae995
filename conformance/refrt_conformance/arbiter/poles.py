"""The points at which infinity is an operator's true result for finite inputs, and no overflow."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from refrt.values.arrays import Array, Value

POLES: dict[str, tuple[str, Callable[..., Array]]] = {
    "Atanh": ("is given 1 or -1", lambda x: np.abs(x) == 1),
    "Div": ("divides by zero", lambda _, divisor: divisor == 0),
    "Log": ("takes the logarithm of zero", lambda x: x == 0),
    "Pow": ("raises zero to a negative power, which divides by zero", lambda base, _: base == 0),
    "Reciprocal": ("divides by zero", lambda x: x == 0),
    "ReduceLogSum": ("takes the logarithm of zero", lambda x, *_: np.isfinite(x).all()),
}
"""For each operator that has one: what happens at its pole, and the elements that may lie there."""


def at_pole(node: ir.Node, inputs: Sequence[Value], result: Array) -> Array:
    """The elements of a result that are infinite because of a pole."""
    if node.domain or node.op_type not in POLES:
        return np.zeros(result.shape, bool)
    there = np.asarray(POLES[node.op_type][1](*inputs))
    # Before opset 7, `axis` aligns the operands otherwise than NumPy does.
    return np.asarray(np.isinf(result) & (there.any() if "axis" in node.attributes else there))
