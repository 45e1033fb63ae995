"""Models that onnxruntime has laid out in blocks of channels, and saved."""

import numpy as np
import onnx
import pytest

import refrt
from refrt.providers.jit.codegen.target import host_targets
from tests.ops.contrib.peer import floats
from tests.ops.tensors import assert_close, f32, refused
from tests.support import parse_model, run_onnxruntime, run_op

NCHWC = "com.microsoft.nchwc"
GRAPH = """g (float[2, 3, 12, 12] x, float[2, 6, 6, 20] last) => (float[N, C, H, W] y, float[N, H, W, D] z) {
    stem = Conv <pads = [1, 1, 1, 1]> (x, w_stem, b)
    opened = Relu(stem)
    pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (opened)
    depthwise = Conv <group = 64, auto_pad = "SAME_UPPER"> (pooled, w_depthwise)
    clipped = Clip(depthwise, low, high)
    grouped = Conv <group = 2, dilations = [2, 2], pads = [2, 2, 2, 2]> (clipped, w_grouped, b)
    residual = Add(grouped, pooled)
    leaky = LeakyRelu <alpha = 0.2> (residual)
    turned = Transpose <perm = [0, 3, 1, 2]> (last)
    other = Conv(turned, w_other)
    mean = GlobalAveragePool(other)
    peak = GlobalMaxPool(other)
    gate = Add(mean, peak)
    gated = Add(leaky, gate)
    joined = Concat <axis = 1> (gated, other)
    smooth = AveragePool <kernel_shape = [2, 2], pads = [0, 0, 1, 1], count_include_pad = 1> (joined)
    large = Resize <%s> (smooth, , scales)
    y = Conv(large, w_head)
    hard = Conv(smooth, w_head)
    swished = HardSigmoid(hard)
    z = Transpose <perm = [0, 2, 3, 1]> (swished)
}"""
WEIGHTS = {
    "w_stem": (64, 3, 3, 3),
    "w_depthwise": (64, 1, 3, 3),
    "w_grouped": (64, 32, 3, 3),
    "b": (64,),
    "w_other": (64, 20, 1, 1),
    "w_head": (10, 128, 1, 1),
}


@pytest.mark.parametrize(
    "resizing",
    [
        'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"',
        'mode = "linear"',
        'mode = "linear", coordinate_transformation_mode = "align_corners"',
    ],
)
def test_a_model_saved_at_the_highest_level_computes_as_the_original(resizing, tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    weights = {name: floats(*shape) / 5 for name, shape in WEIGHTS.items()}
    model = parse_model(GRAPH % resizing, opset=13, low=f32(0), high=f32(1), scales=f32([1, 1, 2, 3]), **weights)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "saved.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    saved = onnx.load(options.optimized_model_filepath)
    blocked = {node.op_type for node in saved.graph.node if node.domain == NCHWC}
    if not blocked:
        pytest.skip("onnxruntime has no blocked kernels for this processor")
    assert len(blocked) == 8
    feeds = {"x": floats(2, 3, 12, 12), "last": floats(2, 6, 6, 20)}
    with pytest.raises(refrt.UnsupportedError, match="CHANNEL_BLOCK"):
        refrt.load(saved, providers=["reference"]).run(feeds)
    monkeypatch.setattr(refrt.limits, "CHANNEL_BLOCK", 16 if {"avx512", "neon"} & set(host_targets()) else 8)
    results = refrt.load(saved, providers=["reference"]).run(feeds).values()
    for actual, expected in zip(results, run_onnxruntime(model, feeds), strict=True):
        assert_close(actual, expected, 1e-4)


def test_blocks_of_another_processor_are_named(monkeypatch):
    monkeypatch.setattr(refrt.limits, "CHANNEL_BLOCK", 16)
    with refused("laid this model out for another processor"):
        run_op("GlobalMaxPool", np.ones((1, 24, 2, 2), np.float32), domain=NCHWC)
