"""Times refrt beside onnxruntime and OpenVINO, and prints the tables of docs/performance.md.

    python tools/export_models.py FOLDER    # once, where torch is installed
    python tools/benchmark.py FOLDER
    python tools/benchmark.py FOLDER --table verdicts

It exits with 1 if a result is wrong. Run nothing else meanwhile. Only the judge can tell whether the deployed models'
results are right, and it takes minutes for each, so its verdicts are printed only on request.
"""

import argparse
import functools
import importlib.util
import itertools
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import check_models
import models
import numpy as np
import workloads
from machine_limits import Limits
from whole_processes import Scripts

import refrt
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.bench import Engine, distances, measure
from refrt_conformance.diff import examine
from refrt_conformance.distance import relative_error

ONNXRUNTIME = Engine("onnxruntime")
MAX_ERROR = 1e-4
ROUNDS, SECONDS = 3, 0.6
TABLES = ("steady_state", "deployed", "changing_shapes", "start_up", "memory", "reference_alone")


class Benchmark:
    """Each table is a method that prints it."""

    def __init__(self, folder, threads, target, scratch):
        self.folder, self.threads, self.target, self.scripts = folder, threads, target, Scripts(scratch)
        self.refrt = Engine("refrt", {"providers": [("jit", {"target": target})]} if target else {})
        self.is_right = True

    @functools.cached_property
    def limits(self):
        limits = Limits(self.threads, self.target)
        print(f"\n{limits}")
        return limits

    def timings(self, workload, *peers):
        engines = [self.refrt, *peers]
        return measure(workload.path, [workload.feeds], engines, threads=self.threads, rounds=ROUNDS, seconds=SECONDS)

    def steady_state(self):
        peers, limits = [ONNXRUNTIME] + [Engine("openvino")] * bool(importlib.util.find_spec("openvino")), self.limits
        header(
            "Model",
            "refrt",
            *(peer.name for peer in peers),
            "Floor",
            "Over onnxruntime",
            "Over the faster peer",
            "Error",
        )
        ratios = []
        for workload in workloads.networks(self.folder):
            name, path, feeds = workload
            ours, *theirs = self.timings(workload, *peers)
            ratios.append([ours.median / theirs[0].median, ours.median / min(peer.median for peer in theirs)])
            if "quantized" in name:  # It amplifies any rounding, so tools/check_models.py judges it.
                error = f"{max(distances(ours, theirs[0]).values()):.0e} from onnxruntime"
            else:
                distance = error_against_float64(path, feeds, ours.outputs[0])
                error = f"{distance:.0e}"
                self.is_right &= bool(distance <= MAX_ERROR)
            times = (*(timing.median for timing in (ours, *theirs)), limits.floor(path, feeds))
            row(name, *map(duration, times), *(f"{ratio:.2f}" for ratio in ratios[-1]), error)
        row("Geometric mean", *[""] * (len(peers) + 2), *map(mean, zip(*ratios, strict=True)), "")

    def deployed(self):
        limits, ratios = self.limits, []
        header("Model", "refrt", "onnxruntime", "Floor", "Over onnxruntime", "Distance from it")
        for workload in workloads.deployed(self.folder):
            ours, theirs = self.timings(workload, ONNXRUNTIME)
            ratios.append(ours.median / theirs.median)
            times = ours.median, theirs.median, limits.floor(workload.path, workload.feeds)
            distance = max(distances(ours, theirs).values())
            row(workload.name, *map(duration, times), f"{ratios[-1]:.2f}", f"{distance:.0e}")
        row("Geometric mean", "", "", "", mean(ratios), "")

    def verdicts(self):
        """On the deployed models, whose rounding no fixed tolerance fits."""
        backend = f"refrt:jit?target={self.target}" if self.target else "refrt"
        header("Model", "The judge's verdict")
        for name, path, feeds in workloads.deployed(self.folder):
            verdict = examine.diff(Trial(path, [feeds]), [backend], timeout=600, shrink_seconds=0).verdict
            self.is_right &= verdict in check_models.RIGHT
            row(name, verdict)

    def changing_shapes(self):
        """Each pass is a new process's first, so that every shape is new to the engine."""
        sentences = [models.minilm_feeds(1, length) for length in np.random.default_rng(0).integers(8, 129, 200)]
        decoder, engines = self.folder / "distilgpt2.onnx", [self.refrt, ONNXRUNTIME]
        header("Workload", "refrt", "onnxruntime", "Ratio")
        for name, path, feeds in (
            ("MiniLM, 200 sentences of 8 to 128 tokens", models.minilm(), sentences),
            ("distilgpt2, 100 steps with a growing cache", decoder, workloads.decode_feeds(decoder, range(8, 108))),
        ):
            ours, theirs = measure(path, feeds, engines, threads=self.threads, rounds=1, passes=1)
            self.is_right &= max(distances(ours, theirs).values()) <= MAX_ERROR
            row(name, *compared(ours.first_pass, theirs.first_pass, duration))

    def start_up(self):
        scripts, small = self.scripts, workloads.small()
        header("Whole process", "onnxruntime", "refrt, warm cache", "Ratio", "refrt, empty cache", "Ratio")

        def script(workload, engine=self.refrt):
            return scripts.run(engine, workload, self.threads).seconds

        def command(workload):
            target = ["--provider", "jit", "--option", f"target={self.target}"] if self.target else []
            return scripts.python("-m", "refrt", "run", workload.path, "--threads", self.threads, *target)[0]

        scripted = [(each.name, each, script) for each in (small, workloads.resnet50(self.folder), workloads.minilm())]
        for name, workload, start in [*scripted, ("`refrt run` on the digit reader", small, command)]:
            rounds = []
            for _ in range(1 + ROUNDS):  # The first one writes the bytecode, and brings the files into memory.
                scripts.empty_cache()
                rounds.append([start(workload), start(workload), script(workload, ONNXRUNTIME)])
            empty, warm, theirs = np.median(rounds[1:], axis=0)
            row(
                name, duration(theirs), duration(warm), f"{warm / theirs:.1f}", duration(empty), f"{empty / theirs:.1f}"
            )

    def memory(self):
        """onnxruntime's threads do not survive a fork, so a worker has one."""
        engines, run = (self.refrt, ONNXRUNTIME), self.scripts.run
        header("Model", "Peak: refrt", "onnxruntime", "Ratio", "A forked worker: refrt", "onnxruntime")
        for workload in itertools.chain(workloads.networks(self.folder), workloads.deployed(self.folder)):
            run(self.refrt, workload, self.threads)  # It fills the disk cache.
            peaks = (run(engine, workload, self.threads, runs=2).memory for engine in engines)
            workers = (run(engine, workload, 1, runs=2, forks=True).memory for engine in engines)
            row(workload.name, *compared(*peaks, size), *map(size, workers))

    def reference_alone(self):
        from onnx.reference import ReferenceEvaluator

        header("Model", "refrt on `reference`", "onnx.reference", "Ratio")
        for name, path, feeds in (workloads.resnet50(self.folder), workloads.minilm()):
            session = refrt.load(path, providers=["reference"], threads=self.threads)
            calls = (
                functools.partial(session.run, feeds),
                functools.partial(ReferenceEvaluator(str(path)).run, None, feeds),
            )
            rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(ROUNDS)]
            row(name, *compared(*np.median(rounds, axis=0), duration))


def error_against_float64(path, feeds, outputs):
    exact = refrt.load(path, precision="float64").run(feeds)
    return max(relative_error(outputs[name], value) for name, value in exact.items())


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def compared(ours, theirs, spell):
    return spell(ours), spell(theirs), f"{ours / theirs:.2f}"


def mean(ratios):
    return f"**{statistics.geometric_mean(ratios):.2f}**"


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def size(count):
    return f"{count / 2**20:,.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where tools/export_models.py has written its models")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", help="the JIT's instruction set, such as avx2; the peers keep their best one")
    parser.add_argument("--table", choices=(*TABLES, "verdicts"), action="append", help="print only this table")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(arguments.folder, arguments.threads, arguments.target, Path(scratch))
        for name in arguments.table or TABLES:
            getattr(benchmark, name)()
    return 0 if benchmark.is_right else 1


if __name__ == "__main__":
    sys.exit(main())
