"""Finds out which operators a plugin claims, in which versions and types, by offering it the cells' models."""

import collections
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from refrt.errors import InvalidInputError, ProviderError, RefrtError, quoted, suggestion
from refrt.values import dtypes
from refrt_capi.check.subject import Subject
from refrt_conformance.backends.base import Declined
from refrt_conformance.backends.plugin_names import IN_REFRT
from refrt_conformance.cells.builder import build_model
from refrt_conformance.cells.grid import Cell, all_cells
from refrt_conformance.cells.variants import variants_for
from refrt_conformance.plugins import hosting
from refrt_conformance.results import Status

_COMMON_OPSET = 17
_COMMON_TYPES = tuple(map(dtypes.from_schema_name, ("float", "float16", "int64", "uint8")))
_MAX_DEATHS = 2
"""For one version of an operator, which is then offered no more."""

Offer = Callable[[Cell, str], Status]


@dataclass
class Claims:
    taken: dict[Cell, str] = field(default_factory=dict)
    """Each cell that the plugin takes, with the first variant that it took."""
    others: list[tuple[Cell, str]] = field(default_factory=list)
    """The cases in which it failed as it was offered the node, or took only nodes around it or within it."""

    @property
    def operators(self) -> list[str]:
        return sorted({cell.operator for cell in self.taken})

    def newest(self) -> list[Cell]:
        """For each operator and type, the last version that is taken. An operator's most common type comes first."""
        found = {(cell.operator, cell.dtype): cell for cell in sorted(self.taken, key=lambda cell: cell.version)}
        order = [*_COMMON_TYPES, *dtypes.ALL]
        return sorted(found.values(), key=lambda cell: (cell.operator, order.index(cell.dtype)))

    def summary(self) -> str:
        by_types = collections.defaultdict(list)
        for operator, types in self.as_json().items():
            by_types[", ".join(types)].append(operator)
        return "it claims " + "; ".join(f"{', '.join(names)} in {types}" for types, names in by_types.items())

    def as_json(self) -> dict[str, list[str]]:
        groups = itertools.groupby(self.newest(), key=lambda cell: cell.operator)
        return {operator: [dtypes.display_name(cell.dtype) for cell in cells] for operator, cells in groups}


def offer(subject: Subject, cell: Cell, variant: str) -> Status:
    """In the plugin's process. PASS means that it took the node, and UNSUPPORTED only others, as in a loop's body."""
    taken: list[str] = []

    def load(subject: Subject) -> None:
        try:
            with hosting.session_of(subject, build_model(cell, variant)[0]) as session:
                taken.extend(item.operator for item in session.placements if item.provider.startswith(IN_REFRT))
        except ProviderError:
            raise
        except RefrtError as error:  # It is refrt that refuses the model.
            raise Declined from error

    status = hosting.attempt(subject, load).status
    is_taken = any(name.rpartition("::")[2] == cell.operator for name in taken)  # Channels-last has a domain.
    return Status.UNSUPPORTED if status == Status.PASS and not is_taken else status


def declines_outright(subject: Subject, cells: list[Cell]) -> bool:
    """In the plugin's process. Most operators need no more than this one call."""
    return all(offer(subject, *case) == Status.DECLINED for case in _first_offers(cells))


def cells_by_operator(only: Collection[str] = ()) -> dict[str, list[Cell]]:
    """The cells of all operators, or of `only` those."""
    found = collections.defaultdict(list)
    for cell in all_cells():
        found[cell.operator].append(cell)
    by_name = {name.lower(): name for name in found}
    for name in only:
        if name.lower() not in by_name:
            raise InvalidInputError(f"ONNX has no operator {quoted(name)}.{suggestion(name, found)}")
    return {by_name[name]: found[by_name[name]] for name in map(str.lower, only or found)}


def discover(cells: list[Cell], ask: Offer) -> Claims:
    """What is claimed of one operator. A few offers tell whether it is worth making all of them."""
    claims = Claims()
    answers: dict[tuple[Cell, str], Status] = {}

    def answer(cell: Cell, variant: str) -> Status:
        earlier = (status for (other, _), status in answers.items() if other.version == cell.version)
        deaths = sum(status in (Status.CRASH, Status.TIMEOUT) for status in earlier)
        if (cell, variant) not in answers and deaths < _MAX_DEATHS:
            answers[cell, variant] = ask(cell, variant)
        return answers.get((cell, variant), Status.DECLINED)

    if any(answer(*case) == Status.PASS for case in _first_offers(cells)):
        for cell in cells:
            if variant := next((name for name in variants_for(cell) if answer(cell, name) == Status.PASS), None):
                claims.taken[cell] = variant
    claims.others += [case for case, status in answers.items() if status not in (Status.PASS, Status.DECLINED)]
    return claims


def _first_offers(cells: list[Cell]) -> Iterator[tuple[Cell, str]]:
    """Every version in its main type, and one common version in every variant and in the common types."""
    versions = {cell.version for cell in cells if not cell.schema.deprecated}
    usual = max((version for version in versions if version <= _COMMON_OPSET), default=min(versions, default=0))
    for cell in cells:
        is_main_type, is_usual = cell.dtype == cell.schema.first.elements[0], cell.version == usual
        if is_main_type or (is_usual and cell.dtype in _COMMON_TYPES):
            variants = list(variants_for(cell))
            yield from ((cell, variant) for variant in (variants if is_main_type and is_usual else variants[:1]))
