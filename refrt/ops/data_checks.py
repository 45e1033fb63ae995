"""Checks on the values inside a tensor. On a device they are the only places where a kernel waits for its data."""

import numpy as np

from refrt.errors import InvalidInputError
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


def require_below(name: str, x: Array, end: int) -> None:
    """Check lengths, and indices that may not count from the end."""
    require_within(x, 0, end - 1, name)


def check_indices(indices: Array, size: int, axis: int) -> None:
    """Check indices that may count from the end."""
    require_within(indices, -size, size - 1, "index", f" for axis {axis} of size {size}")
