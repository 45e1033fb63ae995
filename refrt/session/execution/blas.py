"""Bounds the threads of NumPy's BLAS while a reference kernel runs, and gives the process its own setting back."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from refrt import _forks
from refrt.ops.registry import may_use_blas
from refrt.passes.nodes import Semantics
from refrt.providers.context import RunContext
from refrt.providers.protocol import Destination, Partition, Program
from refrt.values.arrays import Value

_SMALL = 512  # Operands with no more elements than this make no product that BLAS would share among threads.


class _Bounds:
    """BLAS has one setting for the process, so while blocks overlap, the lowest bound holds for all of them."""

    def __init__(self) -> None:
        self._lock = _forks.Exclusive()
        self._asked: list[tuple[int, int]] = []
        """The thread and the bound of each block."""
        self._own_settings: list[tuple[Any, int]] = []
        _forks.renewed(self)

    @contextlib.contextmanager
    def at_most(self, threads: int) -> Iterator[None]:
        request = threading.get_ident(), threads
        with self._lock:
            if not self._asked:
                self._own_settings = [(library, library.get_num_threads() or 1) for library in _libraries()]
            self._asked.append(request)
            self._apply()
        try:
            yield
        finally:
            with self._lock:
                self._asked.remove(request)
                self._apply()

    def _apply(self) -> None:
        for library, own in self._own_settings:
            if own > 1:
                library.set_num_threads(min([own, *(bound for _, bound in self._asked)]))

    def _after_fork(self) -> None:
        if self._asked:
            self._asked = [request for request in self._asked if request[0] == threading.get_ident()]
            self._apply()


_bounds = _Bounds()


@functools.cache
def _libraries() -> list[Any]:
    return list(_forks.imported("threadpoolctl").ThreadpoolController().select(user_api="blas").lib_controllers)


def bound_threads(program: Program, partition: Partition, semantics: Semantics, threads: int) -> Program:
    """A reference program that keeps to `threads`."""
    (node,) = partition.nodes
    found = semantics.lookup(node)
    if found is not None and not may_use_blas(found[0]):
        return program
    weights = sum(value.const_value.size for value in node.inputs if value and value.const_value is not None)
    # Other domains keep their weights in attributes.
    return _Bounded(program, threads, -1 if node.domain else _SMALL - weights)


class _Bounded(Program):
    def __init__(self, program: Program, threads: int, small: int) -> None:
        self._program, self._threads, self._small = program, threads, small

    def run(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Sequence[Value]:
        if sum([getattr(x, "size", _SMALL) for x in inputs]) <= self._small:
            return self._program.run(inputs, context, out)
        with _bounds.at_most(self._threads):
            return self._program.run(inputs, context, out)
