"""Claims nodes for a GPU, and turns each partition into steps."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from refrt import _forks
from refrt.model import graphs
from refrt.ops.kernel import Kernel
from refrt.providers.cuda import seams, sides, source, support
from refrt.providers.cuda.chains import find_chains
from refrt.providers.cuda.device import CudaStream, memory_on
from refrt.providers.cuda.program import CudaProgram
from refrt.providers.cuda.scope import Scope
from refrt.providers.cuda.steps import ConcatStep, FusedStep, GatherStep, NodeStep, Step, UnbiasedStep
from refrt.providers.protocol import Claim, GraphContext, Partition, Program, Provider, ProviderSettings, ProviderStats
from refrt.providers.streams import Stream

_SIDE = "refrt.cuda.side"
"""In the `meta` of a claimed node: "host" or "device"."""


class CudaProvider(Provider):
    name = "cuda"
    accelerator = True
    needs_shapes = True  # As hints only: each kernel checks the shapes that it meets.
    stream_count = 1

    def __init__(self, index: int, settings: ProviderSettings, tf32: bool) -> None:
        self.memory = memory_on(index)
        self._index, self._settings, self._scope = index, settings, Scope(tf32)
        self._weights: weakref.WeakKeyDictionary[ir.Graph, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._lock = _forks.lock()

    def claim(self, nodes: Sequence[ir.Node], context: GraphContext) -> Claim:
        kernels, declined = support.offer(nodes, self._settings.semantics)
        on_host = sides.host_nodes(kernels)
        apart = seams.unrecorded_nodes(kernels, on_host)
        for node in kernels:
            node.meta[_SIDE] = "host" if node in on_host else "device"
        groups = [node for node in kernels if node not in apart], [node for node in kernels if node in apart]
        return Claim([group for group in groups if group], declined)

    def compile(self, partition: Partition) -> Program:
        kernels = {node: self._settings.semantics.kernel(node) for node in partition.nodes}
        steps = self._steps(kernels)
        wanted_on_host = {value for step in steps for value in step.host_reads}
        wanted_on_device = {value for step in steps for value in step.device_reads}

        def on_host(value: ir.Value) -> bool:
            """What the provider computes stays on its side. Other values come to the side that reads them."""
            if (side := _side(value)) is not None:
                return side == "host"
            return value in wanted_on_host or (value not in wanted_on_device and value.producer() is not None)

        return CudaProgram(partition, steps, on_host, self._weight, self._index, self._scope)

    def _steps(self, kernels: Mapping[ir.Node, Kernel]) -> list[Step]:
        literal = self._settings.semantics.double
        on_device = {node: kernel for node, kernel in kernels.items() if node.meta[_SIDE] == "device"}
        chains = [] if literal else find_chains(on_device, self._settings.fusions)
        chain_of = {node: chain for chain in chains for node in chain.nodes}
        steps: list[Step] = []
        for node, kernel in kernels.items():
            if (chain := chain_of.get(node)) is None:
                steps.append(_single_step(node, kernel, node not in on_device, literal))
            elif node in chain.products:
                steps.append(UnbiasedStep(node, kernel, chain.products[node]))
            elif node is chain.nodes[-1]:
                steps.append(FusedStep(chain, kernels))
        return steps

    def _weight(self, value: ir.Value) -> Any:
        """A constant's one copy on the GPU, however many partitions read it."""
        array = graphs.constant(value)
        assert array is not None
        with self._lock:
            known = {} if value.graph is None else self._weights.setdefault(value.graph, {})
            if str(value.name) not in known:
                known[str(value.name)] = self.memory.upload(array)
            return known[str(value.name)]

    def create_stream(self) -> Stream:
        return CudaStream(self._index)

    def stats(self) -> ProviderStats:
        return ProviderStats(kernels=source.KERNELS.stats, compilations=source.KERNELS.stats.misses)

    def close(self) -> None:
        self._weights.clear()


def _side(value: ir.Value) -> str | None:
    producer = value.producer()
    side: str | None = None if producer is None else producer.meta.get(_SIDE)
    return side


def _single_step(node: ir.Node, kernel: Kernel, on_host: bool, literal: bool) -> Step:
    if not on_host and not literal and support.is_standard(kernel):
        if node.op_type == "Concat":
            return ConcatStep(node, kernel, on_host, literal)
        indices = node.inputs[-1] if node.op_type == "Gather" else None
        if indices is not None and (indices.const_value is not None or _side(indices) == "host"):
            return GatherStep(node, kernel)
    return NodeStep(node, kernel, on_host, literal)
