"""How each kind of engine loads and runs a model.

These loaders are not those of `backends`, which set a peer up for accuracy on one thread, and need today's refrt.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Runner: TypeAlias = Callable[[Mapping[str, Any]], dict[str, Any]]

_TAKES_NOTHING = "takes no node of this model, so its time would be another provider's"


def refrt(model: str, threads: int, must_use: str | None = None, **options: Any) -> Runner:
    from refrt import load

    session = load(model, threads=threads, **options)
    if must_use and all(placement.provider != session.providers[0] for placement in session.placements):
        raise RuntimeError(f"{must_use} {_TAKES_NOTHING}")
    return session.run


def onnxruntime(model: str, threads: int, providers: tuple[str, ...] = ("CPUExecutionProvider",)) -> Runner:
    import onnxruntime as ort

    if "CUDAExecutionProvider" in providers and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    session = ort.InferenceSession(model, _ort_options(threads), providers=list(providers))
    if providers[0] not in session.get_providers():
        raise RuntimeError(f"{providers[0]} does not start, so its time would be another provider's")
    return _ort_runner(session)


def onnxruntime_plugin(
    model: str, threads: int, path: str, name: str, numbers: list[int], options: dict[str, str], entries: dict[str, str]
) -> Runner:
    import onnxruntime as ort

    ort.register_execution_provider_library(name, path)
    offered = [device for device in ort.get_ep_devices() if device.ep_metadata.get("library_path") == path]
    if max(numbers) >= len(offered):
        raise RuntimeError(f"the plugin has no device {max(numbers)}: it offers {len(offered)}, counted from 0")
    settings = _ort_options(threads)
    for key, value in {**entries, "session.record_ep_graph_assignment_info": "1"}.items():
        settings.add_session_config_entry(key, value)
    settings.add_provider_for_devices([offered[number] for number in numbers], options)
    session = ort.InferenceSession(model, settings, enable_fallback=False)
    if all(part.ep_name != offered[numbers[0]].ep_name for part in session.get_provider_graph_assignment_info()):
        raise RuntimeError(f"the plugin {_TAKES_NOTHING}")
    return _ort_runner(session)


def _ort_options(threads: int) -> Any:
    options = sys.modules["onnxruntime"].SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return options


def _ort_runner(session: Any) -> Runner:
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def openvino(model: str, threads: int) -> Runner:
    from openvino import Core

    # Without the hint, OpenVINO computes in bfloat16 wherever the processor can.
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    compiled = Core().compile_model(model, "CPU", config)
    request, names = compiled.create_infer_request(), [output.any_name for output in compiled.outputs]
    return lambda feeds: dict(zip(names, request.infer(dict(feeds), share_inputs=True).to_tuple(), strict=True))


def litert(model: str, threads: int, signature: str | None = None) -> Runner:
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


def onnx_reference(model: str, threads: int) -> Runner:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)
    return lambda feeds: dict(zip(evaluator.output_names, evaluator.run(None, dict(feeds)), strict=True))


def standard(model: str, threads: int, module: str, attribute: str) -> Runner:
    """An `onnx.backend`. That interface has no word for threads."""
    import onnx

    backend: Any = functools.reduce(getattr, filter(None, attribute.split(".")), sys.modules[module])
    supports = getattr(backend, "supports_device", None)
    proto = onnx.load(model)
    prepared = backend.prepare(proto, "CUDA" if supports and not supports("CPU") and supports("CUDA") else "CPU")
    inputs, outputs = ([value.name for value in values] for values in (proto.graph.input, proto.graph.output))
    return lambda feeds: dict(
        zip(outputs, prepared.run([feeds[name] for name in inputs if name in feeds]), strict=True)
    )
