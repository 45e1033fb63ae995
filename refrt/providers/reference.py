"""The reference provider: each node is one call of its function in `refrt.ops`, on NumPy."""

from collections.abc import Sequence
from typing import Any, cast

import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.model import graphs
from refrt.ops.failures import located
from refrt.ops.registry import is_builtin
from refrt.ops.signature import resolve
from refrt.passes.nodes import Semantics
from refrt.providers.context import RunContext
from refrt.providers.protocol import Claim, Destination, GraphContext, Partition, Program, Provider, ProviderSettings
from refrt.providers.registry import refuse_unknown_options
from refrt.values.arrays import Value
from refrt.values.memory import join_in


def create_provider(argument: str, settings: ProviderSettings) -> Provider:
    refuse_unknown_options("reference", argument, settings)
    return ReferenceProvider(settings.semantics)


class ReferenceProvider(Provider):
    name = "reference"

    def __init__(self, semantics: Semantics) -> None:
        self._semantics = semantics

    def claim(self, nodes: Sequence[ir.Node], context: GraphContext) -> Claim:
        claim = Claim()
        for node in nodes:
            try:
                resolve(node.domain, node.op_type, node.version or 1, self._semantics.operators)
            except RefrtError as error:
                claim.declined[node] = str(error)
            else:
                claim.groups.append([node])
        return claim

    def compile(self, partition: Partition) -> Program:
        return NodeProgram(partition, self._semantics)


class NodeProgram(Program):
    """A partition of one node."""

    def __init__(self, partition: Partition, semantics: Semantics) -> None:
        (node,) = partition.nodes
        position = {value: index for index, value in enumerate(partition.inputs)}
        self._kernel = semantics.kernel(node)
        self._place = graphs.describe_node(node)
        self._template = [None if value in position else graphs.constant(value) for value in node.inputs]
        self._fed = [(slot, position[value]) for slot, value in enumerate(node.inputs) if value in position]
        output_position = {value: index for index, value in enumerate(node.outputs)}
        self._kept = [output_position[value] for value in partition.outputs]
        plans = {name: partition.context.plan_subgraph(body) for name, body in graphs.subgraphs(node).items()}
        self._joins_along = node.attributes.get_int("axis", 1) if semantics.is_standard(node, "Concat") else None
        if node.op_type == "ZipMap" and is_builtin(self._kernel.operator):
            self.as_objects = cast("Any", self._kernel.bound).maps
        self._bodies = [(name, plan, [position[value] for value in plan.captures]) for name, plan in plans.items()]

    def run(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Sequence[Value]:
        arguments = self._template.copy()
        for slot, index in self._fed:
            arguments[slot] = inputs[index]
        if out and self._joins_along is not None and (target := out[0]) is not None:
            holds_first = (0, target.aliases) in self._fed
            if holds_first or target.aliases is None:
                joined = join_in(target.buffer, arguments, self._joins_along, holds_first)
                if joined is not None:  # Or else the kernel computes it elsewhere, or says what is wrong.
                    return [joined]
        try:
            if self._bodies:
                bodies = {name: plan.bind([inputs[i] for i in at], context) for name, plan, at in self._bodies}
                results = self._kernel(*arguments, **bodies)
            else:
                results = self._kernel(*arguments)
        except Exception as error:
            raise located(error, self._place, arguments)  # noqa: B904 (it sets the cause)
        return results if len(results) == len(self._kept) else [results[index] for index in self._kept]

    def release(self) -> None:
        vars(self).clear()
