"""An operator bound to one node's attributes. The schema's rules are enforced here, once for all operators."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from refrt import _forks
from refrt.errors import InvalidInputError, InvalidModelError, listed, printable, quoted, suggestion
from refrt.ops.checks import STORAGE_FLOATS
from refrt.ops.registry import GLOBAL, OperatorRegistry, is_builtin, may_use_blas
from refrt.ops.signature import HINT_ATTRIBUTES, UNBOUNDED, Attribute, Parameter, Signature, resolve
from refrt.ops.subgraphs import Subgraph
from refrt.values import dtypes
from refrt.values.arrays import Value, describe
from refrt.values.dtypes import DType
from refrt.values.sequence import TensorSequence

_MAX_TYPES_SHOWN = 16


class _Conversions(NamedTuple):
    """What one combination of input types needs before and after the operator's function."""

    inputs: tuple[tuple[int, DType], ...]
    outputs: tuple[DType | None, ...]


class Kernel:
    """Call it with a node's inputs, and its subgraphs by keyword, for a list of exactly `output_count` values.

    Args:
        attributes: Python values: numbers, strings, tuples of them, and arrays. For a graph, any value but None.
        double: Compute every float16, bfloat16 and float32 value in float64, and leave results unrounded.
    """

    def __init__(
        self,
        domain: str,
        name: str,
        opset: int,
        attributes: Mapping[str, Any],
        output_count: int = 1,
        *,
        operators: OperatorRegistry = GLOBAL,
        double: bool = False,
    ) -> None:
        self.operator, self.signature = resolve(domain, name, opset, operators)
        if output_count not in self.signature.output_counts:
            raise InvalidModelError(f"it gives {_count(self.signature.output_counts, 'output')}, not {output_count}.")
        self.attributes = _complete_attributes(self.signature, attributes)
        for given, value in attributes.items():
            if value is not None and given in self.attributes and not self.operator.takes(given):
                raise InvalidModelError(f"the function that replaces it does not take its attribute {quoted(given)}.")
        self.output_count = output_count
        self._double = double
        self._conversions: dict[tuple[object, ...], _Conversions] = {}
        self.bound = self._function = self._bind()
        """The operator's function with the attributes filled in or, if the operator is a class, its instance."""
        runs_bodies = any(attribute.kind == "graph" for attribute in self.signature.attributes.values())
        if is_builtin(self.operator) and may_use_blas(self.operator) and not runs_bodies:
            self._function = functools.partial(_without_forks, self._function)

    def _bind(self) -> Callable[..., Any]:
        accepted = self.operator.keywords
        keywords = {name: value for name, value in self.attributes.items() if self._is_passed(name, value)}
        context = {"version": self.signature.version, "output_count": self.output_count, "double": self._double}
        keywords |= {name: value for name, value in context.items() if name in accepted}
        function = self.operator.function
        if inspect.isclass(function):
            return cast("Callable[..., Any]", function(**keywords))
        return functools.partial(function, **keywords) if keywords else function

    def _is_passed(self, name: str, value: Any) -> bool:
        """Graphs come with each call. An attribute without a value leaves the function its own default."""
        if self.signature.attributes[name].kind == "graph" or not self.operator.takes(name):
            return False
        parameter = self.operator.keywords.get(name)
        return value is not None or (parameter is not None and parameter.default is parameter.empty)

    def __call__(self, *inputs: Value, **subgraphs: Subgraph) -> list[Value]:
        key = tuple([x.dtype if type(x) is np.ndarray else _type_key(x) for x in inputs])
        conversions = self._conversions.get(key)
        if conversions is None:
            conversions = self._conversions[key] = self._check(inputs)
        if conversions.inputs:
            widened = list(inputs)
            for position, wide in conversions.inputs:
                widened[position] = _converted(inputs[position], wide)
            inputs = tuple(widened)
        result = self._function(*inputs, **subgraphs)
        results = result if isinstance(result, tuple) else (result,)
        if len(results) < self.output_count:
            raise InvalidModelError(f"the node has {self.output_count} outputs, but {len(results)} are computed.")
        return [
            y if type(y) is np.ndarray and y.dtype is dtype else _finished(y, dtype)
            for y, dtype in zip(results, conversions.outputs, strict=False)
        ]

    def check_types(self, types: Sequence[DType | None]) -> None:
        """Raise as a call with tensors of these types would. None stands for an omitted input."""
        self._check([None if dtype is None else np.empty(0, dtype) for dtype in types])

    def _check(self, inputs: Sequence[Value]) -> _Conversions:
        check_presence(self.signature, [x is not None for x in inputs])
        given = {position: x for position, x in enumerate(inputs) if x is not None}
        for position, x in given.items():
            parameter = self.signature.input(position)
            if not self._allows(parameter, x):
                shown = dtypes.display_name(x.dtype) if isinstance(x, np.ndarray) else describe(x)
                raise InvalidInputError(
                    f"input {quoted(parameter.name)} cannot be {shown}; it takes {_type_list(parameter)}."
                )
        actual = {position: getattr(x, "dtype", None) for position, x in given.items()}
        meant = {position: self._meant(dtype) for position, dtype in actual.items()}
        self._check_shared_types(meant)
        working = {position: self._working(dtype) for position, dtype in meant.items() if dtype is not None}
        return _Conversions(
            tuple((position, dtype) for position, dtype in working.items() if dtype != actual[position]),
            tuple(map(self._meant, self.signature.output_dtypes(meant, self.output_count))),
        )

    def _meant(self, dtype: DType | None) -> DType | None:
        """The type that a value has in this session."""
        return dtypes.FLOAT64 if self._double and dtype in STORAGE_FLOATS else dtype

    def _working(self, dtype: DType) -> DType:
        """The type in which the function gets a value. It is wider only if the results' types are known."""
        can_widen = self.operator.widen and (self.signature.standard or self.operator.types is not None)
        if can_widen and dtype in dtypes.NARROW_FLOATS:
            return dtypes.FLOAT64 if self._double else dtypes.FLOAT32
        return dtype

    def _check_shared_types(self, types: Mapping[int, DType | None]) -> None:
        bound: dict[str, tuple[Parameter, DType]] = {}
        for position, dtype in types.items():
            parameter = self.signature.input(position)
            if dtype is None or parameter.mixed:
                continue
            first, expected = bound.setdefault(parameter.variable, (parameter, dtype))
            if expected != dtype:
                raise InvalidInputError(
                    f"inputs {quoted(first.name)} and {quoted(parameter.name)} must have one type, but are "
                    f"{dtypes.display_name(expected)} and {dtypes.display_name(dtype)}."
                )

    def _allows(self, parameter: Parameter, x: Value) -> bool:
        if parameter.allowed is None:
            return True
        dtype = getattr(x, "dtype", None)
        if dtype is None:  # A map, or a sequence whose element type is not known.
            kind = "map(" if isinstance(x, dict) else "seq("
            return isinstance(x, dict | TensorSequence) and any(kind in name for name in parameter.allowed)
        for candidate in STORAGE_FLOATS if self._double and dtype in STORAGE_FLOATS else (dtype,):
            name = f"tensor({dtypes.schema_name(candidate)})"
            name = f"seq({name})" if isinstance(x, TensorSequence) else name
            if name in parameter.allowed or f"optional({name})" in parameter.allowed:
                return True
        return False


def _without_forks(function: Callable[..., Any], *inputs: Value) -> Any:
    """A fork ends the threads of OpenBLAS, and hangs if they are at work. A kernel may also import what it needs."""
    with _forks.without_forks:
        return function(*inputs)


def check_presence(signature: Signature, present: Sequence[bool]) -> None:
    """Check the number of inputs, and that only those that may be are omitted."""
    while len(present) < signature.input_counts.start and signature.input(len(present)).optional:
        present = [*present, False]
    if len(present) not in signature.input_counts:
        raise InvalidModelError(f"it takes {_count(signature.input_counts, 'input')}, but has {len(present)}.")
    for position, given in enumerate(present):
        parameter = signature.input(position)
        if not (given or parameter.optional or any(name.startswith("optional") for name in parameter.allowed or ())):
            raise InvalidModelError(f"its required input {quoted(parameter.name)} is missing.")


def _complete_attributes(signature: Signature, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every attribute of `signature`: the given value, checked, or else the default, or else None."""
    for name in given:
        if name not in signature.attributes:
            raise InvalidModelError(
                f"it has no attribute {quoted(name)}; it takes {listed(signature.attributes, 16)}."
                + suggestion(name, signature.attributes)
            )
    complete = {}
    for name, attribute in signature.attributes.items():
        value = given.get(name)
        if value is None and attribute.required:
            raise InvalidModelError(f"its required attribute {quoted(name)} is missing.")
        if name not in HINT_ATTRIBUTES:
            complete[name] = attribute.default if value is None else _checked(attribute, value)
    return complete


_ATTRIBUTE_TYPES: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "int": (numbers.Integral, int),
    "float": (numbers.Real, float),
    "string": (str, str),
    "tensor": (np.ndarray, np.asarray),
    "sparse_tensor": (np.ndarray, np.asarray),
}


def _checked(attribute: Attribute, value: Any) -> Any:
    kind = attribute.kind or ""
    rule = _ATTRIBUTE_TYPES.get(kind.removesuffix("s"))
    if rule is None:
        return value
    expected, convert = rule
    if not kind.endswith("s"):
        if isinstance(value, expected):
            return convert(value)
    elif isinstance(value, tuple | list | np.ndarray):
        kinds = set(map(type, value))
        if all(issubclass(kind, expected) for kind in kinds):
            return tuple(value if kinds == {convert} else map(convert, value))
    shown = describe(value) if isinstance(value, np.ndarray) else printable(repr(value))
    raise InvalidModelError(f"its attribute {quoted(attribute.name)} must be of type {kind}, but is {shown}.")


def _type_key(x: Value) -> object:
    return type(x), getattr(x, "dtype", None)


def _converted(x: Value, dtype: DType) -> Value:
    if isinstance(x, TensorSequence):
        return TensorSequence([item.astype(dtype) for item in x], dtype)
    return x.astype(dtype)


def _finished(y: Value, dtype: DType | None) -> Value:
    """NumPy's scalars become arrays, and a result that was computed in a wider type is rounded."""
    if y is None or isinstance(y, TensorSequence | dict):
        return y
    if isinstance(y, list):
        return TensorSequence(y)
    if isinstance(y, np.generic) or not hasattr(y, "dtype"):
        y = np.asarray(y)
    if y.dtype.kind == "U":
        return y.astype(object)
    return y if dtype is None or y.dtype == dtype else y.astype(dtype)


def _count(counts: range, noun: str) -> str:
    least, most = counts[0], counts[-1]
    if least == most:
        return f"{least} {noun}{'s' * (least != 1)}"
    return f"at least {least} {noun}{'s' * (least != 1)}" if most == UNBOUNDED else f"{least} to {most} {noun}s"


def _type_list(parameter: Parameter) -> str:
    def shown(name: str) -> str:
        inner = name.removeprefix("tensor(")
        return name if inner == name else dtypes.display_name(dtypes.from_schema_name(inner[:-1]))

    names = sorted(map(shown, parameter.allowed or ()), key=lambda name: ("(" in name, name))
    rest = len(names) - _MAX_TYPES_SHOWN
    return ", ".join(names[:_MAX_TYPES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
