"""Judges short runs of nodes on identical inputs. They show what a fusion gets wrong, at any depth.

Stretches overlap by half, so that a fusion lies wholly within one. A stretch in which the backend differs visibly,
though rounding allows that, is halved.
"""

import collections
from collections.abc import Sequence
from typing import Generic, TypeAlias, TypeVar

from refrt.errors import RefrtError
from refrt_conformance.arbiter.trial import Arbiter
from refrt_conformance.diff.findings import Evidence
from refrt_conformance.diff.hearing import Hearing, Progress
from refrt_conformance.diff.labels import node_labels
from refrt_conformance.diff.witness import Cuttable
from refrt_conformance.results import Status, one_line

_LONGEST = 32
Node = TypeVar("Node")
_Span: TypeAlias = tuple[int, int]


class Stretches(Generic[Node]):
    def __init__(self, pieces: Cuttable[Node]) -> None:
        self._pieces = pieces

    def judge(self, hearings: Sequence[Hearing], progress: Progress) -> None:
        waiting = {span: list(hearings) for span in spans(len(self._pieces.members))}
        while waiting:
            shorter: dict[_Span, list[Hearing]] = collections.defaultdict(list)
            stage = f"Judging stretches of up to {max(stop - start for start, stop in waiting)} nodes"
            for done, (span, heard) in enumerate(sorted(waiting.items())):
                progress(stage, done, len(waiting))
                unsettled = self._judge_span(span, heard) if span[1] - span[0] > 1 else []
                for half in _halves(*span) if unsettled else ():
                    shorter[half] += [hearing for hearing in unsettled if hearing not in shorter[half]]
            waiting = shorter

    def _judge_span(self, span: _Span, hearings: Sequence[Hearing]) -> list[Hearing]:
        """Gives the hearings for which it has settled nothing."""
        groups: dict[tuple[Node, ...], list[Hearing]] = collections.defaultdict(list)
        for hearing in hearings:
            nodes = tuple(node for node in self._pieces.members[slice(*span)] if node not in hearing.excuses)
            if nodes and hearing.evidence is None:
                groups[nodes].append(hearing)
        unsettled = []
        for nodes, group in groups.items():
            arbiter = self._arbiter(nodes)
            unsettled += [hearing for hearing in group if arbiter is None or self._hear(hearing, nodes, arbiter)]
        return unsettled

    def judge_alone(self, nodes: Sequence[Node], hearings: Sequence[Hearing], progress: Progress) -> None:
        """For nodes that have no bound of their own: control flow, and TFLite's operators."""
        for done, node in enumerate(nodes):
            progress("Judging each node alone", done, len(nodes))
            heard = [hearing for hearing in hearings if hearing.evidence is None and node not in hearing.excuses]
            arbiter = self._arbiter([node]) if heard else None
            for hearing in heard:
                reason = "it cannot be cut out" if arbiter is None else self._hear(hearing, [node], arbiter, alone=True)
                if reason:
                    hearing.record.unjudged[self._pieces.name_of(node)] = reason

    def _arbiter(self, nodes: Sequence[Node]) -> Arbiter | None:
        try:
            return Arbiter(self._pieces.stretch(nodes))
        except RefrtError:  # A value at the cut has no type that could be declared.
            return None

    def _hear(self, hearing: Hearing, nodes: Sequence[Node], arbiter: Arbiter, alone: bool = False) -> str | None:
        """Gives the reason if these nodes could not be judged."""
        observation, standard, record = hearing.witness.observe(arbiter.trial), hearing.witness.standard, hearing.record
        if observation.status == Status.DECLINED:
            return None
        if observation.status != Status.PASS:  # The whole model has run, so this is no fault of the user's concern.
            failure = f"it gives the result {observation.status}: {one_line(observation.detail)}"
            if len(nodes) == 2:
                record.unfused[self._pieces.name_of(nodes[1])] = f"beside the node before it, {failure}"
            return f"alone, {failure}"
        if fault := arbiter.fault(observation, standard):
            hearing.convict(Evidence(arbiter, observation, fault))
            return None
        for number, outputs in enumerate(observation.outputs):
            if len(nodes) == 1 and arbiter.doubtful(number, outputs, standard):
                return "rounding decides its result on these inputs"
            if len(nodes) > 1 and arbiter.rule(number, outputs, standard).undecided:
                return "rounding decides their results"
        record.nodes += alone
        record.stretches += len(nodes) > 1
        if record.unjudged:
            judged = {label[:2] for label in node_labels(arbiter)}
            record.unjudged = {label: why for label, why in record.unjudged.items() if label[:2] not in judged}
        return None


def spans(count: int) -> list[_Span]:
    """The longest stretches of so many nodes."""
    return [(start, min(start + _LONGEST, count)) for start in range(0, max(count - _LONGEST // 2, 1), _LONGEST // 2)]


def _halves(start: int, stop: int) -> set[_Span]:
    """The first half, the second, and the one that lies across their border."""
    half = (stop - start + 1) // 2
    return {(begin, begin + half) for begin in (start, start + half // 2, stop - half)} if half > 1 else set()
