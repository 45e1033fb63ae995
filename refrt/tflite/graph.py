"""Records standard ONNX nodes as formulas. Types and shapes are inferred, constants folded, and equal nodes shared."""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from refrt import limits
from refrt.errors import InvalidModelError, LimitError
from refrt.tflite.inference import MAX_LIST_LENGTH, Facts, Folder, Shape, TensorType, infer_types
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

END = 1 << 62
"""A slice bound beyond any axis."""

_Argument: TypeAlias = "Term | Array | Sequence[int] | float | None"
"""A Python number takes the type of the node's first term. A list of integers is an int64 vector."""

# Types that a schema or onnxruntime lacks for an operator, and the wider type that carries them through it.
_SHORT = {"int16": "int32", "uint16": "int32", "bool": "uint8"}
_NARROW = _SHORT | {"int8": "int32", "uint8": "int32", "bool": "int32"}
_CARRIERS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Clip", "Max", "Min", "Pad", "ReduceMax", "ReduceMin", "Where"), _SHORT),
    **dict.fromkeys(("CumSum", "MatMul", "Pow", "ReduceProd", "ReduceSum"), _NARROW),
    "MaxPool": {"int16": "float32"},
    "Unique": dict.fromkeys(("uint8", "int16", "int32"), "int64"),
}


class Term(Facts):
    """A value in the graph. Its operators write nodes: `/` is ONNX's Div, which truncates integers."""

    __array_ufunc__ = None  # So that `array * term` asks the term.

    def __init__(self, graph: "Graph", dtype: DType, shape: Shape | None, constant: Array | None = None) -> None:
        super().__init__(dtype, shape, constant)
        self.graph, self.name = graph, ""

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise InvalidModelError("the rank of an operand depends on data, and the file does not declare it.")
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def op(self, op_type: str, *others: _Argument, **attributes: Any) -> "Term":
        return self.graph.op(op_type, self, *others, **attributes)

    def cast(self, dtype: npt.DTypeLike) -> "Term":
        return self if self.dtype == dtype else self.op("Cast", to=dtypes.to_code(np.dtype(dtype)))

    def size(self, axis: int) -> "Term":
        """The length of an axis, as an int64 vector of one element."""
        axis = range(self.rank)[axis]
        known = self.shape[axis]
        return self.op("Shape", start=axis, end=axis + 1) if known is None else self.graph.vector(known)

    def sizes(self) -> list["Term"]:
        return [self.size(axis) for axis in range(self.rank)]

    def reshape(self, *sizes: "Term | int") -> "Term":
        """Each size is a number or a vector of one element. One may be -1."""
        known = [size if isinstance(size, int) else size.integer() for size in sizes]
        if tuple(known) == self.known_shape and known.count(None) == 0:
            return self
        result = self.op("Reshape", self.graph.vector(*sizes), allowzero=int(-1 not in known))
        return result.refined(tuple(None if size == -1 else size for size in known))

    def transpose(self, order: Sequence[int]) -> "Term":
        if list(order) == list(range(len(order))):
            return self
        moved = [axis for axis in order if self.shape[axis] != 1]
        sizes = [-1 if (size := self.shape[axis]) is None else size for axis in order]
        if moved == sorted(moved) and sizes.count(-1) <= 1 and 0 not in sizes:
            return self.reshape(*sizes)
        return self.op("Transpose", perm=list(order))

    def unsqueeze(self, *axes: int) -> "Term":
        return self.op("Unsqueeze", axes) if axes else self

    def squeeze(self, *axes: int) -> "Term":
        return self.op("Squeeze", axes) if axes else self

    def narrow(self, axis: int, start: "Term | int", end: "Term | int" = END) -> "Term":
        result = self.op("Slice", self.graph.vector(start), self.graph.vector(end), [axis])
        return result.refined(tuple(None if i == axis % self.rank else n for i, n in enumerate(self.shape)))

    def take(self, index: int, axis: int = 0) -> "Term":
        return self.op("Gather", np.array(index, np.int64), axis=axis)

    def entries(self) -> list["Term"]:
        """A short integer tensor's elements, each as an int64 vector of one."""
        flat = self.cast(np.int64).reshape(-1)
        if (length := flat.shape[0]) is None or length > MAX_LIST_LENGTH:
            raise InvalidModelError("a list of sizes or axes has an unknown length, or is too long.")
        return [flat.narrow(0, i, i + 1) for i in range(length)]

    def integer(self) -> int | None:
        """The value of a constant with one element."""
        return None if self.constant is None else int(self.constant.item())

    def refined(self, shape: Shape) -> "Term":
        """Add what the caller knows of the shape to what inference found."""
        if self.known_shape is None:
            self.known_shape = shape
        elif len(shape) == self.rank:
            self.known_shape = tuple(b if a is None else a for a, b in zip(self.shape, shape, strict=True))
        return self

    def where(self, chosen: _Argument, otherwise: _Argument) -> "Term":
        return self.op("Where", chosen, otherwise)

    def clip(self, low: _Argument, high: _Argument) -> "Term":
        return self.op("Clip", low, high)

    def __add__(self, other: _Argument) -> "Term":
        return self.op("Add", other)

    def __sub__(self, other: _Argument) -> "Term":
        return self.op("Sub", other)

    def __rsub__(self, other: _Argument) -> "Term":
        return self.graph.op("Sub", other, self)

    def __mul__(self, other: _Argument) -> "Term":
        return self.op("Mul", other)

    def __truediv__(self, other: _Argument) -> "Term":
        return self.op("Div", other)

    def __rtruediv__(self, other: _Argument) -> "Term":
        return self.graph.op("Div", other, self)

    def __mod__(self, other: _Argument) -> "Term":
        """For integers. The result has the divisor's sign."""
        return self.op("Mod", other)

    def __neg__(self) -> "Term":
        return self.op("Neg")

    def __lt__(self, other: _Argument) -> "Term":
        return self.op("Less", other)

    def __gt__(self, other: _Argument) -> "Term":
        return self.op("Greater", other)

    def __and__(self, other: "Term") -> "Term":
        return self.op("And", other)

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value until the graph runs")


@dataclass
class Node:
    op_type: str
    inputs: Sequence[Term | None]
    outputs: Sequence[Term]
    attributes: dict[str, Any]


@dataclass
class Body:
    """The main graph, or that of an If, Loop or Scan."""

    inputs: list[Term] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Term] = field(default_factory=list)


class Graph:
    def __init__(self) -> None:
        self.main = self._body = Body()
        self.folder = Folder()
        self._shared: ChainMap[Hashable, Sequence[Term]] = ChainMap()
        """The outputs of each node that the present body can see, by all that decides them."""
        self._constants: dict[Hashable, Term] = {}
        self._work = 0

    def constant(self, value: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Term:
        array = np.asarray(value, dtype)
        term = Term(self, array.dtype, array.shape, array)
        if array.size > MAX_LIST_LENGTH or array.dtype == dtypes.STRING:
            return term
        return self._constants.setdefault((array.dtype, array.shape, array.tobytes()), term)

    def vector(self, *parts: Term | int) -> Term:
        """An int64 vector from numbers and vectors."""
        terms = [part if isinstance(part, Term) else self.constant([part], np.int64) for part in parts]
        return self.concat(terms, 0) if terms else self.constant([], np.int64)

    def concat(self, terms: Sequence[Term], axis: int) -> Term:
        return terms[0] if len(terms) == 1 else self.op("Concat", *terms, axis=axis)

    def arange(self, count: Term) -> Term:
        if (known := count.integer()) is not None:
            limits.check_tensor_size([known], 8)
        return self.op("Range", 0, count.reshape(), 1)

    def full(self, shape: Term, value: float, dtype: npt.DTypeLike) -> Term:
        return self.constant(value, dtype).op("Expand", shape)

    def op(self, op_type: str, *arguments: _Argument, **attributes: Any) -> Term:
        return self.ops(op_type, 1, *arguments, **attributes)[0]

    def ops(self, op_type: str, count: int, *arguments: _Argument, **attributes: Any) -> Sequence[Term]:
        """The `count` outputs of a node."""
        typed = arguments[1:] if op_type == "Where" else arguments
        dtype = next(x.dtype for x in typed if isinstance(x, Term | np.ndarray))
        inputs = [self._term(x, dtype) for x in arguments]
        if wide := _CARRIERS.get(op_type, {}).get(dtype.name):
            return self._widened(op_type, count, inputs, attributes, dtype, np.dtype(wide))
        key = (op_type, count, repr(attributes), *inputs)
        if key in self._shared:
            return self._shared[key]
        self.spend()
        types = infer_types(op_type, count, inputs, attributes)
        folded = self.folder.fold(op_type, count, inputs, attributes)
        outputs = list(map(self.constant, folded)) if folded else self.emit(op_type, inputs, types, **attributes)
        if "Random" not in op_type:
            self._shared[key] = outputs
        return outputs

    def emit(
        self, op_type: str, inputs: Sequence[Term | None], types: Sequence[TensorType], **attributes: Any
    ) -> list[Term]:
        """A node as it is given, with outputs of the given types."""
        outputs = [Term(self, dtype, shape) for dtype, shape in types]
        self._body.nodes.append(Node(op_type, inputs, outputs, attributes))
        return outputs

    def spend(self) -> None:
        """Count a node or an operator. Subgraphs are expanded at each call, so a small file may ask for many."""
        self._work += 1
        if self._work > limits.MAX_NODES:
            raise LimitError(
                f"the model expands to more than {limits.MAX_NODES:,} nodes.\nRaise refrt.limits.MAX_NODES."
            )

    @contextlib.contextmanager
    def body(self, *types: TensorType) -> Iterator[Body]:
        """Within the block, nodes go to a new body with inputs of the given types."""
        outer = self._body, self._shared
        self._body, self._shared = Body([Term(self, *kind) for kind in types]), self._shared.new_child()
        try:
            yield self._body
        finally:
            self._body, self._shared = outer

    def scan(
        self,
        step: Callable[[Sequence[Term], Sequence[Term]], Sequence[Term]],
        state: Sequence[Term],
        sequences: Sequence[Term],
        *,
        axis: int,
        reverse: bool = False,
    ) -> tuple[Sequence[Term], Term]:
        """Apply `step(state, slices)` along an axis, for the last state and for every value of its first part."""
        length = sequences[0].shape[axis]
        if length == 1:
            state = step(state, [x.squeeze(axis) for x in sequences])
            return state, state[0].unsqueeze(axis)
        state_types = [(x.dtype, x.shape) for x in state]
        with self.body(*state_types, *((x.dtype, x.shape[:axis] + x.shape[axis + 1 :]) for x in sequences)) as body:
            following = step(body.inputs[: len(state)], body.inputs[len(state) :])
            body.outputs = [*following, following[0]]
        first = state[0]
        *final, collected = self.emit(
            "Scan",
            [*state, *sequences],
            [*state_types, (first.dtype, (*first.shape[:axis], length, *first.shape[axis:]))],
            body=body,
            num_scan_inputs=len(sequences),
            scan_input_axes=[axis] * len(sequences),
            scan_input_directions=[int(reverse)] * len(sequences),
            scan_output_axes=[axis],
            scan_output_directions=[int(reverse)],
        )
        return final, collected

    def _term(self, argument: _Argument, dtype: DType) -> Term | None:
        if argument is None or isinstance(argument, Term):
            return argument
        if isinstance(argument, np.ndarray):
            return self.constant(argument)
        return self.constant(argument, np.int64 if isinstance(argument, Sequence) else dtype)

    def _widened(
        self,
        op_type: str,
        count: int,
        inputs: Sequence[Term | None],
        attributes: dict[str, Any],
        dtype: DType,
        wide: DType,
    ) -> Sequence[Term]:
        kept = 1 if op_type == "Where" else 0
        carried = [x if x is None or x.dtype != dtype else x.cast(wide) for x in inputs[kept:]]
        first, *others = self.ops(op_type, count, *inputs[:kept], *carried, **attributes)
        return [first if op_type.startswith("Arg") else first.cast(dtype), *others]
