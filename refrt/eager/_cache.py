"""The cache of prepared kernels, and its key."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from refrt._cache import LruCache
from refrt.errors import InvalidInputError
from refrt.values.device import Device
from refrt.values.tensor import Tensor

LITERAL = "literal"


class KernelCacheKey(NamedTuple):
    """All that a prepared kernel depends on."""

    operator: str
    domain: str
    opset: int
    attributes: tuple[tuple[str, Hashable], ...]
    inputs: tuple[Hashable, ...]
    """The element type and shape of each tensor; None for an omitted input. Python's numbers may add "literal"."""
    output_count: int | None
    """None for the operator's own number."""
    device: Device


class KernelCache(LruCache[KernelCacheKey, Any]):
    """The prepared kernels of an `EagerContext`. Once it is full, the one that was used longest ago goes."""

    def __init__(self, capacity: int = 4096) -> None:
        super().__init__(capacity)

    def keys(self) -> list[KernelCacheKey]:
        """The keys, from the least to the most recently used."""
        with self._lock:
            return list(self._items)

    def discard(self, key: KernelCacheKey) -> None:
        """Drop the kernel under `key`, if there is one."""
        with self._lock:
            self._items.pop(key, None)


def frozen_attributes(attributes: Mapping[str, Any]) -> tuple[tuple[str, Hashable], ...]:
    try:
        return tuple(sorted([(name, _frozen(value)) for name, value in attributes.items()]))
    except TypeError as error:
        raise InvalidInputError("attributes must be a dict from names to values.") from error


def _frozen(value: Any) -> Any:
    """Python holds 1, 1.0 and True equal, and 0.0 and -0.0, but kernels and their checks do not."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if isinstance(value, list | tuple):
        return tuple([_frozen(item) for item in value])
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()
    if kind is float:
        return kind, value.hex()
    if not isinstance(value, type) and (hasattr(value, "__dlpack__") or hasattr(value, "__array__")):
        return kind, _frozen(Tensor(value).numpy())  # By content, as that may change while the object stays.
    return kind, value if isinstance(value, Hashable) else repr(value)
