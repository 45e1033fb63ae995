"""Takes a model through passes, placement and compilation to an executor."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from refrt import _forks
from refrt.errors import UnsupportedError
from refrt.model import graphs
from refrt.model.owned import OwnedModel
from refrt.passes import cleanup, pipeline, precision
from refrt.passes.inference import infer_shapes
from refrt.providers.protocol import GraphContext, Provider, SubgraphPlan
from refrt.providers.reference import ReferenceProvider
from refrt.session.execution import blas
from refrt.session.execution.executor import Executor, has_run_hooks
from refrt.session.execution.plan import Plan, Step
from refrt.session.execution.recorded import RecordedExecutor, check_recordable
from refrt.session.options import DecodePrecision
from refrt.session.planning import selection
from refrt.session.planning.bodies import PlannedBody
from refrt.session.planning.fallback import fallback_report
from refrt.session.planning.lowering import Compiled, lower
from refrt.session.planning.placement import NodePlacement, place
from refrt.session.planning.resources import SessionResources
from refrt.session.profile import phase
from refrt.values.device import HOST


class PlannedModel:
    """One way to run a model: for given outputs, and with given initializers fed instead."""

    def __init__(
        self,
        owned: OwnedModel,
        resources: SessionResources,
        outputs: Sequence[str] | None = None,
        overridden: Collection[str] = (),
    ) -> None:
        """The model is freshly built, and is changed."""
        model = owned.model
        self.model, self.path, self._resources, self._owned = model, resources.path, resources, owned
        with phase(resources.profile, "optimize"):
            selection.settle_inputs(model.graph, overridden)
            self.inner_values = [] if outputs is None else selection.select_outputs(model.graph, outputs)
            rewrite(model, resources, prune=outputs is not None)
        self.input_names = tuple(str(value.name) for value in model.graph.inputs)
        self.output_names = tuple(str(value.name) for value in model.graph.outputs)
        with phase(resources.profile, "place and compile"):
            compiler = _Compiler(owned, resources)
            try:
                self.compiled = compiler.compile(model.graph)
            finally:
                body_steps, compiler.body_steps = compiler.body_steps, []
            plan = lower(self.compiled, list(model.graph.inputs), list(model.graph.outputs))
        self.executor = _executor(plan, resources)
        self.placements = compiler.placements
        self.steps = [*body_steps, *plan.steps]
        self.uses_numpy = any(step.on_reference for step in self.steps)
        self.fallback = fallback_report(self.placements, resources.providers, resources.options)
        if self.fallback is not None and resources.options.strict:
            raise UnsupportedError(f"{self.fallback}\nLoad without strict to let them run there.")
        for provider in resources.providers:
            provider.on_planned(model)
        resources.plans_built += 1

    def release(self) -> None:
        """Drop all that holds weights. It runs no more."""
        self._owned.close()
        for _, _, program in self.compiled:
            program.release()
        self.compiled, self.steps = [], []
        self.executor = self.executor.with_plan(Plan((), (), ()))

    @_forks.cached_property
    def device_readers(self) -> Mapping[str | None, Provider]:
        """For each value that is read in a device's memory, the first provider that does so."""
        return {
            value.name: provider
            for provider, partition, program in reversed(self.compiled)
            for position, value in enumerate(partition.inputs)
            if provider.memory is not HOST and position not in program.host_inputs
        }

    @_forks.cached_property
    def device_writers(self) -> Mapping[str | None, Provider]:
        """For each value that is computed in a device's memory, its provider."""
        return {
            value.name: provider
            for provider, partition, program in self.compiled
            for position, value in enumerate(partition.outputs)
            if provider.memory is not HOST and position not in program.host_outputs
        }


def _executor(plan: Plan, resources: SessionResources) -> Executor:
    hooked = list(filter(has_run_hooks, resources.providers))
    for provider in resources.providers:
        if provider.recorder is not None:
            check_recordable(plan, provider, resources.settings.semantics)
            return RecordedExecutor(plan, resources.streams, hooked, provider)
    return Executor(plan, resources.streams, hooked)


def rewrite(model: ir.Model, resources: SessionResources, prune: bool = False) -> None:
    """Take a model through the passes. With `prune`, nodes that no output needs go at any level."""
    semantics = resources.settings.semantics
    pipeline.normalize(model, semantics)
    if prune:  # Not earlier: a Gradient node reads values that only its attributes name.
        cleanup.remove_dead_nodes(model.graph, semantics)
    if semantics.double:
        precision.compute_in_double(model, semantics)
    pipeline.optimize(model, semantics, resources.settings.fusions)
    if resources.options.decode_precision == DecodePrecision.FP16:
        precision.compute_in_half(model, semantics)
    # The shapes of a loop's results after no iteration can only be inferred.
    loops = any(node.op_type in ("Loop", "Scan") for node in model.graph.all_nodes())
    if loops or any(provider.needs_shapes for provider in resources.providers):
        infer_shapes(model)


class _Compiler:
    """Places and compiles a model's graphs.

    Each partition refers to it, so the model keeps its weights for as long as a program may run. Once it has handed
    `body_steps` over, it refers to no partition in turn, and a plan that is dropped is freed at once.
    """

    def __init__(self, owned: OwnedModel, resources: SessionResources) -> None:
        self._owned, self._resources = owned, resources
        self.placements: list[NodePlacement] = []
        self.body_steps: list[Step] = []

    def compile(self, graph: ir.Graph) -> Compiled:
        settings = self._resources.settings
        context = GraphContext(self._owned.model, graph, self._resources.path, self._plan_body)
        partitions, placements = place(context, self._resources.providers)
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
        plan = lower(self.compile(graph), [*graph.inputs, *captures], list(graph.outputs))
        self.body_steps += plan.steps
        return PlannedBody(graph, captures, Executor(plan, self._resources.streams), self._resources)
