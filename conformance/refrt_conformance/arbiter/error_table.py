"""The error model of every operator: how far from the float64 result a sound kernel may be.

An operator's versions and its twin in com.microsoft share a row. Results that are no floats are exact under any model,
unless disturbed inputs change them. The numbers are a few times the worst that onnxruntime, OpenVINO and refrt's JIT
were seen to need.
"""

import math

import numpy as np
import onnx_ir as ir

from refrt.ops.registry import LAYOUT_DOMAINS
from refrt.values.arrays import Array
from refrt_conformance.arbiter.error_models import (
    Call,
    Composite,
    Convolved,
    ErrorModel,
    Exact,
    Interpolated,
    Logarithmic,
    Quantizing,
    Requantizing,
    Rounded,
    Summed,
    Totalled,
    Voting,
    typical,
)
from refrt_conformance.arbiter.precision import limits
from refrt_conformance.comparison import widened

# Magnitudes, from the size of the result.


def _or_one(call: Call, size: Array) -> Array:
    """Fast forms of these functions have an absolute error, so that their tails have few correct digits."""
    return size + 1 / 2


def _or_input(call: Call, size: Array) -> Array:
    """The input times such a function."""
    return size + np.abs(call.x) / 2


def _or_both(call: Call, size: Array) -> Array:
    factors = [abs(value) for value in call.attributes.values() if isinstance(value, float)]
    return size + math.prod(max(factor, 1) for factor in factors) * (1 + np.minimum(np.abs(call.x), 128) / 2) / 2


def _exponential(call: Call, size: Array) -> Array:
    """The rounding of an exponent grows with it."""
    return size * (1 + np.abs(np.log(np.where(size > 0, size, 1))) / 4)


def _hyperbolic(call: Call, size: Array) -> Array:
    """A difference of exponentials."""
    return _exponential(call, size) + 1 / 2


def _periodic(call: Call, size: Array) -> Array:
    """The reduction of an angle errs with the angle, and tan amplifies that."""
    return size + (1 + size * size) * (1 / 4 + np.abs(call.x) / 1024)


def _arc(call: Call, size: Array) -> Array:
    """These are steep where the input nears 1."""
    return size + 1 / 2 + 1 / (8 * np.sqrt(np.abs(1 - call.x**2)) + 2**-8)


def _of_operands(call: Call, size: Array) -> Array:
    return size + sum(np.abs(widened(x)) for x in call.inputs)


def _of_range(call: Call, size: Array) -> Array:
    """Kernels add the step again and again."""
    return (size + np.abs(call.x)) * min(1 + size.size / 8, 128)


def _of_levels(call: Call, size: Array) -> Array:
    """A kernel may scale the level and the zero point apart."""
    has_zero_point = any(x is not None and widened(x).any() for x in call.inputs[2:3])
    return size + has_zero_point * 8 * typical(size)


def _of_gate(call: Call, size: Array) -> Array:
    """The gated value is rounded before the product, coarsely if it is subnormal."""
    least = float(limits(call.inputs[0].dtype).smallest_normal)
    return np.asarray(size + (np.abs(call.x) / 2 + least) * np.abs(widened(call.inputs[1])))


def _of_spectrum(call: Call, size: Array) -> Array:
    """A transform spreads the rounding of large bins over all.

    A length that is no power of two is often transformed with large angles, which are as inexact as they are large.
    """
    is_framed = call.kernel.operator.name == "STFT"
    axis = call.attributes.get("axis", -2 if is_framed or not call.inputs[2:] or call.inputs[2] is None else None)
    bins = size.shape[int(call.inputs[2].item()) if axis is None else axis]
    growth = 1 if 1 in (bins.bit_count(), (bins - 1).bit_count()) else min(1 + bins / 16, 14)
    largest = size.max((-2, -1) if is_framed else tuple(range(1, size.ndim)), keepdims=True, initial=0)
    return np.broadcast_to(growth * largest, size.shape)


def _of_softmax(call: Call, size: Array) -> Array:
    """The result, times one plus the logit's distance from the row's largest."""
    return size * (1 - np.log(np.where(size > 0, size, 1)) / 2)


# The lengths of sums.


def _per_result(call: Call, y: Array) -> float:
    return call.inputs[0].size / max(y.size, 1)


def _inner(call: Call, y: Array) -> float:
    shape, attributes = call.inputs[0].shape, call.attributes
    return shape[-2 if attributes.get("transA") and len(shape) > 1 else -1]


def _contracted(call: Call, y: Array) -> float:
    """At least the length of an Einsum's sum."""
    return math.prod(max(x.size, 1) ** (1 / min(len(call.inputs), 2)) for x in call.inputs) / math.sqrt(y.size or 1)


def _filter(call: Call, y: Array) -> float:
    return math.prod(call.inputs[1].shape[1:])


def _transposed_filter(call: Call, y: Array) -> float:
    return call.inputs[1].size / max(y.shape[1], 1)


def _window(call: Call, y: Array) -> float:
    return math.prod(call.attributes["kernel_shape"])


def _row(call: Call, y: Array) -> float:
    axis = call.attributes["axis"]
    is_flattened = call.kernel.signature.version < 13
    return math.prod(y.shape[axis:]) if is_flattened else y.shape[axis]


def _longest_axis(call: Call, y: Array) -> float:
    return max(y.shape, default=1)


def _few(call: Call, y: Array) -> float:
    return len(call.inputs)


EXACT = Exact()

_ROWS: list[tuple[ErrorModel, str]] = [
    # Moves and selections
    (
        EXACT,
        """Abs ArrayFeatureExtractor BitCast Ceil CenterCropPad Clip Compress Concat Constant ConstantOfShape Crop
        DepthToSpace DynamicSlice Expand EyeLike Flatten Floor Gather GatherElements GatherND GlobalMaxPool Hardmax
        Identity Imputer Max MaxPool MaxRoiPool MaxUnpool Min Neg NhwcMaxPool OneHot Pack Pad ReduceMax ReduceMin Relu
        Reshape ReverseSequence Round Scatter Sign Slice SpaceToDepth Split Squeeze TensorScatter ThresholdedRelu Tile
        TopK Transpose Trilu Unique Unpack Unsqueeze Where""",
    ),
    # Integers, comparisons, text and containers
    (
        EXACT,
        """And ArgMax ArgMin Binarizer BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CastMap CategoryMapper
        ConcatFromSequence ConvInteger DictVectorizer Equal FeatureVectorizer Greater GreaterOrEqual ImageDecoder IsInf
        IsNaN LabelEncoder Less LessOrEqual MatMulInteger NonZero Not OneHotEncoder Optional OptionalGetElement
        OptionalHasElement Or RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SequenceLength Shape Size SplitToSequence StringConcat StringNormalizer StringSplit Tokenizer Xor ZipMap""",
    ),
    (
        EXACT,
        """BifurcationDetector ConstantFill DynamicTimeWarping ExpandDims GivenTensorFill MatMulInteger16
        MaxpoolWithMask MemcpyFromHost MemcpyToHost MurmurHash3 NGramHashMapping NGramRepeatBlock SampleOp UnfoldTensor
        RelativePositionBias RemovePadding ReorderInput ReorderOutput RestorePadding VarlenNGramHashMapping""",
    ),
    # The nodes within these are judged, and what they carry must stay as it is.
    (EXACT, "If Loop Scan SequenceMap"),
    # The nodes within these are judged too. A score adds up the logarithms of many softmaxes.
    (Composite(128, absolute=1), "BeamSearch GreedySearch Sampling WhisperBeamSearch"),
    # These are judged by their distribution.
    (EXACT, "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"),
    # One rounding
    (Rounded(0), "Cast CastLike"),
    (Rounded(4), "Add Div Dropout LeakyRelu Mul PRelu Reciprocal Scale Shrink Softsign Sqrt Sub TfIdfVectorizer"),
    (Rounded(4, _of_operands), "Mod"),
    (Rounded(4, _of_range), "Range"),
    (Rounded(4, _of_levels), "DequantizeLinear"),
    (Rounded(16, _or_one), "BlackmanWindow HammingWindow HannWindow"),
    # Functions of one element
    (Rounded(16, _exponential), "Exp Pow"),
    (Rounded(16, _hyperbolic), "Cosh Expm1 Sinh"),
    (Rounded(16, _or_one), "Asinh Atan Log Log1p Sigmoid Tanh"),
    (Rounded(64, _or_one), "Erf"),
    (Rounded(64, _periodic), "Cos Sin Tan"),
    (Rounded(16, _arc), "Acos Acosh Asin Atanh"),
    (Rounded(32, _or_input), "Gelu HardSwish Mish QuickGelu Swish"),
    (Rounded(16, _or_both), "Affine Celu Elu HardSigmoid ParametricSoftplus ScaledTanh Selu Softplus"),
    (Rounded(32, _of_gate), "GeGLU SwiGLU"),
    # Sums
    (Summed(_few), "BiasAdd Col2Im Mean Sum"),
    (Summed(_per_result), "GlobalAveragePool ReduceMean ReduceSum"),
    (Summed(_window), "AveragePool"),
    (Summed(_longest_axis), "CumSum"),
    (Summed(_inner, multiplies=True), "FusedMatMul Gemm GroupedMatMul MatMul TransposeMatMul"),
    (Summed(_contracted, multiplies=True), "Einsum"),
    (Summed(_filter, multiplies=True), "NhwcConv"),
    (Convolved(_filter), "Conv"),
    (Convolved(_transposed_filter), "ConvTranspose ConvTransposeWithDynamicPads"),
    (Totalled(_per_result), "GlobalLpPool ReduceL1 ReduceL2 ReduceProd ReduceSumSquare"),
    (Totalled(_window), "LpPool"),
    (Totalled(_longest_axis), "CumProd"),
    (Totalled(_row, _of_softmax), "Softmax"),
    (Logarithmic(_row, _or_one), "LogSoftmax"),
    (Logarithmic(_per_result, _or_one), "ReduceLogSumExp"),
    (Logarithmic(_longest_axis, _or_one), "LogCumSumExp"),
    (Rounded(64, _of_spectrum), "DFT STFT"),
    (Interpolated(), "Resize Upsample"),
    (Voting(128), "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor"),
    # Quantization
    (Quantizing(), "DynamicQuantizeLinear QuantizeLinear"),
    (
        Requantizing(2048),
        """QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool QLinearLeakyRelu
        QLinearMatMul QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere QOrderedAttention QOrderedGelu
        QOrderedLayerNormalization QOrderedMatMul""",
    ),
    # Formulas of many steps
    (
        Composite(16, floor=0),
        """Adagrad Adam BatchNormalization DequantizePacked GatherBlockQuantized GatherPacked ImageScaler
        MRotaryEmbedding MatMulIntegerToFloat Momentum NonMaxSuppression RotaryEmbedding Scaler ScatterElements
        ScatterND""",
    ),
    (Composite(32, absolute=1), "BiasGelu BiasSplitGelu FastGelu LinearAttentionGate MelWeightMatrix ScaledSiLU"),
    (Composite(32, absolute=1), "BiasDropout BiasSoftmax"),
    (Composite(64, absolute=1 / 2), "NegativeLogLikelihoodLoss ReduceLogSum SoftmaxCrossEntropyLoss"),
    (
        Composite(128),
        """BranchwiseRMSNorm EmbedLayerNormalization EngramGate GatedAdd GatedRMSNorm GroupNorm GroupNormalization
        HyperConnectionPostMix HyperConnectionPreMix InstanceNormalization LRN LayerNormalization LpNormalization
        MeanVarianceNormalization MoEGroupRouter Normalizer QEmbedLayerNormalization RMSNormalization
        SimplifiedLayerNormalization SkipGroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization""",
    ),
    (Composite(64, coordinates=("grid", "rois")), "AffineGrid CropAndResize GridSample RoiAlign"),
    (Composite(128, multiplies=True, coordinates=("offset",)), "DeformConv"),
    (
        Composite(128, multiplies=True),
        """Attention CDist CausalConvWithState DecoderMaskedMultiHeadAttention Det DynamicQuantizeMatMul FlexAttention
        GatedDeltaNet GroupQueryAttention Inverse LinearAttention LinearRegressor MatMulBnb4 MatMulFpQ4 MatMulNBits MoE
        MultiHeadAttention QAttention QMoE SparseAttention SparseToDenseMatMul VarlenCausalConvWithState
        DecoderMaskedSelfAttention GatedRelativePositionBias MatMulBlockQuantizedFp4Weight
        MatMulBlockQuantizedFp8Weight PackedAttention PackedMultiHeadAttention PagedAttention
        LongformerAttention MatMulNBitsMlp MatMulNBitsQLoRA MatMulNBitsQkv""",
    ),
    (
        Composite(128, multiplies=True, absolute=1 / 8),
        """AttnLSTM DynamicQuantizeLSTM FusedConv FusedGemm GRU GemmFastGelu LSTM LinearClassifier RNN SVMClassifier
        FusedMatMulActivation NhwcFusedConv SVMRegressor WordConvEmbedding""",
    ),
]

TABLE = {name: model for model, names in _ROWS for name in names.split()}
WITH_FLOAT32_CONSTANTS = frozenset({"Attention", "FlexAttention", "Gelu", "HardSwish", "LRN"})
"""The standard defines these with float32 constants, so that they are no more exact than that in float64."""
_UNKNOWN = Composite(128, multiplies=True)


def error_model(node: ir.Node) -> ErrorModel:
    """An operator of a user's own is held to what any formula of many steps is."""
    if node.op_type in ("ScatterElements", "ScatterND") and "reduction" not in node.attributes:
        return EXACT
    if (node.domain, node.op_type) == ("com.microsoft", "SwiGLU"):  # Unlike its twin, it may clamp and split its input.
        return TABLE["BiasSplitGelu"]
    if node.domain in LAYOUT_DOMAINS:  # Their operators may hold an activation, and have their axes elsewhere.
        return EXACT if TABLE.get(node.op_type) is EXACT else TABLE["FusedConv"]
    return TABLE.get(node.op_type, _UNKNOWN) if node.domain in _BUILT_IN_DOMAINS else _UNKNOWN


_BUILT_IN_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training", "com.microsoft")
