"""Known results, in a TOML file that people edit, and the gate that holds a run against them.

    version = 2

    [onnxruntime]
    corpus = 2260
    fingerprint = "2260:6f1d0c2a9b3e"

    [[onnxruntime.known]]
    result = "wrong"
    reason = "It sums int64 in double."
    cases = ["reducesum_int64_exact", "reduceprod_*"]

    [measured.onnxruntime]
    reducesum_int64_exact = {y = {wrong = 1, error = 1.1e-16}}

A case that no group names must pass. The first group that names a case counts. `measured` says how wrong each wrong
case was, and `fingerprint` stands for the names of all cases. Version 1 lacks both, and an update leaves a file at
version 1 until it has a measure to record.
"""

import collections
import contextlib
import glob
import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from filelock import FileLock
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT, InlineTable

from refrt._files import is_stream, write_atomically
from refrt.errors import InvalidInputError, listed, quoted, suggestion
from refrt_conformance import flaws
from refrt_conformance.results import Flaws, Result, Status, counted, gist, one_line
from refrt_conformance.suites import matches
from refrt_conformance.verdicts import Judged, Known, Verdict

_VERSION = 2
_MEASURED = "measured"
_FAILURES = [str(status) for status in Status if status != Status.PASS]
_UNEXPLAINED = "Not explained yet"


@dataclass(frozen=True)
class _KnownGroup(Known):
    names: frozenset[str]
    patterns: tuple[str, ...]

    def holds(self, case: str) -> bool:
        return case in self.names or any(matches(case, pattern) for pattern in self.patterns)


class Expectations:
    def __init__(self, path: Path, create: bool = False) -> None:
        if create and is_stream(path):
            raise InvalidInputError(f"{quoted(path)} is a stream, which cannot be updated.\nGive --expect a file.")
        self._path, self._create = path, create
        self._open()

    def _open(self) -> None:
        text = "" if self._create and not self._path.exists() else _read_text(self._path)
        if self._create and not text.strip():
            text = f"version = {_VERSION}"
        self._crlf = "\r\n" in text
        # What is added to a last line without an end would run into it.
        self._parse(text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n") + "\n")

    def _parse(self, text: str) -> None:
        try:
            self._document: Any = tomlkit.parse(text)
        except TOMLKitError as error:
            raise InvalidInputError(f"{quoted(self._path)} is not valid TOML: {error}.") from error
        tables = self._document.unwrap()
        if (version := tables.pop("version", None)) not in (1, _VERSION):
            problem = "has no version" if version is None else f"has the version {one_line(repr(version))}"
            raise self._error(f"it {problem}", f"Begin it with `version = {_VERSION}`, which this refrt reads.")
        self._measures = self._read_measures(tables.pop(_MEASURED, {}))
        self._groups: dict[str, list[_KnownGroup]] = {}
        self._sizes: dict[str, int] = {}
        self._fingerprints: dict[str, str] = {}
        for backend, table in tables.items():
            self._check_keys(table, ("corpus", "fingerprint", "known"), f"[{quoted(backend)}]")
            size, known = table.get("corpus"), table.get("known", [])
            if type(size) is not int or size < 1 or not isinstance(known, list):
                problem = f"[{quoted(backend)}] needs `corpus`, a number of cases, and its groups as [[....known]]"
                raise self._error(problem, "Let --update write an example into a new file.")
            self._sizes[backend], self._fingerprints[backend] = size, str(table.get("fingerprint", ""))
            self._groups[backend] = [self._group(g, f"group {n} of {quoted(backend)}") for n, g in enumerate(known, 1)]

    def _read_measures(self, tables: Any) -> dict[tuple[str, str], Flaws]:
        remedy = "Remove it, and let --update write it again."
        if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
            raise self._error(f"[{_MEASURED}] does not hold a table for each backend", remedy)
        measures: dict[tuple[str, str], Flaws] = {}
        for backend, table in tables.items():
            for case, entry in table.items():
                try:
                    measures[backend, case] = flaws.from_data(entry)
                except ValueError as error:
                    raise self._error(f"the measure of {quoted(case)} is faulty: {error}", remedy) from error
        return measures

    def _group(self, entry: Any, place: str) -> _KnownGroup:
        self._check_keys(entry, ("result", "reason", "cases"), place)
        results, cases, reason = _strings(entry.get("result")), _strings(entry.get("cases")), entry.get("reason")
        if not results or not set(results) <= set(Status) or set(results) == {Status.PASS}:
            raise self._error(f"{place} has no valid `result`", f"Give one of {listed(_FAILURES)}, or a list.")
        if cases is None:
            raise self._error(f"{place} has no `cases`", "Give a list of names or patterns.")
        if not isinstance(reason, str) or not reason.strip():
            raise self._error(f"{place} has no `reason`", "Say why its cases do not pass.")
        patterns = tuple(name for name in cases if _is_pattern(name))
        return _KnownGroup(frozenset(map(Status, results)), reason, frozenset(cases), patterns)

    def _check_keys(self, table: Any, known: tuple[str, ...], place: str) -> None:
        if not isinstance(table, dict):
            raise self._error(f"{place} is not a table", "Give each backend a table, such as [refrt].")
        for key, value in table.items():
            if key not in known:
                hint = ' Put a name with a dot in quotes: ["onnx.reference"].' if isinstance(value, dict) else ""
                remedy = f"It takes {listed(known)}.{suggestion(key, known)}{hint}"
                raise self._error(f"{place} has the unknown key {quoted(key)}", remedy)

    def _error(self, problem: str, remedy: str) -> InvalidInputError:
        return InvalidInputError(f"the expectations in {quoted(self._path)} cannot be used: {problem}.\n{remedy}")

    def check_corpus(self, backend: str, cases: Collection[str]) -> None:
        """Refuse a suite that has lost cases, since the gate would then pass on less than it was set up with."""
        remedy = "Check the suite and the installed onnx. If the change is meant, record it with --update."
        if backend not in self._sizes:
            problem = f"they are for {listed(self._sizes)}, not {quoted(backend)}"
            raise self._error(problem, "Choose that --backend, or record this one with --update.")
        if len(cases) < self._sizes[backend]:
            raise self._error(f"the corpus has shrunk from {self._sizes[backend]:,} cases to {len(cases):,}", remedy)
        named = {name for group in self._groups[backend] for name in group.names if not _is_pattern(name)}
        if lost := sorted(named.difference(cases)):
            raise self._error(f"the corpus has no case {listed(lost, 3)}", remedy)
        if (recorded := self._fingerprints[backend]).startswith(f"{len(cases)}:") and recorded != _fingerprint(cases):
            raise self._error("the corpus has as many cases as before, but not the same ones", remedy)

    def gaps(self, results: Sequence[Result], corpus: Collection[str]) -> Iterator[str]:
        """What could go wrong without failing the gate, until the next update."""
        if count := sum(map(self._lacks_measure, results)):
            yield f"The file does not measure {counted(count, 'known wrong result')}, which could grow worse unseen."
        if grown := len(corpus) - min(self._sizes[result.backend] for result in results):
            yield f"The corpus has grown by {counted(grown, 'case')}, so as many could vanish unseen."

    def check_suite(self, backend: str, cases: Collection[str]) -> None:
        """Refuse to record what is plainly another suite, since that would erase every reason in the file."""
        if backend == _MEASURED:
            raise self._error(f"{quoted(backend)} cannot be the name of a backend", "Give it another --name.")
        groups = [group for group in self._groups.get(backend, []) if group.names]
        if len(groups) > 1 and not any(group.holds(case) for group in groups for case in cases):
            problem = f"none of the {len(groups)} groups of {quoted(backend)} names a case of this suite"
            raise self._error(problem, "Choose the suite that they are for, or give --expect a new file.")

    @property
    def backends(self) -> list[str]:
        return list(self._sizes)

    def known(self, backend: str, case: str) -> _KnownGroup | None:
        return next((group for group in self._groups.get(backend, ()) if group.holds(case)), None)

    def judge(self, result: Result) -> Judged:
        """A case that stops passing is a regression even if it is only declined, and so is another kind of failure."""
        group = self.known(result.backend, result.case)
        if worse := flaws.worsening(self._measure(result, group), result.flaws):
            return Judged(result, Verdict.REGRESSION, group, worse)
        if result.status in (group.results if group else {Status.PASS}):
            return Judged(result, Verdict.FINE if result.status == Status.PASS else Verdict.KNOWN, group)
        return Judged(result, Verdict.NEW_PASS if result.status == Status.PASS else Verdict.REGRESSION, group)

    def _measure(self, result: Result, group: Known | None) -> Flaws | None:
        return self._measures.get((result.backend, result.case)) if group and Status.WRONG in group.results else None

    def _lacks_measure(self, result: Result) -> bool:
        """Whether the result passes as known however wrong it is."""
        judged = self.judge(result)
        is_known = judged.verdict == Verdict.KNOWN
        return is_known and result.flaws is not None and self._measure(result, judged.known) is None

    def update(self, results: Sequence[Result], corpus: Collection[str]) -> int:
        """Record `results`, and count the news among them.

        Comments, reasons, patterns that still hold and cases that did not run all stay.
        """
        with _exclusive(self._path):
            return self._update(results, corpus)

    def _update(self, results: Sequence[Result], corpus: Collection[str]) -> int:
        self._open()  # It may have been edited during the run, or updated by another shard.
        news = sum(self.judge(result).verdict in (Verdict.NEW_PASS, Verdict.REGRESSION) for result in results)
        by_backend: dict[str, dict[str, Result]] = collections.defaultdict(dict)
        for result in results:
            by_backend[result.backend][result.case] = result
        for backend, ran in by_backend.items():
            self._record(backend, ran, corpus)
        self._parse(tomlkit.dumps(self._document))
        for backend, ran in by_backend.items():
            self._record_measures(backend, ran, corpus)
        for backend in by_backend if self._document["version"] == _VERSION else ():
            self._set(backend, "fingerprint", _fingerprint(corpus))
        text = tomlkit.dumps(self._document)
        self._parse(text)
        write_atomically(self._path, text.replace("\n", "\r\n") if self._crlf else text)
        return news

    def _parts(self, backend: str) -> list[Any]:
        """Other backends' groups may stand between those of this one. tomlkit then holds its table in parts."""
        return [part for key, part in self._document.body if key is not None and key.key == backend]

    def _set(self, backend: str, key: str, value: object) -> None:
        parts = self._parts(backend)
        next((part for held in (key, "corpus") for part in parts if held in part), parts[0])[key] = value

    def _record(self, backend: str, ran: Mapping[str, Result], corpus: Collection[str]) -> None:
        if backend not in self._document:
            self._document[backend] = tomlkit.table()
        parts = self._parts(backend)
        self._set(backend, "corpus", len(corpus))
        entries, unclaimed = [entry for part in parts for entry in part.get("known", [])], set(corpus)
        groups = self._groups.get(backend, [])
        failing = [case for case, result in ran.items() if result.status != Status.PASS]
        for entry, group in zip(entries, groups, strict=True):
            _revise(entry, group, ran, unclaimed)
        # What someone wrote of a case may still be true while the case fails, even if it now fails in another way.
        spared = {group.reason for group in groups if not group.names or any(map(group.holds, failing))}
        for part in parts:
            _drop_empty_groups(part, {reason for reason in spared if reason != f"{_UNEXPLAINED}."})
        last = next((part for part in reversed(parts) if "known" in part), parts[-1])
        _add_groups(last, [ran[name] for name in sorted(unclaimed & ran.keys())])

    def _record_measures(self, backend: str, ran: Mapping[str, Result], corpus: Collection[str]) -> None:
        """A measure stays while it is about right, so that updates neither churn the file nor let a fault creep."""
        for case in [case for name, case in self._measures if name == backend]:
            group = self.known(backend, case)
            if case not in corpus or group is None or Status.WRONG not in group.results:
                del self._document[_MEASURED][backend][case]
        for case, result in sorted(ran.items()):
            old, new = self._measures.get((backend, case)), result.flaws
            if new is not None and (old is None or flaws.worsening(old, new) or flaws.worsening(new, old)):
                self._document["version"] = _VERSION
                tables = self._document.setdefault(_MEASURED, tomlkit.table(is_super_table=True))
                tables.setdefault(backend, tomlkit.table())[case] = _inline(flaws.as_data(new))


def _fingerprint(cases: Collection[str]) -> str:
    digest = hashlib.sha256("\0".join(sorted(cases)).encode(errors="backslashreplace"))
    return f"{len(cases)}:{digest.hexdigest()[:12]}"


def _inline(values: Mapping[str, Any]) -> InlineTable:
    table = tomlkit.inline_table()
    table.update({key: _inline(value) if isinstance(value, dict) else value for key, value in values.items()})
    return table


@contextlib.contextmanager
def _exclusive(path: Path) -> Iterator[None]:
    """The lock lies beside the file, where all who share the file see it.

    It is removed while it is held. Whoever waited on the removed one is made by filelock to start again.
    """
    lock = path.resolve().with_name(f".{path.resolve().name}.lock")
    with FileLock(lock):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()


def _revise(entry: Any, group: _KnownGroup, ran: Mapping[str, Result], unclaimed: set[str]) -> None:
    """Take from a group what no longer holds, and from `unclaimed` the cases that the group then names."""
    if isinstance(entry["cases"], str):
        entry["cases"] = [str(entry["cases"])]
    cases, stale = entry["cases"], []
    spelled_out: list[str] = []
    for position, name in enumerate(cases.unwrap()):
        named = {case for case in unclaimed if matches(case, name)} if _is_pattern(name) else unclaimed & {name}
        holding = {case for case in named if case not in ran or ran[case].status in group.results}
        unclaimed -= holding
        if not holding:
            stale.append(position)
        elif holding != named:  # The first name takes the pattern's place, and so keeps its comment.
            cases[position], *rest = map(glob.escape, sorted(holding))
            spelled_out += rest
    for position in reversed(stale):
        del cases[position]
    if spelled_out:
        cases.extend(spelled_out)
        cases.multiline(True)


def _drop_empty_groups(table: Any, spared_reasons: Collection[str]) -> None:
    """A group that holds a comment stays, since the comment may speak of the group that follows it."""
    known = table.get("known", [])
    for position in reversed(range(len(known))):
        entry = known[position]
        has_comment = "#" in entry.as_string().replace(entry.item("reason").as_string(), "") + entry.trivia.comment
        is_needed = len(known) == 1 and "corpus" not in table  # tomlkit would write an empty part's header again.
        if not (entry["cases"] or has_comment or is_needed or entry["reason"] in spared_reasons):
            del known[position]


def _add_groups(table: Any, results: Sequence[Result]) -> None:
    groups = collections.defaultdict(list)
    for result in results:
        if result.status != Status.PASS:
            said = "" if result.status == Status.WRONG else gist(result.detail)
            groups[str(result.status), f"{_UNEXPLAINED}: {said}" if said else f"{_UNEXPLAINED}."].append(result.case)
    for (status, reason), names in sorted(groups.items()):
        known = table.setdefault("known", tomlkit.array() if isinstance(table, InlineTable) else tomlkit.aot())
        entry = next((old for old in known if (old["result"], old["reason"]) == (status, reason)), None)
        if entry is None:
            entry = tomlkit.table() if isinstance(known, AoT) else tomlkit.inline_table()
            entry.update(result=status, reason=reason, cases=tomlkit.array())
            known.append(entry)
        entry["cases"].extend([glob.escape(name) for name in names])
        entry["cases"].multiline(len(entry["cases"]) > 1)


def _is_pattern(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def _strings(value: Any) -> list[str] | None:
    items = [value] if isinstance(value, str) else value
    return items if isinstance(items, list) and all(isinstance(item, str) for item in items) else None


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except FileNotFoundError:
        raise InvalidInputError(f"there is no file {quoted(path)}.\nCheck the path, or add --update.") from None
    except OSError as error:
        raise InvalidInputError(f"cannot read {quoted(path)}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{quoted(path)} is not UTF-8 text at byte {error.start}.\nSave it so.") from error
