"""Control flow, sequences and optionals."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, parser

from refrt.values import dtypes
from refrt_conformance.cells.grid import Cell
from refrt_conformance.cells.recipes.generators import element_type
from refrt_conformance.cells.sources import anything, optional, sequence, some
from refrt_conformance.cells.variants import Given, computes, moves


def _graph(text: str) -> Callable[[Cell], onnx.GraphProto]:
    """A subgraph in ONNX's text syntax, where $T stands for the cell's type. x0 is the node's first input."""
    return lambda cell: parser.parse_graph(text.replace("$T", dtypes.schema_name(cell.dtype)))


_THEN = _graph("yes () => (float[2] a) { a = Constant <value = float[2] {1, 2}> () }")
_ELSE = _graph("no () => (float[2] b) { b = Constant <value = float[2] {3, 4}> () }")
_LONGER = _graph("no () => (float[3] b) { b = Constant <value = float[3] {3, 4, 5}> () }")
_LISTED = "() => (seq(float[1]) s) { t = Constant <value = float[1] {%d}> ()\n s = SequenceConstruct(t, t) }"
moves(
    "If",
    true=Given(True, then_branch=_THEN, else_branch=_ELSE),
    false=Given([False], then_branch=_THEN, else_branch=_ELSE),
    other_shape=Given(False, then_branch=_THEN, else_branch=_LONGER).since(11),
    captured=Given(
        True,
        then_branch=_graph("yes () => (bool a) { a = Not(x0) }"),
        else_branch=_graph("no () => (bool b) { b = Identity(x0) }"),
    ),
    sequences=Given(False, then_branch=_graph("yes " + _LISTED % 1), else_branch=_graph("no " + _LISTED % 2)).since(13),
)

_DOUBLING = _graph(
    """body (int64 i, bool go, float[3] x) => (bool again, float[3] y, float[3] seen, int64 step) {
        again = Identity(go)
        y = Add(x, x)
        seen = Identity(x)
        step = Identity(i)
    }"""
)
_UNTIL_NINE = _graph(
    """body (int64 i, bool go, float x) => (bool again, float y) {
        nine = Constant <value = float {9}> ()
        y = Add(x, x)
        again = Less(y, nine)
    }"""
)
_COLLECTING = _graph(
    """body (int64 i, bool go, seq(float) s) => (bool again, seq(float) t) {
        again = Identity(go)
        item = Cast <to = 1> (i)
        t = SequenceInsert(s, item)
    }"""
)
_ROW, _ONE = some(3).of(np.float32), some(low=1, high=1).of(np.float32)
computes(
    "Loop",
    plain=Given(4, True, _ROW, body=_DOUBLING).outputs(3),
    count_only=Given(3, None, _ROW, body=_DOUBLING).outputs(3),
    stopped=Given(99, True, _ONE, body=_UNTIL_NINE),
    condition_only=Given(None, True, _ONE, body=_UNTIL_NINE),
    never=Given(5, False, _ONE, body=_UNTIL_NINE),
    sequences=Given(3, True, sequence(some()).of(np.float32), body=_COLLECTING).since(13),
)

_DELAY = _graph("body ($T[2] s, $T[2] x) => ($T[2] t, $T[2] y) { t = Identity(x)\n y = Identity(s) }")
_TOTAL = _graph("body ($T[2] s, $T[2] x) => ($T[2] t, $T[2] y) { t = Add(s, x)\n y = Identity(t) }")
_BATCHED = _graph("body (float[2] s, float[2] x) => (float[2] t, float[2] y) { t = Add(s, x)\n y = Identity(t) }")
_ADDABLE = dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT32, dtypes.INT64
_STATE, _ROWS = some(2, 2).of(np.float32), some(2, 3, 2).of(np.float32)
moves(
    "Scan",
    plain=Given(anything(2), anything(3, 2), body=_DELAY, num_scan_inputs=1).outputs(2).since(9),
    turned=Given(
        anything(2),
        anything(2, 3),
        body=_DELAY,
        num_scan_inputs=1,
        scan_input_axes=[1],
        scan_input_directions=[1],
        scan_output_axes=[1],
        scan_output_directions=[0],
    ).outputs(2),
    prepended=Given(anything(2), anything(3, 2), body=_DELAY, num_scan_inputs=1, scan_output_directions=[1]).outputs(2),
)
computes(
    "Scan",
    total=Given(some(2), some(5, 2), body=_TOTAL, num_scan_inputs=1).outputs(2).since(9).only(_ADDABLE),
    batched=Given(None, _STATE, _ROWS, body=_BATCHED, num_scan_inputs=1).outputs(2).until(8),
    lengths=Given([3, 3], _STATE, _ROWS, body=_BATCHED, num_scan_inputs=1, directions=[1]).outputs(2),
)

_ITEMS = sequence(anything(2, 3), anything(1, 3), anything(4, 3))
_ALIKE = sequence(anything(2, 3), anything(2, 3))
moves("SequenceEmpty", plain=Given(dtype=element_type), default_type=Given().only([dtypes.FLOAT32]))
moves("SequenceConstruct", plain=Given(anything(2, 3), anything(1, 3)), single=Given(anything()))
moves("SequenceLength", plain=Given(_ITEMS), empty=Given(sequence()))
moves("SequenceAt", plain=Given(_ITEMS, 1), negative=Given(_ITEMS, -3))
moves("SequenceErase", plain=Given(_ITEMS, 1), last=Given(_ITEMS), negative=Given(_ITEMS, -3))
moves(
    "SequenceInsert",
    plain=Given(_ITEMS, anything(5, 3), 1),
    last=Given(_ITEMS, anything(5, 3)),
    negative=Given(_ITEMS, anything(5, 3), -1),
    into_empty=Given(sequence(), anything(2), 0),
)
moves(
    "SplitToSequence",
    plain=Given(anything(3, 5), [2, 3], axis=1),
    chunks=Given(anything(5, 2), 2),
    rows=Given(anything(3, 2)),
    squeezed=Given(anything(2, 3), axis=-1, keepdims=0),
)
moves("ConcatFromSequence", plain=Given(_ITEMS, axis=0), stacked=Given(_ALIKE, axis=-1, new_axis=1))
moves(
    "SequenceMap",
    plain=Given(_ITEMS, body=_graph("body ($T[n,3] x) => ($T[3,n] y) { y = Transpose(x) }")),
    several=Given(
        _ITEMS,
        anything(1, 3),
        body=_graph(
            "body ($T[n,3] x, $T[1,3] z) => ($T[m,3] y, int64 s) { y = Concat <axis = 0> (x, z)\n s = Size(x) }"
        ),
    ).outputs(2),
)

_FULL = {
    "optional": Given(optional(anything(2, 3))),
    "optional_sequence": Given(optional(_ITEMS)),
    "tensor": Given(anything(2, 3)),
    "sequence": Given(_ITEMS),
}
_NOTHING = Given(optional(anything(), present=False))
moves("Identity", sequence=_FULL["sequence"], optional=_FULL["optional"], optional_sequence=_FULL["optional_sequence"])
moves("Identity", nothing=_NOTHING)
moves("OptionalGetElement OptionalHasElement", **_FULL)
moves("OptionalHasElement", nothing=_NOTHING, no_input=Given().only([dtypes.FLOAT32]))
moves(
    "Optional",
    plain=_FULL["tensor"],
    sequence=_FULL["sequence"],
    nothing=Given(type=lambda cell: helper.make_tensor_type_proto(element_type(cell), [2])),
)
