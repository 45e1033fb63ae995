"""The protocol between a session and its execution providers.

A provider claims nodes, placement cuts each claim into partitions, the provider compiles those into programs, and the
executor runs them. Streams, capture and saved partitions are optional.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from refrt._cache import CacheStats
from refrt.ops.subgraphs import Subgraph
from refrt.passes.nodes import Semantics
from refrt.providers.context import MemoryBudget, RunContext
from refrt.providers.streams import Stream
from refrt.values.arrays import Array, Value
from refrt.values.device import HOST, Memory


@dataclass(frozen=True)
class ProviderSettings:
    """What a session tells each of its providers."""

    semantics: Semantics = field(default_factory=Semantics)
    threads: int | None = None
    """None leaves the number to the provider."""
    fusions: frozenset[str] = frozenset()
    """The names of the passes and fusions that are switched on."""
    options: Mapping[str, str] = field(default_factory=dict)
    """This provider's own options. It refuses those that it does not know."""
    budget: MemoryBudget = field(default_factory=MemoryBudget)
    kernel_cache_size: int = 256
    allow_native_code: bool = False
    """Whether native code that a model file holds may run."""
    strict: bool = False
    """Whether it is an error for a node to fall back on the CPU."""


@dataclass(frozen=True)
class GraphContext:
    """The graph whose nodes are on offer: the model's own, or the body of a control-flow node."""

    model: ir.Model
    graph: ir.Graph
    path: Path | None
    plan_subgraph: Callable[[ir.Graph], "SubgraphPlan"]


class SubgraphPlan(ABC):
    """A body that the session has planned, once, on all of its providers."""

    captures: Sequence[ir.Value]

    @abstractmethod
    def bind(self, captured: Sequence[Value], context: RunContext) -> Subgraph:
        """The callable for a control-flow kernel, given the host values of `captures`."""


@dataclass
class Claim:
    """A provider's answer to an offer of nodes. Every node is in one group, or is declined with a reason."""

    groups: list[list[ir.Node]] = field(default_factory=list)
    """Nodes that it would like to compile together. A group is cut where it would form a cycle with other nodes."""
    declined: dict[ir.Node, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Partition:
    """Sorted nodes that can run as one step. Constants are not among `inputs`: they are read from the nodes."""

    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    context: GraphContext


@dataclass(frozen=True)
class Destination:
    """A caller's buffer for an output, at least as large as the output along every axis.

    A program that uses it returns the view of its leading corner. One that does not returns an array of its own, which
    the caller then copies. If the buffer also holds the input at position `aliases`, that input must stay as it is,
    so the buffer can serve only to append to it. But with `may_overwrite` just one node reads that input, and if the
    node updates a cache, it may do so in place.
    """

    buffer: Any
    aliases: int | None = None
    may_overwrite: bool = False


class NotCapturableError(Exception):
    """A program cannot be recorded. The message says why, and what would help."""


class Recording(ABC):
    """A run that can be launched again on the very same buffers, without planning or allocating."""

    outputs: Sequence[Value]

    @abstractmethod
    def replay(self, context: RunContext) -> None: ...


class Program(ABC):
    """A compiled partition. It holds no state of a run, so any number of threads may run it at once."""

    host_inputs: frozenset[int] = frozenset()
    host_outputs: frozenset[int] = frozenset()
    """For a device's program, the positions of the values that are on the host all the same."""
    takes_any_size = False
    """Whether `run` relaunches what it has recorded with new sizes filled in. Those are then no seam in a capture."""
    as_objects: Callable[[Array], Any] | None = None
    """For a node that only spells one tensor as Python's objects: the function that does so, for the caller to keep."""

    @abstractmethod
    def run(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Sequence[Value]:
        """Compute the partition's outputs, or queue that work on `context.stream`. Inputs are never written to."""

    def capture(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Recording:
        """Record a run on these buffers. Its outputs hold results only after a replay."""
        raise NotCapturableError("its provider does not record runs")

    def save(self) -> Mapping[str, Any] | None:
        """The attributes of an EPContext node that restores this program, or None if it cannot be saved."""
        return None

    def release(self) -> None:
        """Drop the weights of a closed session's program, which a captured run or a traceback may still hold."""
        return


@dataclass(frozen=True)
class ProviderStats:
    """Counters that show what work a provider has done beside running."""

    kernels: CacheStats = field(default_factory=CacheStats)
    """Its cache of what it prepares for given input shapes."""
    compilations: int = 0
    """Kernels for which it had to emit or load code."""
    arena_growths: int = 0
    fallbacks: int = 0
    """Runs of its partitions that it handed to the reference kernels after all."""


class RunRecorder(ABC):
    """A provider's means to record all that it does between the start and the end of a run, under a number."""

    allows_host_steps: bool = False
    """Whether other providers may compute shapes in such a run."""

    @abstractmethod
    def serves(self, options: Mapping[str, str]) -> bool:
        """Whether a run with these options is to be recorded."""

    @abstractmethod
    def new_number(self) -> int: ...

    @abstractmethod
    def is_recorded(self, number: int) -> bool: ...

    @abstractmethod
    def replay(self, number: int) -> None:
        """The results are complete when it returns."""

    @abstractmethod
    def release(self, number: int) -> None: ...


class Provider(ABC):
    """One session's instance of an execution provider."""

    name: str
    memory: Memory = HOST
    """Where its programs take their inputs and leave their outputs."""
    accelerator: bool = False
    preferred_layout: str = "nchw"
    """The layout of images that it takes at least cost: "nchw" or "nhwc"."""
    needs_shapes: bool = False
    """Whether the values that it is offered must carry inferred shapes, beside their element types."""
    rewrites: bool = False
    """Whether it may leave nodes in the graph that only it can run."""
    stream_count: int = 0
    """How many streams it would like a run to spread its partitions over."""
    takes_run_options: bool = False
    recorder: RunRecorder | None = None
    """Set if it wants whole runs recorded and replayed."""

    @abstractmethod
    def claim(self, nodes: Sequence[ir.Node], context: GraphContext) -> Claim:
        """Choose among the sorted `nodes` that earlier providers have left.

        A provider that sets `rewrites` may first replace some of them by others that compute the same.
        """

    @abstractmethod
    def compile(self, partition: Partition) -> Program: ...

    def create_stream(self) -> Stream:
        raise NotImplementedError(f"{self.name} sets stream_count, so it must create streams")

    def on_planned(self, model: ir.Model) -> None:
        """Called when all partitions of a model are compiled."""
        return

    def set_dynamic_options(self, options: Mapping[str, str]) -> bool:
        """Change options between runs. False means that it has none to change."""
        return False

    def on_run_start(self, context: RunContext) -> None:
        """Called before a run, if the provider overrides it."""
        return

    def on_run_end(self, context: RunContext) -> None:
        """Called after a run, even a failed one, if the provider overrides it."""
        return

    def stats(self) -> ProviderStats:
        return ProviderStats()

    def close(self) -> None:
        """Release what the provider and its programs hold. It may be called again."""
        return
