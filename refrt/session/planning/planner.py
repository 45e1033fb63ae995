"""Takes a model through passes, placement and compilation to an executor."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from refrt.errors import InvalidModelError, UnsupportedError
from refrt.model import graphs
from refrt.model.types import dimensions
from refrt.passes import cleanup, pipeline, precision
from refrt.passes.inference import infer_shapes
from refrt.providers.context import RunContext
from refrt.providers.protocol import GraphContext, Partition, Program, Provider, ProviderSettings, SubgraphPlan
from refrt.providers.reference import ReferenceProvider
from refrt.session.execution import blas
from refrt.session.execution.executor import Executor, StreamPool, has_run_hooks
from refrt.session.execution.plan import Step, lower
from refrt.session.options import DecodePrecision, Options
from refrt.session.planning import selection
from refrt.session.planning.fallback import fallback_report, requested_providers
from refrt.session.planning.placement import NodePlacement, place
from refrt.session.profile import Profile, phase
from refrt.values.arrays import Value
from refrt.values.dtypes import DType

Compiled = list[tuple[Provider, Partition, Program]]


@dataclass(frozen=True)
class ControlFlowStats:
    """How often the bodies of If, Loop and Scan nodes were planned, and how often they ran."""

    builds: int = 0
    runs: int = 0


@dataclass
class SessionResources:
    """What all plans of one session share."""

    options: Options
    settings: ProviderSettings
    path: Path | None
    profile: Profile | None
    providers: list[Provider] = field(default_factory=list)
    streams: StreamPool = field(default_factory=StreamPool)
    plans_built: int = 0
    body_builds: int = 0
    body_runs: int = 0
    counter_lock: threading.Lock = field(default_factory=threading.Lock)

    def release(self) -> None:
        try:
            self.streams.release()
        finally:
            for provider in reversed(self.providers):
                provider.close()


class PlannedModel:
    """One way to run a model: for given outputs, and with given initializers fed instead."""

    def __init__(
        self,
        model: ir.Model,
        resources: SessionResources,
        outputs: Sequence[str] | None = None,
        overridden: Collection[str] = (),
    ) -> None:
        """`model` is freshly built, and is changed."""
        self.model, self.path, self._resources = model, resources.path, resources
        self.placements: list[NodePlacement] = []
        self.steps: list[Step] = []
        """Those of the bodies too."""
        with phase(resources.profile, "optimize"):
            selection.settle_inputs(model.graph, overridden)
            self.inner_values = [] if outputs is None else selection.select_outputs(model.graph, outputs)
            self._rewrite(prune=outputs is not None)
        self.input_names = tuple(str(value.name) for value in model.graph.inputs)
        self.output_names = tuple(str(value.name) for value in model.graph.outputs)
        with phase(resources.profile, "place and compile"):
            self.compiled = self._compile(model.graph)
            plan = lower(self.compiled, list(model.graph.inputs), list(model.graph.outputs))
        self.executor = Executor(plan, resources.streams, list(filter(has_run_hooks, resources.providers)))
        self.steps += plan.steps
        self.uses_numpy = any(isinstance(step.provider, ReferenceProvider) for step in self.steps)
        self.fallback = fallback_report(
            self.placements, requested_providers(resources.providers, resources.options.strict)
        )
        if self.fallback is not None and resources.options.strict:
            raise UnsupportedError(f"{self.fallback}\nLoad without strict to let them run there.")
        resources.plans_built += 1

    def _rewrite(self, prune: bool) -> None:
        model, resources = self.model, self._resources
        semantics = resources.settings.semantics
        if prune:
            cleanup.remove_dead_nodes(model.graph, semantics)
        pipeline.normalize(model, semantics)
        if semantics.double:
            precision.compute_in_double(model, semantics)
        pipeline.optimize(model, semantics, resources.settings.fusions)
        if resources.options.decode_precision == DecodePrecision.FP16:
            precision.compute_in_half(model, semantics)
        # The shapes of a loop's results after no iteration can only be inferred.
        loops = any(node.op_type in ("Loop", "Scan") for node in model.graph.all_nodes())
        if loops or any(provider.needs_shapes for provider in resources.providers):
            infer_shapes(model)

    def _compile(self, graph: ir.Graph) -> Compiled:
        settings = self._resources.settings
        partitions, placements = place(
            GraphContext(self.model, graph, self.path, self._plan_body), self._resources.providers
        )
        self.placements += placements
        compiled = []
        for provider, partition in partitions:
            program = provider.compile(partition)
            if settings.threads is not None and isinstance(provider, ReferenceProvider):
                program = blas.bound_threads(program, partition, settings.semantics, settings.threads)
            compiled.append((provider, partition, program))
        return compiled

    def _plan_body(self, graph: ir.Graph) -> SubgraphPlan:
        self._resources.body_builds += 1
        captures = graphs.captures(graph)
        plan = lower(self._compile(graph), [*graph.inputs, *captures], list(graph.outputs))
        self.steps += plan.steps
        return _Body(graph, captures, Executor(plan, self._resources.streams), self._resources)


class _Body(SubgraphPlan):
    def __init__(
        self, graph: ir.Graph, captures: list[ir.Value], executor: Executor, resources: SessionResources
    ) -> None:
        self.captures, self.executor, self.resources = captures, executor, resources
        self.input_count = len(graph.inputs)
        self.extras = selection.extra_outputs(graph)
        own_outputs = list(graph.outputs)[: len(graph.outputs) - len(self.extras)]
        self.declared_outputs = [(graphs.dtype_of(value), _known_sizes(value.shape)) for value in own_outputs]

    def bind(self, captured: Sequence[Value], context: RunContext) -> "_BoundBody":
        return _BoundBody(self, captured, context)


@dataclass(frozen=True)
class _BoundBody:
    body: _Body
    captured: Sequence[Value]
    context: RunContext

    @property
    def declared_outputs(self) -> Sequence[tuple[DType | None, tuple[int | None, ...] | None]]:
        return self.body.declared_outputs

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        body, context = self.body, self.context
        if len(inputs) != body.input_count:
            raise InvalidModelError(f"its body has {body.input_count} inputs, but must have {len(inputs)}.")
        if context.check is not None:
            context.check()
        with body.resources.counter_lock:
            body.resources.body_runs += 1
        results = body.executor.run([*inputs, *self.captured], context)
        for name in reversed(body.extras):
            value = results.pop()
            if name is not None:
                context.observer.fetched[name].append(value)
        return results


def _known_sizes(shape: ir.Shape | None) -> tuple[int | None, ...] | None:
    return None if shape is None else tuple(size if isinstance(size, int) else None for size in dimensions(shape))
