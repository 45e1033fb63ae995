"""`ModelCompiler`: writes a model in which what plugins compile is EPContext nodes, and the rest stays ONNX."""

import contextlib
import enum
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx_ir as ir

import refrt
from refrt.compat._errors import Fail, InvalidArgument, InvalidGraph, UnsupportedModel, as_failure, failure, refusal
from refrt.compat._loading import load, open_source, path_or_bytes_of
from refrt.compat._options import GraphOptimizationLevel, SessionOptions, dimensions_of, providers_of
from refrt.compat._providers import choose
from refrt.compat._saving import Destination, saving, with_sizes
from refrt.compat._translation import compile_arguments
from refrt.compat._weights import completed
from refrt.errors import quoted
from refrt.session.ep_context.writer import side_files


class OrtCompileApiFlags(enum.IntFlag):
    """Cases that a `ModelCompiler` should treat as errors. Combine them with `|`."""

    NONE = 0
    ERROR_IF_NO_NODES_COMPILED = 1
    ERROR_IF_OUTPUT_FILE_EXISTS = 2


class ModelCompiler:
    """Saves a model with the partitions that its plugins have compiled, as EPContext nodes.

    Where no plugin compiles a node, the result is the model as `graph_optimization_level` leaves it.
    """

    def __init__(
        self,
        sess_options: SessionOptions,
        input_model_path_or_bytes: str | bytes | os.PathLike[str],
        embed_compiled_data_into_model: bool = False,
        external_initializers_file_path: str | os.PathLike[str] | None = None,
        external_initializers_size_threshold: int = 1024,
        flags: int = OrtCompileApiFlags.NONE,
        graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_DISABLE_ALL,
        get_initializer_location_func: object = None,
    ) -> None:
        if not isinstance(sess_options, SessionOptions):
            raise TypeError(f"sess_options is a SessionOptions, not {type(sess_options).__name__}.")
        if get_initializer_location_func is not None:
            raise refusal("get_initializer_location_func", "Use external_initializers_file_path.")
        self._model = path_or_bytes_of(input_model_path_or_bytes)
        if not self._model:
            raise ValueError("the model to compile is empty.")
        choices = choose(None, None, providers_of(sess_options))
        self._has_plugin = any(choice.is_plugin for choice in choices)
        self._arguments = compile_arguments(sess_options, choices, GraphOptimizationLevel(graph_optimization_level))
        self._whole = completed(self._model, sess_options)
        self._dimensions = dict(dimensions_of(sess_options))
        self._embed = bool(embed_compiled_data_into_model)
        self._weights_file = external_initializers_file_path or None
        self._threshold = external_initializers_size_threshold
        self._flags = OrtCompileApiFlags(flags)

    def compile_to_file(self, output_model_path: str | os.PathLike[str] | None = None) -> None:
        """Write the compiled model, by default to `<model>_ctx.onnx` beside the original."""
        target = Path(output_model_path or self._default_target()).absolute()
        if OrtCompileApiFlags.ERROR_IF_OUTPUT_FILE_EXISTS in self._flags and target.exists():
            raise failure(Fail, f"{quoted(target)} exists already.\nRemove it, or choose another file.")
        binaries = [side_files(target)] if self._has_plugin and not self._embed else []
        with saving(self._model, Destination(target, self._weights_file, self._threshold), {}, *binaries) as path:
            self._compile(path)

    def compile_to_bytes(self) -> bytes:
        """The compiled model. It must need no files beside it."""
        if self._weights_file is not None:
            raise refusal("external initializers for a model in memory", "Use compile_to_file.")
        with tempfile.TemporaryDirectory(prefix="refrt-compile-") as folder:
            target = Path(folder, "model_ctx.onnx")
            self._compile(target)
            if len(os.listdir(folder)) > 1:
                remedy = "Set embed_compiled_data_into_model=True, or use compile_to_file."
                raise refusal("files beside a model in memory", remedy)
            return target.read_bytes()

    def compile_to_stream(self, write_function: Callable[[bytes], object]) -> None:
        """Pass the result of `compile_to_bytes` to `write_function`."""
        write_function(self.compile_to_bytes())

    def _default_target(self) -> Path:
        if isinstance(self._model, bytes):
            raise failure(InvalidArgument, "a model in memory has no default name.\nGive output_model_path.")
        return Path(self._model).with_name(f"{Path(self._model).stem}_ctx.onnx")

    def _compile(self, target: Path) -> None:
        model = _with_sizes(self._whole, self._dimensions) if self._dimensions else self._whole
        if self._has_plugin:
            config = refrt.EpContextDumpConfig(True, target, int(self._embed))
            # Either no plugin saves a partition, or nothing runs some node. The second load fails for that again.
            with contextlib.suppress(UnsupportedModel):
                load(model, {**self._arguments, "ep_context": config}).close()
                return
        with contextlib.closing(load(model, self._arguments)) as session:
            if OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED in self._flags:
                raise failure(Fail, "no provider compiled a node.\nAdd a plugin that writes EPContext nodes.")
            with as_failure(Fail):
                session.save_optimized_model(target)


def _with_sizes(model: str | bytes | ir.Model, dimensions: Mapping[str, int]) -> ir.Model:
    """The model with these named dimensions fixed, as many compilers need them."""
    if isinstance(model, ir.Model):
        return with_sizes(model, dimensions)
    source = open_source(model)
    with as_failure(InvalidGraph):
        return with_sizes(source.build(), dimensions)
