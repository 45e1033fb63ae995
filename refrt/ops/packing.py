"""Pack and Unpack: small codes as a stream of bits, least significant first."""

from typing import NamedTuple

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops.checks import normalize_axis, one_of, require, scalar
from refrt.ops.data_checks import require_within
from refrt.ops.registry import op
from refrt.ops.shape import ceil_div
from refrt.values import dtypes
from refrt.values.arrays import Array

_WORD_TYPES = {dtypes.to_code(np.dtype(kind)): np.dtype(kind) for kind in (np.uint8, np.uint32)}


class _Code(NamedTuple):
    """Each `group_size` codes are the digits of one number in base `radix`."""

    radix: int
    group_size: int

    @property
    def width(self) -> int:
        """The bits that a group takes."""
        return int(self.radix**self.group_size - 1).bit_length()

    @property
    def place_values(self) -> Array:
        return np.array([self.radix**place for place in range(self.group_size)], np.uint64)

    def groups(self, count: int) -> int:
        return ceil_div(count, self.group_size)

    def words(self, count: int, word_size: int) -> int:
        return ceil_div(self.groups(count) * self.width, 8 * word_size)


def _code(bits: int | None, radix: int | None, group_size: int | None) -> _Code:
    if bits is not None and radix is None and group_size is None:
        return _Code(2 ** one_of("bits", bits, range(1, 9)), 1)
    if bits is not None or radix is None or group_size is None:
        raise InvalidModelError('it needs either the attribute "bits", or both "radix" and "group_size".')
    if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63):
        raise InvalidModelError(
            f"radix is {radix} and group_size is {group_size}, but the radix must lie in [2, 256], "
            "and a group must hold at least one code and fit int64."
        )
    return _Code(radix, group_size)


def _extended(rows: Array, length: int) -> Array:
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, length - rows.shape[-1])])


@op("Pack", device=False)
def pack(
    x: Array, *, axis: int, bits: int | None, radix: int | None, group_size: int | None, output_type: int
) -> Array:
    code, axis = _code(bits, radix, group_size), normalize_axis(axis, x.ndim)
    word = _WORD_TYPES[one_of("output_type", output_type, _WORD_TYPES)]
    require_within(x, 0, code.radix - 1, "the code")
    rows = x.swapaxes(axis, -1)
    *batch, count = rows.shape
    groups = code.groups(count)
    numbers = _extended(rows, groups * code.group_size).reshape(*batch, groups, code.group_size) @ code.place_values
    digits = np.unpackbits(numbers.astype("<u8")[..., None].view(np.uint8), -1, code.width, "little")
    stream = np.packbits(digits.reshape(*batch, groups * code.width), -1, "little")
    padded = np.ascontiguousarray(_extended(stream, code.words(count, word.itemsize) * word.itemsize))
    return padded.view(word.newbyteorder("<")).astype(word, copy=False).swapaxes(axis, -1)


@op("Unpack", host=["count"], device=False)
def unpack(x: Array, count: Array, *, axis: int, bits: int | None, radix: int | None, group_size: int | None) -> Array:
    code, axis, length = _code(bits, radix, group_size), normalize_axis(axis, x.ndim), scalar(count, "count")
    require(length >= 0, f"count is {length}, but cannot be negative.")
    groups, words = code.groups(length), code.words(length, x.itemsize)
    require(x.shape[axis] == words, f"{length} codes take {words} words, but axis {axis} has {x.shape[axis]}.")
    rows = np.ascontiguousarray(x.swapaxes(axis, -1), x.dtype.newbyteorder("<"))
    batch = rows.shape[:-1]
    stream = np.unpackbits(rows.view(np.uint8), -1, groups * code.width, "little")
    octets = np.packbits(stream.reshape(*batch, groups, code.width), -1, "little")
    numbers = np.ascontiguousarray(_extended(octets, 8)).view("<u8")
    require_within(numbers, 0, code.radix**code.group_size - 1, "the packed group")
    digits = (numbers // code.place_values % code.radix).astype(np.uint8)
    return digits.reshape(*batch, groups * code.group_size)[..., :length].swapaxes(axis, -1)
