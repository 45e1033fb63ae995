"""A loaded model, ready to run."""

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self, TextIO

import onnx_ir as ir
from numpy.typing import DTypeLike

from refrt import _forks, limits
from refrt._cache import CacheStats
from refrt._files import refuse_conflicts
from refrt.errors import InvalidInputError, UnsupportedError, listed
from refrt.model.files import files_of
from refrt.model.owned import OwnedModel
from refrt.model.source import ModelLike, rereadable
from refrt.model.write import save_model
from refrt.passes import pipeline
from refrt.passes.inference import infer_shapes
from refrt.providers import ep_context
from refrt.providers.registry import create_provider
from refrt.session.calls.binding import DeviceIoBinding, bound_buffers
from refrt.session.calls.buffers import Buffers
from refrt.session.calls.call import Request
from refrt.session.calls.feeds import Interface, converted
from refrt.session.calls.runner import SessionRunner
from refrt.session.cancellation import CancellationToken, make_check
from refrt.session.capture.captured_run import CapturedRun
from refrt.session.devices import check_providers
from refrt.session.ep_context import writer
from refrt.session.loading import load_model
from refrt.session.meta import IoMeta, meta_of, metadata_of
from refrt.session.options import Options, checked_path, provider_options
from refrt.session.planning.cache import PlanCache
from refrt.session.planning.fallback import ExecutionProviderFallbackReport
from refrt.session.planning.placement import NodePlacement
from refrt.session.planning.resources import ControlFlowStats, SessionResources
from refrt.session.profile import Profile, phase
from refrt.session.warmup import WarmupShape, as_warmup_shape, warmup_feeds
from refrt.tflite import LoweredModel
from refrt.values.allocator import Allocator, DeviceAllocationCounts
from refrt.values.arrays import Value
from refrt.values.device import Device


@dataclasses.dataclass(frozen=True)
class SessionCounters:
    """The work that a session has done beside running.

    `plans_built`, `compilations` and `arena_growths` do not move in a run of a shape that has been warmed up.
    """

    plans_built: int
    compilations: int
    arena_growths: int
    reference_fallbacks: int
    """Runs of a partition that its provider handed to the reference kernels after all."""
    memory_in_use: int
    """Bytes of arenas and bindings and, under a memory limit, of intermediate values."""
    peak_memory: int


class InferenceSession:
    """A loaded model. `refrt.load` or a `SessionBuilder` makes one, and it serves any number of threads."""

    @limits.exhaustion_reported()
    def __init__(self, model: ModelLike | LoweredModel, options: Options | None = None) -> None:
        options = Options() if options is None else options
        if not isinstance(options, Options):
            raise InvalidInputError("options are keywords of refrt.load.\nFor onnxruntime's API, import refrt.compat.")
        self.profile: Profile | None = Profile() if options.profiling else None
        with contextlib.ExitStack() as on_failure:
            with phase(self.profile, "load"):
                self._loaded = load_model(rereadable(model), options.signature, lasting=True)
                on_failure.callback(self._loaded.source.close)
                built = OwnedModel(self._loaded.source.build())
                on_failure.callback(built.close)
            self._describe(built.model, options)
            release = weakref.finalize(self, self._resources.release)
            release.atexit = False  # Other threads, and other handlers of the exit, may still use the session.
            on_failure.callback(release)
            self._start(built, options, release)
            on_failure.pop_all()

    def _describe(self, built: ir.Model, options: Options) -> None:
        self.metadata = metadata_of(built)
        self._interface = Interface(built.graph, options.conversions, self._loaded.quantization)
        self._resources = SessionResources(options, options.settings(), self._loaded.source.path, self.profile)
        self._declared_outputs = self._describe_outputs(built)
        self._output_names = tuple(meta.name for meta in self._declared_outputs)
        self._stateful = bool(self._loaded.state)
        self._state: dict[str, Value] = {}
        self._state_lock = _forks.lock()

    def _start(self, built: OwnedModel, options: Options, release: Callable[[], object]) -> None:
        """Open the providers, plan the model, and do what the options ask for while loading."""
        resources = self._resources
        for name, own in options.provider_list():
            resources.providers.append(create_provider(name, dataclasses.replace(resources.settings, options=own)))
        check_providers(options.device, resources.providers)
        dump = options.ep_context if options.ep_context and options.ep_context.enable else None
        if dump is not None:
            compiled = writer.prepare_to_save(built.model, resources.path, resources.providers, dump)
            refuse_conflicts((), filter(None, (compiled, options.optimized_model_path)))
        ep_context.check_nodes(built.model, resources.path, options.allow_native_code)
        self._plans = PlanCache(self._loaded.source, built, resources)
        self._runner = SessionRunner(self._interface, self._output_names, self._loaded.state, self._plans, release)
        self._buffers = Buffers(self._plans)
        if options.optimized_model_path is not None:
            self.save_optimized_model(options.optimized_model_path)
        for shape in options.warmup:
            self.warmup(shape)
        if dump is not None:
            save_ep_context(self, dump)

    def run(
        self,
        feeds: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
        *,
        bindings: Iterable[DeviceIoBinding] = (),
        timeout: float | None = None,
        cancel: CancellationToken | None = None,
        profile: Profile | None = None,
        as_tensors: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Compute the model's outputs, or any values of its graph that `outputs` names.

        A value within an If comes back as itself, or None if its branch did not run. One within a Loop or Scan comes
        back as a list, with an item for each time that it was computed.

        Args:
            feeds: Arrays, `Tensor`s, any DLPack objects, or Python's numbers and lists.
            bindings: Buffers that stand in for feeds and receive outputs. Those outputs are not returned.
            timeout: In seconds. Like `cancel`, it takes effect between kernels.
            as_tensors: Return `Tensor`s, each on the device that computed it.
            options: Config entries of this run, for the session's plugins.
        """
        check = None if timeout is None and cancel is None else make_check(timeout, cancel)
        plain = bindings == () and profile is None and not as_tensors and options is None
        if plain and type(feeds) is dict and (outputs is None or type(outputs) in (list, tuple)):
            results = self._runner.run_known(feeds, outputs, check)
            if results is not None:
                return results
        request = self._runner.request(feeds, outputs, bindings, check, profile, as_tensors, options)
        if not self._stateful:
            return self._runner.run(request, remember=plain and request.profile is None)
        with self._state_lock:
            results, self._state = self._runner.advance(request, self._state)
        return results

    def set_dynamic_options(self, options: Mapping[str, Any]) -> None:
        """Change options of the session's plugins between runs, as in `{"ep.dynamic.workload_type": "Efficient"}`."""
        texts = provider_options(options)
        with self._runner:
            taken = [provider.set_dynamic_options(texts) for provider in self._resources.providers]
        if not any(taken):
            raise UnsupportedError(
                f"none of {listed(self.providers)} has options that change after loading.\nGive them to refrt.load."
            )

    def reset_state(self) -> None:
        """Return a stateful TFLite model to its first state."""
        with self._state_lock:
            self._state = {}

    def warmup(self, *shapes: WarmupShape | Mapping[str, Any], bindings: Iterable[DeviceIoBinding] = ()) -> None:
        """Run once at each of `shapes`, so that a real run of that shape compiles, plans and grows nothing.

        A model whose inputs all have fixed shapes needs no argument. Bound inputs keep their shape and content.
        """
        bound = bound_buffers(bindings)
        bound_names = {binding.input for binding in bound}
        fed = [meta for meta in self.inputs if meta.name not in bound_names]
        for shape in map(as_warmup_shape, shapes or [{}]):
            try:
                self._warm(Request(warmup_feeds(shape, fed, 1), self._output_names, by_default=True, bindings=bound))
            except InvalidInputError:  # Ones are valid masks and divisors, but zero is the index that always exists.
                self._warm(Request(warmup_feeds(shape, fed, 0), self._output_names, by_default=True, bindings=bound))

    def _warm(self, request: Request) -> None:
        with phase(self.profile, "warm up"), self._runner:
            if self._stateful:  # The first call reads the state from constants, and later ones from inputs.
                self._runner.advance(request, self._runner.advance(request, {})[1])
            elif request.bindings:  # Without its finish, a run commits nothing.
                call = self._runner.prepare(request)
                self._runner.execute(call, call.executor)
            else:
                self._runner.run(request, remember=self.profile is None)

    def bind(
        self,
        input: str | None = None,
        output: str | None = None,
        *,
        buffer: Any = None,
        capacity: Sequence[int] | None = None,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        device: Device | str | None = None,
    ) -> DeviceIoBinding:
        """A buffer for an input, for an output, or for both: then each run's output is the next run's input.

        Args:
            buffer: Your own array, `Tensor` or DLPack object, which is used in place. Without it, one is allocated.
            capacity: The size to allocate; by default `shape`, or the shape that the model fixes.
            shape: The part that is valid at first; by default all of it.
            dtype: By default the model's.
            device: By default that of the provider which reads the input, or writes the output.
        """
        if input is None and output is None:
            raise InvalidInputError("a binding needs an input, an output or both.\nName at least one.")
        with self._runner:
            metas = [] if input is None else [self._interface.checker(input).computed]
            if output is not None:
                metas += self._describe_value(output)
            capacity = shape if capacity is None and buffer is None else capacity
            tensor = self._buffers.make(input, output, metas, buffer, capacity, dtype, device)
            return DeviceIoBinding(input, output, tensor, shape)

    def _describe_value(self, name: str) -> list[IoMeta]:
        """An output's description, or another value's without its shape: an inferred one is too unsure to rely on."""
        if not isinstance(name, str):
            raise InvalidInputError(f"output is the name of a value, not a {type(name).__name__}.")
        if name in self._outputs_by_name:
            return [self._outputs_by_name[name]]
        values = self._plans.get((name,), frozenset()).model.graph.outputs
        return [dataclasses.replace(meta_of(value), shape=None) for value in values if value.name == name]

    def capture(
        self,
        feeds: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
        *,
        bindings: Iterable[DeviceIoBinding] = (),
    ) -> CapturedRun:
        """Run like `run`, and record what can be recorded for `CapturedRun.replay`."""
        if self._stateful:
            raise InvalidInputError("a stateful model cannot be captured.\nCall run() instead.")
        return CapturedRun(self, self._runner, self._runner.request(feeds, outputs, bindings))

    def allocator(self, device: Device | str | None = None) -> Allocator:
        """The allocator for one of the providers' devices; by default that of the first provider."""
        return self._buffers.allocator(self._resources.providers[0].memory.device if device is None else device)

    def save_optimized_model(self, path: str | os.PathLike[str]) -> None:
        """Write the graph as the passes left it. Fusions happen within providers, so it runs anywhere."""
        if self._stateful:
            raise UnsupportedError(
                "the optimized model would freeze the state of a stateful TFLite model.\nUse `refrt convert`."
            )
        path = checked_path("path", path)
        with self._runner, self._plans.standard_model() as model:
            save_model(model, path, files_of(self._resources.path))

    @property
    def inputs(self) -> tuple[IoMeta, ...]:
        """The inputs that must be fed, in graph order."""
        return self._interface.required

    @property
    def overridable_initializers(self) -> tuple[IoMeta, ...]:
        """The inputs that have a default, and may be fed all the same."""
        names = self._interface.defaulted.difference(self._loaded.state)
        return tuple(checker.meta for name, checker in self._interface.checkers.items() if name in names)

    @_forks.cached_property
    def outputs(self) -> tuple[IoMeta, ...]:
        """The outputs in graph order, with inferred types and shapes where the model declares none."""
        declared = self._declared_outputs
        if self._runner.closed or all(meta.dtype is not None and meta.shape is not None for meta in declared):
            return declared
        with self._runner, OwnedModel(self._loaded.source.build()) as model:
            pipeline.normalize(model, self._resources.settings.semantics)
            infer_shapes(model)
            return self._describe_outputs(model)

    @_forks.cached_property
    def _outputs_by_name(self) -> dict[str, IoMeta]:
        return {meta.name: meta for meta in self.outputs}

    def _describe_outputs(self, model: ir.Model) -> tuple[IoMeta, ...]:
        """Without those that carry a TFLite model's state."""
        hidden, quantization = set(self._loaded.state.values()), self._loaded.quantization
        metas = (meta_of(v, quantization.get(str(v.name))) for v in model.graph.outputs if v.name not in hidden)
        return tuple(converted(meta, self._resources.options.conversions) for meta in metas)

    @property
    def providers(self) -> tuple[str, ...]:
        """The providers' names, in the order in which they choose."""
        return tuple(provider.name for provider in self._resources.providers)

    @property
    def placements(self) -> tuple[NodePlacement, ...]:
        """Who runs each node of the optimized graph and its subgraphs, and why others declined it."""
        return tuple(self._plans.main.placements)

    @property
    def fallback_report(self) -> ExecutionProviderFallbackReport | None:
        """The nodes that run outside the accelerators and plugins, a GPU that failed its check included; or None."""
        return self._plans.main.fallback

    @property
    def control_flow_stats(self) -> ControlFlowStats:
        """How often the bodies of If, Loop and Scan nodes were planned, and how often they ran."""
        return ControlFlowStats(self._resources.body_builds, self._resources.body_runs)

    @property
    def cache_stats(self) -> CacheStats:
        """The providers' caches of what they prepare for given input shapes, added up."""
        return sum((provider.stats().kernels for provider in self._resources.providers), CacheStats())

    @property
    def counters(self) -> SessionCounters:
        """How often the session has planned and compiled so far, and how much memory its runs hold."""
        stats, budget = [provider.stats() for provider in self._resources.providers], self._resources.settings.budget
        return SessionCounters(
            plans_built=self._resources.plans_built,
            compilations=sum(item.compilations for item in stats),
            arena_growths=sum(item.arena_growths for item in stats),
            reference_fallbacks=sum(item.fallbacks for item in stats),
            memory_in_use=budget.used,
            peak_memory=budget.peak,
        )

    @property
    def allocation_counts(self) -> DeviceAllocationCounts:
        """What the session's allocators, which serve its bindings, have done on all devices."""
        return self._buffers.counts

    def close(self) -> None:
        """Free the weights and the providers as soon as the runs in progress end. Dropping the session does so too."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a session cannot be pickled or copied, because it holds compiled code and threads.\n"
            "Pass the model's path to the other process, and call refrt.load there. Threads can share one session."
        )

    def __repr__(self) -> str:
        inputs = listed(meta.name for meta in self.inputs)
        return f"<InferenceSession from {inputs} to {listed(self._output_names)} on {', '.join(self.providers)}>"


def print_exec_phase_profile(source: Profile | InferenceSession, file: TextIO | None = None) -> None:
    """Print the phase table of a profile, or of a session that was loaded with `profiling=True`."""
    profile = source if isinstance(source, Profile) else getattr(source, "profile", None)
    if profile is None:
        raise InvalidInputError("there is no profile to print.\nLoad the model with profiling=True, or pass a Profile.")
    print(profile.phase_table(), file=file)


def runner_of(session: InferenceSession) -> SessionRunner:
    """The way beneath a session's public face, for the rest of refrt. Keep the session alive while you use it."""
    return session._runner


def save_ep_context(session: InferenceSession, config: writer.EpContextDumpConfig) -> Path:
    if session._stateful:
        raise UnsupportedError(
            "compiling would freeze the state of a stateful TFLite model.\nLoad the .tflite file itself."
        )
    with session._runner:
        planned = session._plans.main
        return writer.save(planned.model, planned.path, planned.steps, config)
