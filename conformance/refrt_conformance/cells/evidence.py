"""Who, besides refrt, confirms each case's expected values. tools/confirm_cells.py finds out, and writes the record."""

import enum
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from refrt.errors import RefrtError
from refrt_conformance.case import Content
from refrt_conformance.cells.fingerprint import Fingerprint

RECORD = Path(__file__).with_name("evidence.txt")
_VERSION_LINE = "version 1"


class Witness(enum.StrEnum):
    """A source of results that owes nothing to refrt's kernels."""

    ONNXRUNTIME = "onnxruntime"
    ONNX_REFERENCE = "onnx.reference"
    FUNCTION_BODY = "the operator's function body"
    TRANSLATION = "a peer on a translated model"
    DERIVATION = "a derivation from the spec"
    DISTRIBUTION = "the distribution of another's draws"


_LETTERS = dict(zip(Witness, "orbtsd", strict=True))


@dataclass(frozen=True)
class Evidence:
    """The witnesses that confirm one case of the generated suite, and those that contradict it."""

    confirmed_by: tuple[Witness, ...] = ()
    contradicted_by: tuple[Witness, ...] = ()
    """Those that ran the case, and gave other values, types or shapes."""

    def __str__(self) -> str:
        confirmed = f"confirmed by {_listed(self.confirmed_by) or 'nobody'}"
        return f"{confirmed}; contradicted by {_listed(self.contradicted_by)}" if self.contradicted_by else confirmed


class Entry(NamedTuple):
    evidence: Evidence
    fingerprint: Fingerprint
    """Of the case as the witnesses saw it."""


def recorded_evidence(name: str, content: Content) -> Evidence:
    """A case that has changed since the record was written has no evidence."""
    entry = read_record().get(name)
    return entry.evidence if entry and entry.fingerprint.matches(Fingerprint.of(content)) else Evidence()


@functools.cache
def read_record() -> Mapping[str, Entry]:
    return parse_record(RECORD.read_text(encoding="utf-8"))


def parse_record(text: str) -> dict[str, Entry]:
    version, *lines = [line for line in text.splitlines() if not line.startswith("#")]
    if version != _VERSION_LINE:
        raise RefrtError(f'the record of evidence starts with "{version}", not "{_VERSION_LINE}".\nReinstall refrt.')
    return {name: Entry(_evidence(letters), Fingerprint.parse(mark)) for name, letters, mark in map(str.split, lines)}


def format_record(entries: Mapping[str, Entry], peers: str) -> str:
    lines = [
        f"# Written by tools/confirm_cells.py, with {peers}.",
        "# Each line has a case, its witnesses and its fingerprint. A small letter confirms, a capital contradicts:",
        *(f"#   {letter}  {witness}" for witness, letter in _LETTERS.items()),
        _VERSION_LINE,
    ]
    for name, (evidence, fingerprint) in sorted(entries.items()):
        letters = _spelled(evidence.confirmed_by) + _spelled(evidence.contradicted_by).upper()
        lines.append(f"{name} {letters or '-'} {fingerprint}")
    return "\n".join([*lines, ""])


@functools.cache
def _evidence(letters: str) -> Evidence:
    return Evidence(
        tuple(witness for witness, letter in _LETTERS.items() if letter in letters),
        tuple(witness for witness, letter in _LETTERS.items() if letter.upper() in letters),
    )


def _spelled(witnesses: Iterable[Witness]) -> str:
    return "".join(_LETTERS[witness] for witness in witnesses)


def _listed(witnesses: tuple[Witness, ...]) -> str:
    return " and ".join(filter(None, (", ".join(witnesses[:-1]), *witnesses[-1:])))
