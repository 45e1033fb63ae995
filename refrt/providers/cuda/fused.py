"""Writes one device kernel for a term, and launches it. Sizes and strides are arguments, not part of the source."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from refrt import limits
from refrt._cache import LruCache
from refrt.providers.cuda.source import (
    C_TYPES,
    MAX_ELEMENTS,
    MAX_THREADS,
    THREADS,
    WARP,
    blocks_for,
    common_shape,
    make_kernel,
)
from refrt.providers.cuda.terms import Term, leaf
from refrt.values.dtypes import DType

_Shape = tuple[int, ...]
_MAX_RANK = 8
_COLUMNS_A_THREAD = 4
_MAX_INDEX = MAX_ELEMENTS - MAX_THREADS
"""Leaves room for a block's stride on top of any index."""


class _Launch(NamedTuple):
    kernel: Any
    grid: tuple[int]
    block: tuple[int]
    shape: _Shape
    numbers: tuple[np.int32, ...]


def _in_order(*roots: Term, through_reductions: bool = True) -> list[Term]:
    """The terms that `roots` depend on, each after its own arguments."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for argument in term.arguments if through_reductions or not term.reduction else ():
                visit(argument)
            seen[term] = None

    for root in roots:
        visit(root)
    return list(seen)


class FusedKernel:
    def __init__(self, result: Term) -> None:
        self._result, self._terms = result, _in_order(result)
        self._names = {term: f"t{number}" for number, term in enumerate(self._terms)}
        self.leaves = [term for term in self._terms if term.source is not None]
        self._reductions = [term for term in self._terms if term.reduction]
        self._launches: LruCache[tuple[Any, ...], tuple[_Launch | None]] = LruCache(64)

    def __call__(self, arrays: Sequence[Any]) -> Any:
        """The result for one array a leaf, or None if the nodes have to run one by one: to complain, as a rule."""
        key = tuple([(x.dtype, x.shape, x.strides) for x in arrays])
        (launch,) = self._launches.get_or_build(key, lambda: (self._plan(arrays),))
        if launch is None:
            return None
        limits.check_tensor_size(launch.shape, self._result.dtype.itemsize)
        y = cupy.empty(launch.shape, self._result.dtype)
        launch.kernel(launch.grid, launch.block, (y, *arrays, *launch.numbers))
        return y

    def _plan(self, arrays: Sequence[Any]) -> _Launch | None:
        given = dict(zip(self.leaves, arrays, strict=True))
        shapes = self._shapes(given)
        if shapes is None:
            return None
        space = np.broadcast_shapes(*shapes.values())
        if any(shapes[term.arguments[0]][-1] != space[-1] for term in self._reductions):
            return None
        strides = [_strides(x, shapes[term], space) for term, x in given.items()]
        reach = max(sum(abs(step) * size for step, size in zip(each, space, strict=True)) for each in strides)
        if not 0 < math.prod(space) <= _MAX_INDEX or reach > _MAX_INDEX:
            return None
        sizes, strides = _merged(space, strides, keep_last=bool(self._reductions))
        if len(sizes) > _MAX_RANK:
            return None
        shape = shapes[self._result]
        if self._reductions:
            extent, grid = shape[-1], (math.prod(sizes[:-1]),)
            block = min(math.ceil(sizes[-1] / (_COLUMNS_A_THREAD * WARP)) * WARP, MAX_THREADS)
        else:
            extent, grid, block = math.prod(sizes), blocks_for(math.prod(sizes)), THREADS
        numbers = (extent, *sizes, *(step for each in strides for step in each))
        return _Launch(self._compile(len(sizes)), grid, (block,), shape, tuple(map(np.int32, numbers)))

    def _shapes(self, given: dict[Term, Any]) -> dict[Term, _Shape] | None:
        shapes: dict[Term, _Shape] = {}
        for term in self._terms:
            of_arguments = [shapes[argument] for argument in term.arguments]
            shape = _leaf_shape(term, given[term], shapes) if term in given else _shape(term, of_arguments)
            if shape is None:
                return None
            shapes[term] = shape
        return shapes

    def _compile(self, rank: int) -> Any:
        leaves, axes = range(len(self.leaves)), range(rank)
        parameters = [f"{C_TYPES[self._result.dtype].stored}* y"]
        parameters += [f"const {C_TYPES[term.dtype].stored}* x{k}" for k, term in enumerate(self.leaves)]
        parameters += ["int extent", *(f"int size{axis}" for axis in axes)]
        parameters += [f"int stride{k}_{axis}" for k in leaves for axis in axes]
        if self._reductions:
            return make_kernel(parameters, "\n".join(self._by_rows(rank)), MAX_THREADS)
        return make_kernel(parameters, "\n".join(self._by_elements(rank)))

    def _by_elements(self, rank: int) -> list[str]:
        """A thread for each element."""
        lines = ["unsigned i = blockIdx.x * blockDim.x + threadIdx.x;", "if (i >= extent) return;"]
        return [*lines, *self._advance("i", rank), *self._compute(self._result, "0"), self._store("i")]

    def _by_rows(self, rank: int) -> list[str]:
        """A block for each row, which goes along it once for each reduction and once for the result."""
        last = rank - 1
        lines, at = self._advance("blockIdx.x", last), f"column * stride{{}}_{last}"
        loop = "for (int column = threadIdx.x; column < {}; column += blockDim.x) {{"
        for term in self._reductions:
            name, working, (argument,) = self._names[term], C_TYPES[term.dtype].working, term.arguments
            kind, start, combine = (working, "-INF", "larger") if term.reduction == "max" else ("double", "0", "added")
            lines += [f"{kind} {name}_part = {start};", loop.format(f"size{last}"), *self._compute(argument, at)]
            lines += [f"{name}_part = {combine}<{kind}>({name}_part, {self._names[argument]});", "}"]
            divisor = f" / size{last}" if term.reduction == "mean" else ""
            lines.append(f"const {working} {name} = over_block<{kind}, {combine}<{kind}> >({name}_part){divisor};")
        store = self._store("blockIdx.x * extent + column")
        return [*lines, loop.format("extent"), *self._compute(self._result, at), store, "}"]

    def _advance(self, index: str, rank: int) -> list[str]:
        """Move each leaf's pointer to the place that `index` has along the first `rank` axes."""
        lines = [f"unsigned rest = {index};"] if rank else []
        for axis in reversed(range(rank)):
            lines.append(f"int at{axis} = rest % size{axis}; rest /= size{axis};" if axis else "int at0 = rest;")
            lines += [f"x{k} += at{axis} * stride{k}_{axis};" for k in range(len(self.leaves))]
        return lines

    def _compute(self, root: Term, index: str) -> list[str]:
        """Define `root` for one element. Each node's result is rounded to its type, as if it had been stored."""
        lines = []
        for term in _in_order(root, through_reductions=False):
            name, (_, working, load, store) = self._names[term], C_TYPES[term.dtype]
            if term.source is not None:
                k = self.leaves.index(term)
                lines.append(f"const {working} {name} = {load}(x{k}[{index.format(k)}]);")
            elif not term.reduction:
                formula = term.formula.format(*(self._names[argument] for argument in term.arguments))
                lines.append(f"{working} {name}; {{ typedef {working} T; {name} = {load}({store}(T({formula}))); }}")
        return lines

    def _store(self, index: str) -> str:
        return f"y[{index}] = {C_TYPES[self._result.dtype].store}({self._names[self._result]});"


def compute(formula: str, dtype: DType, *arrays: Any) -> Any:
    """A `Term`'s formula over arrays, or None if they are too large. Unlike CuPy's arithmetic, it keeps subnormals."""
    return _formula_kernel(formula, dtype, *(x.dtype for x in arrays))(arrays)


def converted(x: Any, dtype: DType) -> Any:
    y = x if x.dtype == dtype else compute("{0}", dtype, x)
    return x.astype(dtype) if y is None else y


@functools.lru_cache(maxsize=256)
def _formula_kernel(formula: str, dtype: DType, *operands: DType) -> FusedKernel:
    return FusedKernel(Term(formula, tuple(leaf(*each) for each in enumerate(operands)), dtype))


def _leaf_shape(term: Term, x: Any, shapes: dict[Term, _Shape]) -> _Shape | None:
    if x.dtype != term.dtype:
        return None
    if term.channels_of is None:
        return tuple(x.shape)
    other = shapes[term.channels_of]
    return (x.size, *[1] * (len(other) - 2)) if len(other) > 1 and x.shape == other[1:2] else None


def _shape(term: Term, arguments: list[_Shape]) -> _Shape | None:
    if term.reduction:
        (shape,) = arguments
        return (*shape[:-1], 1) if shape and term.rank in (None, len(shape)) else None
    common = common_shape(*arguments)
    return None if term.within_first and common != arguments[0] else common


def _strides(x: Any, shape: _Shape, space: _Shape) -> list[int]:
    """In elements, for each axis of `space`. `shape` is that of `x`, perhaps with ones after it."""
    own = [stride // x.itemsize * (size > 1) for stride, size in zip(x.strides, x.shape, strict=True)]
    return [0] * (len(space) - len(shape)) + own + [0] * (len(shape) - len(own))


def _merged(space: _Shape, strides: list[list[int]], keep_last: bool) -> tuple[list[int], list[list[int]]]:
    """As few axes as the strides allow, and at least one."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(space):
        steps, apart = [each[axis] for each in strides], keep_last and axis == len(space) - 1
        if axes and not apart and axes[-1][1] == [step * size for step in steps]:
            axes[-1] = axes[-1][0] * size, steps
        elif size > 1 or apart:
            axes.append((size, steps))
    axes = axes or [(1, [0] * len(strides))]
    return [size for size, _ in axes], [list(each) for each in zip(*(steps for _, steps in axes), strict=True)]
