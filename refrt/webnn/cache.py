"""A bounded cache of programs, keyed by graph hash, device, input shapes and pool size."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from refrt.errors import InvalidInputError, quoted
from refrt.serving.leases import DEFAULT_BYTES, DEFAULT_ENTRIES, LeaseCache
from refrt.serving.slots import require_count
from refrt.webnn.context import MLGraph, program_for_cache, require_graph
from refrt.webnn.descriptors import Shape, whole_numbers
from refrt.webnn.ports import Inputs, Outputs
from refrt.webnn.program import Program, shut_program
from refrt.webnn.recording import check_name

_DEFAULT_BYTES = 16 * DEFAULT_BYTES


@dataclass(frozen=True, init=False)
class ProgramKey:
    """What identifies a program in a cache. Equal keys have equal strings, and no others do."""

    graph_hash: str
    """A graph's `digest`, or any text that changes whenever the graph or its weights do."""
    device: str
    input_shapes: tuple[tuple[str, Shape], ...]
    pool_size: int

    def __init__(
        self, graph_hash: str, device: str, input_shapes: Mapping[str, Iterable[int]], pool_size: int = 1
    ) -> None:
        if not (graph_hash and device and isinstance(graph_hash, str) and isinstance(device, str)):
            raise InvalidInputError("a key's graph hash and device are strings that are not empty.")
        if not isinstance(input_shapes, Mapping):
            raise InvalidInputError('input_shapes is a dict from names to shapes.\nWrite it as {"x": [1, 3]}.')
        shapes = [
            (check_name("input", name), whole_numbers(f"the shape of {quoted(name)}", shape, least=1))
            for name, shape in input_shapes.items()
        ]
        object.__setattr__(self, "graph_hash", graph_hash)
        object.__setattr__(self, "device", device)
        object.__setattr__(self, "input_shapes", tuple(sorted(shapes)))
        object.__setattr__(self, "pool_size", require_count("pool_size", pool_size))

    @classmethod
    def of(cls, graph: MLGraph, pool_size: int = 1) -> "ProgramKey":
        """The key of a graph that has been built, with its `digest` as the hash."""
        require_graph("the graph", graph)
        return cls(graph.digest, graph.context.device, _shapes(graph), pool_size)

    def __str__(self) -> str:
        fields = [self.graph_hash, self.device, dict(self.input_shapes), self.pool_size]
        return "program-v1" + json.dumps(fields, separators=(",", ":"))


class CachedRun(NamedTuple):
    """The outputs of a run, and whether its program was found in the cache."""

    outputs: Outputs
    hit: bool


class ProgramCache(LeaseCache[ProgramKey, Program]):
    """Keeps compiled programs for reuse, by the rules of `refrt.serving.RunnerCache`.

    It owns its programs, so no caller can close one under another.
    """

    def __init__(self, max_entries: int = DEFAULT_ENTRIES, max_bytes: int = _DEFAULT_BYTES) -> None:
        """`max_bytes` bounds the sum of the graphs' constants."""
        super().__init__(max_entries, max_bytes, shut_program)

    def run_or_compile(self, key: ProgramKey, compiler: Callable[[], MLGraph], inputs: Inputs) -> CachedRun:
        """Run the program for `key`. `compiler` builds its graph, and is called only on a miss."""
        with self._lease(key, _request(key, compiler)) as (program, hit):
            return CachedRun(program.run(inputs), hit)

    async def run_or_compile_async(self, key: ProgramKey, compiler: Callable[[], MLGraph], inputs: Inputs) -> CachedRun:
        """`run_or_compile`, for asyncio."""
        async with self._lease_async(key, _request(key, compiler)) as (program, hit):
            return CachedRun(await program.run_async(inputs), hit)


def _shapes(graph: MLGraph) -> dict[str, Shape]:
    return {name: descriptor.shape for name, descriptor in graph.inputs.items()}


def _request(key: ProgramKey, compiler: Callable[[], MLGraph]) -> Callable[[], tuple[Program, int]]:
    if not isinstance(key, ProgramKey):
        raise InvalidInputError(f"the key is {type(key).__name__}, but must be a ProgramKey.")
    if not callable(compiler):
        raise InvalidInputError(f"the compiler is {type(compiler).__name__}.\nPass a function that builds the graph.")
    return functools.partial(_compile, key, compiler)


def _compile(key: ProgramKey, compiler: Callable[[], MLGraph]) -> tuple[Program, int]:
    graph = require_graph("what the compiler gave", compiler())
    if _shapes(graph) != dict(key.input_shapes):
        raise InvalidInputError(
            f"the key's inputs are {quoted(dict(key.input_shapes))}, but the graph's are {quoted(_shapes(graph))}.\n"
            "Make the compiler build the graph that the key names."
        )
    return program_for_cache(graph, key.pool_size)
