"""The least time that a model can take on this machine: its arithmetic or its weights, over the measured limits."""

import math
import timeit
from dataclasses import dataclass

import numpy as np

import refrt
from refrt.ops.kernel import Kernel
from refrt.providers.jit.codegen import compiler
from refrt.providers.jit.codegen.builder import Variable
from refrt.providers.jit.codegen.target import choose_target
from refrt.providers.jit.kernels import frame
from refrt.providers.jit.runner import runner_for

CHAINS, STEPS = 12, 2_000_000  # Enough chains to keep two units busy despite their latency.
SHARE = 160 << 20  # The bytes that one thread reads: more than its caches hold.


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
class Reads(frame.Kernel):
    """Touches each line of the task's share of memory, and fetches well ahead."""

    def run_task(self, call):
        f = call.f
        start, total = call.pointer().at(call.task * SHARE), Variable(f.constant(0))
        with f.loop(0, SHARE, 64) as offset:
            f.prefetch(start.at(offset + 4096), level=2)
            total.set(total.get() | f.load(start.at(offset), "i64"))
        f.store(start, total.get())


def best_seconds(kernel, threads, array):
    """Of one task for each thread."""
    target = choose_target(None)
    command = np.array([compiler.link(kernel, target)[1], threads, 2, 1, 0], np.int64)
    runner = runner_for(target, threads)
    return min(timeit.repeat(lambda: runner.run(command.ctypes.data, 1, (array,)), number=1, repeat=30))


def peak_flops(threads):
    seconds = best_seconds(MultiplyAdds(), threads, np.zeros(16 * (threads + 1), np.float32))
    return 2 * choose_target(None).lanes * CHAINS * STEPS * threads / seconds


def peak_bandwidth(threads):
    """In bytes a second."""
    return threads * SHARE / best_seconds(Reads(), threads, np.ones(threads * SHARE, np.uint8))


def work_of(path, feeds):
    """The floating-point operations of a run's products and convolutions, and the bytes of their second operands."""
    totals, operators = [0, 0], refrt.OperatorRegistry()

    def count(name, inner_size):
        def counted(a, b, *rest, **attributes):
            (y,) = Kernel("", name, 21, attributes)(a, b, *rest)
            totals[0] += 2 * y.size * inner_size(a, b, y)
            totals[1] += b.nbytes
            return y

        return counted

    convolve = count("Conv", lambda x, w, y: math.prod(w.shape[1:]))
    gemm = count("Gemm", lambda a, b, y: a.size // len(y))
    operators.op("MatMul")(count("MatMul", lambda a, b, y: a.shape[-1]))

    @operators.op("Gemm")
    def counted_gemm(a, b, c=None, *, alpha, beta, transA, transB):
        return gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)

    @operators.op("Conv")
    def counted_conv(x, w, b=None, *, auto_pad, dilations, group, kernel_shape, pads, strides):
        return convolve(x, w, b, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)

    refrt.load(path, providers=["reference"], operators=operators).run(feeds)
    return totals
