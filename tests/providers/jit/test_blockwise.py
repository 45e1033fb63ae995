import ml_dtypes
import numpy as np
import onnx
import pytest

import refrt
from refrt_conformance.arbiter.trial import Arbiter, Trial
from tests.providers.jit.twins import TARGETS, check, check_node, load, random
from tests.support import node_model


def block_product(inner, columns, bits, block_size, zero_points, dtype=np.float32, **options):
    blocks = -(-inner // block_size)
    codes = random(columns, blocks, block_size * bits // 8, dtype=np.uint8)
    zeros = random(columns, -(-blocks * bits // 8), dtype=np.uint8) if zero_points else None
    inputs = [random(1, inner, dtype=dtype), codes, random(columns * blocks, dtype=dtype), zeros, None]
    options |= {"K": inner, "N": columns, "bits": bits, "block_size": block_size, "constant": [1, 2, 3, 5]}
    inputs.append(random(columns, dtype=dtype))
    model, _ = node_model("MatMulNBits", inputs, domain="com.microsoft", opset=1, **options)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    return model


def test_four_bits_for_any_number_of_rows_in_several_passes():
    model = block_product(2080, 125, bits=4, block_size=32, zero_points=True)
    check(model, *({"x0": random(rows, 2080)} for rows in (1, 2, 3, 4, 271)))


@pytest.mark.parametrize(("bits", "block_size", "dtype"), [(8, 64, np.float32), (2, 16, np.float16)])
def test_many_rows_unpack_the_weights_first_and_compile_nothing_more(bits, block_size, dtype):
    model = block_product(300, 77, bits, block_size, zero_points=True, dtype=dtype)
    session = check(model, *({"x0": random(rows, 300, dtype=dtype)} for rows in (23, 24, 50)), targets=TARGETS[:1])
    few = load(model)
    few.run({"x0": random(2, 300, dtype=dtype)})
    assert session.counters.compilations == few.counters.compilations


@pytest.mark.parametrize(("bits", "block_size", "dtype"), [(8, 256, np.float32), (2, 16, np.float16)])
def test_a_last_block_that_is_short(bits, block_size, dtype):
    a = random(5, 300, dtype=dtype)
    a[1, 7], a[3, 299] = np.inf, np.nan
    check(block_product(300, 13, bits, block_size, zero_points=False, dtype=dtype), {"x0": a}, targets=TARGETS[:1])


def whole_levels(rows, inner, dtype=np.float32):
    """Activations that rounding to bytes leaves as they are, for any size of block."""
    levels = random(rows, inner, dtype=np.int8).clip(-127, 127)
    levels[:, ::16], levels[0], levels[-1] = 127, 127, -127
    return (levels / 64).astype(dtype)


@pytest.mark.parametrize(("bits", "block_size", "zero_points"), [(4, 32, False), (4, 128, True)])
def test_byte_products_are_exact_for_whole_levels(target, bits, block_size, zero_points):
    model = block_product(2176, 45, bits, block_size, zero_points, accuracy_level=4)
    check(model, *({"x0": whole_levels(rows, 2176)} for rows in (1, 7, 29)), targets=[target])


@pytest.mark.parametrize(
    ("bits", "block_size", "zero_points", "dtype"),
    [(8, 256, True, np.float32), (8, 32, False, np.float16), (2, 16, True, np.float32)],
)
def test_byte_products_of_other_widths_with_a_short_last_block(bits, block_size, zero_points, dtype):
    model = block_product(300, 33, bits, block_size, zero_points, dtype, accuracy_level=4)
    check(model, {"x0": whole_levels(14, 300, dtype) / 16}, targets=TARGETS if bits == 2 else TARGETS[:1])


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_do_not_saturate(target, bits):
    codes = np.full((3, 2, 16 * bits), 255, np.uint8)
    inputs = [whole_levels(2, 256), codes, np.ones(6, np.float32), np.zeros((3, bits // 4), np.uint8)]
    options = {"K": 256, "N": 3, "bits": bits, "block_size": 128, "accuracy_level": 4, "constant": [1, 2, 3]}
    check_node("MatMulNBits", *inputs, domain="com.microsoft", opset=1, targets=[target], **options)


def test_nan_infinities_and_extreme_sizes_come_through_bytes():
    a = random(7, 2176)
    a[0, 7], a[1, 299], a[2, [3, 40]], a[3], a[4], a[5] = np.inf, np.nan, -np.inf, 0, a[4] * 1e-30, a[5] * 1e30
    model = block_product(2176, 45, 4, 32, zero_points=False, accuracy_level=4)
    session = check(model, {"x0": a}, tolerance=2e-2)
    a[2, 4] = np.inf  # Two in one block may cancel, which only the reference kernels can tell.
    expected = refrt.load(model, providers=["reference"]).run({"x0": a})["y0"]
    np.testing.assert_array_equal(session.run({"x0": a})["y0"][2], expected[2])


def test_a_scale_that_is_not_finite_keeps_the_floats():
    inputs = [random(2, 32), random(3, 1, 16, dtype=np.uint8), np.array([1, np.nan, 1e35], np.float32)]
    options = {"K": 32, "N": 3, "block_size": 32, "accuracy_level": 4, "constant": [1, 2]}
    check_node("MatMulNBits", *inputs, domain="com.microsoft", opset=1, targets=TARGETS[:1], **options)


@pytest.mark.parametrize(
    "fault",
    [
        lambda a: np.where(np.arange(2176) < 2144, a, 0),
        lambda a: np.round(a * 4) / 4,
        lambda a: a * 1.05,
        lambda a: np.roll(a, 1, axis=0),
    ],
    ids=["a block is dropped", "too few levels", "a wrong scale", "rows are mixed up"],
)
def test_the_judge_grants_the_rounding_to_bytes_and_no_more(fault):
    model, a = block_product(2176, 45, 4, 32, zero_points=False, accuracy_level=4), random(29, 2176)
    arbiter, session = Arbiter(Trial(model, [{"x0": a}])), load(model)
    assert arbiter.rule(0, [session.run({"x0": a})["y0"]]).deviations == []
    assert arbiter.rule(0, [session.run({"x0": fault(a)})["y0"]]).deviations != []


def test_the_judge_grants_that_small_activations_beside_a_large_one_all_become_zero():
    a = np.tile(np.float32([127, *[0.45] * 31]), (1, 128))
    inputs = [a, np.full((5, 128, 16), 0xFF, np.uint8), np.ones(5 * 128, np.float32)]
    options = {"K": 4096, "N": 5, "block_size": 32, "accuracy_level": 4, "constant": [1, 2]}
    model, feeds = node_model("MatMulNBits", inputs, domain="com.microsoft", opset=1, **options)
    rounded = np.full((1, 5), 127 * 7 * 128, np.float32)
    assert Arbiter(Trial(model, [feeds])).rule(0, [rounded]).deviations == []
    assert Arbiter(Trial(model, [feeds])).rule(0, [rounded / 4]).deviations != []


def test_the_judge_holds_the_new_row_of_a_cache_apart_from_the_old_ones():
    model = block_product(32, 500, 4, 32, zero_points=False, accuracy_level=4)
    model.graph.input.append(onnx.helper.make_tensor_value_info("past", onnx.TensorProto.FLOAT, [3, 500]))
    model.graph.node.append(onnx.helper.make_node("Concat", ["past", "y0"], ["present"], axis=0))
    model.graph.output[0].CopyFrom(onnx.helper.make_empty_tensor_value_info("present"))
    model.opset_import.append(onnx.helper.make_opsetid("", 21))
    feeds = {"x0": random(1, 32), "past": random(3, 500)}
    arbiter, present = Arbiter(Trial(model, [feeds])), load(model).run(feeds)["present"]
    assert arbiter.rule(0, [present], lanes=6).deviations == []  # So few runs leave some element almost alone.
    for row, error in ((0, 1e-5), (3, present[3].std() / 2)):
        spoiled = present.copy()
        spoiled[row, 7] += error
        assert arbiter.rule(0, [spoiled]).deviations != []


@pytest.mark.parametrize(
    ("kind", "bits", "zero_points", "axes", "dtype"),
    [
        (np.uint8, 4, False, (0, 1), np.float32),
        (np.uint8, 2, True, (0, 1), np.float16),
        (np.uint8, 8, True, (1, 1), np.float32),
        (ml_dtypes.int4, 4, True, (1, 0), np.float32),
        (ml_dtypes.int4, 4, False, (0, -1), np.float32),
        (ml_dtypes.uint4, 4, False, (0, 1), np.float32),
    ],
)
def test_gather_block_quantized(kind, bits, zero_points, axes, dtype):
    per_byte = 8 // bits if kind == np.uint8 else 1
    blocked = [19, 21 * per_byte]
    blocked[axes[1]] = -(-blocked[axes[1]] // 16)
    zeros = random(blocked[0], -(-blocked[1] // per_byte), dtype=np.uint8).astype(kind) if zero_points else None
    ids = np.array([[0, 18, -1], [-19, 21, -99]], np.int32)
    inputs = [random(19, 21, dtype=np.uint8).astype(kind), ids, random(*blocked, dtype=dtype), zeros]
    options = {"bits": bits, "block_size": 16, "gather_axis": axes[0], "quantize_axis": axes[1], "constant": [0, 2, 3]}
    check_node("GatherBlockQuantized", *inputs, domain="com.microsoft", opset=1, targets=TARGETS[:1], **options)
