"""Operators that write updates into a copy of a tensor."""

import math

import numpy as np

from refrt.ops.checks import normalize_axis, one_of, require
from refrt.ops.data_checks import require_within
from refrt.ops.indexing import element_coordinates, tuple_coordinates
from refrt.ops.registry import op
from refrt.ops.shape import without
from refrt.ops.sums import accumulator
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace

_UFUNCS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@op("Scatter", widen=False)
@op("ScatterElements", widen=False)
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int, reduction: str = "none") -> Array:
    _check_updates(updates, indices.shape)
    return _scatter(x, element_coordinates(x, indices, axis), updates, reduction)


@op("ScatterND", widen=False)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    coordinates = tuple_coordinates(x, indices)
    _check_updates(updates, indices.shape[:-1] + x.shape[len(coordinates) :])
    return _scatter(x, coordinates, updates, reduction)


def _check_updates(updates: Array, shape: tuple[int, ...]) -> None:
    require(updates.shape == shape, f"updates has shape {list(updates.shape)}, but the indices need {list(shape)}.")


def _scatter(x: Array, coordinates: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    """Both forms become one: a matrix whose rows are the slices that `coordinates` can address."""
    one_of("reduction", reduction, ("none", *_UFUNCS, "mean"))
    xp, depth = namespace(x), len(coordinates)
    rows = xp.zeros(updates.shape[: updates.ndim - (x.ndim - depth)], dtypes.INT64)
    for coordinate, size in zip(coordinates, x.shape, strict=False):
        rows = rows * size + coordinate.astype(dtypes.INT64) % size
    width = math.prod(x.shape[depth:])
    table = x.reshape(math.prod(x.shape[:depth]), width)
    rows, updates = rows.reshape(-1), updates.reshape(rows.size, width)
    if reduction == "none":
        y = table.copy()
        y[rows] = updates
    elif reduction == "mean":
        y = _mean(table, rows, updates)
    else:
        require(x.dtype != dtypes.STRING or reduction != "mul", "strings cannot be multiplied.")
        require(x.dtype.kind != "c" or reduction in ("add", "mul"), "complex numbers have no order.")
        working = dtypes.FLOAT32 if x.dtype in dtypes.NARROW_FLOATS else x.dtype
        if reduction in ("add", "mul"):
            working = accumulator(working, len(rows))
        y = _combined(_UFUNCS[reduction], table.astype(working, copy=False), rows, updates.astype(working, copy=False))
    return y.reshape(x.shape)


def _combined(ufunc: str, table: Array, rows: Array, updates: Array) -> Array:
    xp, width = namespace(table), table.shape[1]
    y = table.flatten()
    # `at` is an order of magnitude faster on one axis than on two.
    getattr(xp, ufunc).at(y, (rows[:, None] * width + xp.arange(width)).reshape(-1), updates.reshape(-1))
    return y.reshape(table.shape)


def _mean(table: Array, rows: Array, updates: Array) -> Array:
    """The original value counts once. Terms are divided before they are added wherever their sum could overflow."""
    xp, is_float = namespace(table), table.dtype in dtypes.FLOATS
    require(is_float or table.dtype in dtypes.INTEGERS, 'the reduction "mean" needs integers or floats.')
    wide = dtypes.FLOAT64 if is_float else np.dtype(f"{table.dtype.kind}8")
    table, updates = table.astype(wide), updates.astype(wide)
    counts = _combined("add", xp.ones((len(table), 1), wide), rows, xp.ones(len(rows), wide))
    shares = counts[rows]
    if is_float:
        mean = _combined("add", table, rows, updates) / counts
        return xp.where(xp.isfinite(mean), mean, _combined("add", table / counts, rows, updates / shares))
    quotients = _combined("add", table // counts, rows, updates // shares)
    return quotients + _combined("add", table % counts, rows, updates % shares) // counts


@op("TensorScatter", widen=False)
def tensor_scatter(cache: Array, update: Array, write_indices: Array | None = None, *, axis: int, mode: str) -> Array:
    one_of("mode", mode, ("linear", "circular"))
    xp, axis = namespace(cache), normalize_axis(axis, cache.ndim)
    require(axis != 0, "the sequence axis cannot be the batch axis, 0.")
    batch, capacity = cache.shape[0], cache.shape[axis]
    require(
        update.ndim == cache.ndim
        and without(update.shape, axis) == without(cache.shape, axis)
        and update.shape[axis] <= capacity,
        f"an update of shape {list(update.shape)} does not fit a cache of shape {list(cache.shape)} on axis {axis}.",
    )
    starts = xp.zeros(batch, dtypes.INT64) if write_indices is None else write_indices
    require(starts.shape == (batch,), f"write_indices must have shape [{batch}].")
    length = update.shape[axis]
    if mode == "linear":
        require_within(starts, 0, capacity - length, "the write index", f" for {length} new entries in {capacity}")
    positions = (starts[:, None] % capacity + xp.arange(length)) % capacity
    y = cache.copy()
    xp.moveaxis(y, axis, 1)[xp.arange(batch)[:, None], positions] = xp.moveaxis(update, axis, 1)
    return y
