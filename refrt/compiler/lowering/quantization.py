"""From floats to integer levels, and back."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.sizes import product
from refrt.compiler.ir.tensors import Constant, Tensor, need, where
from refrt.compiler.lowering.integers import DequantizedWeights, centred
from refrt.compiler.lowering.levels import dequantize, to_levels
from refrt.compiler.lowering.requantization import quantize
from refrt.compiler.lowering.table import EIGHT_BITS, FLOATS, Attributes, Site, axis_of, lowers
from refrt.model import graphs
from refrt.ops.kernel import Kernel
from refrt.values.dtypes import FLOAT32, INT8, INT16, UINT8, UINT16, to_code

_LEVELS = frozenset({INT8, UINT8, INT16, UINT16})


def as_scalar(tensor: Tensor) -> Tensor:
    need(product(tensor.shape) == 1, "a parameter is no scalar")
    return tensor.reshape(())


def _spread(x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int) -> tuple[Tensor, Tensor | None]:
    need(scale.rank <= 1 and (zero_point is None or zero_point.rank <= 1), "a parameter has too many axes")
    if product(scale.shape) == 1:
        return scale.reshape(()), zero_point and as_scalar(zero_point)
    axis = axis_of(axis, x.rank)
    need(scale.shape == (x.shape[axis],) == (zero_point or scale).shape, "the parameters do not fit the axis")
    shape = [*scale.shape, *[1] * (x.rank - axis - 1)]
    return scale.reshape(shape), zero_point and zero_point.reshape(shape)


def _not_plain(node: ir.Node, attributes: Attributes) -> str | None:
    plain = graphs.dtype_of(node.inputs[1]) == FLOAT32 and attributes.get("precision", 0) in (0, 1)
    return None if plain and not attributes.get("block_size") else "it works in blocks, or not in float32"


@lowers("QuantizeLinear", domain="com.microsoft", types={FLOAT32}, declines=_not_plain)
@lowers("QuantizeLinear", types={FLOAT32}, declines=_not_plain)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    site: Site,
) -> Tensor:
    """`saturate` concerns only 8-bit floats."""
    dtype = graphs.dtype_of(site.node.outputs[0])
    assert dtype is not None
    need(dtype in _LEVELS and (zero_point is None or zero_point.dtype == dtype), "types differ")
    need(output_dtype in (0, to_code(dtype)), "output_dtype is not the zero point's type")
    scale, zero_point = _spread(x, scale, zero_point, axis)
    if "fuse_quantized" in site.backend.fusions:
        return quantize(x, scale, zero_point, dtype)
    return to_levels(x / scale, zero_point, dtype)


@lowers("DequantizeLinear", domain="com.microsoft", types=_LEVELS, declines=_not_plain)
@lowers("DequantizeLinear", types=_LEVELS, declines=_not_plain)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    need(output_dtype in (0, *map(to_code, FLOATS)), "the output is no float of 16 or 32 bits")
    need(zero_point is None or zero_point.dtype == x.dtype, "types differ")
    return dequantize(x, *_spread(x, scale, zero_point, axis))


def dequantized_weights(node: ir.Node, kernel: Kernel, inputs: Sequence[Constant]) -> Constant:
    """A DequantizeLinear of constants, of any type. Its floats exist only while they are packed."""
    levels, *parameters = inputs
    dtype = graphs.dtype_of(node.outputs[0])
    assert dtype is not None
    how = (repr(kernel.attributes), *(parameter.key for parameter in parameters))
    floats = levels.derived(levels.sizes, dtype, lambda array: kernel(array, *(p.load() for p in parameters))[0], how)
    floats.narrow = None
    in_bytes = levels.dtype in EIGHT_BITS and dtype == parameters[0].dtype == FLOAT32
    one_type = all(zero_point.dtype == levels.dtype for zero_point in parameters[1:])  # No schema checks onnxruntime's.
    if not (in_bytes and one_type) or kernel.attributes.get("block_size"):
        return floats
    scale, zero_point = _spread(
        levels, parameters[0], parameters[1] if parameters[1:] else None, kernel.attributes.get("axis", 1)
    )
    assert isinstance(scale, Constant) and isinstance(zero_point, Constant | None)
    scales = scale.load().reshape((1,) * (levels.rank - scale.rank) + scale.sizes)
    return DequantizedWeights(floats, centred(levels, zero_point.load() if zero_point else np.zeros(())), scales)


@lowers("DynamicQuantizeLinear", types={FLOAT32})
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low = x.reduce("smallest", range(x.rank)).apply("min", 0)
    high = x.reduce("largest", range(x.rank)).apply("max", 0)
    scale = where(high.equals(low), 1, (high - low) / 255)
    zero_point = to_levels(-low / scale, None, UINT8).reshape(())
    return to_levels(x / scale.reshape(()), zero_point, UINT8), scale.reshape(()), zero_point
