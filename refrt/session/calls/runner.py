"""Takes a run from a caller's arguments to results: in full, or by a short path for feeds like earlier ones."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from refrt import _forks
from refrt.errors import InvalidInputError, listed
from refrt.providers.context import RunContext
from refrt.session.calls.binding import DeviceIoBinding, bound_buffers
from refrt.session.calls.call import PlannedCall, Request
from refrt.session.calls.feeds import Interface, checked_list
from refrt.session.calls.results import hand_over
from refrt.session.cancellation import Check
from refrt.session.execution.executor import Executor
from refrt.session.execution.observer import Observer
from refrt.session.execution.plan import without_spelling
from refrt.session.options import provider_options
from refrt.session.planning.cache import PlanCache
from refrt.session.profile import Profile, phase, record_events
from refrt.values.arrays import Array, Value, read_only

_MAX_ROUTES = 1024
_Run = Callable[[Sequence[Value], RunContext], Sequence[Value]]


class _Route(NamedTuple):
    """All that is left to do for feeds whose names, types and shapes have passed their checks."""

    run: _Run
    inputs: tuple[str, ...]
    outputs: tuple[tuple[str, int], ...]
    spelled: tuple[str, Callable[[Array], Any]] | None
    """An output that `run` gives as a tensor, and what turns that into the maps of a classifier."""


class SessionRunner:
    """Serves a session's runs, and keeps its providers alive while any is in progress."""

    def __init__(
        self,
        interface: Interface,
        output_names: tuple[str, ...],
        carried: Mapping[str, str],
        plans: PlanCache,
        release: Callable[[], object],
    ) -> None:
        """`release` frees the providers. It is called once the runner is closed and its last run has ended."""
        self.plans, self._release = plans, release
        self._interface, self.output_names = interface, output_names
        self.carried = carried
        """For each input that carries state, the output that holds its next value. Most models have none."""
        self.closed = False
        self._running: list[None] = []  # Appending and popping are atomic, and cost less than a lock.
        self._routes: dict[tuple[Any, ...], _Route] = {}
        self._abandoned = 0
        """How many of those runs belong to threads that a fork has left behind."""
        plans.on_eviction = self._routes.clear
        _forks.renewed(self)

    def _after_fork(self) -> None:
        self._abandoned = len(self._running)

    def close(self) -> None:
        self.closed = True
        self._routes.clear()
        if len(self._running) <= self._abandoned:
            try:
                self._release()
            finally:
                self.plans.release()

    def __enter__(self) -> None:
        """Within the block, the providers stay alive."""
        self._running.append(None)
        if self.closed:
            self.__exit__()
            raise InvalidInputError("the session is closed.\nLoad the model again.")

    def __exit__(self, *exception: object) -> None:
        self._running.pop()
        if self.closed:
            self.close()

    def request(
        self,
        feeds: Mapping[str, Any] | None,
        outputs: Sequence[str] | None,
        bindings: Iterable[DeviceIoBinding] = (),
        check: Check | None = None,
        profile: Profile | None = None,
        as_tensors: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> Request:
        """The arguments of `InferenceSession.run`, checked."""
        if isinstance(outputs, Mapping) and not isinstance(feeds, Mapping):
            raise InvalidInputError(
                "a refrt session takes the feeds first, then the names of the outputs, and returns a dict.\n"
                "Call session.run(feeds). For onnxruntime's run(None, feeds), use refrt.compat.InferenceSession."
            )
        if not isinstance(feeds, Mapping | None):
            raise InvalidInputError(
                f"feeds are a dict from names to values, not {type(feeds).__name__}.\n"
                f"The model's inputs are {listed(meta.name for meta in self._interface.required)}."
            )
        if not isinstance(profile, Profile | None):
            raise InvalidInputError(f"profile takes a refrt.Profile, not a {type(profile).__name__}.")
        names = self.output_names if outputs is None else checked_list(outputs, str, "outputs")
        bound = bound_buffers(bindings)
        profile = profile or self.plans.resources.profile
        texts = {} if options is None else provider_options(options)
        if texts and not any(provider.takes_run_options for provider in self.plans.resources.providers):
            raise InvalidInputError("options of a run are for plugins, and this session has none.\nLeave them out.")
        return Request(dict(feeds or {}), names, outputs is None, bound, check, profile, as_tensors, texts)

    def run_known(
        self, feeds: dict[str, Any], outputs: Sequence[str] | None, check: Check | None
    ) -> dict[str, Any] | None:
        """Run if there is a route for such feeds. Every line here is paid for by the smallest models."""
        key: list[Any] = [None if outputs is None else tuple(outputs)]
        for name, x in feeds.items():
            if type(x) is not ndarray or not x.flags.aligned:
                return None
            key += name, x.dtype, x.shape
        try:
            run, input_names, picks, spelled = self._routes[tuple(key)]
        except (KeyError, TypeError):
            return None
        inputs = [feeds[name] for name in input_names]
        self._running.append(None)
        try:
            if self.closed:
                return None
            context = RunContext()
            if check is not None:
                context.check = check
                check()
            results = run(inputs, context)
        finally:
            self.__exit__()
        owned, taken = {}, {*map(id, inputs)}
        for name, position in picks:  # What `hand_over` would leave as it is needs no call of it.
            y = owned[name] = results[position]
            if type(y) is not ndarray or y.base is not None or not y.flags.carray or id(y) in taken:
                owned = dict(zip(dict(picks), hand_over([results[at] for _, at in picks], inputs), strict=True))
                break
            taken.add(id(y))
        if spelled is not None:
            name, as_objects = spelled
            owned[name] = as_objects(owned[name])
        return owned

    def run(self, request: Request, remember: bool = False) -> dict[str, Any]:
        """With `remember`, `run_known` serves the next request of this kind."""
        with self:
            call = self.prepare(request)
            results = self.finish(call, *self.execute(call, call.executor))
            if remember:
                self._remember(call)
            return results

    def advance(self, request: Request, state: Mapping[str, Value]) -> tuple[dict[str, Any], dict[str, Value]]:
        """Run a stateful model on `state`, which is `{}` at first, for the results and the next state."""
        feeds, names = {**state, **request.feeds}, (*request.names, *self.carried.values())
        results = self.run(replace(request, feeds=feeds, names=names))
        following = {name: np.array(results[source]) for name, source in self.carried.items()}
        return {name: results[name] for name in request.names if name in results}, following

    def prepare(self, request: Request) -> PlannedCall:
        with phase(request.profile, "check feeds"):
            return PlannedCall(request, self._interface, self.plans)

    def execute(self, call: PlannedCall, executor: Executor) -> tuple[list[Value], dict[str, list[Value]]]:
        """The plan's results, and the values fetched from within bodies."""
        request, context, budget = call.request, RunContext(), self.plans.resources.settings.budget
        context.check, context.options = request.check, request.options
        if request.profile is not None:
            context.on_events = functools.partial(record_events, request.profile)
        observer = Observer(request.profile, budget)
        if request.profile is not None or budget.limit is not None or call.planned.inner_values:
            context.observer = observer
        try:
            with phase(request.profile, "execute"), np.errstate(all="ignore"):
                return executor.run(call.inputs, context), observer.fetched
        finally:
            observer.close()

    def finish(self, call: PlannedCall, results: list[Value], fetched: dict[str, list[Value]]) -> dict[str, Any]:
        with phase(call.request.profile, "hand over"):
            return call.finish(results, fetched)

    def _remember(self, call: PlannedCall) -> None:
        """Make a route, if the run took its feeds as they were and needed no observer."""
        request, planned, settings = call.request, call.planned, self.plans.resources.settings
        if planned.inner_values or settings.budget.limit is not None or settings.semantics.double:
            return
        if len(request.feeds) != len(planned.input_names):
            return
        key: list[Any] = [None if request.by_default else request.names]
        for name, x in request.feeds.items():
            if type(x) is not ndarray or not self._interface.checkers[name].takes_unchanged(x.dtype):
                return
            key += name, x.dtype, x.shape
        executor, steps, spelled = planned.executor, planned.steps, None
        if shorter := without_spelling(executor.plan):
            *steps, last = steps
            executor, name = executor.with_plan(shorter[0]), planned.output_names[shorter[1]]
            spelled = (name, last.program.as_objects) if name in call.names and last.program.as_objects else None
        run = executor.shortest_path(len(planned.input_names))
        run = _guarded(run) if any(step.on_reference for step in steps) else run
        positions = {name: position for position, name in enumerate(planned.output_names)}
        picks = tuple((name, positions[name]) for name in dict.fromkeys(call.names))
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        self._routes[tuple(key)] = _Route(run, planned.input_names, picks, spelled)


def _guarded(run: _Run) -> _Run:
    """NumPy's kernels may not write to a feed, nor warn of the infinities that IEEE arithmetic defines."""

    @np.errstate(all="ignore")
    def guarded(inputs: Sequence[Value], context: RunContext) -> Sequence[Value]:
        return run([*map(read_only, inputs)], context)

    return guarded
