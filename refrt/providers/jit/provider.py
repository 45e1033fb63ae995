"""The provider's face to the session."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from refrt._version import __version__
from refrt.compiler.claims import declined_nodes
from refrt.compiler.region import Region
from refrt.model import graphs
from refrt.model.owned import OwnedModel
from refrt.ops.failures import located
from refrt.providers import ep_context
from refrt.providers.context import RunContext
from refrt.providers.jit import saved
from refrt.providers.jit.backend import JitBackend
from refrt.providers.jit.codegen import compiler
from refrt.providers.jit.codegen.target import choose_target
from refrt.providers.jit.machine import Machine
from refrt.providers.jit.program import Destinations, JitProgram
from refrt.providers.protocol import Claim, GraphContext, Partition, Program, Provider, ProviderSettings, ProviderStats
from refrt.providers.registry import refuse_unknown_options
from refrt.values.arrays import Value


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
        self._payloads = ep_context.Payloads()
        self._restored: weakref.WeakKeyDictionary[Program, OwnedModel] = weakref.WeakKeyDictionary()

    def claim(self, nodes: Sequence[ir.Node], context: GraphContext) -> Claim:
        own = {
            node: [node] for node in nodes if self._allows_native_code and ep_context.source_of(node) == saved.SOURCE
        }
        others = [node for node in nodes if node not in own]
        if self.machine is None:
            declined = dict.fromkeys(others, "it needs Linux or macOS on a CPU with AVX2 or NEON")
        else:
            declined = self._declined(others)
        taken = [node for node in others if node not in declined]
        return Claim([taken] * bool(taken) + list(own.values()), declined)

    def _declined(self, nodes: Sequence[ir.Node]) -> dict[ir.Node, str]:
        return declined_nodes(nodes, self._semantics, JitBackend.types, {})

    def compile(self, partition: Partition) -> Program:
        if ep_context.is_context_node(partition.nodes[0]):
            return self._restore(partition)
        assert self.machine is not None
        return _SavableProgram(partition, self._region(partition), self.machine)

    def _region(self, partition: Partition) -> Region:
        nodes = [(node, self._semantics.kernel(node)) for node in partition.nodes]
        return Region(nodes, partition.inputs, partition.outputs)

    def _restore(self, partition: Partition) -> Program:
        (node,), context, machine = partition.nodes, partition.context, self.machine
        payload = self._payloads.read(node, context.model, context.path)
        try:
            owned = saved.decode(payload, None if machine is None else machine.target, self._semantics)
            graph = owned.model.graph
            pairs = [*zip(node.inputs, graph.inputs, strict=True), *zip(node.outputs, graph.outputs, strict=True)]
        except Exception as error:
            raise located(error, graphs.describe_node(node)) from error
        for outer, value in pairs[: len(node.inputs)]:  # What fed the partition may have been folded since.
            value.const_value = None if outer is None else outer.const_value
        inner = dict(pairs)
        inputs, outputs = (tuple(inner[value] for value in values) for values in (partition.inputs, partition.outputs))
        region = self._region(Partition(tuple(graph), inputs, outputs, context))
        if machine is None or any(self._declined([each]) for each in graph):
            program: Program = _Interpreted(region)
        else:
            program = JitProgram(region, machine)
        self._restored[program] = owned
        return program

    def prepare_to_save(self, file_name: str, embed: bool) -> None:
        self.needs_shapes = True

    def stats(self) -> ProviderStats:
        if (machine := self.machine) is None:
            return ProviderStats()
        return ProviderStats(machine.launches.stats, machine.routines, machine.arenas.growths, machine.fallbacks)

    def close(self) -> None:
        self._payloads = ep_context.Payloads()
        self._restored.clear()
        if self.machine is not None:
            self.machine.close()


class _Interpreted(Program):
    """A saved partition for which this machine, or this release, generates no code."""

    def __init__(self, region: Region) -> None:
        self._region = region

    def run(self, inputs: Sequence[Value], context: RunContext, out: Destinations = None) -> Sequence[Value]:
        return self._region.interpret(inputs, context.check)


class _SavableProgram(JitProgram):
    def __init__(self, partition: Partition, region: Region, machine: Machine) -> None:
        super().__init__(region, machine)
        self._partition = partition

    def save(self) -> Mapping[str, Any]:
        """If the inputs' ranks are unknown and nothing has run, it holds no code, and compiles on its first run."""
        self.rehearse()
        return {
            "source": saved.SOURCE,
            "ep_sdk_version": __version__,
            "hardware_architecture": self.machine.target.cpu,
            ep_context.PAYLOAD: saved.encode(self._partition, self.machine.target, self.kernels),
        }
