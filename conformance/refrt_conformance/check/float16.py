"""Tells which nodes of a model in wider types would overflow in float16."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from refrt.errors import listed, quoted
from refrt.model import graphs
from refrt.values import dtypes
from refrt_conformance.arbiter.error_models import Exact
from refrt_conformance.arbiter.error_table import error_model
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.overflow import Overflow, find_overflow
from refrt_conformance.arbiter.precision import Precision, Standard
from refrt_conformance.check.findings import Finding, Kind, Severity
from refrt_conformance.check.run import Extent, Run

LARGEST = float(np.finfo(np.float16).max)
_ROUNDS_TO_INFINITY = 65520.0
_WIDER = frozenset({dtypes.FLOAT64, dtypes.FLOAT32, dtypes.BFLOAT16})
_MASK = -1e8
"""Models put far lower numbers than this where they mean -inf."""
_UNBOUNDED = 1e30
_REMEDY = "Before float16, keep such nodes in float32. `refrt convert --to float16` finds a set that works."


def extents(runs: Sequence[Run]) -> dict[ir.Node, Extent]:
    """Over all data sets."""
    found: dict[ir.Node, Extent] = {}
    for node, extent in (pair for run in runs for pair in run.extents.items()):
        other = found.get(node, extent)
        found[node] = Extent(min(extent.least, other.least), max(extent.greatest, other.greatest))
    return found


def overflows(runs: Sequence[Run], literals: Sequence[LiteralRun], is_spoiled: bool) -> Iterator[Finding]:
    """`is_spoiled` says that the model goes wrong in its own types, so that no further harm would show."""
    if all(_WIDER.isdisjoint(literal.types.values()) for literal in literals):
        return
    harms = (find_overflow(literal, Standard(Precision.FLOAT16)) for literal in literals if not is_spoiled)
    harm, live = next(filter(None, harms), None), graphs.ancestors(runs[0].program.outputs)
    beyond = {node: extent for node, extent in extents(runs).items() if extent.peak >= _ROUNDS_TO_INFINITY}
    if harm is not None:
        yield _harm(harm, beyond.get(harm.node))
    for node, extent in beyond.items():
        hands_on = isinstance(error_model(node), Exact) and any(v.producer() in beyond for v in graphs.operands(node))
        is_mask = extent.least < _MASK and extent.greatest < _ROUNDS_TO_INFINITY
        if hands_on or node not in live or (harm is not None and node is harm.node):
            continue
        deed = f"would overflow in float16: it reaches {_reach(extent)}"
        if is_mask:
            yield Finding.at(
                node,
                Severity.NOTE,
                Kind.FLOAT16,
                deed,
                "That looks like a mask. It would become -inf, which does no harm unless a whole row is masked.",
            )
        elif harm is None and not is_spoiled:
            yield Finding.at(node, Severity.NOTE, Kind.FLOAT16, deed, "On these inputs, no output would suffer.")
        else:
            yield Finding.at(node, Severity.WARNING, Kind.FLOAT16, deed, _REMEDY)
    yield from _large_sources(runs, live)


def _large_sources(runs: Sequence[Run], live: set[ir.Node]) -> Iterator[Finding]:
    """Weights and feeds that float16 cannot hold. A constant that stands for infinity, as in a mask, is left out."""
    large = {value: x for run in runs for value, x in run.sources.items() if x.peak >= _ROUNDS_TO_INFINITY}
    for value, extent in large.items():
        is_constant = value.const_value is not None
        node = next((user for user, _ in value.uses() if user in live), None)
        if node is not None and not (is_constant and (extent.least < _MASK or extent.greatest > _UNBOUNDED)):
            source = f"the {'constant' if is_constant else 'input'} {quoted(value.name)}"
            deed = f"reads {source}, which would overflow in float16: it reaches {_reach(extent)}"
            yield Finding.at(node, Severity.WARNING, Kind.FLOAT16, deed, _REMEDY, value.name)


def _harm(harm: Overflow, extent: Extent | None) -> Finding:
    deed = "would overflow in float16" if harm.kind == "overflow" else "would make NaN in float16"
    if extent is not None:
        deed += f": it reaches {_reach(extent)}"
    deed += f". It is the first that would spoil an output, {listed(harm.outputs)}"
    return Finding.at(harm.node, Severity.WARNING, Kind.FLOAT16, deed, _REMEDY, harm.outputs[0])


def _reach(extent: Extent) -> str:
    value = max(extent, key=abs)
    return f"{value:,.0f}" if abs(value) < 1e7 else f"{value:.1e}"
