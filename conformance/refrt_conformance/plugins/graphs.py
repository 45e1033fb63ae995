"""Graphs of the nodes that a plugin claims, so that its fusions run. They grow on the fuzzer's builder."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from refrt.ops.registry import LATEST_OPSETS
from refrt.values import dtypes
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.arbiter.validity import is_valid
from refrt_conformance.diff.pieces import size_or_symbol
from refrt_conformance.fuzz.builder import Builder
from refrt_conformance.fuzz.elementwise import partner
from refrt_conformance.fuzz.generate import RECIPES
from refrt_conformance.fuzz.terms import FuzzTerm, require
from refrt_conformance.plugins.claims import Claims
from refrt_conformance.plugins.hosting import proto_of
from refrt_conformance.plugins.nodes import CHANGING, Node, Shape

_OPSETS = (17, *range(11, min(LATEST_OPSETS[""], 23) + 1))
_MOST_FUSED = ("Add", "Mul", "Sub", "Div", "Relu", "Neg", "Sigmoid", "Tanh")
_OUTSIDERS = ("Softsign", "Atan", "Sin", "Asinh", "Identity")
_MAX_PAIRS, _TRIES_PER_NODE, _LONG = 80, 12, 70
_LARGE = 300_007
_SHAPES = ((), (0,), (3, 0), (1,), (16,), (1025,), (4096,), (65_537,), (_LARGE,), (2, 3, 2, 3, 1, 2, 3, 5))
_SAMPLES = 509


class _ClaimedBuilder(Builder):
    """It refuses nodes that the plugin does not claim, except now and then, so that partitions have neighbours."""

    def __init__(self, seed: str, graphs: "Graphs", sets: int | None = None, outsiders: float = 0) -> None:
        super().__init__(seed)
        self.opset, self.float_type, self.sets = graphs.opset, graphs.dtype, sets or self.sets
        self._claimed, self.outsiders = graphs.claimed, outsiders
        self.only: list[str] = []
        """The operators of its chains, if they are not to be all."""

    def nodes(self, operator: str, count: int, *inputs: FuzzTerm | None, **attributes: Any) -> list[FuzzTerm]:
        is_claimed = inputs and inputs[0] is not None and (operator, inputs[0].dtype) in self._claimed
        require(is_claimed or self.chance(self.outsiders))
        return super().nodes(operator, count, *inputs, **attributes)


class Graphs:
    """Those of one element type, in the opset in which the plugin claims the most."""

    def __init__(self, claims: Claims, dtype: DType, nodes: Sequence[Node]) -> None:
        self.dtype = dtype
        self.opset = max(_OPSETS, key=lambda opset: len(_claimed_in(claims, opset)))
        self.claimed = _claimed_in(claims, self.opset)
        own = [node for node in nodes if node.cell.dtype == dtype and (node.cell.operator, dtype) in self.claimed]
        arities = {node.cell.operator: min(len(node.data), 2) for node in own if node.is_elementwise}
        self.links = {name: arity for name, arity in arities.items() if self._keeps_its_type(name, arity)}
        """The elementwise operators that can follow one another, with the number of their inputs."""
        binary = [name for name, arity in self.links.items() if arity == 2]
        self._staple = next((name for name in (*_MOST_FUSED, *binary) if name in binary), next(iter(self.links), ""))
        """Nodes of one operator are likely to end up in one partition, however many they are."""
        self._outsider = next((name for name in _OUTSIDERS if (name, dtype) not in self.claimed), "Identity")

    def _keeps_its_type(self, operator: str, arity: int) -> bool:
        b = _ClaimedBuilder("", self, sets=1)
        with b.attempt():
            require(b.node(operator, *[b.input([3], style="positive")] * arity).dtype == self.dtype)
        return _finished(b) is not None

    def pairs(self) -> list[tuple[str, str]]:
        """All, or else those of the operators that are fused most, and a fixed choice of the others."""
        every = list(itertools.product(self.links, self.links))
        random.Random(0).shuffle(every)
        return sorted(sorted(every, key=lambda pair: not set(pair) <= set(_MOST_FUSED))[:_MAX_PAIRS])

    def fused(self, first: str, second: str) -> Iterator[Trial | None]:
        """The first's result `t` in each place of the second, hidden and as an output. All operands differ."""
        forms = ["t"] if self.links[second] == 1 else ["tz", "zt", "tt", "tx", "yt"]
        shapes = [([5, 7], [5, 7], [5, 7]), ([5, 7], [7], [5, 1]), ([7], [1], [3, 7])]
        for form, variant in itertools.product(forms, range(len(shapes) + 1)):
            b = _ClaimedBuilder(f"{first}/{second}/{form}/{variant}", self, sets=1)
            x, y, z = (b.weights(s, self.dtype, fed=not n or variant != 1) for n, s in enumerate(shapes[variant % 3]))
            with b.attempt():
                terms = {"x": x, "y": y, "z": z, "t": b.node(first, *[x, y][: self.links[first]])}
                b.node(second, *(terms[letter] for letter in form))
            if len(b) and (variant in (0, 3) or "z" in form or form == "t"):
                yield _finished(b, [terms["t"]] * (variant == 3))

    def _link(
        self, b: _ClaimedBuilder, x: FuzzTerm | None = None, other: Callable[[FuzzTerm], FuzzTerm] | None = None
    ) -> FuzzTerm:
        x, operator = (
            x or b.pick(floats=False, fits=lambda x: x.dtype == self.dtype),
            b.choice(b.only or list(self.links)),
        )
        operands = [x] if self.links[operator] == 1 else [x, other(x) if other else partner(b, x)]
        return b.node(operator, *b.random.sample(operands, len(operands)))

    def _chain(
        self, b: _ClaimedBuilder, x: FuzzTerm, length: int, other: Callable[[FuzzTerm], FuzzTerm]
    ) -> list[FuzzTerm]:
        terms = [x]
        for _ in range(length * _TRIES_PER_NODE):
            with b.attempt():
                require(len(terms) <= length)
                result = self._link(b, terms[-1], other)
                require(result.is_finite and result.arrays[0].any())  # Nothing before it would show any more.
                terms.append(result)
        return terms

    def tangled(self, number: int) -> Iterator[Trial | None]:
        """Small graphs in which a node reads any earlier values, and some of those are outputs as well."""
        for repeat in range(8):
            b = _ClaimedBuilder(f"tangled/{number}/{repeat}", self, sets=1)
            terms = [b.weights(shape, self.dtype, fed=0.8) for shape in ([3, 11], [3, 11], [11], [3, 1])]
            for _ in range(b.between(3, 9)):
                with b.attempt():
                    start = terms[-1] if b.chance(0.7) else b.choice(terms)
                    terms.append(self._link(b, start, lambda _: b.choice(terms)))  # noqa: B023 (it is called at once)
            trial = _finished(b, [term for term in terms[4:] if b.chance(0.2)])
            yield _with_awkward_names(trial) if trial and repeat == 7 else trial

    def long(self) -> Iterator[Trial | None]:
        """More nodes, inputs and outputs than a fixed table is likely to have room for."""
        for length, shows_all in ((12, True), (20, False), (_LONG, False), (_LONG, True)):
            yield self._long(length, shows_all, [])
        yield from self.unbroken()

    def unbroken(self) -> Iterator[Trial | None]:
        yield self._long(_LONG, False, [self._staple])

    def _long(self, length: int, shows_all: bool, only: list[str]) -> Trial | None:
        b = _ClaimedBuilder(f"long/{length}/{shows_all}", self, sets=1)
        b.only = only
        chain = self._chain(b, b.input([2, 9], style="normal"), length, lambda _: b.weights([9], self.dtype, fed=0.6))
        return _finished(b, chain[1:] * shows_all)

    def wide(self) -> Iterator[Trial | None]:
        """Nodes side by side, each with inputs and an output of its own."""
        b = _ClaimedBuilder("wide", self, sets=1)
        for _ in range(_LONG):
            with b.attempt():
                b.node(self._staple, *(b.input([9], style="positive") for _ in range(self.links[self._staple])))
        yield _finished(b)

    def _chains(self) -> list[Trial]:
        """One of a single operator and one of any. All their inputs have one shape."""

        def chain(only: list[str], length: int) -> Trial | None:
            b = _ClaimedBuilder(f"chain/{length}", self, sets=1)
            b.only = only
            self._chain(b, b.input([_SAMPLES], style="normal"), length, lambda x: b.input(x.shape, style="normal"))
            return _finished(b)

        return list(filter(None, (chain([self._staple], 3), chain([], 5))))

    def sizes(self) -> Iterator[Trial | None]:
        """A partition's inner values have memory of their own, which no single node tries."""
        return (_resized(chain, [shape]) for chain in self._chains() for shape in _SHAPES)

    def changing(self) -> Iterator[Trial | None]:
        return (_resized(chain, [(size,) for size in (*CHANGING, 0, 9)]) for chain in self._chains())

    def extremes(self) -> Iterator[Trial | None]:
        """Allocators have other paths for the smallest blocks and for large ones."""
        return (_resized(chain, [(1,), (0,), (_LARGE,), (2,)]) for chain in self._chains()[:1])

    def branches(self) -> Iterator[Trial | None]:
        """Partitions within both branches of an If, which read values from around it. The host offers each apart."""
        b = _ClaimedBuilder("branches", self, sets=2)
        b.only = [self._staple]

        def chain(x: FuzzTerm, length: int) -> FuzzTerm:
            return self._chain(b, x, length, lambda _: b.weights([7], self.dtype, fed=0.5))[-1]

        with b.attempt():
            x, bodies = chain(b.input([3, 7], style="normal"), 1), {}
            for name, length in (("then_branch", 2), ("else_branch", 3)):
                with b.body() as body:
                    y, b.outsiders = chain(x, length), 1
                    bodies[name], b.outsiders = body.returning(y), 0
            chain(b.control("If", [b.given([np.array(True), np.array(False)])], 1, **bodies)[0], 2)
        yield _finished(b)

    def split(self, size: int) -> Iterator[Trial | None]:
        """Partitions around nodes that the plugin leaves to the host: with fixed shapes, and with changing ones."""
        for rows in ((size // 8,) * 3, (size // 8, 3, size // 16)):
            b = _ClaimedBuilder(f"split/{rows}", self, sets=len(rows))
            x = start = b.input([rows, 8], style="normal")
            other = functools.partial(lambda b, start, _: b.choice([start, b.weights([8], self.dtype)]), b, start)
            shown = []
            for length in (4, 3, 5):
                x = self._chain(b, x, length, other)[-1]
                shown.append(x)
                b.outsiders = 1
                with b.attempt():
                    x = b.node(self._outsider, x)
                b.outsiders = 0
            yield _finished(b, [term for term in shown if term is not start])

    def mismatched(self) -> Iterator[Trial | None]:
        """The last node's operands do not fit in the second data set, so a run fails with work half done."""
        for operator in [name for name, arity in self.links.items() if arity == 2][:1]:
            b = _ClaimedBuilder("mismatched", self, sets=3)
            x, y = (b.input([sizes], style="positive") for sizes in ((4, 6, 9), (4, 1, 9)))
            with b.attempt():
                b.node(operator, b.node(operator, b.node(operator, x, x), x), y)
            if trial := _finished(b):
                before, valid, after = trial.feeds
                yield Trial(trial.model, [before, {**valid, y.name: before[y.name]}, after])

    def fuzzed(self, number: int) -> Iterator[Trial | None]:
        """The fuzzer's patterns, as far as the plugin claims them."""
        recipes: list[Callable[[_ClaimedBuilder], FuzzTerm]] = [*RECIPES, self._link]
        for repeat in range(4):
            b = _ClaimedBuilder(f"fuzzed/{number}/{repeat}", self, outsiders=0.03)
            size = b.between(2, 12)
            for recipe in b.random.choices(recipes, [*RECIPES.values(), 30], k=size * _TRIES_PER_NODE):
                if len(b) < size:
                    with b.attempt():
                        b.offer(recipe(b))
            yield _finished(b)


def _claimed_in(claims: Claims, opset: int) -> set[tuple[str, DType]]:
    standard = (cell for cell in claims.taken if not cell.domain and cell.version <= opset)
    return {
        (c.operator, c.dtype) for c in standard if onnx.defs.get_schema(c.operator, opset).since_version == c.version
    }


def graph_types(claims: Claims) -> list[DType]:
    claimed = {cell.dtype for cell in claims.taken}
    return [dtype for dtype in (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.FLOAT64, dtypes.BFLOAT16) if dtype in claimed]


def _finished(b: Builder, shown: Sequence[FuzzTerm] = ()) -> Trial | None:
    trial = b.finish()
    model = proto_of(trial)
    outputs = {output.name for output in model.graph.output}
    model.graph.output.extend(term.declared(sized=False) for term in dict.fromkeys(shown) if term.name not in outputs)
    return Trial(model, trial.feeds) if len(b) and is_valid(model) else None


def _resized(trial: Trial, shapes: Sequence[Shape]) -> Trial:
    """An elementwise model with a data set of each shape. All inputs are sampled alike, so no result is new."""
    model, numbers = proto_of(trial), np.random.default_rng(0)
    sizes = [size_or_symbol(axis) for axis in zip(*shapes, strict=True)]
    for values, shape in ((model.graph.input, sizes), (model.graph.output, [None] * len(sizes))):
        for value in values:
            value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))
    picks = [numbers.integers(_SAMPLES, size=shape) for shape in shapes]
    return Trial(model, [{name: np.asarray(x[pick]) for name, x in trial.feeds[0].items()} for pick in picks])


def _with_awkward_names(trial: Trial) -> Trial:
    """Long names, of which each starts as the earlier ones do, and nodes without any."""
    model = proto_of(trial)
    graph, names = model.graph, dict[str, str]()

    def renamed(name: str) -> str:
        return names.setdefault(name, "/model/größe 1/" * 20 + "x" * (64 - len(names)))

    for item in graph.input:
        item.name = renamed(item.name)
    for tensor in graph.initializer:
        tensor.name = renamed(tensor.name)
    for node in graph.node:
        node.name, node.input[:], node.output[:] = "", list(map(renamed, node.input)), list(map(renamed, node.output))
    for item in graph.output:
        item.name = renamed(item.name)
    return Trial(model, [{names[name]: value for name, value in feeds.items()} for feeds in trial.feeds])
