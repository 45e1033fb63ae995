"""What the contrib operators share. They have no ONNX schema, so each checks its own inputs' presence and types."""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from refrt.errors import InvalidInputError, InvalidModelError, UnsupportedError, listed, quoted
from refrt.ops.operands import require_rank
from refrt.ops.registry import op
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace

T = TypeVar("T")

contrib_op = functools.partial(op, domain="com.microsoft")


def like_first_input(shape: Any, *others: Any, **attributes: Any) -> list[Any]:
    """The shape rule of an operator whose one output is shaped like its first input."""
    return [shape]


def given(name: str, x: Array | None) -> Array:
    """An input that is required although it follows an optional one, or that other inputs call for."""
    if x is None:
        raise InvalidModelError(f"its required input {quoted(name)} is missing.")
    return x


def supported(name: str, value: T, choices: Collection[T]) -> T:
    if value not in choices:
        raise UnsupportedError(
            f"its attribute {quoted(name)} is {quoted(value)}, but refrt implements only {listed(choices, 16)}.\n"
            "Export the model without this option."
        )
    return value


def require_floats(**inputs: Array | None) -> None:
    for name, x in inputs.items():
        if x is not None and x.dtype not in dtypes.FLOATS:
            raise InvalidInputError(f"{name} must hold floats, but is {dtypes.display_name(x.dtype)}.")


def require_integers(**inputs: Array | None) -> None:
    for name, x in inputs.items():
        if x is not None and x.dtype.kind not in "iu":
            raise InvalidInputError(f"{name} must hold integers, but is {dtypes.display_name(x.dtype)}.")


def require_bytes(name: str, x: Array, zero_point: Array | None = None) -> None:
    if x.dtype.kind not in "iu" or x.itemsize != 1:
        raise InvalidInputError(f"{name} must be int8 or uint8, but is {dtypes.display_name(x.dtype)}.")
    if zero_point is not None and zero_point.dtype != x.dtype:
        raise InvalidInputError(f"the zero point of {name} must be {dtypes.display_name(x.dtype)} too.")


def channels_first(function: Callable[[Array], Array], channels_last: int = 1) -> Callable[[Array], Array]:
    """A function of images [N, C, ...], made to take and give [N, ..., C] if `channels_last` is set."""

    def apply(x: Array) -> Array:
        require_rank("X", x, 3)
        xp = namespace(x)
        return xp.moveaxis(function(xp.moveaxis(x, -1, 1)), 1, -1) if channels_last else function(x)

    return apply
