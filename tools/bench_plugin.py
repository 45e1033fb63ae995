"""Times onnxruntime with refrt's plugin beside onnxruntime alone, and prints the table of docs/inside-onnxruntime.md.

    python tools/export_models.py FOLDER    # once, where torch is installed
    python tools/bench_plugin.py FOLDER

It exits with 1 if the results differ. Run nothing else meanwhile.
"""

import argparse
import sys
from pathlib import Path

import models
from benchmark import MAX_ERROR, duration, header, row

import refrt_capi
from refrt._feeds import generate_feeds
from refrt_conformance.bench import Engine, distances, measure

EXPORTED = ("resnet50", "mobilenetv2", "whisper_encoder")


def workload(name, folder):
    if name == "minilm":
        return models.minilm(), models.minilm_feeds()
    return folder / f"{name}.onnx", generate_feeds(folder / f"{name}.onnx")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where tools/export_models.py has written its models")
    parser.add_argument("--threads", type=int, default=2, help="the session's intra_op_num_threads")
    parser.add_argument("--rounds", type=int, default=5, help="how often each engine is started and timed")
    parser.add_argument("--model", choices=["minilm", *EXPORTED], action="append", help="time only this model")
    arguments = parser.parse_args()
    engines = [Engine(f"onnxruntime-plugin:{refrt_capi.library_path()}"), Engine("onnxruntime")]
    header("Model", "With the plugin", "Without", "Ratio", "Load and first run", "Peak memory", "Distance")
    right = True
    for name in arguments.model or ["minilm", *EXPORTED]:
        path, feeds = workload(name, arguments.folder)
        ours, theirs = both = measure(path, [feeds], engines, threads=arguments.threads, rounds=arguments.rounds)
        distance = max(distances(ours, theirs).values())
        right &= distance <= MAX_ERROR
        starts = " / ".join(duration(timing.load + timing.first_run) for timing in both)
        peaks = " / ".join(f"{timing.peak_memory / 2**20:.0f} MiB" for timing in both)
        times = duration(ours.median), duration(theirs.median), f"{ours.median / theirs.median:.2f}"
        row(name, *times, starts, peaks, f"{distance:.0e}")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
