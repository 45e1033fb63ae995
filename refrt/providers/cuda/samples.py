"""The inputs of a trial. Beside ordinary numbers, they hold what a library may treat otherwise than refrt does."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from refrt.compiler.ir.views import Buffer, View
from refrt.providers.cuda.anchors.launcher import float_limits
from refrt.providers.cuda.commands import Choice
from refrt.providers.cuda.schedule import Frame
from refrt.values import dtypes
from refrt.values.arrays import Array

_PERIOD = 65_521
"""A prime, so that no row of an operand repeats another."""
_SUBNORMAL_TOLERANCE = 0.2
"""Such numbers have few bits. Flushing them to zero costs more than half of the largest."""


class Sample(NamedTuple):
    name: str
    contents: Mapping[Buffer, Array]
    """Where they differ from those of the first sample."""
    tolerance: float


def extent(frame: Frame, views: Sequence[View]) -> int:
    """The bytes from the start of a buffer to the end of these views of it."""

    def end(view: View) -> int:
        _, shape, strides, _ = frame.layout(view)
        last = frame.number(view.offset) + sum(
            max((size - 1) * step, 0) for size, step in zip(shape, strides, strict=True)
        )
        return (last + 1) * view.dtype.itemsize

    return max(map(end, views))


def samples(choice: Choice, frame: Frame) -> Iterator[Sample]:
    inputs = choice.inputs
    buffers = {role: view.buffer for role, view in inputs.items() if view.buffer is not None}
    ordinary = {buffers[role]: _ordinary(choice, frame, role) for role in reversed(buffers)}

    def planted(roles: Sequence[str], value: float | None, length: slice) -> dict[Buffer, Array]:
        """In the first row of each role. None stands for the least finite value."""
        changed = {}
        for role in roles:
            array, (dtype, shape, strides, _) = ordinary[buffers[role]].copy(), frame.layout(inputs[role])
            places = frame.number(inputs[role].offset) + np.arange(shape[-1])[length] * strides[-1]
            array[places] = (float_limits(dtype).min if value is None else value) if dtype in dtypes.FLOATS else 0
            changed[buffers[role]] = array
        return changed

    yield Sample("ordinary numbers", ordinary, choice.tolerance)
    yield Sample("NaN", planted(["left"], math.nan, slice(1)), choice.tolerance)
    yield Sample("infinity", planted(["left"], math.inf, slice(1)), choice.tolerance)
    if masks := [role for role in inputs if role.startswith("mask")]:
        yield Sample("a row masked with -inf", planted(masks, -math.inf, slice(None)), choice.tolerance)
        yield Sample("a row masked with the least number", planted(masks, None, slice(None)), choice.tolerance)
    scaled = {buffers[role] for role in (("values",) if "values" in inputs else inputs) if role != "right"}
    yield Sample("subnormal numbers", {buffer: _subnormal(ordinary[buffer]) for buffer in scaled}, _SUBNORMAL_TOLERANCE)


@functools.cache
def _normal() -> Array:
    return np.random.default_rng(0).standard_normal(_PERIOD)


def _ordinary(choice: Choice, frame: Frame, role: str) -> Array:
    """The right side is scaled so that sums are about as large as a bias, whose loss then shows."""
    view, right = choice.inputs[role], frame.layout(choice.inputs["right"]).shape
    count = (
        extent(frame, [other for other in choice.inputs.values() if other.buffer is view.buffer]) // view.dtype.itemsize
    )
    if role in ("counts", "first"):
        queries = frame.layout(choice.inputs["left"]).shape[-2]
        return np.full(count, right[-2] - 1 if role == "counts" else max(right[-2] - queries, 0), view.dtype)
    values = np.roll(_normal(), 7919 * list(choice.inputs).index(role))[:count]
    if view.dtype not in dtypes.FLOATS:
        values = values > -1
    elif role == "right":
        values = values / math.sqrt(math.prod(right[1:]) if choice.kind == "convolution" else right[-1])
    return np.resize(values.astype(view.dtype), count)


def _subnormal(array: Array) -> Array:
    small = array[:_PERIOD].astype(np.float64) * float(float_limits(array.dtype).smallest_normal) / 8
    return np.resize(small.astype(array.dtype), array.size)


def agrees(found: Array, expected: Array, tolerance: float) -> bool:
    """Whether NaN and the infinities lie in the same places, and the rest is close, relative to the largest value."""
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(found, expected, rtol=0, atol=tolerance * largest, equal_nan=True))
