import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refrt
from refrt.model import native
from tests.support import parse_model


def inferred_size(size):
    model = native.infer_shapes(parse_model(f"g (float[{size}] x) => (y) {{ y = Neg(x) }}"))
    return model.graph.output[0].type.tensor_type.shape.dim[0].dim_value


def test_a_text_nested_without_end_is_only_an_error():
    text = f"<ir_version: 10> g ({'seq(' * 300_000}float{')' * 300_000} x) => (x) {{}}"
    with pytest.raises(refrt.InvalidModelError, match="onnxtxt"):
        refrt.load(text.encode())
    assert inferred_size(3) == 3


def test_a_model_that_exhausts_inference_keeps_its_declarations():
    model = parse_model(f"g (int64[{1 << 40}] shape, float[2] x) => (y, z) {{ y = ConstantOfShape(shape) z = Neg(x) }}")
    assert [meta.dtype for meta in refrt.load(model).outputs] == [np.float32] * 2


def test_strict_inference_says_what_does_not_fit():
    model = parse_model("g (float[2] a, float[3] b) => (y) { y = Add(a, b) }")
    assert not native.infer_shapes(model).graph.output[0].type.tensor_type.HasField("shape")
    with pytest.raises(native.NativeError, match="Incompatible dimensions"):
        native.infer_shapes(model, strict=True)


def test_a_helper_that_has_died_is_replaced():
    inferred_size(1)
    process = native._helper._process
    process.kill()
    process.wait()
    assert inferred_size(2) == 2


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(inferred_size, range(1, 40))) == list(range(1, 40))


@pytest.mark.parametrize("executable", ["", "/no/such/python"])
def test_without_an_interpreter_the_work_is_done_in_place_only_on_request(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    monkeypatch.setattr(native, "_helper", native._Helper())
    for job in (lambda: inferred_size(5), lambda: refrt.load(b"<ir_version: 10> g (float x) => (x) {}")):
        with pytest.raises(refrt.UnsupportedError, match="CONFINE_ONNX = False"):
            job()
    monkeypatch.setattr(refrt.limits, "CONFINE_ONNX", False)
    assert inferred_size(5) == 5
