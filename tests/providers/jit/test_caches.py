"""Caches that are updated in the caller's buffer."""

import numpy as np
import pytest

import refrt
from refrt import compat
from tests.providers.jit.twins import assert_same, load, machine_of, random
from tests.support import parse_model

GROUP_QUERY = """g ({t}[b, s, 48] qkv, {t}[b, 2, p, 6] pk, {t}[b, 2, p, 6] pv, int32[b] last, int32 total,
    int64[1] pick) => (z, keys, values {more}) {{
    y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
        qkv, , , pk, pv, last, total, cos, sin)
    {body}
}}"""
PAIRS = {"pk": "keys", "pv": "values"}


def decoder(dtype=np.float32, more="", body="z = Gather<axis=2>(y, pick)"):
    text = GROUP_QUERY.format(t="float" if dtype == np.float32 else "float16", more=more, body=body)
    return parse_model(text, cos=random(40, 3, dtype=dtype), sin=random(40, 3, dtype=dtype, seed=1))


def step(length, ends, dtype=np.float32):
    counts = {"last": np.array(ends, np.int32) - 1, "total": np.array(max(ends), np.int32), "pick": np.array([5])}
    return {"qkv": random(len(ends), length, 48, dtype=dtype, seed=ends[0]), **counts}


def bound(session, batch, held, dtype=np.float32):
    """The buffers start as NaN, which no result may show."""
    buffers = [np.full((batch, 2, 40, 6), np.nan, dtype) for _ in PAIRS]
    return [
        session.bind(*pair, buffer=b, shape=(batch, 2, held, 6)) for pair, b in zip(PAIRS.items(), buffers, strict=True)
    ]


def expected_of(model, feeds, cache):
    past = {binding.input: binding.read() for binding in cache}
    return refrt.load(model, providers=["reference"]).run(feeds | past)


def assert_caches(cache, expected, ends):
    for binding in cache:
        assert binding.shape == expected[binding.output].shape
        for ours, theirs, end in zip(binding.read(), expected[binding.output], ends, strict=True):
            assert_same(ours[:, :end], theirs[:, :end], 2e-6)


@pytest.mark.parametrize(("held", "dtype"), [(0, np.float32), (40, np.float32), (40, np.float16)])
@pytest.mark.parametrize("prompts", [[5], [5, 2, 4]])
def test_a_growing_or_shared_cache_is_written_in_place_at_any_batch(held, dtype, prompts):
    model = decoder(dtype)
    session = load(model)
    cache = bound(session, len(prompts), held, dtype)
    for length, added in ((5, 0), (1, 1), (1, 2), (3, 5)):
        ends = [prompt + added for prompt in prompts]
        feeds = step(length, ends, dtype)
        expected = expected_of(model, feeds, cache)
        assert_same(session.run(feeds, bindings=cache)["z"], expected["z"], 2e-6)
        assert_caches(cache, expected, ends)
    assert machine_of(session).fallbacks == 0
    for binding in cache:
        assert (binding.transfers.in_place_writes, binding.transfers.copies) == (4, 0)
        binding.shape = binding.capacity
        assert np.isnan(binding.read()[:, :, 10:]).all()


@pytest.mark.parametrize("wrong", [{"pick": np.array([99])}, {"last": np.array([30, 2], np.int32)}])
def test_a_run_that_fails_leaves_the_past_as_it_was(wrong):
    model = decoder()
    session = load(model)
    cache = bound(session, 2, 40)
    session.run(step(5, [5, 2]), bindings=cache)
    feeds = step(1, [6, 3])
    expected = expected_of(model, feeds, cache)
    with pytest.raises(refrt.InvalidInputError):
        session.run(feeds | wrong, bindings=cache)
    assert_same(session.run(feeds, bindings=cache)["z"], expected["z"], 2e-6)
    assert_caches(cache, expected, [6, 3])


def test_the_reference_kernels_finish_a_run_that_has_written_its_cache():
    model = decoder(body="big = Mul(y, y) bigger = Exp(big) more = Exp(bigger) most = Exp(more) z = Cast<to=2>(most)")
    session = load(model)
    cache = bound(session, 2, 40)
    for length, ends in ((5, [5, 2]), (1, [6, 3])):
        feeds = step(length, ends)
        expected = expected_of(model, feeds, cache)
        np.testing.assert_array_equal(session.run(feeds, bindings=cache)["z"], expected["z"])
        assert_caches(cache, expected, ends)
    assert machine_of(session).fallbacks == 2


@pytest.mark.parametrize("reader", ["Neg", "Acos"], ids=["in the partition", "on reference"])
def test_a_past_that_another_node_reads_is_not_overwritten(reader):
    model = decoder(more=", other", body=f"z = Neg(y) other = {reader}(pk)")
    session = load(model)
    cache = bound(session, 2, 40)
    assert np.isnan(session.run(step(5, [5, 2]), bindings=cache)["other"]).all()
    assert [binding.transfers.copies for binding in cache] == [1, 0]


@pytest.mark.parametrize(
    ("node", "copies"), [("TensorScatter<axis=1>(past, new, at)", 0), ("ScatterND(past, row, whole)", 1)]
)
def test_of_the_scatters_only_tensor_scatter_overwrites(node, copies):
    graph = f"g (float[2, 9, 3] past, float[2, 2, 3] new, int64[2] at) => (present) {{ present = {node} }}"
    model = parse_model(graph, opset=24, row=[[1]], whole=random(1, 9, 3))
    session, feeds = load(model), {"new": random(2, 2, 3), "at": np.array([7, 1])}
    cache = session.bind("past", "present", buffer=random(2, 9, 3))
    expected = expected_of(model, feeds, [cache])
    session.run(feeds, bindings=[cache])
    np.testing.assert_array_equal(cache.read(), expected["present"])
    assert cache.transfers.copies == copies


@pytest.mark.parametrize("held", [0, 40])
def test_a_cache_that_grows_or_fills_is_no_seam_in_a_capture(held):
    model = decoder()
    session = load(model)
    cache = bound(session, 2, held)
    captured = session.capture(step(5, [5, 2]), bindings=cache)
    for added in (1, 2, 3):
        feeds = step(1, [5 + added, 2 + added])
        expected = expected_of(model, feeds, cache)
        assert_same(captured.replay(feeds)["z"], expected["z"], 2e-6)
        assert [segment.kind for segment in captured.segments] == [refrt.CapturePathKind.CAPTURE_REGION]
    assert_caches(cache, expected, [8, 5])
    assert (captured.launches, captured.invalidations, cache[0].transfers.copies) == (4, 0, 0)


def test_onnxruntimes_way_to_share_a_buffer_writes_in_place():
    model = decoder()
    session, twin = compat.InferenceSession(model.SerializeToString()), refrt.load(model, providers=["reference"])
    binding, past = session.io_binding(), {name: np.full((2, 2, 40, 6), np.nan, np.float32) for name in PAIRS}
    binding.bind_output("z")
    for name, buffer in past.items():
        binding.bind_input(name, "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
        binding.bind_output(PAIRS[name], "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
    for feeds in (step(5, [5, 2]), step(1, [6, 3])):
        expected = twin.run(feeds | past)
        for name, feed in feeds.items():
            binding.bind_cpu_input(name, feed)
        session.run_with_iobinding(binding)
        z, keys, _ = binding.copy_outputs_to_cpu()
        assert_same(z, expected["z"], 2e-6)
        assert_same(keys[0, :, :5], expected["keys"][0, :, :5], 2e-6)
    assert np.isnan(past["pk"][:, :, 6:]).all()
