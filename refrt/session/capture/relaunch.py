"""The short path of a replay that is nothing but launches on the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refrt.providers.context import RunContext
from refrt.session.calls.bound_buffer import commit
from refrt.session.calls.call import PlannedCall
from refrt.session.capture.stage import Stage
from refrt.session.execution.executor import has_run_hooks
from refrt.values.arrays import Value
from refrt.values.device import HOST


class Relaunch:
    """Repeats one finished call, for as long as its feeds keep their shapes and no binding changes."""

    def __init__(self, call: PlannedCall, stages: Sequence[Stage], results: Sequence[Value]) -> None:
        names = call.planned.input_names
        values = dict(zip(call.planned.output_names, results, strict=True))
        self._stages = stages
        self._views = [(b, b.valid) for b in {*call.bound_inputs.values(), *call.bound_outputs.values()}]
        fed = [(name, x) for name, x in zip(names, call.inputs, strict=False) if name not in call.bound_inputs]
        self._feeds = [(name, x.dtype, x.shape) for name, x in fed]
        self._staging = [(names[slot], buffer) for stage in stages for slot, buffer in stage.staging_buffers()]
        self._returned = [(name, values[name]) for name in call.names]
        self._in_place = [binding for name, binding in call.bound_outputs.items() if binding.holds(values[name])]
        self._copied = {b: values[name] for name, b in call.bound_outputs.items() if not b.holds(values[name])}

    @staticmethod
    def serves(call: PlannedCall, stages: Sequence[Stage]) -> bool:
        produced = {slot for stage in stages for slot in stage.step.outputs}
        for stage in stages:
            provider = stage.step.provider
            if stage.recording is None or stage.step.program.host_inputs or provider.memory is not HOST:
                return False
            if provider.stream_count or has_run_hooks(provider) or produced.intersection(dict(stage.staging_buffers())):
                return False
        return produced.issuperset(call.executor.plan.outputs) and all(type(x) is np.ndarray for x in call.inputs)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any] | None:
        """The results, or None if anything differs from the recorded run."""
        if len(feeds) != len(self._feeds):
            return None
        for name, dtype, shape in self._feeds:
            x = feeds.get(name)
            if type(x) is not np.ndarray or x.dtype != dtype or x.shape != shape:
                return None
        for binding, view in self._views:
            if binding.valid is not view:
                return None
        for name, buffer in self._staging:
            buffer[...] = feeds[name]
        context = RunContext()
        for stage in self._stages:
            stage.launch(context)
        results = {name: value.copy() for name, value in self._returned}
        for binding in self._in_place:
            binding.counts["in_place_writes"] += 1
        if self._copied:
            commit(list(self._copied), list(self._copied.values()))
        return results
