"""Recognises a softmax in a row formula, so that attention can take its keys a few at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from refrt.compiler.ir.formula import REDUCTIONS, Formula, FormulaTerm, Sink
from refrt.compiler.ir.sizes import same
from refrt.compiler.ir.views import View
from refrt.providers.cuda.anchors.epilogues import without_casts
from refrt.providers.cuda.kernels.attention import Undefined
from refrt.providers.cuda.kernels.formulas import needed_for
from refrt.providers.cuda.weights import scalar_in
from refrt.values.dtypes import DType

_Pattern = str | float | tuple["_Pattern", ...]
"""A name that stands for any one term, a number, or an operation followed by its arguments."""


def _variants() -> list[tuple[_Pattern, Undefined]]:
    """As the lowerings of Softmax and of the attention operators spell it."""

    def weights(peak: _Pattern, careful: bool, sink: bool = False) -> _Pattern:
        peak = ("where", ("equal", peak, -float("inf")), 0.0, peak) if careful else peak
        e: _Pattern = ("exp", ("sub", "scores", peak))
        total: _Pattern = ("add", ("sum", e), ("exp", ("sub", "sink", peak))) if sink else ("sum", e)
        return "mul", e, ("div", 1.0, ("where", ("equal", total, 0.0), 1.0, total) if careful else total)

    peak = "peak", "scores"
    plain = weights(peak, careful=False)
    return [
        (plain, Undefined.NONE),
        (("where", ("is_nan", plain), 0.0, plain), Undefined.ALL),  # PyTorch's exporter writes this.
        (weights(peak, careful=True), Undefined.MASKED),
        (weights(("max", peak, "sink"), careful=True, sink=True), Undefined.MASKED),
    ]


class Softmax(NamedTuple):
    scores: Formula
    """From the product to what the softmax is taken of. It has the operands of the whole formula."""
    undefined: Undefined
    sinks: View | None


class _Matcher:
    """It overlooks roundings to `dtype`, which only the weights undergo between the steps of a pattern."""

    def __init__(self, formula: Formula, operands: Sequence[View], dtype: DType) -> None:
        self._formula, self._operands, self._dtype = formula, operands, dtype
        self.bound: dict[str, int] = {}

    def bare(self, index: int) -> FormulaTerm:
        return self._formula[without_casts(self._formula, index, self._dtype)]

    def view(self, index: int) -> View | None:
        term = self.bare(index)
        return self._operands[int(term.detail)] if term.op == "load" else None

    def number(self, index: int) -> float | None:
        term, view = self.bare(index), self.view(index)
        return float(term.detail) if term.op == "number" else scalar_in(view) if view else None

    def matches(self, pattern: _Pattern, index: int) -> bool:
        if isinstance(pattern, str):
            return self.bound.setdefault(pattern, index) == index
        if isinstance(pattern, float):
            return self.number(index) == pattern
        term = self.bare(index)
        return term.op == pattern[0] and all(map(self.matches, pattern[1:], term.arguments))


def softmax_in(weights: Sink, dtype: DType, masks: int) -> Softmax | None:
    """`masks` tells how many of the last steps before the softmax only mask keys that the kernels skip anyway."""
    formula = weights.formula
    for pattern, undefined in _variants():
        matcher = _Matcher(formula, weights.operands, dtype)
        if not matcher.matches(pattern, len(formula) - 1):
            continue
        last, sinks = matcher.bound["scores"], matcher.view(matcher.bound["sink"]) if "sink" in matcher.bound else None
        if "sink" in matcher.bound and (sinks is None or not same(sinks.strides[-1], 0)):
            return None
        for _ in range(masks):
            if formula[last].op != "where" or formula[formula[last].arguments[0]].op != "load":
                return None
            last = formula[last].arguments[1]
        used = [formula[index].op for index in needed_for(formula, [last])]
        is_plain = formula[last].dtype == "float32" and REDUCTIONS.keys().isdisjoint(used)
        return Softmax(formula[: last + 1], undefined, sinks) if is_plain else None
    return None


def scale_and_bias(formula: Formula, operands: Sequence[View], dtype: DType) -> tuple[float, View | None] | None:
    """If the formula is exactly `given * scale + bias`, but for roundings to `dtype`."""
    matcher, scale, bias = _Matcher(formula, operands, dtype), 1.0, None
    term = matcher.bare(len(formula) - 1)
    if term.op == "add":
        index, other = sorted(term.arguments, key=lambda at: matcher.view(at) is not None)
        if (bias := matcher.view(other)) is None or bias.dtype != dtype:
            return None
        term = matcher.bare(index)
    while term.op in ("mul", "div") and (number := matcher.number(term.arguments[1])):
        scale, term = scale * number if term.op == "mul" else scale / number, matcher.bare(term.arguments[0])
    return (scale, bias) if term.op == "given" and 0 < scale <= 1 else None
