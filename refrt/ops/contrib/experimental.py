"""Operators that ONNX called experimental and dropped in opset 10. Models from Core ML and Caffe2 still carry them."""

from collections.abc import Sequence

from refrt.errors import InvalidModelError
from refrt.ops import activations
from refrt.ops.checks import require
from refrt.ops.contrib.common import like_first_input, require_floats
from refrt.ops.indexing import slice_tensor
from refrt.ops.operands import per_channel, require_shape
from refrt.ops.registry import op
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
