"""`InferenceSession` as onnxruntime has it, around a session of refrt."""

import contextlib
import json
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

import refrt
from refrt._files import write_atomically
from refrt.compat import _errors
from refrt.compat._binding import IOBinding
from refrt.compat._environment import seeded_stream
from refrt.compat._errors import InvalidArgument, MisuseError, failure, refusal
from refrt.compat._exec.recording import observe
from refrt.compat._loading import load, path_or_bytes_of
from refrt.compat._options import RunOptions, SessionOptions
from refrt.compat._providers import CPU, ProviderList, choose
from refrt.compat._saving import saving
from refrt.compat._translation import load_arguments, optimized_destination, plugin_run_options
from refrt.compat._value import OrtValue
from refrt.errors import InvalidInputError, InvalidModelError, RefrtError, UnsupportedError, listed, quoted
from refrt.ops.random import unseeded_stream
from refrt.session.ep_context.writer import context_path
from refrt.values import dtypes
from refrt.values.tensor import Tensor

_Feeds = Mapping[str, Any]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]
    """Empty for a scalar, for an unknown rank, and for what is not a tensor."""


@dataclass
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class InferenceSession:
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
        self._create(providers, provider_options)
        self._profile: refrt.Profile | None = None
        self._profile_start = 0
        if self._sess_options.enable_profiling:
            self._start_profiling()

    def _create(self, providers: ProviderList | None, provider_options: Sequence[Mapping[str, Any]] | None) -> None:
        choices = choose(providers, provider_options, self._sess_options)
        session = self._load(load_arguments(self._sess_options, choices, self._disabled_optimizers))
        self._session = session
        self._providers = [choice.name for choice in choices]
        self._has_plugin = any(choice.is_plugin for choice in choices)
        self._provider_options = {choice.name: choice.options for choice in choices}
        self._dimensions = dict(self._sess_options._dimensions)
        self._inputs = {meta.name: meta for meta in (*session.inputs, *session.overridable_initializers)}
        self._output_names = frozenset(meta.name for meta in session.outputs)
        # Arrays for all other inputs go to the session as they are.
        self._special = frozenset(
            name
            for name, meta in self._inputs.items()
            if meta.shape == () or any(size in self._dimensions for size in meta.shape or ())
        )
        self._random = seeded_stream()
        self._recorder = observe(self._model, session)

    def _load(self, arguments: dict[str, Any]) -> refrt.InferenceSession:
        destination, context = optimized_destination(self._sess_options), arguments["ep_context"]
        if destination is None:
            return load(self._model, arguments)
        with _errors.as_translated():
            others = [context_path(context, Path(self._model_path) if self._model_path else None)] if context else []
        with saving(self._model, destination, self._sess_options._dimensions, *others) as path:
            return load(self._model, {**arguments, "optimized_model_path": path})

    def set_providers(
        self, providers: ProviderList | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Load the model again, for other providers."""
        self._create(providers, provider_options)

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._provider_options.items()}

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """As in onnxruntime, a provider that has no such options passes over them."""
        with _errors.as_translated(), contextlib.suppress(UnsupportedError):
            self._session.set_dynamic_options(options)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_inputs(self) -> list[NodeArg]:
        return self._describe(self._session.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return self._describe(self._session.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._describe(self._session.overridable_initializers)

    _inputs_meta = property(get_inputs)
    _outputs_meta = property(get_outputs)

    def _describe(self, metas: Iterable[refrt.IoMeta]) -> list[NodeArg]:
        return [NodeArg(meta.name, meta.type, self._sizes(meta) if meta.dtype is not None else []) for meta in metas]

    def _sizes(self, meta: refrt.IoMeta) -> list[int | str | None]:
        return [self._dimensions.get(size, size) if isinstance(size, str) else size for size in meta.shape or ()]

    def get_modelmeta(self) -> ModelMetadata:
        own = self._session.metadata
        texts = (own.producer_name, own.graph_name, own.domain, own.description, own.graph_description)
        return ModelMetadata(*texts, own.version, dict(own.properties))

    def run(
        self, output_names: Sequence[str] | None, input_feed: _Feeds, run_options: RunOptions | None = None
    ) -> list[Any]:
        try:
            results = self._run(output_names, input_feed, run_options)
        except _errors.EPFail as error:
            if not self._falls_back or self._providers == [CPU]:
                raise
            warnings.warn(f"the session goes on with {CPU} alone, after this failure: {error}", stacklevel=2)
            self.set_providers([CPU])
            results = self._run(output_names, input_feed, run_options)
        values = [results[name] for name in output_names] if output_names else list(results.values())
        return [_with_python_maps(value) if type(value) is list else value for value in values]

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: _Feeds, run_options: RunOptions | None = None
    ) -> list[OrtValue]:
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
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._outputs:
            raise MisuseError("no output is bound.\nCall bind_output for each one that you need.")
        try:
            # A recorded case holds the inputs as they were before the run.
            shared = iobinding._shared(self._session) if self._recorder is None else []
            feeds = dict(iobinding._inputs)
            for binding in shared:
                del feeds[str(binding.input)]
            results = self._run(list(iobinding._outputs), feeds, run_options, as_tensors=True, bindings=shared)
        except RefrtError as error:
            raise MisuseError(str(error)) from error
        iobinding._deliver(results, shared)

    def _run(
        self,
        names: Sequence[str] | None,
        feeds: _Feeds,
        options: RunOptions | None,
        as_tensors: bool = False,
        bindings: Sequence[refrt.DeviceIoBinding] = (),
    ) -> dict[str, Any]:
        if isinstance(names, str):
            raise TypeError(f"output_names is a list of names, such as [{quoted(names)}], or None.")
        if names and not self._output_names.issuperset(names):
            unknown = listed(name for name in names if name not in self._output_names)
            known = listed(meta.name for meta in self._session.outputs)
            raise failure(InvalidArgument, f"Invalid output name: {unknown}.\nThe model's outputs are {known}.")
        recorder = self._recorder if self._recorder is not None and self._recorder.wants_more else None
        wanted = names if names and recorder is None else None  # A recorded case holds all outputs.
        cancel = None if options is None else options._token
        told = None if options is None else plugin_run_options(options, self._has_plugin)
        outer_stream = None if self._random is None else unseeded_stream.set(self._random)
        try:
            admitted = {
                name: feed if type(feed) is np.ndarray and name not in self._special else self._admit(name, feed)
                for name, feed in feeds.items()
            }
            results = self._session.run(
                admitted,
                wanted,
                bindings=bindings or (),
                cancel=cancel,
                profile=self._profile,
                as_tensors=as_tensors,
                options=told,
            )
        except RefrtError as error:
            raise self._run_failure(error, [*feeds, *(str(binding.input) for binding in bindings)]) from error
        finally:
            if outer_stream is not None:
                unseeded_stream.reset(outer_stream)
        if recorder is not None:
            recorder.record(admitted, results)
        return results

    def _admit(self, name: str, feed: Any) -> Any:
        """onnxruntime casts lists as NumPy does, and does not check the rank of an input that is declared a scalar."""
        if isinstance(feed, OrtValue):
            feed = feed._content
            feed = feed.data if isinstance(feed, Tensor) and isinstance(feed.data, np.ndarray) else feed
        meta = self._inputs.get(name)
        if meta is None or meta.dtype is None:
            return feed
        if isinstance(feed, list) and meta.dtype != dtypes.STRING:
            try:
                feed = np.array(feed, meta.dtype)
            except (ValueError, TypeError, OverflowError) as error:
                raise InvalidInputError(f"input {quoted(name)} cannot become {meta.description}: {error}") from error
        if isinstance(feed, np.ndarray) and meta.shape == () and feed.size == 1:
            return feed.reshape(())
        for declared, size in zip(meta.shape or (), getattr(feed, "shape", ()), strict=False):
            if isinstance(declared, str) and self._dimensions.get(declared, size) != size:
                raise InvalidInputError(
                    f"input {quoted(name)} makes {quoted(declared)} {size}, but the session's options fix it at "
                    f"{self._dimensions[declared]}."
                )
        return feed

    def _run_failure(self, error: RefrtError, fed: Collection[str]) -> RefrtError:
        required = (meta.name for meta in self._session.inputs if not meta.type.startswith("optional"))
        if missing := [name for name in required if name not in fed]:
            return _errors.MissingInput(f"Required inputs ({missing}) are missing from input feed ({list(fed)}).")
        if isinstance(error, InvalidInputError | InvalidModelError) and str(error).startswith("node "):
            return failure(_errors.NodeFailure, error)
        return _errors.translated(error)

    def _start_profiling(self) -> None:
        """As in onnxruntime, the file is also written if the session or the process ends first."""
        self._profile, self._profile_start = refrt.Profile(), time.time_ns()
        stamp = datetime.fromtimestamp(self._profile_start / 1e9).strftime("%Y-%m-%d_%H-%M-%S_%f")
        name = f"{self._sess_options.profile_file_prefix}_{stamp}.json"
        self._write_profile = weakref.finalize(self, _write_profile, self._profile, name, os.getcwd())

    def end_profiling(self) -> str:
        """Write the runs so far as a Chrome trace, and give the file's name; "" if profiling is off."""
        if self._profile is None:
            return ""
        self._profile = None
        return self._write_profile() or ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profile_start

    def disable_fallback(self) -> None:
        self._falls_back = False

    def enable_fallback(self) -> None:
        """When a provider fails in `run`, warn, and go on with the CPU alone."""
        self._falls_back = True


def _write_profile(profile: refrt.Profile, name: str, folder: str) -> str:
    write_atomically(os.path.join(folder, name), json.dumps(profile.chrome_trace()["traceEvents"]))
    return name


def _with_python_maps(sequence: list[Any]) -> list[Any]:
    """onnxruntime's maps hold Python's numbers, which clients pass on to `json`."""
    return [
        {_python(key): _python(value) for key, value in item.items()} if isinstance(item, dict) else item
        for item in sequence
    ]


def _python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
