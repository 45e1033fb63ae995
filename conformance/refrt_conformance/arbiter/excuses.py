"""Finds the elements of a model's outputs that its open and random nodes decide. All others must be right."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.program import Compute
from refrt_conformance.comparison import identical, kinds_in, widened

_FLOATS, _INTEGERS = (np.nan, 0.0, 0.73, -1e4, 1e4), (0, 1, -1)
"""What an open element is tried as."""


def without_open_elements(run: LiteralRun, nodes: Collection[ir.Node], outputs: Sequence[Any]) -> list[Any]:
    """A backend's outputs, with refrt's own values wherever these nodes leave them open. No type or rank is open."""
    in_part = {node: leeway for node in nodes if (leeway := _leeway(run, node)) is not None}
    whole, reached = _downstream(run, set(nodes) - set(in_part)), _downstream(run, set(in_part))
    changed = _changed(run, in_part)
    kept = []
    for position, (value, own, got) in enumerate(zip(run.program.outputs, run.outputs, outputs, strict=False)):
        if (value not in whole and value not in reached) or not kinds_in(got) <= (kinds_in(own) or kinds_in(got)):
            kept.append(got)
        elif value in whole or (elements := changed[position]) is None:
            kept.append(own)
        else:
            kept.append(np.where(elements, own, got) if np.shape(got) == own.shape else got)
    return [*kept, *outputs[len(kept) :]]


def _leeway(run: LiteralRun, node: ir.Node) -> Array | None:
    found = run.questions.get(node)
    if found is None:  # It is open only in another data set.
        return np.zeros(())
    return None if graphs.subgraphs(node) or found.permutes else found.leeway


def _downstream(run: LiteralRun, nodes: set[ir.Node]) -> set[ir.Value]:
    values = {value for node in nodes for value in node.outputs}
    for node in run.program.graph if nodes else ():
        if not values.isdisjoint(graphs.operands(node)):
            values.update(node.outputs)
    return values


def _changed(run: LiteralRun, leeways: dict[ir.Node, Array]) -> list[Array | None]:
    """For each output, the elements that change with the open ones. None if that cannot be told."""
    changed: list[Array | None] = [np.asarray(y != y) if isinstance(y, np.ndarray) else None for y in run.outputs]
    for attempt, number in enumerate(_FLOATS) if any(leeway.any() for leeway in leeways.values()) else ():

        def step(
            node: ir.Node, compute: Compute, inputs: list[Value], attempt: int = attempt, number: float = number
        ) -> list[Value]:
            y, *others = compute(*inputs)
            if node in leeways and leeways[node].shape == np.shape(y):
                wild = number if y.dtype in dtypes.FLOATS else _INTEGERS[attempt % len(_INTEGERS)]
                moved = np.where(np.isinf(leeways[node]), wild, widened(y) + (-1) ** attempt * leeways[node])
                y = np.where(leeways[node] > 0, moved.astype(y.dtype), y)
            return [y, *others]

        try:
            results = run.again(step, double=False)
        except RefrtError:
            return [None] * len(changed)
        changed = [
            None if known is None or y.shape != own.shape else known | ~identical(y, own)
            for known, y, own in zip(changed, results, run.outputs, strict=True)
        ]
    return changed
