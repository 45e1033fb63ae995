import tracemalloc

import numpy as np
import pytest

import refrt
from refrt import DeviceBindingTransferStats, InvalidInputError, LimitError
from tests.session.fakes import OpaqueTensor, ViewableTensor, fake_provider
from tests.session.models import bind_cache, chain, decode_unbound, decoder, floats, token
from tests.support import parse_model, relative_error, run_onnxruntime

TOKENS = [3, 14, 15, 9, 26, 5]
EVERYWHERE = pytest.mark.parametrize("providers", [["jit"], ["reference"]], ids=["jit", "reference"])


@pytest.fixture(scope="module")
def expected():
    model = decoder()
    return decode_unbound(lambda feeds: run_onnxruntime(model, feeds), TOKENS)


def appending(operands="past, x"):
    return parse_model(
        f"g (float[n] past, float[k] x) => (float[m] present) {{ present = Concat<axis=0>({operands}) }}"
    )


@EVERYWHERE
@pytest.mark.parametrize("optimization", ["none", "all"])
def test_a_cache_grows_in_place(expected, providers, optimization):
    session = refrt.load(decoder(), providers=providers, optimization=optimization)
    cache = bind_cache(session, capacity=8)
    steps = [session.run(token(number), bindings=cache) for number in TOKENS]
    assert list(steps[0]) == ["logits"]
    assert relative_error(np.concatenate([step["logits"] for step in steps]), expected[0]) < 1e-5
    assert [binding.transfers for binding in cache] == [DeviceBindingTransferStats(in_place_writes=6)] * 2
    assert relative_error(cache[0].read(), expected[1]) < 1e-5
    assert (session.allocation_counts.allocations, cache[0].transfers.downloads) == (2, 1)
    assert session.counters.reference_fallbacks == 0


@EVERYWHERE
def test_a_step_allocates_nothing_of_the_caches_size(providers):
    session = refrt.load(decoder(), providers=providers)
    cache = bind_cache(session, capacity=4100, length=4000)
    for number in TOKENS[:2]:
        session.run(token(number), bindings=cache)
    plans = session.counters.plans_built
    tracemalloc.start()
    for number in TOKENS:
        session.run(token(number), bindings=cache)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < cache[0].tensor.nbytes / 4 and session.counters.plans_built == plans


@EVERYWHERE
def test_warm_up_with_bindings_leaves_them_as_they_are(providers):
    session = refrt.load(decoder(), providers=providers)
    cache = bind_cache(session, capacity=8, length=3)
    session.warmup(bindings=cache)
    counters = session.counters
    assert cache[0].shape[2] == 3 and not cache[0].read().any()
    session.run(token(1), bindings=cache)
    assert session.counters == counters


@EVERYWHERE
def test_a_full_cache_is_reported_and_kept(providers):
    session = refrt.load(appending(), providers=providers)
    buffer = floats(1, 0, 0, 9)
    cache = session.bind("past", "present", buffer=buffer[:3], shape=[1])
    session.run({"x": floats(2)}, bindings=[cache])
    with pytest.raises(LimitError, match=r"float32\[4\], but the binding .* up to \[3\].\nBind a buffer with a larger"):
        session.run({"x": floats(3, 4)}, bindings=[cache])
    assert cache.shape == (2,) and buffer.tolist() == [1, 2, 0, 9]
    cache.shape = [1]
    session.run({"x": floats(3, 4)}, bindings=[cache])
    assert buffer.tolist() == [1, 3, 4, 9]


@EVERYWHERE
@pytest.mark.parametrize(("operands", "content"), [("x, past", [3, 1, 2]), ("past, past, x", [1, 2, 1, 2, 3])])
def test_other_concatenations_are_right_too(providers, operands, content):
    session = refrt.load(appending(operands), providers=providers)
    cache = session.bind("past", "present", capacity=[8])
    cache.write(floats(1, 2))
    session.run({"x": floats(3)}, bindings=[cache])
    assert cache.read().tolist() == content


@EVERYWHERE
def test_an_output_never_overwrites_an_input_that_is_still_needed(providers):
    model = parse_model(
        """g (float[2] a, float[2] b) => (float[2] next_a, float[2] next_b, float[2] old_a) {
            next_a = Add(a, b) next_b = Identity(a) old_a = Identity(a)
        }"""
    )
    session = refrt.load(model, providers=providers)
    a, b = floats(1, 1), floats(0, 0)
    state = [session.bind("a", "next_a", buffer=a), session.bind("b", "next_b", buffer=b)]
    assert [session.run(bindings=state)["old_a"][0] for _ in range(6)] == [1, 1, 2, 3, 5, 8]
    assert state[1].transfers.copies == 6


@EVERYWHERE
def test_an_output_buffer_may_be_a_feed_or_strided(providers):
    session = refrt.load(chain(), providers=providers)
    x, wide = floats(-1, 2), np.zeros((3, 2), np.float32)
    column = session.bind(output="y", buffer=wide[:, 1])
    assert session.run({"x": x}, bindings=[column]) == {}
    assert wide.tolist() == [[0, -1], [0, 0], [0, 0]] and column.shape == (2,)
    session.run({"x": x}, bindings=[session.bind(output="b", buffer=x), column])
    assert x.tolist() == [0, -2] and column.read().tolist() == [-1, 0]


@EVERYWHERE
def test_buffers_that_overlap_are_found_when_numpy_does_not_own_them(providers):
    model = parse_model("g (float[2] a, float[2] b) => (float[2] c, float[2] d) { c = Identity(b) d = Identity(a) }")
    session, a, b = refrt.load(model, providers=providers), floats(1, 2), floats(3, 4)
    swap = [session.bind(output="c", buffer=np.from_dlpack(a)), session.bind(output="d", buffer=b)]
    session.run({"a": a, "b": np.from_dlpack(b)}, bindings=swap)
    assert (a.tolist(), b.tolist()) == ([3, 4], [1, 2])


@EVERYWHERE
def test_a_returned_value_is_no_view_of_a_binding(providers):
    model = parse_model(
        """g (float[n] past, float[1] x) => (float[m] present, float[m] y) {
            y = Concat<axis=0>(past, x) present = Identity(y)
        }"""
    )
    session = refrt.load(model, providers=providers)
    cache = session.bind("past", "present", capacity=[4], shape=[0])
    y = session.run({"x": floats(1)}, bindings=[cache])["y"]
    cache.write(floats(7))
    assert y.tolist() == [1]


@pytest.mark.parametrize("tensor_type", [OpaqueTensor, ViewableTensor])
def test_a_cache_stays_on_its_device(expected, tensor_type):
    with fake_provider("Concat", "Identity", "Transpose", "MatMul", tensor_type=tensor_type):
        session = refrt.load(decoder(), providers=["fake"])
    cache = bind_cache(session, capacity=8)
    logits = [session.run(token(number), bindings=cache)["logits"] for number in TOKENS]
    assert relative_error(np.concatenate(logits), expected[0]) < 1e-5
    assert (str(cache[0].device), cache[0].transfers.uploads, cache[0].transfers.downloads) == ("fake:0", 0, 0)
    assert relative_error(cache[0].read(), expected[1]) < 1e-5


def test_a_binding_in_the_wrong_place_shows_in_its_transfers():
    with fake_provider("Concat", tensor_type=ViewableTensor):
        session = refrt.load(appending(), providers=["fake"])
    cache = session.bind("past", "present", capacity=[8], shape=[2], device="cpu")
    session.run({"x": floats(1)}, bindings=[cache])
    assert cache.transfers == DeviceBindingTransferStats(1, 8, 1, 12, copies=1, copy_bytes=12)
    on_device = session.bind("past", capacity=[1])
    with pytest.raises(InvalidInputError, match="where no provider"):
        refrt.load(appending(), device="cpu").run({"x": floats(1)}, bindings=[on_device])


def test_bindings_count_against_the_memory_limit():
    session = refrt.load(appending(), memory_limit=1000)
    cache = session.bind("past", capacity=[200])
    with pytest.raises(LimitError):
        session.bind("x", capacity=[200])
    del cache
    assert session.allocation_counts == refrt.DeviceAllocationCounts(1, 1, 800, 800)
    assert session.bind("x", capacity=[200]).capacity == (200,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs an input"),
        ({"input": "pas", "capacity": [1]}, "no input"),
        ({"output": "presents", "capacity": [1]}, "no value"),
        ({"input": ["past"]}, "no input"),
        ({"output": ["present"]}, "name of a value"),
        ({"input": "past"}, "does not fix the capacity"),
        ({"input": "past", "capacity": [1, 1]}, "same element type and rank"),
        ({"input": "past", "capacity": [-1]}, "negative"),
        ({"input": "past", "capacity": [1], "shape": [2]}, "larger capacity"),
        ({"input": "past", "capacity": [1], "device": "cuda"}, "no provider"),
        ({"input": "past", "buffer": np.zeros(1)}, "same element type"),
        ({"input": "past", "buffer": [1.0]}, "cannot be shared"),
        ({"input": "past", "buffer": floats(1), "capacity": [2]}, "buffer's capacity"),
        ({"output": "present", "buffer": np.frombuffer(bytes(4), np.float32)}, "read-only"),
    ],
)
def test_bad_bindings_are_refused(arguments, message):
    with pytest.raises(refrt.RefrtError, match=message):
        refrt.load(appending(), providers=["reference"]).bind(**arguments)


def test_an_input_has_one_source():
    session = refrt.load(chain())
    x = session.bind("x", shape=[1])
    with pytest.raises(InvalidInputError, match="both fed and bound"):
        session.run({"x": floats(1)}, bindings=[x])
    with pytest.raises(InvalidInputError, match="two bindings"):
        session.run(bindings=[x, x])
