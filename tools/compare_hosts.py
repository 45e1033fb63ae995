"""Runs the backend suite on a plugin under refrt and under onnxruntime, and lists the cases in which the hosts differ.

python tools/compare_hosts.py libonnxruntime_providers_qnn.so --option backend_path=libQnnHtp.so

A case counts if the plugin takes all of its nodes under either host. The hosts agree if the outputs have the same bits,
or if the case fails under both. The exit status is 1 if the plugin takes a case under both and they disagree.
"""

import argparse
import hashlib
import importlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from refrt_conformance.backends import open_backend, opener
from refrt_conformance.backends.base import Settings
from refrt_conformance.backends.plugin_names import IN_ONNXRUNTIME, IN_REFRT, with_options
from refrt_conformance.case import Case, Content
from refrt_conformance.results import Status, gist, one_line
from refrt_conformance.runner import by_tolerance, status_of
from refrt_conformance.suites import load_suites
from refrt_conformance.workers import Crashed, TimedOut, Worker, spread

TIMEOUT = 60.0
UNCLAIMED = (Status.DECLINED, Status.UNSUPPORTED)
SAME, FAILS, DIFFERENT = "the same bits under both", "fail under both", "DIFFERENT"


class Outcome(NamedTuple):
    status: Status
    detail: str
    digest: str = ""
    """Of the outputs, if there are any."""


def content_of(value: Any) -> bytes:
    if isinstance(value, list):
        return b"".join(map(content_of, value))
    array = np.asarray(value)
    return repr((array.shape, array.tolist())).encode() if array.dtype == object else array.tobytes()


def attempt(backend: str, content: Content) -> Outcome:
    """Neither host optimizes, so that the plugin gets the same nodes from both."""
    try:
        outputs = open_backend(backend).prepare(content.model, Settings(optimize=False))(content.data_sets[0].feeds)
    except Exception as error:
        return Outcome(*status_of(error))
    with np.errstate(all="ignore"):
        flaw = by_tolerance(content, content.data_sets[0], outputs)
    return Outcome(Status.WRONG if flaw else Status.PASS, flaw or "", hashlib.sha256(content_of(outputs)).hexdigest())


def outcomes(backend: str, cases: Sequence[Case], jobs: int) -> dict[str, Outcome]:
    importable = importlib.import_module(Path(__file__).stem).attempt  # A worker does not have __main__.

    def run(worker: Worker, case: Case) -> tuple[str, Outcome]:
        try:
            return case.name, worker.call(importable, backend, case.load())
        except (Crashed, TimedOut) as error:
            return case.name, Outcome(*status_of(error))

    return dict(spread(run, cases, jobs, TIMEOUT, opener(backend)))


def verdict(ours: Outcome, theirs: Outcome) -> tuple[str, str] | None:
    """The heading under which a case goes, and its cause."""
    if ours.status in UNCLAIMED and not theirs.digest:
        return None
    if theirs.status == Status.UNSUPPORTED:
        return f"onnxruntime cannot load the model (refrt: {ours.status})", gist(theirs.detail)
    if theirs.status == Status.DECLINED:
        return f"taken only under refrt ({ours.status})", gist(theirs.detail)
    if ours.status in UNCLAIMED:
        return f"taken only under onnxruntime ({theirs.status})", gist(ours.detail)
    if ours.digest == theirs.digest:
        return SAME if ours.digest else FAILS, ""
    return DIFFERENT, f"refrt: {ours.status} {gist(ours.detail)} / onnxruntime: {theirs.status} {gist(theirs.detail)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library")
    parser.add_argument("--option", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("-k", "--keyword", action="append", default=[], help="only cases with this in their name")
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="only the Ith of N parts")
    parser.add_argument("-j", "--jobs", type=int, default=1)
    parser.add_argument("-v", "--verbose", action="store_true", help="give both hosts' messages for each difference")
    arguments = parser.parse_args()
    options = dict(option.partition("=")[::2] for option in arguments.option)
    backends = with_options([IN_REFRT + arguments.library, IN_ONNXRUNTIME + arguments.library], options)
    part, parts = map(int, arguments.shard.split("/"))
    cases = [case for case in load_suites().cases if any(word in case.name for word in arguments.keyword or [""])]
    ours, theirs = (outcomes(backend, cases[part - 1 :: parts], arguments.jobs) for backend in backends)

    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(ours):
        if judged := verdict(ours[name], theirs[name]):
            found[judged[0]][judged[1]].append(name)
    for heading, causes in sorted(found.items()):
        print(f"{sum(map(len, causes.values()))} of {len(ours)}: {heading}")
        for cause, names in causes.items() if heading not in (SAME, FAILS) else ():
            print(f"  {cause}\n    {' '.join(names)}")
            for outcome in (ours[names[0]], theirs[names[0]]) if arguments.verbose else ():
                print(f"      {outcome.status}: {one_line(outcome.detail, 500)}")
    return int(DIFFERENT in found)


if __name__ == "__main__":
    sys.exit(main())
