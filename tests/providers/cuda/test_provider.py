"""Sessions, capture, bindings, streams and eager calls on the provider."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refrt
import refrt_capi
from refrt import eager
from refrt.eager import ops
from refrt.providers import cuda
from refrt.providers.protocol import ProviderSettings
from tests.providers.cuda.standin.runtime import Counters
from tests.support import parse_model, relative_error

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((8, 8)).astype("f4") / 3
BLOCK = """g (float[b, n, 8] x) => (float[b, n, 8] y)
    <int64[2] heads = {2, 4}, int64 zero = {0}, int64 one = {1}> {
    s = Shape(x) front = Shape<end = 2>(x) split = Concat<axis = 0>(front, heads)
    length = Gather(s, one) places = Range(zero, length, one) table = Gather(w, places) e = Add(x, table)
    p = MatMul(e, w) r = Reshape(p, split) q = Transpose<perm = [0, 2, 1, 3]>(r) k = Transpose<perm = [0, 2, 3, 1]>(r)
    scores = MatMul(q, k) size = Cast<to = 1>(length) root = Sqrt(size) scaled = Div(scores, root) a = Softmax(scaled)
    c = MatMul(a, q) t = Transpose<perm = [0, 2, 1, 3]>(c) m = Reshape(t, s) total = Add(m, x)
    row = Gather(w, zero) y = LayerNormalization(total, row)
}"""


def block(graph=BLOCK, **options):
    return refrt.load(parse_model(graph, w=W), **({"providers": ["cuda"], "strict": True} | options))


def feeds(length=5):
    return {"x": RANDOM.standard_normal((2, length, 8)).astype("f4")}


def expected(given, graph=BLOCK):
    return block(graph, providers=["reference"]).run(given)["y"]


def counted(name, action):
    before = getattr(Counters, name)
    action()
    return getattr(Counters, name) - before


def test_auto_takes_a_gpu_that_works_and_threads_share_it(cupy):
    session, calls = block(providers=None), [feeds(n) for n in (1, 3, 5, 8)]
    assert session.providers[0] == "cuda" and session.fallback_report is None
    with ThreadPoolExecutor(4) as pool:
        for given, result in zip(calls, pool.map(session.run, calls), strict=True):
            assert relative_error(result["y"], expected(given)) < 1e-5


def test_declined_nodes_run_on_the_cpu_with_a_reason(cupy):
    graph = (
        "g (float[b, n, 8] x) => (float[] y) { p = MatMul(x, w) f = Cast<to = 17>(p) g = Cast<to = 1>(f) y = Relu(g) }"
    )
    session, given = block(graph, strict=False), {"x": np.eye(8, dtype="f4")[None]}
    assert "CuPy has no float8_e4m3fn arrays" in str(session.fallback_report)
    np.testing.assert_array_equal(session.run(given)["y"], expected(given, graph))


def test_shape_arithmetic_waits_for_nothing_and_weights_go_up_once(stand_in):
    session = block(BLOCK.replace("table = Gather(w, places) e = Add(x, table)", "e = Identity(x)"))
    session.run(feeds())
    compiled = session.counters.compilations
    assert counted("waits", lambda: session.run(feeds(7))) == 2  # The output's copy, and the end of the run.
    assert counted("uploads", lambda: session.run(feeds(6))) == 1  # The feed.
    assert session.counters.compilations == compiled


@pytest.mark.parametrize("fusion", ["fuse_elementwise", "fuse_rows"])
def test_each_fusion_saves_launches_and_can_be_switched_off(stand_in, fusion):
    fused, plain, given = block(), block(disabled_passes=[fusion]), feeds()
    assert counted("launches", lambda: fused.run(given)) < counted("launches", lambda: plain.run(given))
    assert relative_error(plain.run(given)["y"], expected(given)) < 1e-5


@pytest.mark.parametrize("provider", ["cuda:x", ("cuda", {"use_tf32": "maybe"}), ("cuda", {"fast": "1"})])
def test_bad_options(provider):
    with pytest.raises(refrt.InvalidInputError):
        block(providers=[provider])


def test_a_second_gpu(stand_in):
    given = feeds()
    y = block(providers=["cuda:1"]).run(given, as_tensors=True)["y"]
    assert str(y.device) == "cuda:1" and relative_error(y.numpy(), expected(given)) < 1e-5
    with pytest.raises(refrt.ProviderError, match="only GPUs 0 to 1"):
        block(providers=["cuda:2"])


def test_replays_follow_new_feeds_and_new_shapes(cupy):
    session = block()
    run = session.capture(feeds())
    assert [s.kind for s in run.segments if s.nodes] == [refrt.CapturePathKind.CAPTURE_REGION]
    for length in (5, 5, 7, 7, 7, 5):
        session.run(feeds(3))
        gc.collect(0)
        given = feeds(length)
        assert relative_error(run.replay(given)["y"], expected(given)) < 1e-5
    assert (run.launches, run.invalidations) == (7, 0)  # A compiled region holds for any size.


def test_a_refusal_is_a_seam_around_its_own_node(cupy):
    graph = """g (float[b, n, 8] x) => (float[] y) {
        p = MatMul(x, w) d = Cast<to = 11>(p) v = Cast<to = 11>(w) [sum] e = MatMul(d, v)
        f = Cast<to = 1>(e) y = Sigmoid(f) }"""
    run, given = block(graph).capture(feeds()), feeds()
    assert relative_error(run.replay(given)["y"], expected(given, graph)) < 1e-5
    (decline,) = run.report.declines
    assert (decline.node, decline.reason) == ("sum", refrt.SeamReason.KERNEL_OPTS_OUT)
    assert "cuBLAS" in decline.detail and run.launches == 4


def test_a_node_without_a_lowering_is_a_step_between_regions_of_one_recording(cupy):
    graph = """g (float[b, n, 8] x) => (float[] y) <int64[1] rest = {-1}> {
        p = MatMul(x, w) front = Shape<end = 1>(p) flat = Concat<axis = 0>(front, rest)
        t = Asinh(p) r = Reshape(t, flat) y = Softmax(r) }"""
    session, given = block(graph), feeds()
    run = session.capture(feeds())
    assert not run.report.declines and len({placement.partition for placement in session.placements}) == 1
    for call in run.replay, session.run:
        assert relative_error(call(given)["y"], expected(given, graph)) < 1e-5


def test_a_replay_gives_the_cpus_result_for_a_value_that_kernels_do_not_handle(cupy):
    model = parse_model("g (float[2] x) => (int8[2] y) { y = Cast<to = 3>(x) }")
    run, odd = refrt.load(model, providers=["cuda"]).capture({"x": np.zeros(2, "f4")}), {"x": np.float32([1, 300])}
    assert run.replay(odd)["y"].tolist() == refrt.load(model, providers=["reference"]).run(odd)["y"].tolist()
    assert run.replay({"x": np.float32([1, 2])})["y"].tolist() == [1, 2]


def test_attributes_of_old_opsets_are_recorded(cupy):
    graph = """g (float[2] x) => (float[3] y) {
        c = Clip<min = 0.0, max = 1.0>(x) y = Pad<pads = [1, 0], value = 5.0>(c) }"""
    run = refrt.load(parse_model(graph, opset=9), providers=["cuda"]).capture({"x": np.zeros(2, "f4")})
    assert not run.report.declines
    assert run.replay({"x": np.float32([-1, 2])})["y"].tolist() == [5, 0, 1]


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_a_cache_grows_in_place_on_the_device(cupy, precision):
    graph = """g (float[2, 1, 8] x, float[2, n, 8] past) => (float[2, 1, 8] y, float[2, m, 8] present) {
        k = MatMul(x, w) present = Concat<axis = 1>(past, k) t = Transpose<perm = [0, 2, 1]>(present)
        s = MatMul(x, t) a = Softmax(s) y = MatMul(a, present) }"""
    session, reference = block(graph, decode_precision=precision), block(graph, providers=["reference"])
    cache, past = session.bind("past", "present", capacity=(2, 6, 8), shape=(2, 0, 8)), np.zeros((2, 0, 8), "f4")
    for _ in range(4):
        given = feeds(1)
        y, past = reference.run(given | {"past": past}).values()
        assert relative_error(session.run(given, bindings=[cache])["y"], y) < (1e-5 if precision == "model" else 5e-3)
    assert str(cache.device) == "cuda:0" and cache.transfers.uploads == cache.transfers.downloads == 0
    assert cache.transfers.in_place_writes == 4 or precision == "fp16"
    assert relative_error(cache.read(), past) < 1e-3


@pytest.mark.parametrize("start", [-3, 9])
def test_a_bad_position_leaves_a_bound_cache_as_it_was(cupy, start):
    graph = (
        "g (float[1, 6, 8] past, float[1, 1, 8] x, int64[1] at) => (present) { present = TensorScatter(past, x, at) }"
    )
    session, held = refrt.load(parse_model(graph, opset=24), device="cuda"), W[None, :6]
    cache = session.bind("past", "present", capacity=held.shape)
    cache.write(held)
    with pytest.raises(refrt.InvalidInputError):
        session.run({"x": np.ones((1, 1, 8), "f4"), "at": np.array([start])}, bindings=[cache])
    np.testing.assert_array_equal(cache.read(), held)


def test_a_run_waits_for_the_work_that_fills_a_device_feed(cupy):
    given = feeds()
    with cupy.cuda.Stream(non_blocking=True):
        y = block().run({"x": cupy.asarray(given["x"]) * 1}, as_tensors=True)["y"]
    assert relative_error(y.numpy(), expected(given)) < 1e-5


def test_a_returned_tensor_never_is_a_weight(cupy):
    session = block("g (int64[1] x) => (float[] y) { y = Reshape(w, x) }")
    session.run({"x": np.array([64])}, as_tensors=True)["y"].data.fill(0)
    np.testing.assert_array_equal(session.run({"x": np.array([64])})["y"], W.ravel())


def test_dlpack_makes_the_consumers_stream_wait(cupy):
    y = eager.tensor([1.0, 2.0], device="cuda") * 3
    assert y.__dlpack_device__() == (2, 0)
    consumer = cupy.cuda.Stream(non_blocking=True)
    y.__dlpack__(stream=consumer.ptr)
    with consumer:
        assert y.data.get().tolist() == [3, 6]
    assert np.may_share_memory(cupy.from_dlpack(y), y.data)


def test_running_out_of_memory_leaves_the_session_usable(cupy):
    session, given = block(), feeds()
    session.run(given)
    pool, large = cupy.get_default_memory_pool(), {"x": np.zeros((1 << 15, 8, 8), "f4")}
    pool.free_all_blocks()
    try:
        for room in (1 << 20, 12 << 20):  # For the feed, and then for a value within the run.
            pool.set_limit(size=pool.total_bytes() + room)
            with pytest.raises(refrt.ProviderError, match="out of memory"):
                session.run(large)
    finally:
        pool.set_limit(size=0)
    assert relative_error(session.run(given)["y"], expected(given)) < 1e-5


def test_streams_are_exported_with_their_cuda_handle(cupy):
    provider = cuda.create_provider("", ProviderSettings())
    producer, consumer = provider.create_stream(), provider.create_stream()
    with refrt_capi.export_stream(producer) as exported:
        imported = refrt_capi.import_stream(exported.address)
        assert imported.handle == producer.native.ptr != 0
        tensor = provider.memory.upload(W, producer)
        notification = imported.create_notification()
        notification.activate()
        notification.wait_on_host()
        np.testing.assert_array_equal(provider.memory.download(tensor, consumer), W)
        notification.release()
        tensor, notification = provider.memory.upload(-W, producer), producer.create_notification()
        notification.activate()
        notification.wait_on_device(consumer)
        np.testing.assert_array_equal(provider.memory.download(tensor, consumer), -W)
    with pytest.raises(refrt.ProviderError, match="released"):
        producer.flush()


def test_eager_calls_follow_their_inputs_and_count_the_moves(cupy):
    with eager.EagerContext().activate() as context:
        with eager.device("cuda"):
            x, made = eager.tensor(W), ops.constant_of_shape([2])
            with eager.device("cpu"):
                assert str(eager.tensor(W).device) == "cpu"
        y = ops.reshape(ops.softmax(x @ W) * 2, ops.shape(x))[1:]
        assert {str(t.device) for t in (x, y, made)} == {"cuda:0"}
        assert context.transfers == eager.TransferStats(uploads=1, upload_bytes=W.nbytes)
        assert relative_error(y.numpy(), ops.softmax(W @ W).numpy()[1:] * 2) < 1e-5
        assert ops.loop(3, None, x, body=lambda i, cond, x: (cond, x + x)).tolist() == (W * 8).tolist()


def test_an_operator_that_the_gpu_lacks_warns_once(cupy):
    context, x = eager.EagerContext(), eager.tensor([2, 1, 2], device="cuda")
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [context.dispatch("Unique", [x]) for _ in range(2)]
    assert [(w.category, w.filename) for w in caught] == [(eager.CpuFallbackWarning, __file__)]
    assert (results[1].tolist(), str(results[1].device), context.transfers.fallbacks) == ([1, 2], "cuda:0", 2)


def test_a_strict_context_moves_nothing(cupy):
    context, x = eager.EagerContext(strict=True), eager.tensor(W, device="cuda")
    assert context.dispatch("Add", [x, 1]).tolist() == (W + 1).tolist()
    with pytest.raises(refrt.InvalidInputError, match='input "B" is on cpu'):
        context.dispatch("Add", [x, W])
    with pytest.raises(refrt.UnsupportedError, match="does not run on cuda:0"):
        context.dispatch("Unique", [x])


def test_eager_refuses_two_gpus_at_once(stand_in):
    with pytest.raises(refrt.InvalidInputError, match="cuda:0 and cuda:1"):
        eager.tensor(W, device="cuda") + eager.tensor(W, device="cuda:1")


@pytest.mark.parametrize(
    ("body", "bad", "message"),
    [
        ("Gather(t, x)", [1, 3], "index 3 is out of range for axis 0 of size 3"),
        ("GatherElements(t, x)", [-4, 1], "index -4 is out of range"),
        ("ScatterElements(t, x, x)", [1, 7], "index 7 is out of range"),
        ("Div(x, x)", [1, 0], "an integer is divided by zero"),
        ("Mod(x, x)", [0, 1], "an integer is divided by zero"),
    ],
)
def test_a_replay_refuses_what_a_run_refuses(cupy, body, bad, message):
    model = parse_model(f"g (int64[2] x) => (int64[] y) {{ [it] r = {body} y = Neg(r) }}", t=np.int64([5, 6, 7]))
    session, good = refrt.load(model, providers=["cuda"], strict=True), {"x": np.int64([2, 1])}
    run = session.capture(good)
    assert not run.report.declines
    for call in session.run, run.replay:
        with pytest.raises(refrt.InvalidInputError, match=f'node "it".*{message}'):
            call({"x": np.int64(bad)})
    assert run.replay(good)["y"].tolist() == session.run(good)["y"].tolist() and run.launches == 2


def test_a_recording_waits_once_for_all_its_checks(stand_in):
    def waits(body):
        model = parse_model(f"g (int64[2] x) => (int64[] y) {{ {body} }}")
        return counted("waits", refrt.load(model, providers=["cuda"]).capture({"x": np.int64([1, 1])}).replay)

    assert waits("a = Gather(x, x) b = Div(a, x) y = Gather(b, a)") == waits("y = Neg(x)") + 1


def test_a_long_product_is_recorded(cupy):
    model = parse_model("g (float[] x) => (float[] y) { y = MatMul(x, x) }")
    run = refrt.load(model, providers=["cuda"]).capture({"x": np.zeros(5000, "f4")})
    assert not run.report.declines and run.replay({"x": np.ones(5000, "f4")})["y"] == 5000
