"""One step of a captured run, which knows when its recording is stale."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from refrt.errors import LimitError
from refrt.providers.context import RunContext
from refrt.providers.protocol import Destination, NotCapturableError, Program, Recording
from refrt.session.capture.seams import CapturePathKind, Seam, SeamReason
from refrt.session.execution.plan import Step
from refrt.values.arrays import Value, read_only
from refrt.values.device import HOST, Memory
from refrt.values.memory import location

_MAX_DETAIL = 300
_NOT_WARMED = Seam(SeamReason.NOT_WARMED, "its input shapes have just changed; it is recorded again once they repeat")
_TRANSFER = Seam(SeamReason.KERNEL_OPTS_OUT, "it copies between host and device; bind the value on the device")
_ON_NUMPY = Seam(SeamReason.KERNEL_OPTS_OUT, "it runs on NumPy; session.placements says why no other provider took it")


class Stage(Program):
    """One step of a captured run. It runs eagerly on new shapes, records when they repeat, and then replays.

    A program that `takes_any_size` needs no eager run after the first.

    Inputs that persist, in a binding or in another recording, are recorded in place. Others are copied, in each replay,
    into buffers of the stage's own.
    """

    def __init__(self, step: Step, obstacle: Seam | None, persists: Callable[[int], bool]) -> None:
        self.step, self._persists = step, persists
        self.obstacle = _TRANSFER if step.partition is None else obstacle
        self.recording: Recording | None = None
        self.launches = self.invalidations = 0
        self._shapes: list[tuple[int, ...] | None] = []
        self._warmed: list[Hashable] | None = None
        """The types and shapes of the inputs of the latest eager run."""
        self._resized = False
        """Whether its program has been relaunched for other sizes than those of its recording."""
        self._recorded_inputs: list[Value] = []
        self._locations: dict[int, Hashable] = {}
        """Where the inputs lay that were recorded in place, by position."""
        self._outputs: list[Value] = []

    def seam(self) -> Seam | None:
        return self.obstacle or (_NOT_WARMED if self.recording is None and not self._resized else None)

    def path(self) -> tuple[CapturePathKind, str, SeamReason | None]:
        seam, provider = self.seam(), self.step.provider
        if seam is None:
            return CapturePathKind.CAPTURE_REGION, provider.name, None
        on_host = self.step.partition is None or self.step.on_reference
        return CapturePathKind.HOST_SEAM if on_host else CapturePathKind.EAGER_DEVICE_SEAM, provider.name, seam.reason

    def reads_length(self, slots: set[int], lengths: set[int]) -> bool:
        """Whether an input from one of `slots` had one of `lengths` on an axis that the model leaves open."""
        values = self.step.partition.inputs if self.step.partition else ()
        for slot, value, shape in zip(self.step.inputs, values, self._shapes, strict=False):
            if slot in slots and shape is not None:
                declared = list(value.shape) if value.shape is not None else [None] * len(shape)
                if any(n in lengths and not isinstance(d, int) for n, d in zip(shape, declared, strict=False)):
                    return True
        return False

    def run(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Sequence[Value]:
        program = self.step.program
        self._shapes = [getattr(x, "shape", None) for x in inputs]
        if self.obstacle is not None:
            return program.run(inputs, context)
        signature = [self._signature(position, x) for position, x in enumerate(inputs)]
        if signature != self._warmed:
            self._resized = program.takes_any_size and (self._resized or self.recording is not None)
            self._invalidate(counts=not self._resized)
            results = program.run(inputs, context)
            self._warmed = signature
            self.launches += self._resized
            return results
        if any(location(inputs[position]) != recorded for position, recorded in self._locations.items()):
            self._invalidate()
        if self.recording is None:
            self.obstacle = self._record(inputs, context)
        else:
            self._copy_in(inputs, context)
        if self.recording is None:
            return program.run(inputs, context)
        self.launch(context)
        return self._outputs

    def launch(self, context: RunContext) -> None:
        assert self.recording is not None
        self.recording.replay(context)
        self.launches += 1

    def _signature(self, position: int, x: Value) -> Hashable:
        if not hasattr(x, "shape"):
            return type(x).__name__
        return x.dtype, tuple(x.shape), x.tobytes() if position in self.step.program.host_inputs else None

    def _invalidate(self, counts: bool = True) -> None:
        self.invalidations += counts and self.recording is not None
        self.recording, self._recorded_inputs, self._locations, self._outputs = None, [], {}, []

    def _record(self, inputs: Sequence[Value], context: RunContext) -> Seam | None:
        """Make the recording, or say why there is none."""
        if self.step.on_reference:
            return _ON_NUMPY
        kept = [position for position, slot in enumerate(self.step.inputs) if self._persists(slot)]
        self._locations = {position: location(inputs[position]) for position in kept}
        try:
            self._recorded_inputs = [
                x if i in self._locations else self._own_buffer(i, x) for i, x in enumerate(inputs)
            ]
            self._copy_in(inputs, context)
            recording = self.step.program.capture(self._recorded_inputs, context)
        except LimitError:
            self._invalidate()
            raise
        except Exception as error:
            self._invalidate()
            opts_out = isinstance(error, NotCapturableError)
            reason = SeamReason.KERNEL_OPTS_OUT if opts_out else SeamReason.RECORDING_FAILED
            return Seam(reason, (str(error).strip() or type(error).__name__).splitlines()[0][:_MAX_DETAIL])
        # Read-only, so that the caller gets copies which the next replay leaves alone.
        self._outputs = [read_only(y) if isinstance(y, np.ndarray) else y for y in recording.outputs]
        self.recording = recording
        return None

    def _own_buffer(self, position: int, x: Value) -> Value:
        return None if x is None else self._memory_of(position).allocate(tuple(x.shape), x.dtype)

    def _memory_of(self, position: int) -> Memory:
        return HOST if position in self.step.program.host_inputs else self.step.provider.memory

    def _copy_in(self, inputs: Sequence[Value], context: RunContext) -> None:
        for position, (x, own) in enumerate(zip(inputs, self._recorded_inputs, strict=True)):
            if position not in self._locations and x is not None:
                self._memory_of(position).copy_into(own, x, context.stream)

    def staging_buffers(self) -> list[tuple[int, Value]]:
        """The slots that do not persist, each with the buffer that the recording reads in its stead."""
        pairs = enumerate(zip(self.step.inputs, self._recorded_inputs, strict=True))
        return [pair for position, pair in pairs if position not in self._locations]
