"""Finds the node at which a model spoils an output by itself: by overflowing its own types, or by making NaN."""

import bisect
import collections
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError, quoted
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.arbiter.error_models import Exact, Rounded, typical
from refrt_conformance.arbiter.error_table import error_model
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.poles import at_pole
from refrt_conformance.arbiter.precision import Standard, rounds, unit
from refrt_conformance.arbiter.program import Compute
from refrt_conformance.comparison import is_float, tensors_in, widened
from refrt_conformance.distance import distances

_Place: TypeAlias = tuple[ir.Value, int]
"""A value, and how often it has been computed before, in a loop."""

DECIDING = frozenset({"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual", "TopK"})
"""These turn a NaN into a result that looks sound."""
_HARMFUL_UNITS, _STAND_IN = 16, 100.0


@dataclass(frozen=True)
class Overflow:
    node: ir.Node
    kind: str
    """Either "overflow" or "NaN"."""
    dtype: str
    outputs: tuple[str, ...]
    hider: ir.Node | None = None
    """The node that turns the NaN into a result that looks sound."""

    def __str__(self) -> str:
        deed = f"overflows {self.dtype}" if self.kind == "overflow" else "makes NaN"
        deed += f", which {graphs.describe_node(self.hider)} hides" if self.hider else ""
        return f"{graphs.describe_node(self.node)} {deed}, and that spoils the output {quoted(self.outputs[0])}"


def find_overflow(run: LiteralRun, standard: Standard) -> Overflow | None:
    """An infinity that does no harm, such as a mask before Softmax, is none. Nor is a NaN that was fed."""
    events = _Events(run, standard)
    with np.errstate(all="ignore"):
        try:
            outputs = run.again(events, double=False)
        except RefrtError:  # At a coarser precision, an index or a size has come out otherwise.
            return None
        if not events.found:
            return None
        return _by_range(run, events) or _by_meaning(run, events, outputs) or _hidden(run, events)


class _Events:
    """The step that notes each float result that is not finite throughout."""

    def __init__(self, run: LiteralRun, standard: Standard) -> None:
        self._run, self._standard = run, standard
        self._counts = collections.Counter[ir.Value]()
        self.found: dict[_Place, Array] = {}
        self.makers: dict[ir.Node, str] = {}
        """The nodes that make NaN or infinity from inputs without one."""
        self.deciding: dict[ir.Node, None] = {}
        """Those that decide something by a NaN."""

    def __call__(self, node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = [self._standard.stored(y, getattr(y, "dtype", None)) for y in compute(*inputs)]
        if node.op_type in DECIDING and any(is_float(x) and np.isnan(x).any() for x in inputs):
            self.deciding[node] = None
        for value, result in zip(node.outputs, results, strict=True):
            if is_float(result) and not np.isfinite(result).all() and not graphs.subgraphs(node):
                self.found[value, self._counts[value]] = result
                if not isinstance(error_model(node), Exact) and (kind := _made(node, inputs, result)):
                    self.makers.setdefault(node, kind)
            self._counts[value] += 1
        return results

    def name_of_type(self, value: ir.Value) -> str:
        dtype = self._run.types[value]
        return dtypes.display_name(self._standard.stored_as(dtype) if rounds(dtype) else dtype)


def _made(node: ir.Node, inputs: Sequence[Value], result: Array) -> str | None:
    """An input of the result's shape accounts for its own places, and any other for all."""

    def fed(test: Callable[[Array], Array]) -> Array:
        found = (test(x) if x.shape == result.shape else test(x).any() for x in inputs if is_float(x))
        return np.asarray(sum(found, 0), bool)

    by_element = isinstance(error_model(node), Rounded) and node.op_type not in ("DFT", "STFT")
    nan, endless = (mask if by_element else mask.any() for mask in (fed(np.isnan), fed(lambda x: ~np.isfinite(x))))
    if (np.isnan(result) & ~nan).any():
        return "NaN"
    return "overflow" if (np.isinf(result) & ~endless & ~at_pole(node, inputs, result)).any() else None


def _by_range(run: LiteralRun, events: _Events) -> Overflow | None:
    """The float64 run is given the first so many of those results, until its outputs change."""
    places = list(events.found)
    if not (outputs := _spoiled(run, events, places)):
        return None
    count = bisect.bisect_left(range(1, len(places)), True, key=lambda n: bool(_spoiled(run, events, places[:n])))
    value, node = places[count][0], places[count][0].producer()
    assert node is not None
    kind = (
        "NaN" if np.isnan(events.found[places[count]]).any() and events.makers.get(node) != "overflow" else "overflow"
    )
    return Overflow(node, kind, events.name_of_type(value), outputs)


def _spoiled(run: LiteralRun, events: _Events, places: Sequence[_Place]) -> tuple[str, ...]:
    chosen, counts = set(places), collections.Counter[ir.Value]()

    def step(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = run.exactly(node, compute, inputs)
        for position, value in enumerate(node.outputs):
            place = value, counts[value]
            if place in chosen and (narrow := events.found[place]).shape == results[position].shape:
                kept = np.isfinite(narrow) | ~np.isfinite(results[position])
                results[position] = np.where(kept, results[position], narrow.astype(results[position].dtype))
            counts[value] += 1
        return results

    try:
        outputs = run.again(step)
    except RefrtError:
        return tuple(run.program.output_names)
    harmful = _HARMFUL_UNITS * max(unit(dtype) for dtype in (*run.types.values(), dtypes.FLOAT64) if rounds(dtype))
    compared = zip(run.program.output_names, outputs, run.exact, strict=True)
    return tuple(name for name, got, exact in compared if _differs(got, exact, harmful))


def _differs(got: Value, exact: Value, harmful: float) -> bool:
    for a, b in itertools.zip_longest(tensors_in(got), tensors_in(exact)):
        if a is None or b is None or a.shape != b.shape:
            return True
        size = np.nan_to_num(np.abs(widened(b)), posinf=0) if is_float(b) else np.zeros(())
        if (distances(a, b) > harmful * (size + typical(size))).any():
            return True
    return False


def _by_meaning(run: LiteralRun, events: _Events, outputs: Sequence[Value]) -> Overflow | None:
    """What float64 does not mend, such as 0 / 0: the first maker from which it is handed on to an output."""
    carriers = {value for value, _ in events.found}
    for value, output in zip(run.program.outputs, outputs, strict=True):
        floats = [x for x in tensors_in(output) if is_float(x)]
        kinds = {"NaN": any(np.isnan(x).any() for x in floats), "overflow": any(np.isinf(x).any() for x in floats)}
        sources = _sources(value, carriers) if any(kinds.values()) else set()
        for node, kind in events.makers.items():
            if node in sources and (kinds[kind] or kinds["NaN"]):
                return Overflow(node, kind, events.name_of_type(node.outputs[0]), (str(value.name),))
    return None


def _hidden(run: LiteralRun, events: _Events) -> Overflow | None:
    carriers = {value for value, _ in events.found}
    for hider in events.deciding:
        sources = _sources(hider.outputs[0], carriers)
        maker = next((node for node in events.makers if node in sources), None)
        if maker is not None and (outputs := outputs_that_depend(run, hider)):
            return Overflow(maker, events.makers[maker], events.name_of_type(maker.outputs[0]), outputs, hider)
    return None


def outputs_that_depend(run: LiteralRun, hider: ir.Node) -> tuple[str, ...]:
    """The outputs that change with a number in the place of the NaN that a node reads, or the infinity it casts."""
    is_bad = (lambda x: ~np.isfinite(x)) if "Cast" in hider.op_type else np.isnan

    def with_stand_in(number: float) -> list[Value]:
        def step(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
            if node is hider:
                inputs = [np.where(is_bad(x), x.dtype.type(number), x) if is_float(x) else x for x in inputs]
            return compute(*inputs)

        return run.again(step, double=False)

    try:
        compared = zip(run.program.output_names, with_stand_in(-_STAND_IN), with_stand_in(_STAND_IN), strict=True)
    except RefrtError:
        return ()
    return tuple(name for name, low, high in compared if _differs(low, high, 0.0))


def _sources(output: ir.Value, carriers: set[ir.Value]) -> set[ir.Node]:
    """The nodes that lead to an output through values that are not finite, or through containers and bodies."""
    return graphs.ancestors([output], lambda node, operand: operand in carriers or _is_opaque(operand, node))


def _is_opaque(operand: ir.Value, reader: ir.Node) -> bool:
    if (node := operand.producer()) is None:
        return False
    return bool(graphs.subgraphs(node)) or ("Sequence" in node.op_type and isinstance(error_model(reader), Exact))
