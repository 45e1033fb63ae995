"""Times an engine that is a Python package."""

import importlib
import os
import sys
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from refrt_conformance.environment import refuse_telemetry
from refrt_conformance.stopwatch import loaders
from refrt_conformance.stopwatch.runs import Stopwatch, own_peak
from refrt_conformance.stopwatch.values import packed, unpacked


class PackageStopwatch(Stopwatch):
    def start(self, module: str) -> tuple[str, str]:
        """Import the engine. Gives the version of its package, and the file that it comes from."""
        refuse_telemetry()
        importlib.import_module(module)
        package = sys.modules[module.partition(".")[0]]
        if module == "refrt":  # It would import these while it loads a model.
            next(importlib.import_module("refrt.ops.registry").all_operators())
            for part in ("refrt.session.builder", "refrt.providers.jit"):
                importlib.import_module(part)
        return str(getattr(package, "__version__", "")).partition("-")[0], getattr(package, "__file__", None) or ""

    def look_in_current_folder(self) -> None:
        sys.path.append(os.getcwd())

    def load(self, loader: str, model: str, threads: int, options: Mapping[str, Any], workload: list[Any]) -> float:
        self.workload = unpacked(workload)
        workload.clear()
        started = perf_counter()
        self.run = getattr(loaders, loader)(model, threads, **options)
        return perf_counter() - started

    def keep(self, outputs: Any) -> Any:
        return packed(outputs)

    def finish(self) -> tuple[int | None, Any, Any]:
        return own_peak(), self.first_outputs, self.kept_pass()[0]
