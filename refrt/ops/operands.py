"""Checks on the shapes of input tensors, and small ways to shape and fill them."""

from refrt.errors import InvalidInputError
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType


def require_shape(name: str, x: Array | None, *expected: int | str) -> None:
    """Check the shape of an input, if it is given. A string names a size that is free."""
    if x is None or x.shape == expected:
        return
    if x.ndim != len(expected) or any(
        not isinstance(want, str) and want != size for want, size in zip(expected, x.shape, strict=True)
    ):
        raise InvalidInputError(f"{name} must have shape [{', '.join(map(str, expected))}], but has {list(x.shape)}.")


def require_rank(name: str, x: Array, least: int) -> None:
    if x.ndim < least:
        raise InvalidInputError(f"{name} must have rank {least} or more, but has shape {list(x.shape)}.")


def require_broadcast(name: str, x: Array | None, target: tuple[int, ...]) -> None:
    """Check that an input, if it is given, broadcasts to `target` without enlarging it."""
    if x is None:
        return
    sizes = zip(reversed(x.shape), reversed(target), strict=False)
    if x.ndim > len(target) or any(have not in (1, want) for have, want in sizes):
        raise InvalidInputError(f"{name} has shape {list(x.shape)}, which does not broadcast to {list(target)}.")


def per_channel(values: Array, rank: int) -> Array:
    """One value for each channel, shaped to broadcast against [N, C, ...] of the given rank."""
    return values.reshape(values.size, *(1,) * (rank - 2))


def blank(dtype: DType) -> str | int:
    """What fills an element that has no value: 0, or the empty string."""
    return "" if dtype == dtypes.STRING else 0
