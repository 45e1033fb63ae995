"""PagedAttention. onnxruntime has no CPU kernel for it, so each request is held against its GroupQueryAttention."""

import numpy as np
import pytest

from tests.ops.contrib.peer import both, floats, levels, ours
from tests.ops.tensors import assert_close, i32, refused

HEADS = {"num_heads": 4, "kv_num_heads": 2}
BOUNDS, PAST, TABLE = i32([0, 3, 4, 4, 6]), i32([0, 5, 1, 3]), i32([[4, 1, -1], [0, 8, 2], [7, -1, -1], [3, 6, 5]])


def operands():
    return [floats(6, 64), *floats(2, 6, 32), *floats(2, 9, 2, 2, 16), BOUNDS, PAST, TABLE]


def timeline(cache, request, length):
    return cache[TABLE[request]].reshape(1, -1, *cache.shape[2:])[:, :length].swapaxes(1, 2).copy()


@pytest.mark.parametrize("case", ["plain", "window", "rotary", "sink", "int8", "int4"])
def test_each_request_attends_as_if_alone(case):
    inputs, rest, ours_only, theirs_only = operands(), [None] * 8, {}, {}
    options = {"window": {"local_window_size": 2, "softcap": 2.0, "scale": 0.4}, "rotary": {"do_rotary": 1}}.get(
        case, {}
    )
    if case == "rotary":
        rest[:2] = floats(2, 8, 8)
    if case == "sink":
        rest[3] = floats(4)
    if case.startswith("int"):
        bits = int(case[3])
        inputs[3:5] = levels(np.int8 if bits == 8 else np.uint8, 2, 9, 2, 2, 2 * bits)
        rest[6:] = (0.5 + np.abs(floats(2, 2, 1, 16))) / 2 ** (bits - 2)
        options = {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL"}
        ours_only, theirs_only = {"k_cache_dtype": case, "v_cache_dtype": case}, {"kv_cache_bit_width": bits}
    y, *caches = ours("PagedAttention", *inputs, *rest, outputs=3, **HEADS, **options, **ours_only)
    for request in 0, 1, 3:
        span = slice(*BOUNDS[request : request + 2])
        total = PAST[request] + span.stop - span.start
        alone = [x[None, span] for x in inputs[:3]] + [timeline(x, request, PAST[request]) for x in inputs[3:5]]
        alone += [i32([total - 1]), i32(total), *rest[:2], None, None, rest[3], *rest[6:]]
        _, (expected, *present) = both("GroupQueryAttention", *alone, outputs=3, **HEADS, **options, **theirs_only)
        assert_close(y[span], expected[0], 2e-5)
        assert_close(np.array([timeline(cache, request, total) for cache in caches]), present)
    np.testing.assert_array_equal(caches[0][7], inputs[3][7])


def test_packed_projections_and_given_slots():
    q, k, v, *rest = operands()
    y, keys = ours("PagedAttention", q, k, v, *rest, outputs=2, **HEADS)
    packed = np.concatenate([q, k, v], axis=1), None, None, *rest, None, None
    assert_close(ours("PagedAttention", *packed, i32([8, 9, 2, 5, 13, 10]), **HEADS), y)
    skipped = ours("PagedAttention", *packed, i32([8, 9, 2, 5, 13, -1]), outputs=2, **HEADS)[1]
    assert np.argwhere((skipped != keys).any((2, 3))).tolist() == [[5, 0]]


def test_a_latent_cache_gives_the_values_too():
    q, k, cache, (cos, sin) = floats(6, 32), floats(6, 16), floats(9, 2, 1, 16), floats(2, 8, 4)
    options = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "rotary_offset": 8, "is_causal": 0}
    rest = BOUNDS, PAST, TABLE, cos, sin
    y = ours("PagedAttention", q, k, None, cache, None, *rest, kv_cache_layout="LATENT", v_head_size=8, **options)
    expected = ours("PagedAttention", q, k, k, cache, cache, *rest, **options)
    assert_close(y, expected.reshape(6, 2, 16)[..., :8].reshape(6, 16))


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [(5, BOUNDS[::-1], "must rise"), (6, PAST + 1, "too few pages"), (7, TABLE + 1, "the page")],
)
def test_tables_that_do_not_fit_are_named(position, value, message):
    inputs = operands()
    inputs[position] = value
    with refused(message):
        ours("PagedAttention", *inputs, **HEADS)
