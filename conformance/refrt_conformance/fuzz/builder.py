"""Grows a graph node by node. Each node runs as it is added, on every data set, so the graph is always valid."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper, numpy_helper

from refrt.errors import RefrtError
from refrt.ops.kernel import Kernel
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.program import Program, literally
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.comparison import widened
from refrt_conformance.fuzz.terms import FuzzTerm, Misfit, Size, is_fixed, require
from refrt_conformance.randomness import with_inner_nodes

T = TypeVar("T")

_OPSETS = (11, 12, 13, 13, 14, 17, 17, 18, 18, 19, 20, 21, 21, 22, 23)
_SMALL_SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8)
# Around the widths of vectors and of register tiles.
_LARGE_SIZES = (9, 12, 13, 15, 16, 16, 17, 24, 31, 32, 32, 33, 47, 48, 49, 63, 64, 65, 80, 96, 100, 127, 129, 257, 515)
_MAX_ELEMENTS, _MAX_INPUT_ELEMENTS = 300_000, 30_000
_MAX_MAGNITUDE = 1e9
_SPECIALS = (np.nan, np.inf, -np.inf, 0.0, -0.0)


class Builder:
    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self._numbers = np.random.default_rng(self.random.getrandbits(64))
        self.opset = self.choice(_OPSETS)
        self.sets = self.choice((1, 3))
        self.float_type = np.dtype(self.choice(["float32"] * 12 + ["float16", "float64"]))
        self._specials, self._empties = self.chance(0.2), self.chance(0.08)
        self._symbols = [tuple(self.count() for _ in range(self.sets)) for _ in range(3)]
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[FuzzTerm] = []
        self._constants: list[FuzzTerm] = []
        self._computed: list[FuzzTerm] = []
        self._offered: list[FuzzTerm] = []
        """The results of whole recipes, which later ones prefer to the values within a recipe."""
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._nodes)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def choice(self, items: Sequence[T]) -> T:
        require(items)
        return self.random.choice(items)

    def between(self, low: int, high: int) -> int:
        require(low <= high)
        return self.random.randint(low, high)

    def axis(self, x: FuzzTerm) -> int:
        """Any axis, counted from either end. The last is the likeliest, as in real models."""
        axis = x.rank - 1 if x.rank and self.chance(0.35) else self.between(0, x.rank - 1)
        return axis - x.rank * self.chance(0.5)

    def axes(self, x: FuzzTerm) -> list[int]:
        count = self.between(1, x.rank)
        axes = range(x.rank - count, x.rank) if self.chance(0.5) else self.random.sample(range(x.rank), count)
        return [axis - x.rank * self.chance(0.5) for axis in axes]

    def count(self) -> int:
        """A size that is the same in all data sets."""
        if self._empties and self.chance(0.2):
            return 0
        return self.choice(_SMALL_SIZES if self.chance(0.6) else _LARGE_SIZES)

    def size(self) -> Size:
        return self.choice(self._symbols) if self.chance(0.45) else self.as_size(self.count())

    def as_size(self, size: int | Size) -> Size:
        return (size,) * self.sets if isinstance(size, int) else size

    def any_shape(self, rank: int) -> list[Size]:
        shape = [self.size() for _ in range(rank)]
        while _max_elements(shape) > _MAX_INPUT_ELEMENTS:
            shape[self.between(0, rank - 1)] = self.as_size(self.choice(_SMALL_SIZES))
        return shape

    def _values(self, shape: Sequence[int], dtype: DType, style: str, scale: float) -> Array:
        require(math.prod(shape) <= _MAX_ELEMENTS)
        if dtype == dtypes.BOOL:
            return np.asarray(self._numbers.random(shape) < 0.6)
        if dtype in dtypes.INTEGERS:
            info = np.iinfo(dtype)
            reach = info.max if dtype.itemsize == 1 else info.max // 4096 if style == "wide" else 9
            least = 1 if style == "positive" else max(info.min, -reach)
            return np.asarray(self._numbers.integers(least, reach, shape, dtype, endpoint=True))
        values = np.asarray(self._numbers.standard_normal(shape))
        if style == "positive":
            values = np.abs(values) + 0.25
        elif style == "ties":
            values = np.round(values * 4) / 2
        elif style == "wide":
            values = values * 30
        elif style == "offset":  # A variance from the mean of squares fails here.
            values = values + (300 if dtype.itemsize > 2 else 4)
        return np.array(values * scale, dtype)

    def _style(self) -> str:
        return self.choice(["normal"] * 8 + ["ties", "ties", "wide", "offset"])

    def input(self, shape: Sequence[int | Size], dtype: npt.DTypeLike | None = None, style: str = "") -> FuzzTerm:
        """With a style, the values are finite."""
        kind, sizes = np.dtype(dtype or self.float_type), [self.as_size(size) for size in shape]
        chosen = style or self._style()
        arrays = [self._values([size[i] for size in sizes], kind, chosen, 1) for i in range(self.sets)]
        if self._specials and not style and kind in dtypes.FLOATS and self.chance(0.6):
            for array in arrays:
                for _ in range(min(array.size, self.between(1, 3))):
                    array.flat[self.between(0, array.size - 1)] = self.choice(_SPECIALS)
        return self.given(arrays)

    def given(self, arrays: Sequence[Array]) -> FuzzTerm:
        self._inputs.append(FuzzTerm(f"x{len(self._inputs)}", tuple(arrays)))
        return self._inputs[-1]

    def constant(self, value: Any, dtype: npt.DTypeLike = np.int64) -> FuzzTerm:
        self._constants.append(FuzzTerm(f"c{len(self._constants)}", (np.array(value, dtype),) * self.sets))
        return self._constants[-1]

    def weights(
        self, shape: Sequence[int | Size], dtype: DType, style: str = "normal", scale: float = 1, fed: float = 0.15
    ) -> FuzzTerm:
        """A constant; or an input, now and then, and whenever its shape varies."""
        sizes = [self.as_size(size) for size in shape]
        if self.chance(fed) or not all(map(is_fixed, sizes)):
            return self.given([self._values([s[i] for s in sizes], dtype, style, scale) for i in range(self.sets)])
        return self.constant(self._values([size[0] for size in sizes], dtype, style, scale), dtype)

    def indices(self, shape: Sequence[int | Size], bound: Size, dtype: npt.DTypeLike = np.int64) -> FuzzTerm:
        """Valid indices into an axis of size `bound`, some of them negative."""
        sizes, low = [self.as_size(size) for size in shape], -1 if self.chance(0.5) else 0
        require(min(bound) > 0 and _max_elements(sizes) <= _MAX_ELEMENTS)
        if all(map(is_fixed, sizes)) and self.chance(0.5):
            return self.constant(self._numbers.integers(low * min(bound), min(bound), [s[0] for s in sizes]), dtype)
        drawn = [self._numbers.integers(low * n, n, [s[i] for s in sizes]) for i, n in enumerate(bound)]
        return self.given([np.array(values, dtype) for values in drawn])

    def existing(self, fits: Callable[[FuzzTerm], object]) -> FuzzTerm | None:
        """A recent value is the likeliest, which makes chains. Any may be taken, which gives values several readers."""
        numeric = [term for term in self._computed if term.dtype != dtypes.STRING]
        found = [term for term in (*self._offered, *numeric[-1:]) if fits(term)]
        if self.chance(0.15):  # One from within a pattern, which then may not be fused away.
            found = [term for term in numeric if fits(term)]
            return self.choice(found) if found else None
        return (found[-1] if self.chance(0.7) else self.choice(found)) if found else None

    def pick(
        self, ranks: Sequence[int] = range(6), floats: bool = True, fits: Callable[[FuzzTerm], object] = bool
    ) -> FuzzTerm:
        found = self.existing(lambda x: x.rank in ranks and (x.is_float or not floats) and fits(x))
        if found is not None:
            return found
        others = ("int64", "int64", "int32", "uint8", "int8", "bool")
        new = self.input(
            self.any_shape(self.choice(ranks)), None if floats or self.chance(0.7) else self.choice(others)
        )
        require(fits(new))
        self._offered.append(new)
        return new

    def node(self, operator: str, *inputs: FuzzTerm | None, **attributes: Any) -> FuzzTerm:
        return self.nodes(operator, 1, *inputs, **attributes)[0]

    def nodes(self, operator: str, count: int, *inputs: FuzzTerm | None, **attributes: Any) -> list[FuzzTerm]:
        """Attributes that are None are left out."""
        require(onnx.defs.has(operator, self.opset))
        given = {name: value for name, value in attributes.items() if value is not None}
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        try:
            kernel = Kernel("", operator, self.opset, given, count)
            with np.errstate(all="ignore"):
                results = [kernel(*(x and x.arrays[i] for x in inputs)) for i in range(self.sets)]
        except (RefrtError, ValueError, IndexError) as error:  # The inputs do not suit the operator or the opset.
            raise Misfit from error
        return self._append(operator, inputs, results, given)

    def control(self, operator: str, inputs: Sequence[FuzzTerm], count: int = 1, **attributes: Any) -> list[FuzzTerm]:
        """A node with subgraphs. It runs as a model of its own, fed with the values that they read."""
        names = [f"y{position}" for position in range(count)]
        node = helper.make_node(operator, [x.name for x in inputs], names, **attributes)
        read = _names_read([node])
        fed = [term for term in (*self._inputs, *self._constants, *self._computed) if term.name in read]
        outputs = [helper.make_empty_tensor_value_info(name) for name in names]
        graph = helper.make_graph([node], operator, [term.declared(sized=False) for term in fed], outputs)
        try:
            program = Program(self._model(graph))
            results = [program.run({x.name: x.arrays[i] for x in fed}, literally) for i in range(self.sets)]
        except RefrtError as error:  # A later step does not suit the body as its first did.
            raise Misfit from error
        return self._append(operator, inputs, results, attributes)

    def _append(
        self, operator: str, inputs: Sequence[FuzzTerm | None], results: list[list[Any]], attributes: dict[str, Any]
    ) -> list[FuzzTerm]:
        terms = [FuzzTerm(self.new_name(), arrays) for arrays in zip(*results, strict=True)]
        tensors = [term for term in terms if isinstance(term.arrays[0], np.ndarray)]
        require(all(_is_tame(array) and array.ndim == term.rank for term in tensors for array in term.arrays))
        stored: dict[str, Any] = {
            name: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for name, v in attributes.items()
        }
        names = [x.name if x else "" for x in inputs], [term.name for term in terms]
        self._nodes.append(helper.make_node(operator, *names, name=f"{operator}_{terms[0].name}", **stored))
        self._computed += tensors
        return terms

    def new_name(self) -> str:
        return f"v{next(self._serials)}"

    def with_lists(
        self, operator: str, x: FuzzTerm, name: str, values: Sequence[int] | None, **attributes: Any
    ) -> FuzzTerm:
        """For an operator whose list of integers moved from an attribute to its second input."""
        if name in onnx.defs.get_schema(operator, self.opset).attributes:
            return self.node(operator, x, **{name: values}, **attributes)
        return self.node(operator, x, None if values is None else self.constant(values), **attributes)

    def cast(self, x: FuzzTerm, dtype: npt.DTypeLike) -> FuzzTerm:
        return self.node("Cast", x, to=dtypes.to_code(np.dtype(dtype)))

    def offer(self, term: FuzzTerm) -> None:
        self._offered.append(term)

    @contextlib.contextmanager
    def body(self) -> Iterator["_Body"]:
        """The nodes that are added within the block form a subgraph. New inputs and constants go to the main graph."""
        first, restore = len(self._nodes), _restorer(self._nodes, self._computed, self._offered)
        yield _Body(self, lambda: self._nodes[first:])
        restore()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        restore = _restorer(self._nodes, self._inputs, self._constants, self._computed, self._offered)
        try:
            yield
        except Misfit:
            restore()

    def finish(self) -> Trial:
        read = _names_read(self._nodes)
        inputs = [term for term in self._inputs if term.name in read]
        outputs = [term for term in self._computed if term.name not in read or self.chance(0.04)]
        self.random.shuffle(outputs)
        graph = helper.make_graph(
            self._nodes,
            "fuzz",
            [term.declared(sized=True) for term in inputs],
            [term.declared(sized=False) for term in outputs],
            [numpy_helper.from_array(term.arrays[0], term.name) for term in self._constants if term.name in read],
        )
        return Trial(self._model(graph), [{term.name: term.arrays[i] for term in inputs} for i in range(self.sets)])

    def _model(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", self.opset)])


class _Body:
    """A subgraph under construction. Its nodes run as they are added, as on its first call."""

    def __init__(self, builder: Builder, nodes: Callable[[], list[onnx.NodeProto]]) -> None:
        self._builder, self._nodes = builder, nodes
        self._parameters: list[onnx.ValueInfoProto] = []

    def parameter(self, *arrays: Array, sized: bool = True) -> FuzzTerm:
        """Its first value in each data set, or one for all."""
        term = FuzzTerm(self._builder.new_name(), arrays * (self._builder.sets // len(arrays)))
        self._parameters.append(term.declared(sized))
        return term

    def returning(self, *results: FuzzTerm) -> onnx.GraphProto:
        # A subgraph may not give a value from around it as its own, or one value twice.
        outputs = [self._builder.node("Identity", term).declared(sized=False) for term in results]
        return helper.make_graph(self._nodes(), "body", self._parameters, outputs)


def _restorer(*lists: list[Any]) -> Callable[[], None]:
    """A function that takes from the lists whatever is appended from now on."""
    lengths = [len(items) for items in lists]

    def restore() -> None:
        for items, length in zip(lists, lengths, strict=True):
            del items[length:]

    return restore


def _names_read(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    return {name for node in with_inner_nodes(nodes) for name in node.input}


def _max_elements(shape: Sequence[Size]) -> int:
    return max((math.prod(n or 1 for n in sizes) for sizes in zip(*shape, strict=True)), default=1)


def _is_tame(array: Array) -> bool:
    """Small enough to be quick, and far from where an overflow within a kernel would decide the result."""
    if array.size > _MAX_ELEMENTS or array.ndim > 6:
        return False
    if array.dtype not in dtypes.FLOATS:
        return True
    values = np.abs(widened(array))
    return bool(np.max(values, where=np.isfinite(values), initial=0) < _MAX_MAGNITUDE)
