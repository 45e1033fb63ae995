"""Other runtimes as backends: onnx.reference, OpenVINO, LiteRT, and any implementation of `onnx.backend`."""

import functools
import importlib
import os
import sys
import unittest
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from refrt._feeds import interface
from refrt.errors import InvalidInputError, quoted
from refrt.model.tensors import read_tensor
from refrt.values import dtypes
from refrt_conformance.backends.base import (
    Backend,
    Model,
    Prepared,
    Settings,
    Unsupported,
    as_bytes,
    as_path_or_bytes,
    as_proto,
    import_peer,
    is_tflite,
)
from refrt_conformance.case import Feeds
from refrt_conformance.comparison import as_tensor
from refrt_conformance.environment import refuse_telemetry

# OpenVINO's names for the element types that NumPy lacks. They are passed as bytes.
_OPENVINO_TYPES = {
    "bf16": onnx.TensorProto.BFLOAT16,
    "f4e2m1": onnx.TensorProto.FLOAT4E2M1,
    "f8e4m3": onnx.TensorProto.FLOAT8E4M3FN,
    "f8e5m2": onnx.TensorProto.FLOAT8E5M2,
    "f8e8m0": onnx.TensorProto.FLOAT8E8M0,
    "i4": onnx.TensorProto.INT4,
    "u4": onnx.TensorProto.UINT4,
}


class OnnxReference(Backend):
    version = onnx.__version__

    def prepare(self, model: Model, settings: Settings) -> Prepared:
        from onnx.reference import ReferenceEvaluator

        proto = as_proto(model)
        try:
            evaluator = ReferenceEvaluator(proto)
        except RuntimeError as error:
            if "No implementation for operator" in str(error):
                raise Unsupported(str(error)) from error
            raise
        return lambda feeds: list(evaluator.run(None, dict(feeds)))


class OpenVino(Backend):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._openvino = import_peer("openvino", "Install it with: pip install --no-deps openvino")
        self.version = self._openvino.__version__.split("-")[0]
        self._core = self._openvino.Core()

    def prepare(self, model: Model, settings: Settings) -> Prepared:
        try:
            read = self._core.read_model(as_path_or_bytes(model))
            # Left alone, it computes float32 models in bfloat16 where the processor has it.
            compiled = self._core.compile_model(read, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
        except Exception as error:
            if any(mark in str(error).lower() for mark in ("no conversion rule", "unsupported", "not supported")):
                raise Unsupported(str(error)) from error
            raise
        names = {name for port in compiled.inputs for name in port.get_names()}

        request = compiled.create_infer_request()

        def run(feeds: Feeds) -> list[Any]:
            tensors = {name: self._to_openvino(value) for name, value in feeds.items()}
            used = {name: value for name, value in tensors.items() if name in names}
            # An input that passes straight to an output takes that output's name.
            results = request.infer(used if len(used) == len(compiled.inputs) else list(tensors.values()))
            return [_from_openvino(request.get_tensor(port), results[port]) for port in compiled.outputs]

        return run

    def _to_openvino(self, value: Any) -> Any:
        code = dtypes.to_code(value.dtype) if isinstance(value, np.ndarray) else None
        kind = next((name for name, known in _OPENVINO_TYPES.items() if known == code), None)
        if kind is None:
            return value
        tensor = self._openvino.Tensor(getattr(self._openvino.Type, kind), list(value.shape))
        tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(numpy_helper.from_array(value).raw_data, np.uint8)
        return tensor


def _from_openvino(tensor: Any, array: Any) -> Any:
    code = _OPENVINO_TYPES.get(tensor.element_type.get_type_name())
    if code is None:
        return np.array(array)
    return read_tensor(onnx.TensorProto(data_type=code, dims=list(tensor.shape), raw_data=tensor.data.tobytes()))


class LiteRt(Backend):
    """It reads only .tflite files. Inputs go by the names that refrt gives them."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        remedy = "Install it with: pip install ai-edge-litert"
        self.version = import_peer("ai_edge_litert", remedy).__version__
        self._litert = import_peer("ai_edge_litert.interpreter", remedy)

    def optimizers(self, model: Model) -> list[str]:
        return ["XNNPACK"]

    def prepare(self, model: Model, settings: Settings) -> Prepared:
        if not is_tflite(model):
            raise Unsupported("LiteRT runs only TFLite models")
        kernels = self._litert.OpResolverType
        plain = settings.disabled or not settings.optimize
        interpreter = self._litert.Interpreter(
            model_content=as_bytes(model),
            experimental_op_resolver_type=kernels.BUILTIN_WITHOUT_DEFAULT_DELEGATES if plain else kernels.AUTO,
        )
        names = [meta.name for meta in interface(model)[0]]
        return lambda feeds: _run_litert(interpreter, [feeds[name] for name in names])


def _run_litert(interpreter: Any, inputs: list[Any]) -> list[Any]:
    """The main subgraph. Like refrt, it counts a tensor that is listed twice as one."""
    shapes = {detail["index"]: tuple(detail["shape"]) for detail in interpreter.get_input_details()}
    fed = dict(zip(shapes, inputs, strict=True))
    for index, array in fed.items():
        if shapes[index] != array.shape:
            interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in fed.items():
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    outputs = dict.fromkeys(detail["index"] for detail in interpreter.get_output_details())
    return [interpreter.get_tensor(index) for index in outputs]


class StandardBackend(Backend):
    """`module:attribute` names a class or module with `prepare(model, device)`; `module:` is the module itself."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        module, _, attribute = name.partition(":")
        refuse_telemetry()
        sys.path.append(os.getcwd())
        try:
            found = importlib.import_module(module)
            self._backend = functools.reduce(getattr, filter(None, attribute.split(".")), found)
        except Exception as error:
            raise InvalidInputError(
                f"the backend {quoted(name)} cannot be imported: {type(error).__name__}: {error}\n"
                "Write module:attribute, for a module that is installed or lies in the current folder."
            ) from error
        if not callable(getattr(self._backend, "prepare", None)):
            raise InvalidInputError(f"{quoted(name)} has no `prepare`, so it is no onnx.backend.")
        self.version = str(getattr(sys.modules[module.partition(".")[0]], "__version__", ""))
        supports = getattr(self._backend, "supports_device", None)
        self._device = "CUDA" if supports and not supports("CPU") and supports("CUDA") else "CPU"

    def prepare(self, model: Model, settings: Settings) -> Prepared:
        proto = as_proto(model)
        try:
            if hasattr(self._backend, "is_compatible") and not self._backend.is_compatible(proto):
                raise Unsupported("the backend says that the model is not compatible")
            prepared = self._backend.prepare(proto, self._device)
        except unittest.SkipTest as error:  # onnx's BackendIsNotSupposedToImplementIt is one.
            raise Unsupported(str(error)) from error
        order = [value.name for value in proto.graph.input]
        return lambda feeds: [_as_numpy(y) for y in prepared.run([feeds[name] for name in order if name in feeds])]


def _as_numpy(value: Any) -> Any:
    """A backend's own kind of tensor would not survive the journey out of its process."""
    if isinstance(value, list | tuple):
        return [_as_numpy(item) for item in value]
    if isinstance(value, Mapping):
        return {key: item if isinstance(item, float) else _as_numpy(item) for key, item in value.items()}
    return None if value is None else as_tensor(value)
