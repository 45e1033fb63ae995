"""What all kernels share: reading their arguments, walking over axes, and addressing operands."""

import contextlib
import enum
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from refrt.compiler.commands import Argument
from refrt.compiler.ir.sizes import Dim, ceil_div, larger, same, smaller
from refrt.compiler.ir.views import View
from refrt.providers.jit.codegen.builder import Function, Operand, Val, Variable
from refrt.providers.jit.codegen.compiler import Routine

KINDS = {
    "float16": "half",
    "bfloat16": "float",
    "float32": "float",
    "float64": "double",
    "bool": "i1",
    **{f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
"""LLVM's type for each element type that kernels know, as it is held in a register."""
_STORED_KINDS = {**KINDS, "bool": "i8", "bfloat16": "i16"}


def from_bfloat(bits: Val) -> Val:
    """A bfloat16 is the upper half of a float32."""
    return (bits.convert("zext", "i32") << 16).convert("bitcast", "float")


class Status(enum.IntFlag):
    """Why a kernel ends its run."""

    UNUSUAL = 1
    """An index out of range, a division by zero or the like: the reference kernels say what follows."""


class Lanes(enum.Enum):
    """How an operand lies along the axis that a kernel's vectors span."""

    SAME = enum.auto()
    DENSE = enum.auto()
    STRIDED = enum.auto()


class Access(NamedTuple):
    """What a kernel's code must know of an operand."""

    dtype: str
    lanes: Lanes
    in_memory: bool = True

    @classmethod
    def of(cls, view: View) -> "Access":
        """For vectors along the view's last axis."""
        stride = view.strides[-1]
        lanes = Lanes.SAME if same(stride, 0) else Lanes.DENSE if view.is_dense_along(-1) else Lanes.STRIDED
        return cls(view.dtype.name, lanes, view.buffer is not None)


def describe_views(views: Sequence[View]) -> list[Argument]:
    """The arguments that `Frame.cursors` reads."""
    return [argument for view in views for argument in (view, *view.strides)]


@dataclass(frozen=True)
class Cursor:
    """A place in an operand. Its last stride is along the lanes."""

    access: Access
    base: Val
    strides: tuple[Val, ...]
    offset: Val

    @property
    def kind(self) -> str:
        return _STORED_KINDS[self.access.dtype]

    @property
    def pointer(self) -> Val:
        return self.base.at(self.offset, self.kind)

    def moved(self, elements: Operand) -> "Cursor":
        return replace(self, offset=self.offset + elements)

    def along(self, axis: int, count: Operand) -> "Cursor":
        if axis == -1 and self.access.lanes is not Lanes.STRIDED:
            return self if self.access.lanes is Lanes.SAME else self.moved(count)
        return self.moved(self.strides[axis] * count)

    def _lane_offsets(self, lanes: int) -> Val:
        ramp = self.base.f.series(range(lanes), "i64")
        return {Lanes.SAME: ramp * 0, Lanes.DENSE: ramp, Lanes.STRIDED: ramp * self.strides[-1]}[self.access.lanes]

    def load(self, mask: Val | None = None, shift: Val | None = None, *, lanes: int = 0) -> Val:
        """A vector, or a scalar if all lanes are the same. `shift` moves each lane by a number of elements."""
        f, lanes = self.base.f, lanes or self.base.f.target.lanes
        if shift is not None and not shift.lanes:
            return self.moved(shift).load(mask, lanes=lanes)
        uniform = self.access.lanes is Lanes.SAME and shift is None
        if not self.access.in_memory:
            position = self.base.convert("ptrtoint", "i64") + self.offset
            position = position if uniform else position + self._lane_offsets(lanes)
            return position if self.kind == "i64" else position.convert("trunc", self.kind)
        if uniform:
            value = f.load(self.pointer, self.kind)
        elif self.access.lanes is Lanes.DENSE and shift is None:
            value = f.load(self.pointer, self.kind, lanes, mask)
        else:
            offsets = self._lane_offsets(lanes) if shift is None else self._lane_offsets(lanes) + shift
            value = f.load(self.pointer.at(offsets, self.kind), self.kind, lanes, mask)
        if self.access.dtype == "bfloat16":
            return from_bfloat(value)
        return ~value.equals(0) if self.access.dtype == "bool" else value

    def store(self, value: Val, mask: Val | None = None) -> None:
        f, lanes = self.base.f, self.base.f.target.lanes
        value = value.convert("zext", "i8") if value.kind == "i1" else value
        if self.access.dtype == "bfloat16":  # The cast to it has rounded.
            value = (value.convert("bitcast", "i32") >> 16).convert("trunc", "i16")
        if self.access.lanes is Lanes.SAME:  # The axis has one element.
            f.store(self.pointer, f.value(value.kind, 0, f"extractelement {value}, i32 0") if value.lanes else value)
        elif self.access.lanes is Lanes.DENSE:
            f.store(self.pointer, f.spread(value, lanes), mask)
        else:
            f.store(self.pointer.at(self._lane_offsets(lanes), self.kind), f.spread(value, lanes), mask)


class Frame:
    """One call of a kernel. Arguments are read in the order in which the launcher lists them."""

    def __init__(self, f: Function) -> None:
        self.f = f
        self._arguments, self._bases, self.task, self.thread = f.parameters
        self._position = 0
        self.status = Variable(f.constant(0, "i32"))

    def integer(self) -> Val:
        self._position += 1
        return self.f.load(self._arguments.at(self._position - 1, "i64"), "i64")

    def integers(self, count: int) -> list[Val]:
        return [self.integer() for _ in range(count)]

    def routine(self) -> Val:
        return self.integer().convert("inttoptr", "ptr")

    def pointer(self) -> Val:
        return self.f.load(self._bases.at(self.integer(), "ptr"), "ptr").at(self.integer())

    def rest(self) -> Val:
        """The address of the remaining arguments."""
        return self._arguments.at(self._position, "i64")

    def inner_kernels(self, count: int) -> list[Callable[[Val], None]]:
        """For each command of `CpuCommands.as_arguments`, a function that runs one of its tasks."""
        entries = [(self.routine(), self.integer()) for _ in range(count)]
        arguments = self.rest()

        def run(kernel: Val, start: Val, task: Val) -> None:
            status = self.f.call(kernel, "i32", 0, arguments.at(start, "i64"), self._bases, task, self.thread)
            self.status.set(self.status.get() | status)

        return [functools.partial(run, *entry) for entry in entries]

    def cursors(self, accesses: Sequence[Access], rank: int) -> list[Cursor]:
        return [Cursor(access, self.pointer(), tuple(self.integers(rank)), self.f.constant(0)) for access in accesses]

    def report(self, condition: Val, status: Status, mask: Val | None = None) -> None:
        """End the run after this command if `condition` holds in any active lane."""
        condition = self.f.any(condition & mask if mask is not None and condition.lanes else condition)
        self.status.set(self.status.get() | condition.convert("zext", "i32") * int(status))

    def share(self, index: Val, per_task: Val, total: Val) -> tuple[Val, Val]:
        """The start and end of share number `index`."""
        start = index * per_task
        return start, self.f.at_most(start + per_task, total)

    def vectors(self, start: Operand, stop: Val, body: Callable[[Val, Val | None], None], ragged: bool = True) -> None:
        """Emit `body(position, mask)` for whole vectors and, if the range may be `ragged`, for a masked tail."""
        f, lanes = self.f, self.f.target.lanes
        whole = stop - (stop - start) % lanes if ragged else stop
        with f.loop(start, whole, lanes) as position:
            body(position, None)
        if ragged:
            with f.when(whole < stop):
                body(whole, f.first_lanes(stop - whole, lanes))

    def locate(self, cursors: Sequence[Cursor], index: Val, sizes: Sequence[Val], first_axis: int = 0) -> list[Cursor]:
        """The cursors at a flat index into the axes of `sizes`."""
        located = list(cursors)
        for axis in reversed(range(len(sizes))):
            position = index % sizes[axis] if axis else index
            index = index // sizes[axis] if axis else index
            located = [cursor.along(first_axis + axis, position) for cursor in located]
        return located

    @contextlib.contextmanager
    def walk(
        self, cursors: Sequence[Cursor], start: Val, stop: Val, sizes: Sequence[Val], first_axis: int = 0
    ) -> Iterator[tuple[Val, list[Cursor]]]:
        """Loop over a range of flat indices, with a division only where the innermost axis starts over."""
        f = self.f
        if len(sizes) < 2:
            with f.loop(start, stop) as index:
                yield index, self.locate(cursors, index, sizes, first_axis)
            return
        with f.loop(start // sizes[-1], (stop + sizes[-1] - 1) // sizes[-1]) as line:
            origin = line * sizes[-1]
            outer = self.locate(cursors, line, sizes[:-1], first_axis)
            with f.loop(f.at_least(start - origin, 0), f.at_most(stop - origin, sizes[-1])) as position:
                yield origin + position, [cursor.along(first_axis + len(sizes) - 1, position) for cursor in outer]


class Kernel(Routine):
    """A routine that runs one task of a command."""

    returns, parameters = "i32", ("ptr", "ptr", "i64", "i64")

    @abstractmethod
    def run_task(self, frame: Frame) -> None: ...

    def emit(self, f: Function) -> None:
        frame = Frame(f)
        self.run_task(frame)
        f.finish(frame.status.get())


_SMALLEST_TASK = 8192
_TASKS_A_THREAD = 4


def divide_work(units: Dim, elements_a_unit: Dim, threads: int) -> tuple[Dim, Dim]:
    """The number of tasks, and the units in each. A task that is too small costs more to hand over than to do."""
    wanted = smaller(units * elements_a_unit // _SMALLEST_TASK + 1, _TASKS_A_THREAD * threads) if threads > 1 else 1
    per_task = larger(ceil_div(units, wanted), 1)
    return ceil_div(units, per_task), per_task
