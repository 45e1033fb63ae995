"""The ways in which a converted model is held against the original, each on one data set."""

import enum
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from refrt.errors import ProviderError, RefrtError
from refrt.model.write import save_model
from refrt.values.arrays import Value
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.program import Compute, Program
from refrt_conformance.backends.base import Prepared, Settings
from refrt_conformance.backends.ort import OnnxRuntime
from refrt_conformance.case import Feeds
from refrt_conformance.compare.findings import LOSS
from refrt_conformance.compare.runs import exact_outputs
from refrt_conformance.compare.spots import find_spot
from refrt_conformance.comparison import tensors_in
from refrt_conformance.convert.multiplications import multiplications
from refrt_conformance.distance import value_error

_IsNarrow: TypeAlias = Callable[[ir.Node, list[Value]], bool]


class Way(enum.Enum):
    LITERAL = enum.auto()
    """Run on the reference kernels, node by node. Each result is rounded to its type."""
    ONNXRUNTIME = enum.auto()
    """Run as most users will, with its optimizers."""


class DataSet:
    """With `minds_spots`, single elements must be near too, as `compare` demands when it is given no tolerance."""

    def __init__(self, program: Program, feeds: Feeds, minds_spots: bool) -> None:
        self.run, self._minds_spots = LiteralRun(program, feeds), minds_spots
        watcher = _Watcher(lambda node, inputs: False)
        self.run.again(watcher, double=False)
        self.finite = {node.name for node in program.graph.all_nodes()} - watcher.not_finite
        """The nodes that give neither NaN nor infinity."""
        self._expected = exact_outputs(self.run)

    def errors(self, outputs: list[Value]) -> dict[str, float]:
        return dict(zip(self.run.program.output_names, map(value_error, outputs, self._expected), strict=True))

    def has_spot(self, outputs: list[Value]) -> bool:
        pairs = zip(tensors_in(outputs), tensors_in(self._expected), strict=False)
        return self._minds_spots and any(a.shape == b.shape and find_spot(a, b, LOSS) for a, b in pairs)


class _Watcher:
    """The step that counts multiplications, and notes the nodes whose results are not finite."""

    def __init__(self, is_narrow: _IsNarrow) -> None:
        self._is_narrow = is_narrow
        self.multiplications = self.narrow_multiplications = 0
        self.not_finite: set[str | None] = set()

    def __call__(self, node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = compute(*inputs)
        count = multiplications(node, inputs, results)
        self.multiplications += count
        self.narrow_multiplications += count if count and self._is_narrow(node, inputs) else 0
        if any(isinstance(y, np.ndarray) and y.dtype.kind == "f" and not np.isfinite(y).all() for y in results):
            self.not_finite.add(node.name)
        return results


@dataclass(frozen=True)
class Measurement:
    errors: dict[str, float]
    """For each output. They are infinite if the model does not run."""
    is_spoiled: bool = False
    """Too few elements to show in the error are quite wrong, or a node gives a new NaN or infinity."""
    multiplications: int = 0
    narrow_multiplications: int = 0

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)

    @property
    def rating(self) -> float:
        """What is held against the tolerance."""
        return math.inf if self.is_spoiled else self.error


class Candidate:
    """A model under test.

    Args:
        file: Where it is saved for onnxruntime.
    """

    def __init__(self, model: ir.Model, is_narrow: _IsNarrow, file: Path) -> None:
        self.model, self._is_narrow, self._file = model, is_narrow, file

    def measure(self, data: DataSet, way: Way) -> Measurement:
        try:
            return self._literally(data) if way is Way.LITERAL else self._in_peer(data)
        except RefrtError:  # Rounding may spoil a size or an index, and onnxruntime may lack a kernel.
            return Measurement(dict.fromkeys(data.run.program.output_names, math.inf))

    def _literally(self, data: DataSet) -> Measurement:
        watcher = _Watcher(self._is_narrow)
        outputs = self._program.run(data.run.feeds, data.run.draws.shared(watcher))
        is_spoiled = not watcher.not_finite.isdisjoint(data.finite) or data.has_spot(outputs)
        return Measurement(data.errors(outputs), is_spoiled, watcher.multiplications, watcher.narrow_multiplications)

    def _in_peer(self, data: DataSet) -> Measurement:
        try:
            outputs = list(self._session(data.run.feeds))
        except (MemoryError, OSError):
            raise
        except Exception as error:  # Its exceptions have no base of their own.
            raise ProviderError(f"onnxruntime fails: {error}") from error
        return Measurement(data.errors(outputs))

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self.model)

    @functools.cached_property
    def _session(self) -> Prepared:
        save_model(self.model, self._file)
        return OnnxRuntime("onnxruntime").prepare(self._file, Settings())
