"""Pad. A constant border is assembled; an edge or a reflection is picked by index."""

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.assembly import pad
from refrt.compiler.ir.sizes import Dim, Dims, product
from refrt.compiler.ir.tensors import (
    Number,
    Tensor,
    extent,
    need,
    scalar_of,
)
from refrt.compiler.lowering.indexing import positions, take
from refrt.compiler.lowering.table import Attributes, axes_of, lowers_movement
from refrt.model import graphs


def _pads_oddly(node: ir.Node, attributes: Attributes) -> str | None:
    if attributes["mode"] not in ("constant", "edge", "reflect"):
        return "its mode is not implemented"
    pads = attributes.get("pads") or graphs.constant(node.inputs[1] if len(node.inputs) > 1 else None)
    crops = pads is not None and (np.asarray(pads) < 0).any()
    return "it crops and repeats at once" if crops and attributes["mode"] != "constant" else None


@lowers_movement("Pad", since=2, sizes=["pads", "axes"], declines=_pads_oddly)
def pad_tensor(
    x: Tensor, pads: Dims, fill: Tensor | None = None, axes: Dims | None = None, *, mode: str, value: float = 0
) -> Tensor:
    chosen = axes_of(range(x.rank) if axes is None else axes, x.rank)
    need(len(pads) == 2 * len(chosen) and x.rank, "pads has the wrong length")
    need(fill is None or product(fill.shape) <= 1, "the value is no scalar")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, before, after in zip(chosen, pads, pads[len(chosen) :], strict=False):
        widths[axis] = max(before, 0), max(after, 0)
        if before < 0 or after < 0:
            need(mode == "constant", "it crops and repeats at once")
            x = x.slice(axis, max(-before, 0), extent(x.shape[axis] + min(before, 0) + min(after, 0)))
    if mode == "constant":
        return pad(x, widths, Number(value, x.dtype) if fill is None or fill.is_empty else fill.reshape(()))
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, widths, strict=True))
    indices = {}
    for axis, (before, after) in enumerate(widths):
        if before or after:
            source, last = positions(shape[axis], axis, x.rank, -before), scalar_of(x.shape[axis] - 1)
            need(mode == "edge" or max(before, after) < x.shape[axis], "it reflects more than once")
            indices[axis] = source.clamp(0, last) if mode == "edge" else last - abs(last - abs(source))
    return take(x, indices, [None if axis in indices else axis for axis in range(x.rank)], shape) if indices else x
