import numpy as np
import pytest

import refrt
from tests.providers.jit.twins import TARGETS, check, check_node, kernels_run, load, machine_of, random
from tests.support import node_model, parse_model

ONE = TARGETS[:1]
CONTRIB = {"domain": "com.microsoft", "opset": 1, "targets": ONE}


def heads(batch=2, queries=5, keys=7, q_heads=4, kv_heads=2, dtype=np.float32):
    return (
        random(batch, q_heads, queries, 10, dtype=dtype),
        random(batch, kv_heads, keys, 10, dtype=dtype),
        random(batch, kv_heads, keys, 19, dtype=dtype),
    )


DECODER = """g (float[b, s, 40] q, float[b, s, 20] k, float[b, s, 20] v, float[b, 2, p, 10] pk, float[b, 2, p, 10] pv)
    => (y, keys, values) {
    y, keys, values = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(q, k, v, , pk, pv) }"""


def decoder_feeds(batch, length, past):
    feeds = {"q": random(batch, length, 40), "k": random(batch, length, 20), "v": random(batch, length, 20, seed=1)}
    return feeds | {"pk": random(batch, 2, past, 10), "pv": random(batch, 2, past, 10, seed=1)}


def test_causal_grouped_attention_with_a_cache_is_fused_and_traced_once():
    model, sizes = parse_model(DECODER, opset=23), [(2, 3, 4), (1, 1, 65), (3, 50, 1)]
    session = check(model, *(decoder_feeds(*three) for three in sizes))
    (step,) = session._runner.plans.main.executor.plan.steps
    assert len(step.program._traces) == 1
    apart = load(model, disabled_passes=["fuse_attention"])
    assert len(kernels_run(session, decoder_feeds(*sizes[0]))) < len(kernels_run(apart, decoder_feeds(*sizes[0])))


@pytest.mark.parametrize("values", ["repeated", "v"])
def test_keys_that_the_exporter_repeated_are_not_copied(values):
    graph = f"""g (float[2, 4, 1, 10] q, float[2, 2, 1, 7, 10] k, float[2, 4, 7, 10] v) => (y) {{
        wide = Expand(k, twice)  repeated = Reshape(wide, merged)  y = Attention(q, repeated, {values}) }}"""
    model = parse_model(graph, opset=23, twice=[1, 1, 2, 1, 1], merged=[2, 4, 7, 10])
    feeds = {"q": random(2, 4, 1, 10), "k": random(2, 2, 1, 7, 10), "v": random(2, 4, 7, 10)}
    assert set(kernels_run(check(model, feeds, targets=ONE), feeds)) == {"Attention"}


def test_a_bound_cache_grows_in_place():
    model, feeds = parse_model(DECODER, opset=23), decoder_feeds(2, 1, 3)
    session = check(model, feeds, targets=ONE)
    expected, bindings = session.run(feeds), []
    for past, present in (("pk", "keys"), ("pv", "values")):
        bindings.append(session.bind(past, present, capacity=(2, 2, 16, 10)))
        bindings[-1].write(feeds.pop(past))
    np.testing.assert_array_equal(session.run(feeds, bindings=bindings)["y"], expected["y"])
    np.testing.assert_array_equal(bindings[0].read(), expected["keys"])
    bound, copying = session._runner.plans.main.executor.plan.steps[0].program._traces
    assert len(bound.code.starts) == len(copying.code.starts) - 2


def test_an_empty_cache():
    check(parse_model(DECODER, opset=23), decoder_feeds(2, 3, 0), targets=ONE)


def test_rows_without_a_visible_key_give_zeros_and_nan_spreads_as_in_the_twin():
    (q, k, v), mask = heads(), random(2, 4, 5, 7, dtype=bool)
    mask[0, 1, 2] = False
    q[1, 0, 0, 0], k[1, 1, 3, 0] = np.nan, np.inf
    check_node("Attention", q, k, v, mask, opset=23, targets=ONE)


def test_softcap_a_short_mask_and_a_window():
    options = {"softcap": 1.5, "scale": 3.0, "left_window_size": 2, "right_window_size": 1}
    check_node("Attention", *heads(), random(5, 6), opset=25, targets=ONE, **options)


@pytest.mark.parametrize("mode", [1, 3])
def test_scores_as_an_output(mode):
    check_node("Attention", *heads(), random(5, 7), opset=23, outputs=4, qk_matmul_output_mode=mode, targets=ONE)


def test_the_unused_part_of_a_cache_is_not_read_and_wrong_counts_are_refused():
    q, k, v = heads(queries=2, dtype=np.float16)
    k[0, :, 4:] = v[0, :, 4:] = np.nan
    model, feeds = node_model("Attention", [q, k, v, None, None, None, np.array([4, 7])], opset=24, is_causal=1)
    session = check(model, feeds, targets=ONE)
    with pytest.raises(refrt.InvalidInputError, match="nonpad_kv_seqlen"):
        session.run(feeds | {"x6": np.array([-1, 7])})


def test_counts_do_not_spread_one_batch_of_values_over_all():
    q, k, v = heads()
    model, feeds = node_model("Attention", [q, k, v[:1], None, None, None, np.array([4, 7])], opset=24)
    with pytest.raises(refrt.InvalidInputError, match="V must have shape"):
        load(model).run(feeds)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    ids = np.array([[0, 8, 3], [2, 2, 1]])
    inputs = [random(2, 3, 44), random(9, 11), random(9, 11, seed=1), ids]
    model, feeds = node_model("RotaryEmbedding", inputs, opset=23, num_heads=2, interleaved=interleaved)
    session = check(model, feeds, targets=ONE)
    assert len(kernels_run(session, feeds)) == 1
    with pytest.raises(refrt.InvalidInputError, match="position_ids"):
        session.run(feeds | {"x3": ids - 1})


def test_rotary_embedding_of_part_of_each_head():
    inputs = random(2, 3, 5, 10), random(2, 5, 3), random(2, 5, 3, seed=1)
    check_node("RotaryEmbedding", *inputs, opset=23, rotary_embedding_dim=6, targets=ONE)
    check_node("RotaryEmbedding", inputs[0], np.array([2]), random(9, 3), random(9, 3, seed=1), **CONTRIB)


@pytest.mark.parametrize("mask", [[3, 5], [5, 4, 1, 0], [[1, 1, 0, 1, 1], [0, 0, 0, 0, 1]]])
def test_contrib_attention(mask):
    inputs = random(2, 5, 9), random(9, 36) / 3, random(36), np.array(mask, np.int32)
    check_node("Attention", *inputs, constant=[1, 2], num_heads=2, **CONTRIB)


def test_contrib_attention_with_a_past():
    inputs = random(2, 3, 9), random(9, 36) / 3, None, None, random(2, 2, 2, 4, 6), random(1, 2, 3, 7)
    check_node("Attention", *inputs, constant=[1], num_heads=2, unidirectional=1, outputs=2, **CONTRIB)


def test_multi_head_attention():
    q, k, v = (random(2, 3, 12, seed=seed) for seed in range(3))
    past = random(2, 2, 4, 6), random(2, 2, 4, 6, seed=1)
    options = {"num_heads": 2, "unidirectional": 1, **CONTRIB}
    check_node("MultiHeadAttention", q, k, v, random(36), np.array([7, 5], np.int32), None, *past, outputs=3, **options)
    check_node("MultiHeadAttention", random(2, 3, 2, 3, 6), **options)
    check_node("MultiHeadAttention", q[:, :1], random(2, 5, 2, 2, 6), **options)


def group_query_inputs(length, held, ends):
    batch = len(ends)
    past = [random(batch, 2, held, 6, seed=seed) for seed in range(2)]
    counts = np.array(ends, np.int32) - 1, np.array(max(ends), np.int32)
    return [random(batch, length, 48), None, None, *past, *counts, random(16, 3), random(16, 3, seed=1)]


@pytest.mark.parametrize(
    ("length", "held", "ends"),
    [(1, 8, [9]), (5, 0, [5, 2]), (1, 8, [9, 4]), (2, 12, [7, 3])],
    ids=["a step", "padded prompts", "a step after them", "a buffer with room"],
)
def test_group_query_attention(length, held, ends):
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    check_node("GroupQueryAttention", *group_query_inputs(length, held, ends), **options, **CONTRIB)


def test_group_query_attention_with_sinks_norms_and_a_window():
    extras = [np.arange(3, 6)[None], random(1, 4, 3, 12), random(4), None, None, random(6), random(6, seed=1)]
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 3, "softcap": 2.0}
    check_node("GroupQueryAttention", *group_query_inputs(3, 8, [11]), *extras, outputs=3, **options, **CONTRIB)


def test_a_lone_sequence_that_is_shorter_than_its_cache_goes_to_the_twin():
    inputs = group_query_inputs(1, 8, [9])[:7]
    inputs[5] = np.array([5], np.int32)
    model, feeds = node_model(
        "GroupQueryAttention", inputs, domain="com.microsoft", opset=1, num_heads=4, kv_num_heads=2
    )
    session, twin = load(model), refrt.load(model, providers=["reference"])
    np.testing.assert_array_equal(session.run(feeds)["y0"], twin.run(feeds)["y0"])
    assert machine_of(session).fallbacks == 1


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("disabled", [[], ["fuse_rows"]])
def test_scores_that_only_the_scale_keeps_finite(queries, disabled):
    q, k = (np.full((1, 1, count, 64), 4e18, np.float32) for count in (queries, 3))
    k[:, :, 1:] /= 2
    model, feeds = node_model("Attention", [q, k, random(1, 1, 3, 8)], opset=23)
    y = load(model, disabled_passes=disabled).run(feeds)["y0"]
    np.testing.assert_allclose(y, np.broadcast_to(feeds["x2"][:, :, :1], y.shape), rtol=1e-6)


@pytest.mark.parametrize("queries", [2, 150])
def test_keys_outside_a_window_are_skipped_but_their_values_still_spread_nan(queries):
    q, k, v = heads(queries=queries, keys=210)
    v[0, 0, 205, 3], v[0, 1, 0, 18], v[1, 0, 180:] = np.nan, np.inf, np.nan
    counts = np.array([210, 100])
    check_node("Attention", q, k, v, None, None, None, counts, opset=25, is_causal=1, left_window_size=20)


def test_counts_hold_without_the_fused_kernel():
    q, k, v = heads(dtype=np.float16)
    v[0, :, 4:] = np.nan
    model, feeds = node_model("Attention", [q, k, v, None, None, None, np.array([4, 0])], opset=24)
    for disabled in ([], ["fuse_attention"]):
        check(model, feeds, targets=ONE, disabled_passes=disabled)


@pytest.mark.parametrize("disabled", [[], ["fuse_rows"]])
def test_a_factor_on_any_operand_counts(disabled):
    graph = """g (float[2, 5, 8] q, float[2, 8, 7] k, float[2, 7, 6] v) => (y) {
        q2 = Mul(q, a)  k2 = Mul(k, b)  v2 = Mul(v, a)  s = MatMul(q2, k2)  p = Softmax(s)  p2 = Mul(p, b)
        y = MatMul(p2, v2) }"""
    feeds = {"q": random(2, 5, 8), "k": random(2, 8, 7), "v": random(2, 7, 6)}
    model = parse_model(graph, a=np.float32(0.5), b=np.float32(0.3))
    check(model, feeds, targets=ONE, disabled_passes=["merge_scales", *disabled])
