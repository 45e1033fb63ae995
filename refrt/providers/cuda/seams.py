"""Finds the nodes that would keep a partition from being recorded as a CUDA graph."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from refrt.ops.kernel import Kernel

_SORTS = "CuPy's sorting waits for the GPU"
_TRANSFORMS = "cuFFT's plans do not stay where a recording could find them"
_WAITS = "it waits for values from the GPU"
NEVER_RECORDED = {
    "TopK": _SORTS,
    "DFT": _TRANSFORMS,
    "STFT": _TRANSFORMS,
    "Det": "cuSOLVER cannot be recorded",
    "GroupedMatMul": _WAITS,
    "NonZero": _WAITS,
}
"""A capture of these would break, or worse, succeed."""

_OFTEN_REFUSED = frozenset(
    {
        *("Attention", "FlexAttention", "LinearAttention", "MultiHeadAttention", "GroupQueryAttention"),
        *("Conv", "Gemm", "MatMul"),
        *("Einsum", "GRU", "LSTM", "RNN", "AffineGrid", "CausalConvWithState", "ConvTranspose", "DeformConv"),
        *("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "QGemm", "MatMulNBits"),
        *("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "FusedConv", "FusedGemm", "FusedMatMul"),
        *("DynamicQuantizeLSTM", "GemmFastGelu", "MatMulBnb4", "NhwcConv", "QAttention", "TransposeMatMul"),
        *("Compress", "ImageScaler", "MaxRoiPool", "MRotaryEmbedding", "Resize", "RoiAlign", "Upsample"),
    }
)
"""These multiply through CuPy, or copy from the host, both of which CuPy refuses during a capture."""


def unrecorded_nodes(
    kernels: Mapping[ir.Node, Kernel], on_host: set[ir.Node], alone: Collection[ir.Node]
) -> set[ir.Node]:
    """The nodes to keep in partitions of their own, so that the others can be recorded."""
    apart: set[ir.Node] = set()
    open_shapes: set[ir.Value] = set()
    for node, kernel in kernels.items():
        waits = any(
            source in kernels and source not in on_host and (node in alone or source in alone)
            for position, value in enumerate(node.inputs)
            if value is not None and kernel.operator.on_host(position) and (source := value.producer())
        )
        if waits or node.op_type in ("Compress", "NonZero") or not open_shapes.isdisjoint(node.inputs):
            open_shapes.update(value for value in node.outputs if value.shape is None or not value.shape.is_static())
            apart.add(node)
        elif node in alone and node not in on_host and (node.op_type in NEVER_RECORDED or _may_be_refused(node)):
            apart.add(node)
    return apart


def _may_be_refused(node: ir.Node) -> bool:
    if node.op_type == "Dropout":  # In training it uploads a mask.
        return len(node.inputs) > 2
    return node.op_type in _OFTEN_REFUSED
