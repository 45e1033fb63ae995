"""The generated suite: seeded cases for every version of every operator, on every element type of its first input.

`grid` lists the cells, `recipes` says what to try in each, and `builder` makes one case's model when it is asked for.
The expected values come from refrt's reference kernels, and `evidence` tells who else confirms them.
"""

import functools

from refrt.errors import InvalidInputError, quoted, suggestion
from refrt.ops.registry import qualified_name
from refrt.values import dtypes
from refrt_conformance.case import Case, Suite
from refrt_conformance.cells.builder import build_case
from refrt_conformance.cells.evidence import Evidence, Witness, recorded_evidence
from refrt_conformance.cells.grid import all_cells
from refrt_conformance.cells.variants import variants_for, why_empty

__all__ = ["Evidence", "Witness", "evidence_for"]


def load() -> Suite:
    """The whole suite. A case's model is built when it is asked for."""
    cases, omitted = [], {}
    for cell in all_cells():
        names = variants_for(cell)
        if not names:
            omitted[cell.name] = why_empty(cell)
        labels = qualified_name(cell.domain, cell.operator), dtypes.display_name(cell.dtype)
        cases += [Case(f"{cell.name}_{name}", functools.partial(build_case, cell, name), *labels) for name in names]
    return Suite("cells", cases, omitted)


def evidence_for(name: str) -> Evidence:
    """Who confirms the expected values of the case with this name, as they come out on this machine."""
    cases = _cases_by_name()
    if name not in cases:
        raise InvalidInputError(f"the generated suite has no case {quoted(name)}.{suggestion(name, cases)}")
    return recorded_evidence(name, cases[name].load())


@functools.cache
def _cases_by_name() -> dict[str, Case]:
    return {case.name: case for case in load().cases}
