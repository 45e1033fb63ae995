"""The provider's face to the session."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt._version import __version__
from refrt.model import graphs
from refrt.ops.failures import located
from refrt.providers import ep_context
from refrt.providers.jit import saved
from refrt.providers.jit.claims import claim_nodes
from refrt.providers.jit.codegen import compiler
from refrt.providers.jit.codegen.target import choose_target
from refrt.providers.jit.machine import Machine
from refrt.providers.jit.program import JitProgram
from refrt.providers.jit.region import Region
from refrt.providers.protocol import Claim, GraphContext, Partition, Program, Provider, ProviderSettings, ProviderStats
from refrt.providers.registry import refuse_unknown_options

_SAMPLE_SIZES = (32, 224)  # For symbolic sizes after the first axis, when kernels must be known before any run.


def create_provider(argument: str, settings: ProviderSettings) -> Provider:
    refuse_unknown_options("jit", argument, settings, known=("target",))
    return JitProvider(settings)


class JitProvider(Provider):
    name = "jit"
    preferred_layout = "nhwc"

    def __init__(self, settings: ProviderSettings) -> None:
        self._semantics, self._allows_native_code = settings.semantics, settings.allow_native_code
        with compiler.LOCK:
            target = choose_target(settings.options.get("target"))
        self.machine = None if target is None else Machine(target, settings)

    def claim(self, nodes: Sequence[ir.Node], context: GraphContext) -> Claim:
        if self.machine is None:
            return Claim(declined=dict.fromkeys(nodes, "it needs Linux or macOS on a CPU with AVX2 or NEON"))
        own = {
            node: [node] for node in nodes if self._allows_native_code and ep_context.source_of(node) == saved.SOURCE
        }
        claim = claim_nodes([node for node in nodes if node not in own], self._semantics)
        claim.groups += own.values()
        return claim

    def compile(self, partition: Partition) -> Program:
        assert self.machine is not None
        if ep_context.is_context_node(partition.nodes[0]):
            partition = self._restored(partition, self.machine)
        nodes = [(node, self._semantics.kernel(node)) for node in partition.nodes]
        return _SavableProgram(partition, Region(nodes, partition.inputs, partition.outputs), self.machine)

    def _restored(self, partition: Partition, machine: Machine) -> Partition:
        (node,), context = partition.nodes, partition.context
        payload = ep_context.read_payload(node, context.model, context.path)
        try:
            graph = saved.decode(payload, machine.target, self._semantics)
            pairs = [*zip(node.inputs, graph.inputs, strict=True), *zip(node.outputs, graph.outputs, strict=True)]
        except Exception as error:
            raise located(error, graphs.describe_node(node)) from error
        for outer, value in pairs[: len(node.inputs)]:  # What fed the partition may have been folded since.
            value.const_value = None if outer is None else outer.const_value
        inner = dict(pairs)
        inputs, outputs = (tuple(inner[value] for value in values) for values in (partition.inputs, partition.outputs))
        return Partition(tuple(graph), inputs, outputs, context)

    def prepare_to_save(self, file_name: str, embed: bool) -> None:
        self.needs_shapes = True

    def stats(self) -> ProviderStats:
        if (machine := self.machine) is None:
            return ProviderStats()
        return ProviderStats(machine.launches.stats, machine.routines, machine.arenas.growths, machine.fallbacks)

    def close(self) -> None:
        if self.machine is not None:
            self.machine.launches.clear()
            self.machine.arenas.release()


class _SavableProgram(JitProgram):
    def __init__(self, partition: Partition, region: Region, machine: Machine) -> None:
        super().__init__(region, machine)
        self._partition = partition

    def save(self) -> Mapping[str, Any]:
        """If the inputs' ranks are unknown and nothing has run, it holds no code, and compiles on its first run."""
        for size in _SAMPLE_SIZES:
            samples = [_sample(value, size) for value in self.region.inputs]
            if not self.kernels and all(sample is not None for sample in samples):
                self.prepare(samples, None)
        return {
            "source": saved.SOURCE,
            "ep_sdk_version": __version__,
            "hardware_architecture": self.machine.target.cpu,
            ep_context.PAYLOAD: saved.encode(self._partition, self.machine.target, self.kernels),
        }


def _sample(value: ir.Value, size: int) -> object:
    if value.shape is None:
        return None
    shape = [known if isinstance(known, int) else size if axis else 1 for axis, known in enumerate(value.shape)]
    return np.ones(shape, graphs.dtype_of(value))
