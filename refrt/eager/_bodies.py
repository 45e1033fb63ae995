"""Python functions in the place of subgraphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from refrt.eager._literals import from_literal, is_literal
from refrt.eager._operands import to_result, to_sequence
from refrt.errors import InvalidInputError, quoted
from refrt.ops.subgraphs import DeclaredInput
from refrt.values.arrays import Value
from refrt.values.dtypes import DType
from refrt.values.tensor import Tensor


def is_body(attribute: object) -> bool:
    """A type is callable too, but stands for an element type."""
    return callable(attribute) and not isinstance(attribute, type)


class CallersError(Exception):
    """Carries what a caller's function raised out through the kernel, so that it arrives as it was."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class RecountError(Exception):
    """The first call of a body gave another number of results than was assumed."""


class Bodies:
    """The functions of one call.

    A kernel wants to know how many results a body has, which a function shows only by running. So the kernel starts on
    a guess. If that is wrong it starts again, and is handed the results of the call that was already made.
    """

    def __init__(self, functions: Mapping[str, Callable[..., Any]], result_count: int, settled: bool) -> None:
        self.result_count, self._settled = result_count, settled
        self._pending: list[Value] | None = None
        self.subgraphs = {name: _Body(self, name, function) for name, function in functions.items()}

    def call(self, name: str, function: Callable[..., Any], inputs: Sequence[Value]) -> list[Value]:
        if self._pending is not None:
            results, self._pending = self._pending, None
            return results
        try:
            returned = function(*map(to_result, inputs))
        except Exception as error:
            raise CallersError(error) from None
        results = [_to_value(y) for y in (returned if isinstance(returned, tuple) else (returned,))]
        settled, self._settled = self._settled, True
        if len(results) == self.result_count:
            return results
        if settled:
            raise InvalidInputError(f"{quoted(name)} must give {self.result_count} results, but gave {len(results)}.")
        self.result_count, self._pending = len(results), results
        raise RecountError


class _Body:
    declared_inputs: Sequence[DeclaredInput] = ()

    def __init__(self, bodies: Bodies, name: str, function: Callable[..., Any]) -> None:
        self._bodies, self._name, self._function = bodies, name, function

    @property
    def declared_outputs(self) -> Sequence[tuple[DType | None, tuple[int | None, ...] | None]]:
        return [(None, None)] * self._bodies.result_count

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        return self._bodies.call(self._name, self._function, inputs)


def _to_value(y: Any) -> Value:
    if y is None or isinstance(y, dict):
        return y
    if is_literal(y) and y != []:
        return from_literal(y)
    return to_sequence(y) if isinstance(y, list) else Tensor(y).data
