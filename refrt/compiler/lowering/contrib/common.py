"""What the lowerings of onnxruntime's operators share. These have no schema that checks types for them."""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from refrt.compiler.ir.sizes import Dim
from refrt.compiler.ir.tensors import Tensor, need
from refrt.compiler.lowering.table import Attributes, Declines, lowers
from refrt.values.dtypes import FLOAT32

lowers_contrib = functools.partial(lowers, domain="com.microsoft")


def only_plain(inputs: int, **expected: object) -> Declines:
    """Declines a node that uses an input after the first `inputs`, or that has other attributes than these."""

    def declines(node: ir.Node, attributes: Attributes) -> str | None:
        if any(value is not None for value in node.inputs[inputs:]):
            return f"it has no kernel with more than {inputs} inputs"
        odd = [name for name, value in expected.items() if attributes[name] != value]
        return f"it has no kernel with the attribute {odd[0]}" if odd else None

    return declines


def vector(values: Tensor, x: Tensor) -> Tensor:
    """One float32 for each element along the last axis of `x`."""
    need(values.is_float and x.rank and values.shape == x.shape[-1:], "a vector does not fit the last axis")
    return values.cast(FLOAT32)


def split_parts(x: Tensor, axis: int, sizes: Sequence[Dim]) -> list[Tensor]:
    need(sum(sizes) == x.shape[axis] and all(size > 0 for size in sizes), "the parts do not add up")
    return [x.slice(axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + vector(bias, x)
