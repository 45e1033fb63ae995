"""The planned body of a node such as If or Loop, as its kernel calls it."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from refrt.errors import InvalidModelError
from refrt.model import graphs
from refrt.model.types import dimensions
from refrt.ops.subgraphs import DeclaredInput
from refrt.providers.context import RunContext
from refrt.providers.protocol import SubgraphPlan
from refrt.session.execution.executor import Executor
from refrt.session.planning import selection
from refrt.session.planning.resources import SessionResources
from refrt.values.arrays import Value
from refrt.values.dtypes import DType


class PlannedBody(SubgraphPlan):
    def __init__(
        self, graph: ir.Graph, captures: list[ir.Value], executor: Executor, resources: SessionResources
    ) -> None:
        self.captures, self.executor, self.resources = captures, executor, resources
        self.declared_inputs = [
            DeclaredInput(str(v.name), graphs.dtype_of(v), _known_sizes(v.shape)) for v in graph.inputs
        ]
        self.extras = selection.extra_outputs(graph)
        own_outputs = list(graph.outputs)[: len(graph.outputs) - len(self.extras)]
        self.declared_outputs = [(graphs.dtype_of(value), _known_sizes(value.shape)) for value in own_outputs]
        self.run_unobserved = executor.shortest_path(len(graph.inputs) + len(captures))

    def bind(self, captured: Sequence[Value], context: RunContext) -> "_BoundBody":
        return _BoundBody(self, captured, context)


@dataclass(slots=True)
class _BoundBody:
    body: PlannedBody
    captured: Sequence[Value]
    context: RunContext

    @property
    def declared_inputs(self) -> Sequence[DeclaredInput]:
        return self.body.declared_inputs

    @property
    def declared_outputs(self) -> Sequence[tuple[DType | None, tuple[int | None, ...] | None]]:
        return self.body.declared_outputs

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        body, context = self.body, self.context
        if len(inputs) != len(body.declared_inputs):
            raise InvalidModelError(f"its body has {len(body.declared_inputs)} inputs, but must have {len(inputs)}.")
        if context.check is not None:
            context.check()
        with body.resources.counter_lock:
            body.resources.body_runs += 1
        if context.observer is None and not body.extras:
            return body.run_unobserved([*inputs, *self.captured], context)
        results = body.executor.run([*inputs, *self.captured], context)
        for name in reversed(body.extras):
            value = results.pop()
            if name is not None:
                context.observer.fetched[name].append(value)
        return results


def _known_sizes(shape: ir.Shape | None) -> tuple[int | None, ...] | None:
    return None if shape is None else tuple(size if isinstance(size, int) else None for size in dimensions(shape))
