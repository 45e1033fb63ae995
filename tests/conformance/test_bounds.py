"""The bound of a single node: wide enough for every sound kernel, and too narrow for a quiet fault."""

import ml_dtypes
import numpy as np
import pytest

from refrt.ops.registry import all_operators, is_builtin
from refrt_conformance.arbiter import error_table
from refrt_conformance.arbiter.precision import STRICT, Precision, Standard
from refrt_conformance.arbiter.trial import Arbiter, Trial
from tests.support import node_model, run_onnxruntime, run_op

RANDOM = np.random.default_rng(0)
CONTRIB = {"domain": "com.microsoft", "opset": 1}


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def judge(*arguments, **attributes):
    """A function that says whether a result is right, and the node's literal result."""
    model, feeds = node_model(*arguments, **attributes)
    arbiter = Arbiter(Trial(model, [feeds]))

    def is_right(y, standard=STRICT):
        ruling = arbiter.rule(0, [y, *arbiter.runs[0].outputs[1:]], standard)
        return not (ruling.deviations or ruling.undecided)

    return is_right, arbiter.runs[0].outputs[0]


def looped(terms):
    """The sum along the last axis, one term after another in their own type."""
    return np.add.accumulate(terms, -1)[..., -1]


def test_every_operator_has_one_error_model():
    operators = {operator.name for operator in all_operators() if is_builtin(operator)}
    listed = [name for _, names in error_table._ROWS for name in names.split()]
    assert sorted(listed) == sorted(operators)


LAYERS = {
    "MatMul": ([normal(16, 1536), normal(1536, 64)], {}),
    "Gemm": ([normal(16, 300), normal(300, 8), normal(8)], {"alpha": -2.0, "beta": -0.5}),
    "Einsum": ([normal(2, 9, 40), normal(2, 40, 7)], {"equation": "bij,bjk->bik"}),
    "Conv": ([normal(1, 32, 12, 12), normal(8, 32, 3, 3), normal(8)], {}),
    "ConvTranspose": ([normal(1, 8, 6, 6), normal(8, 4, 3, 3)], {"strides": [2, 2]}),
    "AveragePool": ([normal(1, 2, 9, 9)], {"kernel_shape": [3, 3]}),
    "ReduceMean": ([normal(8, 384) + 1, np.int64([1])], {}),
    "ReduceL2": ([normal(8, 384), np.int64([1])], {}),
    "CumSum": ([normal(3, 200), np.array(1)], {}),
    "Softmax": ([5 * normal(8, 1500)], {}),
    "LogSoftmax": ([5 * normal(8, 100)], {}),
    "LayerNormalization": ([normal(8, 384) + 2, normal(384), normal(384)], {}),
    "BatchNormalization": ([normal(2, 3, 20), normal(3), normal(3), normal(3), abs(normal(3))], {}),
    "Attention": ([normal(1, 2, 9, 16), normal(1, 2, 30, 16), normal(1, 2, 30, 16)], {"opset": 23}),
    "LSTM": ([normal(9, 2, 8), normal(1, 24, 8) / 3, normal(1, 24, 6) / 3], {"hidden_size": 6}),
    "Resize": ([normal(1, 2, 20, 30), None, None, np.int64([1, 2, 33, 47])], {"mode": "linear"}),
    "GridSample": ([normal(1, 2, 9, 9), normal(1, 5, 5, 2) / 2], {"opset": 20}),
    "DFT": ([normal(2, 64, 1)], {"opset": 17}),
    **{name: ([3 * normal(500)], {}) for name in ("Erf", "Exp", "Gelu", "Mish", "Sigmoid", "Sin", "Softplus", "Tanh")},
}


@pytest.mark.parametrize("operator", LAYERS)
def test_onnxruntime_is_right_and_a_quiet_fault_is_not(operator):
    inputs, attributes = LAYERS[operator]
    is_right, _ = judge(operator, inputs, **attributes)
    (y,) = run_onnxruntime(*node_model(operator, inputs, **attributes))
    assert is_right(y)
    assert not is_right(y * np.float32(1.0005))
    assert not is_right(y.astype(np.float16).astype(np.float32))
    assert not is_right(np.where(abs(y) == abs(y).max(), y * np.float32(1.001), y))


@pytest.mark.parametrize("terms", [RANDOM.random((8, 100_000), np.float32), np.full((8, 1000), 0.1, np.float32)])
def test_a_plain_loop_is_right(terms):
    is_right, _ = judge("ReduceSum", [terms, np.int64([1])], keepdims=0)
    assert is_right(looped(terms))


def test_no_length_excuses_a_sum_that_stalls():
    terms = np.full(4_000_000, 0.1, np.float32)
    is_right, _ = judge("ReduceSum", [terms], keepdims=0)
    assert not is_right(np.asarray(looped(terms)))


def test_a_no_data_value_may_not_spoil_its_neighbours():
    x = normal(1, 8, 12, 12)
    x[..., 6, 6] = -9999
    is_right, y = judge("Conv", [x, normal(4, 8, 3, 3)])
    y[..., 3, 3] += np.float32(2e-7) * abs(y).max()
    assert not is_right(y)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bits_may_accumulate_in_sixteen_but_not_lean(dtype):
    a, b = normal(16, 256, dtype=dtype), normal(256, 16, dtype=dtype)
    is_right, y = judge("MatMul", [a, b])
    assert is_right(looped(a[:, None] * b.T))
    assert not is_right((y * 1.05).astype(dtype))


def test_a_quantized_result_may_fall_either_way_only_at_a_tie():
    x, scale = np.float32([0.25, 0.26, 0.34]), np.array(0.1, np.float32)
    is_right, _ = judge("QuantizeLinear", [x, scale])
    verdicts = [is_right(np.uint8(y)) for y in ([2, 3, 3], [3, 3, 3], [4, 3, 3], [2, 2, 3], [2, 3, 4])]
    assert verdicts == [True, True, False, False, False]


def test_an_exact_tie_goes_to_the_even_level():
    is_right, _ = judge("QuantizeLinear", [np.float32([2.5]), np.array(1, np.float32)])
    assert (is_right(np.uint8([2])), is_right(np.uint8([3]))) == (True, False)


def test_a_requantized_product_may_not_truncate():
    a, b = RANDOM.integers(0, 255, (2, 32, 32), np.uint8)
    scale, zero = np.array(0.02, np.float32), np.array(128, np.uint8)
    inputs = [a, scale, zero, b, scale, zero, np.array(0.5, np.float32), zero]
    is_right, _ = judge("QLinearMatMul", inputs)
    assert is_right(*run_onnxruntime(*node_model("QLinearMatMul", inputs)))
    assert not is_right(np.uint8(np.clip((a - 128.0) @ (b - 128.0) * 0.0008 + 128, 0, 255)))


def test_what_the_model_asks_for_is_allowed():
    inputs = [normal(4, 128), RANDOM.integers(0, 256, (16, 4, 16), np.uint8), RANDOM.random(64, np.float32)]
    options = {"K": 128, "N": 16, "block_size": 32, "constant": (1, 2), **CONTRIB}
    blocks = inputs[0].reshape(4, 4, 32)
    steps = abs(blocks).max(-1, keepdims=True) / 127
    in_bytes = (np.rint(blocks / steps) * steps).reshape(4, 128)
    coarse = run_op("MatMulNBits", in_bytes, *inputs[1:], K=128, N=16, block_size=32, **CONTRIB)
    asked, plain = (judge("MatMulNBits", inputs, accuracy_level=level, **options)[0] for level in (4, 0))
    assert (asked(coarse), plain(coarse), asked(coarse * np.float32(1.1))) == (True, False, False)


def test_a_named_precision_allows_that_and_no_more():
    a, b = normal(16, 64), normal(64, 16)
    is_right, _ = judge("MatMul", [a, b])
    truncated = np.matmul(*((x.view(np.int32) & -(1 << 13)).view(np.float32) for x in (a, b)))
    tf32, half = Standard(Precision.TF32), Standard(Precision.FLOAT16)
    assert (is_right(truncated), is_right(truncated, tf32), is_right(truncated * 1.02, tf32)) == (False, True, False)
    is_right, _ = judge("Sub", [a, a + np.float32(0.01)])
    cancelled = (a.astype(np.float16) - (a + np.float32(0.01)).astype(np.float16)).astype(np.float32)
    assert (is_right(cancelled, tf32), is_right(cancelled, half)) == (False, True)


def test_garbage_from_an_ill_conditioned_node_is_not_called_right():
    is_right, y = judge("LayerNormalization", [np.full((2, 64), 100.1, np.float32), normal(64)], epsilon=1e-12)
    assert (is_right(y), is_right(y + 0.5)) == (True, False)


def test_a_forest_may_choose_either_of_two_tied_classes():
    def label_may_be_1(second):
        stump = {"nodes_treeids": [0], "nodes_nodeids": [0], "nodes_featureids": [0], "nodes_modes": ["LEAF"]}
        stump |= {"nodes_values": [0.0], "nodes_truenodeids": [0], "nodes_falsenodeids": [0]}
        votes = {"class_treeids": [0] * 3, "class_nodeids": [0] * 3, "class_ids": [0, 1, 2]}
        options = {"domain": "ai.onnx.ml", "opset": 3, "outputs": 2, "classlabels_int64s": [0, 1, 2]}
        is_right, _ = judge(
            "TreeEnsembleClassifier", [normal(1, 1)], class_weights=[0.5, second, 0.0], **stump, **votes, **options
        )
        return is_right(np.int64([1]))

    assert (label_may_be_1(0.4999999), label_may_be_1(0.49)) == (True, False)


def test_a_plain_loop_over_a_flat_image_is_right():
    image = np.full((1, 2, 112, 112), 0.447, np.float32)
    is_right, y = judge("GlobalAveragePool", [image])
    assert is_right(looped(image.reshape(1, 2, 1, 1, -1)) / np.float32(112 * 112))
    assert not is_right(y * np.float32(1.0005))


@pytest.mark.parametrize("other", [np.nan, np.inf])
def test_a_masked_logit_must_stay_minus_infinity(other):
    is_right, y = judge("LogSoftmax", [np.float32([[1, 2, -np.inf]])])
    assert (is_right(y), is_right(np.where(np.isinf(y), np.float32(other), y))) == (True, False)


def test_unsorted_results_may_come_in_any_order_but_must_be_the_largest():
    is_right, _ = judge("TopK", [np.float32([3, 9, 1, 7]), np.int64([2])], outputs=2, sorted=0)
    assert (is_right(np.float32([7, 9])), is_right(np.float32([3, 9]))) == (True, False)
