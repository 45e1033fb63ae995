"""All steps of an RNN, a GRU or an LSTM. A task takes one direction and a few sequences of the batch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from refrt.compiler.ir.anchors import GATES
from refrt.compiler.ir.sizes import ceil_div, smaller
from refrt.compiler.ir.views import View
from refrt.providers.jit.codegen.builder import Val, Variable
from refrt.providers.jit.codegen.vector_math import sigmoid, tanh
from refrt.providers.jit.commands import CpuCommands
from refrt.providers.jit.kernels.evaluation import apply
from refrt.providers.jit.kernels.frame import Access, Cursor, Frame, Kernel, Lanes, Status, describe_views
from refrt.providers.jit.kernels.micro import Micro, call_micro
from refrt.providers.jit.kernels.rows import fold_lanes
from refrt.values.dtypes import FLOAT32

_DENSE = Access("float32", Lanes.DENSE)


@dataclass(frozen=True)
class Recurrence(Kernel):
    """The operands are [direction, time, batch, width] each: the projected inputs, the outputs, the states (whose
    second axis has the hidden state and the cell), the candidate's recurrent bias, and the lengths."""

    cell: str
    micro: Micro
    lengths: Access

    def run_task(self, frame: Frame) -> None:
        f = frame.f
        routine = frame.routine()
        blocks, block_rows, batch, steps, hidden, first_backward, gate_width = frame.integers(7)
        direction = frame.task // blocks
        weights = frame.pointer().at(direction * frame.integer(), "float")
        sums = frame.pointer().at(frame.thread * frame.integer(), "float")
        first, end = frame.share(frame.task % blocks, block_rows, batch)
        located = [c.along(0, direction).along(2, first) for c in frame.cursors([*[_DENSE] * 4, self.lengths], 4)]
        inputs, outputs, states, bias, lengths = located
        with f.loop(0, end - first) as row:
            frame.report(~_length(lengths, row).is_within(steps + 1), Status.UNUSUAL)
        with f.loop(0, steps) as step:
            time = f.select(direction >= first_backward, steps - 1 - step, step)
            cursors = [inputs.along(1, time), outputs.along(1, time), states, bias, lengths]
            _Step(self, frame, routine, cursors, weights, sums, end - first, hidden, gate_width, time).emit()


def _length(lengths: Cursor, row: Val) -> Val:
    length = lengths.along(2, row).load()
    return length if length.kind == "i64" else length.convert("sext", "i64")


class _Units:
    """One vector of one sequence's hidden units."""

    def __init__(self, step: "_Step", row: Val, position: Val, mask: Val | None) -> None:
        self._step, self._row, self._mask = step, row, mask
        self._inputs, self._output, self._states, self._bias, _ = (
            cursor.along(2, row).along(-1, position) for cursor in step.cursors
        )
        self._position = position

    def projected(self, gate: int) -> Val:
        return self._inputs.moved(self._step.hidden * gate).load(self._mask)

    def recalled(self, gate: int) -> Val:
        step = self._step
        place = step.sums.at(self._row * step.pitch + step.gate_width * gate + self._position, "float")
        return place.f.load(place, "float", step.kernel.micro.lanes)

    def gate(self, gate: int) -> Val:
        return self.projected(gate) + self.recalled(gate)

    def bias(self) -> Val:
        return self._bias.load(self._mask)

    def state(self, slot: int) -> Val:
        return self._states.along(1, slot).load(self._mask)

    def set_state(self, slot: int, value: Val) -> None:
        self._states.along(1, slot).store(value, self._mask)

    def set_output(self, value: Val) -> None:
        self._output.store(value, self._mask)


@dataclass(frozen=True)
class _Step:
    """One step in time. Each gate has whole panels of the weights, and `gate_width` of each row of `sums`."""

    kernel: Recurrence
    frame: Frame
    routine: Val
    cursors: Sequence[Cursor]
    weights: Val
    sums: Val
    rows: Val
    hidden: Val
    gate_width: Val
    time: Val

    @property
    def pitch(self) -> Val:
        return self.gate_width * GATES[self.kernel.cell]

    def emit(self) -> None:
        cell, f = self.kernel.cell, self.frame.f
        if cell == "gru":  # The reset state goes through the candidate's weights. It waits in the slot of the cell.
            self._recall(self._state(0), range(2))
            self._for_units(lambda units: units.set_state(1, sigmoid(units.gate(1)) * units.state(0)), running=True)
            self._recall(self._state(1), range(2, 3))
        else:
            self._recall(self._in_bytes() if cell == "lstm_in_bytes" else self._state(0), range(GATES[cell]))
        self._for_units(self._advance, running=True)
        self._for_units(lambda units: units.set_output(f.constant(0, "float")), running=False)

    def _advance(self, units: _Units) -> None:
        if self.kernel.cell == "rnn":
            state = tanh(units.gate(0))
        elif self.kernel.cell.startswith("lstm"):
            cell = sigmoid(units.gate(2)) * units.state(1) + sigmoid(units.gate(0)) * tanh(units.gate(3))
            units.set_state(1, cell)
            state = sigmoid(units.gate(1)) * tanh(cell)
        else:
            update, recalled = sigmoid(units.gate(0)), units.recalled(2) + units.bias()
            recalled = recalled if self.kernel.cell == "gru" else sigmoid(units.gate(1)) * recalled
            state = (1 - update) * tanh(units.projected(2) + recalled) + update * units.state(0)
        units.set_state(0, state)
        units.set_output(state)

    def _for_units(self, body: Callable[[_Units], None], running: bool) -> None:
        """For the sequences that have not ended, or for those that have."""
        f = self.frame.f
        with f.loop(0, self.rows) as row:
            runs = self.time < _length(self.cursors[-1], row)
            with f.when(runs if running else ~runs):
                self.frame.vectors(0, self.hidden, lambda position, mask: body(_Units(self, row, position, mask)))

    def _state(self, slot: int) -> Cursor:
        return self.cursors[2].along(1, slot)

    def _in_bytes(self) -> Cursor:
        """The hidden state of the whole batch, quantized and restored. It waits after the last row of `sums`."""
        f, state = self.frame.f, self._state(0)
        rounded = Cursor(_DENSE, self.sums, (self.hidden,) * 4, self.rows * self.pitch)
        extremes = {op: Variable(f.constant(0, "float", f.target.lanes)) for op in ("min", "max")}

        def for_state(body: Callable[[Val, Cursor, Val | None], None]) -> None:
            with f.loop(0, self.rows) as row:
                source, target = state.along(2, row), rounded.along(2, row)
                self.frame.vectors(
                    0, self.hidden, lambda at, mask: body(source.moved(at).load(mask), target.moved(at), mask)
                )

        def widen_range(x: Val, *_: object) -> None:
            for op, extreme in extremes.items():
                extreme.set(apply(op, "float32", extreme.get(), x))

        for_state(widen_range)
        low, high = (fold_lanes(lanes.get(), functools.partial(apply, op, "float32")) for op, lanes in extremes.items())
        scale = f.select(high.equals(low), 1, (high - low) / 255)
        zero_point = f.at_most(f.math("roundeven", -low / scale), 255)

        def store(x: Val, target: Cursor, mask: Val | None) -> None:
            level = f.at_most(f.at_least(f.math("roundeven", x / scale) + zero_point, 0), 255)
            target.store((level - zero_point) * scale, mask)

        for_state(store)
        return rounded

    def _recall(self, state: Cursor, gates: range) -> None:
        """Multiply one of the states by the weights of some gates."""
        f, micro = self.frame.f, self.kernel.micro
        offsets = micro.even_offsets(state.strides[2])
        with (
            f.loop(self.gate_width * gates.start, self.gate_width * gates.stop, micro.width) as column,
            f.loop(0, self.rows, micro.rows) as row,
        ):
            panel = self.weights.at(column * self.hidden, "float")
            call_micro(
                self.routine,
                rows=f.at_most(self.rows - row, micro.rows),
                left=state.along(2, row).pointer,
                row_offsets=offsets,
                tap_offsets=offsets,  # Its first entry is zero.
                taps=f.constant(1),
                steps=self.hidden,
                panel=panel,
                tile=self.sums.at(row * self.pitch + column, "float"),
                tile_stride=self.pitch,
                resumes=f.constant(0, "i1"),
                ahead=panel,  # The same weights come again in every step, so they are in cache already.
                pace=f.constant(0),
            )


def launch_recurrence(
    commands: CpuCommands, cell: str, micro: Micro, weights: View, operands: Sequence[View], first_backward: int
) -> None:
    """`weights` is [direction, packed panels]. `Recurrence` says what the operands are; it updates the states."""
    directions, steps, batch, hidden = operands[1].shape
    is_joint = cell == "lstm_in_bytes"
    block_rows = batch if is_joint else smaller(ceil_div(batch, ceil_div(commands.threads, directions)), micro.rows)
    blocks, gate_width = ceil_div(batch, block_rows), micro.panel_count(hidden) * micro.width
    sums = commands.allocate(FLOAT32, (commands.threads, block_rows, (GATES[cell] + is_joint) * gate_width))
    commands.launch(
        Recurrence(cell, micro, Access.of(operands[-1])),
        directions * blocks,
        [
            *(micro, blocks, block_rows, batch, steps, hidden, first_backward, gate_width),
            *(weights, weights.strides[0], sums, sums.strides[0], *describe_views(operands)),
        ],
    )
