"""The provider's own kernels and products, against the reference provider."""

import ml_dtypes
import numpy as np
import pytest

import refrt
from tests.ops.accuracy import CASES
from tests.providers.cuda.networks import EVERY_FORMULA, ROWS, typed_model
from tests.support import node_model, parse_model, relative_error

FLOATS = {
    "float": ("f4", 2e-6),
    "double": ("f8", 1e-13),
    "float16": ("f2", 1e-3),
    "bfloat16": (ml_dtypes.bfloat16, 8e-3),
}


def normal(*shape, dtype="f4"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def check(model, feeds, tolerance=2e-6):
    session = refrt.load(model, providers=["cuda"], strict=True)
    expected = refrt.load(model, providers=["reference"]).run(feeds)
    for name, y in session.run(feeds).items():
        wanted = expected[name]
        finite = np.isfinite(wanted.astype("f8"))
        assert (y.dtype, y.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_array_equal(y[~finite].astype("f8"), wanted[~finite].astype("f8"), name)
        assert relative_error(y[finite], wanted[finite]) <= tolerance, name


@pytest.mark.parametrize("element", FLOATS)
def test_every_formula_and_reduction(cupy, element):
    dtype, tolerance = FLOATS[element]
    check(typed_model(EVERY_FORMULA, element), {"x": normal(5, 70, dtype=dtype)}, 4 * tolerance)
    for columns in (1, 33, 300):
        check(typed_model(ROWS, element), {"x": normal(3, columns, dtype=dtype)}, 4 * tolerance)


def test_infinities_and_nan_pass_through_fused_kernels(cupy):
    graph = "g (float[4, 2] x) => (float[4, 2] y, float[4, 2] z) { r = Relu(x) y = Sigmoid(r) z = Softmax(x) }"
    check(parse_model(graph), {"x": np.array([[np.nan, 1], [-np.inf, 2], [np.inf, 0], [-np.inf, -np.inf]], "f4")})


@pytest.mark.parametrize(
    ("x", "y"),
    [((2, 3, 4), (4,)), ((3, 1), (2, 1, 5)), ((2, 1, 4), (3, 1)), ((0, 3), (3,)), ((1,), ()), ((4, 1), (4, 1))],
)
def test_broadcasts_and_strided_views(cupy, x, y):
    """Where a row of one element is reduced and then broadcast, the nodes must run one by one."""
    graph = """g (x, y) => (z) <int64[1] last = {-1}, int64[1] start = {-1}, int64[1] end = {-99}> {
        r = Slice(x, start, end, last, last) s = ReduceSum(r, last) a = Add(s, y) m = Mul(a, r) z = Tanh(m) }"""
    model = parse_model(graph.replace("(x, y) => (z)", "(float[] x, float[] y) => (float[] z)"))
    check(model, {"x": normal(*x), "y": normal(*y)})


def test_a_fused_chain_names_the_node_that_fails(cupy):
    model = parse_model("g (float[] x, float[] y) => (float[] z) { [sum] a = Add(x, y) z = Tanh(a) }")
    with pytest.raises(refrt.InvalidInputError, match=r'node "sum".*do not broadcast'):
        refrt.load(model, providers=["cuda"]).run({"x": normal(2), "y": normal(3)})


@pytest.mark.parametrize("element", FLOATS)
def test_matrix_products_of_every_layout(cupy, element):
    dtype, tolerance = FLOATS[element]
    shapes = [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((2, 1, 4, 5), (3, 5, 1)), ((4, 5), (2, 5, 3))]
    for a, b in [*shapes, ((2, 3, 4, 5), (1, 5, 6)), ((1, 1), (1, 7)), ((3, 0), (0, 2))]:
        check(*node_model("MatMul", [normal(*a, dtype=dtype), normal(*b, dtype=dtype)]), tolerance)
    graph = f"""g ({element}[n, 5, 3, 4] x) => ({element}[] y) {{
        q = Transpose<perm = [0, 2, 1, 3]>(x) k = Transpose<perm = [0, 2, 3, 1]>(x) y = MatMul(q, k) }}"""
    for batch in (1, 2):
        check(parse_model(graph), {"x": normal(batch, 5, 3, 4, dtype=dtype)}, tolerance)
    inputs = [normal(*shape, dtype=dtype) for shape in ((5, 3), (4, 5), (4,))]
    check(*node_model("Gemm", inputs, transA=1, transB=1, alpha=0.5, beta=2.0), tolerance)


@pytest.mark.parametrize("element", ["float", "float16"])
@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 4, 9), (6, 2, 3), "group = 2, dilations = [2], pads = [1, 2]"),
        ((2, 3, 8, 7), (6, 3, 3, 2), 'strides = [2, 1], auto_pad = "SAME_LOWER"'),
        ((2, 3, 6, 5), (6, 1, 3, 3), "group = 3, pads = [1, 0, 2, 1]"),
        ((3, 4, 3, 3), (6, 4, 1, 1), "group = 1"),
        ((1, 2, 4, 5, 3), (6, 2, 2, 3, 1), "pads = [1, 0, 0, 0, 1, 1]"),
    ],
)
def test_convolutions_with_their_epilogues(cupy, element, x, w, attributes):
    dtype, tolerance = FLOATS[element]
    graph = f"""g ({element}[] x) => ({element}[] y) {{
        c = Conv<{attributes}>(x, w, b) n = BatchNormalization(c, b, b, b, v) y = Relu(n) }}"""
    weights = {"w": normal(*w, dtype=dtype), "b": normal(6, dtype=dtype), "v": abs(normal(6, dtype=dtype))}
    check(parse_model(graph, **weights), {"x": normal(*x, dtype=dtype)}, tolerance)


@pytest.mark.parametrize("opset", [9, 13])
def test_gemm_before_a_chain_whether_its_bias_is_optional_or_not(cupy, opset):
    graph = "g (float[] x) => (float[] y) { p = Gemm<transB = 1>(x, w, b) y = Relu(p) }"
    check(parse_model(graph, opset=opset, w=normal(4, 5), b=normal(4)), {"x": normal(3, 5)})


@pytest.mark.parametrize(
    ("x", "y", "fmod"), [(np.int64([2**62 + 1]), np.int64([7]), 1), (np.float32([1e10]), np.float32([-7]), 0)]
)
def test_remainders_that_cupy_would_round_are_exact(cupy, x, y, fmod):
    model, feeds = node_model("Mod", [x, y], opset=28, fmod=fmod)
    assert refrt.load(model, providers=["cuda"]).run(feeds)["y0"] == x % y


@pytest.mark.parametrize("causal", [0, 1])
def test_grouped_query_attention(cupy, causal):
    inputs = [normal(1, 3, 16), normal(1, 3, 8), normal(1, 3, 8), None, None, np.int32([2]), np.array(3, np.int32)]
    attributes = {"num_heads": 2, "kv_num_heads": 1, "causal": causal}
    check(*node_model("GroupQueryAttention", inputs, opset=1, domain="com.microsoft", outputs=3, **attributes))


@pytest.mark.parametrize("name", CASES)
def test_long_sums_and_extreme_rows(cupy, name):
    CASES[name].check("cuda")


@pytest.mark.parametrize("with_pads", [0, 1])
def test_what_an_average_counts(cupy, with_pads):
    window = {"kernel_shape": [3, 2], "strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 2, 0], "ceil_mode": 1}
    check(*node_model("AveragePool", [normal(2, 2, 7, 7)], count_include_pad=with_pads, **window))


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, x)",
        "y = Abs(x)",
        "y = AveragePool<kernel_shape = [2]>(x)",
        "y = Conv(x, w, b)",
        "f = Flatten(x) y = Gemm<alpha = 2.0>(f, long, b)",
    ],
)
def test_subnormals_survive_the_providers_own_kernels(cupy, body):
    weights = {"w": np.ones((1, 1, 2), "f4"), "b": np.float32([2.0**-140]), "long": np.ones((1100, 1), "f4")}
    model, feeds = parse_model(f"g (float[] x) => (float[] y) {{ {body} }}", **weights), {}
    feeds["x"] = np.full((1, 1, 1100), 2.0**-145, "f4")
    y, expected = (refrt.load(model, providers=[name]).run(feeds)["y"] for name in ("cuda", "reference"))
    assert expected.all() and (y == expected).all()
