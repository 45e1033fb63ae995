"""onnxruntime as a backend, with the element types that its Python API cannot pass, and its optimizers by name."""

import contextlib
import ctypes
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from refrt.errors import ProviderError
from refrt.model.tensors import read_tensor
from refrt.values import dtypes
from refrt_conformance.backends.base import (
    Backend,
    Declined,
    Model,
    Prepared,
    Settings,
    Unsupported,
    as_path_or_bytes,
    import_peer,
)
from refrt_conformance.case import Feeds

_BEYOND_NUMPY = frozenset(dtype for dtype in dtypes.ALL if dtype.type.__module__ != "numpy")
_BEYOND_NUMPY_NAME = re.compile(r"bfloat16|float[468]e|int[24]\)", re.IGNORECASE)
_REFUSAL = re.compile(
    r"NOT_IMPLEMENTED|Unsupported model IR version|is under development|is not a registered function/op"
    r"|not currently registered or supported|No Op registered for|No opset import for domain"
)
# onnxruntime logs the name of each transformer, but not those of the rewrite rules that it bundles into two of them.
_RULES = (
    *("CastChainElimination", "CastElimination", "ClipQuantRewrite", "ConvAddFusion", "ConvBNFusion", "ConvMulFusion"),
    *("DivMulFusion", "EliminateDropout", "EliminateIdentity", "EliminateSlice", "ExpandElimination", "FuseReluClip"),
    *("GemmSumFusion", "GemmTransposeFusion", "LabelEncoderFusion", "MatMul_BatchNormalization_Fusion"),
    *("NoopElimination", "NotWhereFusion", "Pad_Fusion", "PreShapeNodeElimination", "ReluQuantRewrite"),
    "UnsqueezeElimination",
)
_TRANSFORMER = re.compile(r"(?:GraphTransformer|Applying graph transformer) (\S+) (?:modified|on step)")
_VERBOSE, _FATAL = 0, 4


class OnnxRuntime(Backend):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._ort = import_peer("onnxruntime", 'Install it with: pip install "refrt[oracle]"')
        self.version = self._ort.__version__
        self._on_cuda = name.endswith(":cuda")
        self._provider = "CUDAExecutionProvider" if self._on_cuda else "CPUExecutionProvider"
        if self._on_cuda:
            self._check_cuda()

    def _check_cuda(self) -> None:
        if self._provider in self._ort.get_available_providers():
            self._ort.preload_dlls()
            session = self._session(_constant_model(np.zeros(1)), Settings(fallback=True))
            if self._provider in session.get_providers():
                return
        raise ProviderError("onnxruntime cannot start its CUDA provider.\nInstall onnxruntime-gpu, and check the GPU.")

    def _session(self, model: Model, settings: Settings, log_level: int = _FATAL) -> Any:
        options = self._ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = log_level, 1
        if not settings.optimize:
            options.graph_optimization_level = self._ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self._on_cuda and not settings.fallback:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        # TF32 keeps 10 bits of a float32 product, which is a licence that no model gives.
        provider = (self._provider, {"use_tf32": "0"}) if self._on_cuda else self._provider
        return self._ort.InferenceSession(
            as_path_or_bytes(model),
            options,
            [provider],
            disabled_optimizers=set(settings.disabled),
            enable_fallback=False,
        )

    def check_placement(self, session: Any, fallback: bool) -> None:
        """Raises Declined if another provider has nodes. onnxruntime itself refuses such a session on CUDA."""

    def prepare(self, model: Model, settings: Settings) -> Prepared:
        with _refusals():
            session = self._session(model, settings)
        self.check_placement(session, settings.fallback)
        kinds = [value.type for value in (*session.get_inputs(), *session.get_outputs())]
        raw = any(_BEYOND_NUMPY_NAME.search(kind) for kind in kinds)
        if raw and not all(kind.startswith("tensor(") for kind in kinds):
            raise Unsupported("onnxruntime's Python API cannot pass this type beside a sequence or an optional")

        def run(feeds: Feeds) -> list[Any]:
            with _refusals():
                if not raw:
                    return list(session.run(None, {name: _with_python_scalars(value) for name, value in feeds.items()}))
                values = session.run_with_ort_values(None, {name: self._to_ort(x) for name, x in feeds.items()})
                return [_from_ort(value) for value in values]

        return run

    def _to_ort(self, array: Any) -> Any:
        if array.dtype == dtypes.STRING:  # No constructor takes strings, but a model can return them.
            session = self._session(_constant_model(array), Settings(fallback=True))
            return session.run_with_ort_values(None, {})[0]
        value = self._ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), dtypes.to_code(array.dtype))
        packed = numpy_helper.from_array(array).raw_data
        if size := min(len(packed), value.tensor_size_in_bytes()):
            ctypes.memmove(value.data_ptr(), packed, size)
        return value

    def optimizers(self, model: Model) -> list[str]:
        names: dict[str, None] = {}
        while True:  # An optimizer that fails hides those after it, until it is switched off.
            with _native_log() as log, contextlib.suppress(Exception):
                try:
                    self._session(model, Settings(disabled=frozenset([*names, *_RULES]), fallback=True), _VERBOSE)
                finally:
                    log.seek(0)
                    logged = _TRANSFORMER.findall(log.read().decode(errors="replace"))
            if names.keys() >= set(logged):
                return [*(name for name in names if "RuleBased" not in name), *_RULES]
            names |= dict.fromkeys(logged)


def _with_python_scalars(value: Any) -> Any:
    return {key: np.asarray(item).item() for key, item in value.items()} if isinstance(value, dict) else value


def _from_ort(value: Any) -> Any:
    if dtypes.from_code(value.element_type()) not in _BEYOND_NUMPY:
        return np.array(value.numpy())
    size = value.tensor_size_in_bytes()
    raw = ctypes.string_at(value.data_ptr(), size) if size else b""
    return read_tensor(onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw))


def _constant_model(array: Any) -> onnx.ModelProto:
    tensor = numpy_helper.from_array(array, "constant")
    output = helper.make_tensor_value_info("y", tensor.data_type, array.shape)
    graph = helper.make_graph([helper.make_node("Identity", ["constant"], ["y"])], "constant", [], [output], [tensor])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "fallback to CPU EP has been explicitly disabled" in str(error):
            raise Declined("a node runs on the CPU provider") from error
        if _REFUSAL.search(str(error)):
            raise Unsupported(str(error)) from error
        raise


@contextlib.contextmanager
def _native_log() -> Iterator[BinaryIO]:
    """What native code writes to standard error within a block."""
    before = os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            yield file
        finally:
            os.dup2(before, 2)
            os.close(before)
