"""Reductions, running totals, searching and sorting."""

from refrt.values import dtypes
from refrt_conformance.cells.sources import (
    FLOATS,
    INTEGERS,
    LONG,
    Source,
    among,
    anything,
    distinct,
    few,
    huge,
    positive,
    some,
)
from refrt_conformance.cells.variants import Given, computes, moves


def _over_axes(x: Source) -> dict[str, Given]:
    """For an input of rank 3."""
    return {
        "plain": Given(x, axes=[1]),
        "all_axes": Given(x, keepdims=0),
        "outer_axes": Given(x, axes=[2, 0], keepdims=0),
        "negative_axis": Given(x, axes=[-1]).since(11),
        "no_axes": Given(x, axes=[], noop_with_empty_axes=0),
        "noop": Given(x, axes=[], noop_with_empty_axes=1),
    }


def _on_floats(variants: dict[str, Given]) -> dict[str, Given]:
    return {name: call.only(FLOATS) for name, call in variants.items()}


computes("ReduceL1 ReduceSum ReduceSumSquare", **_over_axes(some(2, 3, 5)))
computes("ReduceProd", **_over_axes(among([-1, 1, 1, 1, 1, 2], 2, 3, 5)))
moves("ReduceMax ReduceMin", **_over_axes(anything(2, 3, 19)))
computes("ReduceL2 ReduceLogSumExp ReduceMean", **_on_floats(_over_axes(some(2, 3, 5))))
computes("ReduceLogSum", **_on_floats(_over_axes(positive(2, 3, 5))))

# The spec does not say how a result becomes an integer. These are whole, or round alike to nearest and toward zero.
computes("ReduceMean", whole=Given(among([-12, -4, 0, 8, 20], 3, 4), axes=[1]).only(INTEGERS))
computes("ReduceL2", whole=Given([[3, 4, 0], [2, 3, 6], [0, 0, 0]], axes=[1]).only(INTEGERS))
computes("ReduceLogSum", whole=Given([[1, 0], [1, 2], [20, 5]], axes=[1]).only(INTEGERS))
computes("ReduceLogSumExp", whole=Given([[9, 1], [0, 20], [5, 2]], axes=[1]).only(INTEGERS))

computes("ReduceL1 ReduceMax ReduceMin ReduceSum", huge=Given(huge(4, 5), axes=[1]).only(LONG))
computes("ReduceMean", huge=Given([2**55 + 1, 2**55 + 5]).only(LONG))
computes("ReduceProd ReduceSumSquare", huge=Given([2**30 + 1, 2**30 + 3]).only(LONG))
computes("ReduceLogSumExp", far_apart=Given([[1000, 1000], [-1000, -1000], [-1000, 8]], axes=[1]).only(FLOATS))
computes("ReduceL1 ReduceL2 ReduceProd ReduceSum ReduceSumSquare", of_nothing=Given(some(2, 0, 3), axes=[1]))
computes("ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin", of_nothing=Given(some(2, 0, 3), axes=[1]).only(FLOATS))
computes("ReduceMax ReduceMin", of_no_integers=Given(some(2, 0), axes=[1]).only(INTEGERS | {dtypes.BOOL}))
computes(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare",
    scalar=Given(1),
    empty=Given(some(0, 3), axes=[1]),
)

for _operator, _x in ("CumSum", some(3, 4, 5)), ("CumProd", among([-2, -1, 1, 2, 3], 3, 4, 5)):
    computes(
        _operator,
        plain=Given(_x, 1),
        exclusive=Given(_x, 0, exclusive=1),
        reverse=Given(_x, -1, reverse=1),
        exclusive_reverse=Given(_x, -2, exclusive=1, reverse=1),
        empty=Given(some(2, 0), 1, exclusive=1),
    )
computes("CumSum", huge=Given(huge(9), 0).only(LONG))
computes(
    "LogCumSumExp",
    plain=Given(some(4, 5)),
    last_axis=Given(some(2, 3, 5), axis=-1),
    far_apart=Given([-1000, -1000, 0, 1000, 1000]),
    empty=Given(some(0, 2)),
)

moves(
    "ArgMax ArgMin",
    plain=Given(distinct(4, 3, 5)),
    last_axis=Given(distinct(3, 37), axis=1, keepdims=0),
    negative_axis=Given(anything(2, 5, 3), axis=-2).since(11),
    first_of_ties=Given(few(4, 20), axis=1).since(12),
    last_of_ties=Given(few(4, 20), axis=1, select_last_index=1),
    huge=Given([2**55 + 2, 2**55 + 3, 2**55 + 1]).only(LONG),
    empty=Given(some(0, 3), axis=1),
)


def _top(x: Source, k: int, **attributes: int) -> list[Given]:
    """The attribute k became the input K."""
    return [Given(x, k=k, **attributes).outputs(2), Given(x, K=[k], **attributes).outputs(2)]


for _name, _calls in {
    "plain": _top(distinct(3, 20), 4),
    "all": _top(anything(5, 2, 3), 5, axis=0),
    "ties": _top(few(3, 20), 9),
    "smallest": _top(few(2, 20, 3), 7, axis=-2, largest=0)[1:],
    "unsorted_one": _top(distinct(3, 20), 1, sorted=0)[1:],
    "huge": [call.only(LONG) for call in _top(huge(20), 6)],
}.items():
    for _call in _calls:
        moves("TopK", **{_name: _call})

_ORDERED = [dtype for dtype in dtypes.ALL if dtype.kind != "c"]
moves(
    "Unique",
    plain=Given(few(4, 5)).outputs(4).only(_ORDERED),
    unsorted=Given(few(20), sorted=0).outputs(4),
    rows=Given(few(12, 2), axis=0).outputs(4).only(_ORDERED),
    columns_unsorted=Given(few(2, 12), axis=-1, sorted=0).outputs(4),
    values_only=Given(anything(9)).only(_ORDERED),
    empty=Given(some(0), sorted=0).outputs(4),
)
