"""What a plugin is told about a run, and its own recording of runs, such as a CUDA graph."""

import contextlib
import itertools
import re
from collections.abc import Mapping

from refrt.errors import InvalidInputError, listed, quoted
from refrt.providers.context import RunContext
from refrt.providers.protocol import RunRecorder
from refrt_capi.abi import trace
from refrt_capi.abi.table import CONSTANTS
from refrt_capi.api.options import RunOptions
from refrt_capi.host.ep import Ep
from refrt_capi.host.profiler import PluginProfiler

_TAG, _SEVERITY, _VERBOSITY = _OWN_KEYS = "refrt.tag", "refrt.log_severity", "refrt.log_verbosity"
_GRAPH_ID, _NO_GRAPH = "gpu_graph_id", "-1"
_NO_SYNC = "disable_synchronize_execution_providers"
_SHAPES_ON_HOST = CONSTANTS["OrtGraphCaptureNodeAssignmentPolicy_ALLOW_CPU_FOR_SHAPES"]


def _run_options(given: Mapping[str, str]) -> RunOptions:
    options = RunOptions({key: value for key, value in given.items() if key not in _OWN_KEYS})
    for key in options.config:
        if key.startswith("refrt."):
            raise InvalidInputError(f"the host has no run option {quoted(key)}; it has {listed(_OWN_KEYS)}.")
    options.tag = given.get(_TAG, options.tag)
    options.severity = _level(given, _SEVERITY, options.severity)
    options.verbosity = _level(given, _VERBOSITY, options.verbosity)
    return options


def _level(given: Mapping[str, str], key: str, default: int) -> int:
    if key in given and not re.fullmatch(r"-?[0-9]{1,9}", given[key]):
        raise InvalidInputError(f"the run option {key} is a whole number, not {quoted(given[key])}.")
    return int(given.get(key, default))


def start_run(ep: Ep, context: RunContext, records: bool) -> contextlib.ExitStack:
    """Closing the result ends the run. A plugin that cannot serve two runs at once stays locked until then."""
    options = _run_options(context.options)
    if records:
        options.config[_GRAPH_ID] = _NO_GRAPH if context.recording is None else str(context.recording.number)
    with contextlib.ExitStack() as stack:
        stack.enter_context(ep.lock)
        ep.check_open()
        if context.on_events is not None and ep.native.has("CreateProfiler"):
            ep.profilers[context] = PluginProfiler(ep.native)
            stack.callback(_end_profiling, ep, context)
        if ep.native.has("OnRunStart"):
            ep.native.call("OnRunStart", options)
        stack.callback(_end_run, ep, options)
        return stack.pop_all()


def _end_run(ep: Ep, options: RunOptions) -> None:
    if ep.native.has("OnRunEnd") and not ep.closed:
        ep.native.call("OnRunEnd", options, options.config.get(_NO_SYNC) != "1")


def _end_profiling(ep: Ep, context: RunContext) -> None:
    profiler = ep.profilers.pop(context)
    if context.on_events is not None and not ep.closed:
        context.on_events(profiler.finish())


class GraphCapture(RunRecorder):
    def __init__(self, ep: Ep) -> None:
        self._ep, self._numbers = ep, itertools.count()
        policy = "GetGraphCaptureNodeAssignmentPolicy"
        self.allows_host_steps = ep.native.has(policy) and ep.native.call(policy) == _SHAPES_ON_HOST

    def serves(self, options: Mapping[str, str]) -> bool:
        return options.get(_GRAPH_ID) != _NO_GRAPH

    def new_number(self) -> int:
        return next(self._numbers)

    def is_recorded(self, number: int) -> bool:
        with self._ep.lock:
            return bool(self._ep.native.call("IsGraphCaptured", number))

    def replay(self, number: int) -> None:
        with self._ep.lock:
            self._ep.check_open()
            self._ep.native.call("ReplayGraph", number)
            if self._ep.native.has("Sync"):
                self._ep.native.call("Sync")

    def release(self, number: int) -> None:
        with self._ep.lock:
            if self._ep.native.has("ReleaseCapturedGraph") and not self._ep.closed:
                self._ep.native.call("ReleaseCapturedGraph", number)


def graph_capture(ep: Ep) -> GraphCapture | None:
    """A plugin's own options switch it on."""
    if not (ep.native.has("IsGraphCaptureEnabled") and ep.native.call("IsGraphCaptureEnabled")):
        return None
    if not (ep.native.has("IsGraphCaptured") and ep.native.has("ReplayGraph")):
        trace.violation("OrtEp.IsGraphCaptureEnabled says yes, but IsGraphCaptured or ReplayGraph is NULL")
        return None
    return GraphCapture(ep)
