"""Joins the reports of shards and of backends. Every backend must have run every chosen case exactly once."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from refrt.errors import InvalidInputError, listed, quoted
from refrt_conformance.reports import stored
from refrt_conformance.reports.report import Report, Scope
from refrt_conformance.results import counted

_Part = tuple[Path, Report]
_MOST_LIKELY_SHARDS = 16
_ALIKE = "Merge only the reports of one run. To compare two runs, use --since."
_MISSING = "Check that each shard's job has ended and kept its report. --partial takes the reports as they are."


def merge(paths: Sequence[Path], partial: bool = False) -> Report:
    """With `partial`, shards may be missing, if each backend lacks the same ones."""
    parts = [(path, stored.read(path)) for path in paths]
    reports = [report for _, report in parts]
    scope = _joined_scope(parts)
    versions = {name: version for report in reports for name, version in report.versions.items()}
    for backend in versions:
        _check_shards(backend, [part for part in parts if backend in part[1].versions], scope, partial)
    compared = [report.changes for report in reports if report.changes is not None]
    remarks = [f"{counted(len(scope.other_shards), 'case')} of missing shards did not run."] * bool(scope.other_shards)
    if scope.unnamed:
        remarks.append("An older refrt's report does not say whether -k or --shard left the other cases out.")
    return Report(
        scope,
        versions,
        sorted((item for report in reports for item in report.judged), key=lambda item: item.result.case),
        sum(report.seconds for report in reports),
        gated=any(report.gated for report in reports),
        strict=any(report.strict for report in reports),
        changes=[change for changes in compared for change in changes] if compared else None,
        remarks=remarks,
    )


def _joined_scope(parts: Sequence[_Part]) -> Scope:
    _alike(parts, "are of different suites", lambda report: f"{report.scope.suite}, {report.scope.size:,} cases")
    told = [part for part in parts if part[1].scope.made_with]  # Older reports tell neither of these.
    _alike(told, "were made with different versions", lambda report: _spelled(report.scope.made_with))
    _alike(
        told,
        "chose different cases",
        lambda report: " ".join(f"-k {word}" for word in report.scope.keywords) or "no -k",
        key=lambda report: set(report.scope.left_out),
    )
    scopes = [report.scope for _, report in parts]
    first, corpus = (told or parts)[0][1].scope, set[str]().union(*(scope.corpus for scope in scopes))
    if len(corpus) > first.size:
        odd = sorted(corpus - first.corpus)
        raise InvalidInputError(f"the reports are of different suites: not all have {listed(odd, 3)}.\n{_ALIKE}")
    cases = {case.name: case for scope in scopes for case in scope.cases}
    left_out = set(first.left_out) - cases.keys()
    return dataclasses.replace(
        first,
        cases=sorted(cases.values()),
        other_shards=corpus - left_out - cases.keys(),
        left_out=left_out,
        unnamed=first.size - len(corpus),
    )


def _spelled(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))


def _alike(
    parts: Sequence[_Part], problem: str, shown: Callable[[Report], str], key: Callable[[Report], object] | None = None
) -> None:
    key = key or shown
    if odd := next((part for part in parts if key(part[1]) != key(parts[0][1])), None):
        both = " and ".join(f"{quoted(path)} ({quoted(shown(report))})" for path, report in (parts[0], odd))
        raise InvalidInputError(f"{both} {problem}.\n{_ALIKE}")


def _check_shards(backend: str, parts: Sequence[_Part], whole: Scope, partial: bool) -> None:
    _alike(parts, f"ran different versions of {quoted(backend)}", lambda report: report.versions[backend])
    ran = collections.defaultdict(list)
    for path, report in parts:
        for case in report.scope.cases:
            ran[case.name].append(path)
    if twice := next((name for name, paths in ran.items() if len(paths) > 1), None):
        one, other, *_ = map(quoted, ran[twice])
        raise InvalidInputError(
            f"a shard of {quoted(backend)} is doubled: {one} and {other} both hold {quoted(twice)}.\n{_ALIKE}"
        )
    chosen = sorted(whole.corpus.difference(whole.left_out))
    if missing := set([case.name for case in whole.cases] if partial else chosen) - ran.keys():
        shards = _shards_of(missing, chosen, {report.scope.shards for _, report in parts})
        lost = f"{counted(len(missing), 'case')} did not run, such as {quoted(min(missing))}"
        raise InvalidInputError(f"{shards} of {quoted(backend)} is missing: {lost}.\n{_MISSING}")
    if whole.unnamed and not partial and (len(parts) > 1 or _has_a_shards_size(len(ran), whole.size)):
        held = f"the reports, from an older refrt, hold {len(ran):,} of {whole.size:,} cases"
        raise InvalidInputError(f"a shard of {quoted(backend)} seems to be missing: {held}.\n{_MISSING}")


def _shards_of(cases: Collection[str], chosen: Sequence[str], counts: set[int]) -> str:
    if len(counts) > 1 or (count := min(counts)) == 1:
        return "a shard"
    numbers = sorted({position % count + 1 for position, name in enumerate(chosen) if name in cases})
    return " and ".join(f"shard {number}/{count}" for number in numbers)


def _has_a_shards_size(cases: int, corpus: int) -> bool:
    """An older report does not record -k or --shard, so only its size tells a lone shard from a filtered run."""
    return any(abs(cases - corpus / shards) < 1 for shards in range(2, _MOST_LIKELY_SHARDS + 1))
