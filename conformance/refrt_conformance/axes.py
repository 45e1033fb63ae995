"""Runs a model with other sizes along the axes that its inputs declare as dynamic."""

import ast
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError, quoted
from refrt.model.types import dimensions
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.arbiter.program import Compute, Program
from refrt_conformance.case import Feeds

_NAMELESS = ("?", "-1", "None", "*", "")
_ALWAYS_TRIED = 3
_MAX_SINGLED_OUT = 4
_NEAR = 8
"""A size within an eighth of another may give the same shapes after a stride."""
_MAX_DESCRIPTION = 8
"""The most elements of an input that may list the sizes of another."""
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class Axis:
    """One dimension: all axes of the inputs that share a name and a size, or one axis without a name."""

    name: str | None
    size: int
    places: tuple[tuple[str, int], ...]
    """Each is an input's name and a position in its shape."""

    def __str__(self) -> str:
        value, position = self.places[0]
        return f"axis {position}{'' if self.name is None else f' ({quoted(self.name)})'} of input {quoted(value)}"

    @property
    def position(self) -> int:
        return self.places[0][1]

    def is_far(self, size: int) -> bool:
        """Whether running at this size shows that the axis is free. Strides hide small changes, and 1 broadcasts."""
        return size not in (1, self.size) and abs(size - self.size) * _NEAR >= self.size


Sizes: TypeAlias = dict[Axis, int]


@dataclass
class Probe:
    """A run in which `axis` has another size."""

    axis: Axis
    sizes: Sizes
    """The new size of `axis`, and of each axis that moved with it."""
    feeds: Feeds
    outputs: list[Value] = field(default_factory=list)
    shapes: dict[ir.Value, tuple[int, ...]] = field(default_factory=dict)
    """The shape of each tensor that was computed, in order."""
    error: RefrtError | None = None
    failed: ir.Node | None = None
    """The node that raised `error`."""

    @property
    def size(self) -> int:
        return self.sizes[self.axis]


def other_sizes(program: Program, feeds: Feeds) -> Iterator[Probe]:
    """A few runs for each dynamic axis, and more while they fail. One without an `error` has feeds that work.

    An axis that has already worked at other sizes beside another axis is not tried again.
    """
    axes, free = dynamic_axes(program, feeds), set[Axis]()
    for axis in axes:
        if axis in free or _follows(axis, axes):
            continue
        for count, size in enumerate(_candidates(axis)):
            if count >= _ALWAYS_TRIED and axis in free:
                break
            if size >= 1 and size != axis.size:
                probe = at_size(program, feeds, axes, axis, size)
                if probe.error is None and axis.is_far(size):
                    free.update(moved for moved, new in probe.sizes.items() if moved.is_far(new))
                yield probe


def dynamic_axes(program: Program, feeds: Feeds) -> list[Axis]:
    found: dict[tuple[object, int], list[tuple[str, int]]] = {}
    for value in program.graph.inputs:
        name, fed = str(value.name), feeds.get(str(value.name))
        if isinstance(fed, np.ndarray) and value.shape is not None and len(value.shape) == fed.ndim:
            for position, size in enumerate(dimensions(value.shape)):
                if not isinstance(size, int):
                    key = size if is_name(size) else (name, position)
                    found.setdefault((key, fed.shape[position]), []).append((name, position))
    return [Axis(key if isinstance(key, str) else None, size, tuple(places)) for (key, size), places in found.items()]


def is_name(dimension: int | str | None) -> bool:
    """Whether a declared dimension is a name, rather than a size or an exporter's way to write "unknown"."""
    return isinstance(dimension, str) and dimension not in _NAMELESS


def evaluate(dimension: str, sizes: Mapping[str, int]) -> int | None:
    """The size that a name or a formula such as "past + 1" stands for, if `sizes` settles it."""

    def value_of(term: ast.expr) -> int:
        if isinstance(term, ast.BinOp):
            return _ARITHMETIC[type(term.op)](value_of(term.left), value_of(term.right))
        return term.value if isinstance(term, ast.Constant) and type(term.value) is int else sizes[ast.unparse(term)]

    if dimension in sizes or not re.fullmatch(r"[\w\s()+*/-]{1,200}", dimension):
        return sizes.get(dimension)
    try:
        return value_of(ast.parse(dimension.strip(), mode="eval").body)
    except (KeyError, SyntaxError, ZeroDivisionError):
        return None


def at_size(program: Program, feeds: Feeds, axes: Sequence[Axis], axis: Axis, size: int) -> Probe:
    """The first way to give an axis this size in which the model runs, or else the one in which it comes farthest."""
    failures = []
    for sizes in _companions(feeds, axes, axis, size):
        for changed in resized(feeds, sizes):
            probe = attempt(program, Probe(axis, sizes, changed))
            if probe.error is None:
                return probe
            failures.append(probe)
    return max(failures, key=lambda probe: len(probe.shapes))


def attempt(program: Program, probe: Probe) -> Probe:
    """Run `program` on the probe's feeds, and give a probe that tells how that went."""
    result = Probe(probe.axis, probe.sizes, probe.feeds)

    def step(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        try:
            outputs = compute(*inputs)
        except Exception:
            result.failed = result.failed or node
            raise
        result.shapes |= {v: y.shape for v, y in zip(node.outputs, outputs, strict=True) if isinstance(y, np.ndarray)}
        return outputs

    try:
        result.outputs = program.run(probe.feeds, step)
    except RefrtError as error:
        result.error = error
    return result


def _candidates(axis: Axis) -> list[int]:
    """Twice a size keeps what it is a multiple of. The later ones suit models with a limit, or that take 32k + 1."""
    n = axis.size
    if n <= 1:
        return [2, 3, n ^ 1, 4, 8]
    steps = [n + step for step in (32, -32, 64, -64, 16, -16, 8, -8) if abs(step) < n]
    smaller = 1 if axis.position == 0 else n // 2
    return list(dict.fromkeys([2 * n, n + 1, smaller, n // 2, 2 * n - 1, (n + 1) // 2, *steps, n - 1, 3 * n]))


def with_formulas(axes: Sequence[Axis], sizes: Sizes) -> Sizes:
    """The sizes that change, with those of the axes that are declared as formulas of the others."""
    formulas = {f: evaluate(str(f.name), _named(axes, sizes, but=f)) or 0 for f in axes if _follows(f, axes)}
    return {axis: size for axis, size in (formulas | sizes).items() if size != axis.size}


def _follows(axis: Axis, axes: Sequence[Axis]) -> bool:
    """Whether the axis is declared as a formula of the others."""
    name = axis.name
    return name is not None and not name.isidentifier() and evaluate(name, _named(axes, {}, but=axis)) == axis.size


def _named(axes: Sequence[Axis], sizes: Sizes, but: Axis) -> dict[str, int]:
    return {axis.name: sizes.get(axis, axis.size) for axis in axes if axis.name is not None and axis.name != but.name}


def _companions(feeds: Feeds, axes: Sequence[Axis], axis: Axis, size: int) -> Iterator[Sizes]:
    """The axes that may have to move with one, since exporters give one dimension several names, or none."""
    plain = [other for other in axes if not _follows(other, axes)]
    equals = [other for other in plain if other.size == axis.size]
    groups = [[other for other in equals if other.position == axis.position], [axis], equals]
    seen: list[Sizes] = []
    for followers, group in itertools.product(_followers(feeds, axes, axis, size), groups):
        sizes = with_formulas(axes, {**followers, **dict.fromkeys(group, size), axis: size})
        if sizes not in seen and (not seen or min(sizes.values()) > 0):
            seen.append(sizes)
            yield sizes


def _followers(feeds: Feeds, axes: Sequence[Axis], axis: Axis, size: int) -> Iterator[Sizes]:
    """Axes of other sizes: none; a sum such as a mask over past and new tokens, or its parts; those in proportion."""
    yield {}
    present = {n for value in feeds.values() if isinstance(value, np.ndarray) for n in value.shape}
    others = [other for other in axes if other.size != axis.size]
    for length in sorted({other.size for other in others if abs(other.size - axis.size) in present}, reverse=True):
        shifted = {other: length + size - axis.size for other in others if other.size == length}
        yield shifted
        yield from ({other: new} for other, new in shifted.items() if len(shifted) <= _MAX_SINGLED_OUT)
    if axis.size > 1:
        scaled = {other: other.size * size // axis.size for other in others if other.size > 1}
        yield {other: new for other, new in scaled.items() if other.position == axis.position}
        yield {other: new for other, new in scaled.items() if other.position}
    yield {other: size for other in others if other.position == axis.position}  # The sizes at hand may only broadcast.


def resized(feeds: Feeds, sizes: Sizes) -> Iterator[Feeds]:
    """The feeds at other sizes; and again with new values in the inputs that seem to state the old sizes, if any do."""
    changed = dict(feeds)
    for axis, size in sizes.items():
        for name, position in axis.places:
            changed[name] = _stretched(changed[name], position, size)
    yield changed
    stating = {name: x for name, x in changed.items() if _may_state_sizes(feeds[name])}
    for last in (0, 1):  # A length, or the index of the last element.
        restated = {name: _restated(x, sizes, last) for name, x in stating.items()}
        if any((restated[name] != x).any() for name, x in stating.items()):
            yield {**changed, **restated}


def _may_state_sizes(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "i" and x.ndim <= 2 and x.size <= _MAX_DESCRIPTION


def _restated(x: Array, sizes: Sizes, last: int) -> Array:
    result = x.copy()
    for axis, size in sizes.items():
        result[x == axis.size - last] = min(size - last, np.iinfo(x.dtype).max)
    return result


def _stretched(x: Array, position: int, size: int) -> Array:
    """Cut off, or continued with values like its own. They are no plain copies, which would hide a mix-up of rows."""
    old = x.shape[position]
    if not x.size:
        shape = (*x.shape[:position], size, *x.shape[position + 1 :])
        return np.full(shape, "", object) if x.dtype == dtypes.STRING else np.zeros(shape, x.dtype)
    result: Array = np.take(x, np.arange(size) % old, position)
    added = (*[slice(None)] * position, slice(old, None))
    laps = (np.arange(size) // old).reshape(-1, *[1] * (x.ndim - position - 1))
    if x.dtype in dtypes.FLOATS and (x != np.trunc(x)).any():
        return np.asarray(result / (1 + laps / 4)).astype(x.dtype)
    if x.dtype.kind == "i" and x.shape[-1] > 1 and (np.diff(x) == 1).all():  # Positions go on counting.
        return np.asarray(result + laps * old, x.dtype) if position == x.ndim - 1 else result
    if x.dtype.kind in "iu" and position < x.ndim - 1 and x.shape[-1] > 4 and x.max() > 1:  # Tokens or pixels.
        result[added] = np.roll(result[added], 1, -1)
    return result
