"""What is closed or dropped frees its weights, files and mappings at once. The cycle collector is off throughout."""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

import refrt
import refrt.compat
from refrt import webnn
from refrt.model import source
from refrt.serving import ModelArtifact, Runner, RunnerCache, Runtime
from refrt.session.planning import cache as plan_cache
from tests.serving.gates import until
from tests.support import parse_model
from tests.tflite import building

SIDE = 600
W = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
X = {"x": np.ones((1, SIDE), np.float32)}
HEAD = f"g (float[n, {SIDE}] x) => (y)"
everywhere = pytest.mark.parametrize("providers", [["jit"], ["reference"]], ids=["jit", "reference"])


def open_files():
    maps = Path("/proc/self/maps")
    mapped = [line for line in maps.read_text().splitlines() if "deleted" in line] if maps.exists() else []
    return len(os.listdir("/dev/fd")), len(mapped)


def assert_leaves_nothing(work):
    """Whatever `work` returns stays alive during the count."""
    work()  # Imports, kernels and the helper process.
    gc.collect()
    gc.disable()
    files, threads = open_files(), set(threading.enumerate())
    tracemalloc.start()
    try:
        _kept = work()
        until(lambda: not any(thread.name.startswith("refrt-") for thread in set(threading.enumerate()) - threads))
        left = tracemalloc.get_traced_memory()[0], open_files()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert left[0] < W.nbytes / 3 and left[1] == files


def product(nodes="p = MatMul(x, w) y = Neg(p)", **options):
    return parse_model(f"{HEAD} {{ {nodes} }}", w=W, **options)


def typed_field():
    model = product()
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w", TensorProto.FLOAT, W.shape, W.ravel()))
    return model


def constant_node():
    model = typed_field()
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    return model


def within_a_branch():
    branches = "then_branch = a () => (t) { t = MatMul(x, w) }, else_branch = b () => (e) { e = Neg(x) }"
    model = product(f"s = ReduceSum<keepdims = 0>(x) c = Cast<to = 9>(s) p = If(c) <{branches}> y = Neg(p)")
    model.graph.node[2].attribute[0].g.initializer.append(model.graph.initializer.pop())
    return model


def tflite_product():
    operands = [building.Tensor(X["x"], name="x"), building.constant(W), building.constant(W[0])]
    layer = building.Operator(
        "FULLY_CONNECTED", operands, [building.result(name="y")], building.options("FullyConnected")
    )
    return building.build(building.Subgraph([layer]))


def saved(model, **options):
    onnx.save(model, "model.onnx", **options)
    return "model.onnx"


def compiled():
    refrt.load(product(), ep_context=refrt.EpContextDumpConfig(file_path="model_ctx.onnx", embed_mode=0))
    return "model_ctx.onnx"


MODELS = {
    "proto": product,
    "file": lambda: saved(product()),
    "external data": lambda: saved(product(), save_as_external_data=True),
    "IR with external data": lambda: ir.load(saved(product(), save_as_external_data=True)),
    "typed field": typed_field,
    "constant node": constant_node,
    "folded": lambda: product("a = Neg(w) b = Abs(a) c = Transpose(b) p = MatMul(x, c) y = Neg(p)"),
    "constant result": lambda: product("p = Neg(x) y = Neg(w)"),
    "branch": within_a_branch,
    "convolution": lambda: parse_model(
        f"{HEAD} {{ i = Reshape(x, s) p = Conv<pads = [1, 1, 1, 1]>(i, w) y = Relu(p) }}",
        w=W.reshape(-1, 25, 3, 3),
        s=np.array([1, 25, 4, 6]),
    ),
    "tflite": tflite_product,
}


@pytest.fixture(autouse=True)
def every_file_is_large(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_MAX_BYTES_READ_WHOLE", 0)
    monkeypatch.chdir(tmp_path)


def used(model, inner="p", **options):
    session = refrt.load(model, **options)
    assert session.run(X)["y"].dtype == session.outputs[0].dtype
    session.run(X, [inner])
    return session


@everywhere
@pytest.mark.parametrize("kind", MODELS)
def test_a_closed_session(providers, kind):
    model = MODELS[kind]()

    def work():
        with used(model, "y" if kind == "tflite" else "p", providers=providers) as session:
            return session

    assert_leaves_nothing(work)


@everywhere
@pytest.mark.parametrize("kind", ["file", "constant node", "branch"])
def test_a_dropped_session(providers, kind):
    model = MODELS[kind]()
    assert_leaves_nothing(lambda: used(model, providers=providers).inputs)


@pytest.mark.parametrize("options", [{"precision": "float64"}, {"decode_precision": "fp16"}, {"profiling": True}])
def test_other_options(options):
    model = typed_field()
    assert_leaves_nothing(lambda: used(model, **options).profile)


def test_a_compiled_model():
    model = compiled()

    def work():
        with used(model, "y", allow_native_code=True) as session:
            return session

    assert_leaves_nothing(work)


@everywhere
def test_a_captured_run_and_bindings_that_outlive_the_close(providers):
    def work():
        with refrt.load(product(), providers=providers) as session:
            bindings = [session.bind("x", buffer=X["x"]), session.bind(output="y", capacity=(1, SIDE))]
            captured = session.capture(bindings=bindings)
        assert captured.segments
        return session, captured, bindings

    assert_leaves_nothing(work)


@everywhere
@pytest.mark.parametrize("nodes", ["y = MatMul(p, absent)", "y = Unheard(p)", "y = Add<wrong = 1>(p, p)"])
def test_a_load_that_fails(providers, nodes):
    path = saved(product(f"v = Neg(w) p = MatMul(x, v) {nodes}"))

    def work():
        with contextlib.suppress(refrt.RefrtError):
            refrt.load(path, providers=providers)
            pytest.fail("it loads")

    assert_leaves_nothing(work)


def test_a_load_that_fails_while_its_graph_is_built():
    model = constant_node()
    model.graph.node[-1].input[0] = "absent"

    def work():
        with contextlib.suppress(refrt.InvalidModelError):
            refrt.load(model)
            pytest.fail("it loads")

    assert_leaves_nothing(work)


def test_no_cycle_holds_the_message_of_a_model_with_functions():
    model = product("y = local.F(x, w)", imports='"local": 1')
    text = '<domain: "local", opset_import: ["": 21]> F (a, b) => (c) { c = MatMul(a, b) }'
    model.functions.append(onnx.parser.parse_function(text))

    def messages():
        return sum(type(item) is onnx.FunctionProto for item in gc.get_referents(*gc.get_objects()))

    gc.collect()
    gc.disable()
    try:
        before = messages()
        refrt.load(model).run(X)
        assert messages() == before
    finally:
        gc.enable()


def failing():
    return product("p = MatMul(x, w) i = Cast<to = 7>(p) y = Gather(w, i)").SerializeToString()


@everywhere
def test_a_run_that_fails(providers):
    model = failing()

    def work():
        with contextlib.suppress(refrt.InvalidInputError):
            refrt.load(model, providers=providers).run({"x": X["x"] * 1e6})
            pytest.fail("it runs")

    assert_leaves_nothing(work)


@everywhere
def test_an_evicted_plan(providers, monkeypatch):
    monkeypatch.setattr(plan_cache, "_MAX_PLANS", 1)
    model = product("v = Neg(w) p = MatMul(x, v) q = Abs(x) y = Neg(x)")
    session = refrt.load(model, providers=providers, kernel_cache_size=1)
    assert_leaves_nothing(lambda: [session.run(X, [name])[name].shape for name in "pq"])


def test_a_session_of_the_compatible_interface():
    path = saved(product())
    assert_leaves_nothing(lambda: refrt.compat.InferenceSession(path).run(None, X))


@pytest.mark.parametrize("closes", [True, False])
@pytest.mark.parametrize("fails", [True, False])
@pytest.mark.parametrize("make", [Runner, RunnerCache, Runtime])
def test_a_server(make, fails, closes):
    model = ModelArtifact(failing() if fails else product().SerializeToString())

    def work():
        server, arguments = (Runner(model), ()) if make is Runner else (make(), (model,))

        async def both_ways():
            with contextlib.suppress(refrt.InvalidInputError):
                server.run(*arguments, {"x": X["x"] * 1e6})
            with contextlib.suppress(refrt.InvalidInputError):
                await server.run_async(*arguments, {"x": X["x"] * 1e6})

        asyncio.run(both_ways())
        if closes:
            server.close()
            return server
        return None

    assert_leaves_nothing(work)


def test_a_runtime_that_fell_back_and_a_cache_whose_compile_failed():
    data = product().SerializeToString()

    def compiler(model, key):
        session = refrt.load(model.data)
        if key.device != "cpu":
            raise refrt.ProviderError("the device fell over")
        return session

    def work():
        runtime = Runtime(fallback="cpu", compiler=compiler)
        runtime.run(bytearray(data), X)
        with contextlib.suppress(refrt.ProviderError):
            RunnerCache(compiler=compiler).run(bytearray(data), X)
        return runtime.first_error

    assert_leaves_nothing(work)


def test_a_runner_that_leaves_its_cache():
    large, small = product().SerializeToString(), parse_model(f"{HEAD} {{ y = Neg(x) }}").SerializeToString()
    with RunnerCache(max_entries=1) as cache:
        assert_leaves_nothing(lambda: [cache.run(bytearray(model), X) for model in (large, small)])


@pytest.mark.parametrize("closes", [True, False])
def test_a_webnn_graph(closes):
    context = webnn.ML().create_context()

    def work():
        builder = webnn.MLGraphBuilder(context)
        weight = builder.constant(W.copy())
        builder.neg(builder.constant(W + 1))  # No output needs it.
        graph = builder.build(builder.matmul(builder.input("x", (1, SIDE)), weight))
        context.compute(graph, X)
        graph.compile_program().run(X)
        if closes:
            graph.close()
            return graph, builder, weight
        return None

    assert_leaves_nothing(work)


def test_a_closed_session_still_describes_itself():
    with refrt.load(product()) as session:
        pass
    assert [placement.operator for placement in session.placements] == ["MatMul", "Neg"]
    assert [meta.name for meta in (*session.inputs, *session.outputs)] == ["x", "y"]


def test_a_session_serves_the_handlers_of_the_exit():
    script = f"""if True:
        import atexit
        atexit.register(lambda: print(session.run({{"x": [[0.0] * {SIDE}]}}, ["p"])["p"].sum()))
        import refrt.model.source
        refrt.model.source._MAX_BYTES_READ_WHOLE = 0
        session = refrt.load({saved(product())!r}, providers=["reference"])"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "0.0\n"
