"""Checks on the values inside a tensor. On a device they are the only places where a kernel waits for its data."""

import math
from collections.abc import Sequence

import numpy as np

from refrt import limits
from refrt.errors import InvalidInputError
from refrt.ops.checks import ints
from refrt.values.arrays import Array, namespace


def _readable(x: Array) -> bool:
    """A stream that is being captured has no values yet. CuPy wraps indices, so memory is safe without the check."""
    xp = namespace(x)
    return xp is np or not xp.cuda.get_current_stream().is_capturing()


def require_all(condition: Array, message: str) -> None:
    if _readable(condition) and not condition.all():
        raise InvalidInputError(message)


def require_within(x: Array, least: int, most: int, name: str, context: str = "") -> None:
    """Refuse an integer tensor with a value outside `least` to `most`, both included."""
    if x.size == 0 or not _readable(x):
        return
    for value in (x.item(),) if x.size == 1 else (int(x.min()), int(x.max())):
        if not least <= value <= most:
            raise InvalidInputError(f"{name} {value} is out of range{context}: it must lie in [{least}, {most}].")


def whole(value: float, name: str) -> int:
    """A count that a few operators take as a float."""
    if not math.isfinite(value):
        raise InvalidInputError(f"{name} must be a finite number, but is {value}.")
    return int(value)


def per_axis(values: Array | Sequence[int], name: str) -> tuple[int, ...]:
    """`ints` for a list with at most one entry an axis. A longer one is refused before it is multiplied or shown."""
    entries = ints(values)
    if len(entries) > limits.MAX_AXES:
        raise InvalidInputError(f"{name} has {len(entries):,} entries, but no tensor has over {limits.MAX_AXES} axes.")
    return entries


def check_indices(indices: Array, size: int, axis: int) -> None:
    require_within(indices, -size, size - 1, "index", f" for axis {axis} of size {size}")
