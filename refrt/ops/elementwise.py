"""Arithmetic, element by element."""

import functools
from collections.abc import Callable

import numpy as np

from refrt.ops.broadcasting import binary_op, check_broadcast, require_same_shape
from refrt.ops.cast import finite_range
from refrt.ops.checks import one_of, present, single
from refrt.ops.data_checks import require_all
from refrt.ops.registry import op
from refrt.ops.sums import accumulator
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace, special

_UFUNCS = {
    "Abs": "absolute",
    "Acos": "arccos",
    "Acosh": "arccosh",
    "Asin": "arcsin",
    "Asinh": "arcsinh",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Log": "log",
    "Log1p": "log1p",
    "Neg": "negative",
    "Reciprocal": "reciprocal",
    "Round": "rint",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
"""The operators that mean exactly what one function of the array library means."""


def _unary(ufunc: str) -> Callable[[Array], Array]:
    def apply(x: Array) -> Array:
        return getattr(namespace(x), ufunc)(x)

    return apply


for _name, _ufunc in _UFUNCS.items():
    op(_name)(_unary(_ufunc))


@op("Erf")
def erf(x: Array) -> Array:
    return special(x).erf(x)


@binary_op("Add")
def add(a: Array, b: Array) -> Array:
    return a + b


@binary_op("Sub")
def sub(a: Array, b: Array) -> Array:
    return a - b


@binary_op("Mul")
def mul(a: Array, b: Array) -> Array:
    return a * b


@binary_op("Div")
def div(a: Array, b: Array) -> Array:
    """Integers round toward zero."""
    if a.dtype.kind == "f":
        return a / b
    _check_divisor(a, b)
    quotient = a // b
    return quotient + ((quotient < 0) & (quotient * b != a))


@op("Mod")
def mod(a: Array, b: Array, *, fmod: int) -> Array:
    one_of("fmod", fmod, (0, 1))
    check_broadcast(a, b)
    if a.dtype.kind != "f":
        _check_divisor(a, b)
    return namespace(a, b).fmod(a, b) if fmod else a % b


def _check_divisor(a: Array, b: Array) -> None:
    if a.size:
        require_all(b != 0, "an integer is divided by zero.")


@binary_op("Pow")
def power(x: Array, y: Array) -> Array:
    xp = namespace(x, y)
    if x.dtype.kind != "f":
        return _power_of_integers(x, y)
    if isinstance(y, np.ndarray) and y.size == 1 and y.ndim <= x.ndim:
        # Norms square and the tanh form of GELU cubes; the general routine is many times slower.
        if y.item() == 2:
            return x * x
        if y.item() == 3 and x.dtype == dtypes.FLOAT32:
            return xp.square(x, dtype=dtypes.FLOAT64) * x
    if y.dtype.kind == "f":
        return xp.power(x, y)
    # A large exponent loses its parity as a float, so the sign is settled apart.
    magnitude = xp.power(xp.abs(x), y.astype(dtypes.FLOAT64))
    return xp.where(y & 1, xp.copysign(magnitude, x), magnitude)


def _power_of_integers(x: Array, y: Array) -> Array:
    """Exact wherever the exponent is whole. A fraction is truncated, and an overflow wraps as it does in Mul."""
    xp = namespace(x, y)
    require_all(~((x == 0) & (y < 0)), "the integer zero is raised to a negative power.")
    if y.dtype.kind == "f":
        whole = (y == xp.rint(y)) & (xp.abs(y) < 2.0**63)
        exact = _power_of_integers(x, xp.where(whole, y, 0).astype(dtypes.INT64))
        return xp.where(whole, exact, xp.power(x.astype(dtypes.FLOAT64), y).astype(x.dtype))
    exponent = xp.where(y < 0, y & 1, y).astype(np.uint64)
    wrapped = xp.power(x.astype(np.uint64), exponent).astype(x.dtype)
    return xp.where((y < 0) & (xp.abs(x) != 1), 0, wrapped)


def _fold(ufunc: str, inputs: tuple[Array, ...], version: int) -> Array:
    if version < 8:
        require_same_shape(*inputs)
    else:
        check_broadcast(*inputs)
    return functools.reduce(getattr(namespace(*inputs), ufunc), inputs)


@op("Max")
def maximum(*inputs: Array, version: int) -> Array:
    return _fold("maximum", inputs, version)


@op("Min")
def minimum(*inputs: Array, version: int) -> Array:
    return _fold("minimum", inputs, version)


@op("Sum")
def total(*inputs: Array, version: int) -> Array:
    first = inputs[0].astype(accumulator(inputs[0].dtype, len(inputs)), copy=False)
    return _fold("add", (first, *inputs[1:]), version)


@op("Mean")
def mean(*inputs: Array, version: int) -> Array:
    xp, count = namespace(*inputs), len(inputs)
    y: Array = _fold("add", (inputs[0].astype(dtypes.FLOAT64), *inputs[1:]), version) / count
    if inputs[0].dtype != dtypes.FLOAT64:
        return y
    return xp.where(xp.isfinite(y), y, _fold("add", tuple(x / count for x in inputs), version))  # The sum may overflow.


@op("Clip", since=11, widen=False)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    """An omitted bound is the last finite value of the type. Where the bounds cross, the upper one wins."""
    xp = namespace(x)
    least, greatest = finite_range(x.dtype)
    floor = single("min", low) if present(low) else x.dtype.type(least)
    ceiling = single("max", high) if present(high) else x.dtype.type(greatest)
    return xp.minimum(xp.maximum(x, floor), ceiling)


@op("Clip", until=10, widen=False)
def clip_by_attributes(x: Array, *, min: float | None, max: float | None) -> Array:
    """The schema's defaults are float32's extremes, which stand for those of the input's type."""
    xp, largest = namespace(x), float(np.finfo(np.float32).max)
    low = None if min in (None, -largest) else xp.full((), min).astype(x.dtype)
    high = None if max in (None, largest) else xp.full((), max).astype(x.dtype)
    return clip(x, low, high)
