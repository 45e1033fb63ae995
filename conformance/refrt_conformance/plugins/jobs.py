"""The cases of a check: for all that a plugin claims, which models to make, and to which use to put them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from refrt.values import dtypes
from refrt_conformance.arbiter.precision import ROUNDING_TYPES, limits
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.case import Case, Content
from refrt_conformance.cells.builder import build_case
from refrt_conformance.cells.grid import Cell
from refrt_conformance.cells.variants import variants_for
from refrt_conformance.plugins import contexts, hosting, scenarios
from refrt_conformance.plugins.claims import Claims
from refrt_conformance.plugins.graphs import Graphs, graph_types
from refrt_conformance.plugins.hosting import Use
from refrt_conformance.plugins.nodes import Node

USES: dict[str, Use] = {
    "results": hosting.results,
    "exact": scenarios.exact,
    "domain": scenarios.foreign,
    "refusal": scenarios.refusal,
    "repeats": scenarios.repeats,
    "sessions": scenarios.neighbours,
    "streams": scenarios.streams,
    "threads": scenarios.threads,
    "leaks": scenarios.growth,
    "context": contexts.save,
    "onnxruntime": scenarios.in_onnxruntime,
}
HARDER_USES = {
    "repeats": 64,
    "sessions": 64,
    "streams": 4096,
    "threads": 8192,
    "leaks": 2048,
    "context": 64,
    "onnxruntime": 4096,
}
"""Those that follow the plain use of each model, each with the size of tensors that suits it."""
RACES = ("streams", "threads")
"""These show more faults when the plugin's threads have the cores to themselves."""

_Trials = Callable[[], Iterable[Trial | None]]
_OfNode = Callable[[Node], Iterable[Trial | None]]
_IEEE_OPERATORS = ("Abs", "Add", "Identity", "Mul", "Neg", "Relu", "Sub")
_IEEE_VALUES: dict[str, Callable[[np.dtype], list[float]]] = {
    "zeros": lambda dtype: [0.0, -0.0, 1, -1],
    "subnormals": lambda dtype: [1, 2, *(sign * float(limits(dtype).smallest_normal) / 4 for sign in (1, -1))],
    "nan": lambda dtype: [np.nan, np.inf, -np.inf, 1],
    "rounding": lambda dtype: [(-1.37) ** power / 7 for power in range(16)],
}
_TANGLED, _FUZZED = 8, 8


@dataclass(frozen=True)
class Job:
    """A case of generated models. It passes if none fails and the plugin takes one."""

    name: str
    operator: str
    dtype: str
    trials: _Trials
    use: str = "results"

    def as_case(self) -> Case:
        """For selection and reports, which never load it."""
        return Case(self.name, _unloadable, self.operator, self.dtype)


def _unloadable() -> Content:
    raise NotImplementedError


def generate(claims: Claims, is_exact: bool) -> list[Job]:
    """Small and plain work comes first, since a fault is easiest to read there. `is_exact` adds the IEEE cases."""
    nodes = [Node(cell, claims.taken[cell]) for cell in claims.newest()]
    all_graphs = [Graphs(claims, dtype, nodes) for dtype in graph_types(claims)]
    firsts = [next(group) for _, group in itertools.groupby(nodes, key=lambda node: node.cell.operator)]
    cases = dict.fromkeys([*((cell, name) for cell in claims.taken for name in variants_for(cell)), *claims.others])
    return [
        *(_job(cell, variant, functools.partial(_of_cell, cell, variant)) for cell, variant in cases),
        *(job for node in nodes if node.data for job in _of_node(node, is_exact)),
        *(job for graphs in all_graphs for job in _of_graphs(graphs)),
        *(job for node in firsts if node.data for job in _harder_for_node(node)),
        *(job for graphs in all_graphs[:1] if graphs.links for job in _harder_for_graphs(graphs)),
    ]


def _job(cell: Cell, suffix: str, trials: _Trials, use: str = "results") -> Job:
    return Job(f"{cell.name}_{suffix}", cell.operator, dtypes.display_name(cell.dtype), trials, use)


def _node_job(node: Node, suffix: str, trials: _OfNode, use: str = "results") -> Job:
    return _job(node.cell, suffix, functools.partial(node.afresh, trials), use)


def _of_cell(cell: Cell, variant: str) -> list[Trial]:
    content = build_case(cell, variant)
    return [Trial(content.model, [data_set.feeds for data_set in content.data_sets])]


def _of_node(node: Node, is_exact: bool) -> Iterator[Job]:
    kinds: dict[str, _OfNode] = {
        "all_sizes": Node.sizes,
        "all_empty": Node.empty,
        "changing_shapes": Node.changing,
        "initializers": Node.constants,
    }
    if node.is_elementwise:
        kinds |= {"all_ranks": Node.ranks, "all_values": Node.values}
    if node.broadcasts:
        kinds["all_broadcasts"] = Node.broadcasting
    yield from (_node_job(node, suffix, trials) for suffix, trials in kinds.items())
    if is_exact and node.cell.operator in _IEEE_OPERATORS and node.cell.dtype in ROUNDING_TYPES:
        for name, numbers in _IEEE_VALUES.items():
            yield _node_job(node, f"ieee_{name}", functools.partial(_crossed, numbers), "exact")


def _crossed(numbers: Callable[[np.dtype], list[float]], node: Node) -> list[Trial | None]:
    return [node.crossed(numbers)]


def _harder_for_node(node: Node) -> Iterator[Job]:
    yield _node_job(node, "domain", functools.partial(Node.specimens, size=8), "domain")
    if len(node.data) > 1:
        yield _node_job(node, "refusal", Node.mismatched, "refusal")
    for use, size in HARDER_USES.items():
        trials = _with_variants if use == "context" else Node.specimens
        yield _node_job(node, use, functools.partial(trials, size=size), use)


def _with_variants(node: Node, size: int) -> Iterator[Trial | None]:
    """A context must hold the attributes too."""
    yield from node.specimens(size)
    for name, call in variants_for(node.cell).items():
        yield from _of_cell(node.cell, name) if call.keywords else ()


def _graph_job(graphs: Graphs, name: str, trials: _Trials, use: str = "results") -> Job:
    dtype = dtypes.display_name(graphs.dtype)
    return Job(f"graph_{dtype}_{name}", "(model)", dtype, trials, use)


def _of_graphs(graphs: Graphs) -> Iterator[Job]:
    for pair in graphs.pairs():
        yield _graph_job(graphs, "_".join(pair), functools.partial(graphs.fused, *pair))
    if graphs.links:
        yield from (_graph_job(graphs, f"tangled_{n}", functools.partial(graphs.tangled, n)) for n in range(_TANGLED))
        kinds: dict[str, _Trials] = {
            "long": graphs.long,
            "wide": graphs.wide,
            "all_sizes": graphs.sizes,
            "changing_shapes": graphs.changing,
            "branches": graphs.branches,
        }
        yield from (_graph_job(graphs, name, trials) for name, trials in kinds.items())
        yield _graph_job(graphs, "split", functools.partial(graphs.split, 40_000))
    yield from (_graph_job(graphs, f"fuzzed_{n}", functools.partial(graphs.fuzzed, n)) for n in range(_FUZZED))


def _harder_for_graphs(graphs: Graphs) -> Iterator[Job]:
    def trials(use: str, size: int) -> Iterator[Trial | None]:
        yield from graphs.split(size)
        if use in ("context", "onnxruntime"):
            yield from itertools.chain(itertools.islice(graphs.tangled(0), 3), graphs.long(), graphs.branches())
        elif use == "leaks":
            yield from itertools.chain(graphs.extremes(), graphs.unbroken())

    yield _graph_job(graphs, "refusal", graphs.mismatched, "refusal")
    yield from (_graph_job(graphs, use, functools.partial(trials, use, size), use) for use, size in HARDER_USES.items())
