"""Judges each node alone, on the inputs that the literal run gives it, against the bound of its error model.

A backend needs to show no inner value for that. It is given models of many nodes that do not touch each other, and
whose results are all outputs.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.model import graphs
from refrt_conformance import runner
from refrt_conformance.arbiter.bounds import NodeBounds, Results
from refrt_conformance.arbiter.error_models import Summed
from refrt_conformance.arbiter.error_table import error_model
from refrt_conformance.arbiter.open_questions import Openness, Question, question
from refrt_conformance.arbiter.precision import HALF_TYPES, Standard
from refrt_conformance.arbiter.program import read
from refrt_conformance.arbiter.ruling import Deviation, Ruling
from refrt_conformance.arbiter.trial import Arbiter, Fault, FaultKind, Observation, Trial
from refrt_conformance.backends import is_own
from refrt_conformance.case import Case
from refrt_conformance.diff.findings import Evidence
from refrt_conformance.diff.hearing import Hearing, Progress
from refrt_conformance.diff.labels import label
from refrt_conformance.diff.pieces import Pieces, Values
from refrt_conformance.results import Status, one_line
from refrt_conformance.workers import Crashed, TimedOut

_MAX_NODES, _MAX_BYTES = 128, 48 << 20
_GROSS = 1000
_Answer: TypeAlias = list[Results] | Observation
"""A node's results for each data set, or why there are none."""


def judge_nodes(all_pieces: Sequence[Pieces], hearings: Sequence[Hearing], progress: Progress) -> None:
    done, total = 0, sum(len(pieces.nodes) for pieces in all_pieces)
    for pieces in all_pieces:
        for nodes in _batches(pieces):
            progress("Judging each node alone", done, total)
            batch, done = _Batch(pieces, nodes), done + len(nodes)
            for hearing in hearings:
                if hearing.evidence is None or hearing.explanations:
                    batch.judge(hearing)
    for hearing in hearings:
        owners = all_pieces[0].program.owners
        hearing.excuses |= {owners[node]: found for node, found in hearing.excuses.items()}


def _batches(pieces: Pieces) -> Iterator[list[ir.Node]]:
    """Runs of nodes whose values fit in a modest amount of memory."""
    batch: list[ir.Node] = []
    size = 0
    for node in pieces.nodes:
        batch.append(node)
        size += sum(getattr(read(v, pieces.traces[0]), "nbytes", 0) for v in (*node.inputs, *node.outputs))
        if len(batch) == _MAX_NODES or size > _MAX_BYTES or node is pieces.nodes[-1]:
            yield batch
            batch, size = [], 0


def _apart(nodes: Sequence[ir.Node]) -> list[tuple[ir.Node, ...]]:
    """Groups in which no node reads another's result."""
    colours: dict[ir.Node | None, int] = {}
    for node in nodes:
        taken = {colours.get(value.producer()) for value in node.inputs if value is not None}
        colours[node] = next(colour for colour in itertools.count() if colour not in taken)
    return [tuple(node for node in nodes if colours[node] == colour) for colour in sorted(set(colours.values()))]


def _may_fail(excuse: Question) -> bool:
    """An error is a legal answer where the result is undefined, or where even its shape is open."""
    return excuse.openness == Openness.UNDEFINED or (excuse.openness == Openness.CHOICE and excuse.leeway is None)


class _Batch:
    """Some nodes, with what all backends share of their trial: models, bounds and open questions."""

    def __init__(self, pieces: Pieces, nodes: Sequence[ir.Node]) -> None:
        self._pieces = pieces
        self._nodes = [node for node in nodes if not graphs.subgraphs(node)]
        self._questions = {node: [self._question(node, values) for values in pieces.traces] for node in self._nodes}
        self._trials: dict[tuple[ir.Node, ...], Trial] = {}
        self._bounds: dict[tuple[ir.Node, Standard], list[NodeBounds]] = {}

    def _question(self, node: ir.Node, values: Values) -> Question | None:
        inputs, results = ([read(value, values) for value in side] for side in (node.inputs, node.outputs))
        return question(node, self._pieces.program.kernel(node, False), inputs, results)

    def _most_open(self, node: ir.Node) -> Question | None:
        return min(filter(None, self._questions[node]), key=lambda found: found.openness.value, default=None)

    def judge(self, hearing: Hearing) -> None:
        """After a crash or a hang, which parts would repeat, only the nodes that could excuse it are tried."""
        is_lively = hearing.observation.status in (Status.PASS, Status.ERROR)
        nodes = [node for node in self._nodes if is_lively or self._most_open(node)]
        random = {n: q for n in nodes if (q := self._most_open(n)) and q.openness == Openness.RANDOM}
        answers: dict[ir.Node, _Answer] = {}
        for group in _apart([node for node in nodes if node not in random]):
            answers |= self._ask(hearing, group)
        for node in nodes:
            if hearing.evidence is not None and not hearing.explanations:
                return
            if node not in random:
                self._judge_node(hearing, node, answers[node])
            elif hearing.answered:
                self._judge_draws(hearing, node, random[node])

    def _ask(self, hearing: Hearing, nodes: tuple[ir.Node, ...]) -> dict[ir.Node, _Answer]:
        """A model that the backend does not run is halved."""
        values = self._pieces.results_of(nodes)
        try:
            if nodes not in self._trials:
                self._trials[nodes] = self._pieces.cut(nodes, as_written=True)
            seen = hearing.witness.observe(self._trials[nodes])
        except RefrtError as error:  # A value at the cut has no type that could be declared.
            seen = Observation(Status.UNSUPPORTED, str(error))
        if seen.status == Status.PASS and any(len(outputs) != len(values) for outputs in seen.outputs):
            seen = Observation(Status.ERROR, "it gives another number of outputs")
        if seen.status == Status.PASS:
            runs = [list(zip(values, outputs, strict=True)) for outputs in seen.outputs]
            return {node: [[pair for pair in run if pair[0].producer() is node] for run in runs] for node in nodes}
        if len(nodes) == 1 or seen.status == Status.DECLINED:
            return dict.fromkeys(nodes, seen)
        return self._ask(hearing, nodes[: len(nodes) // 2]) | self._ask(hearing, nodes[len(nodes) // 2 :])

    def _rule(self, node: ir.Node, answer: Sequence[Results], standard: Standard, with_leeway: bool = False) -> Ruling:
        """On all data sets, up to the first that is wrong."""
        if (node, standard) not in self._bounds:
            pieces = self._pieces
            self._bounds[node, standard] = [NodeBounds(pieces.program, node, run, standard) for run in pieces.traces]
        ruling = Ruling()
        for bounds, results, found in zip(self._bounds[node, standard], answer, self._questions[node], strict=True):
            is_all_open = with_leeway and found and found.leeway is None
            own = (
                bounds.rule_kinds(results)
                if is_all_open
                else bounds.rule(results, found.leeway if with_leeway and found else None)
            )
            ruling = Ruling(own.deviations, ruling.undecided + own.undecided, max(ruling.share, own.share))
            if ruling.deviations:
                break
        return ruling

    def _excuse(self, hearing: Hearing, node: ir.Node) -> Question | None:
        """refrt's own providers are bound by the choices that refrt has made, and no order of NaN explains an error."""
        found = self._most_open(node)
        if found is None or found.openness == Openness.UNDEFINED:
            return found
        is_bound = is_own(hearing.witness.backend) or (found.openness == Openness.UNORDERED and not hearing.answered)
        return None if is_bound else found

    def _judge_node(self, hearing: Hearing, node: ir.Node, answer: _Answer) -> None:
        record, excuse = hearing.record, self._excuse(hearing, node)
        if excuse and excuse.openness != Openness.CHOICE:  # It may differ in a fusion, although it does not alone.
            hearing.excuses[node] = excuse
        if isinstance(answer, Observation):
            if excuse and not answer.refused and _may_fail(excuse):
                hearing.excuses[node] = hearing.questions[node] = excuse
            elif answer.status != Status.DECLINED:  # What a provider leaves to another is not on trial.
                record.unjudged[label(node)] = f"alone, it gives the result {answer.status}: {one_line(answer.detail)}"
            return
        ruling = self._rule_either_way(hearing, node, answer)
        if ruling.deviations and excuse:
            ruling = self._rule(node, answer, hearing.witness.standard.lenient, with_leeway=True)
            if not ruling.deviations:
                hearing.excuses[node] = hearing.questions[node] = excuse
        if hearing.answered and (ruling.deviations or not ruling.undecided):
            record.shares[node] = max((wrong.share for wrong in ruling.deviations), default=ruling.share)
        # An error in the whole model may come from a wrong size or index, but not from a slightly wrong number.
        if ruling.deviations and (hearing.answered or ruling.deviations[0].share > _GROSS):
            self._convict(hearing, node, answer, ruling.deviations, with_leeway=excuse is not None)
        elif ruling.undecided:
            record.unjudged[label(node)] = "rounding decides its result on these inputs"
        else:
            record.nodes += 1

    def _rule_either_way(self, hearing: Hearing, node: ir.Node, answer: Sequence[Results]) -> Ruling:
        """A 16-bit type may be computed in 32 bits or in 16. The record notes which it is."""
        standard = Standard(hearing.witness.standard.precision)
        ruling, values = self._rule(node, answer, standard), self._pieces.traces[0]
        if HALF_TYPES.isdisjoint(getattr(read(v, values), "dtype", None) for v in (*node.inputs, *node.outputs)):
            return ruling
        is_sum = isinstance(error_model(node), Summed)
        hearing.record.half_sums += is_sum
        if ruling.deviations and not (ruling := self._rule(node, answer, standard.lenient)).deviations:
            hearing.allow_narrow_steps()
            hearing.record.narrow_sums += [label(node)] * is_sum
        return ruling

    def _convict(
        self, hearing: Hearing, node: ir.Node, answer: Sequence[Results], wrong: Sequence[Deviation], with_leeway: bool
    ) -> None:
        rule = functools.partial(self._rule, node, answer, with_leeway=with_leeway)
        hearing.record.wrong_nodes += 1
        hearing.explanations = [standard for standard in hearing.explanations if not rule(standard.lenient).deviations]
        if hearing.evidence is None:
            observation = Observation(Status.PASS, outputs=[[result for _, result in results] for results in answer])
            alone = Arbiter(self._pieces.cut([node], as_written=True))
            hearing.evidence = Evidence(alone, observation, Fault.of(wrong))

    def _judge_draws(self, hearing: Hearing, node: ir.Node, excuse: Question) -> None:
        """A random node must draw from its distribution."""
        hearing.excuses[node] = hearing.questions[node] = excuse
        witness, alone = hearing.witness, Arbiter(self._pieces.cut([node], as_written=True))
        try:
            status, detail = witness.call(runner.judge_case, witness.backend, Case.of("", alone.as_content()))
        except (Crashed, TimedOut) as error:
            status, detail = runner.status_of(error)
        if status == Status.WRONG:
            fault = Fault(FaultKind.VALUES, detail, tuple(alone.program.output_names))
            hearing.evidence = hearing.evidence or Evidence(alone, witness.observe(alone.trial), fault)
            hearing.explanations = []
        elif status in (Status.PASS, Status.DECLINED):
            hearing.record.nodes += 1
        else:
            hearing.record.unjudged[label(node)] = f"alone, it gives the result {status}: {one_line(detail)}"
