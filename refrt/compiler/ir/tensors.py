"""The few kinds of tensors that all operators are lowered to. Building one computes nothing."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import numpy as np

from refrt.compiler.ir.sizes import Dim, Shape, brief, product, same, shapes_match
from refrt.compiler.ir.views import View, dense_strides
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

Order: TypeAlias = Sequence[int]
Like: TypeAlias = "Tensor | float"

HALVES = frozenset({dtypes.FLOAT16, dtypes.BFLOAT16})
"""The floats of 16 bits. Formulas only move and cast them, and compute in float32."""


class UntraceableError(Exception):
    """These inputs are invalid, or too odd for the kernels. The reference kernels take the run."""


def need(condition: object, what: str) -> None:
    if not condition:
        raise UntraceableError(what)


def required(tensor: "Tensor | None", name: str) -> "Tensor":
    """An optional input that the node must have after all."""
    if tensor is None:
        raise UntraceableError(f"{name} is missing")
    return tensor


def extent(size: Dim) -> Dim:
    """A new size for a shape. A symbolic size in a shape is always positive, so an empty axis is the constant 0."""
    size = brief(size)
    need(size >= 0, "a size is negative")
    return size if size > 0 else 0


class Tensor:
    """`order` is how it is best laid out: its axes, from the outermost in memory to the innermost."""

    label: tuple[str, str] | None = None
    is_shared = False
    """Whether several nodes read it, so that a lowering must not compute it again in another form."""
    has_firm_order = False
    """Whether a heavy kernel lays it out so. Other operands of an elementwise operation yield to it."""
    is_overwritable = False
    """Whether it is an input that one node reads, and that an output is about to replace in the caller's buffer."""
    reduced: tuple[int, Shape] | None = None
    """If it holds one value for each row of a reduction: that axis, and the shape before."""

    def __init__(self, shape: Shape, dtype: DType, inputs: Sequence["Tensor"] = (), order: Order | None = None) -> None:
        self.shape, self.dtype, self.inputs = tuple(shape), dtype, tuple(inputs)
        self.order = list(order or range(len(shape)))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        """NumPy's kind does not tell, for bfloat16."""
        return self.dtype in dtypes.FLOATS

    @property
    def is_empty(self) -> bool:
        return any(same(size, 0) for size in self.shape)

    def apply(self, op: str, *others: Like, dtype: DType | None = None) -> "Tensor":
        """An elementwise operation of a formula. Python numbers take this tensor's type."""
        operands = [self, *map(self.lift, others)]
        return _folded(op, operands, dtype or self.dtype) or Apply(op, operands, dtype or self.dtype)

    def lift(self, other: Like) -> "Tensor":
        return other if isinstance(other, Tensor) else Number(other, self.dtype)

    def cast(self, dtype: DType) -> "Tensor":
        return self if dtype == self.dtype else self.apply("cast", dtype=dtype)

    def __add__(self, other: Like) -> "Tensor":
        return self.apply("add", other)

    def __sub__(self, other: Like) -> "Tensor":
        return self.apply("sub", other)

    def __mul__(self, other: Like) -> "Tensor":
        return self.apply("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Like) -> "Tensor":
        return self.apply("div", other)

    def __rtruediv__(self, other: Like) -> "Tensor":
        return self.lift(other) / self

    def __neg__(self) -> "Tensor":
        return self.apply("neg")

    def __abs__(self) -> "Tensor":
        return self if self.dtype.kind == "u" else self.apply("abs")

    def __lt__(self, other: Like) -> "Tensor":
        return self.apply("less", other, dtype=dtypes.BOOL)

    def __gt__(self, other: Like) -> "Tensor":
        return self.lift(other) < self

    def equals(self, other: Like) -> "Tensor":
        return self.apply("equal", other, dtype=dtypes.BOOL)

    def clamp(self, low: Like, high: Like) -> "Tensor":
        """For bounds that are no NaN."""
        return self.apply("at_least", low).apply("at_most", high)

    def moved(self, shape: Shape, move: Callable[[View], View | None]) -> "Tensor":
        return Moved(self, shape, move)

    def reshape(self, shape: Sequence[Dim]) -> "Tensor":
        """`shape` is known to have as many elements."""
        new = tuple(shape)
        if len(new) == self.rank and all(map(same, new, self.shape)):
            return self
        return self.moved(new, lambda view: view.reshaped(new))

    def transpose(self, axes: Sequence[int]) -> "Tensor":
        if list(axes) == list(range(self.rank)):
            return self
        return self.moved(tuple(self.shape[axis] for axis in axes), lambda view: view.permuted(axes))

    def broadcast_to(self, shape: Shape) -> "Tensor":
        need(len(shape) >= self.rank and broadcast_shapes(shape, self.shape) == shape, "a shape does not broadcast")
        return self if shapes_match(shape, self.shape) else self.moved(shape, lambda view: view.broadcast(shape))

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> "Tensor":
        shape = (*self.shape[:axis], brief(count), *self.shape[axis + 1 :])
        return self.moved(shape, lambda view: view.sliced(axis, start, shape[axis], step))

    def reduce(self, op: str, axes: Sequence[int]) -> "Tensor":
        """The axes stay, with size 1. They are taken from the innermost in memory outwards."""
        result = self
        for axis in sorted(axes, key=self.order.index, reverse=True):
            result = result if same(self.shape[axis], 1) else Reduce(op, result, axis)
        return result


def where(condition: Tensor, yes: Like, no: Like) -> Tensor:
    model = yes if isinstance(yes, Tensor) else no
    assert isinstance(model, Tensor)
    return Apply("where", [condition, model.lift(yes), model.lift(no)], model.dtype)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, start=rank - len(shape)):
            known = result[axis]
            if same(size, 1) or same(size, known):
                continue
            if same(known, 1) or (size == known and isinstance(size, int)) or (size != known and known == 1):
                result[axis] = size
            else:
                need(size == known or size == 1, "two shapes do not broadcast")
    return tuple(result)


class Source(Tensor):
    """An input of the partition, or a range of integers."""

    def __init__(self, view: View) -> None:
        super().__init__(view.shape, view.dtype, order=view.order())
        self.view = view


class Constant(Tensor):
    """Content that is known while tracing. It is read only if needed, and equal keys mean equal content."""

    narrow: DType | None = None
    """If its values are widened ones, the type among `HALVES` that holds them exactly."""
    unwidened: "Constant | None" = None
    """The same values in that type, as long as they have only been moved. Packing those spares two conversions."""

    def __init__(self, shape: Sequence[int], dtype: DType, load: Callable[[], Array], key: Hashable = None) -> None:
        super().__init__(tuple(shape), dtype)
        self.sizes, self.load, self.key = tuple(shape), load, key or object()

    @classmethod
    def of(cls, array: Array | np.generic) -> "Constant":
        content = np.asarray(array)
        return cls(content.shape, content.dtype, lambda: content)

    def derived(
        self, shape: Sequence[int], dtype: DType, change: Callable[[Array], Array], how: Hashable
    ) -> "Constant":
        result = Constant(shape, dtype, lambda: change(self.load()), (self.key, how))
        result.narrow = self.dtype if self.dtype in HALVES else self.narrow
        return result

    def cast(self, dtype: DType) -> Tensor:
        if not np.can_cast(self.dtype, dtype) or dtype == self.dtype:
            return super().cast(dtype)
        wide = self.derived(self.sizes, dtype, lambda array: array.astype(dtype), dtype)
        wide.unwidened = self if self.dtype in HALVES else None
        return wide

    def _rearranged(self, shape: Sequence[int], change: Callable[[Array], Array], how: Hashable) -> "Constant":
        result = self.derived(shape, self.dtype, change, how)
        result.unwidened = self.unwidened and self.unwidened._rearranged(shape, change, how)
        return result

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        sizes = tuple(size for size in shape if isinstance(size, int))
        return self.with_sizes(sizes) if len(sizes) == len(shape) else super().reshape(shape)

    def with_sizes(self, shape: Sequence[int]) -> "Constant":
        """`reshape`, to sizes that are not symbolic."""
        sizes = tuple(shape)
        return self._rearranged(sizes, lambda array: array.reshape(sizes), ("reshape", sizes))

    def transpose(self, axes: Sequence[int]) -> "Constant":
        shape = [self.sizes[axis] for axis in axes]
        return self._rearranged(shape, lambda array: array.transpose(axes), ("transpose", *axes))


class Number(Constant):
    """A scalar that a lowering names. Only the plainest go into the code, lest each value need a kernel."""

    def __init__(self, value: float, dtype: DType) -> None:
        content = np.asarray(value).astype(dtype)
        super().__init__((), dtype, lambda: content)
        number = float(content) if self.is_float else int(content)
        self.text = repr(number) if abs(number) in (0, 0.5, 1, 2, math.inf) else None


_FOLDS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "xor": np.bitwise_xor,
    "cast": np.asarray,
}
MAX_FOLDED = 4096


def _folded(op: str, operands: Sequence[Tensor], dtype: DType) -> Tensor | None:
    """The result now, for the small constants that lowerings combine, such as scales and zero points."""
    constants = [operand for operand in operands if isinstance(operand, Constant)]
    if op not in _FOLDS or len(constants) < len(operands):
        return None
    can_fail = dtype not in dtypes.FLOATS and (op == "div" or operands[0].is_float)
    if can_fail or product(broadcast_shapes(*(constant.shape for constant in constants))) > MAX_FOLDED:
        return None
    return Constant.of(_FOLDS[op](*(constant.load() for constant in constants)).astype(dtype))


class Apply(Tensor):
    def __init__(self, op: str, inputs: Sequence[Tensor], dtype: DType) -> None:
        shape = broadcast_shapes(*(tensor.shape for tensor in inputs))
        whole = [tensor for tensor in inputs if shapes_match(tensor.shape, shape)]
        leader = max(whole, key=lambda t: (t.has_firm_order, t.order != sorted(t.order)), default=None)
        super().__init__(shape, dtype, inputs, leader.order if leader else None)
        self.op, self.has_firm_order = op, leader is not None and leader.has_firm_order
        self.reduced = next((tensor.reduced for tensor in whole if tensor.reduced), None)
        self.anchored: bool = not self.is_empty and inputs[0] in whole and _is_epilogue(inputs)

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        """A bias on a product is regrouped with it, so that the epilogue goes on after the reshape."""
        if self.is_shared or not self.anchored or not shape or not same(shape[-1], self.shape[-1]):
            return super().reshape(shape)
        first, *rest = self.inputs
        return Apply(self.op, [first.reshape(shape), *rest], self.dtype)


def _is_epilogue(inputs: Sequence[Tensor]) -> bool:
    """Whether the first input is a product that nothing else reads, and the others are at most one row."""
    first, *rest = inputs
    return isinstance(first, Anchor) and first.regroups and not first.is_shared and all(t.rank <= 1 for t in rest)


class Reduce(Tensor):
    def __init__(self, op: str, source: Tensor, axis: int) -> None:
        super().__init__((*source.shape[:axis], 1, *source.shape[axis + 1 :]), source.dtype, [source], source.order)
        self.op, self.reduced = op, (axis, source.shape)


class Take(Tensor):
    """Elements of a table. Each of `indices` picks along one of its axes, and broadcasts to `shape`.

    `kept` says, for each axis of the result, which axis of the table runs along it, if any.
    """

    def __init__(self, table: Tensor, indices: dict[int, Tensor], kept: Sequence[int | None], shape: Shape) -> None:
        order = table.order if len(shape) == table.rank else None
        super().__init__(shape, table.dtype, [table, *(index.cast(dtypes.INT64) for index in indices.values())], order)
        self.axes, self.kept = list(indices), kept


class Moved(Tensor):
    """Another view of the same elements. Where `move` gives None, it is tried again on a contiguous copy."""

    def __init__(self, source: Tensor, shape: Shape, move: Callable[[View], View | None]) -> None:
        likely = move(View(None, source.dtype, source.shape, dense_strides(source.shape, source.order)))
        super().__init__(shape, source.dtype, [source], None if likely is None else _settled_order(likely))
        self.move = move


def _settled_order(view: View) -> Order:
    """The view's order, but the plain one wherever axes of one element are all that differ from it."""
    real = [axis for axis in view.order() if not same(view.shape[axis], 1) and not same(view.strides[axis], 0)]
    return range(view.rank) if real == sorted(real) else view.order()


def scalar_of(size: Dim, dtype: DType = dtypes.INT64) -> Tensor:
    """A size as a tensor, which reaches kernels as an argument."""
    return Source(View(None, dtypes.INT64, (), (), size)).cast(dtype)


class Anchor(Tensor):
    """The result of a heavy kernel, which applies a formula to it before it is stored. `anchors` has the kinds."""

    has_firm_order = True
    regroups = False
    """Whether `reshape` gives an anchor again when the last axis stays."""
    can_score = False
    """Whether an anchor that attends can compute this one as its scores."""

    def attends_to(self, weights: Tensor) -> bool:
        """Whether it can compute its operand `weights` itself, from scores, a block of rows at a time."""
        return False
