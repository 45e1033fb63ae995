"""Checks that time grows linearly with nodes and iterations, and that memory stays flat. Exits 1 if not.

Each figure is the processor time for ten times the work, over the time for the small size: 10 is linear.
The two sizes take turns, so that a drift in the machine's speed falls on both. The median of three rounds counts.
"""

import argparse
import gc
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnx

import refrt
from refrt._samples import digits

PROVIDERS = {"reference": ["reference"], "default": None}
MAX_RATIO = 16
MAX_GROWTH = 16 << 20
X = np.ones((4, 8), np.float32)


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}').SerializeToString()


def chain(nodes):
    """Small residual layers, with the constants, identities and shape arithmetic that exporters write."""
    layer = """k{i} = Constant <value_float = 0.5> () c{i} = Neg(k{i}) p{i} = MatMul(v{i}, w) a{i} = Mul(p{i}, c{i})
        t{i} = Tanh(a{i}) s{i} = Shape(v{i}) r{i} = Reshape(t{i}, s{i}) b{i} = Add(r{i}, v{i}) n{i} = Softmax(b{i})
        v{j} = Identity(n{i})"""
    count, weight = nodes // 10, ", ".join(["0.1"] * 64)
    body = "\n".join(layer.format(i=i, j=i + 1) for i in range(count))
    return parse(f"g (float[n, 8] x) => (v{count}) <float[8, 8] w = {{{weight}}}> {{ v0 = Relu(x) {body} }}")


def fan(nodes):
    """One value that every node reads, and one node that reads them all."""
    branch = "k{i} = Constant <value_floats = [{i}.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]> () v{i} = Mul(x, k{i})"
    body = "\n".join(branch.format(i=i) for i in range(nodes // 2))
    return parse(f"g (float[n, 8] x) => (y) {{ {body} y = Sum({', '.join(f'v{i}' for i in range(nodes // 2))}) }}")


def wide(nodes):
    """Constants that are outputs, and one Concat whose inputs the passes replace one by one."""
    count = nodes // 3
    branch = "k{i} = Constant <value_float = {i}.0> () y{i} = Neg(k{i}) v{i} = Identity(x)"
    body = "\n".join(branch.format(i=i) for i in range(count))
    outputs, parts = (", ".join(f"{letter}{i}" for i in range(count)) for letter in "yv")
    return parse(f"g (float[n, 8] x) => (z, {outputs}) {{ {body} z = Concat <axis = 0> ({parts}) }}")


def joined(nodes):
    """Each Concat adds an input whose length has a name of its own."""
    inputs = ", ".join(f"float[n{i}, 8] v{i}" for i in range(nodes))
    body = "\n".join(f"c{i + 1} = Concat <axis = 0> (c{i}, v{i})" for i in range(nodes))
    return parse(f"g (float[n, 8] c0, {inputs}) => (c{nodes}) {{ {body} }}")


def loop(iterations):
    """It carries a value, stacks a scan output and appends to a sequence."""
    return parse(f"""g (float[n, 8] x) => (y, list, stack) <int64 n = {{{iterations}}}> {{
        empty = SequenceEmpty()
        y, list, stack = Loop <body = b (int64 i, bool c, v, s) => (bool c, w, t, a) {{
            a = Tanh(v) w = Add(a, x) t = SequenceInsert(s, w) }}> (n, "", x, empty) }}""")


def timed(work):
    gc.collect()
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def phases(model, providers):
    load, session = timed(lambda: refrt.load(model, providers=providers, threads=1))
    feeds = {meta.name: X for meta in session.inputs}
    first, _ = timed(lambda: session.run(feeds))
    return {"load": load, "first run": first, "run": min(timed(lambda: session.run(feeds))[0] for _ in range(3))}


def one_round(small, large, providers):
    """Each phase's time for the large model, and its ratio to the mean of small ones before and after."""
    first, second, long, third, fourth = (phases(model, providers) for model in (small, small, large, small, small))
    short = {phase: statistics.mean(times[phase] for times in (first, second, third, fourth)) for phase in long}
    return long, {phase: long[phase] / short[phase] for phase in long}


def medians(rounds):
    return {phase: statistics.median(figures[phase] for figures in rounds) for phase in rounds[0]}


def grows_linearly(build, size, provider):
    phases(build(100), PROVIDERS[provider])  # Imports and compiled kernels are paid for once.
    small, large = build(size), build(10 * size)
    times, ratios = map(medians, zip(*(one_round(small, large, PROVIDERS[provider]) for _ in range(3)), strict=True))
    shown = ", ".join(f"{phase} {times[phase]:.3g} s (x{ratio:.1f})" for phase, ratio in ratios.items())
    print(f"{build.__name__} of {size:,} to {10 * size:,} on {provider}: {shown}", flush=True)
    return max(ratios.values()) <= MAX_RATIO


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def stays_flat(runs, provider):
    """The first tenth of the runs fills the caches. The sizes of the first model hardly ever repeat."""
    graph = "g (float[a, b] x) => (y) { t = Transpose(x) p = MatMul(x, t) s = Softmax(p) y = ReduceSum(s) }"
    sessions = [refrt.load(model, providers=PROVIDERS[provider], threads=1) for model in (parse(graph), digits.MODEL)]
    random, values = np.random.default_rng(0), np.ones(50 * 2000, np.float32)
    for number in range(runs):
        if number == runs // 10:
            before = resident_bytes()
        rows, columns = random.integers(1, [50, 2000])
        sessions[0].run({"x": values[: rows * columns].reshape(rows, columns)})
        if number % 10 == 0:
            sessions[1].run({"pixels": values[: rows * 64].reshape(rows, 1, 8, 8)})
    growth = resident_bytes() - before
    print(f"{runs:,} runs over changing shapes on {provider}: memory grew by {growth / 1e6:.1f} MB", flush=True)
    return growth <= MAX_GROWTH


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000, help="the small graphs' size; 0 leaves them out")
    parser.add_argument("--iterations", type=int, default=1000, help="the short loop's length; 0 leaves it out")
    parser.add_argument("--runs", type=int, default=100_000, help="0 leaves out the check of memory, which needs Linux")
    parser.add_argument("--provider", choices=PROVIDERS, help="by default, both")
    arguments = parser.parse_args()
    sizes = dict.fromkeys([chain, fan, wide], arguments.nodes) | {loop: arguments.iterations}
    verdicts = []
    for provider in [arguments.provider] if arguments.provider else PROVIDERS:
        verdicts += [stays_flat(arguments.runs, provider)] if arguments.runs else []
        verdicts += [grows_linearly(build, size, provider) for build, size in sizes.items() if size]
        if arguments.nodes and provider != "reference":  # Node by node, each result is longer than the one before.
            verdicts += [grows_linearly(joined, arguments.nodes // 10, provider)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
