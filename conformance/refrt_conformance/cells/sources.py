"""Descriptions of values. Each is drawn only when a case is built, in the element type that its place calls for."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import RandomState  # Its streams are frozen across NumPy's releases.
from numpy.typing import DTypeLike

from refrt.ops.cast import FLOAT8E8M0, finite_range
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

FLOATS, INTEGERS = dtypes.FLOATS, dtypes.INTEGERS
NUMBERS = FLOATS | INTEGERS
SIGNED = frozenset(dtype for dtype in NUMBERS if finite_range(dtype)[0] < 0)
LONG = frozenset({dtypes.INT64, np.dtype(np.uint64)})
_WORDS = ("", "a", "b", "onnx", "two words", "Zebra", "größe", "数", "0", " padded ")


@dataclass(frozen=True)
class Source:
    draw: Callable[[RandomState, DType], Any]
    form: str = "tensor({})"
    """The value's type as schemas spell it, with a place for the element type."""
    dtype: DType | None = None
    """The element type, where the cell and the schema are not to decide it."""

    def of(self, dtype: DTypeLike) -> "Source":
        return dataclasses.replace(self, dtype=np.dtype(dtype))

    def spelling(self, dtype: DType) -> str:
        return self.form.format(dtypes.schema_name(dtype))


def as_source(value: Any) -> Source:
    return value if isinstance(value, Source) else given(value)


def given(values: Any) -> Source:
    return Source(lambda _, dtype: typed(values, dtype))


def typed(values: Any, dtype: DType) -> Array:
    if dtype.type.__module__ == "numpy" and not isinstance(values, np.ndarray):
        return np.array(values, dtype)  # Directly, so that a uint64 above 2**63 does not pass through a float.
    return np.asarray(values).astype(dtype)


def some(*shape: int, low: float = -3, high: float = 3) -> Source:
    """Numbers from `low` to `high`, as far as the type has them. Other types take any of their values."""

    def draw(random: RandomState, dtype: DType) -> Array:
        if dtype not in NUMBERS or dtype == FLOAT8E8M0:
            return _anything(random, dtype, shape)
        least, most = max(low, finite_range(dtype)[0]), min(high, finite_range(dtype)[1])
        if dtype in INTEGERS:
            return typed(random.randint(math.ceil(least), math.floor(most) + 1, shape, np.int64), dtype)
        # `random.uniform` would do the same, but some compilers fuse its two steps, which changes the last bit.
        return typed(np.asarray(least + (most - least) * random.random_sample(shape)), dtype)

    return Source(draw)


def small(*shape: int) -> Source:
    return some(*shape, low=-1, high=1)


def positive(*shape: int) -> Source:
    return some(*shape, low=0.5, high=3)


def anything(*shape: int) -> Source:
    """Finite values that use all the bits of their type, for operators that must not alter them."""
    return Source(lambda random, dtype: _anything(random, dtype, shape))


def _anything(random: RandomState, dtype: DType, shape: tuple[int, ...]) -> Array:
    if dtype == dtypes.STRING:
        return _picked(random, _WORDS, dtype, shape)
    if dtype == dtypes.BOOL:
        return _picked(random, (False, True), dtype, shape)
    if dtype == FLOAT8E8M0:
        return typed(2.0 ** random.randint(-6, 7, shape), dtype)
    if dtype.kind == "c":
        return typed(random.normal(size=shape) + 1j * random.normal(size=shape), dtype)
    least, most = finite_range(dtype)
    if dtype in INTEGERS:
        return typed(random.randint(int(least), int(most) + 1, shape, np.int64 if least else np.uint64), dtype)
    return typed(np.clip(random.normal(size=shape) * 4.0 ** random.randint(-1, 3, shape), least, most), dtype)


def among(values: Sequence[Any], *shape: int) -> Source:
    """Some of `values`, with repeats. An unsigned type gets their magnitudes."""

    def draw(random: RandomState, dtype: DType) -> Array:
        unsigned = dtype in INTEGERS and dtype not in SIGNED
        return _picked(random, [abs(value) for value in values] if unsigned else values, dtype, shape)

    return Source(draw)


def few(*shape: int) -> Source:
    """Three different values, with many repeats."""
    return Source(lambda random, dtype: _picked(random, _anything(random, dtype, (3,)), dtype, shape))


def _picked(random: RandomState, values: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    pool = typed(values, dtype)
    return pool[random.randint(0, len(pool), math.prod(shape))].reshape(shape)


def distinct(*shape: int) -> Source:
    """Whole numbers, no two of them equal. Every type of 8 bits or more holds up to 250 of them exactly."""

    def draw(random: RandomState, dtype: DType) -> Array:
        count = math.prod(shape)
        return typed(random.permutation(count).reshape(shape) - count // 2 * (dtype in SIGNED), dtype)

    return Source(draw)


def huge(*shape: int) -> Source:
    """Integers near 2**55, which lie closer together than float64 can tell."""
    return Source(lambda random, dtype: typed(2**55 + random.randint(1, 7, shape, np.int64), dtype))


def by_type(usual: Source, others: Mapping[DType, Source]) -> Source:
    return Source(lambda random, dtype: others.get(dtype, usual).draw(random, dtype))


def sequence(*items: Source) -> Source:
    return Source(lambda random, dtype: [item.draw(random, dtype) for item in items], "seq(tensor({}))")


def optional(source: Source, *, present: bool = True) -> Source:
    return Source(source.draw if present else lambda *_: None, f"optional({source.form})")


def mapping(keys: Sequence[int] | Sequence[str], values: Source) -> Source:
    key_type = "string" if isinstance(keys[0], str) else "int64"
    return Source(
        lambda random, dtype: dict(zip(keys, values.draw(random, dtype), strict=True)), f"map({key_type},tensor({{}}))"
    )
