"""Runs real models on refrt and on onnxruntime, and prints the relative L2 error of refrt's worst output.

    python tools/check_models.py [NAME ...]

Exit 0: all agree. 1: an error is above its limit, or refrt failed. 2: a model could not be fetched or built.
It needs onnxruntime, huggingface_hub, scikit-learn and skl2onnx, and downloads about 190 MB once.
"""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import models
import numpy as np

import refrt
from refrt_conformance.distance import relative_error


class Check(NamedTuple):
    fetch: Callable[[], Path]
    make_feeds: Callable[..., dict[str, np.ndarray]]
    sizes: list[tuple[int, ...]]
    limit: float


CHECKS = {
    check.fetch.__name__: check
    for check in [
        Check(models.minilm, models.minilm_feeds, [(1, 1), (1, 128), (3, 17), (8, 64)], 1e-4),
        # One activation that rounds the other way grows from layer to layer, and a long input nearly always has one.
        Check(models.minilm_quantized, models.minilm_feeds, [(1, 16), (3, 17), (1, 128)], 5e-2),
        Check(models.minilm_optimized, models.minilm_feeds, [(1, 128), (3, 17)], 1e-3),
        Check(models.piper, models.piper_feeds, [(12,), (40,)], 1e-3),
        Check(models.silero_vad, models.silero_vad_feeds, [(1, 16000), (3, 8000)], 1e-3),
        Check(models.sklearn_pipeline, models.sklearn_pipeline_feeds, [(1,), (200,)], 1e-3),
        Check(models.random_forest, models.random_forest_feeds, [(1,), (200,)], 1e-3),
    ]
}
SETUPS = {"reference": {"providers": ["reference"]}, "default": {}}


def output_error(actual, expected) -> float:
    """Infinite where types, shapes, keys or labels differ, or where there is a NaN."""
    if isinstance(expected, list):
        if [list(row) for row in actual] != [list(row) for row in expected]:
            return math.inf
        actual, expected = (np.array([list(row.values()) for row in maps], float) for maps in (actual, expected))
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return math.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    return math.inf if np.isnan(expected).any() else relative_error(actual, expected)


def worst_error(actual, expected) -> float:
    return max(output_error(*pair) for pair in zip(actual, expected, strict=True))


def load_peer(path: Path, *, optimized: bool = True):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def agrees(name: str, path: Path, check: Check) -> bool:
    peer = load_peer(path)
    samples = {size: check.make_feeds(*size) for size in check.sizes}
    expected = {size: peer.run(None, feeds) for size, feeds in samples.items()}
    passed = True
    for setup, options in SETUPS.items():
        try:
            session = refrt.load(path, **options)
            for size, feeds in samples.items():
                error, verdict = worst_error(session.run(feeds).values(), expected[size]), "ok"
                if error > check.limit:
                    spread = worst_error(load_peer(path, optimized=False).run(None, feeds), expected[size])
                    verdict = f"ABOVE THE LIMIT (unoptimized, onnxruntime differs from itself by {spread:.1e})"
                print(f"{name:18} {setup:10} {list(size)!s:12} {error:8.1e}  limit {check.limit:.0e}  {verdict}")
                passed &= error <= check.limit
        except refrt.RefrtError as failure:
            print(f"{name:18} {setup:10} FAILED: {failure}")
            passed = False
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CHECKS)}; all by default")
    names = parser.parse_args().names or list(CHECKS)
    if unknown := [name for name in names if name not in CHECKS]:
        parser.error(f"no model is called {unknown[0]}; choose from {', '.join(CHECKS)}")
    failed = unavailable = False
    for name in names:
        try:
            path = CHECKS[name].fetch()
        except Exception as error:  # Each hub client and exporter has errors of its own.
            print(f"{name:18} UNAVAILABLE: {type(error).__name__}: {str(error)[:300]}")
            unavailable = True
        else:
            failed |= not agrees(name, path, CHECKS[name])
    return 1 if failed else 2 if unavailable else 0


if __name__ == "__main__":
    sys.exit(main())
