"""Tells whether a case is still the one that was confirmed, on any machine.

A hash cannot do that alone, since the last bits of a computed float differ between processors and libraries. So what
is the same everywhere is hashed, and the other floats are added up with fixed weights, in units of their tolerance.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
from numpy.random import RandomState
from onnx import numpy_helper

from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt_conformance.case import EXACT, Content, Tolerance
from refrt_conformance.comparison import widened

_LAST_BITS = Tolerance(rtol=1e-10, atol=1e-12)  # A drawn float64 has been through the machine's logarithm.
_RUN = 256  # Each run of this many elements has sums of its own, so that their rounding errors do not add up to much.
_WEIGHTS = (1 + RandomState(0).random_sample((2, _RUN)) / 2) * RandomState(1).choice([-1, 1], (2, _RUN))
_STEPS = 16  # A sum is kept in sixteenths of a tolerance,
_MODULUS = 16**3  # as three hexadecimal digits,
_SLACK = 12  # and may differ by three quarters of a tolerance.
_DIGEST_LENGTH = 6


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    sums: tuple[int, ...]

    @classmethod
    def of(cls, content: Content) -> Self:
        tolerance = content.tolerance
        model, stored = _without_tensors(content.model)
        parts = [*_parts([stored, *(data_set.feeds for data_set in content.data_sets)], EXACT)]
        parts += _parts([data_set.expected for data_set in content.data_sets], tolerance)
        digest = hashlib.sha256(model + repr((float(tolerance.rtol), float(tolerance.atol), tolerance.ulps)).encode())
        for part in parts:
            if isinstance(part, bytes):
                digest.update(part)
        units = np.concatenate([np.zeros(0), *(part for part in parts if not isinstance(part, bytes))])
        runs = np.pad(units, (0, -units.size % _RUN)).reshape(-1, 1, _RUN)
        sums = np.round((runs * _WEIGHTS).sum(-1) * _STEPS) % _MODULUS
        return cls(digest.hexdigest()[:_DIGEST_LENGTH], tuple(map(int, sums.flat)))

    @classmethod
    def parse(cls, text: str) -> Self:
        sums = re.findall("...", text[_DIGEST_LENGTH:])
        return cls(text[:_DIGEST_LENGTH], tuple(int(digits, 16) for digits in sums))

    def __str__(self) -> str:
        return self.digest + "".join(f"{total:03x}" for total in self.sums)

    def matches(self, other: Self) -> bool:
        return (self.digest, len(self.sums)) == (other.digest, len(other.sums)) and all(
            (ours - theirs + _SLACK) % _MODULUS <= 2 * _SLACK
            for ours, theirs in zip(self.sums, other.sums, strict=True)
        )


def _without_tensors(original: onnx.ModelProto) -> tuple[bytes, list[Array]]:
    """The model's bytes, less the values that were drawn for it, and those values."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    in_nodes = [attribute.t for node in model.graph.node for attribute in node.attribute if attribute.HasField("t")]
    values = []
    for tensor in (*model.graph.initializer, *in_nodes):
        values.append(numpy_helper.to_array(tensor))
        tensor.ClearField("raw_data")
    return model.SerializeToString(deterministic=True), values


def _parts(value: Any, tolerance: Tolerance) -> Iterator[bytes | Array]:
    """The bytes to hash, and the floats to add up."""
    if isinstance(value, list | tuple | Mapping):
        is_map = isinstance(value, Mapping)
        yield ascii([*map(str, value)] if is_map else len(value)).encode()
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(item, tolerance)
    elif value is None or isinstance(value, str):
        yield ascii(value).encode()
    else:
        yield from _tensor_parts(np.asarray(value), tolerance)


def _tensor_parts(tensor: Array, tolerance: Tolerance) -> Iterator[bytes | Array]:
    yield f"{tensor.dtype.name}{tensor.shape}".encode()
    if tensor.dtype not in dtypes.FLOATS and tensor.dtype.kind != "c":
        yield ascii(tensor.tolist()).encode()
        return
    numbers = np.ascontiguousarray(widened(tensor)).reshape(-1).view(np.float64)
    is_exact = not (tolerance.rtol and tolerance.atol)
    summed = np.isfinite(numbers) & (not is_exact or tensor.real.dtype == dtypes.FLOAT64)
    # No comparison tells one NaN from another, or 0 from -0, and processors differ in both.
    yield np.where(np.isnan(numbers), np.nan, np.where(summed, 0, numbers) + 0.0).astype("<f8").tobytes()
    yield _in_units(numbers[summed], _LAST_BITS if is_exact else tolerance)


def _in_units(numbers: Array, tolerance: Tolerance) -> Array:
    """A scale on which each number's tolerance has the length 1."""
    return np.asarray(np.sign(numbers) * np.log1p(np.abs(numbers) * (tolerance.rtol / tolerance.atol)) / tolerance.rtol)
