"""Times refrt beside onnxruntime and OpenVINO, and prints the tables of docs/performance.md.

    python tools/export_models.py FOLDER    # once, where torch is installed
    python tools/benchmark.py FOLDER

It exits with 1 if a result is wrong. Run nothing else meanwhile.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path
from unittest import mock

import machine_limits
import models
import numpy as np

import refrt
from refrt._feeds import generate_feeds, interface
from refrt_conformance.bench import Engine, distances, measure
from refrt_conformance.distance import relative_error

REFRT, ONNXRUNTIME = Engine("refrt"), Engine("onnxruntime")
MAX_ERROR = 1e-4


def decode_feeds(path, cached_lengths):
    """One step of a decoder for each length of its cache."""
    inputs, _ = interface(path)
    caches = [meta.name for meta in inputs if len(meta.shape) == 4]
    content = np.random.default_rng(0).standard_normal((1, 12, max(cached_lengths), 64), np.float32)
    return [
        {
            "input_ids": np.array([[464]]),
            "attention_mask": np.ones((1, length + 1), np.int64),
            "position_ids": np.array([[length]]),
            **dict.fromkeys(caches, content[:, :, :length].copy()),
        }
        for length in cached_lengths
    ]


def the_six(folder):
    exported = {name: folder / f"{name}.onnx" for name in ("resnet50", "mobilenetv2", "whisper_encoder", "distilgpt2")}
    yield "ResNet-50, 224x224", exported["resnet50"], generate_feeds(exported["resnet50"])
    yield "MobileNetV2, 224x224", exported["mobilenetv2"], generate_feeds(exported["mobilenetv2"])
    yield "MiniLM-L6, 128 tokens", models.minilm(), models.minilm_feeds()
    yield "MiniLM-L6 quantized, 128 tokens", models.minilm_quantized(), models.minilm_feeds()
    yield "whisper-tiny encoder, 30 s", exported["whisper_encoder"], generate_feeds(exported["whisper_encoder"])
    yield "distilgpt2, one step, 64 cached", exported["distilgpt2"], decode_feeds(exported["distilgpt2"], [64])[0]


def error_against_float64(path, feeds, outputs):
    exact = refrt.load(path, precision="float64").run(feeds)
    return max(relative_error(outputs[name], value) for name, value in exact.items())


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def ms(seconds):
    return f"{1000 * seconds:.3g} ms" if seconds < 1 else f"{1000 * seconds:,.0f} ms"


def steady_state(folder, threads):
    engines = [REFRT, ONNXRUNTIME] + [Engine("openvino")] * bool(importlib.util.find_spec("openvino"))
    flops, bandwidth = machine_limits.peak_flops(threads), machine_limits.peak_bandwidth(threads)
    print(f"Limits on {threads} threads: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s.")
    header("Model", *(engine.name for engine in engines), "Floor", "Over onnxruntime", "Over the faster peer", "Error")
    ratios, right = [], True
    for name, path, feeds in the_six(folder):
        ours, *peers = measure(path, [feeds], engines, threads=threads)
        ratios.append([ours.median / peers[0].median, ours.median / min(peer.median for peer in peers)])
        if "quantized" in name:  # It amplifies any rounding, so tools/check_models.py judges it.
            floor, error = "", f"{max(distances(ours, peers[0]).values()):.0e} from onnxruntime"
        else:
            operations, size = machine_limits.work_of(path, feeds)
            distance = error_against_float64(path, feeds, ours.outputs[0])
            floor, error = ms(max(operations / flops, size / bandwidth)), f"{distance:.0e}"
            right &= bool(distance <= MAX_ERROR)
        row(name, *(ms(timing.median) for timing in (ours, *peers)), floor, *(f"{r:.2f}" for r in ratios[-1]), error)
    means = (f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*ratios, strict=True))
    row("Geometric mean", *[""] * (len(engines) + 1), *means, "")
    return right


def changing_shapes(folder, threads):
    """Each pass is a new process's first, so that every shape is new to the engine."""
    lengths = np.random.default_rng(0).integers(8, 129, 200)
    decoder = folder / "distilgpt2.onnx"
    workloads = {
        "MiniLM, 200 sentences of 8 to 128 tokens": (models.minilm(), [models.minilm_feeds(1, n) for n in lengths]),
        "distilgpt2, 100 steps with a growing cache": (decoder, decode_feeds(decoder, range(8, 108))),
    }
    header("Workload", "refrt", "onnxruntime", "Ratio")
    right = True
    for name, (path, workload) in workloads.items():
        totals = []
        for _ in range(3):
            ours, theirs = measure(path, workload, [REFRT, ONNXRUNTIME], threads=threads, rounds=1, passes=1)
            totals.append((ours.first_pass, theirs.first_pass))
            right &= max(distances(ours, theirs).values()) <= MAX_ERROR
        ours, theirs = np.median(totals, axis=0)
        row(name, ms(ours), ms(theirs), f"{ours / theirs:.2f}")
    return right


def start_up(folder, threads):
    path, samples = folder / "resnet50.onnx", {"empty": [], "warm": []}
    feeds = generate_feeds(path)
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, REFRT_CACHE_DIR=cache):
            for found in samples.values():
                timings = measure(path, [feeds], [REFRT, ONNXRUNTIME], threads=threads, rounds=1, passes=3)
                found.append([[timing.load + timing.first_run, timing.peak_memory] for timing in timings])
    header("ResNet-50", "refrt", "onnxruntime", "Ratio")
    for state, found in samples.items():
        (ours, our_peak), (theirs, their_peak) = np.median(found, axis=0)
        row(f"Load to first answer, {state} disk cache", ms(ours), ms(theirs), f"{ours / theirs:.2f}")
        peaks = (f"{peak / 2**20:.0f} MiB" for peak in (our_peak, their_peak))
        row(f"Peak memory, {state} disk cache", *peaks, f"{our_peak / their_peak:.2f}")
    return True


def reference_alone(folder, threads):
    from onnx.reference import ReferenceEvaluator

    header("Model", "refrt on `reference`", "onnx.reference", "Ratio")
    resnet = folder / "resnet50.onnx"
    for name, path, feeds in (
        ("ResNet-50", resnet, generate_feeds(resnet)),
        ("MiniLM-L6", models.minilm(), models.minilm_feeds()),
    ):
        session, peer = refrt.load(path, providers=["reference"], threads=threads), ReferenceEvaluator(str(path))
        calls = partial(session.run, feeds), partial(peer.run, None, feeds)
        rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(7)]
        ours, theirs = np.median(rounds, axis=0)
        row(name, ms(ours), ms(theirs), f"{ours / theirs:.2f}")
    return True


TABLES = {table.__name__: table for table in (steady_state, changing_shapes, start_up, reference_alone)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where tools/export_models.py has written its models")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--table", choices=TABLES, action="append", help="print only this table")
    arguments = parser.parse_args()
    results = [TABLES[name](arguments.folder, arguments.threads) for name in arguments.table or TABLES]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
