"""LinearAttention."""

import numpy as np
import pytest

from refrt.errors import InvalidModelError
from tests.ops.tensors import assert_close, noise
from tests.support import run_op

HEADS = {"q_num_heads": 4, "kv_num_heads": 2, "outputs": 2}
Q, K, V = noise(2, 6, 12), noise(2, 6, 6) / 3, noise(2, 6, 10)
DECAY, BETA = -abs(noise(2, 6, 2)), abs(noise(2, 6, 1)) / 3


def test_the_state_carries_across_calls():
    state, pieces = None, []
    for part in slice(2), slice(0), slice(2, 6):
        q, k, v, decay, beta = (x[:, part] for x in (Q, K, V, DECAY, BETA))
        piece, state = run_op("LinearAttention", q, k, v, state, decay, beta, **HEADS)
        pieces.append(piece)
    y, last = run_op("LinearAttention", Q, K, V, None, DECAY, BETA, **HEADS)
    assert_close(np.concatenate(pieces, axis=1), y)
    assert_close(state, last)


def test_the_state_has_the_type_of_the_past_or_else_of_the_query():
    inputs = [x.astype(np.float16) for x in (Q, K, V)]
    assert run_op("LinearAttention", *inputs, update_rule="linear", **HEADS)[1].dtype == np.float16
    assert run_op("LinearAttention", *inputs, noise(2, 2, 3, 5), update_rule="linear", **HEADS)[1].dtype == np.float32


def test_the_rule_decides_the_inputs():
    with pytest.raises(InvalidModelError, match="needs beta"):
        run_op("LinearAttention", Q, K, V, None, DECAY, **HEADS)
    with pytest.raises(InvalidModelError, match="does not take decay"):
        run_op("LinearAttention", Q, K, V, None, DECAY, update_rule="linear", **HEADS)
