"""The least time that a model can take on this machine: its arithmetic or its weights, over the measured limits."""

import math
import timeit
from dataclasses import dataclass
from unittest import mock

import numpy as np

import refrt
from refrt.ops.kernel import Kernel
from refrt.providers.jit.codegen import compiler
from refrt.providers.jit.codegen.builder import Variable
from refrt.providers.jit.codegen.target import choose_target
from refrt.providers.jit.kernels import frame
from refrt.providers.jit.kernels.micro import add_byte_products
from refrt.providers.jit.runner import runner_for

CHAINS, STEPS = 12, 2_000_000  # Enough chains to keep two units busy despite their latency.
SHARE = 160 << 20  # The bytes that one thread reads: more than its caches hold.

MULTIPLY_ADDS = {
    **dict.fromkeys(("MatMul", "MatMulInteger", "MatMulNBits"), lambda a, b, y: y.size * a.shape[-1]),
    "Gemm": lambda a, b, y: y.size * a.size // len(y),
    "Conv": lambda x, w, y: y.size * math.prod(w.shape[1:]),
    "ConvTranspose": lambda x, w, y: x.size * math.prod(w.shape[1:]),
}


@dataclass(frozen=True)
class MultiplyAdds(frame.Kernel):
    """Nothing but independent chains of fused multiply-adds, in registers."""

    def run_task(self, call):
        f, result = call.f, call.pointer()
        factor = f.load(result, "float", f.target.lanes)
        totals = [Variable(factor + index) for index in range(CHAINS)]
        with f.loop(0, STEPS):
            for total in totals:
                total.set(f.math("fma", factor, factor, total.get()))
        f.store(result.at(call.task * 64 + 64), sum(total.get() for total in totals))


@dataclass(frozen=True)
class ByteProducts(frame.Kernel):
    """The same with dot products of bytes. Without VNNI it is the instruction that may saturate, which none beats."""

    def run_task(self, call):
        f, result = call.f, call.pointer()
        lanes = f.target.lanes
        sums = ("i32", lanes) if f.target.byte_dot else ("i16", 2 * lanes)
        factor = f.load(result, "i8", 4 * lanes)
        totals = [Variable(f.load(result, *sums) + index) for index in range(CHAINS)]
        with f.loop(0, STEPS):
            for total in totals:  # Each product reads its total, lest the compiler take it out of the loop.
                total.set(add_byte_products(total.get(), total.get().reinterpret("i8", 4 * lanes), factor))
        f.store(result.at(call.task * 64 + 64), sum(total.get() for total in totals))


@dataclass(frozen=True)
class Reads(frame.Kernel):
    """Touches each line of the task's share of memory, and fetches well ahead."""

    def run_task(self, call):
        f = call.f
        start, total = call.pointer().at(call.task * SHARE), Variable(f.constant(0))
        with f.loop(0, SHARE, 64) as offset:
            f.prefetch(start.at(offset + 4096), level=2)
            total.set(total.get() | f.load(start.at(offset), "i64"))
        f.store(start, total.get())


class Limits:
    """Measured on `threads` threads with the JIT's `target`, in multiply-adds and in bytes a second."""

    def __init__(self, threads, target=None):
        self._threads, self._target = threads, choose_target(target)
        lanes, totals = self._target.lanes, np.zeros(16 * (threads + 1), np.float32)
        self.in_floats = self.in_bytes = lanes * CHAINS * STEPS * self._tasks_a_second(MultiplyAdds(), totals)
        if self._target.is_x86:
            self.in_bytes = 4 * lanes * CHAINS * STEPS * self._tasks_a_second(ByteProducts(), totals)
        self.bandwidth = SHARE * self._tasks_a_second(Reads(), np.ones(threads * SHARE, np.uint8))

    def _tasks_a_second(self, kernel, array):
        command = np.array([compiler.link(kernel, self._target)[1], self._threads, 2, 1, 0], np.int64)
        runner = runner_for(self._target, self._threads)
        times = timeit.repeat(lambda: runner.run(command.ctypes.data, 1, (array,)), number=1, repeat=30)
        return self._threads / min(times)

    def floor(self, path, feeds):
        """In seconds."""
        work = work_of(path, feeds)
        return max(work.in_floats / self.in_floats + work.in_bytes / self.in_bytes, work.weights / self.bandwidth)

    def __str__(self):
        return (
            f"Limits of {self._target.name} on {self._threads} threads: {2 * self.in_floats / 1e9:.0f} GFLOP/s, "
            f"{2 * self.in_bytes / 1e9:.0f} billion operations on bytes a second, {self.bandwidth / 1e9:.0f} GB/s."
        )


@dataclass
class Work:
    """A run's multiply-adds, and the bytes of their second operands. A comparison in a tree counts as one."""

    in_floats: int = 0
    in_bytes: int = 0
    weights: int = 0
    is_qdq: bool = False

    def count(self, kernel, inputs, y):
        name, (a, b, *_) = kernel.operator.name, (*inputs, None, None)
        self.is_qdq |= name == "QuantizeLinear"
        if name == "TreeEnsembleRegressor":
            self.in_floats += comparisons(kernel.attributes, a)
        elif name == "GroupQueryAttention":  # Each query meets the keys and the values up to its own.
            cached = inputs[3].shape[2]
            self.in_floats += y.size * (2 * cached + y.shape[1] + 1)
            self.weights += 2 * inputs[3].nbytes
        elif name in MULTIPLY_ADDS:
            if self.is_qdq or name == "MatMulInteger" or kernel.attributes.get("accuracy_level") == 4:
                self.in_bytes += MULTIPLY_ADDS[name](a, b, y)
                self.weights += b.size + (inputs[2].nbytes if name == "MatMulNBits" else 0)
            else:
                self.in_floats += MULTIPLY_ADDS[name](a, b, y)
                self.weights += b.nbytes


def work_of(path, feeds):
    """Counted as the reference kernels do it."""
    work, call, session = Work(), Kernel.__call__, refrt.load(path, providers=["reference"])

    def counted(kernel, *inputs, **bodies):
        results = call(kernel, *inputs, **bodies)
        work.count(kernel, inputs, results[0])
        return results

    with session, mock.patch.object(Kernel, "__call__", counted):
        session.run(feeds)
    return work


def comparisons(attributes, x):
    """On the rows' ways to their leaves, in trees as LightGBM's are exported: nodes in order, and all BRANCH_LEQ."""
    names = ("nodeids", "featureids", "values", "truenodeids", "falsenodeids", "modes")
    ids, features, thresholds, below, above, modes = (np.array(attributes[f"nodes_{name}"]) for name in names)
    roots, branches = np.flatnonzero(ids == 0), modes != "LEAF"
    rows, nodes, total = np.repeat(np.arange(len(x)), len(roots)), np.tile(roots, len(x)), 0
    while len(nodes):
        rows, nodes = rows[branches[nodes]], nodes[branches[nodes]]
        total += len(nodes)
        nodes += np.where(x[rows, features[nodes]] <= thresholds[nodes], below[nodes], above[nodes]) - ids[nodes]
    return total
