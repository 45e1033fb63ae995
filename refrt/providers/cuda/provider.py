"""Claims nodes for a GPU, and turns each partition into steps."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from refrt import _forks
from refrt.compiler.region import Region
from refrt.model import graphs
from refrt.providers.cuda import planning
from refrt.providers.cuda.device import CudaStream, memory_on, on_device
from refrt.providers.cuda.machine import Machine
from refrt.providers.cuda.program import CudaProgram
from refrt.providers.cuda.regions import Compiler
from refrt.providers.cuda.steps import NodeStep, RegionStep, Step
from refrt.providers.protocol import Claim, GraphContext, Partition, Program, Provider, ProviderSettings, ProviderStats
from refrt.providers.streams import Stream


class CudaProvider(Provider):
    name = "cuda"
    accelerator = True
    preferred_layout = "nhwc"
    needs_shapes = True  # As hints only: each kernel checks the shapes that it meets.
    stream_count = 1

    def __init__(self, index: int, settings: ProviderSettings, tf32: bool) -> None:
        self.memory, self._semantics = memory_on(index), settings.semantics
        with on_device(index):
            self.machine = Machine(index, settings)
        self._compiler = Compiler(settings, tf32, operator.attrgetter("data.ptr"))
        self._weights: weakref.WeakKeyDictionary[ir.Graph, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._lock = _forks.lock()

    def claim(self, nodes: Sequence[ir.Node], context: GraphContext) -> Claim:
        return planning.claim(nodes, self._semantics)

    def compile(self, partition: Partition) -> Program:
        steps = list(map(self._step, planning.stages(partition, self._semantics)))
        wanted_on_host = {value for step in steps for value in step.host_reads}
        wanted_on_device = {value for step in steps for value in step.device_reads}

        def on_host(value: ir.Value) -> bool:
            """What the provider computes stays on its side. Other values come to the side that reads them."""
            if (role := planning.role_of(value.producer())) is not None:
                return role.on_host
            return value in wanted_on_host or (value not in wanted_on_device and value.producer() is not None)

        return CudaProgram(partition, steps, on_host, self._weight, self.machine)

    def _step(self, stage: Region | ir.Node) -> Step:
        if isinstance(stage, Region):
            return RegionStep(stage, self._compiler)
        role = planning.role_of(stage)
        return NodeStep(stage, self._semantics.kernel(stage), role is not None and role.on_host)

    def _weight(self, value: ir.Value) -> Any:
        """For nodes that run alone, a constant's one copy on the GPU, however many partitions read it."""
        array = graphs.constant(value)
        assert array is not None
        with self._lock:
            known = {} if value.graph is None else self._weights.setdefault(value.graph, {})
            if str(value.name) not in known:
                known[str(value.name)] = self.memory.upload(array)
            return known[str(value.name)]

    def create_stream(self) -> Stream:
        return CudaStream(self.machine.index)

    def stats(self) -> ProviderStats:
        machine = self.machine
        return ProviderStats(
            self._compiler.launches.stats, machine.gpu.kernels.stats.misses, machine.growths, machine.fallbacks
        )

    def close(self) -> None:
        self._weights.clear()
        self._compiler.launches.clear()
        self.machine.close()
