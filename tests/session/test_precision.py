import ml_dtypes
import numpy as np
import onnx
import pytest

import refrt
from refrt.model import graphs
from tests.session.models import bind_cache, branching, counting_loop, decode_unbound, decoder, floats, token
from tests.support import parse_model, relative_error

TINY = np.float32(2.0**-30)
LEVELS = pytest.mark.parametrize("optimization", ["none", "all"])


def in_double(nodes, optimization="all", opset=21, **constants):
    """The value y of `nodes`, in which `fine` is 1 + 2**-30: no float32, but a double."""
    model = parse_model(f"g (float[1] x) => (y) {{ fine = Add(x, tiny) {nodes} }}", opset=opset, tiny=TINY, **constants)
    return refrt.load(model, precision="float64", optimization=optimization).run({"x": floats(1)})["y"]


@LEVELS
@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Identity(fine)", 1 + 2.0**-30),
        ("k = Add(one, tiny) y = Mul(x, k)", 1 + 2.0**-30),
        ("y = Cast<to = 1>(fine)", 1 + 2.0**-30),
        ("y = CastLike(fine, x)", 1 + 2.0**-30),
        ("y = Cast<to = 1>(odd)", 2**24 + 1),
        ("y = CastLike(odd, x)", 2**24 + 1),
        ("h = Cast<to = 10>(x) s = Add(h, small) y = Cast<to = 1>(s)", 1 + 2.0**-14),
        ("y = Cast<to = 10>(fine)", 1),
        ("y = Cast<to = 16>(fine)", 1),
        ("y = CastLike(fine, small)", 1),
        ("d = Cast<to = 11>(fine) y = Cast<to = 1>(d)", 1),
        ("d = Cast<to = 11>(fine) y = CastLike(d, x)", 1),
        ("e = Cast<to = 17>(fine) y = Cast<to = 1>(e)", 1),
        ("q = QuantizeLinear(fine, third) y = DequantizeLinear(q, third)", 3 * float(np.float32(0.3))),
        ("s = Shape(x) c = ConstantOfShape(s) y = Add(c, fine)", 1 + 2.0**-30),
        ("s = SequenceConstruct(fine) y = ConcatFromSequence<axis = 0>(s)", 1 + 2.0**-30),
    ],
)
def test_float64_rounds_only_where_the_model_says_so(optimization, nodes, expected):
    constants = {"one": np.float32(1), "odd": [2**24 + 1], "small": np.float16(2.0**-14), "third": np.float32(0.3)}
    y = in_double(nodes, optimization, **constants)
    assert y.dtype == np.float64 and y.tolist() == [expected]


@LEVELS
def test_float64_keeps_bits_and_text(optimization):
    assert in_double("y = BitCast<to = 6>(fine)", optimization, opset=26).tolist() == [0x3F800000]
    y = in_double("b = BitCast<to = 1>(bits) y = Add(b, fine)", optimization, opset=26, bits=np.int32([0x3F800000]))
    assert y.tolist() == [2 + 2.0**-30]
    text = in_double("t = Mul(x, tenth) y = Cast<to = 8>(t)", optimization, tenth=np.float32(0.1))
    assert text.tolist() == ["0.1"]


def test_float64_converts_weights_once_and_takes_both_kinds_of_feed():
    model = parse_model("g (bfloat16[1] x) => (bfloat16[1] y) { y = Div(x, w) }", w=ml_dtypes.bfloat16(3))
    session = refrt.load(model, precision="float64")
    assert [graphs.constant(w).dtype for w in session._plans.main.model.graph.initializers.values()] == ["f8"]
    assert (session.inputs[0].dtype, session.outputs[0].dtype) == (ml_dtypes.bfloat16, np.float64)
    for dtype in (ml_dtypes.bfloat16, np.float64) * 2:
        assert session.run({"x": np.ones(1, dtype)})["y"].tolist() == [1 / 3]


def test_float64_reaches_bodies_and_bindings():
    loop = refrt.load(counting_loop(), precision="float64")
    assert loop.run({"x": floats(1), "count": 200})["y"].tolist() == [2.0**200]
    session = refrt.load(decoder(), precision="float64")
    cache = bind_cache(session, capacity=2)
    session.run(token(1), bindings=cache)
    assert (cache[0].dtype, cache[0].transfers.in_place_writes) == (np.float64, 1)


@pytest.mark.parametrize("providers", [None, ["reference"]])
def test_fp16_holds_weights_and_cache_in_half(providers, tmp_path):
    tokens, path, full = [3, 14, 15, 9], tmp_path / "half.onnx", refrt.load(decoder())
    expected, _ = decode_unbound(lambda feeds: full.run(feeds).values(), tokens)
    session = refrt.load(decoder(), providers=providers, decode_precision="fp16", optimized_model_path=path)
    cache = bind_cache(session, capacity=4)
    logits = np.concatenate([session.run(token(number), bindings=cache)["logits"] for number in tokens])
    assert logits.dtype == cache[0].dtype == session.inputs[1].dtype == session.outputs[0].dtype == np.float16
    assert 0 < relative_error(logits, expected) < 5e-3
    assert [binding.transfers.in_place_writes for binding in cache] == [4, 4]
    onnx.checker.check_model(path, full_check=True)
    saved = onnx.load(path).graph
    assert {tensor.data_type for tensor in saved.initializer} == {onnx.TensorProto.FLOAT16, onnx.TensorProto.INT64}
    assert "Cast" not in [node.op_type for node in saved.node]


def in_half(nodes, x, **constants):
    model = parse_model(f"g (float[n] x) => (float[m] y) {{ {nodes} }}", **constants)
    y = refrt.load(model, decode_precision=refrt.DecodePrecision.FP16).run({"x": x})["y"]
    assert y.dtype == np.float16
    return y.tolist()


@pytest.mark.parametrize("square", ["Pow(x, two)", "Mul(x, x)"])
def test_fp16_keeps_a_spelled_out_normalization_wide(square):
    nodes = f"s = {square} m = ReduceMean(s) e = Add(m, epsilon) r = Sqrt(e) y = Div(x, r)"
    constants = {"two": np.float32(2), "epsilon": np.float32(1e-12)}
    assert in_half(nodes, floats(1000, -1000), **constants) == [1, -1]
    assert in_half(nodes, floats(0, 0), **constants) == [0, 0]


def test_fp16_accumulates_wide_and_keeps_what_needs_range():
    assert in_half("y = MatMul(x, w)", np.ones(4096, np.float32), w=np.ones((4096, 2), np.float32)) == [4096] * 2
    masked = "m = Add(x, lowest) y = Softmax(m)"
    assert in_half(masked, floats(0, 0), lowest=np.finfo(np.float32).min) == [0.5, 0.5]
    counting = "s = Shape(x) n = Cast<to = 1>(s) y = Sub(n, many)"
    assert in_half(counting, np.ones(4097, np.float32), many=np.float32(4096)) == [1]


def test_fp16_reaches_bodies_and_plain_outputs():
    session = refrt.load(branching(), decode_precision="fp16")
    results = session.run({"x": floats(1), "flag": False}, ["y", "x", "twice"])
    assert {name: y.tolist() for name, y in results.items()} == {"y": [2, 2], "x": [1], "twice": [1, 1]}
    assert results["y"].dtype == results["x"].dtype == np.float16
