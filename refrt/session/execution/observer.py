"""Watches the steps of one run, bodies included: times them, counts their memory, and collects fetched values."""

import contextlib
import time
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from refrt import _forks, limits
from refrt.model import graphs
from refrt.providers.context import MemoryBudget, RunContext
from refrt.session.execution.plan import Step
from refrt.session.profile import Profile, record_node
from refrt.values.arrays import Value
from refrt.values.memory import byte_size, owner

_BROADCASTING = frozenset(
    {"Add", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Max", "Mean", "Min", "Mod", "Mul", "Pow"}
    | {"And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Or", "Sub", "Sum", "Where", "Xor"}
)


class Observer:
    def __init__(self, profile: Profile | None, budget: MemoryBudget) -> None:
        self.fetched: dict[str, list[Value]] = defaultdict(list)
        """Each value that a body has produced under a name that the caller asked for."""
        self._profile, self._budget = profile, budget
        self._counted: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._nested = 0
        """The nanoseconds that the running step has spent in the steps of its bodies."""
        if budget.limit is not None:
            _forks.renewed(self)

    def _after_fork(self) -> None:
        self.close()

    def run(self, step: Step, inputs: Sequence[Value], context: RunContext) -> Sequence[Value]:
        if self._budget.limit is None:
            return self._timed(step, inputs, context)
        with limits.tensor_size_cap(self._budget.limit - self._budget.used):
            _check_broadcast(step, inputs)
            results = self._timed(step, inputs, context)
        borrowed = {id(_storage(value)) for value in inputs}
        for result in results:
            self._count(result, borrowed)
        return results

    def close(self) -> None:
        """What is still alive now belongs to the caller."""
        for key in list(self._counted):
            self._forget(key)

    def _count(self, value: Value, borrowed: set[int]) -> None:
        """Hold a new tensor's size against the budget for as long as it lives. Weights and feeds are read-only."""
        if not hasattr(value, "shape") or (isinstance(value, np.ndarray) and not value.flags.writeable):
            return
        storage = _storage(value)
        key, size = id(storage), byte_size(storage)
        if key in borrowed or key in self._counted:
            return
        self._budget.reserve(size)
        try:
            self._counted[key] = weakref.ref(storage, lambda _: self._forget(key)), size
        except TypeError:  # Its end cannot be seen, so it counts only for this moment.
            self._budget.release(size)

    def _forget(self, key: int) -> None:
        if entry := self._counted.pop(key, None):
            self._budget.release(entry[1])

    def _timed(self, step: Step, inputs: Sequence[Value], context: RunContext) -> Sequence[Value]:
        if (profile := self._profile) is None:
            return step.program.run(inputs, context)
        kernels = 0

        def on_kernel(node: str, operator: str, start: int, end: int) -> None:
            nonlocal kernels
            kernels += 1
            record_node(profile, node, operator, step.provider.name, start, end)

        outer = context.on_kernel, self._nested
        context.on_kernel, self._nested = on_kernel, 0
        start = time.perf_counter_ns()
        try:
            results = step.program.run(inputs, context)
            if context.stream is not None:
                context.stream.flush()  # Or its work would count for whichever step waits next.
        finally:
            end = time.perf_counter_ns()
            if not kernels:
                record_node(profile, *_label(step), step.provider.name, start, end, self._nested)
            context.on_kernel, self._nested = outer[0], outer[1] + end - start
        return results


def _check_broadcast(step: Step, inputs: Sequence[Value]) -> None:
    """Refuse a broadcast before NumPy allocates it: its kernels are too hot to ask about sizes themselves."""
    if step.partition is None or len(step.nodes) > 1 or step.nodes[0].op_type not in _BROADCASTING:
        return
    (node,) = step.nodes
    shapes = [getattr(x, "shape", ()) for x in inputs[: len(step.partition.inputs)]]
    shapes += [v.const_value.shape.numpy() for v in node.inputs if v is not None and v.const_value is not None]
    dtype = graphs.dtype_of(node.outputs[0])
    with contextlib.suppress(ValueError):  # The kernel reports shapes that do not fit.
        limits.check_tensor_size(np.broadcast_shapes(*shapes), 1 if dtype is None else dtype.itemsize)


def _storage(value: Value) -> Any:
    if isinstance(value, np.ndarray):
        return owner(value)
    base = getattr(value, "base", None)
    return value if base is None else base


def _label(step: Step) -> tuple[str, str]:
    if step.direction is not None:
        return "(transfer)", step.direction
    first, *others = step.nodes
    return graphs.node_name(first), graphs.operator_name(first) + (f" and {len(others)} more" if others else "")
