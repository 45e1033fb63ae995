"""Bounds the threads of NumPy's BLAS while a reference kernel runs, and gives the process its own setting back."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from refrt.passes.nodes import Semantics
from refrt.providers.context import RunContext
from refrt.providers.protocol import Destination, Partition, Program
from refrt.values.arrays import Value

_FAMILIES_WITHOUT_PRODUCTS = frozenset(
    f"refrt.ops.{name}"
    for name in ("activations", "cast", "control_flow", "elementwise", "indexing", "logic", "sequences", "shape")
)
_SMALL = 512  # Operands with no more elements than this make no product that BLAS would share among threads.

_lock = threading.Lock()
_bounds: list[int] = []
_own_settings: list[int] = []


@functools.cache
def _libraries() -> list[Any]:
    import threadpoolctl

    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


@contextlib.contextmanager
def _bounded(threads: int) -> Iterator[None]:
    """BLAS has one setting for the process, so while blocks overlap, the lowest bound holds for all of them."""
    with _lock:
        if not _bounds:
            _own_settings[:] = [library.get_num_threads() or 1 for library in _libraries()]
        _bounds.append(threads)
        _apply()
    try:
        yield
    finally:
        with _lock:
            _bounds.remove(threads)
            _apply()


def _apply() -> None:
    for library, own in zip(_libraries(), _own_settings, strict=True):
        if own > 1:
            library.set_num_threads(min([own, *_bounds]))


def bound_threads(program: Program, partition: Partition, semantics: Semantics, threads: int) -> Program:
    """A reference program that keeps to `threads`."""
    (node,) = partition.nodes
    found = semantics.lookup(node)
    if found is not None and getattr(found[0].function, "__module__", None) in _FAMILIES_WITHOUT_PRODUCTS:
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
        with _bounded(self._threads):
            return self._program.run(inputs, context, out)
