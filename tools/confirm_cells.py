"""Puts the generated suite before its witnesses, writes their verdicts into the package, and prints a summary.

    tools/confirm_cells.py                 every case
    tools/confirm_cells.py -k Softmax      only these, as for `refrt conformance -k`; the rest of the record stays
    tools/confirm_cells.py --changed       only the cases that are no longer those in the record
    tools/confirm_cells.py --check         writes nothing, and exits with 1 if there are such cases

The witnesses are in tests/conformance/witnesses, and docs/generated-suite.md explains them.
"""

import argparse
import collections
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from rich.console import Console
from rich.progress import track

from refrt._files import write_atomically
from refrt.errors import RefrtError
from refrt_conformance import cells
from refrt_conformance.backends import version_of
from refrt_conformance.cells.evidence import RECORD, Entry, Evidence, Witness, format_record, parse_record
from refrt_conformance.cells.fingerprint import Fingerprint
from refrt_conformance.suites import Selection
from tests.conformance.witnesses.hearing import PEERS, hear, weigh

_MAX_OPERATORS = 20


def count_table(evidence: Sequence[Evidence]) -> list[str]:
    """A Markdown table. Witnesses are listed from the strongest, so the middle column counts each case once."""
    strongest = collections.Counter(found.confirmed_by[:1] for found in evidence)
    lines = ["| Witness | Confirms | Of those, confirmed by no witness above | Contradicts |", "|---|--:|--:|--:|"]
    for witness in Witness:
        confirms = sum(witness in found.confirmed_by for found in evidence)
        contradicts = sum(witness in found.contradicted_by for found in evidence)
        lines.append(f"| {witness} | {confirms:,} | {strongest[witness,]:,} | {contradicts:,} |")
    return [*lines, f"| nobody | | {strongest[()]:,} | |"]


def summary(evidence: Mapping[str, Evidence]) -> Iterator[str]:
    unconfirmed = [name for name, found in evidence.items() if not found.confirmed_by]
    disputed = [name for name, found in evidence.items() if found.confirmed_by and found.contradicted_by]
    unsettled = [name for name in disputed if Witness.DERIVATION not in evidence[name].confirmed_by]
    yield f"{len(evidence) - len(unconfirmed):,} of {len(evidence):,} cases are confirmed.\n"
    yield from count_table([*evidence.values()])
    yield f"\nUnconfirmed: {_by_operator(unconfirmed)}"
    yield f"Confirmed, but contradicted too: {len(disputed):,}"
    yield f"Of those, not settled by a derivation: {_by_operator(unsettled)}"


def _by_operator(names: Iterable[str]) -> str:
    counts = collections.Counter(name.partition("_")[0] for name in names)
    operators = ", ".join(f"{operator} {count}" for operator, count in sorted(counts.most_common(_MAX_OPERATORS)))
    return f"{counts.total():,} ({operators}{', ...' * (len(counts) > _MAX_OPERATORS)})" if counts else "0"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", dest="keywords", metavar="TEXT", action="append", default=[], help="repeatable")
    parser.add_argument("--changed", action="store_true")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--explain", action="store_true", help="print what each witness says of a case in doubt")
    parser.add_argument("--record", type=Path, default=RECORD, help="another file than the package's")
    options = parser.parse_args(arguments)

    suite = cells.load()
    try:
        cases = Selection(options.keywords).apply(suite)
        entries = parse_record(options.record.read_text(encoding="utf-8")) if options.record.exists() else {}
    except RefrtError as error:
        parser.error(str(error))
    changed = sorted(entries.keys() - {case.name for case in suite.cases})
    for name in changed:
        del entries[name]
    for case in track(cases, "Cases", console=Console(stderr=True), transient=True):
        content = case.load()
        fingerprint = Fingerprint.of(content)
        if case.name not in entries or not entries[case.name].fingerprint.matches(fingerprint):
            changed.append(case.name)
        elif options.changed:
            continue
        if options.check:
            continue
        heard = hear(content)
        evidence = weigh(heard)
        entries[case.name] = Entry(evidence, fingerprint)
        if options.explain and (evidence.contradicted_by or not evidence.confirmed_by):
            print(case.name, *(f"  {who}: {said.words or 'agrees'}" for who, said in heard.items()), sep="\n")

    print(f"New, changed or gone since the record was written: {_by_operator(changed)}")
    if options.check:
        return 1 if changed else 0
    peers = " and ".join(f"{peer} {version_of(peer)}" for peer in PEERS)
    write_atomically(options.record, format_record(entries, peers))
    print(*summary({case.name: entries[case.name].evidence for case in cases}), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
