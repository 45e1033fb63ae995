"""`refrt run --check`: holds a model's outputs against those of a test-data folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from refrt import InferenceSession, _samples
from refrt.cli.output import plain
from refrt.errors import InvalidInputError, listed, quoted
from refrt_conformance.case import Tolerance
from refrt_conformance.comparison import mismatch


@dataclass(frozen=True)
class _DataSet:
    name: str
    feeds: dict[str, Any]
    expected: dict[str, Any]


def read_data_sets(folder: Path, session: InferenceSession) -> list[_DataSet]:
    data_sets = [
        _DataSet(
            path.resolve().name,
            _samples.read_data_set(path, "input", session.inputs),
            _samples.read_data_set(path, "output", session.outputs),
        )
        for path in _samples.data_sets(folder)
    ]
    if not data_sets or not all(data_set.expected for data_set in data_sets):
        raise InvalidInputError(
            f"{quoted(folder)} has no expected outputs to check in each of its data sets.\n"
            "Give a folder with input_N.pb and output_N.pb files, or with test_data_set_N folders of them."
        )
    return data_sets


def check_data_sets(
    out: Console,
    session: InferenceSession,
    data_sets: Sequence[_DataSet],
    first: Mapping[str, Any],
    rtol: float,
    atol: float,
    timeout: float | None,
) -> dict[str, Any]:
    """`first` holds the outputs of the first data set, which has been run. A stateful model must not see it twice."""
    checks = []
    for data_set in data_sets:
        outputs = first if data_set is data_sets[0] else session.run(data_set.feeds, timeout=timeout)
        checks.append(show_check(out, data_set.name, outputs, data_set.expected, Tolerance(rtol, atol)))
    return {"checks": checks}


def show_check(
    out: Console, name: str, outputs: Mapping[str, Any], expected: Mapping[str, Any], tolerance: Tolerance
) -> dict[str, Any]:
    """Print whether the outputs are the expected ones, and return that as an entry of the report's "checks"."""
    if unknown := [key for key in expected if key not in outputs]:
        raise InvalidInputError(f"{quoted(name)} expects {listed(unknown)}, which the model does not output.")
    problem = mismatch([outputs[key] for key in expected], list(expected.values()), tolerance, list(expected))
    verdict = f"Matches {name}." if problem is None else f"Differs from {name}: {problem}."
    out.print(plain(verdict), style="red" if problem else "green")
    return {"name": name, "passed": problem is None, "problem": problem}
