"""A report as JSON, written and read.

Fields may be added within a version. Older reports lack `selection`, `made_with` and the flaws of wrong results.
"""

import collections
import json
from pathlib import Path
from typing import Any, TypeVar

from refrt.errors import InvalidInputError, quoted
from refrt_conformance import flaws
from refrt_conformance.reports.report import CaseLabel, Change, Report, Scope, Trend
from refrt_conformance.results import Result, Status, printable
from refrt_conformance.verdicts import Judged, Known, Verdict

T = TypeVar("T")

FORMAT, VERSION = "conformance", 1


def as_json(report: Report) -> dict[str, Any]:
    by_case: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for item in report.judged:
        by_case[item.result.case][item.result.backend] = _entry(item)
    scope = report.scope
    return {
        "suite": scope.suite,
        "corpus": scope.size,
        "made_with": dict(scope.made_with),
        "gated": report.gated,
        "strict": report.strict,
        "seconds": round(report.seconds, 2),
        "backends": [
            {"name": name, "version": version, "counts": {str(s): n for s, n in report.counts(name).items()}}
            for name, version in report.versions.items()
        ],
        "notes": list(report.notes()),
        "changes": None if report.changes is None else list(map(vars, report.changes)),
        "cases": [{**case._asdict(), "results": by_case[case.name]} for case in scope.cases],
        "omitted": dict(scope.omitted),
        "selection": {
            "keywords": list(scope.keywords),
            "shards": scope.shards,
            "other_shards": sorted(scope.other_shards),
            "left_out": sorted(scope.left_out),
            "unnamed": scope.unnamed,
        },
    }


def _entry(item: Judged) -> dict[str, Any]:
    result, known = item.result, item.known
    entry = {
        "result": str(result.status),
        "verdict": str(item.verdict),
        "detail": result.detail,
        "reason": None if known is None else known.reason,
        "seconds": round(result.seconds, 4),
    }
    where_present = {
        "expected": None if known is None else sorted(known.results),
        "flaws": None if result.flaws is None else flaws.as_data(result.flaws),
        "worsening": item.worsening or None,
    }
    return entry | {key: value for key, value in where_present.items() if value is not None}


def read(path: Path) -> Report:
    """Refuses a report that is cut short or contradicts itself, since what it lacks might have been a regression."""
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise _error(path, str(error.strerror)) from error
    except (ValueError, RecursionError) as error:
        raise _error(path, f"it is cut short, or is not JSON ({error})") from error
    if not isinstance(data, dict) or data.get("format") != f"refrt-{FORMAT}":
        raise _error(path, "it is not the report of a conformance run")
    if data.get("version") != VERSION:
        raise _error(path, f"this refrt reads version {VERSION}, not {quoted(data.get('version'))}")
    try:
        report = _report(data)
        _check(report, data)
    except KeyError as error:
        raise _error(path, f"it lacks {quoted(error.args[0])}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise _error(path, f"it is damaged: {printable(str(error))}") from error
    return report


def _error(path: Path, problem: str) -> InvalidInputError:
    return InvalidInputError(
        f"the report {quoted(path)} cannot be used: {problem}.\nGive a file that `refrt conformance --json` wrote."
    )


def _report(data: Any) -> Report:
    versions = {_a(str, backend["name"]): _a(str, backend["version"]) for backend in data["backends"]}
    judged = [_judged(name, case["name"], case["results"][name]) for case in data["cases"] for name in versions]
    changes = None if data.get("changes") is None else list(map(_change, data["changes"]))
    gated, strict = _a(bool, data["gated"]), _a(bool, data.get("strict", False))
    return Report(_scope(data), versions, judged, float(data["seconds"]), gated, strict, changes)


def _scope(data: Any) -> Scope:
    cases = [CaseLabel(*(_a(str, case[key]) for key in CaseLabel._fields)) for case in data["cases"]]
    suite, omitted = _a(str, data["suite"]), _texts_by_name(data["omitted"])
    if "selection" not in data:
        return Scope(suite, cases, unnamed=_a(int, data["corpus"]) - len(cases), omitted=omitted)
    chosen = data["selection"]
    others, left_out, keywords = (_texts(chosen[key]) for key in ("other_shards", "left_out", "keywords"))
    unnamed, shards = _a(int, chosen["unnamed"]), _a(int, chosen["shards"])
    return Scope(suite, cases, others, left_out, unnamed, keywords, shards, omitted, _texts_by_name(data["made_with"]))


def _judged(backend: str, case: str, entry: Any) -> Judged:
    measured = flaws.from_data(entry["flaws"]) if "flaws" in entry else None
    result = Result(backend, case, Status(entry["result"]), _text(entry["detail"]), float(entry["seconds"]), measured)
    expected = frozenset(map(Status, entry.get("expected", ())))
    known = None if entry["reason"] is None else Known(expected, _a(str, entry["reason"]))
    verdict = Verdict(entry["verdict"])
    if verdict in (Verdict.FINE, Verdict.NEW_PASS) and result.status not in (Status.PASS, Status.DECLINED):
        raise ValueError(f"{quoted(case)} has the result {result.status}, but the verdict {verdict}")
    return Judged(result, verdict, known, _text(entry.get("worsening", "")))


def _change(entry: Any) -> Change:
    before, after = (None if entry[key] is None else Status(entry[key]) for key in ("before", "after"))
    return Change(Trend(entry["trend"]), _a(str, entry["backend"]), _a(str, entry["case"]), before, after)


def _check(report: Report, data: Any) -> None:
    scope = report.scope
    if not report.judged:
        raise ValueError("it holds no result")
    parts = len(scope.cases) + len(scope.other_shards) + len(scope.left_out) + scope.unnamed
    if not parts == scope.size == data["corpus"] or scope.unnamed < 0 or scope.shards < 1:
        raise ValueError("its cases do not add up to its corpus")
    for backend in data["backends"]:
        if backend["counts"] != report.counts(backend["name"]):
            raise ValueError(f"the results of {quoted(backend['name'])} do not add up to its counts")


def _a(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{quoted(value)} is no {kind.__name__}")
    return value


def _text(value: object) -> str:
    return printable(_a(str, value))


def _texts(values: object) -> list[str]:
    return [_a(str, value) for value in _a(list, values)]


def _texts_by_name(values: object) -> dict[str, str]:
    return {name: _a(str, value) for name, value in _a(dict, values).items()}
