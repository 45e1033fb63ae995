"""Nodes as expressions over elements and rows, from which fused kernels are written."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from refrt.ops.kernel import Kernel
from refrt.providers.cuda.source import C_TYPES, working_dtype
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType


@dataclass(frozen=True, eq=False)
class Term:
    """A formula in C++, in which {0}, {1}, ... stand for the arguments and T for the type that it computes in."""

    formula: str
    arguments: tuple["Term", ...]
    dtype: DType
    source: Any = None
    """For a leaf, the value that it reads."""
    channels_of: "Term | None" = None
    """For a leaf that has one element for each channel of another term."""
    reduction: str | None = None
    """"sum", "mean" or "max" of its argument along the last axis."""
    rank: int | None = None
    """The rank that it must have, because an axis was counted from the front."""
    within_first: bool = False
    """Whether the other arguments may not enlarge the first."""


def leaf(source: Any, dtype: DType, channels_of: Term | None = None) -> Term:
    return Term("", (), dtype, source, channels_of)


def literal(value: float) -> str:
    if math.isfinite(value):
        return f"T({value!r})"
    return "T(INF - INF)" if math.isnan(value) else f"T({'-' * (value < 0)}INF)"


def _wide(formula: str, *arguments: Term) -> Term:
    return Term(formula, arguments, dtypes.FLOAT64)


def _inner(formula: str, *arguments: Term) -> Term:
    """A step within one node, which is not rounded to a narrow type."""
    return Term(formula, arguments, working_dtype(arguments[0].dtype))


_FUNCTIONS = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Sin Sinh Sqrt Tan Tanh"
_FORMULAS = {name: f"{name.lower()}({{0}})" for name in _FUNCTIONS.split()} | {
    "Abs": "fabs({0})",
    "Neg": "-{0}",
    "Reciprocal": "1 / {0}",
    "Round": "rint({0})",
    "Relu": "larger({0}, T(0))",
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "Div": "{0} / {1}",
    "Max": "larger({0}, {1})",
    "Min": "smaller({0}, {1})",
    "Sum": "{0} + {1}",
    "Equal": "{0} == {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "IsNaN": "{0} != {0}",
    "And": "{0} && {1}",
    "Or": "{0} || {1}",
    "Xor": "{0} != {1}",
    "Not": "!{0}",
    "Where": "{0} ? {1} : {2}",
    "Cast": "T({0})",
    "Sigmoid": "sigmoid({0})",
    "Softplus": "softplus({0})",
    "Softsign": "{0} / (1 + fabs({0}))",
    "Mish": "{0} * tanh(softplus({0}))",
    "Swish": "{0} * sigmoid({alpha} * {0})",
    "LeakyRelu": "{0} < 0 ? {alpha} * {0} : {0}",
    "ThresholdedRelu": "{0} > {alpha} ? {0} : T(0)",
    "Elu": "{0} < 0 ? {alpha} * expm1({0}) : {0}",
    "Selu": "{gamma} * ({0} < 0 ? {alpha} * expm1({0}) : {0})",
    "HardSigmoid": "smaller(larger({alpha} * {0} + {beta}, T(0)), T(1))",
    "HardSwish": "{0} * (smaller(larger({0} + 3, T(0)), T(6)) / 6)",
    "PRelu": "{0} < 0 ? {1} * {0} : {0}",
}
_GELU = {
    "none": "T(0.5) * {0} * erfc({0} * " + literal(-math.sqrt(0.5)) + ")",
    "tanh": "{0} * sigmoid(" + literal(math.sqrt(8 / math.pi)) + " * {0} * (1 + T(0.044715) * {0} * {0}))",
}
_BROADCASTS_SINCE = {"Max": 8, "Min": 8, "Sum": 8, "PRelu": 7}
_REDUCTIONS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max"}
ROW_OPERATORS = frozenset({"LayerNormalization", "RMSNormalization", "Softmax", *_REDUCTIONS})


@dataclass(frozen=True)
class Use:
    """A node as the rules below see it. The lists have an entry for each input, None for an omitted one."""

    kernel: Kernel
    terms: Sequence[Term | None]
    constants: Sequence[Array | None]
    """The content of the small constant inputs."""
    rank: int | None
    """That of the first input, if it is known."""
    dtype: DType
    """That of the output."""

    def operand(self, position: int) -> Term | None:
        return self.terms[position] if position < len(self.terms) else None

    def number(self, position: int) -> float | None:
        """The value of a constant input of rank 0."""
        constant = self.constants[position] if position < len(self.constants) else None
        return None if constant is None or constant.ndim else float(constant)


def express(use: Use) -> Term | None:
    """The node's one output, or None if it cannot be part of a fused kernel."""
    x, name = use.operand(0), use.kernel.signature.name
    if x is None or use.dtype not in C_TYPES or "broadcast" in use.kernel.attributes:
        return None
    if name in _RULES:
        return _RULES[name](use, x) if x.dtype in dtypes.FLOATS else None
    terms = tuple(term for term in use.terms if term is not None)
    if name not in _FORMULAS or use.kernel.signature.version < _BROADCASTS_SINCE.get(name, 1):
        return None
    if name in ("Max", "Min", "Sum") and len(terms) != 2:
        return None
    if name == "Cast":  # A narrow result must be rounded once, and so from float32.
        rounds_once = use.dtype not in dtypes.NARROW_FLOATS or working_dtype(x.dtype) == dtypes.FLOAT32
        fits = use.dtype in dtypes.FLOATS and rounds_once
    else:
        fits = all(term.dtype in dtypes.FLOATS or term.dtype == dtypes.BOOL for term in terms)
    if not fits or any(term.dtype not in C_TYPES for term in terms):
        return None
    numbers = {key: literal(value) for key, value in use.kernel.attributes.items() if isinstance(value, float)}
    return Term(_FORMULAS[name].format("{0}", "{1}", "{2}", **numbers), terms, use.dtype, within_first=name == "PRelu")


def _gelu(use: Use, x: Term) -> Term | None:
    formula = _GELU.get(use.kernel.attributes["approximate"])
    return None if formula is None else Term(formula, (x,), use.dtype)


def _power(use: Use, x: Term) -> Term | None:
    y, exponent = use.operand(1), use.number(1)
    if exponent in (2, 3):
        return Term("{0} * {0}" if exponent == 2 else "T(double({0}) * {0} * {0})", (x,), use.dtype)
    return Term("pow({0}, {1})", (x, y), use.dtype) if y is not None and y.dtype == x.dtype else None


def _clip(use: Use, x: Term) -> Term | None:
    low, high = use.number(1), use.number(2)
    if low is None or high is None:
        return None
    return Term(f"smaller(larger({{0}}, {literal(low)}), {literal(high)})", (x,), use.dtype)


def _batch_normalization(use: Use, x: Term) -> Term | None:
    attributes = use.kernel.attributes
    given = [term for term in use.terms[1:] if term is not None and term.source and term.dtype == x.dtype]
    if len(given) != 4 or use.kernel.output_count > 1 or attributes.get("training_mode"):
        return None
    if not attributes.get("spatial", 1):
        return None
    formula = "({0} - {3}) * ({1} / sqrt({4} + " + literal(attributes["epsilon"]) + ")) + {2}"
    return Term(formula, (x, *(leaf(term.source, term.dtype, x) for term in given)), use.dtype)


def _along_rows(use: Use, kind: str, x: Term, axis: int) -> Term | None:
    """A reduction along `axis`, if that is the last."""
    if axis != -1 and axis + 1 != use.rank:
        return None
    return Term("", (x,), working_dtype(x.dtype), reduction=kind, rank=None if axis == -1 else use.rank)


def _reduce(use: Use, x: Term) -> Term | None:
    given = use.kernel.attributes.get("axes") if use.operand(1) is None else use.constants[1]
    if given is None or getattr(given, "ndim", 1) != 1 or len(given) != 1 or not use.kernel.attributes["keepdims"]:
        return None
    kind = _REDUCTIONS[use.kernel.signature.name]
    if kind == "mean" and x.dtype == dtypes.FLOAT64:  # Its sum may overflow, which `refrt.ops` sees to.
        return None
    result = _along_rows(use, kind, x, int(given[0]))
    return result and Term("{0}", (result,), use.dtype)


def _softmax(use: Use, x: Term) -> Term | None:
    peak = _along_rows(use, "max", x, use.kernel.attributes["axis"])
    if peak is None:
        return None
    powers = _inner("exp({0} - {1})", x, peak)
    total = Term("", (powers,), peak.dtype, reduction="sum")
    return Term("{0} / {1}", (powers, total), use.dtype)


def _normalization(use: Use, x: Term) -> Term | None:
    """As in `refrt.ops`, the statistics are wider than the data. For float64 they cannot be, so it is left to that."""
    attributes, factors = use.kernel.attributes, [term for term in use.terms[1:] if term is not None]
    if x.dtype == dtypes.FLOAT64 or attributes["stash_type"] != 1 or any(term.dtype != x.dtype for term in factors):
        return None
    wide = _wide("{0}", x)
    if (mean := _along_rows(use, "mean", wide, attributes["axis"])) is None:
        return None
    centred = _wide("{0} - {1}", wide, mean) if use.kernel.signature.name == "LayerNormalization" else wide
    variance = Term("", (_wide("{0} * {0}", centred),), mean.dtype, reduction="mean", rank=mean.rank)
    inverse = _wide("1 / sqrt({0} + " + literal(attributes["epsilon"]) + ")", variance)
    formula = "T({0} * {1}) * {2}" + " + {3}" * (len(factors) > 1)
    return Term(formula, (centred, inverse, *factors), use.dtype, within_first=True)


_RULES: dict[str, Callable[[Use, Term], Term | None]] = {
    "BatchNormalization": _batch_normalization,
    "Clip": _clip,
    "Gelu": _gelu,
    "LayerNormalization": _normalization,
    "Pow": _power,
    "RMSNormalization": _normalization,
    "Softmax": _softmax,
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
