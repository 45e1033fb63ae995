"""How a cache of keys or of values is stored: as floats, or as levels of a few bits with a scale."""

from dataclasses import dataclass

import numpy as np

from refrt.ops.cast import convert, rounded_into
from refrt.ops.checks import one_of, require
from refrt.ops.contrib.blockwise import unpacked
from refrt.ops.contrib.common import given, require_floats
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace
from refrt.values.dtypes import DType

QUANT_TYPES = ("NONE", "PER_TENSOR", "PER_CHANNEL")
FLOAT8 = dtypes.from_schema_name("float8e4m3fn")
_NIBBLE_ZERO = 8


@dataclass(frozen=True)
class CacheFormat:
    """Heads are [..., heads, sequence, head size]. A uint8 holds two levels, the first in its low bits."""

    dtype: DType
    scale: Array | None = None

    @classmethod
    def of(cls, letter: str, quant_type: str, dtype: DType, scale: Array | None, new: Array) -> "CacheFormat":
        """The format that a node asks for. `letter` is k or v, `dtype` the cache's, and `new` what is to go in it."""
        name = f"{letter}_scale"
        if one_of(f"{letter}_quant_type", quant_type, QUANT_TYPES) == "NONE":
            require(scale is None, f"{name} needs a {letter}_quant_type.")
            require(dtype in dtypes.FLOATS, f"a cache must hold floats, unless it has a {letter}_quant_type.")
            return cls(new.dtype)
        scale, (heads, _, size) = given(name, scale), new.shape[-3:]
        require_floats(**{name: scale})
        shape = (1, 1, 1) if quant_type == "PER_TENSOR" else (heads, 1, size)
        require(scale.size == shape[0] * shape[2], f"{name} must hold {shape[0] * shape[2]} scales, not {scale.size}.")
        # A float8 cache arrives widened, as every narrow float does.
        stored = FLOAT8 if dtype in dtypes.FLOATS else dtype
        require(stored in (FLOAT8, np.int8, np.uint8), "a quantized cache must be int8, uint8 or float8.")
        return cls(stored, scale.reshape(shape))

    @property
    def bits(self) -> int:
        """The width of a level, or 0 for a cache of floats."""
        return 0 if self.scale is None else 4 if self.dtype == np.uint8 else 8

    def stored(self, heads: Array) -> Array:
        """Levels of float8 come in the type of `heads`, for the kernel's result to be narrowed once."""
        if self.scale is None:
            return heads
        xp = namespace(heads)
        levels = xp.where(self.scale == 0, 0, heads / self.scale)
        if self.dtype == FLOAT8:
            return convert(levels, FLOAT8).astype(heads.dtype)
        if self.bits == 8:
            return rounded_into(levels, self.dtype)
        codes = rounded_into(levels.clip(-_NIBBLE_ZERO, _NIBBLE_ZERO - 1), np.dtype(np.int8)) + _NIBBLE_ZERO
        codes = xp.pad(codes.astype(np.uint8), [(0, 0)] * (heads.ndim - 1) + [(0, heads.shape[-1] % 2)])
        return codes[..., ::2] | codes[..., 1::2] << 4

    def restored(self, stored: Array, like: Array) -> Array:
        """Heads of the size and type of `like`."""
        if self.scale is None:
            return stored
        if self.bits == 4:
            stored = unpacked(stored, 4, like.dtype)[..., : like.shape[-1]] - _NIBBLE_ZERO
        return (stored * self.scale).astype(like.dtype, copy=False)
