"""A session of refrt that behaves as onnxruntime's. Both the Python API and the C API sit on it."""

import contextlib
import json
import os
import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

import refrt
from refrt._files import write_atomically
from refrt.compat import _errors
from refrt.compat._environment import seeded_stream
from refrt.compat._errors import InvalidArgument, failure
from refrt.compat._exec.recording import observe
from refrt.compat._loading import load
from refrt.compat._options import RunOptions, SessionOptions, dimensions_of, token_of
from refrt.compat._providers import Choice
from refrt.compat._saving import saving
from refrt.compat._translation import load_arguments, optimized_destination, plugin_run_options
from refrt.compat._value import OrtValue, content_of
from refrt.compat._weights import completed
from refrt.errors import InvalidInputError, InvalidModelError, RefrtError, UnsupportedError, listed, quoted
from refrt.ops.random import unseeded_stream
from refrt.session.ep_context.writer import context_path
from refrt.values import dtypes
from refrt.values.tensor import Tensor


class Profiler:
    """As in onnxruntime, the file is also written if the session or the process ends first."""

    def __init__(self, options: SessionOptions) -> None:
        self.profile: refrt.Profile | None = None
        self.start_ns = 0
        if options.enable_profiling:
            self.profile, self.start_ns = refrt.Profile(), time.time_ns()
            stamp = datetime.fromtimestamp(self.start_ns / 1e9).strftime("%Y-%m-%d_%H-%M-%S_%f")
            name = f"{options.profile_file_prefix}_{stamp}.json"
            self._write = weakref.finalize(self, _write_profile, self.profile, name, os.getcwd())

    def end(self) -> str:
        """Write the runs so far as a Chrome trace, and give the file's name; "" if profiling is off."""
        if self.profile is None:
            return ""
        self.profile = None
        return self._write() or ""


def _write_profile(profile: refrt.Profile, name: str, folder: str) -> str:
    write_atomically(os.path.join(folder, name), json.dumps(profile.chrome_trace()["traceEvents"]))
    return name


class Engine:
    def __init__(
        self,
        model: str | bytes,
        options: SessionOptions,
        choices: list[Choice],
        disabled_optimizers: Collection[str] = (),
        profiler: Profiler | None = None,
    ) -> None:
        """`profiler` is that of an engine which this one replaces."""
        arguments, whole = load_arguments(options, choices, disabled_optimizers), completed(model, options)
        self.session = session = _load(model, whole, options, arguments)
        self.choices = choices
        self.profiler = profiler or Profiler(options)
        self.inputs = {meta.name: meta for meta in (*session.inputs, *session.overridable_initializers)}
        self.outputs = {meta.name: meta for meta in session.outputs}
        self.shared_buffers: weakref.WeakKeyDictionary[OrtValue, refrt.DeviceIoBinding] = weakref.WeakKeyDictionary()
        """The session's binding of each value that a run had as an input and an output."""
        self._has_plugin = any(choice.is_plugin for choice in choices)
        self._fixed_sizes = dict(dimensions_of(options))
        # Arrays for all other inputs go to the session as they are.
        self._special = frozenset(
            name
            for name, meta in self.inputs.items()
            if meta.shape == () or any(size in self._fixed_sizes for size in meta.shape or ())
        )
        self._random = seeded_stream()
        self._recorder = observe(model, whole, session)

    @property
    def is_recording(self) -> bool:
        return self._recorder is not None and self._recorder.wants_more

    def sizes(self, meta: refrt.IoMeta) -> list[int | str | None]:
        """The declared shape, with the sizes that the options fix."""
        return [self._fixed_sizes.get(size, size) if isinstance(size, str) else size for size in meta.shape or ()]

    def set_dynamic_options(self, options: Mapping[str, str]) -> None:
        """As in onnxruntime, a provider that has no such options passes over them."""
        with _errors.as_translated(), contextlib.suppress(UnsupportedError):
            self.session.set_dynamic_options(options)

    def run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        as_tensors: bool = False,
        bindings: Sequence[refrt.DeviceIoBinding] = (),
    ) -> dict[str, Any]:
        if names and not all(map(self.outputs.__contains__, names)):
            unknown, known = listed(name for name in names if name not in self.outputs), listed(self.outputs)
            raise failure(InvalidArgument, f"Invalid output name: {unknown}.\nThe model's outputs are {known}.")
        recorder = self._recorder if self.is_recording else None
        wanted = names if names and recorder is None else None  # A recorded case holds all outputs.
        cancel = None if options is None else token_of(options)
        told = None if options is None else plugin_run_options(options, self._has_plugin)
        outer_stream = None if self._random is None else unseeded_stream.set(self._random)
        try:
            admitted = {
                name: feed if type(feed) is np.ndarray and name not in self._special else self._admit(name, feed)
                for name, feed in feeds.items()
            }
            results = self.session.run(
                admitted,
                wanted,
                bindings=bindings or (),
                cancel=cancel,
                profile=self.profiler.profile,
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
            feed = content_of(feed)
            feed = feed.data if isinstance(feed, Tensor) and isinstance(feed.data, np.ndarray) else feed
        meta = self.inputs.get(name)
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
            if isinstance(declared, str) and self._fixed_sizes.get(declared, size) != size:
                raise InvalidInputError(
                    f"input {quoted(name)} makes {quoted(declared)} {size}, but the session's options fix it at "
                    f"{self._fixed_sizes[declared]}."
                )
        return feed

    def _run_failure(self, error: RefrtError, fed: Collection[str]) -> RefrtError:
        required = (meta.name for meta in self.session.inputs if not meta.type.startswith("optional"))
        if missing := [name for name in required if name not in fed]:
            return _errors.MissingInput(f"Required inputs ({missing}) are missing from input feed ({list(fed)}).")
        if isinstance(error, InvalidInputError | InvalidModelError) and str(error).startswith("node "):
            return failure(_errors.NodeFailure, error)
        return _errors.translated(error)


def _load(
    model: str | bytes, whole: str | bytes | ir.Model, options: SessionOptions, arguments: dict[str, Any]
) -> refrt.InferenceSession:
    destination, context = optimized_destination(options), arguments["ep_context"]
    if destination is None:
        return load(whole, arguments)
    with _errors.as_translated():
        others = [context_path(context, Path(model) if isinstance(model, str) else None)] if context else []
    with saving(model, destination, dimensions_of(options), *others) as path:
        return load(whole, {**arguments, "optimized_model_path": path})
