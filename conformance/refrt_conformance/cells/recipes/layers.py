"""Products, convolutions, pooling, normalization and losses."""

from typing import Any

from refrt.values import dtypes
from refrt_conformance.case import Tolerance
from refrt_conformance.cells.sources import (
    FLOATS,
    INTEGERS,
    LONG,
    Source,
    among,
    anything,
    by_type,
    distinct,
    huge,
    positive,
    small,
    some,
)
from refrt_conformance.cells.variants import Given, computes, excuse, moves


def _factor(*shape: int) -> Source:
    """Floats below 1 keep a long sum's rounding small. Integers need a wider range to tell anything."""
    return by_type(small(*shape), dict.fromkeys(INTEGERS, some(*shape)))


computes(
    "MatMul",
    plain=Given(_factor(5, 7), _factor(7, 19)),
    large=Given(small(37, 70), small(70, 83)).only([dtypes.FLOAT32]),
    batched=Given(_factor(2, 1, 3, 4), _factor(3, 4, 5)),
    shared_weights=Given(_factor(2, 3, 4), _factor(4, 5)),
    vector_first=Given(_factor(4), _factor(2, 4, 3)),
    vector_second=Given(_factor(2, 3, 4), _factor(4)),
    dot=Given(_factor(9), _factor(9)),
    no_depth=Given(_factor(2, 0), _factor(0, 3)),
    empty=Given(_factor(0, 3), _factor(3, 2)),
    huge=Given(huge(2, 3), some(3, 2, low=0)).only(LONG),
)
computes(
    "Gemm",
    plain=Given(_factor(5, 7), _factor(7, 19), _factor(5, 19)),
    transposed=Given(_factor(4, 3), _factor(5, 4), _factor(3, 5), transA=1, transB=1, alpha=2, beta=3),
    fractions=Given(_factor(3, 4), _factor(5, 4), _factor(3, 5), transB=1, alpha=0.5, beta=-0.25).only(FLOATS),
    row_bias=Given(_factor(3, 4), _factor(4, 5), _factor(5)).since(7),
    column_bias=Given(_factor(3, 4), _factor(4, 5), _factor(3, 1)).since(7),
    scalar_bias=Given(_factor(3, 4), _factor(4, 5), _factor()).since(7),
    broadcast=Given(_factor(3, 4), _factor(4, 5), _factor(5), broadcast=1),
    no_bias=Given(_factor(1, 4), _factor(4, 5)),
    no_depth=Given(_factor(2, 0), _factor(0, 3), _factor(2, 3)),
    batched=Given(_factor(2, 3, 4), _factor(4, 5), _factor(5)).since(29),
    huge=Given(huge(2, 3), some(3, 2, low=0), huge(2, 2)).only(LONG),
)
computes(
    "GroupedMatMul",
    plain=Given(small(5, 4), small(3, 4, 6), some(5, 2, low=0, high=2), small(3, 6)),
    transposed=Given(small(5, 4), small(3, 6, 4), some(5, 1, low=0, high=1), transB=1),
    empty=Given(small(0, 4), small(3, 4, 6), some(0, 2)),
)
computes(
    "Einsum",
    plain=Given(_factor(2, 3, 4), _factor(2, 4, 5), equation="bij,bjk->bik"),
    implicit=Given(_factor(3, 4), _factor(4, 2), equation="kj, ja"),
    diagonal=Given(_factor(2, 4, 4), equation="...ii->...i"),
    trace=Given(_factor(4, 4), equation="ii"),
    three=Given(_factor(2, 3), _factor(3), _factor(3, 4), equation="ij,j,jk->ki"),
    broadcast=Given(_factor(2, 1, 3), _factor(1, 4, 3), equation="...i,...i->..."),
    huge=Given(huge(2, 3), equation="ij->i").only(LONG),
)
computes("Det", plain=Given(small(2, 3, 3)), matrix=Given(small(4, 4)), single=Given(small(2, 1, 1)))

_CONVOLUTIONS: dict[str, tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "plain": ((2, 3, 6, 7), (4, 3, 3, 2), {}),
    "padded": ((1, 2, 6, 7), (3, 2, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 3], "kernel_shape": [3, 3]}),
    "dilated": ((1, 2, 7, 7), (3, 2, 2, 3), {"dilations": [3, 2], "pads": [1, 1, 1, 1]}),
    "grouped": ((1, 4, 5, 5), (6, 2, 3, 3), {"group": 2}),
    "depthwise": ((1, 19, 5, 5), (19, 1, 3, 3), {"group": 19, "pads": [1, 1, 1, 1]}),
    "pointwise": ((2, 5, 3, 4), (18, 5, 1, 1), {}),
    "same_upper": ((1, 2, 5, 6), (2, 2, 2, 3), {"auto_pad": "SAME_UPPER", "strides": [1, 2]}),
    "same_lower": ((1, 2, 5, 6), (2, 2, 2, 3), {"auto_pad": "SAME_LOWER", "strides": [1, 2]}),
    "valid": ((1, 2, 5, 6), (2, 2, 2, 3), {"auto_pad": "VALID", "strides": [2, 2]}),
    "line": ((2, 3, 11), (2, 3, 4), {"pads": [3, 0], "strides": [2]}),
    "volume": ((1, 2, 4, 3, 5), (2, 2, 2, 2, 3), {"pads": [0, 1, 1, 1, 0, 1]}),
    "empty": ((0, 2, 4, 4), (3, 2, 2, 2), {}),
}
"""The shapes of X and W, and the attributes."""

_ONE_STEP = Tolerance(rtol=0, atol=0, ulps=1)  # The spec does not fix the precision in which sums are rescaled.


def _quantized(codes: Source, scale: float, *shape: int) -> tuple[Source, Source, Source]:
    return codes, some(*shape, low=scale / 2, high=scale), some(*shape, low=-4, high=4)


def _codes(*shape: int) -> Source:
    return some(*shape, low=-60, high=60)


for _name, (_x, _w, _attributes) in _CONVOLUTIONS.items():
    _bias = () if _name in ("dilated", "line") else (small(_w[0]),)
    computes("Conv", **{_name: Given(small(*_x), small(*_w), *_bias, **_attributes)})
    computes("ConvInteger", **{_name: Given(_codes(*_x), _codes(*_w), some(), some(), **_attributes)})
    _operands = (*_quantized(_codes(*_x), 0.1), *_quantized(_codes(*_w), 0.1), *_quantized(_codes(), 2)[1:])
    computes("QLinearConv", **{_name: Given(*_operands, _codes(_w[0]), **_attributes).within(_ONE_STEP)})
computes("Conv", large=Given(small(2, 20, 9, 13), small(37, 20, 3, 3), small(37), pads=[1] * 4).only([dtypes.FLOAT32]))
computes(
    "ConvInteger",
    full_range=Given(anything(1, 8, 4, 4), anything(2, 8, 3, 3)),
    per_filter=Given(_codes(1, 2, 4, 4), _codes(3, 2, 2, 2), some(), some(3)),
)
computes(
    "QLinearConv",
    per_filter=Given(
        *_quantized(_codes(1, 2, 4, 4), 0.1), *_quantized(_codes(3, 2, 2, 2), 0.1, 3), *_quantized(_codes(), 2)[1:]
    ).within(_ONE_STEP),
)
computes(
    "MatMulInteger",
    plain=Given(_codes(5, 7), _codes(7, 19), some(), some()),
    full_range=Given(anything(3, 40), anything(40, 5)),
    batched=Given(_codes(2, 3, 4), _codes(2, 4, 5), some()),
    per_column=Given(_codes(3, 4), _codes(4, 5), some(), some(5)),
    per_row=Given(_codes(3, 4), _codes(4, 5), some(3), some()),
)
for _name, (_a, _b, _columns) in {
    "plain": ((5, 7), (7, 19), ()),
    "batched": ((2, 3, 4), (2, 4, 5), ()),
    "per_column": ((3, 4), (4, 5), (5,)),
}.items():
    _operands = (*_quantized(_codes(*_a), 0.1), *_quantized(_codes(*_b), 0.1, *_columns), *_quantized(_codes(), 2)[1:])
    computes("QLinearMatMul", **{_name: Given(*_operands).within(_ONE_STEP)})

_IMAGE, _FILTERS = small(1, 2, 3, 4), small(2, 3, 3, 2)
computes(
    "ConvTranspose",
    plain=Given(small(2, 2, 3, 4), _FILTERS, small(3)),
    strided=Given(_IMAGE, _FILTERS, strides=[2, 3], pads=[1, 0, 2, 1], kernel_shape=[3, 2]),
    dilated=Given(_IMAGE, _FILTERS, dilations=[2, 3]),
    grouped=Given(small(1, 4, 3, 3), small(4, 3, 2, 2), small(6), group=2),
    output_padding=Given(_IMAGE, _FILTERS, strides=[2, 3], output_padding=[1, 2]),
    output_shape=Given(_IMAGE, _FILTERS, strides=[2, 2], output_shape=[6, 6]),
    same_upper=Given(_IMAGE, _FILTERS, strides=[2, 1], auto_pad="SAME_UPPER").since(11),
    same_lower=Given(_IMAGE, _FILTERS, strides=[2, 1], auto_pad="SAME_LOWER").since(11),
    valid=Given(_IMAGE, _FILTERS, strides=[2, 1], auto_pad="VALID"),
    line=Given(small(2, 2, 5), small(2, 1, 4), strides=[2], pads=[1, 1]),
    volume=Given(small(1, 2, 2, 3, 2), small(2, 2, 2, 1, 3)),
)
computes(
    "DeformConv",
    plain=Given(small(2, 2, 4, 5), small(3, 2, 2, 2), some(2, 8, 3, 4, low=-2, high=2)),
    masked=Given(
        *(small(1, 4, 5, 5), small(2, 2, 2, 2), small(1, 16, 3, 4), small(2), small(1, 8, 3, 4)),
        group=2,
        offset_group=2,
        kernel_shape=[2, 2],
        pads=[1, 0, 0, 1],
        strides=[2, 1],
        dilations=[1, 2],
    ),
)
computes(
    "CausalConvWithState",
    plain=Given(small(2, 3, 6), small(3, 1, 4), small(3), small(2, 3, 3)).outputs(2),
    first_call=Given(small(1, 3, 2), small(3, 1, 4), activation="silu").outputs(2),
    dilated=Given(small(1, 2, 5), small(2, 1, 3), None, small(1, 2, 4), dilation=2).outputs(2),
)
_SUMMABLE = set(dtypes.ALL) - {dtypes.BOOL, dtypes.STRING}
computes(
    "Col2Im",
    plain=Given(some(2, 8, 6), [3, 4], [2, 2]).only(_SUMMABLE),
    tiled=Given(anything(1, 8, 6), [4, 6], [2, 2], strides=[2, 2]),
    dilated=Given(some(1, 4, 12), [4, 5], [2, 2], dilations=[2, 1], pads=[1, 0, 1, 1], strides=[1, 2]).only(_SUMMABLE),
    line=Given(some(1, 6, 3), [5], [3]).only(_SUMMABLE),
)

_POOLINGS: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "plain": ((2, 3, 5, 6), {"kernel_shape": [2, 3]}),
    "padded": ((1, 2, 6, 7), {"kernel_shape": [3, 3], "pads": [1, 0, 2, 1], "strides": [2, 3]}),
    "same_upper": ((1, 2, 5, 6), {"kernel_shape": [2, 3], "auto_pad": "SAME_UPPER", "strides": [1, 2]}),
    "same_lower": ((1, 2, 5, 6), {"kernel_shape": [2, 3], "auto_pad": "SAME_LOWER", "strides": [1, 2]}),
    "valid": ((1, 2, 5, 6), {"kernel_shape": [2, 3], "auto_pad": "VALID", "strides": [2, 2]}),
    "ceil_mode": ((1, 2, 6, 5), {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}),
    "dilated": ((1, 2, 7, 7), {"kernel_shape": [2, 3], "dilations": [3, 2], "pads": [1, 1, 0, 1]}),
    "line": ((2, 3, 11), {"kernel_shape": [4], "pads": [2, 1], "strides": [3]}),
    "volume": ((1, 2, 4, 3, 5), {"kernel_shape": [2, 2, 3], "strides": [2, 1, 1]}),
    "empty": ((0, 2, 4, 4), {"kernel_shape": [2, 2]}),
}
for _name, (_x, _attributes) in _POOLINGS.items():
    computes("AveragePool LpPool", **{_name: Given(some(*_x), **_attributes)})
    moves("MaxPool", **{_name: Given(anything(*_x), **_attributes)})
computes("AveragePool", count_include_pad=Given(some(1, 2, 6, 7), count_include_pad=1, **_POOLINGS["padded"][1]))
computes("LpPool", cubes=Given(some(1, 2, 4, 4), kernel_shape=[2, 2], p=3))
moves(
    "MaxPool",
    indices=Given(distinct(2, 2, 5, 6), **_POOLINGS["padded"][1]).outputs(2),
    column_major=Given(distinct(2, 2, 4, 5), kernel_shape=[2, 2], storage_order=1).outputs(2),
)
computes(
    "GlobalAveragePool GlobalLpPool GlobalMaxPool",
    plain=Given(some(2, 19, 4, 5)),
    line=Given(some(2, 3, 7)),
    volume=Given(some(1, 2, 3, 2, 3)),
    empty=Given(some(0, 2, 3, 3)),
)
computes("GlobalLpPool", cubes=Given(some(1, 2, 3, 3), p=3))
_PEAKS = [[[[0, 3], [9, 14]], [[21, 18], [28, 31]]]]
moves(
    "MaxUnpool",
    plain=Given(some(1, 2, 2, 2), _PEAKS, kernel_shape=[2, 2], strides=[2, 2]),
    padded=Given(some(1, 1, 3), [[[0, 2, 3]]], kernel_shape=[2], strides=[2], pads=[1, 1]),
    output_shape=Given(some(1, 2, 2, 2), _PEAKS, [1, 2, 4, 4], kernel_shape=[2, 2], strides=[2, 2]),
)


def _batch_norm(*shape: int, **attributes: Any) -> Given:
    each = shape[1:2] if attributes.get("spatial", 1) else shape[1:]
    return Given(some(*shape), small(*each), small(*each), small(*each), positive(*each), **attributes)


computes(
    "BatchNormalization",
    plain=_batch_norm(2, 3, 4, 5).since(7),
    epsilon=_batch_norm(4, 19, epsilon=0.25).since(7),
    test=_batch_norm(2, 3, 4, 5, is_test=1, epsilon=0.25, momentum=0.5, spatial=1),
    in_place=_batch_norm(2, 3, 4, 5, is_test=1, epsilon=0.25, momentum=0.5, spatial=1, consumed_inputs=[0, 0, 0, 1, 1]),
    per_activation=_batch_norm(2, 3, 4, spatial=0).since(7),
    momentum=_batch_norm(2, 3, 4, momentum=0.5).since(7),
    training=_batch_norm(3, 2, 5, training_mode=1, momentum=0.75).outputs(3),
    empty=_batch_norm(0, 3, 2).since(7),
)
computes(
    "InstanceNormalization",
    plain=Given(some(2, 3, 4, 5), small(3), small(3)),
    epsilon=Given(some(2, 3, 19), small(3), small(3), epsilon=0.25).since(6),
    image_epsilon=Given(some(1, 2, 3, 3), small(2), small(2), epsilon=0.25).until(5),
)
computes(
    "GroupNormalization",
    plain=Given(some(2, 6, 3, 4), small(6), small(6), num_groups=3),
    one_group=Given(some(2, 4, 5), small(4), small(4), num_groups=1, epsilon=0.25, stash_type=1),
)
_STASHED = Tolerance(rtol=1e-4, atol=1e-5)  # By default the statistics are taken in float32, even for float64 data.
for _operator in "LayerNormalization", "RMSNormalization":
    for _name, _call in {
        "plain": Given(some(2, 3, 19), small(19)),
        "axis": Given(some(2, 3, 4), small(3, 4), axis=1, epsilon=0.25, stash_type=1),
        "whole": Given(some(3, 4), small(3, 4), axis=-2),
        "broadcast": Given(some(2, 3, 4), small(4), axis=1),
        "empty": Given(some(0, 4), small(4)),
    }.items():
        computes(_operator, **{_name: _call.only(FLOATS - {dtypes.FLOAT64})})
        computes(_operator, **{_name: _call.only([dtypes.FLOAT64]).within(_STASHED)})
computes(
    "LayerNormalization",
    statistics=Given(some(2, 3, 19), small(19), small(19)).outputs(3),
    far_from_zero=Given(among([1000, 1001, 1003, 1004], 2, 32), small(32)).only([dtypes.FLOAT32]),
)
for _name, _call in {"plain": Given(some(2, 3, 4, 5), axes=[0, 2, 3]), "axes": Given(some(3, 9), axes=[1])}.items():
    computes("MeanVarianceNormalization", **{_name: _call.until(13).only([dtypes.FLOAT32])})
    computes("MeanVarianceNormalization", **{_name: _call.since(29)})
computes("MeanVarianceNormalization", epsilon=Given(some(2, 2, 3, 3), epsilon=0.25))
excuse(
    "MeanVarianceNormalization",
    "Before opset 29 its function body mixes in float32 constants, so onnx's checker refuses every other type.",
)
computes(
    "LpNormalization",
    plain=Given(some(3, 19)),
    absolute=Given(some(2, 3, 4), axis=1, p=1),
    zeros=Given([[0, 0], [3, 4]]).since(22),
)
computes(
    "LRN",
    plain=Given(some(2, 5, 3, 4), size=3, alpha=0.5, beta=0.6, bias=2),
    defaults=Given(some(1, 3, 2, 2, low=-50, high=50), size=5),
    even_size=Given(some(1, 6, 2, 2), size=4, alpha=1),
    line=Given(some(2, 4, 5), size=3, alpha=1),
)

for _operator in "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss":
    computes(
        _operator,
        plain=Given(some(5, 4), [0, 3, 1, 1, 2]),
        weighted=Given(some(2, 4, 3), some(2, 3, low=0), positive(4)),
        summed=Given(some(2, 4, 3, 2), some(2, 3, 2, low=0), positive(4), reduction="sum"),
        ignored=Given(some(5, 4), [0, 3, 1, 1, 2], positive(4), ignore_index=1),
        ignored_outside=Given(some(3, 4), [2, -100, 0], ignore_index=-100, reduction="none"),
    )
computes("SoftmaxCrossEntropyLoss", log_prob=Given(some(3, 4, 2), some(3, 2, low=0)).outputs(2))
