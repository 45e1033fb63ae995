"""Decides which of the provider's nodes compute on the host: the arithmetic on shapes."""

from collections.abc import Mapping

import onnx_ir as ir

from refrt.ops.kernel import Kernel
from refrt.providers.cuda.support import is_standard

_READ_SHAPES_ONLY = frozenset({"Shape", "Size"})
_ENLARGING = frozenset({"ConstantOfShape", "Expand", "EyeLike", "OneHot", "Pad", "Range", "Resize", "Tile"})
_MAX_HOST_ELEMENTS = 64


def small_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and value.const_value.size <= _MAX_HOST_ELEMENTS


def reads_shape_only(kernel: Kernel) -> bool:
    return kernel.signature.name in _READ_SHAPES_ONLY and is_standard(kernel)


def host_nodes(kernels: Mapping[ir.Node, Kernel]) -> set[ir.Node]:
    """Shape arithmetic: nodes that follow from sizes, and those from host values to an operand that is read there."""
    wanted: set[ir.Value] = set()
    for node, kernel in reversed(list(kernels.items())):
        needed = not wanted.isdisjoint(node.outputs) and not reads_shape_only(kernel)
        wanted.update(
            v for at, v in enumerate(node.inputs) if v is not None and (needed or kernel.operator.on_host(at))
        )
    chosen: set[ir.Node] = set()
    from_sizes: set[ir.Value] = set()
    for node, kernel in kernels.items():
        inputs = [value for value in node.inputs if value is not None]
        is_small = all(value in from_sizes or small_constant(value) for value in inputs)
        at_hand = all(value.producer() in chosen or value.producer() not in kernels for value in inputs)
        follows_sizes = is_small and not from_sizes.isdisjoint(inputs) and node.op_type not in _ENLARGING
        if reads_shape_only(kernel) or follows_sizes:
            chosen.add(node)
            from_sizes.update(node.outputs)
        elif at_hand and not wanted.isdisjoint(node.outputs) and (is_small or all(map(_is_vector, inputs))):
            chosen.add(node)
    return chosen


def _is_vector(value: ir.Value) -> bool:
    """An image from which a size is computed belongs on the GPU all the same."""
    return value.shape is not None and len(value.shape) <= 1
