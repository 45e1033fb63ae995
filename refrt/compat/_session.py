"""`InferenceSession` as onnxruntime's Python API has it."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import refrt
from refrt.compat._binding import IOBinding, run_bound
from refrt.compat._engine import Engine, Profiler
from refrt.compat._errors import EPFail, refusal
from refrt.compat._loading import path_or_bytes_of
from refrt.compat._options import RunOptions, SessionOptions, providers_of
from refrt.compat._providers import CPU, ProviderList, choose
from refrt.compat._value import OrtValue
from refrt.errors import quoted

_Feeds = Mapping[str, Any]


@dataclass(frozen=True)
class NodeArg:
    """The name, type and shape of an input or output. The type is spelled as in "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]
    """Empty for a scalar, for an unknown rank, and for what is not a tensor."""


@dataclass
class ModelMetadata:
    """What a model's file says about the model, from `InferenceSession.get_modelmeta`."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class InferenceSession:
    """A model, loaded from a path or from bytes, behind the interface of onnxruntime's class of this name."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: ProviderList | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        """Of `kwargs`, `disabled_optimizers` and `enable_fallback` count. As in onnxruntime, unknown ones do not."""
        self._model = path_or_bytes_of(path_or_bytes)
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options is a SessionOptions, not {type(sess_options).__name__}.")
        if kwargs.get("read_config_from_model"):
            raise refusal("read_config_from_model", "Set the options in SessionOptions.")
        # These two, like `_inputs_meta` and `_outputs_meta`, are private in onnxruntime, but clients read them.
        self._model_bytes = self._model if isinstance(self._model, bytes) else None
        self._model_path = self._model if isinstance(self._model, str) else None
        self._sess_options = sess_options or SessionOptions()
        self._disabled_optimizers = tuple(kwargs.get("disabled_optimizers") or ())
        self._falls_back = bool(kwargs.get("enable_fallback"))
        self._engine = self._create(providers, provider_options, None)

    def _create(
        self,
        providers: ProviderList | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
        profiler: Profiler | None,
    ) -> Engine:
        choices = choose(providers, provider_options, providers_of(self._sess_options))
        return Engine(self._model, self._sess_options, choices, self._disabled_optimizers, profiler)

    def set_providers(
        self, providers: ProviderList | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Load the model again, for other providers."""
        self._engine = self._create(providers, provider_options, self._engine.profiler)

    def get_providers(self) -> list[str]:
        """The names of the session's providers, in the order in which they choose nodes."""
        return [choice.name for choice in self._engine.choices]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each provider, by its name."""
        return {choice.name: dict(choice.options) for choice in self._engine.choices}

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Change options of the session's plugins between runs."""
        self._engine.set_dynamic_options(options)

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._sess_options

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed, in graph order."""
        return self._describe(self._engine.session.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in graph order."""
        return self._describe(self._engine.session.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default, and may be fed all the same."""
        return self._describe(self._engine.session.overridable_initializers)

    _inputs_meta = property(get_inputs)
    _outputs_meta = property(get_outputs)

    def _describe(self, metas: Iterable[refrt.IoMeta]) -> list[NodeArg]:
        return [NodeArg(meta.name, meta.type, [] if meta.dtype is None else self._engine.sizes(meta)) for meta in metas]

    def get_modelmeta(self) -> ModelMetadata:
        """The model's producer, description, version and custom metadata."""
        own = self._engine.session.metadata
        texts = (own.producer_name, own.graph_name, own.domain, own.description, own.graph_description)
        return ModelMetadata(*texts, own.version, dict(own.properties))

    def run(
        self, output_names: Sequence[str] | None, input_feed: _Feeds, run_options: RunOptions | None = None
    ) -> list[Any]:
        """Compute the outputs that `output_names` lists, or all of them for None, and return them in that order."""
        if isinstance(output_names, str):
            raise TypeError(f"output_names is a list of names, such as [{quoted(output_names)}], or None.")
        try:
            results = self._engine.run(output_names, input_feed, run_options)
        except EPFail as error:
            if not self._falls_back or self.get_providers() == [CPU]:
                raise
            warnings.warn(f"the session goes on with {CPU} alone, after this failure: {error}", stacklevel=2)
            self.set_providers([CPU])
            results = self._engine.run(output_names, input_feed, run_options)
        values = [results[name] for name in output_names] if output_names else list(results.values())
        return [_with_python_maps(value) if type(value) is list else value for value in values]

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: _Feeds, run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        """As `run`, but each output is an `OrtValue`."""
        return [OrtValue(value) for value in self.run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: _Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run in a thread that then calls `callback(outputs, user_data, error)`; `error` is "" if all is well."""

        def work(feeds: _Feeds) -> None:
            try:
                outputs, problem = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # The callback is the only way to tell the caller, who would wait for ever.
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work, args=(dict(input_feed),), name="refrt-run-async").start()

    def io_binding(self) -> IOBinding:
        """A new binding for this session, with nothing bound yet."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Run on the binding's inputs, and leave the outputs in the binding."""
        run_bound(self._engine, iobinding, run_options)

    def end_profiling(self) -> str:
        """Write the runs so far as a Chrome trace, and give the file's name; "" if profiling is off."""
        return self._engine.profiler.end()

    def get_profiling_start_time_ns(self) -> int:
        """When profiling began, in nanoseconds."""
        return self._engine.profiler.start_ns

    def disable_fallback(self) -> None:
        """When a provider fails in `run`, raise its error."""
        self._falls_back = False

    def enable_fallback(self) -> None:
        """When a provider fails in `run`, warn, and go on with the CPU alone."""
        self._falls_back = True


def _with_python_maps(sequence: list[Any]) -> list[Any]:
    """onnxruntime's maps hold Python's numbers, which clients pass on to `json`."""
    return [
        {_python(key): _python(value) for key, value in item.items()} if isinstance(item, dict) else item
        for item in sequence
    ]


def _python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
