"""Casts, quantization and packed formats."""

import math

import ml_dtypes
import numpy as np
from numpy.random import RandomState

from refrt.ops.cast import FLOAT8E8M0, finite_range
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType
from refrt_conformance.case import Tolerance
from refrt_conformance.cells.sources import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    Source,
    among,
    anything,
    by_type,
    given,
    positive,
    some,
    typed,
)
from refrt_conformance.cells.variants import Given, computes, moves

_FLOAT8 = [dtype for dtype in dtypes.ALL if dtype.name.startswith("float8") and dtype != FLOAT8E8M0]
_WIDE_FLOATS = (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32, dtypes.FLOAT64)
_WHOLE = (0, 1, -1, 2, -2, 3, 4, 6, -8, 12, 64, -96, 128, 1024, 2**24 + 1, 2**53 + 1, -(2**60) - 1)
_FRACTIONS = (0.5, -0.25, 0.1, 1.7, -2.6, 3.3, 5.1, 0.013, 29.9, -333.3)


def _holds(dtype: DType, value: float) -> bool:
    """Whether a value lies within a type's range. Only a float takes a fraction."""
    if dtype not in NUMBERS:
        return True
    least, most = finite_range(dtype)
    return least <= value <= most and (dtype in FLOATS or value == int(value))


def _castable(target: DType) -> Source:
    """Values in both types' ranges. Rounding to an integer and the text of a float are left open by the spec."""

    def draw(random: RandomState, dtype: DType) -> Array:
        if dtype == dtypes.BOOL:
            return typed([True, True] if target == FLOAT8E8M0 else [True, False, True], dtype)
        values = [value for value in (*_WHOLE, *_FRACTIONS) if _holds(dtype, value) and _holds(target, value)]
        if dtype == dtypes.STRING:
            return typed([str(value) for value in values if target != dtypes.BOOL or value in (0, 1)], dtype)
        held = np.stack([typed(value, dtype) for value in values])
        return held[[_holds(target, float(value)) for value in held]] if dtype in FLOATS else held

    return Source(draw)


for _target in (dtype for dtype in dtypes.ALL if dtype.kind != "c"):
    _name, _code = f"to_{dtypes.display_name(_target)}", dtypes.to_code(_target)
    _types = set(dtypes.ALL) - FLOATS if _target == dtypes.STRING else dtypes.ALL
    _first = Given(_castable(_target), to=dtypes.schema_name(_target).upper()).until(5)
    for _operator, _call in (
        ("Cast", _first),
        ("Cast", Given(_castable(_target), to=_code).since(6)),
        ("CastLike", Given(_castable(_target), anything(2).of(_target))),
    ):
        moves(_operator, **{_name: _call.giving(_target).only(_types)})

_OVERFLOWING = given([1e5, -1e5, 6e4, 500, -0.0, math.nan, 1e-9])
_SCALES = given([0.3, 0.75, 1, 1.5, 2.9, 100])
for _target in _FLOAT8:
    for _name, _saturate in ("saturated", 1), ("unsaturated", 0):
        _name = f"{_name}_{_target.name}"
        _from = dtypes.FLOAT32, dtypes.FLOAT64
        moves("Cast", **{_name: Given(_OVERFLOWING, to=dtypes.to_code(_target), saturate=_saturate).only(_from)})
        moves("CastLike", **{_name: Given(_OVERFLOWING, some(1).of(_target), saturate=_saturate).only(_from)})
for _mode in "down", "nearest":
    _name = f"rounded_{_mode}"
    moves("Cast", **{_name: Given(_SCALES, to=dtypes.to_code(FLOAT8E8M0), round_mode=_mode).only(_WIDE_FLOATS)})
    moves("CastLike", **{_name: Given(_SCALES, some(1).of(FLOAT8E8M0), round_mode=_mode).only(_WIDE_FLOATS)})
moves(
    "Cast",
    wrapped=Given(anything(19), to=dtypes.to_code(np.dtype(np.int8))).since(13).only(INTEGERS),
    special=Given([math.inf, -math.inf, math.nan, -0.0], to=dtypes.to_code(dtypes.FLOAT16)).since(6).only(_WIDE_FLOATS),
    special_words=Given(["INF", "+inf", "-InF", "NaN", "1e-5", "1E8"], to=1).only([dtypes.STRING]),
    scalar=Given(among([1]), to=1).since(6).only(NUMBERS),
    empty=Given(anything(0, 2), to=1).since(6),
)


def _unsigned(bits: int) -> DType:
    """A type that takes every pattern of bits. Only one other type is as wide as complex128: itself."""
    return np.dtype({2: ml_dtypes.uint2, 4: ml_dtypes.uint4, 128: np.complex128}.get(bits) or f"u{bits // 8}")


# The last bit of a float64 from `anything` depends on the machine, and here it would show in an integer.
_PATTERNS = by_type(anything(3, 5), {dtypes.FLOAT64: some(3, 5, low=-40, high=40)})
moves(
    "BitCast",
    plain=Given(_PATTERNS, to=lambda cell: dtypes.to_code(_unsigned(dtypes.bit_width(cell.dtype)))),
    scalar=Given(anything(), to=lambda cell: dtypes.to_code(cell.dtype)),
    to_float=Given(some(7, low=2**29, high=2**30), to=1).only([dtypes.INT32, np.dtype(np.uint32)]),
)

# Scales are powers of two, so that the division is exact in any precision, and a tie is a tie everywhere.
_STEPS = among([value / 2 for value in range(-9, 10)] + [-600, 600], 2, 4, 5)


def _scales(*shape: int) -> Source:
    return among([1, 2, 4], *shape)


def _zero_points(dtype: DType, *shape: int) -> Source:
    return (some(*shape, low=-5, high=9) if dtype in INTEGERS else among([0], *shape)).of(dtype)


_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
for _target in dtypes.ALL:
    if _target in NUMBERS and _target.itemsize <= 2 and _target not in (*_WIDE_FLOATS, FLOAT8E8M0):
        moves("QuantizeLinear", **{f"to_{_target.name}": Given(_STEPS, _scales(), _zero_points(_target))})
moves(
    "QuantizeLinear",
    no_zero_point=Given(_STEPS, _scales()),
    per_axis=Given(_STEPS, _scales(4), _zero_points(_INT8, 4)).since(13),
    last_axis=Given(_STEPS, _scales(5), _zero_points(_UINT8, 5), axis=-1),
    blocked=Given(_STEPS, _scales(2, 4, 3), _zero_points(_INT8, 2, 4, 3), axis=2, block_size=2),
    output_dtype=Given(_STEPS, _scales(), output_dtype=dtypes.to_code(_INT8)),
    precision=Given(_STEPS, _scales(), precision=dtypes.to_code(dtypes.FLOAT16)),
    unsaturated=Given(_STEPS, _scales(), _zero_points(_FLOAT8[0]), saturate=0),
    empty=Given(some(0, 2), _scales()),
)

_CODES = some(2, 4, 5, low=-100, high=100)
_SHIFTED = INTEGERS - {dtypes.INT32}
computes(
    "DequantizeLinear",
    plain=Given(_CODES, positive(), some()).only(_SHIFTED),
    no_zero_point=Given(_CODES, positive()),
    per_axis=Given(_CODES, positive(4), some(4)).since(13).only(_SHIFTED),
    first_axis=Given(_CODES, positive(2), axis=-3),
    blocked=Given(_CODES, positive(2, 4, 3), some(2, 4, 3), axis=2, block_size=2).only(_SHIFTED),
    half_scale=Given(_CODES, positive().of(dtypes.FLOAT16)),
    output_dtype=Given(_CODES, positive(), output_dtype=dtypes.to_code(dtypes.FLOAT16)),
    exponent_scale=Given(_CODES, positive(2, 2, 5).of(FLOAT8E8M0), block_size=2, output_dtype=1),
    empty=Given(some(0, 2), positive()),
)
computes(
    "DynamicQuantizeLinear",
    **{
        name: Given(x).outputs(3).within(Tolerance(rtol=1e-6, atol=0))
        for name, x in {"plain": some(5, 7), "positive": positive(19), "negative": some(19, high=-1)}.items()
    },
)

moves(
    "Pack",
    plain=Given(some(2, 11, low=0, high=7), bits=3),
    words=Given(some(9, 2, low=0, high=31), bits=5, axis=0, output_type=dtypes.to_code(np.dtype(np.uint32))),
    radix=Given(some(2, 12, low=0, high=2), radix=3, group_size=5),
    empty=Given(some(2, 0), bits=4),
)
moves(
    "Unpack",
    plain=Given(anything(2, 2), 4, bits=4).only([_UINT8]),
    words=Given(anything(2, 3), 16, bits=4, axis=0).only([np.dtype(np.uint32)]),
    radix=Given(some(2, 3, low=0, high=242), 15, radix=3, group_size=5).only([_UINT8]),
)

_BLOCK_BYTES = {
    32: {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18},
    64: {"q2_0": 18, "nvfp4": 36},
    128: {"q1_0": 18},
    256: {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292, "tq1_0": 54, "tq2_0": 66}
    | {"iq1_s": 50, "iq1_m": 56, "iq2_xxs": 66, "iq2_xs": 74, "iq2_s": 82, "iq3_xxs": 98, "iq3_s": 110, "iq4_xs": 136},
}
"""The bytes in one block of each format, by the number of elements in it. Bytes below 64 keep every scale finite."""

for _elements, _formats in _BLOCK_BYTES.items():
    for _name, _bytes in _formats.items():
        _call = Given(some(2 * _bytes, low=0, high=63), format=f"gguf:{_name}", shape=[2, _elements])
        computes("DequantizePacked", **{_name: _call})
computes(
    "DequantizePacked",
    mxfp4=Given(some(34, low=116, high=131), format="gguf:mxfp4", shape=[2, 32]),
    half=Given(some(34, low=0, high=63), format="gguf:q8_0", shape=[32], output_dtype=dtypes.to_code(dtypes.FLOAT16)),
)
