"""How each engine loads and runs a model. An engine is imported only in the process that times it.

These loaders are not those of `backends`, which set a peer up for accuracy on one thread, and import onnx beside it.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, TypeAlias

from refrt_conformance.environment import refuse_telemetry

_Runner: TypeAlias = Callable[[Mapping[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class Engine:
    kind: str
    """Either "refrt" or one of `PEERS`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `refrt.load`, or of the peer's loader in this module."""
    label: str = ""
    """Tells two engines of one kind apart."""

    @property
    def name(self) -> str:
        return self.label or self.kind


def _refrt(model: str, threads: int, **options: Any) -> _Runner:
    import refrt

    return refrt.load(model, threads=threads, **options).run


def _import_refrt() -> None:
    from refrt.ops.registry import all_operators

    next(all_operators())
    importlib.import_module("refrt.providers.jit")


def _onnxruntime(model: str, threads: int, providers: tuple[str, ...] = ("CPUExecutionProvider",)) -> _Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(model, options, providers=list(providers))
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def _openvino(model: str, threads: int) -> _Runner:
    import openvino

    # Without the hint, OpenVINO computes in bfloat16 wherever the processor can.
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    compiled = openvino.Core().compile_model(model, "CPU", config)
    request, names = compiled.create_infer_request(), [output.any_name for output in compiled.outputs]
    return lambda feeds: dict(zip(names, request.infer(dict(feeds), share_inputs=True).to_tuple(), strict=True))


def _litert(model: str, threads: int, signature: str | None = None) -> _Runner:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=model, num_threads=threads)
    if signature is not None:
        runner = interpreter.get_signature_runner(signature)
        return lambda feeds: dict(runner(**feeds))
    interpreter.allocate_tensors()
    indices = [detail["index"] for detail in interpreter.get_input_details()]
    shapes = [tuple(detail["shape"]) for detail in interpreter.get_input_details()]
    outputs = {detail["name"]: detail["index"] for detail in interpreter.get_output_details()}

    def run(feeds: Mapping[str, Any]) -> dict[str, Any]:
        if (wanted := [value.shape for value in feeds.values()]) != shapes:
            shapes[:] = wanted
            for index, shape in zip(indices, shapes, strict=True):
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
        for index, value in zip(indices, feeds.values(), strict=True):
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

    return run


@dataclass(frozen=True)
class _Kind:
    package: str
    module: str
    formats: tuple[str, ...]
    load: Callable[..., _Runner]
    finish_imports: Callable[[], None] = lambda: None
    """Imports what the engine would otherwise import while it loads a model."""

    def start(self) -> str:
        """Import the engine, and give its version."""
        refuse_telemetry()
        importlib.import_module(self.module)
        self.finish_imports()
        root = sys.modules[self.module.partition(".")[0]]
        return str(getattr(root, "__version__", None) or metadata.version(self.package)).partition("-")[0]


KINDS = {
    "refrt": _Kind("refrt", "refrt.session.builder", ("ONNX", "TFLite"), _refrt, _import_refrt),
    "onnxruntime": _Kind("onnxruntime", "onnxruntime", ("ONNX",), _onnxruntime),
    "openvino": _Kind("openvino", "openvino", ("ONNX", "TFLite"), _openvino),
    "litert": _Kind("ai-edge-litert", "ai_edge_litert.interpreter", ("TFLite",), _litert),
}
PEERS = tuple(kind for kind in KINDS if kind != "refrt")
