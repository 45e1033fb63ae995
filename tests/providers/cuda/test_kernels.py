"""Each kind of generated kernel, held to the judge. `test_twins.py` has many more shapes and operators."""

import numpy as np
import pytest

import refrt
from refrt.compiler.lowering.table import LOWERINGS, lowers
from tests.ops.accuracy import CASES
from tests.providers.cuda.networks import EVERY_TERM, FLOATS, normal, typed_model
from tests.providers.cuda.twins import check, check_node, load
from tests.providers.jit import twins as jit
from tests.support import node_model, parse_model

CONTRIB = {"domain": "com.microsoft", "opset": 1}


@pytest.mark.parametrize("element", FLOATS)
def test_every_term_of_a_formula(cupy, element):
    feeds = {"x": normal(6, 40, dtype=FLOATS[element]), "i": np.int64([0, -1, 2, 2, -6, 5])}
    check(typed_model(EVERY_TERM, element), feeds, tolerance=1e-5)


def test_an_operator_that_is_lowered_once_runs_fused_on_both_back_ends(cupy, monkeypatch):
    """The example of docs/architecture.md."""
    model = parse_model(
        "g (float[2, 8] x) => (float[] y) { p = MatMul(x, w) c = Cosh(p) y = Add(c, x) }", w=normal(8, 8)
    )
    feeds = {"x": normal(2, 8, scale=0.3)}

    def kernels(session):
        return jit.kernels_run(session, feeds)

    assert "Cosh" in kernels(load(model))
    monkeypatch.setitem(LOWERINGS, ("", "Cosh"), None)

    @lowers("Cosh")
    def cosh(x):
        return (x.apply("exp") + (-x).apply("exp")) / 2

    assert kernels(jit.check(model, feeds, targets=jit.TARGETS[:1])) == kernels(check(model, feeds)) == ["MatMul"]


def test_infinities_and_nan_pass_through(cupy):
    graph = "g (float[4, 2] x) => (float[4, 2] y, float[4, 2] z) { r = Relu(x) y = Sigmoid(r) z = Softmax(x) }"
    check(parse_model(graph), {"x": np.array([[np.nan, 1], [-np.inf, 2], [np.inf, 0], [-np.inf, -np.inf]], "f4")})


def test_a_transposed_operand_passes_through_tiles(cupy):
    graph = """g (float16[2, 35, 70] x, float16[2, 70, 35] z) => (float16[] y) {
        t = Transpose<perm = [0, 2, 1]>(x) y = Add(z, t) }"""
    check(parse_model(graph), {"x": normal(2, 35, 70, dtype="f2"), "z": normal(2, 70, 35, dtype="f2")})


def test_a_callers_slice_may_start_anywhere_and_run_backwards(cupy):
    session = load(parse_model("g (float[n, 8] x) => (float[n, 8] y) { y = Neg(x) }"))
    host = normal(33)
    for view in (
        lambda x: x[1:].reshape(4, 8),
        lambda x: x[:32].reshape(4, 8)[::-1],
        lambda x: x[:30].reshape(3, 10)[:, :8],
    ):
        np.testing.assert_array_equal(session.run({"x": view(cupy.asarray(host))})["y"], -view(host))
    target = cupy.zeros(33, "f4")
    session.run({"x": host[1:].reshape(4, 8)}, bindings=[session.bind(output="y", buffer=target[1:].reshape(4, 8))])
    np.testing.assert_array_equal(target.get(), [0, *-host[1:]])


def test_a_fused_chain_names_the_node_that_fails(cupy):
    model = parse_model("g (float[] x, float[] y) => (float[] z) { [sum] a = Add(x, y) z = Tanh(a) }")
    with pytest.raises(refrt.InvalidInputError, match=r'node "sum".*do not broadcast'):
        load(model).run({"x": normal(2), "y": normal(3)})


@pytest.mark.parametrize(
    ("element", "x", "w", "attributes"),
    [
        ("float", (2, 4, 9), (6, 2, 3), "group = 2, dilations = [2], pads = [1, 2]"),
        ("float16", (2, 3, 8, 7), (6, 3, 3, 2), 'strides = [2, 1], auto_pad = "SAME_LOWER"'),
        ("float16", (2, 6, 6, 5), (6, 1, 3, 3), "group = 6, pads = [1, 0, 2, 1]"),
    ],
)
def test_convolutions_with_their_epilogues(cupy, element, x, w, attributes):
    dtype = FLOATS[element]
    graph = (
        f"g (T[] x) => (T[] y) {{ c = Conv<{attributes}>(x, w, b) n = BatchNormalization(c, b, b, b, v) y = Relu(n) }}"
    )
    weights = {"w": normal(*w, dtype=dtype), "b": normal(6, dtype=dtype), "v": abs(normal(6, dtype=dtype))}
    check(typed_model(graph, element, **weights), {"x": normal(*x, dtype=dtype)})


@pytest.mark.parametrize(("bits", "block", "rows", "dtype"), [(4, 32, 1, "f2"), (2, 16, 3, "f4"), (8, 64, 9, "f2")])
def test_weights_of_a_few_bits(cupy, bits, block, rows, dtype):
    random, blocks = np.random.default_rng(0), 3
    codes = random.integers(256, size=(10, blocks, block * bits // 8), dtype=np.uint8)
    zeros = random.integers(256, size=10 * -(-blocks * bits // 8), dtype=np.uint8)
    inputs = [normal(rows, blocks * block, dtype=dtype), codes, normal(10 * blocks, dtype=dtype, scale=0.02), zeros]
    attributes = {"K": blocks * block, "N": 10, "bits": bits, "block_size": block}
    session = check_node("MatMulNBits", *inputs, constant=[1, 2, 3], **attributes, **CONTRIB)
    assert not session.counters.reference_fallbacks


@pytest.mark.parametrize(
    ("x", "y", "fmod"), [(np.int64([2**62 + 1]), np.int64([7]), 1), (np.float32([1e10]), np.float32([-7]), 0)]
)
def test_remainders_that_cupy_would_round_are_exact(cupy, x, y, fmod):
    model, feeds = node_model("Mod", [x, y], opset=28, fmod=fmod)
    assert load(model).run(feeds)["y0"] == x % y


@pytest.mark.parametrize("name", CASES)
def test_long_sums_and_extreme_rows(cupy, name):
    CASES[name].check("cuda")


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, x)",
        "y = AveragePool<kernel_shape = [2]>(x)",
        "y = Conv(x, w, b)",
        "f = Flatten(x) y = Gemm<alpha = 2.0>(f, long, b)",
    ],
)
def test_subnormals_survive(cupy, body):
    weights = {"w": np.ones((1, 1, 2), "f4"), "b": np.float32([2.0**-140]), "long": np.ones((1100, 1), "f4")}
    model, feeds = parse_model(f"g (float[] x) => (float[] y) {{ {body} }}", **weights), {}
    feeds["x"] = np.full((1, 1, 1100), 2.0**-145, "f4")
    y, expected = (refrt.load(model, providers=[name]).run(feeds)["y"] for name in ("cuda", "reference"))
    assert expected.all() and (y == expected).all()
