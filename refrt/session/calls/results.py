"""Makes a run's results the caller's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refrt.values.arrays import Value
from refrt.values.memory import owner
from refrt.values.sequence import TensorSequence


def hand_over(results: Sequence[Value], borrowed: Sequence[Value]) -> list[Any]:
    """The results, writable and contiguous. They share memory with no weight, `borrowed` value or other result."""
    owners = {id(owner(value) if isinstance(value, np.ndarray) else value) for value in borrowed}
    return [_own(result, owners) for result in results]


def _own(value: Value, owners: set[int]) -> Any:
    if isinstance(value, np.ndarray):
        flags, key = value.flags, id(owner(value))
        if key in owners or not (flags.writeable and flags.c_contiguous):
            return value.copy()
        owners.add(key)
    elif isinstance(value, TensorSequence):
        if value.dtype is None and id(value) not in owners:  # Maps, which no operator moves to another sequence.
            owners.add(id(value))
            return list(value)
        return [_own(item, owners) for item in value]
    elif isinstance(value, dict):
        return dict(value)
    return value
