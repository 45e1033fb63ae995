"""Finds suites by name, and selects cases from them."""

import collections
import fnmatch
import importlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from refrt.errors import InvalidInputError, listed, quoted, suggestion
from refrt_conformance.case import Case, Suite

# Each module has `load() -> Suite`, and is imported only when its suite is asked for.
_NAMED = {"backend": "refrt_conformance.backend_suite", "cells": "refrt_conformance.cells"}
# Each module has `load(folder: Path) -> Suite`, and `files_of(folder)`.
_FROM_FOLDER = {"cases": "refrt_conformance.folders", "webnn": "refrt_conformance.webnn_vectors"}


def load_suites(names: Sequence[str] = (), folders: Sequence[Path] = (), webnn: Sequence[Path] = ()) -> Suite:
    """The named suites, folders of test data and folders of WebNN vectors as one suite; by default onnx's own."""
    for name in names:
        if name not in _NAMED:
            raise InvalidInputError(
                f"there is no suite {quoted(name)}; there are {listed(_NAMED)}.{suggestion(name, _NAMED)}"
            )
    sources = [("cases", folder) for folder in folders] + [("webnn", folder) for folder in webnn]
    suites = [importlib.import_module(_FROM_FOLDER[kind]).load(Path(folder)) for kind, folder in sources]
    for name in dict.fromkeys(names or ([] if sources else ["backend"])):
        suites.append(importlib.import_module(_NAMED[name]).load())
    return _joined(suites)


def files_of(folders: Sequence[Path] = (), webnn: Sequence[Path] = ()) -> Iterator[Path]:
    """The files that the cases in these folders are read from."""
    for kind, given in ("cases", folders), ("webnn", webnn):
        for folder in filter(Path.is_dir, given):
            yield from importlib.import_module(_FROM_FOLDER[kind]).files_of(folder)


def _joined(suites: Sequence[Suite]) -> Suite:
    for suite in suites:
        if not suite.cases:
            raise InvalidInputError(f"the suite {quoted(suite.name)} has no cases.\nCheck that its files are in place.")
    cases = sorted((case for suite in suites for case in suite.cases), key=lambda case: case.name)
    if twice := [name for name, count in collections.Counter(case.name for case in cases).items() if count > 1]:
        raise InvalidInputError(f"several cases are named {listed(twice, 3)}.\nRun their suites one at a time.")
    omitted = {name: reason for suite in suites for name, reason in suite.omitted.items()}
    return Suite(" + ".join(suite.name for suite in suites), cases, omitted)


def matches(name: str, pattern: str) -> bool:
    """Whether a name is `pattern`, or fits it as a shell pattern."""
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


@dataclass(frozen=True)
class Selection:
    """Which of a suite's cases to run."""

    keywords: Sequence[str] = ()
    """A case is taken if its name holds any of these, or its operator is one; `*` and `?` are wildcards."""
    shard: int = 1
    shards: int = 1

    @staticmethod
    def parse(keywords: Iterable[str] = (), shard: str | None = None) -> "Selection":
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", "1/1" if shard is None else shard)
        if found is None or not 1 <= int(found[1]) <= int(found[2]):
            raise InvalidInputError(f"the shard {quoted(shard)} is not I/N with I from 1 to N.\nWrite it as 1/4.")
        return Selection(tuple(keywords), int(found[1]), int(found[2]))

    def apply(self, suite: Suite) -> list[Case]:
        cases = [case for case in suite.cases if not self.keywords or any(_fits(case, k) for k in self.keywords)]
        if not cases:
            raise InvalidInputError(f"no case of {quoted(suite.name)} matches {listed(self.keywords)}.")
        if self.shard > len(cases):
            raise InvalidInputError(f"shard {self.shard} of {len(cases)} cases is empty.\nUse fewer shards.")
        return cases[self.shard - 1 :: self.shards]


def _fits(case: Case, keyword: str) -> bool:
    name, keyword = case.name.lower(), keyword.lower()
    return keyword in name or keyword == case.operator.lower() or matches(name, keyword)
