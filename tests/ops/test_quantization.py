"""Linear quantization, packed codes and GGUF blocks."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from refrt.ops import gguf
from tests.ops.tensors import assert_exact, f32, i64, refused
from tests.support import node_model, run_op


def test_rounding_comes_before_the_zero_point():
    y = run_op("QuantizeLinear", f32([0.5, 1.5, np.inf, -np.inf, np.nan]), f32(1), np.array(1, np.int8), opset=10)
    assert_exact(y, np.int8([1, 3, 127, -128, -128]))


def test_the_scale_sets_the_precision_of_the_division():
    inputs = f32([2049]), np.array(1, np.float16), np.array(1, np.uint16)
    assert_exact(run_op("QuantizeLinear", *inputs), np.uint16([2049]))
    assert_exact(run_op("QuantizeLinear", *inputs, precision=TensorProto.FLOAT), np.uint16([2050]))


def test_dequantizing_to_half_rounds_once():
    assert_exact(run_op("DequantizeLinear", np.uint16([65535]), np.array(0.5, np.float16)), np.float16([32768]))


def test_the_last_block_may_be_short():
    y = run_op("DequantizeLinear", np.int8([1, 1, 1]), f32([2, 3]), axis=0, block_size=2)
    assert_exact(y, f32([2, 2, 3]))


def test_parameters_that_do_not_fit_are_refused():
    x = np.int8([[1, 2, 3]])
    with refused(r"or \[3\] for axis 1"):
        run_op("DequantizeLinear", x, f32([1, 2]))
    with refused(r"need \[1, 2\]"):
        run_op("DequantizeLinear", x, f32([[1, 2, 3]]), block_size=2)
    with refused("the zero point has shape"):
        run_op("DequantizeLinear", x, f32([1, 2, 3]), np.int8([0]))


def test_bad_codes_are_refused():
    with refused("code 4 is out of range"):
        run_op("Pack", np.uint8([4]), bits=2)
    with refused("group 243 is out of range"):
        run_op("Unpack", np.uint8([243]), i64(5), radix=3, group_size=5)
    with refused("take 2 words"):
        run_op("Unpack", np.uint8([0]), i64(3), bits=3)
    with refused("list of 18 bytes"):
        run_op("DequantizePacked", np.uint8([0]), format="gguf:q4_0", shape=[32])


@pytest.mark.parametrize("name", gguf._FORMATS)
def test_random_gguf_blocks_agree_with_onnx_reference(name, monkeypatch):
    monkeypatch.setattr(gguf, "_BLOCKS_AT_ONCE", 24)
    elements, layout, _ = gguf._FORMATS[name]
    x = np.random.default_rng(0).integers(0, 256, 64 * layout.itemsize, np.uint8)
    attributes = {"format": name, "shape": [32, 2 * elements]}
    model, feeds = node_model("DequantizePacked", [x], opset=29, **attributes)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(run_op("DequantizePacked", x, **attributes), expected, strict=True)
