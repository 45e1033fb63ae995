"""The facts of TFLite's schema: element types, operator codes, and the fields of each operator's options."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from refrt.values.dtypes import DType


class ElementType(NamedTuple):
    name: str
    dtype: DType | None
    """What holds an element in memory. Handles have none."""
    packed_bits: int = 0
    """The width in the file, where it is less than a byte."""


def _plain(name: str) -> ElementType:
    return ElementType(name, np.dtype(getattr(ml_dtypes, name, name)))


ELEMENT_TYPES = (
    *map(_plain, ("float32", "float16", "int32", "uint8", "int64")),
    ElementType("string", np.dtype(object)),
    *map(_plain, ("bool", "int16", "complex64", "int8", "float64", "complex128", "uint64")),
    ElementType("resource", None),
    ElementType("variant", None),
    *map(_plain, ("uint32", "uint16")),
    ElementType("int4", np.dtype(np.int8), 4),
    _plain("bfloat16"),
    ElementType("int2", np.dtype(np.int8), 2),
    ElementType("uint4", np.dtype(np.uint8), 4),
    *map(_plain, ("float8_e4m3fn", "float8_e5m2")),
)
"""By code, from 0."""

_OPERATORS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION
    LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH
    CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE
    TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK
    LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD
    RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N
    GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL
    PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE
    HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE
    ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU
    DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE
    STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE
    STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE
    STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM
    STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT
    STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE
    STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW
    STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR
    REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
"""
OPERATORS = tuple(_OPERATORS.split())
"""By code, from 0."""

_ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT")
_PADDINGS = ("SAME", "VALID")
SECOND_UNION = 1000
"""Added to the tags of `builtin_options_2`, to tell them from those of `builtin_options`."""

_WINDOW = "padding stride_w:i stride_h:i"
_CELL = "activation cell_clip:f projection_clip:f"
# The union's tag, the operators, and the fields in slot order as name:kind=default. A kind is a `struct` code,
# "s" for text, or a code in brackets for a vector. "_" is a slot that changes no result.
_OPTIONS = (
    (1, "CONV_2D", f"{_WINDOW} activation dilation_w:i=1 dilation_h:i=1"),
    (2, "DEPTHWISE_CONV_2D", f"{_WINDOW} depth_multiplier:i activation dilation_w:i=1 dilation_h:i=1"),
    (5, "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D", f"{_WINDOW} filter_w:i filter_h:i activation"),
    (6, "SVDF", "rank:i activation asymmetric:?"),
    (7, "RNN", "activation asymmetric:?"),
    (8, "FULLY_CONNECTED", "activation weights_format:b keep_dims:? asymmetric:? _ quantization_spec:[B]"),
    (9, "SOFTMAX", "beta:f"),
    (10, "CONCATENATION", "axis:i activation"),
    (11, "ADD", "activation"),
    (12, "L2_NORMALIZATION", "activation"),
    (13, "LOCAL_RESPONSE_NORMALIZATION", "radius:i bias:f alpha:f beta:f"),
    (14, "LSTM", f"{_CELL} kernel_type:b asymmetric:?"),
    (15, "RESIZE_BILINEAR", "_ _ align_corners:? half_pixel_centers:?"),
    (17, "RESHAPE", "new_shape:[i]"),
    (19, "SPACE_TO_DEPTH", "block_size:i"),
    (21, "MUL", "activation"),
    (23, "GATHER", "axis:i batch_dims:i"),
    (27, "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL", "keep_dims:?"),
    (28, "SUB", "activation"),
    (29, "DIV", "activation"),
    (30, "SQUEEZE", "axes:[i]"),
    (31, "UNIDIRECTIONAL_SEQUENCE_RNN", "time_major:? activation asymmetric:?"),
    (32, "STRIDED_SLICE", "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i offset:?"),
    (49, "TRANSPOSE_CONV", f"{_WINDOW} activation"),
    (58, "FAKE_QUANT", "low:f high:f bits:i narrow_range:?"),
    (59, "PACK", "_ axis:i"),
    (61, "ONE_HOT", "axis:i"),
    (64, "UNPACK", "_ axis:i"),
    (69, "BIDIRECTIONAL_SEQUENCE_LSTM", f"{_CELL} merge_outputs:? time_major:?=1 asymmetric:?"),
    (70, "BIDIRECTIONAL_SEQUENCE_RNN", "time_major:? activation merge_outputs:? asymmetric:?"),
    (71, "UNIDIRECTIONAL_SEQUENCE_LSTM", f"{_CELL} time_major:? asymmetric:? diagonal_recurrence:?"),
    (74, "RESIZE_NEAREST_NEIGHBOR", "align_corners:? half_pixel_centers:?"),
    (75, "LEAKY_RELU", "alpha:f"),
    (77, "MIRROR_PAD", "symmetric:?"),
    (87, "REVERSE_SEQUENCE", "sequence_axis:i batch_axis:i"),
    (92, "IF", "then_subgraph:i else_subgraph:i"),
    (93, "WHILE", "condition_subgraph:i body_subgraph:i"),
    (94, "DEPTH_TO_SPACE", "block_size:i"),
    (101, "BATCH_MATMUL", "adjoint_x:? adjoint_y:? asymmetric:?"),
    (102, "CUMSUM", "exclusive:? reverse:?"),
    (103, "CALL_ONCE", "subgraph:i"),
    (
        106,
        "CONV_3D CONV_3D_TRANSPOSE",
        "padding stride_d:i stride_w:i stride_h:i activation dilation_d:i=1 dilation_w:i=1 dilation_h:i=1",
    ),
    (111, "VAR_HANDLE", "container:s shared_name:s"),
    (114, "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL", "seed:q seed2:q"),
    (115, "BUCKETIZE", "boundaries:[f]"),
    (116, "GELU", "approximate:?"),
    (SECOND_UNION + 21, "STABLEHLO_COMPOSITE", "_ subgraph:i"),
)
OPTIONS = {name: (tag, fields.split()) for tag, names, fields in _OPTIONS for name in names.split()}
ENUMS = {"activation": _ACTIVATIONS, "padding": _PADDINGS}
"""The fields without a kind: one byte that stands for a name."""
