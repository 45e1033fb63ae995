import numpy as np
import pytest

from tests.providers.jit.twins import TARGETS, check, check_node, kernels_run, machine_of, random, traces_of
from tests.support import parse_model


@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize(("inner", "columns"), [(1, 1), (3, 17), (64, 48), (131, 65), (700, 130)])
def test_matrix_products_of_odd_sizes(inner, columns, constant):
    right = random(inner, columns)
    given = "" if constant else f", float[{inner}, {columns}] b"
    model = parse_model(
        f"g (float[n, {inner}] a{given}) => (y) {{ y = MatMul(a, b) }}", **({"b": right} if constant else {})
    )
    extra = {} if constant else {"b": right}
    check(model, *({"a": random(rows, inner), **extra} for rows in [*range(1, 10), 49, 265, 601]))


@pytest.mark.parametrize("constant", [(), (0,), (1,)])
@pytest.mark.parametrize(
    ("a", "b"), [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((2, 1, 3, 5), (4, 5, 7)), ((3, 5), (2, 5, 7))]
)
def test_vectors_and_broadcast_batches(a, b, constant):
    check_node("MatMul", random(*a), random(*b), constant=constant, targets=TARGETS[:1])


@pytest.mark.parametrize(("transA", "transB"), [(0, 1), (1, 0)])
def test_gemm(transA, transB):
    a, b = random(*(7, 19)[:: -1 if transA else 1]), random(*(19, 21)[:: -1 if transB else 1])
    check_node("Gemm", a, b, random(7, 1), constant=[1], alpha=0.5, beta=2.0, transA=transA, transB=transB)


def test_float16_weights_accumulate_in_float32():
    check_node("MatMul", random(5, 300, dtype=np.float16), random(300, 70, dtype=np.float16), constant=[1])


def test_nan_and_infinity_stay_in_their_rows():
    a = random(9, 20)
    a[2, 3], a[5, 19] = np.nan, np.inf
    check_node("MatMul", a, random(20, 19), constant=[1])


def test_bias_activation_and_residual_join_the_product_even_across_a_reshape():
    graph = """g (float[b, s, 20] x) => (y) {
        rows = Reshape(x, flat)  p = Gemm(rows, w, bias)  shape = Shape(x)  q = Reshape(p, shape)
        g = Gelu(q)  y = Add(g, x) }"""
    model = parse_model(graph, flat=[-1, 20], w=random(20, 20), bias=random(20))
    feeds = {"x": random(2, 7, 20)}
    assert kernels_run(check(model, feeds), feeds) == ["Gemm"]
    assert len(kernels_run(check(model, feeds, disabled_passes=["fuse_epilogue"]), feeds)) == 2


def test_a_product_that_its_bias_broadcasts_is_not_regrouped():
    graph = "g (float[n, 4] x) => (y) { p = MatMul(x, w)  s = Add(p, bias)  y = Unsqueeze(s, first) }"
    check(parse_model(graph, w=random(4, 1), bias=random(5), first=[0]), {"x": random(7, 4)})


ATTENTION = """g (float[b, s, 3, 20] q, float[b, t, 3, 20] k, float[b, t, 3, 24] v, bool[b, 1, 1, t] mask) => (y) {
    queries = Transpose<perm=[0, 2, 1, 3]>(q)  keys = Transpose<perm=[0, 2, 3, 1]>(k)
    values = Transpose<perm=[0, 2, 1, 3]>(v)  scaled = Mul(queries, scale)  scores = MatMul(scaled, keys)
    masked = Where(mask, scores, lowest)  weights = Softmax(masked)  mixed = MatMul(weights, values)
    y = Transpose<perm=[0, 2, 1, 3]>(mixed) }"""


def attention_feeds(batch, queries, keys):
    mask = random(batch, 1, 1, keys, dtype=bool)
    mask[..., 0] = True
    return {
        "q": random(batch, queries, 3, 20),
        "k": random(batch, keys, 3, 20),
        "v": random(batch, keys, 3, 24),
        "mask": mask,
    }


@pytest.mark.parametrize("disabled", [[], ["fuse_attention"]])
def test_attention_of_odd_lengths(disabled):
    model = parse_model(ATTENTION, scale=np.float32(0.25), lowest=np.float32(-np.inf))
    lengths = [(1, 7, 7), (2, 1, 1), (1, 1, 65), (3, 49, 64), (1, 100, 301)]
    session = check(model, *(attention_feeds(*sizes) for sizes in lengths), disabled_passes=disabled)
    assert ("Softmax" in kernels_run(session, attention_feeds(1, 7, 7))) == bool(disabled)


def test_new_batch_sizes_and_lengths_compile_and_trace_nothing():
    model = parse_model(ATTENTION, scale=np.float32(0.25), lowest=np.float32(-np.inf))
    session = check(model, attention_feeds(1, 1, 1), targets=TARGETS[:1])
    routines = machine_of(session).routines
    for sizes in [(1, 9, 9), (4, 128, 128), (2, 1, 77)]:
        session.run(attention_feeds(*sizes))
    assert (machine_of(session).routines, traces_of(session)) == (routines, 1)


def test_weights_that_attention_also_returns_are_stored():
    graph = ATTENTION.replace("=> (y)", "=> (y, weights, scores)")
    check(parse_model(graph, scale=np.float32(0.25), lowest=np.float32(-1e4)), attention_feeds(2, 5, 9))


def test_a_residual_stream_takes_the_layout_of_its_products():
    graph = """g (float[32, 48] x) => (y) {
        turned = Transpose(x)  h = MatMul(turned, w)  total = Add(h, turned)
        normal = LayerNormalization(total, scale)  y = MatMul(normal, w)
    }"""
    feeds = {"x": random(32, 48)}
    session = check(parse_model(graph, w=random(32, 32), scale=random(32)), feeds, targets=TARGETS[:1])
    assert kernels_run(session, feeds) == ["MatMul", "MatMul", "LayerNormalization", "MatMul"]  # One copy, of x.
