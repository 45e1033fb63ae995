"""Gradient against central differences, at opsets on both sides of each change in the operators that it writes."""

import numpy as np
import onnx
import pytest

import refrt
from refrt.passes.gradient.expansion import DIFFERENTIABLE
from refrt.passes.gradient.rules import PIECEWISE_CONSTANT
from tests.support import parse_model

TRAINING = '"ai.onnx.preview.training": 1'
CONSTANTS = {
    "zero": np.array(0), "one": np.array([1]), "minus": np.array([-1]), "far": np.array([-9]), "back": np.array([-2]),
    "picks": np.array([[0, 2], [2, -1]]), "pairs": np.array([[0, 1], [1, 2], [0, 1]]), "twice": np.array([2, 2]),
    "pads": np.array([1, 0, 1, 2]), "wide": np.array([2, 2, 3]), "labels": np.array([[0, 2], [1, 2]]),
    "spots": np.array([[2, 0], [1, 2]]), "mask": np.array([True, False, True]), "low": np.array(-0.4),
    "yes": np.array(True), "ratio": np.array(0.3),
}  # fmt: skip
M, IMAGE = (2, 3), (2, 4, 5, 6)

UNARY = """Abs Acos Asin Atan Cos Cosh Elu Erf Exp Identity LeakyRelu Neg Reciprocal Relu
    Selu Sigmoid Sin Sinh Softplus Softsign Tan Tanh Transpose Flatten Squeeze HardSigmoid"""
REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare"
ANY_OPSET = [
    *[(f"y = {name}(a)", [M]) for name in UNARY.split()],
    *[(f"y = {name}(a, b)", [(2, 1, 3), (4, 1)]) for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean")],
    *[(f"y = {name}<keepdims=0>(a)", [M]) for name in [*REDUCTIONS.split(), "ReduceSum"]],
    *[(f"y = {name}<axis=1>(a)", [(2, 3, 2)]) for name in ("Softmax", "LogSoftmax")],
    *[
        ("y = MatMul(a, b)", s)
        for s in ([M, (3, 4)], [(2, 1, 2, 3), (4, 3, 2)], [(3,), (2, 3, 4)], [M, (3,)], [(3,), (3,)])
    ],
    ("p = Exp(a) q = Sqrt(p) r = Log(p) s = Pow(q, b) t = ReduceLogSum(s) y = Mul(t, r)", [M, (3,)]),
    ("p = Mul(a, a) q = Sign(a) y = Mul(p, q)", [()]),
    ("y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(a, b, c)", [(3, 2), (4, 3), (4,)]),
    ("y = PRelu(a, b)", [M, (3,)]),
    ("y = Where(mask, a, b)", [M, (2, 1)]),
    ("p = Abs(b) y = Clip(a, low, p)", [(4, 3), ()]),
    ("y = Cast<to=11>(a)", [M]),
    ("y = Dropout(a)", [M]),
    ("y = CumSum<exclusive=1>(a, zero)", [(3, 2)]),
    ("p = Reshape(a, minus) y = Concat<axis=-1>(p, b, p)", [M, (2,)]),
    ("y = Transpose<perm=[1, 2, 0]>(a)", [(2, 3, 4)]),
    ("y = Expand(a, wide)", [(2, 1)]),
    ("y = Gather<axis=1>(a, picks)", [M]),
    ("y = GatherElements<axis=1>(a, picks)", [M]),
    ("y = GatherND(a, pairs)", [M]),
    ("y = ScatterElements<axis=1>(a, spots, b)", [M, (2, 2)]),
    ("y = Slice(a, minus, far, one, back)", [(2, 5)]),
    ("y = Tile(a, twice)", [M]),
    ("y = Pad(a, pads, b)", [M, ()]),
    ('y = Pad<mode="reflect">(a, pads)', [M]),
    ('p = DepthToSpace<blocksize=2, mode="CRD">(a) y = SpaceToDepth<blocksize=2>(p)', [IMAGE]),
    ("y = Conv<group=2, strides=[2, 3], pads=[1, 0, 2, 1], dilations=[2, 1]>(a, b, c)", [IMAGE, (6, 2, 2, 3), (6,)]),
    ('y = Conv<auto_pad="SAME_LOWER", strides=[2, 2]>(a, b)', [IMAGE, (3, 4, 2, 3)]),
    ('y = Conv<auto_pad="SAME_UPPER">(a, b)', [(1, 2, 5), (3, 2, 4)]),
    (
        "y = ConvTranspose<group=2, strides=[2, 2], pads=[1, 0, 0, 1], output_padding=[1, 0]>(a, b, c)",
        [IMAGE, (4, 3, 3, 2), (6,)],
    ),
    ("y = MaxPool<kernel_shape=[3, 2], pads=[1, 0, 1, 1]>(a)", [IMAGE]),
    ("y = AveragePool<kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]>(a)", [IMAGE]),
    ("y = AveragePool<kernel_shape=[2, 2], pads=[1, 0, 1, 1], count_include_pad=1>(a)", [IMAGE]),
    ("p = GlobalAveragePool(a) q = GlobalMaxPool(a) y = Mul(p, q)", [IMAGE]),
    ("v = Exp(c) y = BatchNormalization(a, b, c, b, v)", [IMAGE, (4,), (4,)]),
    ("y = InstanceNormalization(a, b, c)", [IMAGE, (4,), (4,)]),
]
OLD_ONLY = [
    *[(f"y = {name}<axes=[-1, 0], keepdims=0>(a)", [(2, 3, 4)]) for name in ("ReduceSum", "ReduceMean", "ReduceMax")],
    ("p, q = Split<axis=1, split=[1, 2]>(a) r = Mul(p, q) y = Unsqueeze<axes=[0]>(r)", [M]),
]
LOSSES = [
    ("w = Exp(b) y = NegativeLogLikelihoodLoss<ignore_index=1>(a, labels, w)", [(2, 3, 2), (3,)]),
    ('y = SoftmaxCrossEntropyLoss<reduction="none">(a, labels)', [(2, 3, 2)]),
    ('l, p = SoftmaxCrossEntropyLoss<reduction="sum">(a, labels) y = Mul(l, p)', [(2, 3, 2)]),
    ("y = SoftmaxCrossEntropyLoss(a, labels)", [(2, 3, 2)]),
]
NEW_ONLY = [
    *[(f"y = {name}<keepdims=0>(a, back)", [(2, 3, 4)]) for name in [*REDUCTIONS.split(), "ReduceSum"]],
    *[
        (f"y = {name}(a)", [M])
        for name in ("Gelu", 'Gelu<approximate="tanh">', "HardSwish", "Mish", "Swish<alpha=2.0>", "Trilu")
    ],
    ("p, q = Split<axis=1, num_outputs=2>(a) y = CastLike(q, p)", [M]),
    ("y = Celu<alpha=2.0>(a)", [M]),
    ("y = LayerNormalization<axis=1>(a, b, c)", [(2, 3, 4), (3, 4), (4,)]),
    ("y = RMSNormalization(a, b)", [M, (3,)]),
    ("v = Exp(c) y, m, s = BatchNormalization<training_mode=1>(a, b, c, b, v)", [IMAGE, (4,), (4,)]),
    ("y = Dropout<seed=3>(a, ratio, yes)", [(4, 5)]),
]
CASES = [
    (opset, *case)
    for opset, cases in [(11, ANY_OPSET + OLD_ONLY), (12, LOSSES), (28, ANY_OPSET + LOSSES + NEW_ONLY)]
    for case in cases
]


def load(graph, opset=21, **constants):
    model = parse_model(graph, opset=opset, imports=TRAINING, **constants)
    return refrt.load(model, providers=["reference"], optimization="none", precision="float64")


def declared(names, shapes):
    return ", ".join(
        f"double[{', '.join('?' * len(s))}] {n}".replace("[]", "") for n, s in zip(names, shapes, strict=True)
    )


@pytest.mark.parametrize(("opset", "body", "shapes"), CASES, ids=lambda value: str(value)[:60])
def test_against_differences(opset, body, shapes):
    rng, names = np.random.default_rng(0), "abc"[: len(shapes)]
    graph = f"""g ({declared(names, shapes)}) => (loss, {", ".join(f"d{n}" for n in names)}) {{
        {body}
        loss = Sin(y)
        {", ".join(f"d{n}" for n in names)} = ai.onnx.preview.training.Gradient
            <xs=[{", ".join(f'"{n}"' for n in names)}], y="loss">({", ".join(names)})
    }}"""
    session = load(graph, opset, **{name: value for name, value in CONSTANTS.items() if name in body})
    feeds = {n: np.array(rng.uniform(0.2, 0.9, s) * rng.choice([-1, 1], s)) for n, s in zip(names, shapes, strict=True)}
    gradients = session.run(feeds)
    for name, x in feeds.items():
        direction = rng.normal(size=x.shape)
        up, down = (session.run(feeds | {name: np.array(x + h * direction)})["loss"].sum() for h in (1e-6, -1e-6))
        assert gradients[f"d{name}"].shape == x.shape
        assert (gradients[f"d{name}"] * direction).sum() == pytest.approx((up - down) / 2e-6, rel=1e-6, abs=1e-7)


def test_every_rule_has_a_case():
    covered = {node.op_type for _, body, _ in CASES for node in parse_model(f"g () => () {{ {body} }}").graph.node}
    assert covered >= DIFFERENTIABLE - PIECEWISE_CONSTANT


def test_inputs_give_the_point_at_which_to_differentiate():
    session = load("""g (double a, double b, double c) => (da, db) {
        da, db = ai.onnx.preview.training.Gradient<xs=["a", "b"], zs=["c"], y="y">(b, b, a)
        p = Mul(a, a) q = Mul(p, b) y = Mul(q, c)
    }""")
    outputs = session.run({"a": np.array(2.0), "b": np.array(3.0), "c": np.array(5.0)})
    assert (outputs["da"], outputs["db"]) == (2 * 3 * 3 * 2, 3 * 3 * 2)


@pytest.mark.parametrize("opset", [12, 21])
def test_second_derivative_and_unrelated_variable(opset):
    graph = """g (double[2] a, double[3] b) => (dda, db) {
        p = Mul(a, a) y = Mul(p, a)
        da = ai.onnx.preview.training.Gradient<xs=["a"], y="y">(a)
        dda, db = ai.onnx.preview.training.Gradient<xs=["a", "b"], y="da">(a, b)
    }"""
    outputs = load(graph, opset).run({"a": np.array([2.0, -1]), "b": np.ones(3)})
    assert (outputs["dda"].tolist(), outputs["db"].tolist()) == ([12, -6], [0, 0, 0])


def test_inside_a_branch_and_by_an_intermediate_value():
    session = load("""g (double a, bool flag) => (z) {
        h = Exp(a) y = Mul(h, h)
        z = If(flag) <
            then_branch = t () => (dh) { dh = ai.onnx.preview.training.Gradient<xs=["h"], y="y">(h) },
            else_branch = e () => (same) { same = Identity(a) }
        >
    }""")
    assert session.run({"a": np.array(0.0), "flag": np.array(True)})["z"] == 2


@pytest.mark.parametrize("opset", [11, 13, 18, 21])
def test_the_rewritten_model_is_standard(opset, tmp_path):
    graph = """g (float[1, 1, 4] a, float[2, 1, 2] b) => (float[1, 1, 4] da, float[2, 1, 2] db) {
        p = Conv(a, b) q = Gather<axis=2>(p, picks) r = Softmax(q) s = MatMul(r, q) y = ReduceMean(s)
        da, db = ai.onnx.preview.training.Gradient<xs=["a", "b"], y="y">(a, b)
    }"""
    model = parse_model(graph, opset=opset, imports=TRAINING, picks=CONSTANTS["picks"])
    refrt.load(model, providers=["reference"], optimization="none", optimized_model_path=tmp_path / "saved.onnx")
    assert {node.domain for node in onnx.load(tmp_path / "saved.onnx").graph.node} == {""}
    onnx.checker.check_model(tmp_path / "saved.onnx", full_check=True)


@pytest.mark.parametrize("opset", [12, 21])
def test_a_small_network_in_float32_with_all_optimizations(opset):
    graph = """g (float[N, 3] x, int64[N] t) => (dw, db) {
        h = Gemm(x, w, b) r = Tanh(h) y = SoftmaxCrossEntropyLoss(r, t)
        dw, db = ai.onnx.preview.training.Gradient<xs=["w", "b"], zs=["x", "t"], y="y">(w, b, x, t)
    }"""
    rng = np.random.default_rng(0)
    x, w, b = (rng.normal(size=shape).astype(np.float32) for shape in [(5, 3), (3, 4), 4])
    t = rng.integers(0, 4, 5)
    outputs = refrt.load(parse_model(graph, opset=opset, imports=TRAINING, w=w, b=b)).run({"x": x, "t": t})
    r = np.tanh(x @ w + b)
    dh = (np.exp(r) / np.exp(r).sum(1, keepdims=True) - np.eye(4, dtype=np.float32)[t]) / 5 * (1 - r * r)
    np.testing.assert_allclose(outputs["dw"], x.T @ dh, atol=1e-6, strict=True)
    np.testing.assert_allclose(outputs["db"], dh.sum(0), atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("y = Det(a)", refrt.UnsupportedError, r'cannot pass node "y" \(Det'),
        ("y = Concat(a, a)", refrt.InvalidModelError, '"axis" is missing'),
        ("y = Transpose <perm = 1> (a)", refrt.InvalidModelError, "must be of type ints"),
        ("other = Neg(a)", refrt.InvalidModelError, 'names "y", which is no value'),
        ("y = Mul(a, da)", refrt.InvalidModelError, "own result"),
    ],
)
def test_refusals(body, error, message):
    with pytest.raises(error, match=message):
        load(f'g (double[2, 2] a) => (da) {{ da = ai.onnx.preview.training.Gradient<xs=["a"], y="y">(a) {body} }}')


def test_inside_a_function_names_are_the_functions_own():
    session = load(
        """g (double a, double b) => (y, z) { y = Mul(a, b) z = ai.onnx.preview.training.F(b) }
        <domain: "ai.onnx.preview.training"> F (a) => (da) {
            da = ai.onnx.preview.training.Gradient<xs=["a"], y="y">(a) y = Mul(a, a) }"""
    )
    assert session.run({"a": np.array(2.0), "b": np.array(5.0)})["z"] == 10


def test_an_inner_value_can_be_fetched_beside_a_gradient():
    gradient = 'da = ai.onnx.preview.training.Gradient<xs=["a"], y="y">(a)'
    session = load(f"g (double a) => (da) {{ p = Neg(a) y = Mul(p, a) {gradient} }}")
    assert session.run({"a": np.array(3.0)}, ["p", "da"]) == {"p": -3, "da": -6}


def test_an_unknown_attribute_is_refused():
    with pytest.raises(refrt.InvalidModelError, match='no attribute "x"'):
        load('g (double a) => (da) { y = Neg(a) da = ai.onnx.preview.training.Gradient<xs=["a"], y="y", x=1>(a) }')


def test_derivatives_of_derivatives_meet_the_limit_on_nodes(monkeypatch):
    monkeypatch.setattr(refrt.limits, "MAX_NODES", 2000)
    steps = " ".join(f'd{i + 1} = ai.onnx.preview.training.Gradient<xs=["a"], y="d{i}">(a)' for i in range(40))
    with pytest.raises(refrt.LimitError, match="MAX_NODES"):
        load(f"g (double a) => (d40) {{ d0 = Tanh(a) {steps} }}")
