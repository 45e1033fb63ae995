"""The table of lowerings, by the names of their operators."""

import functools
import inspect
import math
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from refrt import _forks
from refrt.errors import InvalidModelError
from refrt.tflite import operators
from refrt.tflite.call import TfliteCall
from refrt.tflite.graph import Term
from refrt.tflite.operand import Operand

Result: TypeAlias = Operand | Term
"""A bare term is in the tensor's own order."""
_Function = TypeVar("_Function", bound=Callable[..., Result | Sequence[Result]])


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Result | Sequence[Result]]
    moves: bool
    """It only moves elements, so a complex tensor goes through it one part at a time."""
    takes_complex: bool

    @_forks.cached_property
    def _arity(self) -> tuple[int, float]:
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        fixed = [p for p in parameters if p.kind is not p.VAR_POSITIONAL]
        return sum(p.default is p.empty for p in fixed), len(fixed) if fixed == parameters else math.inf

    def __call__(self, call: TfliteCall, inputs: Sequence[Operand | None]) -> list[Operand]:
        least, most = self._arity
        if len(inputs) > most or len(inputs) < least or any(x is None for x in inputs[:least]):
            given = sum(x is not None for x in inputs)
            raise InvalidModelError(f"it has {given} inputs, but takes {least}{'' if least == most else ' or more'}.")
        found = self.function(call, *inputs)
        return [Operand(y) if isinstance(y, Term) else y for y in (found if isinstance(found, Sequence) else [found])]


_TABLE: dict[str, Lowering] = {}


def lowers(*names: str, moves: bool = False, takes_complex: bool = False) -> Callable[[_Function], _Function]:
    """Register `function(call, *inputs)` for some operators. Inputs with a default may be absent."""

    def register(function: _Function) -> _Function:
        _TABLE.update(dict.fromkeys(names, Lowering(function, moves, takes_complex)))
        return function

    return register


@functools.cache
def lowerings() -> dict[str, Lowering]:
    for module in pkgutil.iter_modules(operators.__path__, f"{operators.__name__}."):
        _forks.imported(module.name)
    return _TABLE


def present(inputs: Sequence[Operand | None]) -> list[Operand]:
    """The inputs of an operator that takes any number, none of which may be absent."""
    if any(x is None for x in inputs):
        raise InvalidModelError("one of its inputs is absent.")
    return [x for x in inputs if x is not None]
