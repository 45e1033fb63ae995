"""The commands that a back end lists while a trace is scheduled."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from refrt.compiler.ir.sizes import Dim, Shape, Size, product, same
from refrt.compiler.ir.views import Buffer, View, dense_strides
from refrt.values.dtypes import DType


class Code:
    """Something that a back end can launch. What it holds is the back end's own affair."""


Argument = int | Size | View | Code
"""A view stands for its address."""


@dataclass(frozen=True)
class Command:
    kernel: Code
    tasks: Dim
    arguments: Sequence[Argument]
    label: tuple[str, str]
    """The name and operator of the node that it is counted for."""

    @property
    def buffers(self) -> list[Buffer]:
        return [a.buffer for a in self.arguments if isinstance(a, View) and a.buffer is not None]


class CommandList:
    """What a kernel's launcher needs: memory, and a place for its command."""

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.label = ("", "")
        self._wanted: Dim = 1

    @contextlib.contextmanager
    def only_if(self, wanted: Dim) -> Iterator[None]:
        """In runs where `wanted` is 0 rather than 1, the block's commands have no tasks and its buffers no size."""
        self._wanted = wanted
        yield
        self._wanted = 1

    def allocate(self, dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> View:
        return View(Buffer(product(shape) * dtype.itemsize * self._wanted), dtype, shape, dense_strides(shape, order))

    def launch(self, kernel: Code, tasks: Dim, arguments: Sequence[Argument]) -> None:
        if not same(self._wanted, 0):
            self.commands.append(Command(kernel, tasks * self._wanted, arguments, self.label))
