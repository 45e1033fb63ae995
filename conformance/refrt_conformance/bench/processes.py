"""An engine's process, for one round. It is suspended between calls, since idle thread pools would slow the others."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from refrt.errors import ProviderError, RefrtError
from refrt_conformance import folders
from refrt_conformance.backends import command
from refrt_conformance.bench.engines import Engine
from refrt_conformance.bench.timing import Outputs, Timing
from refrt_conformance.case import Feeds
from refrt_conformance.stopwatch.packages import PackageStopwatch
from refrt_conformance.stopwatch.programs import ProgramStopwatch
from refrt_conformance.stopwatch.runs import do
from refrt_conformance.stopwatch.values import packed, unpacked
from refrt_conformance.workers import Crashed, TimedOut, Worker

_IMPORT_SECONDS = 300.0


class NoEngineError(ProviderError):
    """An engine cannot be started, whatever the model."""


class EngineProcess:
    """Raises a ProviderError if the engine fails, crashes or hangs."""

    def __init__(self, engine: Engine, threads: int, timeout: float) -> None:
        self._engine, self._threads, self._resources = engine, threads, contextlib.ExitStack()
        self._scratch = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="refrt-bench-"))
        self._python, self._timeout = engine.python or sys.executable, timeout
        self.worker = self._resources.enter_context(Worker(max(timeout, _IMPORT_SECONDS), threads, python=self._python))

    def prepare(self, model: Path, workload: Sequence[Feeds], warmup: int) -> None:
        load = self._load_program if self._engine.is_program else self._load_package
        version, origin, seconds = load(model, workload)
        first_run, first_pass = self._call("warm_up", warmup)
        self._timing = Timing(self._engine.name, version, seconds, first_run, first_pass, [], origin)

    def take_turn(self, seconds: float, passes: int | None) -> list[float]:
        times: list[float] = self._call("take_turn", seconds, passes)
        return times

    def finish(self) -> tuple[Timing, Outputs]:
        """All that was measured but the turns, and the outputs of a last pass."""
        peak, *answers = self._call("finish")
        self._timing.peaks = [] if peak is None else [peak]
        self._timing.outputs, last = map(self._read_folders if self._engine.is_program else unpacked, answers)
        return self._timing, last

    def close(self) -> None:
        self._resources.close()

    def _load_package(self, model: Path, workload: Sequence[Feeds]) -> tuple[str, str, float]:
        engine, recipe = self._engine, self._engine.recipe()
        try:
            if recipe.package is None:
                self._call("look_in_current_folder")
            version, origin = self._call("start", recipe.module)
        except RefrtError as error:
            needs = f"`pip install {recipe.package}`" if recipe.package else "its module, NumPy and onnx"
            raise NoEngineError(
                f"{error}\nIt needs {needs} in {self._python}, which must be Python 3.11 or later."
            ) from error
        self.worker.timeout = self._timeout
        options = {**recipe.options, **engine.options}
        seconds = self._call("load", recipe.loader, os.fspath(model), self._threads, options, packed(workload))
        return version, origin, seconds

    def _load_program(self, model: Path, workload: Sequence[Feeds]) -> tuple[str, str, float]:
        """A program loads the model in each run."""
        words = command.Command(self._engine.kind).words
        inputs, self._outputs = folders.interface(onnx.load(model, "protobuf", load_external_data=False))
        given = [Path(self._scratch, f"inputs_{number}") for number in range(len(workload))]
        for folder, feeds in zip(given, workload, strict=True):
            command.write_inputs(folder, feeds, inputs)
        self._call("load", [*words, str(model.absolute())], list(map(str, given)), self._scratch)
        self.worker.timeout = self._timeout
        return "", words[0], 0.0

    def _read_folders(self, answered: Sequence[str]) -> Outputs:
        names = [meta.name for meta in self._outputs]
        try:
            values = [command.read_outputs(Path(folder), self._outputs) for folder in answered]
        except ProviderError as error:
            raise ProviderError(f"{self._engine.name} failed: {error}") from error
        return [dict(zip(names, each, strict=True)) for each in values]

    def _call(self, method: str, *arguments: object) -> Any:
        name, kind = self._engine.name, ProgramStopwatch if self._engine.is_program else PackageStopwatch
        try:
            result, failure = self.worker.call_once(do, kind, method, *arguments)
        except Crashed as error:
            raise ProviderError(f"the process of {name} ended unexpectedly: {error}") from error
        except TimedOut as error:
            raise ProviderError(f"{name} gave {error}.\nIf it is only slow, raise --timeout.") from error
        self.worker.suspend()
        if failure is not None:
            raise ProviderError(f"{name} failed: {failure}")
        return result
