import itertools

import numpy as np
import pytest

from refrt.providers.jit.codegen.target import host_targets
from refrt.providers.jit.kernels.micro import Micro
from tests.providers.jit.twins import check, check_node, kernels_run, machine_of, random
from tests.support import parse_model

EVERY_TARGET = list(host_targets())
TYPES = list(itertools.product([np.uint8, np.int8], repeat=2))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_quantization_rounds_to_even_and_saturates(dtype):
    x = np.concatenate([np.arange(-20, 21) / 4, [1e9, -1e9, np.inf, np.nan]]).astype(np.float32).reshape(3, 15)
    scales, zeros = np.float32([0.5, 0.1, 3]), random(3, dtype=dtype)
    check_node("QuantizeLinear", x, scales, zeros, axis=0)
    check_node("DequantizeLinear", random(3, 15, dtype=dtype), scales, zeros, axis=0)


@pytest.mark.parametrize("x", [random(3, 37), abs(random(5)), np.zeros((2, 2), np.float32)])
def test_dynamic_quantization(x):
    check_node("DynamicQuantizeLinear", x, outputs=3, tolerance=0)


@pytest.mark.parametrize(("left", "right"), TYPES)
@pytest.mark.parametrize("symmetric", [True, False])
def test_integer_products_are_exact(left, right, symmetric):
    b_zero = np.full(21, 128 if right is np.uint8 else 0, right) if symmetric else random(21, dtype=right)
    inputs = random(2, 7, 131, dtype=left), random(131, 21, dtype=right), random(dtype=left), b_zero
    check_node("MatMulInteger", *inputs, constant=[1, 3], targets=EVERY_TARGET)


def test_extreme_bytes_do_not_saturate():
    a, b = np.full((3, 1024), 255, np.uint8), np.full((1024, 16), -128, np.int8)
    check_node("MatMulInteger", a, b, constant=[1], targets=EVERY_TARGET)


@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.uint8), (np.int8, np.int8)])
@pytest.mark.parametrize(
    ("filters", "attributes"),
    [
        ((19, 3, 3, 3), {"strides": [2, 2], "pads": [1, 0, 1, 1]}),
        ((5, 18, 1, 1), {}),
        ((19, 1, 3, 3), {"group": 19, "pads": [1, 1, 1, 1]}),
    ],
)
def test_quantized_convolutions(left, right, filters, attributes):
    x, count = random(2, filters[1] * attributes.get("group", 1), 7, 9, dtype=left), filters[0]
    w_zero = random(count, dtype=right) if right is np.uint8 else np.zeros(count, right)
    scales = np.float32(0.02), abs(random(count)) / 100, np.float32(0.11)
    inputs = [x, scales[0], left(7), random(*filters, dtype=right), scales[1], w_zero, scales[2], left(3)]
    inputs.append(random(count, dtype=np.int32))
    check_node("QLinearConv", *inputs, constant=range(1, 9), targets=EVERY_TARGET, **attributes)


def test_quantized_matrix_product():
    inputs = [random(5, 37, dtype=np.int8), np.float32(0.03), np.int8(-4), random(37, 19, dtype=np.int8)]
    inputs += [abs(random(19)) / 50, np.zeros(19, np.int8), np.float32(0.3), np.int8(5)]
    check_node("QLinearMatMul", *inputs, constant=range(1, 8), targets=EVERY_TARGET)


@pytest.mark.parametrize(
    ("a", "a_scale", "b", "b_scale"),
    [
        ((5, 9), (5,), (9,), ()),
        ((2, 5, 9), (2, 5, 1), (9,), ()),
        ((9,), (), (9, 4), (1, 4)),
        ((9,), (), (3, 9, 4), (3, 1, 4)),
    ],
)
def test_scales_for_rows_or_columns_follow_a_product_with_a_vector(a, a_scale, b, b_scale):
    inputs = [random(*a, dtype=np.uint8), abs(random(*a_scale)) / 50, np.uint8(120)]
    inputs += [random(*b, dtype=np.int8), abs(random(*b_scale)) / 50, np.int8(3), np.float32(0.1), np.int8(0)]
    check_node("QLinearMatMul", *inputs, targets=EVERY_TARGET[:1])


def test_dequantized_weights_are_packed_once_and_not_in_each_run():
    graph = "g (float[n, 20] x) => (y) { w = DequantizeLinear(levels, scale)  y = MatMul(x, w) }"
    model, feeds = parse_model(graph, levels=random(20, 9, dtype=np.int8), scale=abs(random(9))), {"x": random(3, 20)}
    assert kernels_run(check(model, feeds), feeds) == ["MatMul"]


@pytest.mark.parametrize("inner", [5, 258, 259, 700])
def test_products_of_two_computed_operands_are_exact(inner):
    a, b = random(2, 3, 5, inner, dtype=np.uint8), random(3, inner, 7, dtype=np.int8)
    a[0, 0, 0], b[0, :, 0] = 255, -128
    check_node("MatMulInteger", a, b, np.uint8(0), np.full(7, 127, np.int8))
    inputs = [a, np.float32(0.02), np.uint8(120), b, np.float32(0.01), np.int8(3), np.float32(0.4), np.uint8(9)]
    check_node("QLinearMatMul", *inputs, constant=[1, 2, 4, 5, 6, 7], targets=EVERY_TARGET[:1])


def test_a_depthwise_convolution_pads_with_a_zero_point_that_is_computed():
    inputs = random(2, 19, 7, 9, dtype=np.uint8), random(19, 1, 3, 3, dtype=np.uint8), np.uint8(77), np.uint8(130)
    session = check_node("ConvInteger", *inputs, constant=[1, 3], group=19, pads=[1, 1, 1, 1])
    assert arithmetics_of(session) == set()


def arithmetics_of(session):
    return {routine.arithmetic.name for routine in machine_of(session)._linked if isinstance(routine, Micro)}


def dequantized_layer(layer, x, w, axis, scales=None):
    graph = f"""g ({x.dtype}{list(x.shape)} levels) => (y) {{
        x = DequantizeLinear(levels, x_scale, x_zero)
        w = DequantizeLinear<axis = {axis}>(w_levels, w_scale, w_zero)
        y = {layer}
    }}"""
    scales = abs(random(w.shape[axis])) + np.float32(0.1) if scales is None else scales
    weights = {"w_levels": w, "w_scale": scales, "w_zero": np.zeros(scales.shape, w.dtype)}
    return parse_model(graph, x_scale=np.float32(0.03), x_zero=x.dtype.type(11), **weights), {"levels": x}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("layer", "x", "w", "axis", "in_integers"),
    [
        ("MatMul(x, w)", (2, 5, 37), (37, 19), -1, True),
        ("Gemm<transB = 1, alpha = 0.5>(x, w)", (5, 37), (19, 37), 0, True),
        ("Conv<pads = [1, 0, 1, 2], group = 2>(x, w)", (2, 6, 7, 5), (18, 3, 3, 3), 0, True),
        ("Conv<pads = [2, 1], group = 6>(x, w)", (2, 6, 7), (6, 1, 3), 0, None),
        ("MatMul(x, w)", (5, 19), (19, 19), 0, False),  # Scales along the inner axis do not leave the sum.
        ("Conv(x, w)", (1, 6, 7, 5), (6, 6, 1, 1), 1, False),
    ],
)
def test_dequantized_operands_are_multiplied_in_integers(dtype, layer, x, w, axis, in_integers):
    model, feeds = dequantized_layer(layer, random(*x, dtype=dtype), random(*w, dtype=np.int8), axis)
    name, target = next(iter(host_targets().items()))
    expected = set() if in_integers is None else {in_integers and target.is_x86}
    assert {found != "FLOAT" for found in arithmetics_of(check(model, feeds, targets=[name]))} == expected
    assert arithmetics_of(check(model, feeds, targets=[name], disabled_passes=["fuse_quantized"])) <= {"FLOAT"}


def test_wild_scales_stay_floats():
    operands = random(5, 37, dtype=np.uint8), random(37, 19, dtype=np.int8)
    model, feeds = dequantized_layer("MatMul(x, w)", *operands, 1, np.float32(np.inf))
    assert arithmetics_of(check(model, feeds, targets=EVERY_TARGET[:1])) == {"FLOAT"}
