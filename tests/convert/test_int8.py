"""Conversion to int8, with onnxruntime's quantizer."""

import logging

import numpy as np
import onnx
import pytest

from refrt_conformance.convert.conversion import convert, nodes_to_keep
from tests.convert.models import LOWEST, converted, error, kept, layers, model, normal, weight

quantization = pytest.importorskip("onnxruntime.quantization")
X = {"x": normal(64, 16)}


def with_outlier():
    """One channel of `wide` is a thousand times the others, and the next product ignores it."""
    spread, gather = weight(2), weight(3)
    spread[:, 0] *= 1000
    gather[0] = 0
    body = "a = MatMul(x, w)  wide = MatMul(a, spread)  b = MatMul(wide, gather)  y = MatMul(b, w)"
    return model(body, w=weight(1), spread=spread, gather=gather)


def test_a_harmless_model_is_quantized_throughout_and_quietly(capfd, caplog):
    handlers = list(logging.getLogger().handlers)
    result, written = converted(layers(2), {"h0": normal(64, 16)}, to="int8", tolerance=0.05)
    assert (result.kept, result.narrow_share) == ([], 1)
    assert {t.data_type for t in written.graph.initializer if len(t.dims) == 2} == {onnx.TensorProto.INT8}
    assert (capfd.readouterr().err, logging.getLogger().handlers) == ("", handlers)


def test_the_product_that_reads_an_outlier_stays_float():
    result, _ = converted(with_outlier(), X, to="int8", tolerance=0.05)
    assert (kept(result), result.narrow_share) == ({"b"}, 0.75)


def test_a_residual_connection_is_not_rounded_with_the_product_beside_it():
    original = model("h = MatMul(x, w)  y = Add(x, h)", w=weight(1) / 50)
    result, _ = converted(original, X, to="int8", tolerance=0.001)
    assert (kept(result), result.narrow_share) == ({"y"}, 1)


@pytest.mark.parametrize(("lowest", "diagonal"), [(LOWEST, 0), (-np.inf, 0), (-np.inf, 16)])
def test_a_mask_is_not_quantized_even_if_the_data_never_uses_it(lowest, diagonal):
    body = """scores = MatMul(x, w)  on = Greater(mask, half)  masked = Where(on, scores, lowest)
              weights = Softmax(masked)  y = MatMul(weights, w)"""
    signature = "(float[N, 16] x, float[N, 16] mask) => (float[N, 16] y)"
    original = model(body, signature, w=weight(1), half=0.5, lowest=lowest)
    result, _ = converted(
        original, X | {"mask": np.tril(np.ones((64, 16), np.float32), diagonal)}, to="int8", tolerance=0.05
    )
    assert (kept(result), result.narrow_share) == ({"masked", "weights"}, 1)


@pytest.mark.parametrize("opset", [7, 11])
def test_an_old_file_without_names_is_raised_to_an_opset_with_channel_scales(opset):
    signature = "(float[N, 16] x, float[16, 16] w) => (float[N, 16] y)"
    original = model(
        "h = MatMul(x, w)  d, mask = Dropout(h)  y = Softmax(d)", signature, opset=opset, ir=3, named=False, w=weight(1)
    )
    result, written = converted(original, X, to="int8", tolerance=0.05)
    assert (result.narrow_share, written.opset_import[0].version) == (1, 13)


def test_a_default_can_still_be_replaced():
    signature = "(float[N, 16] x, float[16, 16] v) => (float[N, 16] y)"
    original = model("h = MatMul(x, w)  y = MatMul(h, v)", signature, w=weight(1), v=weight(2))
    _, written = converted(original, X, to="int8", tolerance=0.05)
    assert error(original, written, X | {"v": weight(3)}) < 0.05


def test_held_out_data_does_not_calibrate_until_it_fails():
    result, _ = converted(layers(2), {"h0": normal(64, 16)}, {"h0": normal(64, 16) * 2}, to="int8", tolerance=0.08)
    assert (result.joined, result.kept) == ([1], [])


def test_a_model_without_a_product_in_int8_is_no_success():
    result = convert(layers(2), [{"h0": normal(64, 16)}], "int8", 0.004)
    assert (result.is_met, result.error > 0.004, result.narrow_share > 0) == (False, True, True)


def test_the_advice_mends_what_the_quantizer_makes(tmp_path):
    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.rest = iter([X])

        def get_next(self):
            return next(self.rest, None)

    def quantized(excluded):
        quantization.quantize_static(with_outlier(), tmp_path / "int8.onnx", Reader(), nodes_to_exclude=excluded)
        return error(with_outlier(), tmp_path / "int8.onnx", X)

    advice = nodes_to_keep(with_outlier(), [X], "int8", 0.05)
    assert quantized(advice.nodes) == pytest.approx(advice.error, rel=1e-3)
    assert advice.error <= 0.05 < quantized([])
