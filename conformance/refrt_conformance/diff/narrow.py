"""Narrows a fault down to its optimizers, its nodes and the smallest tensors that show it."""

import functools
import time
from typing import Any

from refrt_conformance.arbiter.envelope import MAX_LANES
from refrt_conformance.arbiter.trial import Arbiter, FaultKind
from refrt_conformance.diff.findings import Evidence, Finding
from refrt_conformance.diff.labels import node_labels
from refrt_conformance.diff.pieces import pieces_of
from refrt_conformance.diff.search import minimize, shortest_prefix
from refrt_conformance.diff.sizes import smaller_trials
from refrt_conformance.diff.stretches import spans
from refrt_conformance.diff.tflite_pieces import TflitePieces
from refrt_conformance.diff.witness import Cuttable, Witness
from refrt_conformance.workers import Crashed, TimedOut

_QUICK_LANES = 3


def narrow(witness: Witness, whole: Evidence, seconds: float, is_cut: bool = False) -> tuple[Finding, list[str] | None]:
    """The fault at its smallest after `seconds`, and the optimizers that must be off to mend the model as given.

    `is_cut` says that this model is a part of the user's already.
    """
    optimizers = _guilty_optimizers(witness, whole.arbiter)
    shrinker = _Shrinker(witness, whole, optimizers, seconds)
    is_too_slow = whole.fault.kind == FaultKind.TIMEOUT and witness.timeout > seconds  # For even one test.
    few = whole if is_cut and len(node_labels(whole.arbiter)) == 1 else None if is_too_slow else shrinker.fewest_nodes()
    if few is None:
        return Finding(*whole, witness.standard, optimizers, is_shrunk=False), optimizers
    is_shrunk = few is whole or shrinker.has_time
    small = shrinker.smallest_tensors(few)
    own = optimizers if small is whole else _guilty_optimizers(witness, small.arbiter)
    return Finding(*small, witness.standard, own, is_shrunk), optimizers


def _guilty_optimizers(witness: Witness, arbiter: Arbiter) -> list[str] | None:
    cures = functools.partial(witness.is_cured, arbiter)
    try:
        names = witness.optimizers(arbiter.trial.model)
    except (Crashed, TimedOut):
        return [] if cures([]) else None
    if not names or not cures([]):  # With nothing to switch off, a run that goes well would be mere luck.
        return None
    if not cures(names):
        return []
    guilty = minimize(names, cures)
    singles = filter(cures, ([name] for name in reversed(names))) if len(guilty) > 1 else iter(())
    return next(singles, guilty)


class _Shrinker:
    """Once its time is up, every search ends with what it has."""

    def __init__(self, witness: Witness, whole: Evidence, optimizers: list[str] | None, seconds: float) -> None:
        self._witness, self._whole, self._optimizers = witness, whole, optimizers
        self._deadline = time.monotonic() + seconds

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def fewest_nodes(self) -> Evidence | None:
        arbiter = self._whole.arbiter
        pieces: Cuttable[Any] = TflitePieces(arbiter.trial) if self._witness.needs_tflite else pieces_of(arbiter)[0]

        def persists(nodes: list[Any], lanes: int) -> bool:
            return self.has_time and self._is_the_same(self._witness.test_alone(pieces, nodes, lanes), lanes)

        # Few lanes are quick, but may lose the fault to a mere rounding. Then the search is made again with all.
        for lanes in (_QUICK_LANES, MAX_LANES):
            holds = functools.partial(persists, lanes=lanes)
            ancestors = pieces.ancestors(self._whole.fault.outputs)
            # Most faults lie within a short run of nodes, which is far quicker to try than a long prefix.
            runs = [ancestors[slice(*span)] for span in spans(len(ancestors))] if lanes == _QUICK_LANES else []
            nodes = next(filter(holds, (*runs * (len(runs) > 2), ancestors, pieces.nodes)), None)
            if nodes is None:
                return None  # It lies in the file's form, such as a function or a sparse tensor.
            alone = next(filter(holds, ([node] for node in nodes)), None) if self._optimizers is None else None
            if found := self._witness.test_alone(pieces, alone or minimize(shortest_prefix(nodes, holds), holds)):
                return found
        return None

    def smallest_tensors(self, small: Evidence) -> Evidence:
        while smaller := self._with_smaller_tensors(small):
            small = smaller
        return small

    def _with_smaller_tensors(self, small: Evidence) -> Evidence | None:
        for trial in smaller_trials(small.arbiter.trial):
            if not self.has_time:
                break
            found = self._witness.test(trial)
            # Other sizes may take a node to where the spec leaves its result open.
            if found and len(found.arbiter.questions) <= len(small.arbiter.questions) and self._is_the_same(found):
                return found
        return None

    def _is_the_same(self, found: Evidence | None, lanes: int = MAX_LANES) -> bool:
        if found is None or not found.fault.resembles(self._whole.fault):
            return False
        if (optimizers := self._optimizers) is None:
            return True
        # Of several optimizers the first must stay guilty, or the search would drift to another's fault.
        drifted = len(optimizers) > 1 and self._witness.is_cured(found.arbiter, optimizers[1:], lanes)
        return not drifted and self._witness.is_cured(found.arbiter, optimizers)
