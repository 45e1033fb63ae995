"""One call of an operator: it checks the arguments, and records the ONNX nodes that compute the result."""

import math
import numbers
from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from refrt.errors import InvalidInputError, RefrtError, quoted
from refrt.values.arrays import Array
from refrt.webnn.arguments import one_of, with_checked_arguments
from refrt.webnn.descriptors import MAX_DIMENSION, MAX_RANK, MLOperandDescriptor, Shape, cast_number, whole_numbers
from refrt.webnn.recording import MLOperand, Recording, Source, onnx_type, value_of
from refrt.webnn.signatures import SIGNATURES, Rule

"""An input of a node. An array becomes a constant, and a list of numbers an int64 one."""


class Operators:
    """The base of each family of the builder's methods."""

    _recording: Recording

    def __init_subclass__(cls) -> None:
        for name in SIGNATURES.keys() & vars(cls).keys():
            setattr(cls, name, with_checked_arguments(vars(cls)[name]))

    def _begin(self, name: str, label: str, *required: MLOperand, **optional: MLOperand | None) -> "BuilderCall":
        """Start a call, and hold its operands to the operator's signature. `required` are that signature's first."""
        call = BuilderCall(self._recording, name, label)
        operands = dict(zip(SIGNATURES[name], required, strict=False))
        operands |= {key: operand for key, operand in optional.items() if operand is not None}
        for key, operand in operands.items():
            call.admit(key, operand, SIGNATURES[name][key])
        return call

    def _unary(self, name: str, op_type: str, input: MLOperand, label: str, **coefficients: float) -> MLOperand:
        call = self._begin(name, label, input)
        attributes = {key: call.coefficient(key, value) for key, value in coefficients.items()}
        return call.result(call.node(op_type, input, **attributes))


class BuilderCall:
    def __init__(self, recording: Recording, name: str, label: str = "") -> None:
        recording.require_open()
        self._recording = recording
        self._place = f"{name} {quoted(label)}" if label else name
        self._node_name = str(label).encode(errors="replace").decode() if label else name
        self._operands: dict[str, MLOperand] = {}

    @property
    def _first(self) -> MLOperand:
        return next(iter(self._operands.values()))

    def require(self, condition: object, failure: str) -> None:
        if not condition:
            raise InvalidInputError(f"{self._place}: {failure}")

    def admit(self, name: str, operand: MLOperand, rule: Rule) -> None:
        self._operands[name] = self._recording.own(f"{self._place}: {name}", operand)
        found = f"{name} is {operand.descriptor}"
        if isinstance(rule.types, str):
            wanted = self._operands[rule.types].data_type
            self.require(operand.data_type == wanted, f"{found}, but {rule.types} is {wanted}.\nCast one of them.")
        else:
            self.require(operand.data_type in rule.types, f"{found}, but must be {' or '.join(rule.types)}.\nCast it.")
        least, most = rule.min_rank, rule.max_rank
        span = f"{least} or more" if most == MAX_RANK else f"{least} to {most}"
        ranks = str(least) if least == most else span
        self.require(least <= len(operand.shape) <= most, f"{found}, but must have rank {ranks}.\nReshape it.")

    def require_shape(self, name: str, shape: Iterable[int]) -> None:
        """Hold an operand to one shape, if it was given."""
        if (operand := self._operands.get(name)) is not None:
            wanted = tuple(shape)
            self.require(
                operand.shape == wanted, f"{name} is {operand.descriptor}, but must have shape {list(wanted)}."
            )

    def broadcast(self, *shapes: Shape) -> Shape:
        rank = max(map(len, shapes))
        columns = list(zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
        self.require(
            all(len(set(sizes) - {1}) <= 1 for sizes in columns),
            f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast.\n"
            "From the last axis on, sizes must be equal or 1.",
        )
        return tuple(map(max, columns))

    def require_broadcasts_to(self, name: str, shape: Shape) -> None:
        own = self._operands[name].shape
        self.require(
            broadcasts_to(own, shape), f"{name} has shape {list(own)}, which does not stretch to {list(shape)}."
        )

    def integer(self, name: str, value: object, least: int = 0, most: int = MAX_DIMENSION) -> int:
        if isinstance(value, numbers.Integral) and least <= int(value) <= most:
            return int(value)
        raise InvalidInputError(
            f"{self._place}: {name} is {value!r:.80}, but must be a whole number from {least} to {most:,}."
        )

    def integers(
        self, name: str, values: Iterable[int] | None, length: int | None, least: int = 0, default: Shape | None = None
    ) -> Shape:
        if values is None and default is not None:
            return default
        items = whole_numbers(f"{self._place}: {name}", values, least)
        self.require(
            length in (None, len(items)), f"{name} is {list(items[:MAX_RANK])}, but must hold {length} numbers."
        )
        return items

    def axis(self, value: int, rank: int) -> int:
        return self.integer("axis", value, 0, rank - 1)

    def axes(self, name: str, values: Iterable[int] | None, rank: int, default: Iterable[int]) -> Shape:
        if values is None:
            return tuple(default)
        items = whole_numbers(f"{self._place}: {name}", values, 0, rank - 1)
        self.require(len(set(items)) == len(items), f"{name} is {list(items[:MAX_RANK])}, which names an axis twice.")
        return items

    def choice(self, name: str, value: str, choices: Collection[str]) -> str:
        return one_of(f"{self._place}: {name}", value, choices)

    def number(self, name: str, value: float, data_type: str) -> Array:
        return cast_number(f"{self._place}: {name}", value, data_type)

    def coefficient(self, name: str, value: float) -> float:
        """A finite option of a float operator, which the spec rounds to the operands' type."""
        rounded = float(self.number(name, value, self._first.data_type))
        self.require(-math.inf < value < math.inf, f"{name} is {value}, but must be finite.")
        return rounded

    def node(self, op_type: str, *inputs: Source | None, **attributes: object) -> ir.Value:
        return self.nodes(1, op_type, *inputs, **attributes)[0]

    def nodes(self, count: int, op_type: str, *inputs: Source | None, **attributes: object) -> Sequence[ir.Value]:
        """One node with `count` outputs."""
        values = [None if source is None else value_of(source) for source in inputs]
        while values[-1] is None:
            values.pop()
        return self._recording.add_node(op_type, values, attributes, count, self._node_name)

    def cast(self, source: Source, data_type: str) -> ir.Value:
        value, to = value_of(source), onnx_type(data_type)
        return value if value.dtype == to else self.node("Cast", value, to=int(to))

    def transpose(self, source: Source, order: Sequence[int]) -> ir.Value:
        return value_of(source) if list(order) == sorted(order) else self.node("Transpose", source, perm=list(order))

    def transpose_back(self, source: Source, order: Sequence[int]) -> ir.Value:
        return self.transpose(source, [order.index(axis) for axis in range(len(order))])

    def result(self, value: ir.Value, shape: Iterable[int] | None = None, data_type: str | None = None) -> MLOperand:
        """The operand for `value`. Its shape and type default to those of the call's first operand."""
        first = self._first
        try:
            descriptor = MLOperandDescriptor(first.shape if shape is None else shape, data_type or first.data_type)
        except RefrtError as error:
            raise type(error)(f"{self._place}: its output cannot exist: {error}") from None
        if value.type is not None:  # The operator has nothing to do, but must still give an operand of its own.
            value = self.node("Identity", value)
        return MLOperand(self._recording, value, descriptor)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def own_operand(builder: Operators, what: str, operand: object) -> MLOperand:
    """`operand`, if it is one that `builder` made."""
    return builder._recording.own(what, operand)
