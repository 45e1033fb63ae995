"""Judges refrt, on its default providers and on `reference`, and onnxruntime on real models, as `refrt diff` does.

    python tools/check_models.py [NAME ...]

Exit 0: the judge finds all three right. 1: it does not, or refrt failed. 2: a model could not be fetched or built.
onnxruntime takes part since the float64 run is refrt's own, and needs a second opinion.
It needs onnxruntime, huggingface_hub, scikit-learn and skl2onnx, and downloads about 190 MB once.
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import models
import numpy as np

import refrt
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.diff import examine, summary
from refrt_conformance.diff.findings import Verdict


class Check(NamedTuple):
    fetch: Callable[[], Path]
    make_feeds: Callable[..., dict[str, np.ndarray]]
    sizes: list[tuple[int, ...]]


CHECKS = {
    check.fetch.__name__: check
    for check in [
        Check(models.minilm, models.minilm_feeds, [(1, 1), (1, 128), (3, 17), (8, 64)]),
        Check(models.minilm_quantized, models.minilm_feeds, [(1, 16), (3, 17), (1, 128)]),
        Check(models.minilm_optimized, models.minilm_feeds, [(1, 128), (3, 17)]),
        Check(models.piper, models.piper_feeds, [(12,), (40,)]),
        Check(models.silero_vad, models.silero_vad_feeds, [(1, 16000), (3, 8000)]),
        Check(models.sklearn_pipeline, models.sklearn_pipeline_feeds, [(1,), (200,)]),
        Check(models.random_forest, models.random_forest_feeds, [(1,), (200,)]),
    ]
}
BACKENDS = ["refrt", "refrt:reference", "onnxruntime"]
RIGHT = (Verdict.ROUNDING, Verdict.OPEN)


def is_right(name: str, path: Path, check: Check) -> bool:
    """One session runs all sizes in turn."""
    try:
        trial = Trial(path, [check.make_feeds(*size) for size in check.sizes])
        result = examine.diff(trial, BACKENDS, timeout=600, shrink_seconds=30)
    except refrt.RefrtError as failure:
        print(f"{name}: FAILED: {failure}")
        return False
    lines = itertools.chain(*map(summary.explain, result.diagnoses), summary.explain_model(result))
    print(f"{name}: {result.verdict}", *lines, sep="\n  ", flush=True)
    return result.verdict in RIGHT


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
            failed |= not is_right(name, path, CHECKS[name])
    return 1 if failed else 2 if unavailable else 0


if __name__ == "__main__":
    sys.exit(main())
