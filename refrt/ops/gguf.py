"""DequantizePacked: the block formats of GGUF files.

A decoder gets a record array with one record a block, and returns the blocks' values as the rows of a float32 matrix.
The spec rounds each product and sum to float32, so the order of the arithmetic here is part of the result.
"""

import functools
import json
from collections.abc import Callable, Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops.cast import convert
from refrt.ops.checks import float_type, one_of, require
from refrt.ops.registry import op
from refrt.ops.shape import checked_shape
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

_Decoder = Callable[[Array], Array]

_NONLINEAR_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
_DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
_BLOCKS_AT_ONCE = 1024
"""Weights are large; in pieces, the decoders' temporaries stay small."""


class _Format(NamedTuple):
    elements: int
    layout: DType
    decode: _Decoder


_FORMATS: dict[str, _Format] = {}


@op("DequantizePacked", device=False)
def dequantize_packed(x: Array, *, format: str, shape: Sequence[int], output_dtype: int) -> Array:
    elements, layout, decode = _FORMATS[one_of("format", format, _FORMATS)]
    dtype = float_type("output_dtype", output_dtype)
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise InvalidModelError(f"the shape {list(shape)} does not end in a multiple of {elements}, as {format} needs.")
    y = np.empty(checked_shape(shape, dtype), dtype).reshape(-1, elements)
    size = len(y) * layout.itemsize
    require(x.shape == (size,), f"the shape {list(shape)} in {format} needs a list of {size} bytes.")
    blocks = np.ascontiguousarray(x).view(layout)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        piece = slice(start, start + _BLOCKS_AT_ONCE)
        y[piece] = convert(decode(blocks[piece]), dtype)
    return y.reshape(shape)


def _format(name: str, elements: int, /, **fields: str) -> Callable[[_Decoder], _Decoder]:
    """Register a decoder. `fields` lists a block's contents in order, each as a count and a NumPy type code."""

    def register(decode: _Decoder) -> _Decoder:
        layout = [(field, f"<{code[-2:]}", (int(code[:-2] or 1),)) for field, code in fields.items()]
        _FORMATS[f"gguf:{name}"] = _Format(elements, np.dtype(layout), decode)
        return decode

    return register


def _fields(words: Array, bits: int, run: int = 1, count: int | None = None) -> Array:
    """The bit fields of each row: the lowest field of `run` words in turn, then their next field, and so on."""
    shifts = np.arange(count or 8 * words.itemsize // bits, dtype=words.dtype)[:, None] * bits
    fields = (words.reshape(len(words), -1, 1, run) >> shifts) & (2**bits - 1)
    return fields.reshape(len(words), -1).astype(np.int16)


def _times(scales: Array, values: Array) -> Array:
    """Each row of `values` falls into as many equal groups as that row of `scales` has entries."""
    groups = values.astype(np.float32).reshape(*scales.shape, -1)
    return (scales.astype(np.float32)[..., None] * groups).reshape(len(values), -1)


def _minus(values: Array, offsets: Array) -> Array:
    return (values.reshape(*offsets.shape, -1) - offsets[..., None]).reshape(values.shape)


# One scale for a block.


@_format("q8_0", 32, d="f2", q="32i1")
@_format("q8_1", 32, d="f2", total="f2", q="32i1")
@_format("q8_k", 256, d="f4", q="256i1", totals="16i2")
def _q8(block: Array) -> Array:
    return _times(block["d"], block["q"])


@_format("q5_0", 32, d="f2", high="4u1", q="16u1")
def _q5_0(block: Array) -> Array:
    return _times(block["d"], _five_bits(block) - 16)


@_format("q5_1", 32, d="f2", m="f2", high="4u1", q="16u1")
def _q5_1(block: Array) -> Array:
    return _times(block["d"], _five_bits(block)) + block["m"]


def _five_bits(block: Array) -> Array:
    return _fields(block["q"], 4, 16) | _fields(block["high"], 1) << 4


@_format("q4_0", 32, d="f2", q="16u1")
def _q4_0(block: Array) -> Array:
    return _times(block["d"], _fields(block["q"], 4, 16) - 8)


@_format("q4_1", 32, d="f2", m="f2", q="16u1")
def _q4_1(block: Array) -> Array:
    return _times(block["d"], _fields(block["q"], 4, 16)) + block["m"]


@_format("iq4_nl", 32, d="f2", q="16u1")
def _iq4_nl(block: Array) -> Array:
    return _times(block["d"], _NONLINEAR_LEVELS[_fields(block["q"], 4, 16)])


@_format("q2_0", 64, d="f2", q="16u1")
def _q2_0(block: Array) -> Array:
    return _times(block["d"], _fields(block["q"], 2) - 1)


@_format("q1_0", 128, d="f2", q="16u1")
def _q1_0(block: Array) -> Array:
    return _times(block["d"], 2 * _fields(block["q"], 1) - 1)


@_format("tq2_0", 256, q="64u1", d="f2")
def _tq2_0(block: Array) -> Array:
    return _times(block["d"], _fields(block["q"], 2, 32) - 1)


@_format("tq1_0", 256, first="32u1", second="16u1", third="4u1", d="f2")
def _tq1_0(block: Array) -> Array:
    """A byte is a fraction in base 3. Multiplying by 3, with wrap-around, brings its next digit to the top."""
    powers = 3 ** np.arange(5, dtype=np.uint8)[:, None]
    runs = [block[name][:, None] * powers[:digits] for name, digits in (("first", 5), ("second", 5), ("third", 4))]
    fractions = np.hstack([run.reshape(len(block), -1) for run in runs]).astype(np.int16)
    return _times(block["d"], (3 * fractions >> 8) - 1)


# float4 values. The table holds them doubled and the scales are halved, which keeps the largest scale finite.


@_format("mxfp4", 32, exponent="u1", q="16u1")
def _mxfp4(block: Array) -> Array:
    scales = np.ldexp(1.0, block["exponent"].astype(np.int32) - 128)
    return _times(scales, _DOUBLED_FLOAT4[_fields(block["q"], 4, 16)])


@_format("nvfp4", 64, scales="4u1", q="32u1")
def _nvfp4(block: Array) -> Array:
    codes = block["scales"].astype(np.int32)
    exponent, mantissa = codes >> 3 & 15, codes & 7
    scales = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 11)
    return _times(np.where(codes == 127, 0, scales), _DOUBLED_FLOAT4[_fields(block["q"], 4, 8)])


# A scale for the block, times a small integer for each group within it.


@_format("q2_k", 256, scales="16u1", q="64u1", d="f2", m="f2")
def _q2_k(block: Array) -> Array:
    values = _times(_times(block["d"], block["scales"] & 15), _fields(block["q"], 2, 32))
    return _minus(values, _times(block["m"], block["scales"] >> 4))


@_format("q3_k", 256, high="32u1", q="64u1", scales="8u1", scales_high="4u1", d="f2")
def _q3_k(block: Array) -> Array:
    scales = _fields(block["scales"], 4, 8) | _fields(block["scales_high"], 2, 4) << 4
    levels = _fields(block["q"], 2, 32) | _fields(block["high"], 1, 32) << 2
    return _times(_times(block["d"], scales - 32), levels - 4)


@_format("q4_k", 256, d="f2", m="f2", scales="4u1", minima="4u1", rest="4u1", q="128u1")
def _q4_k(block: Array) -> Array:
    return _with_minima(block, _fields(block["q"], 4, 32))


@_format("q5_k", 256, d="f2", m="f2", scales="4u1", minima="4u1", rest="4u1", high="32u1", q="128u1")
def _q5_k(block: Array) -> Array:
    return _with_minima(block, _fields(block["q"], 4, 32) | _fields(block["high"], 1, 32) << 4)


def _with_minima(block: Array, levels: Array) -> Array:
    """Eight scales and minima of 6 bits. The last four borrow the top bits of the first four's bytes."""

    def six_bits(first: Array, nibbles: Array) -> Array:
        return np.hstack([first & 63, (first >> 6) << 4 | nibbles])

    scales, minima = six_bits(block["scales"], block["rest"] & 15), six_bits(block["minima"], block["rest"] >> 4)
    return _minus(_times(_times(block["d"], scales), levels), _times(block["m"], minima))


@_format("q6_k", 256, q="128u1", high="64u1", scales="16i1", d="f2")
def _q6_k(block: Array) -> Array:
    levels = _fields(block["q"], 4, 64) | _fields(block["high"], 2, 32) << 4
    return _times(_times(block["d"], block["scales"]), levels - 32)


@_format("iq4_xs", 256, d="f2", scales_high="2u1", scales="4u1", q="128u1")
def _iq4_xs(block: Array) -> Array:
    scales = _fields(block["scales"], 4) | _fields(block["scales_high"], 2) << 4
    return _times(_times(block["d"], scales - 32), _NONLINEAR_LEVELS[_fields(block["q"], 4, 16)])


# Indices into a codebook of short vectors.


@functools.cache
def _codebook(name: str) -> Array:
    book = json.loads(resources.files(__package__).joinpath("gguf_codebooks.json").read_text())["codebooks"][name]
    digits = [[int(digit) for digit in row] for line in book["rows"] for row in line.split()]
    return np.array(book["levels"], np.int8)[digits]


def _with_parity(signs: Array) -> Array:
    """Seven sign bits, and an eighth that makes the number of minus signs even."""
    seven = signs.astype(np.uint8)
    return seven | (np.bitwise_count(seven) & 1) << 7


def _signed_vectors(name: str, indices: Array, signs: Array, scales: Array) -> Array:
    magnitudes = _codebook(name)[indices].reshape(len(indices), -1)
    return _times(scales, magnitudes * (1 - 2 * _fields(signs, 1)))


def _half_steps(block: Array, levels: Array, unit: float) -> Array:
    return _times(block["d"], levels + 0.5) * unit


@_format("iq2_xxs", 256, d="f2", words="16u4")
def _iq2_xxs(block: Array) -> Array:
    indices, extras = _fields(block["words"][:, ::2], 8), block["words"][:, 1::2]
    signs = _with_parity(_fields(extras, 7))
    return _signed_vectors("iq2_xxs", indices, signs, _half_steps(block, extras >> 28, 0.25))


@_format("iq2_xs", 256, d="f2", q="32u2", scales="8u1")
def _iq2_xs(block: Array) -> Array:
    scales = _half_steps(block, _fields(block["scales"], 4), 0.25)
    return _signed_vectors("iq2_xs", block["q"] & 511, _with_parity(block["q"] >> 9), scales)


@_format("iq2_s", 256, d="f2", q="32u1", signs="32u1", high="8u1", scales="8u1")
def _iq2_s(block: Array) -> Array:
    scales = _half_steps(block, _fields(block["scales"], 4), 0.25)
    return _signed_vectors("iq2_s", block["q"] | _fields(block["high"], 2) << 8, block["signs"], scales)


@_format("iq3_xxs", 256, d="f2", q="64u1", extras="8u4")
def _iq3_xxs(block: Array) -> Array:
    signs = _with_parity(_fields(block["extras"], 7))
    return _signed_vectors("iq3_xxs", block["q"], signs, _half_steps(block, block["extras"] >> 28, 0.5))


@_format("iq3_s", 256, d="f2", q="64u1", high="8u1", signs="32u1", scales="4u1")
def _iq3_s(block: Array) -> Array:
    scales = _half_steps(block, _fields(block["scales"], 4), 2)
    return _signed_vectors("iq3_s", block["q"] | _fields(block["high"], 1) << 8, block["signs"], scales)


def _shifted_vectors(d: Array, scales: Array, indices: Array, downward: Array) -> Array:
    """Ternary vectors, each group of them moved up or down by an eighth."""
    vectors = _codebook("iq1")[indices].reshape(len(indices), -1)
    return _times(_times(d, 2 * scales + 1), _minus(vectors, np.where(downward, 0.125, -0.125)))


@_format("iq1_s", 256, d="f2", q="32u1", extras="8u2")
def _iq1_s(block: Array) -> Array:
    extras = block["extras"]
    return _shifted_vectors(block["d"], extras >> 12 & 7, block["q"] | _fields(extras, 3, count=4) << 8, extras >> 15)


@_format("iq1_m", 256, q="32u1", high="16u1", scales="4u2")
def _iq1_m(block: Array) -> Array:
    """The block's scale is spread over the top nibbles of the four words of group scales."""
    d = ((block["scales"] >> 12) << np.arange(0, 16, 4)).sum(1, keepdims=True).astype(np.uint16).view(np.float16)
    high = _fields(block["high"], 4)
    return _shifted_vectors(d, _fields(block["scales"], 3, count=4), block["q"] | (high & 7) << 8, high >> 3)
