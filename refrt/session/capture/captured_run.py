"""Records a run's steps where their providers can, and replays them without ever using a stale recording."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from refrt import _forks
from refrt.errors import UnsupportedError, quoted
from refrt.model import graphs
from refrt.session.calls.binding import DeviceIoBinding
from refrt.session.calls.call import PlannedCall, Request
from refrt.session.calls.runner import SessionRunner
from refrt.session.cancellation import CancellationToken, make_check
from refrt.session.capture.relaunch import Relaunch
from refrt.session.capture.seams import (
    CaptureDecline,
    CaptureDeclineReport,
    CaptureSegment,
    Seam,
    SeamReason,
    structural_seams,
)
from refrt.session.capture.stage import Stage
from refrt.session.execution.executor import Executor
from refrt.session.profile import Profile
from refrt.values.arrays import Value


class CapturedRun:
    """The result of `InferenceSession.capture`. It serves one replay at a time.

    Attributes:
        outputs: The unbound outputs of the run that was captured.
    """

    def __init__(self, session: object, runner: SessionRunner, request: Request) -> None:
        self._session = session  # Its providers are released when it is collected.
        self._runner, self._request = runner, request
        self._lock = _forks.lock()
        self._stages: list[Stage] = []
        self._executors: tuple[Executor, Executor] | None = None
        self._relaunch: Relaunch | None = None
        self._launches = self._invalidations = 0
        self.outputs = self._run(request)
        self._captured = any(stage.recording is not None for stage in self._stages)

    @property
    def captured(self) -> bool:
        """Whether any region was recorded. If not, `report` says why, and `replay` is refused."""
        return self._captured

    @property
    def launches(self) -> int:
        """How often a recording was launched."""
        return self._launches + sum(stage.launches for stage in self._stages)

    @property
    def invalidations(self) -> int:
        """How often a recording was dropped, because a shape or a buffer had changed."""
        return self._invalidations + sum(stage.invalidations for stage in self._stages)

    @property
    def segments(self) -> tuple[CaptureSegment, ...]:
        """The regions and seams of the latest run, in order."""
        segments = []
        for (kind, provider, reason), stages in itertools.groupby(self._stages, Stage.path):
            nodes = tuple(graphs.node_name(node) for stage in stages for node in stage.step.nodes)
            segments.append(CaptureSegment(kind, provider, nodes, reason))
        return tuple(segments)

    @property
    def report(self) -> CaptureDeclineReport:
        """Every node of the latest run that lies in a seam."""
        return CaptureDeclineReport(
            tuple(
                CaptureDecline(graphs.node_name(node), graphs.operator_name(node), stage.step.provider.name, *seam)
                for stage in self._stages
                if (seam := stage.seam()) is not None
                for node in stage.step.nodes
            )
        )

    def replay(
        self,
        feeds: Mapping[str, Any] | None = None,
        *,
        bindings: Iterable[DeviceIoBinding] | None = None,
        timeout: float | None = None,
        cancel: CancellationToken | None = None,
        profile: Profile | None = None,
    ) -> dict[str, Any]:
        """Relaunch the regions and rerun the seams. Feeds and bindings that are left out are the captured ones."""
        if not self._captured:
            raise UnsupportedError(f"there is nothing to replay; call run() instead. {self.report}")
        first, runner = self._request, self._runner
        plain = bindings is None and timeout is None and cancel is None and profile is None
        if plain and (feeds is None or type(feeds) is dict):
            with self._lock, runner:
                merged = {**first.feeds, **feeds} if feeds else first.feeds
                results = None if self._relaunch is None else self._relaunch.run(merged)
            if results is not None:
                return results
        given = () if bindings is None else bindings
        request = runner.request(feeds, first.names, given, make_check(timeout, cancel), profile)
        bound = first.bindings if bindings is None else request.bindings
        bound_names = {binding.input for binding in bound}
        kept = {name: feed for name, feed in first.feeds.items() if name not in bound_names}
        return self._run(dataclasses.replace(request, feeds={**kept, **request.feeds}, bindings=bound))

    def _run(self, request: Request) -> dict[str, Any]:
        runner = self._runner
        with self._lock, runner:
            self._relaunch, call = None, runner.prepare(request)
            views = [binding.valid for binding in request.bindings]
            if self._executors is None or self._executors[0] is not call.executor:
                self._executors = call.executor, self._staged(call)
                results, _ = runner.execute(call, self._executors[1])  # It warms up, and commits nothing.
                self._mark_growth(call, results)
            results, fetched = runner.execute(call, self._executors[1])
            owned = runner.finish(call, results, fetched)
            same = request.bindings == self._request.bindings and runner.plans.resources.profile is None
            unchanged = all(b.valid is view for b, view in zip(request.bindings, views, strict=True))
            if same and unchanged and Relaunch.serves(call, self._stages):
                self._relaunch = Relaunch(call, self._stages, results)
            return owned

    def _staged(self, call: PlannedCall) -> Executor:
        """The call's executor, with a stage around each step."""
        self._launches = self.launches
        self._invalidations = self.invalidations + sum(stage.recording is not None for stage in self._stages)
        plan, names = call.executor.plan, call.planned.input_names
        bound = {slot for slot in range(len(call.inputs)) if slot >= len(names) or names[slot] in call.bound_inputs}
        producers: dict[int, Stage] = {}

        def persists(slot: int) -> bool:
            return slot in bound or (slot in producers and producers[slot].recording is not None)

        seams = structural_seams(plan.steps)
        self._stages = [Stage(step, seam, persists) for step, seam in zip(plan.steps, seams, strict=True)]
        producers |= {slot: stage for stage in self._stages for slot in stage.step.outputs}
        steps = [s.step if s.step.partition is None else dataclasses.replace(s.step, program=s) for s in self._stages]
        return call.executor.with_plan(dataclasses.replace(plan, steps=tuple(steps)))

    def _mark_growth(self, call: PlannedCall, results: Sequence[Value]) -> None:
        """Steps that read a binding which the run lengthens, or a value of its length, never see one shape twice."""
        slots = {name: slot for slot, name in enumerate(call.planned.input_names)}
        values = dict(zip(call.planned.output_names, results, strict=True))
        for output, binding in call.bound_outputs.items():
            after = tuple(getattr(values[output], "shape", binding.shape))
            if binding.input is None or after == binding.shape:
                continue
            changed = [pair for pair in zip(binding.shape, after, strict=False) if pair[0] != pair[1]]
            lengths = {size for pair in changed for size in pair if size > 1}
            seam = Seam(
                SeamReason.GROWING_DIMENSION,
                f"{quoted(binding.input)} changes its shape in each run; export a cache of fixed length, with a mask",
            )
            # The binding and its copies grow for certain. Any input, such as a mask, may grow with it, and so may
            # whatever is computed from something that grows.
            certain, suspect = {slots[binding.input]}, set(slots.values())
            for stage in self._stages:
                step = stage.step
                if certain.intersection(step.inputs) or stage.reads_length(suspect, lengths):
                    stage.obstacle = stage.obstacle or (None if step.program.takes_any_size else seam)
                    (certain if step.partition is None else suspect).update(step.outputs)
                elif step.partition is None and suspect.intersection(step.inputs):
                    suspect.update(step.outputs)
