"""Python's operators on tensors. They keep Python's meaning, whichever opset is active."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refrt.eager._context import current_context
from refrt.eager._devices import place
from refrt.eager._domains import LATEST_ONNX_OPSET
from refrt.eager._literals import from_literal, is_literal
from refrt.errors import InvalidInputError, UnsupportedError
from refrt.values import dtypes
from refrt.values.device import HOST
from refrt.values.memory import has_views
from refrt.values.tensor import Tensor

_DIRECT = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "mod": "Mod",
    "matmul": "MatMul",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "eq": "Equal",
    "neg": "Neg",
    "pos": "Identity",
    "abs": "Abs",
}
_LOGICAL = {"and_": "And", "or_": "Or", "xor": "Xor", "invert": "Not"}


def apply(name: str, *operands: Any) -> Any:
    """`name` is that of a function in Python's `operator` module."""
    if name == "getitem":
        return _subscript(*operands)
    for x in operands:
        if type(x) is not Tensor and not (is_literal(x) or isinstance(x, np.generic) or hasattr(x, "__dlpack__")):
            return NotImplemented
    if name in _DIRECT:
        return _run(_DIRECT[name], *operands)
    if name in _LOGICAL:
        return _run(_LOGICAL[name] if _dtype(*operands) == dtypes.BOOL else f"Bitwise{_LOGICAL[name]}", *operands)
    return _COMPOSED[name](*operands)


def _run(op: str, *inputs: Any, **attributes: Any) -> Any:
    return current_context().dispatch(op, inputs, attributes, opset=LATEST_ONNX_OPSET)


def _dtype(*operands: Any) -> dtypes.DType:
    return next(x.dtype for x in operands if isinstance(x, Tensor))


def _true_divide(a: Any, b: Any) -> Any:
    """Div truncates integers, so they are divided as float32."""
    if all(is_literal(x) or Tensor(x).dtype in dtypes.INTEGERS for x in (a, b)):
        a, b = (x if is_literal(x) else _run("Cast", x, to=dtypes.FLOAT32) for x in (a, b))
    return _run("Div", a, b)


def _floor_divide(a: Any, b: Any) -> Any:
    """The truncated quotient, less one wherever the two kinds of remainder differ."""
    quotient, floored, truncated = _run("Div", a, b), _run("Mod", a, b), _run("Mod", a, b, fmod=1)
    if quotient.dtype in dtypes.FLOATS:
        # 1.0 / 0.1 may round up to 10, although 0.1 goes into 1.0 only 9 times.
        exact = _run("Round", _run("Div", _run("Sub", a, truncated), b))
        quotient = _run("Where", _run("IsNaN", truncated), quotient, exact)
    return quotient - _run("CastLike", (floored < truncated) | (floored > truncated), quotient)


def _power(base: Any, exponent: Any) -> Any:
    """Pow has a type variable for each operand, so nothing else would give a Python number the tensor's type."""
    dtype = _dtype(base, exponent)
    if is_literal(base) and (dtype in dtypes.FLOATS or from_literal(base).dtype.kind != "f"):
        base = place(from_literal(base, dtype), HOST, exponent.memory)
    elif is_literal(exponent) and dtype == dtypes.FLOAT64:
        exponent = place(from_literal(exponent, dtype), HOST, base.memory)
    if not is_literal(base) and Tensor(base).dtype in dtypes.INTEGERS and (wide := _fraction_dtype(exponent)):
        base = _run("Cast", base, to=wide)
    return _run("Pow", base, exponent)


def _fraction_dtype(exponent: Any) -> dtypes.DType | None:
    """The type of an integer's power, if that need not be whole. Pow would truncate it."""
    if not is_literal(exponent):
        dtype = Tensor(exponent).dtype
        return dtype if dtype in dtypes.FLOATS else None
    array = from_literal(exponent)
    return dtypes.FLOAT32 if array.dtype.kind == "f" or (array.dtype.kind == "i" and (array < 0).any()) else None


_COMPOSED: dict[str, Callable[[Any, Any], Any]] = {
    "truediv": _true_divide,
    "floordiv": _floor_divide,
    "pow": _power,
    "ne": lambda a, b: _run("Not", _run("Equal", a, b)),
    "lshift": lambda a, b: _run("BitShift", a, b, direction="LEFT"),
    "rshift": lambda a, b: _run("BitShift", a, b, direction="RIGHT"),
}


def _subscript(x: Tensor, index: Any) -> Tensor:
    """NumPy's indexing, which gives views for slices."""
    if not has_views(x.data):
        raise UnsupportedError(f"a tensor on {x.device} cannot be indexed.\nUse x.cpu() first.")
    parts = [
        (part.numpy() if x.memory is HOST else part.data) if isinstance(part, Tensor) else part
        for part in (index if isinstance(index, tuple) else (index,))
    ]
    if not any(part is Ellipsis for part in parts):
        parts.append(Ellipsis)  # So that a single element stays an array.
    try:
        return Tensor(x.data[tuple(parts)], x.memory)
    except (IndexError, TypeError, ValueError) as error:
        raise InvalidInputError(f"a tensor of shape {list(x.shape)} cannot be indexed so: {error}.") from error
