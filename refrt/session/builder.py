"""The ways to make a session: `load` in one call, and `SessionBuilder` step by step."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from refrt.errors import InvalidInputError
from refrt.model.source import ModelLike
from refrt.ops.registry import GLOBAL, OperatorRegistry
from refrt.passes.pipeline import OptimizationLevel
from refrt.session.devices import DevicePreference
from refrt.session.ep_context.writer import EpContextDumpConfig
from refrt.session.options import DecodePrecision, Options, ProviderChoice, Strictness, checked_option, parse_option
from refrt.session.session import InferenceSession
from refrt.session.warmup import WarmupShape
from refrt.tflite import LoweredModel


def load(
    model: ModelLike | LoweredModel,
    *,
    device: DevicePreference | str = "auto",
    providers: Sequence[ProviderChoice] | None = None,
    strict: Strictness = False,
    optimization: OptimizationLevel | str = "all",
    disabled_passes: Collection[str] = (),
    threads: int | None = None,
    precision: str = "model",
    decode_precision: DecodePrecision | str = "model",
    operators: OperatorRegistry = GLOBAL,
    signature: str | None = None,
    allow_native_code: bool = False,
    independent_dimensions: bool = True,
    memory_limit: int | None = None,
    kernel_cache_size: int = 256,
    warmup: Sequence[WarmupShape | Mapping[str, Any]] = (),
    optimized_model_path: str | os.PathLike[str] | None = None,
    ep_context: EpContextDumpConfig | None = None,
    profiling: bool = False,
    **unknown: object,
) -> InferenceSession:
    """Load an ONNX or TFLite model from a path, bytes, a `ModelProto` or an `onnx_ir.Model`.

    Args:
        device: "auto" takes a GPU if one works. "cpu", "gpu" and "gpu:1" insist.
        providers: In the order in which they choose nodes: names such as "jit", "cuda:1" and "plugin:PATH", or
            (name, options) pairs. "reference" always comes last.
        strict: Fail if a node runs outside the accelerators and plugins or, with "first_provider", outside the first.
        optimization: "none", "basic" (folding, dead and duplicate nodes) or "all" (fusions too).
        disabled_passes: Names from `list_passes()`.
        threads: The most threads that one run computes on.
        precision: "float64" computes the same graph in double.
        decode_precision: "fp16" holds the graph and its key-value cache in float16.
        operators: Operators of your own, for this session alone.
        signature: Which signature of a TFLite model to run.
        allow_native_code: Run the compiled code that an EPContext model holds.
        independent_dimensions: False refuses feeds that give one symbolic dimension two sizes.
        memory_limit: The most bytes that intermediate values, arenas and bindings take at once.
        kernel_cache_size: For how many input shapes a provider keeps what it has prepared.
        warmup: Shapes to run once while loading.
        optimized_model_path: Where to save the graph after its passes.
        ep_context: Where and how to save the compiled partitions.
        profiling: Record the load and every run in `session.profile`.
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "unknown")}
    return InferenceSession(model, Options.of(given | unknown))


class SessionBuilder:
    """Gathers the options of `refrt.load`, each by a method of its name, and checks each at once.

    ```python
    session = SessionBuilder("model.onnx").threads(2).optimization("basic").build()
    ```
    """

    def __init__(self, model: ModelLike | LoweredModel | None = None) -> None:
        self._model = model
        self._given: dict[str, Any] = {}

    def build(self) -> InferenceSession:
        """A new session. The builder stays as it is, and can build more."""
        if self._model is None:
            raise InvalidInputError("the builder has no model.\nGive it one with .model(path).")
        return InferenceSession(self._model, Options.of(self._given))

    def model(self, model: ModelLike | LoweredModel) -> Self:
        """Set the model: a path, bytes, a `ModelProto` or an `onnx_ir.Model`."""
        self._model = model
        return self

    def option(self, name: str, value: Any) -> Self:
        """Set any option by its name. Text stands for numbers, booleans and lists with commas too."""
        return self._set(name, parse_option(name, value) if isinstance(value, str) else value)

    def _set(self, name: str, value: Any) -> Self:
        self._given[name] = checked_option(name, value)
        return self

    def device(self, device: DevicePreference | str) -> Self:
        """Choose the hardware: "auto", "cpu", "gpu", "gpu:1" or "explicit"."""
        return self._set("device", device)

    def providers(self, providers: Sequence[ProviderChoice] | None) -> Self:
        """List the providers, in the order in which they choose nodes."""
        return self._set("providers", providers)

    def strict(self, strict: Strictness = True) -> Self:
        """Make it an error if a node falls back to another provider."""
        return self._set("strict", strict)

    def optimization(self, level: OptimizationLevel | str) -> Self:
        """Choose how far the graph is rewritten: "none", "basic" or "all"."""
        return self._set("optimization", level)

    def disabled_passes(self, names: Collection[str]) -> Self:
        """Switch off passes and fusions, by their names in `list_passes()`."""
        return self._set("disabled_passes", names)

    def threads(self, count: int | None) -> Self:
        """Limit the threads that one run computes on."""
        return self._set("threads", count)

    def precision(self, precision: str) -> Self:
        """Compute in the model's own types with "model", or in double with "float64"."""
        return self._set("precision", precision)

    def decode_precision(self, precision: DecodePrecision | str) -> Self:
        """With "fp16", hold the graph and its key-value cache in float16."""
        return self._set("decode_precision", precision)

    def operators(self, registry: OperatorRegistry) -> Self:
        """Add operators of your own, for this session alone."""
        return self._set("operators", registry)

    def signature(self, name: str | None) -> Self:
        """Choose which signature of a TFLite model to run."""
        return self._set("signature", name)

    def allow_native_code(self, allow: bool = True) -> Self:
        """Let the compiled code in an EPContext model run."""
        return self._set("allow_native_code", allow)

    def independent_dimensions(self, independent: bool = True) -> Self:
        """With False, refuse feeds that give one symbolic dimension two sizes."""
        return self._set("independent_dimensions", independent)

    def memory_limit(self, size: int | None) -> Self:
        """Limit the bytes that intermediate values, arenas and bindings take at once."""
        return self._set("memory_limit", size)

    def kernel_cache_size(self, entries: int) -> Self:
        """Set for how many input shapes a provider keeps what it has prepared."""
        return self._set("kernel_cache_size", entries)

    def warmup(self, shapes: Sequence[WarmupShape | Mapping[str, Any]]) -> Self:
        """Run once at each of these shapes while loading."""
        return self._set("warmup", shapes)

    def optimized_model_path(self, path: str | os.PathLike[str] | None) -> Self:
        """Save the graph here after its passes."""
        return self._set("optimized_model_path", path)

    def ep_context(self, config: EpContextDumpConfig | None) -> Self:
        """Save the compiled partitions as an EPContext model."""
        return self._set("ep_context", config)

    def profiling(self, enabled: bool = True) -> Self:
        """Record the load and every run in `session.profile`."""
        return self._set("profiling", enabled)
