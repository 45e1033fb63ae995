"""Sums, products and norms are right whatever their length and range, on each target. NumPy in float64 decides."""

import numpy as np
import pytest

from refrt.providers.jit.codegen.target import host_targets
from tests.providers.jit.twins import load, machine_of, random
from tests.support import node_model, parse_model

pytestmark = pytest.mark.parametrize("target", host_targets())

TENTH = np.float32(0.1)
"""Equal terms round the same way in each step, which is the worst case for a sum."""
LONG = 300_001
LARGEST = np.finfo(np.float32).max
CONSTANT_ROWS = np.repeat(np.float32([0.1, 3.3, 1234.567, -77.7, 10000.1, 1e30, -LARGEST])[:, None], 771, 1)


def tenths(*shape):
    return np.full(shape, TENTH)


def ones(*shape):
    return np.ones(shape, np.float32)


def run_model(model, feeds, target):
    session = load(model, target)
    first, *_ = session.run(feeds).values()
    assert {placement.provider for placement in session.placements} == {"jit"}
    assert machine_of(session).fallbacks == 0
    return first


def run(target, name, *inputs, **options):
    return run_model(*node_model(name, inputs, **options), target)


def assert_close(actual, exact, rtol=1e-5, atol=0):
    np.testing.assert_allclose(np.float64(actual), np.broadcast_to(np.float64(exact), actual.shape), rtol, atol)


@pytest.mark.parametrize("constant", [[], [1]])
@pytest.mark.parametrize(("rows", "inner", "columns"), [(1, 3_000_001, 1), (13, 70_001, 70), (2, 1500, 3)])
def test_long_matrix_products(rows, inner, columns, constant, target):
    a, b = tenths(rows, inner) * np.arange(1, rows + 1, dtype=np.float32)[:, None], ones(inner, columns)
    b[-1] = np.arange(columns) * 100
    assert_close(run(target, "MatMul", a, b, constant=constant), np.float64(a) @ b)


def test_one_trace_of_a_product_serves_short_and_long_sums_and_keeps_infinity(target):
    session = load(parse_model("g (float[2, k] a, float[k, 64] b) => (y) { y = MatMul(a, b) }"), target)
    for inner in (5, 8192, 8320, 32768, 33280, 65536, 9):
        a = tenths(2, inner)
        a[1, 0] = np.inf
        assert_close(session.run({"a": a, "b": ones(inner, 64)})["y"], a.sum(1, np.float64, keepdims=True))


@pytest.mark.parametrize(
    ("name", "image", "filters", "attributes"),
    [
        ("Conv", (1, 3001, 7, 7), (3, 3001, 7, 7), {}),
        ("Conv", (1, 1, LONG + 2), (2, 1, LONG), {}),
        ("Conv", (1, 3, LONG + 2), (3, 1, LONG), {"group": 3}),
        ("ConvTranspose", (1, LONG, 1), (LONG, 2, 2), {"strides": [2]}),
    ],
)
def test_long_convolutions(name, image, filters, attributes, target):
    terms = filters[0] if name == "ConvTranspose" else np.prod(filters[1:])
    assert_close(run(target, name, tenths(*image), ones(*filters), constant=[1], **attributes), terms * float(TENTH))


def test_long_products_with_weights_of_four_bits(target):
    blocks = 20_000
    codes = np.full((3, blocks, 8), 0x99, np.uint8)  # Each is 1 above the zero point.
    attributes = {"K": 16 * blocks, "N": 3, "bits": 4, "block_size": 16, "domain": "com.microsoft", "opset": 1}
    y = run(target, "MatMulNBits", ones(2, 16 * blocks), codes, tenths(3 * blocks), constant=[1, 2], **attributes)
    assert_close(y, 16 * blocks * float(TENTH))


@pytest.mark.parametrize("queries", [1, 5])
def test_attention_over_many_keys_and_in_great_depth(queries, target):
    q, k, v = ones(1, 1, queries, 2), ones(1, 1, LONG, 2), tenths(1, 1, LONG, 3)
    assert_close(run(target, "Attention", q, k, v, opset=23), TENTH)
    k = np.stack([tenths(LONG), np.zeros(LONG, np.float32)])[None, None]
    y = run(target, "Attention", ones(1, 1, queries, LONG), k, np.float32([[[[0], [1]]]]), scale=2.0**-15, opset=23)
    assert_close(y, 1 / (1 + np.exp(LONG * float(TENTH) * 2.0**-15)))


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
def test_sums_along_any_axes_survive_length_and_cancellation(axes, target):
    x = tenths(LONG, 3) if axes == [0] else tenths(3, LONG)
    x[0, 0], x[(-1, 0) if axes == [0] else (0, -1)] = 1e9, -1e9
    assert_close(run(target, "ReduceSum", x, np.array(axes), constant=[1]), x.sum(tuple(axes), float, keepdims=True))


def test_sums_within_other_operators(target):
    x = tenths(LONG, 2)
    assert_close(run(target, "Einsum", x, equation="ij->j"), LONG * float(TENTH), 1e-7)
    assert_close(run(target, "ReduceSumSquare", x), 2 * LONG * float(TENTH) ** 2, 1e-7)
    assert_close(run(target, "CumSum", x, np.array(0), constant=[1]), x.cumsum(0, float), 1e-7)
    assert_close(run(target, "Sum", *[tenths(2)] * 1100), 1100 * float(TENTH), 1e-6)
    y = run(target, "ScatterElements", ones(2), np.zeros(LONG, np.int64), tenths(LONG), reduction="add")
    assert_close(y, [1 + LONG * float(TENTH), 1], 1e-7)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_counts_terms_that_are_too_small_to_change_one(axis, target):
    x = np.full((LONG, 2) if axis == 0 else (2, LONG), -17, np.float32)
    x[0, 0] = x[1, 1] = 0
    e = np.exp(np.float64(x))
    assert_close(run(target, "Softmax", x, axis=axis), e / e.sum(axis, keepdims=True), 2e-6)


@pytest.mark.parametrize("value", [TENTH, -LARGEST, np.float32(1e-42)])
def test_the_mean_of_equal_values_is_that_value(value, target):
    x = np.full((1, 2, 301, 301), value)
    assert (run(target, "ReduceMean", x) == value).all()
    assert (run(target, "GlobalAveragePool", x) == value).all()
    for side in (3, 300):
        assert (run(target, "AveragePool", x, kernel_shape=[side, side]) == value).all()


def standardized(x, epsilon, centre=True):
    deviations = x - x.mean(-1, np.float64, keepdims=True) * centre
    return deviations / np.sqrt((deviations**2).mean(-1, keepdims=True) + np.float32(epsilon))


def hard_rows():
    noise = random(771)
    return np.float32([*CONSTANT_ROWS, noise + 1e4, noise + 1e7, noise * 1e25, np.where(noise > 1, LARGEST, -LARGEST)])


@pytest.mark.parametrize("name", ["Layer", "SkipLayer", "Instance", "Group", "RMS"])
def test_norms_of_rows_that_are_constant_or_have_a_large_mean_or_spread(name, target):
    x = hard_rows()[None]
    _, rows, length = x.shape
    parameters, options = {
        "Layer": ([ones(length)], {}),
        "SkipLayer": ([0 * x, ones(length)], {"domain": "com.microsoft", "opset": 1}),
        "Instance": ([ones(rows), 0 * ones(rows)], {}),
        "Group": ([ones(rows), 0 * ones(rows)], {"num_groups": rows}),
        "RMS": ([ones(length)], {"opset": 23}),
    }[name]
    y = run(target, f"{name}Normalization", x, *parameters, epsilon=1e-12, **options)
    assert_close(y, standardized(x, 1e-12, centre=name != "RMS"), 2e-7, 1e-9)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_spelled_out_norm_of_rows_that_are_constant_or_have_a_large_mean(axis, target):
    graph = f"""g (float[a, b] x) => (y) {{
        mean = ReduceMean<axes=[{axis}]>(x)  d = Sub(x, mean)  p = Mul(d, d)  variance = ReduceMean<axes=[{axis}]>(p)
        v = Add(variance, epsilon)  root = Sqrt(v)  y = Div(d, root) }}"""
    x = hard_rows()[:-2]  # The model itself squares in float32.
    y = run_model(parse_model(graph, opset=13, epsilon=np.float32(1e-12)), {"x": x if axis else x.T.copy()}, target)
    assert_close(y if axis else y.T, standardized(x, 1e-12), 1e-6, 1e-9)


def test_local_response_normalization_of_values_whose_squares_overflow(target):
    x = np.float32([1e25, 1, 2, 3]).reshape(1, 4, 1, 1)
    sums = np.convolve(np.float64(x).ravel() ** 2, np.ones(3), "same").reshape(x.shape)
    for beta in (0.75, 0.5):
        model, feeds = node_model("LRN", [x], size=3, alpha=3.0, beta=beta)
        assert_close(load(model, target).run(feeds)["y0"], x / (1 + sums) ** beta, 1e-6)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_that_no_float_holds_stay_exact(dtype, target):
    kind, most = np.dtype(dtype).name, np.iinfo(dtype).max
    graph = f"""g ({kind}[n] x) => (y) {{
        c = Clip(x, low)  q = Div(c, three)  r = Mod(c, three)  p = Mul(q, three)  whole = Add(p, r)
        above = Greater(whole, low)  kept = Where(above, whole, three)  running = CumSum(kept, zero)
        total = ReduceSum(kept)  y = Concat<axis=0>(running, total) }}"""
    low = most // 4
    model = parse_model(graph, low=dtype(low), three=dtype(3), zero=np.int64(0))
    y = run_model(model, {"x": np.array([low + 1, low - 1, low + 2], dtype)}, target)
    assert y.tolist() == [low + 1, low + 4, 2 * low + 6, 2 * low + 6]


@pytest.mark.parametrize("constant", [[], [1]])
def test_a_long_product_of_bytes_is_exact(constant, target):
    a, b = np.full((2, 33_001), 255, np.uint8), np.full((33_001, 3), 127, np.int8)
    assert (run(target, "MatMulInteger", a, b, constant=constant) == 33_001 * 255 * 127).all()
