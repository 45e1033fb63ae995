"""What is timed: a model with its feeds, from a file or from a folder of cases."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from refrt.errors import InvalidInputError, quoted
from refrt_conformance import folders
from refrt_conformance.bench.timing import Outputs
from refrt_conformance.case import Case, Feeds, Tolerance


@dataclass(frozen=True)
class Subject:
    model: Path
    workload: Sequence[Feeds]
    signature: str | None = None
    stored: Outputs | None = None
    """The outputs that a case expects."""
    tolerance: Tolerance | None = None
    """The one that a case states."""


Source: TypeAlias = Callable[[], Subject]
"""Reads a subject when its turn has come, so that a large folder is never in memory at once."""


def cases_in(folder: Path) -> Iterator[tuple[str, Source]]:
    """Each case below the folder, named by its path. All of its data sets are its workload."""
    cases = folders.load(folder).cases
    if not cases:
        raise InvalidInputError(
            f"{quoted(folder)} holds no case.\n"
            "Give a folder with model.onnx and test_data_set_0 at any depth, or name the model files themselves."
        )
    for case in cases:
        is_whole = len(cases) == 1 and not (folder / case.name).is_dir()
        yield str(folder if is_whole else folder / case.name), functools.partial(_of_case, case)


def _of_case(case: Case) -> Subject:
    content = case.load()
    assert content.path is not None
    names = [value.name for value in content.model.graph.output]
    return Subject(
        content.path,
        [data_set.feeds for data_set in content.data_sets],
        stored=[dict(zip(names, data_set.expected, strict=True)) for data_set in content.data_sets],
        tolerance=content.tolerance if content.states_tolerance else None,
    )
