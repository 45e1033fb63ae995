"""Runs one model on a plugin, first between guards and then as it is, and has the judge rule. It is for a child."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import refrt
from refrt.errors import UnsupportedError
from refrt_capi.abi import trace
from refrt_capi.check import contract
from refrt_capi.check.guards import POISON, Guards, Trespass, supervised
from refrt_capi.check.holdings import leaks
from refrt_capi.check.subject import Subject
from refrt_capi.host.memory import PluginMemory
from refrt_conformance.arbiter.agreement import by_the_judge
from refrt_conformance.arbiter.open_questions import Openness
from refrt_conformance.arbiter.precision import Standard
from refrt_conformance.arbiter.trial import Arbiter, Observation, Trial
from refrt_conformance.backends.base import Declined, Model
from refrt_conformance.backends.plugin_names import with_options
from refrt_conformance.case import EXACT, Case, Feeds
from refrt_conformance.comparison import mismatch
from refrt_conformance.diff.examine import hear
from refrt_conformance.diff.hearing import Hearing
from refrt_conformance.diff.witness import Witness
from refrt_conformance.results import Status
from refrt_conformance.runner import judge_case, status_of

SECOND_RUN = "in a second run, without guards and waits around Compute: "
_CIRCUMSTANCES = re.compile(r'^"[^"]*" on node .*?\)(?: and \d+ more)?: |\sIts inputs are .*')
Outputs = Sequence[Sequence[Any]]
"""Those of each data set."""


@dataclass(frozen=True)
class Rules:
    standard: Standard
    fill: int | None = POISON
    """What outputs hold before they are written. With None there are no guards, which need sound copies."""
    offsets: bool = False
    """Whether a tensor on the device may start within a block, which makes room for a guard before it."""


@dataclass(frozen=True)
class Outcome:
    status: Status = Status.PASS
    detail: str = ""
    outputs: Outputs = ()
    """What the plugin gave, if the judge has ruled against it."""
    left_unwritten: bool = False
    is_leak: bool = False
    calls: tuple[tuple[str, str | None], ...] = ()
    """After a crash or a hang: the last calls to and from the plugin."""

    @property
    def failed(self) -> bool:
        return self.status not in (Status.PASS, Status.DECLINED)

    @property
    def reason(self) -> str:
        """The detail without the nodes and the inputs that an error names, which change as a model shrinks."""
        return _CIRCUMSTANCES.sub("", self.detail)


class Failure(Exception):
    """Ends an attempt."""

    def __init__(self, detail: str, status: Status = Status.WRONG, **evidence: Any) -> None:
        self.outcome = Outcome(status, detail, **evidence)


Use = Callable[..., None]
"""Takes a subject, rules and a trial, puts the plugin to some use, and raises if that goes wrong."""


def require_no_leak(what: str, action: Callable[[], object], memory: PluginMemory | None, rounds: int) -> None:
    if found := leaks(what, action, memory, rounds):
        raise Failure("; ".join(found), is_leak=True)


def backend_of(subject: Subject) -> str:
    return with_options([subject.provider], dict(subject.options))[0]


@contextlib.contextmanager
def session_of(subject: Subject, model: Model, **options: Any) -> Iterator[refrt.InferenceSession]:
    """The plugin sees the graph as it is written, and the reference kernels run what it leaves. It must take a node."""
    name = contract.load(subject)
    providers = [(subject.provider, dict(subject.options))]
    with refrt.load(model, providers=providers, optimization="none", **options) as session:
        if all(placement.provider != name for placement in session.placements):
            raise Declined("the plugin claims no node")
        yield session


def run(session: refrt.InferenceSession, feeds: Feeds) -> list[Any]:
    """The plugin gets a copy, since it may write to its inputs."""
    return list(session.run(copy.deepcopy(feeds)).values())


class Judge:
    def __init__(self, subject: Subject, rules: Rules, trial: Trial) -> None:
        self._witness = Witness(None, backend_of(subject), rules.standard.lenient)
        self.arbiter = Arbiter(trial)
        if any(q.openness == Openness.UNDEFINED and q.leeway is None for q in self.arbiter.questions.values()):
            raise Declined("the spec leaves the result undefined")

    def is_literal(self, number: int, outputs: Sequence[Any]) -> bool:
        return mismatch(outputs, self.arbiter.runs[number].outputs, EXACT) is None

    def require(self, outputs: Outputs, when: str = "", guards: Guards | None = None) -> None:
        """Raises unless rounding, or what the spec leaves open, explains the outputs."""
        if all(self.is_literal(number, one) for number, one in enumerate(outputs)):
            return
        observation = Observation(Status.PASS, outputs=outputs)
        fault = self.arbiter.fault(observation, self._witness.standard)
        if fault is not None and self.arbiter.questions:
            hear(self.arbiter, [hearing := Hearing(self._witness, observation)])
            fault = fault if hearing.evidence else None
        if fault is not None:
            raise Failure(when + fault.detail, outputs=outputs, left_unwritten=bool(guards and guards.left_unwritten))


def results(subject: Subject, rules: Rules, trial: Trial) -> None:
    """The plain use. The guards go first, since they name what would otherwise only crash."""
    judge = Judge(subject, rules, trial)
    with session_of(subject, trial.model) as session:
        if rules.fill is not None:
            with supervised(guards := Guards(rules.fill, rules.offsets)):
                judge.require([run(session, feeds) for feeds in trial.feeds], guards=guards)
        when = "" if rules.fill is None else SECOND_RUN
        judge.require([run(session, feeds) for feeds in trial.feeds], when)


def attempt(subject: Subject, use: Use, *arguments: Any) -> Outcome:
    """What comes of a use. A breach of the contract in the course of it counts too."""
    arithmetic, outcome = _arithmetic(), Outcome()
    try:
        with np.errstate(all="ignore"):
            use(subject, *arguments)
    except Failure as failure:
        outcome = failure.outcome
    except Trespass as error:
        outcome = Outcome(Status.WRONG, str(error))
    except (Declined, UnsupportedError) as error:
        outcome = Outcome(Status.DECLINED, str(error))
    except Exception as error:
        outcome = Outcome(*status_of(error))
    breaches = [f"it breaks the contract: {text}" for text in trace.violations]
    trace.violations.clear()
    if _arithmetic() != arithmetic:
        breaches.append("it leaves the caller's floating-point mode changed: its rounding, or flushing to zero")
    return Outcome(Status.ERROR, "; ".join(filter(None, [*breaches, outcome.detail]))) if breaches else outcome


def _arithmetic() -> bytes:
    """Sums that come out otherwise in any other floating-point mode."""
    return (np.array([1e-45, 1, -1, 1], np.float32) + np.array([1e-45, 1e-9, -1e-9, -1e-9], np.float32)).tobytes()


def stored_case(subject: Subject, rules: Rules, case: Case) -> None:
    """The use for a case that brings its own expected values."""
    contract.load(subject)
    compare = functools.partial(by_the_judge, rules.standard)
    for fill in dict.fromkeys((rules.fill, None)):
        with contextlib.nullcontext() if fill is None else supervised(Guards(fill, rules.offsets)):
            status, detail = judge_case(backend_of(subject), case, compare)
        if status in (Status.DECLINED, Status.UNSUPPORTED):
            raise Declined(detail)
        if status != Status.PASS:
            raise Failure(detail, status)


def proto_of(trial: Trial) -> onnx.ModelProto:
    """A copy of a generated trial's model."""
    assert isinstance(trial.model, onnx.ModelProto)
    return copy.deepcopy(trial.model)
