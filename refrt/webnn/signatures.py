"""The spec's 95 operators, with the data types and ranks that each operand may have."""

from dataclasses import dataclass

from refrt.webnn.descriptors import DATA_TYPES, MAX_RANK

FLOATS = ("float32", "float16")
_SIGNED = (*FLOATS, "int32", "int64", "int8")
_SUMMABLE = (*FLOATS, "int32", "uint32", "int64", "uint64")
_INDICES = ("int32", "uint32", "int64")
_QUANTIZED = ("int32", "uint32", "int8", "uint8")
_TRUTH = ("uint8",)


@dataclass(frozen=True)
class Rule:
    """What one operand may be."""

    types: tuple[str, ...] | str
    """Its data types, or the name of the operand whose type it shares."""
    min_rank: int = 0
    max_rank: int = MAX_RANK


_Signature = dict[str, Rule]
"""The operands in the spec's order, and then "output" or "outputs"."""


def _exact(types: tuple[str, ...] | str, rank: int) -> Rule:
    return Rule(types, rank, rank)


def _like_input(types: tuple[str, ...], least: int = 0, most: int = MAX_RANK, **others: Rule) -> _Signature:
    return {"input": Rule(types, least, most), **others, "output": Rule("input", least, most)}


def _of_rank(rank: int, *names: str) -> _Signature:
    return dict.fromkeys(names, _exact("input", rank))


_ANY = Rule(DATA_TYPES)
_SCALE_AND_BIAS = _of_rank(1, "scale", "bias")
_SEQUENCE = {
    "input": _exact(FLOATS, 3),
    **_of_rank(3, "weight", "recurrent_weight"),
    **_of_rank(2, "bias", "recurrent_bias"),
    **_of_rank(3, "initial_hidden_state"),
}
_CELL = {"input": _exact(FLOATS, 2), **_of_rank(2, "weight", "recurrent_weight", "hidden_state")}
_CELL_BIASES = _of_rank(1, "bias", "recurrent_bias")

_FAMILIES: dict[str, _Signature] = {
    "add sub mul div max min pow": {"a": _ANY, "b": Rule("a"), "output": Rule("a")},
    "equal not_equal greater greater_or_equal lesser lesser_or_equal": {
        "a": _ANY,
        "b": Rule("a"),
        "output": Rule(_TRUTH),
    },
    "logical_and logical_or logical_xor": {"a": Rule(_TRUTH), "b": Rule("a"), "output": Rule(_TRUTH)},
    "logical_not": {"a": Rule(_TRUTH), "output": Rule(_TRUTH)},
    "is_nan is_infinite": {"a": Rule(FLOATS), "output": Rule(_TRUTH)},
    "where": {
        "condition": Rule(_TRUTH),
        "true_value": _ANY,
        "false_value": Rule("true_value"),
        "output": Rule("true_value"),
    },
    "ceil cos erf exp floor log reciprocal round_even sin sqrt tan": _like_input(FLOATS),
    "elu gelu hard_sigmoid hard_swish leaky_relu linear sigmoid softplus softsign tanh": _like_input(FLOATS),
    "abs neg relu sign": _like_input(_SIGNED),
    "prelu": _like_input(_SIGNED, slope=Rule("input")),
    "softmax": _like_input(FLOATS, 1),
    "clamp expand identity pad reshape reverse slice tile transpose": _like_input(DATA_TYPES),
    "triangular": _like_input(DATA_TYPES, 2),
    "cast": {"input": _ANY, "output": _ANY},
    "concat": {"inputs": Rule(DATA_TYPES, 1), "output": Rule("inputs", 1)},
    "split": {"input": Rule(DATA_TYPES, 1), "outputs": Rule("input", 1)},
    "gather": {"input": Rule(DATA_TYPES, 1), "indices": Rule(_INDICES), "output": Rule("input")},
    "gather_elements": _like_input(DATA_TYPES, 1, indices=Rule(_INDICES, 1)),
    "gather_nd": {"input": Rule(DATA_TYPES, 1), "indices": Rule(_INDICES, 1), "output": Rule("input")},
    "scatter_elements": _like_input(DATA_TYPES, 1, indices=Rule(_INDICES, 1), updates=Rule("input", 1)),
    "scatter_nd": _like_input(DATA_TYPES, 1, indices=Rule(_INDICES, 1), updates=Rule("input")),
    "arg_max arg_min": {"input": Rule(DATA_TYPES, 1), "output": Rule(("int32", "int64"))},
    "cumulative_sum": _like_input(_SUMMABLE, 1),
    "reduce_l1 reduce_product reduce_sum reduce_sum_square": _like_input(_SUMMABLE),
    "reduce_l2 reduce_log_sum reduce_log_sum_exp reduce_mean": _like_input(FLOATS),
    "reduce_max reduce_min": _like_input(DATA_TYPES),
    "matmul": {"a": Rule(FLOATS, 2), "b": Rule("a", 2), "output": Rule("a", 2)},
    "gemm": {"a": _exact(FLOATS, 2), "b": _exact("a", 2), "c": Rule("a", 0, 2), "output": _exact("a", 2)},
    "conv2d conv_transpose2d": _like_input(FLOATS, 4, 4, filter=_exact("input", 4), bias=_exact("input", 1)),
    "average_pool2d l2_pool2d": _like_input(FLOATS, 4, 4),
    "max_pool2d": _like_input(DATA_TYPES, 4, 4),
    "resample2d": _like_input((*FLOATS, "int8", "uint8"), 4, 4),
    "batch_normalization": _like_input(FLOATS, 1, MAX_RANK, **_of_rank(1, "mean", "variance"), **_SCALE_AND_BIAS),
    "instance_normalization": _like_input(FLOATS, 4, 4, **_SCALE_AND_BIAS),
    "layer_normalization": _like_input(FLOATS, scale=Rule("input"), bias=Rule("input")),
    "quantize_linear": {
        "input": Rule(FLOATS),
        "scale": Rule("input"),
        "zero_point": Rule(_QUANTIZED),
        "output": Rule("zero_point"),
    },
    "dequantize_linear": {
        "input": Rule(_QUANTIZED),
        "scale": Rule(FLOATS),
        "zero_point": Rule("input"),
        "output": Rule("scale"),
    },
    "gru": {**_SEQUENCE, "outputs": Rule("input", 3, 4)},
    "lstm": {
        **_SEQUENCE,
        **_of_rank(3, "initial_cell_state"),
        **_of_rank(2, "peephole_weight"),
        "outputs": Rule("input", 3, 4),
    },
    "gru_cell": {**_CELL, **_CELL_BIASES, **_of_rank(2, "output")},
    "lstm_cell": {
        **_CELL,
        **_of_rank(2, "cell_state"),
        **_CELL_BIASES,
        **_of_rank(1, "peephole_weight"),
        **_of_rank(2, "outputs"),
    },
}

SIGNATURES: dict[str, _Signature] = dict(
    sorted((name, signature) for names, signature in _FAMILIES.items() for name in names.split())
)


def allowed_types(signature: _Signature, operand: str) -> tuple[str, ...]:
    types = signature[operand].types
    return allowed_types(signature, types) if isinstance(types, str) else types
