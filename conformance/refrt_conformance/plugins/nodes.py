"""Models of one claimed node, at the sizes and with the values at which kernels go wrong.

They grow out of a cell's case. Which axes must grow together, and whether an operator broadcasts, is found by trying
it on the reference kernels, so no operator needs a recipe of its own here.
"""

import collections
import copy
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
from onnx import helper, numpy_helper

from refrt.errors import RefrtError
from refrt.model.tensors import read_tensor
from refrt.ops.cast import finite_range
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt_conformance.arbiter.precision import ROUNDING_TYPES, limits
from refrt_conformance.arbiter.program import Program, literally
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.arbiter.validity import is_valid
from refrt_conformance.cells.builder import build_model
from refrt_conformance.cells.grid import Cell
from refrt_conformance.cells.sources import anything
from refrt_conformance.diff.pieces import size_or_symbol
from refrt_conformance.randomness import with_inner_nodes

Shape = tuple[int, ...]
Values = Mapping[str, Array]
_Axes = Sequence[tuple[str, int]]

_WIDTHS = (4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096, 65536)
"""Of vectors, tiles, thread blocks, chunks and 16-bit counters."""
_SIZES = (1, 2, *(width + step for width in _WIDTHS for step in (-1, 0, 1)), 1000, 12_289, 300_007)
_REMAINDERS = (6, *range(10, 15), *range(18, 31), 48, 96, 100)
"""With the sizes above, they leave every remainder of a vector of 32."""
_LARGEST = 1_100_003
CHANGING = (17, 4, 33, 33, 1, 1025, 256, 20_000, 5, 17)
"""It grows, shrinks, repeats and returns."""
_MAX_ELEMENTS = 400_000
_TRIAL_SIZE = 11
_MAX_STEPS = 257
_STEPWISE = ("Attention", "DFT", "Det", "FlexAttention", "GRU", "LSTM", "LinearAttention", "RNN", "RoiAlign", "STFT")
"""Their work grows far faster than their inputs, or the reference kernels take it a step at a time."""
_RANKS = [(2, 3, 2, 3, 1, 2, 3, 5)[-rank:] for rank in range(1, 9)]
_INDEX_TYPES = frozenset({dtypes.INT64, np.dtype(np.int32)})
_PAIRS: list[tuple[Shape, Shape]] = [
    *(((), ()), ((), (37,)), ((1,), (37,)), ((1, 1, 1), (5,)), ((), (1, 1)), ((4, 1), (1, 4)), ((4, 1), (4,))),
    *(((6, 6), (6,)), ((6, 6), (6, 1)), ((3, 16), (16,)), ((5, 3, 4), (3, 1)), ((2, 17, 9, 11), (17, 1, 1))),
    *(((2, 1, 4, 1), (3, 1, 5)), ((257, 1), (1, 263)), ((130, 515), (515,)), ((70_001,), ())),
]


class Node:
    """One node with its attributes, whose data can be given other shapes and values."""

    def __init__(self, cell: Cell, variant: str) -> None:
        self.cell = cell
        self._model, feeds = build_model(cell, variant)
        graph = self._model.graph
        self._values = {**feeds, **{tensor.name: read_tensor(tensor) for tensor in graph.initializer}}
        is_alone = len(list(with_inner_nodes(graph.node))) == 1
        self._is_plain = is_alone and all(isinstance(x, np.ndarray) for x in self._values.values())
        self._random = np.random.default_rng(0)
        self.data = [n for at, n in enumerate(graph.node[-1].input) if n and self._is_plain and self._is_data(at, n)]
        """The inputs that may change. The others, such as axes and bounds, stay as they are, and constant."""

    def afresh(self, make: Callable[["Node"], Iterable[Trial | None]]) -> Iterable[Trial | None]:
        """The trials of one of its methods, with values that do not depend on which others have run, or are running."""
        twin = copy.copy(self)
        twin._random = np.random.default_rng(zlib.crc32(self.cell.name.encode()))
        return make(twin)

    def _is_data(self, position: int, name: str) -> bool:
        value, types = self._values[name], self.cell.schema.input(position).elements
        return bool(value.ndim > 1 if _INDEX_TYPES.issuperset(types) else value.ndim and value.size)

    def drawn(self, shapes: Mapping[str, Shape]) -> dict[str, Array]:
        """Data that suits the operator as the cell's does. Floats are spread, so that no two are likely to be equal."""
        values = {}
        for name in self.data:
            pool, shape = self._values[name], shapes.get(name, self._values[name].shape)
            picked = pool.ravel()[self._random.integers(pool.size, size=math.prod(shape))]
            if pool.dtype in ROUNDING_TYPES and np.any(pool != np.round(pool)):
                picked = (picked * self._random.uniform(0.75, 1, picked.size)).astype(pool.dtype)
            values[name] = picked.reshape(shape)
        return values

    def trial(self, sets: Sequence[Values], constant: Collection[str] = (), checked: bool = True) -> Trial | None:
        """None if the operator does not take these values. Sizes that differ between the data sets are symbolic."""
        model = copy.deepcopy(self._model)
        graph = model.graph
        fed = [name for name in self.data if name not in constant]
        del graph.input[:], graph.initializer[:]
        for name, value in (self._values | dict(sets[0])).items():
            if name in fed:
                sizes = [size_or_symbol(axis) for axis in zip(*(one[name].shape for one in sets), strict=True)]
                graph.input.append(helper.make_tensor_value_info(name, dtypes.to_code(value.dtype), sizes))
            else:
                graph.initializer.append(numpy_helper.from_array(value, name))
        feeds = [{name: one[name] for name in fed} for one in sets]
        try:
            program = Program(model)
            results = [program.run(one, literally) for one in (feeds if checked else feeds[:1])]
        except RefrtError:
            return None
        if not all(isinstance(y, np.ndarray) and y.size <= _LARGEST for outputs in results for y in outputs):
            return None
        for output, y in zip(graph.output, results[0], strict=True):
            output.type.CopyFrom(helper.make_tensor_type_proto(dtypes.to_code(y.dtype), [None] * y.ndim))
        return Trial(model, feeds) if is_valid(model) else None

    def _gives(self, shapes: Mapping[str, Shape]) -> Shape | None:
        trial = self.trial([{name: np.resize(self._values[name], shapes[name]) for name in self.data}])
        return None if trial is None else Program(trial.model).run(trial.feeds[0], literally)[0].shape

    def _alike(self, shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(self.data, shape)

    def _paired(self, first: Shape, second: Shape) -> dict[str, Shape]:
        return dict(zip(self.data, itertools.cycle((first, second))))

    @functools.cached_property
    def is_elementwise(self) -> bool:
        return bool(self.data) and all(self._gives(self._alike(shape)) == shape for shape in ((), (_TRIAL_SIZE,)))

    @functools.cached_property
    def broadcasts(self) -> bool:
        return self.is_elementwise and len(self.data) > 1 and self._gives(self._paired((2, 3), (3,))) == (2, 3)

    @functools.cached_property
    def _dimensions(self) -> list[_Axes]:
        """Groups of axes that can grow if they do so together. They are looked for among the axes of one size."""
        by_size, found = collections.defaultdict(list), list[_Axes]()
        for name in self.data:
            for axis, size in enumerate(self._values[name].shape):
                by_size[size].append((name, axis))
        for axes in by_size.values():
            for group in (*itertools.combinations(axes, 1), *itertools.combinations(axes, 2), axes):
                is_new = not any(set(group) & set(known) for known in found)
                if is_new and self._gives(self._stretched([(group, _TRIAL_SIZE)])) is not None:
                    found.append(group)
        return found

    def _stretched(self, sizes: Sequence[tuple[_Axes, int]]) -> dict[str, Shape]:
        new = {axis: size for axes, size in sizes for axis in axes}
        shapes = {name: self._values[name].shape for name in self.data}
        return {name: tuple(new.get((name, at), n) for at, n in enumerate(shape)) for name, shape in shapes.items()}

    def _sized(self) -> list[Callable[[int], dict[str, Shape]]]:
        """For each dimension, a function from its size to the shapes. The size is cut to what is quick to run."""
        if self.is_elementwise:
            return [lambda size: self._alike((size,))]

        def along(axes: _Axes, size: int) -> dict[str, Shape]:
            size = min(size, _MAX_STEPS) if self.cell.operator in _STEPWISE else size
            while max(map(math.prod, (shapes := self._stretched([(axes, size)])).values())) > _MAX_ELEMENTS:
                size = size // 2 + 1
            return shapes

        return [functools.partial(along, axes) for axes in self._dimensions]

    def _each(self, all_shapes: Sequence[Mapping[str, Shape]]) -> Iterator[Trial | None]:
        """Plugins take other paths for weights, so in every third model the inputs after the first are constant."""
        for number, shapes in enumerate(all_shapes):
            yield self.trial([self.drawn(shapes)], self.data[1:] * (number % 3 == 2))

    def sizes(self) -> Iterator[Trial | None]:
        sized = self._sized()
        yield from self._each([shapes(size) for size, shapes in zip(_SIZES, itertools.cycle(sized))])
        if not self.is_elementwise:
            for sizes in ((16, 32, 16, 8, 4), (33, 17, 65, 9, 5), (2, 67, 35, 19, 7), (130, 129, 67)):
                shapes = self._stretched(list(zip(self._dimensions, sizes, strict=False)))
                yield from self._each([shapes] * (max(map(math.prod, shapes.values()), default=0) <= _MAX_ELEMENTS))
            return
        yield from self._each([self._alike(shape) for shape in ((3, 70_001), (70_001, 3), (33, 65), (2, 16, 9, 7))])
        yield self.trial([self.drawn(self._alike((size,))) for size in _REMAINDERS])
        if self.cell.dtype == dtypes.FLOAT32:
            yield from self._each([self._alike((_LARGEST,))])

    def empty(self) -> Iterator[Trial | None]:
        yield from self._each([shapes(0) for shapes in self._sized()])
        if self.is_elementwise:
            yield from self._each([self._alike((3, 0)), self._alike((0, 3))])
        if self.broadcasts:
            yield from self._each(self._both_ways([((0,), (1,)), ((0, 3), (3,)), ((2, 0), ()), ((0, 1), (1, 4))]))
        yield from (self.trial([self.drawn(shapes(n)) for n in (0, 5, 0, 9)]) for shapes in self._sized()[:1])

    def _both_ways(self, pairs: Sequence[tuple[Shape, Shape]]) -> list[dict[str, Shape]]:
        return [self._paired(*pair) for a, b in pairs for pair in dict.fromkeys(((a, b), (b, a)))]

    def ranks(self) -> Iterator[Trial | None]:
        yield from self._each([self._alike(shape) for shape in ((), *_RANKS)])
        if self.broadcasts:
            halves = [[tuple(n if at % 2 == odd else 1 for at, n in enumerate(s)) for odd in (0, 1)] for s in _RANKS]
            yield from self._each(self._both_ways([(first, second) for first, second in halves[3:]]))

    def broadcasting(self) -> Iterator[Trial | None]:
        """Each of three axes in both operands or in only one, and the forms for which kernels have shortcuts."""
        choices = itertools.product(*([(n, n), (n, 1), (1, n)] for n in (2, 3, 5)))
        every = [self._paired(tuple(a for a, _ in axes), tuple(b for _, b in axes)) for axes in choices]
        yield from self._each([*every, *self._both_ways(_PAIRS)])

    def changing(self) -> Iterator[Trial | None]:
        """One session for many data sets."""
        yield self.trial([self.drawn({}) for _ in range(3)])
        for shapes in self._sized():
            yield self.trial([self.drawn(shapes(size)) for size in CHANGING])
        if self.is_elementwise:  # The number of elements stays, so a plan that is kept under it shows.
            yield self.trial([self.drawn(self._alike(shape)) for shape in ((2, 6), (3, 4), (6, 2), (1, 12))])
        if self.broadcasts:
            pairs = [((4, 4), (4, 4)), ((4, 4), (1, 4)), ((4, 4), (4, 1)), ((1, 4), (4, 1)), ((3, 5), (1, 1))]
            yield self.trial([self.drawn(shapes) for shapes in self._both_ways(pairs)])

    def constants(self) -> Iterator[Trial | None]:
        """Each input as an initializer: twice with other values, and as the numbers that invite a shortcut."""
        for name in self.data * (len(self.data) > 1):
            yield from (self.trial([self.drawn({})], [name]) for _ in range(2))
            if self.broadcasts and self._values[name].dtype in dtypes.FLOATS | dtypes.INTEGERS:
                for number, shape in ((0, ()), (1, ()), (-1, (1,)), (2, (1,)), (0.5, ()), (1, (2, 1))):
                    value = np.full(shape, number).astype(self._values[name].dtype)
                    yield self.trial([self.drawn(self._alike((19,))) | {name: value}], [name])
        yield self.trial([self.drawn({})], self.data)

    def values(self) -> Iterator[Trial | None]:
        """Values from all of the type's range, both where a vector loop takes them and where its tail does."""
        for span in (2, 12, 120):
            yield self.trial([{name: self._spread(name, span) for name in self.data}])
        for fill in (0, 1, -1):
            yield self.trial([{name: np.full(35, fill).astype(self._values[name].dtype) for name in self.data}])
        yield self.crossed(lambda dtype: [0, 1, -1, 0.5, -2.5, 6, *finite_range(dtype), np.inf, -np.inf, np.nan])

    def _spread(self, name: str, span: int) -> Array:
        dtype, count = self._values[name].dtype, 4099
        if dtype not in ROUNDING_TYPES:
            return np.asarray(anything(count).draw(np.random.RandomState(self._random.integers(2**31)), dtype))
        reach = min(span, limits(dtype).maxexp - 4)
        return np.asarray(self._random.normal(size=count) * 2.0 ** self._random.uniform(-reach, reach, count), dtype)

    def crossed(self, numbers: Callable[[np.dtype], Sequence[float]]) -> Trial | None:
        """Each of some floats against each."""
        if self.cell.dtype not in ROUNDING_TYPES:
            return None
        special = np.array(numbers(self.cell.dtype), np.float64).astype(self.cell.dtype)
        grids = [np.tile(grid.ravel(), 3)[1:] for grid in np.meshgrid(special, special)]
        values = self.drawn(self._alike(grids[0].shape))
        floats = [name for name in self.data if values[name].dtype == self.cell.dtype]
        return self.trial([values | dict(zip(floats, itertools.cycle(grids)))])

    def mismatched(self) -> Iterator[Trial | None]:
        """Valid data sets around one whose operands do not fit each other."""
        for axes in [[(name, 0) for name in self.data]] if self.is_elementwise else self._dimensions:
            grown = [self._alike((n,)) if self.is_elementwise else self._stretched([(axes, n)]) for n in (4, 6, 9)]
            if len({name for name, _ in axes}) > 1:
                odd = self.drawn(grown[1]) | {axes[0][0]: self.drawn(grown[0])[axes[0][0]]}
                before, after = self.drawn(grown[0]), self.drawn(grown[2])
                if self.trial([odd]) is None and self.trial([before, after]) is not None:
                    yield self.trial([before, odd, after], checked=False)

    def specimens(self, size: int) -> Iterator[Trial | None]:
        """For the harder uses: with weights and fixed shapes, and with shapes that change."""
        weights = self.drawn({})
        yield self.trial(
            [self.drawn({}) | {name: weights[name] for name in self.data[1:]} for _ in range(3)], self.data[1:]
        )
        if self.broadcasts:
            pairs = [((3, size // 3), (3, size // 3)), ((5, 1), (1, 7)), ((2, size // 4), (1, 1))]
            yield self.trial([self.drawn(self._paired(*pair)) for pair in pairs])
        else:
            yield from (
                self.trial([self.drawn(shapes(n)) for n in (size, 7, size // 2)]) for shapes in self._sized()[:1]
            )
