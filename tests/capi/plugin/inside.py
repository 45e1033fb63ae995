"""Sessions of the real onnxruntime that have refrt's plugin."""

import contextlib
import gc

import numpy as np
import onnx
import onnxruntime as ort

from tests.support import run_onnxruntime

CPU, GPU = "RefrtExecutionProvider", "RefrtCudaExecutionProvider"


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@contextlib.contextmanager
def registered(library):
    ort.register_execution_provider_library("refrt", str(library))
    try:
        yield
    finally:
        gc.collect()
        ort.unregister_execution_provider_library("refrt")


def devices(name):
    return [device for device in ort.get_ep_devices() if device.ep_name == name]


def session_of(model, provider=CPU, *, entries=(), intra_op=1, log=4, index=0, **options):
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = intra_op, log
    for key, value in {"session.record_ep_graph_assignment_info": "1", **dict(entries)}.items():
        settings.add_session_config_entry(key, value)
    settings.add_provider_for_devices([devices(provider)[index]], options)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, settings, enable_fallback=False)


def partitions(session):
    """The operators of each partition that the plugin runs."""
    parts = session.get_provider_graph_assignment_info()
    return sorted(sorted(node.op_type for node in part.get_nodes()) for part in parts if part.ep_name in (CPU, GPU))


def assert_like_onnxruntime(session, model, feeds, tolerance=1e-4):
    for ours, theirs in zip(session.run(None, feeds), run_onnxruntime(model, feeds), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
