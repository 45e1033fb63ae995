"""One program runs on onnxruntime and on refrt.compat. The plugin gets the same calls, but for `DIFFERENCES`."""

import gc
import re
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import refrt.compat
from tests.capi.plugins import W, X
from tests.support import parse_model

IMAGE = np.arange(48, dtype=np.float32).reshape(2, 3, 4, 2) % 7 - 3
CONTRIB = """a = com.microsoft.QuickGelu(x) n = SimplifiedLayerNormalization(a, w)
    s = com.microsoft.SkipLayerNormalization(n, n, w) y = Add(s, w)"""
SCENES = {
    "one partition": ("sample", "a = Add(x, w) y = Relu(a)", X),
    "a kernel between partitions": ("sample", "a = Add(x, w) n = Neg(a) y = Mul(n, a)", X),
    "the host in the middle": ("sample", "a = Add(x, w) s = Softmax(a) y = Mul(s, w)", X),
    "an empty tensor": ("sample", "a = Relu(x) y = Neg(a)", X[:0]),
    "onnxruntime's own operators": ("sample", CONTRIB, X),
    "a shared dequantizer": ("sample", "d = DequantizeLinear(q, t) a = Add(x, d) y = Mul(a, d)", X),
    "channels last": ("features", "p = GlobalMaxPool(x) y = Mul(p, p)", IMAGE),
    "an empty tensor on the host": ("features", "a = Mul(x, x) y = Mul(a, x)", X[:0]),
    "a packed weight": ("features", "y = Mul(x, k)", X),
}


def without_shared_memory(log):
    """onnxruntime makes a library's own allocator and transfer when it is registered, and refrt on first use."""
    return re.sub(r"(?s)(?<=GetSupportedDevices\n).*?(?=OrtEpFactory.CreateEp)|(?<=ReleaseEp\n).*", "", log)


def without_the_means_of_copying(log):
    """Between nodes, onnxruntime copies with the plugin's Memcpy kernels, and refrt with its data transfer."""
    kernels = len(re.findall("OrtKernelCreateFunc Memcpy", log))
    log = re.sub(r"OrtKernelCreateFunc Memcpy\w+\n", "", log).replace("OrtKernelImpl.Release\n", "", kernels)
    log = re.sub(r"OrtKernelImpl.Compute (\S+) -> 1", r"Copy \1", log) if kernels else log
    return re.sub(r"OrtDataTransferImpl.CopyTensors (\S+) \S+ on a stream", r"Copy \1", log)


def without_the_order_of_making_and_releasing(log):
    """Kernels are made in the order in which they run. refrt releases all that was made last first."""
    return re.sub(
        r"(?m)(^(OrtKernelCreateFunc|\w+\.Release(?!Ep)).*\n)+", lambda m: "".join(sorted(m[0].splitlines(True))), log
    )


def without_empty_blocks(log):
    """On a stream, onnxruntime asks the plugin for a block of no bytes. refrt copies NULL to NULL."""
    return re.sub(r"(@SampleMemory|Copy \S+@Cpu)\(NULL\)", r"\1", log)


DIFFERENCES = (
    without_shared_memory,
    without_the_means_of_copying,
    without_the_order_of_making_and_releasing,
    without_empty_blocks,
)


def log_of(ort, library, body, x, path, monkeypatch):
    monkeypatch.setenv("SAMPLE_EP_CALLS", str(path))
    constants = {"w": W, "k": X, "q": np.int8([1, 2, 3]), "t": np.float32(0.5)}
    constants = {name: value for name, value in constants.items() if re.search(rf"[( ]{name}[,)]", body)}
    graph = f"g (float{list(x.shape)} x) => (float[{', '.join('?' * x.ndim)}] y) {{ {body} }}"
    model = parse_model(graph, imports='"com.microsoft": 1', **constants)
    ort.register_execution_provider_library("logged", str(shutil.copy(library, path.with_suffix(".so"))))
    try:
        options, run = ort.SessionOptions(), ort.RunOptions()
        options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
        devices = [d for d in ort.get_ep_devices() if d.ep_metadata.get("library_path") == str(path.with_suffix(".so"))]
        options.add_provider_for_devices(devices[:1], {"delay_us": "0"})
        session = ort.InferenceSession(model.SerializeToString(), options)
        results = session.run(None, {"x": x})
        session.set_ep_dynamic_options({"gain": "2"})
        run.logid = "second"
        run.add_run_config_entry("sample.note", "hello")
        results += session.run(None, {"x": x + 1}, run)
        del session, options, devices
        gc.collect()
    finally:
        ort.unregister_execution_provider_library("logged")
    return results, path.read_text()


@pytest.mark.parametrize("scene", SCENES)
def test_both_hosts_make_the_same_calls(library, features, scene, tmp_path, monkeypatch):
    plugin, body, x = SCENES[scene]
    chosen, onnxruntime = {"sample": library, "features": features}[plugin], pytest.importorskip("onnxruntime")
    expected, theirs = log_of(onnxruntime, chosen, body, x, tmp_path / "theirs.txt", monkeypatch)
    results, ours = log_of(refrt.compat, chosen, body, x, tmp_path / "ours.txt", monkeypatch)
    assert_allclose(results, expected, rtol=1e-5, atol=1e-6)
    assert "Compute" in theirs
    for evened in DIFFERENCES:
        ours, theirs = evened(ours), evened(theirs)
    assert ours.splitlines() == theirs.splitlines()
