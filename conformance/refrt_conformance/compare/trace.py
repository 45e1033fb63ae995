"""What one call of a PyTorch module has done. `recording` writes it down, and all that reads it needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from refrt.values.arrays import Array


@dataclass(eq=False)
class ModuleCall:
    """Of a module."""

    path: str
    """As `named_modules` gives it. That of the whole is empty."""
    kind: str
    """The name of its class."""
    parent: "ModuleCall | None" = None
    number: int = 1
    """Which call of this module it is."""
    line: str | None = None
    """Where it was called, or for the whole where its `forward` is, as "file:line"."""
    results: list["Result"] = field(default_factory=list)

    def and_callers(self) -> Iterator["ModuleCall"]:
        yield self
        if self.parent is not None:
            yield from self.parent.and_callers()


@dataclass(eq=False)
class Result:
    """A tensor, as it was just after an operation made or changed it."""

    array: Array
    call: ModuleCall
    operation: str
    sources: list["Result"] = field(default_factory=list)
    line: str | None = None


@dataclass(frozen=True)
class Read:
    """Python has looked at data, as an `if` or `.item()` does. Tracing keeps only the answer that it got."""

    call: ModuleCall
    line: str | None
    answer: str
    time: int
    """How many results there were before."""


@dataclass
class Trace:
    calls: list[ModuleCall] = field(default_factory=list)
    """In the order in which they end, so that the whole is last."""
    results: list[Result] = field(default_factory=list)
    """In their order: the inputs, all that depends on them, and what modules return."""
    reads: list[Read] = field(default_factory=list)
    outputs: dict[str, Result] = field(default_factory=dict)
    """By their places in what the module returns, such as "logits" or "1.0"."""
