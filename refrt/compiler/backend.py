"""What the compiler asks of a device's back end, and what the back end may ask of it in return."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from refrt.compiler.commands import CommandList
from refrt.compiler.ir.anchors import ValueProduct
from refrt.compiler.ir.formula import Sink
from refrt.compiler.ir.sizes import Dim
from refrt.compiler.ir.tensors import Anchor, Apply, Constant, Order, Tensor
from refrt.compiler.ir.views import View
from refrt.values.dtypes import DType


class Scoring(NamedTuple):
    """The first half of attention: a product, and the row formula that turns its results into weights."""

    scores: ValueProduct
    weights: Sink
    """Its "given" term is the scores. Its `out` only tells their shape."""


class Operands(Protocol):
    """Where the inputs of the anchor that is being launched lie."""

    def view(self, tensor: Tensor) -> View:
        """As it is. It may have any strides, and a range has no memory at all."""

    def dense(self, tensor: Tensor, order: Order) -> View:
        """In memory, with the last axis of `order` dense. If that takes a copy, the copy has that order."""

    def copy(self, tensor: Tensor, order: Order) -> View:
        """A copy in the arena, with its axes in that order."""

    def scoring(self, product: ValueProduct) -> Scoring | None:
        """How to compute the product's left side, if the two are fused into attention. It then has no view."""


class Built(NamedTuple):
    """A schedule in the form in which its back end runs it."""

    code: Any
    words: Sequence[Dim]
    """The numbers that the code reads. They are evaluated for the sizes of each run."""
    arena_size: Dim


class Backend(ABC):
    """Turns the kernels of one trace into commands, and those into something that runs."""

    types: ClassVar[Collection[DType]]
    """The element types that its kernels can hold."""
    stores_halves: ClassVar[bool] = False
    """Whether 16-bit floats are widened after a view of them is taken, and narrowed before, so that none lies wide."""
    has_own_memory: ClassVar[bool] = False
    """Whether outputs that follow from sizes alone are left to the host, which could otherwise not read them."""

    def __init__(self, commands: CommandList, fusions: Collection[str]) -> None:
        self.commands, self.fusions = commands, fusions

    @abstractmethod
    def expand(self, anchor: Anchor) -> Tensor:
        """An anchor in the terms of the kernels that the back end has. That may be as it is."""

    def epilogue_end(self, anchor: Anchor, chain: Sequence[Apply]) -> Tensor | None:
        """The last tensor to compute within the anchor's kernel, or None if that kernel takes any formula.

        `chain` has the elementwise operations that follow the anchor, each the only reader of the one before.
        """
        return None

    def expand_scaled(self, product: ValueProduct, factors: Sequence[Constant]) -> Tensor:
        """A product times the scalars that were taken off its operands."""
        return functools.reduce(Tensor.__mul__, factors, self.expand(product))

    @abstractmethod
    def multiplies_bytes(self, weights: Constant) -> bool:
        """Whether a product with these centred levels is quicker in integers than in floats."""

    @abstractmethod
    def constant(self, constant: Constant) -> View:
        """A constant that formulas read, in the device's memory."""

    @abstractmethod
    def launch_anchor(self, anchor: Anchor, operands: Operands, sink: Sink) -> None:
        """The sink's views have the anchor's shape."""

    @abstractmethod
    def launch_formula(self, sink: Sink, axis: int | None) -> None:
        """`axis` is that of the formula's reductions, if it has any. The views have the shape before those."""

    @abstractmethod
    def launch_copy(self, source: View, target: View) -> None: ...

    @abstractmethod
    def build(self) -> Built:
        """Called once all commands are listed."""
