"""Operators that ONNX called experimental and dropped in opset 10. Models from Core ML and Caffe2 still carry them."""

import math
from collections.abc import Sequence

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops import activations, normalization
from refrt.ops.checks import ints, normalize_axes, require
from refrt.ops.contrib.common import given, like_first_input, require_floats
from refrt.ops.indexing import slice_tensor
from refrt.ops.operands import per_channel, require_rank, require_shape
from refrt.ops.registry import EXPERIMENTAL, op
from refrt.ops.shape import checked_shape
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace


@op("Affine", types=["x"], shapes=like_first_input)
def affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    require_floats(X=x)
    return alpha * x + beta


@op("ParametricSoftplus", types=["x"], shapes=like_first_input)
def parametric_softplus(x: Array, *, alpha: float, beta: float) -> Array:
    require_floats(X=x)
    return activations.parametric_softplus(x, alpha=alpha, beta=beta)


@op("ScaledTanh", types=["x"], shapes=like_first_input)
def scaled_tanh(x: Array, *, alpha: float, beta: float) -> Array:
    require_floats(input=x)
    return activations.scaled_tanh(x, alpha=alpha, beta=beta)


@op("ImageScaler", types=["x"], shapes=like_first_input)
def image_scaler(x: Array, *, bias: Sequence[float] = (), scale: float = 1.0) -> Array:
    require_floats(input=x)
    require_shape("input", x, "N", len(bias) or "C", "H", "W")
    return scale * x + per_channel(namespace(x).asarray(bias or [0], x.dtype), x.ndim)


@op("Crop", types=["x"], widen=False)
def crop(x: Array, *, border: Sequence[int], scale: Sequence[int] = ()) -> Array:
    """`border` is left, top, right and bottom. `scale` is the height and width to keep, and overrides the last two."""
    if len(border) != 4 or len(scale) not in (0, 2) or min([*border, *scale]) < 0:
        raise InvalidModelError("border must hold four sizes, and scale two or none.")
    require_shape("input", x, "N", "C", "H", "W")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    require(0 <= height <= x.shape[2] - top and 0 <= width <= x.shape[3] - left, "the crop does not fit the image.")
    return x[:, :, top : top + height, left : left + width]


@op("DynamicSlice", types=["x"], host=["starts", "ends", "axes"], widen=False)
def dynamic_slice(x: Array, starts: Array, ends: Array, axes: Array | None = None) -> Array:
    return slice_tensor(x, starts, ends, axes)


@op("Scale", types=["x"], shapes=like_first_input)
def scaled(x: Array, *, scale: float = 1.0) -> Array:
    require_floats(input=x)
    return scale * x


@op("MeanVarianceNormalization", since=EXPERIMENTAL, until=EXPERIMENTAL, types=["x"], shapes=like_first_input)
def mean_variance_normalization(
    x: Array, *, across_channels: int = 0, axes: Sequence[int] = (), normalize_variance: int = 1
) -> Array:
    """The statistics span the batch, as they do from opset 9 on, whose `axes` it takes too."""
    require_floats(input=x)
    require_rank("input", x, 2)
    pooled = normalize_axes(axes or [axis for axis in range(min(x.ndim, 4)) if across_channels or axis != 1], x.ndim)
    if normalize_variance:
        return normalization.mean_variance_normalization(x, axes=pooled)
    deviations: Array = x - x.mean(pooled, np.float64, keepdims=True)
    return deviations


@op("ConstantFill", device=False)
def constant_fill(
    x: Array | None = None,
    *,
    dtype: int = 1,
    extra_shape: Sequence[int] = (),
    input_as_shape: int = 0,
    shape: Sequence[int] = (),
    value: float = 0.0,
) -> Array:
    element = dtypes.from_code(dtype)
    return np.full(checked_shape(_filled_shape(x, shape, extra_shape, input_as_shape), element), value).astype(element)


@op("GivenTensorFill", types=[np.float32], device=False)
def given_tensor_fill(
    x: Array | None = None,
    *,
    values: Sequence[float],
    extra_shape: Sequence[int] = (),
    input_as_shape: int = 0,
    shape: Sequence[int] = (),
) -> Array:
    sizes = checked_shape(_filled_shape(x, shape, extra_shape, input_as_shape), dtypes.FLOAT32)
    require(math.prod(sizes) == len(values), f"its {len(values)} values do not fill the shape {list(sizes)}.")
    return np.reshape(values, sizes)


def _filled_shape(x: Array | None, shape: Sequence[int], extra: Sequence[int], input_as_shape: int) -> Sequence[int]:
    """The attribute `shape`, or else the input's content or its shape, followed by `extra`."""
    if x is None and not input_as_shape:
        return [*shape, *extra]
    if shape:
        raise InvalidModelError("both its input and its attribute give a shape.")
    x = given("input", x)
    return [*(ints(x) if input_as_shape else x.shape), *extra]
