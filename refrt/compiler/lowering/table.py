"""The `lowers` decorator, and the table that it fills."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from refrt import _forks
from refrt.compiler.backend import Backend
from refrt.compiler.ir.sizes import Dim, pinned
from refrt.compiler.ir.tensors import HALVES, need
from refrt.ops import families
from refrt.values import dtypes
from refrt.values.dtypes import DType

F = TypeVar("F", bound=Callable[..., Any])
Attributes = Mapping[str, Any]
Declines = Callable[[ir.Node, Attributes], str | None]
"""Gives the reason why a node cannot be lowered, or None."""

INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
FLOATS = HALVES | {dtypes.FLOAT32}
ANY = INTEGERS | FLOATS | {dtypes.FLOAT64, dtypes.BOOL}
NUMBERS = ANY - {dtypes.BOOL}
EIGHT_BITS = frozenset({dtypes.INT8, dtypes.UINT8})


@dataclass(frozen=True)
class Site:
    """What a lowering may ask for by the keyword `site`."""

    node: ir.Node
    version: int
    backend: Backend


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    since: int
    types: Collection[DType]
    sizes: Sequence[str]
    constants: Sequence[str]
    converts: Sequence[str]
    widen: bool
    declines: Declines | None

    @_forks.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @_forks.cached_property
    def _inputs(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.kind is not parameter.KEYWORD_ONLY]

    def takes(self, attribute: str) -> bool:
        return attribute in self.parameters or "prepared" in self.parameters

    def input_name(self, position: int) -> str:
        return self._inputs[min(position, len(self._inputs) - 1)]


LOWERINGS: dict[tuple[str, str], Lowering] = {}


def lowering_of(node: ir.Node) -> Lowering | None:
    """`LOWERINGS` holds a node's lowering once this has been asked for it."""
    families.import_for(__package__, node.domain, node.op_type)
    return LOWERINGS.get((node.domain, node.op_type))


def lowers(
    *names: str,
    domain: str = "",
    since: int = 1,
    types: Collection[DType] = FLOATS,
    sizes: Sequence[str] = (),
    constants: Sequence[str] = (),
    converts: Sequence[str] = (),
    widen: bool = True,
    declines: Declines | None = None,
) -> Callable[[F], F]:
    """Register a function from tensors (by position) and attributes (by keyword) to a tensor or a tuple of them.

    A node with an attribute that the function does not take is declined, so none is ever ignored. For an operator
    that is a class, it may instead take `prepared`: the instance, which has read all the attributes.

    Args:
        types: The element types that its first input may have.
        sizes: The inputs that it takes as lists of sizes. They must be known while tracing.
        constants: The inputs that must be constants.
        converts: Those of the constants that it converts itself, so that no back end need hold their types.
        widen: Pass float16 and bfloat16 as float32. Every result is cast to the type of its output.
        declines: Gives the reason why a node cannot be lowered, or None.
    """

    def register(function: F) -> F:
        for name in names:
            LOWERINGS[domain, name] = Lowering(function, since, types, sizes, constants, converts, widen, declines)
        return function

    return register


def axis_of(axis: Dim, rank: int) -> int:
    need(-rank <= pinned(axis) < rank, "an axis is out of range")
    return pinned(axis) % rank


def axes_of(axes: Sequence[Dim], rank: int) -> list[int]:
    normal = [axis_of(axis, rank) for axis in axes]
    need(len(set(normal)) == len(normal), "an axis is named twice")
    return normal


def only_first_output(node: ir.Node, attributes: Attributes) -> str | None:
    return "it has more than one output" if len(node.outputs) > 1 else None


lowers_movement = functools.partial(lowers, types=ANY, widen=False)
"""For an operator that does no arithmetic on its elements, and so takes any type as it is."""
