import os

import numpy as np
import pytest

from tests.cli.calling import call
from tests.support import parse_model

W = np.random.default_rng(0).standard_normal((16, 16), np.float32) / 4
NORM = """g (TYPE[4, 16] x) => (TYPE[4, 16] y) {
    [project] h = MatMul(x, w)
    [amplify] big = Mul(h, gain)
    [square] s = Mul(big, big)
    [average] m = ReduceMean<axes=[-1]>(s)
    [root] r = Sqrt(m)
    [divide] n = Div(big, r)
    [squash] y = Tanh(n)
}"""


def norm(dtype, gain):
    kind = "float" if dtype == np.float32 else "float16"
    return parse_model(NORM.replace("TYPE", kind), opset=17, w=W.astype(dtype), gain=dtype(gain))


def by_name(result):
    return {node["name"]: node for node in result.report["nodes"]}


def test_a_sound_float16_model_agrees(compare):
    result = compare(norm(np.float32, 2), norm(np.float16, 2), "--allow", "types")
    assert (result.status, result.report["keep_float32"], result.report["first_non_finite"]) == (0, [], None)
    assert len(result.report["nodes"]) == 7
    assert all(1e-5 < node["own"] < 2e-3 for node in result.report["nodes"])
    assert compare(norm(np.float32, 2), norm(np.float16, 2), "--allow", "types", "--tolerance", "1e-5").status == 1


def test_an_overflow_is_traced_to_its_node_and_not_to_those_that_inherit_it(compare):
    result = compare(norm(np.float32, 1000), norm(np.float16, 1000))
    assert result.status == 1
    assert result.report["first_non_finite"] == {"name": "square", "operator": "Mul", "kind": "overflow"}
    assert result.report["keep_float32"] == ["square", "average", "root"]
    nodes = by_name(result)
    assert nodes["squash"]["own"] < 1e-3 < 0.5 < nodes["squash"]["accumulated"]
    assert 'The first overflow: node "square"' in result.err


def test_a_wrong_rewrite_is_found_among_renamed_values(compare):
    graph = "g (float[4, 16] in) => (float[4, 16] out) { t0 = MatMul(in, w) t1 = Mul(t0, k) out = Softsign(t1) }"
    original = "g (float[4, 16] x) => (float[4, 16] y) { [a] h = MatMul(x, w) [b] s = Add(h, h) [c] y = Tanh(s) }"
    result = compare(parse_model(original, w=W), parse_model(graph, w=W, k=np.float32(2)))
    assert [(node["original"], node["own"] > 0.01) for node in result.report["nodes"]] == [("a", 0), ("b", 0), ("c", 1)]
    assert (result.status, result.report["keep_float32"]) == (1, [])


@pytest.mark.parametrize(
    "body",
    [
        """xd = DequantizeLinear(xq, s, z) wd = DequantizeLinear(w, ws)
        [product] h = MatMul(xd, wd) q = QuantizeLinear(h, s, low)""",
        "[product] q = QLinearMatMul(xq, s, z, w, ws, z, s, low)",
    ],
)
def test_a_quantized_product_that_absorbs_its_relu(compare, body):
    original = "g (float[4, 16] x) => (float[4, 16] y) { [product] h = MatMul(x, w) r = Relu(h) y = Tanh(r) }"
    converted = f"""g (float[4, 16] x) => (float[4, 16] y) {{
        xq = QuantizeLinear(x, s, z) {body} d = DequantizeLinear(q, s, low) y = Tanh(d)
    }}"""
    weights = {"w": np.rint(W * 100).astype(np.int8), "ws": np.float32(0.01), "s": np.float32(0.04)}
    result = compare(parse_model(original, w=W), parse_model(converted, z=np.int8(0), low=np.int8(-128), **weights))
    product = by_name(result)["product"]
    assert product["original"] == "product"
    assert 0.01 < product["own"] < 0.04
    assert (result.report["culprit"], result.report["keep_float32_error"] < 0.01) == ("product", True)


def test_unrelated_models_do_not_agree_whatever_is_allowed(compare):
    other = parse_model("g (float[2] a, float[2] b) => (float[2] y) { y = Add(a, b) }")
    assert compare(norm(np.float32, 1), other, "--allow", "all").status == 1


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(x, lowest) b = Add(a, lowest) y = Max(b, x)",
        "a = RandomNormalLike(x) b = RandomNormalLike(x) s = Sub(a, b) y = Add(s, x)",
        "n = Shape(x) f = Cast<to=1>(n) s = Mul(f, share) c = Cast<to=7>(s) y = Slice(x, zero, c)",
        "bits = BitCast<to=6>(x) y = Cast<to=1>(bits)",
    ],
    ids=["overflow", "draws", "sizes in floats", "bits"],
)
def test_a_model_agrees_with_itself(compare, body):
    constants = {"lowest": np.finfo(np.float32).min, "share": np.float32(0.7), "zero": [0]}
    model = parse_model(f"g (float[10] x) => (float[n] y) {{ {body} }}", opset=26, **constants)
    result = compare(model, model, "--tolerance", "1e-6")
    assert result.status == 0, result.err


def test_both_models_may_come_through_pipes():
    pipes = [os.pipe(), os.pipe()]
    for (_, entrance), dtype in zip(pipes, (np.float32, np.float16), strict=True):
        with open(entrance, "wb") as file:
            file.write(norm(dtype, 2).SerializeToString())
    result = call("compare", *(f"/dev/fd/{outlet}" for outlet, _ in pipes), "--allow", "types")
    for outlet, _ in pipes:
        os.close(outlet)
    assert (result.status, "The models agree" in result.out) == (0, True), result.err
