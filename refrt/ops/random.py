"""Operators that draw random numbers. With a seed, every run draws the same ones."""

from collections.abc import Sequence
from contextvars import ContextVar

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops.activations import softmax
from refrt.ops.checks import STORAGE_FLOATS, one_of, require, scalar_or
from refrt.ops.data_checks import require_all
from refrt.ops.registry import op
from refrt.ops.shape import checked_shape
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace
from refrt.values.dtypes import DType

unseeded_stream: ContextVar["np.random.RandomState | None"] = ContextVar("unseeded_stream", default=None)
"""What nodes without a seed draw from, where a caller wants runs that repeat. `refrt.compat.set_seed` leads here."""


def _stream(seed: float | None) -> "np.random.RandomState":
    """NumPy's legacy generator, whose values are frozen across its releases."""
    if seed is None:
        return unseeded_stream.get() or np.random.RandomState()
    if 0 <= seed < 2**32 and seed == int(seed):
        return np.random.RandomState(int(seed))
    return np.random.RandomState(np.frombuffer(np.array(seed, "<f8").tobytes(), "<u4"))


def _float_type(element_type: int) -> DType:
    dtype = dtypes.from_code(element_type)
    if dtype not in STORAGE_FLOATS:
        raise InvalidModelError(f'it draws floats, not {dtypes.display_name(dtype)}; set its attribute "dtype".')
    return dtype


@op("RandomNormal", pure=False, device=False)
def random_normal(*, shape: Sequence[int], dtype: int, mean: float, scale: float, seed: float | None) -> Array:
    draws = _stream(seed).standard_normal(checked_shape(shape, dtypes.FLOAT64))
    return np.asarray(mean + scale * draws).astype(_float_type(dtype))


@op("RandomUniform", pure=False, device=False)
def random_uniform(*, shape: Sequence[int], dtype: int, low: float, high: float, seed: float | None) -> Array:
    draws = _stream(seed).random_sample(checked_shape(shape, dtypes.FLOAT64))
    y = np.asarray(low + (high - low) * draws).astype(_float_type(dtype))
    bottom, top = y.dtype.type(low), y.dtype.type(high)
    return np.where(y == top, np.nextafter(top, bottom), y)  # Rounding must not close the interval.


@op("RandomNormalLike", widen=False, pure=False, device=False)
def random_normal_like(x: Array, *, dtype: int | None, mean: float, scale: float, seed: float | None) -> Array:
    return random_normal(shape=x.shape, dtype=dtype or dtypes.to_code(x.dtype), mean=mean, scale=scale, seed=seed)


@op("RandomUniformLike", widen=False, pure=False, device=False)
def random_uniform_like(x: Array, *, dtype: int | None, low: float, high: float, seed: float | None) -> Array:
    return random_uniform(shape=x.shape, dtype=dtype or dtypes.to_code(x.dtype), low=low, high=high, seed=seed)


@op("Bernoulli", widen=False, pure=False, device=False)
def bernoulli(x: Array, *, dtype: int | None, seed: float | None) -> Array:
    chance = x.astype(dtypes.FLOAT64)
    require_all((chance >= 0) & (chance <= 1), "a probability lies outside [0, 1].")
    ones = np.asarray(_stream(seed).random_sample(x.shape) < chance)
    return ones.astype(x.dtype if dtype is None else dtypes.from_code(dtype))


@op("Multinomial", pure=False, device=False)
def multinomial(logits: Array, *, dtype: int, sample_size: int, seed: float | None) -> Array:
    index_type = dtypes.from_code(one_of("dtype", dtype, [dtypes.to_code(dtypes.INT32), dtypes.to_code(dtypes.INT64)]))
    require(logits.ndim == 2 and logits.shape[1], f"the input must be [batch, classes], not {list(logits.shape)}.")
    bounds = softmax(logits.astype(dtypes.FLOAT64), axis=1).cumsum(1)
    require_all(np.isfinite(bounds), "a row is no distribution: it holds NaN or +inf, or nothing but -inf.")
    draws = _stream(seed).random_sample(checked_shape((len(logits), sample_size), dtypes.FLOAT64)) * bounds[:, -1:]
    samples = [np.searchsorted(row, drawn, side="right") for row, drawn in zip(bounds, draws, strict=True)]
    return np.array(samples, index_type).reshape(draws.shape)


def _dropped(x: Array, ratio: float, training: bool, seed: float | None = None) -> tuple[Array, Array]:
    xp = namespace(x)
    if not training:
        return x, xp.ones(x.shape, dtypes.BOOL)
    require(0 <= ratio < 1, f"ratio is {ratio}, but must lie in [0, 1).")
    mask = xp.asarray(_stream(seed).random_sample(x.shape) >= ratio)
    return x.astype(dtypes.FLOAT64) * mask / (1 - ratio), mask


@op("Dropout", since=12, host=["ratio", "training_mode"], widen=False, pure=False)
def dropout(
    x: Array, ratio: Array | None = None, training_mode: Array | None = None, *, seed: float | None
) -> tuple[Array, Array]:
    return _dropped(x, float(scalar_or(0.5, ratio, "ratio")), scalar_or(False, training_mode, "training_mode"), seed)


@op("Dropout", since=7, until=11, widen=False)
def dropout_in_inference(x: Array, *, ratio: float) -> tuple[Array, Array]:
    """These versions have no way to ask for training."""
    return _dropped(x, ratio, training=False)


@op("Dropout", until=6, widen=False, pure=False)
def dropout_unless_test(x: Array, *, ratio: float, is_test: int) -> tuple[Array, Array]:
    return _dropped(x, ratio, training=not is_test)
