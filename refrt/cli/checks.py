"""`refrt run --check`: holds a model's outputs against those of a test-data folder."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from refrt import InferenceSession, _feeds, _forks
from refrt.cli.output import plain
from refrt.errors import InvalidInputError, listed, quoted
from refrt_conformance.arbiter.precision import Standard
from refrt_conformance.case import Tolerance
from refrt_conformance.comparison import mismatch

if TYPE_CHECKING:  # Every `refrt run` imports this module, and few need the judge.
    from refrt_conformance.arbiter.agreement import Agreement
    from refrt_conformance.arbiter.program import Program


@dataclass(frozen=True)
class DataSet:
    name: str
    feeds: dict[str, Any]
    expected: dict[str, Any]


def read_data_sets(folder: Path, session: InferenceSession) -> list[DataSet]:
    data_sets = [
        DataSet(
            path.resolve().name,
            _feeds.read_data_set(path, "input", session.inputs),
            _feeds.read_data_set(path, "output", session.outputs),
        )
        for path in _feeds.data_sets(folder)
    ]
    if not data_sets or not all(data_set.expected for data_set in data_sets):
        raise InvalidInputError(
            f"{quoted(folder)} has no expected outputs to check in each of its data sets.\n"
            "Give a folder with input_N.pb and output_N.pb files, or with test_data_set_N folders of them."
        )
    return data_sets


def given_tolerance(folder: Path, rtol: float | None, atol: float | None) -> Tolerance | None:
    """The one of the options, or else the one that the case states. An option that is left out has ONNX's value."""
    from refrt_conformance import folders

    if rtol is None and atol is None:
        return folders.stated_tolerance(folder.resolve().parent if folder.name.startswith("test_data_set_") else folder)
    return Tolerance(Tolerance.rtol if rtol is None else rtol, Tolerance.atol if atol is None else atol)


@dataclass(frozen=True)
class Checker:
    """Without a tolerance, both sets of outputs must lie within rounding of the float64 run."""

    out: Console
    model: Path
    signature: str | None
    tolerance: Tolerance | None
    standard: Standard

    def check_all(
        self, session: InferenceSession, data_sets: Sequence[DataSet], first: Mapping[str, Any], timeout: float | None
    ) -> dict[str, Any]:
        """`first` holds the outputs of the first data set. A stateful model must not see that twice."""
        checks = [self.check(data_sets[0], first)]
        checks += [self.check(each, session.run(each.feeds, timeout=timeout), False) for each in data_sets[1:]]
        return {"checks": checks}

    def check(self, data_set: DataSet, outputs: Mapping[str, Any], is_first_run: bool = True) -> dict[str, Any]:
        """Print whether the outputs are the expected ones, and return that as an entry of the report's "checks"."""
        name, expected = data_set.name, data_set.expected
        if unknown := [key for key in expected if key not in outputs]:
            raise InvalidInputError(f"{quoted(name)} expects {listed(unknown)}, which the model does not output.")
        found = self._agreement(data_set, outputs, is_first_run)
        for line in _explain(name, found):
            self.out.print(plain(line), style="red" if found.problem else "green", soft_wrap=True)
        return {"name": name, "passed": found.problem is None, "problem": found.problem, "decided": found.is_decided}

    @_forks.cached_property
    def _program_of(self) -> "Callable[..., Program]":
        """Builds the float64 program when the first data set needs it, and keeps it for the others."""
        from refrt_conformance.arbiter.program import Program

        return functools.cache(Program)

    def _agreement(self, data_set: DataSet, outputs: Mapping[str, Any], is_first_run: bool) -> "Agreement":
        from refrt_conformance.arbiter.agreement import Agreement, NoArbiterError, agreement
        from refrt_conformance.arbiter.trial import Trial

        expected, tolerance = data_set.expected, self.tolerance
        if tolerance is None:
            trial = Trial(self.model, [data_set.feeds], self.signature)
            try:
                return agreement(trial, outputs, expected, self.standard, is_first_run, self._program_of)
            except NoArbiterError as error:
                self.out.print(plain(f"ONNX's default tolerance applies, since there is no float64 run: {error}"))
        ours = [outputs[key] for key in expected]
        return Agreement(mismatch(ours, list(expected.values()), tolerance or Tolerance(), list(expected)))


def _explain(name: str, found: "Agreement") -> list[str]:
    if found.problem is None:
        return [f"Matches {name}{', as nearly as the rounding of this model allows' * found.is_coarse}."]
    if not found.is_decided:
        return [f"Cannot be held against {name}: {found.problem}.", "Give --rtol and --atol, or use `refrt diff`."]
    if found.guilty is None:
        return [f"Differs from {name}: {found.problem}."]
    side = ("refrt's result", "the stored value")[found.guilty]
    lines = [f"Differs from {name}: against the float64 run, {side} is off in {found.problem}."]
    if found.precision:
        lines.append(f"Computing in {found.precision} would explain that. See --check-precision.")
    return lines
