"""Attention, FlexAttention and RotaryEmbedding."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError
from refrt.ops.kernel import Kernel
from tests.ops.tensors import assert_close, noise
from tests.support import run_op

Q, K, V = noise(2, 4, 5, 8), noise(2, 2, 5, 8), noise(2, 2, 5, 3)


def test_decoding_with_a_cache_equals_one_causal_pass():
    attributes = {"is_causal": 1, "left_window_size": 2}
    keys, values, steps = K[:, :, :0], V[:, :, :0], []
    for t in range(5):
        y, keys, values = run_op(
            "Attention", *(x[:, :, [t]] for x in (Q, K, V)), None, keys, values, outputs=3, **attributes
        )
        steps.append(y)
    assert_close(np.concatenate(steps, axis=2), run_op("Attention", Q, K, V, **attributes))


def test_the_unused_part_of_a_cache_is_never_read():
    k, v = K.copy(), V.copy()
    k[:, :, 3:] = v[:, :, 3:] = np.nan
    y = run_op("Attention", Q, k, v, None, None, None, np.array([3, 3]))
    assert_close(y, run_op("Attention", Q, K[:, :, :3], V[:, :, :3]))


def test_a_mask_may_be_short_from_opset_24():
    mask = np.ones((5, 3), bool)
    assert_close(run_op("Attention", Q, K, V, mask, opset=24), run_op("Attention", Q, K[:, :, :3], V[:, :, :3]))
    with pytest.raises(InvalidInputError, match="attn_mask has shape"):
        run_op("Attention", Q, K, V, mask, opset=23)


def test_no_keys_give_zeros():
    assert_close(run_op("Attention", Q, K[:, :, :0], V[:, :, :0]), np.zeros((2, 4, 5, 3)))


def test_softmax_precision_rounds_the_weights():
    weights = run_op("Attention", Q, K, V, softmax_precision=10, qk_matmul_output_mode=3, outputs=4)[3]
    np.testing.assert_array_equal(weights, weights.astype(np.float16))


def test_flex_attention_hands_its_subgraphs_the_softmax_precision():
    kernel = Kernel("ai.onnx.preview", "FlexAttention", 1, {"softmax_precision": 11, "score_mod": True})

    def causal(scores):
        assert scores.dtype == np.float64
        return [np.where(np.tri(5), scores, -np.inf)]

    assert_close(kernel(Q, K, V, score_mod=causal)[0], run_op("Attention", Q, K, V, is_causal=1))
    with pytest.raises(InvalidInputError, match="score_mod must give one tensor like"):
        kernel(Q, K, V, score_mod=lambda scores: [scores[0]])


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("Attention", [Q[:, :3], K, V], "3 query heads are no multiple"),
        ("Attention", [Q, K[:1], V[:1]], "K must have shape"),
        ("Attention", [Q, K, V, None, K], "must be given together"),
        ("Attention", [Q, K, V, None, None, None, np.array([6, 1])], "nonpad_kv_seqlen 6 is out of range"),
        ("RotaryEmbedding", [Q, noise(9, 4), noise(9, 4), np.full((2, 5), -1)], "position_ids -1 is out of range"),
        ("RotaryEmbedding", [Q, noise(2, 5, 1), noise(2, 5, 1)], "cos_cache must have shape"),
    ],
)
def test_bad_inputs(name, inputs, message):
    with pytest.raises(InvalidInputError, match=message):
        run_op(name, *inputs)
