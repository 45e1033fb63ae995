"""Formulas: the elementwise arithmetic, and the reductions along one axis, that a kernel applies to its operands."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from refrt.compiler.ir.sizes import same
from refrt.compiler.ir.views import View


class FormulaTerm(NamedTuple):
    """One step of a formula. Its arguments are earlier terms, by position; the last term is the result.

    Beside arithmetic and `REDUCTIONS` there are: "number" (`detail`, as text, so that NaN equals itself), "load" (of
    operand `detail`), "take" (the same, moved by its argument), "given" (what the kernel itself has computed), and
    "unless" (its first argument; where the second holds, the reference kernels take the run).
    """

    op: str
    dtype: str
    arguments: tuple[int, ...] = ()
    detail: int | str = 0


Formula = tuple[FormulaTerm, ...]
REDUCTIONS = {"sum": "add", "largest": "max", "smallest": "min", "peak": "at_least"}
"""The operation that each one repeats. "peak" may overlook a NaN."""
ELEMENTARY = ("exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "normal_cdf", "sin", "cos", "atan")


class Sink(NamedTuple):
    """Where a kernel's results go: through `formula`, with further `operands`, to `out`. All views have one shape."""

    formula: Formula
    operands: tuple[View, ...]
    out: View

    @classmethod
    def plain(cls, out: View) -> "Sink":
        return cls((FormulaTerm("given", out.dtype.name),), (), out)

    @property
    def views(self) -> list[View]:
        return [*self.operands, self.out]

    def reading_given(self) -> Formula:
        """The formula, with what was "given" loaded from one more operand after the others."""
        position = len(self.operands)
        return tuple(FormulaTerm("load", t.dtype, detail=position) if t.op == "given" else t for t in self.formula)

    def reading(self, given: View) -> "Sink":
        """The sink of a kernel of its own, for results that were stored as they came."""
        return Sink(self.reading_given(), (*self.operands, given), self.out)

    def mapped(self, change: Callable[[View], View]) -> "Sink":
        return Sink(self.formula, tuple(map(change, self.operands)), change(self.out))


def varying(views: Sequence[View], axes: Iterable[int]) -> tuple[bool, ...]:
    """For each view, whether it changes along any of `axes`."""
    chosen = list(axes)
    return tuple(any(not same(view.strides[axis], 0) for axis in chosen) for view in views)


def identity_of(reduction: str, dtype: str) -> float:
    if reduction == "sum":
        return 0
    least, greatest = (-math.inf, math.inf) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return greatest if reduction == "smallest" else least
