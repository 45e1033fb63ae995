import numpy as np
import pytest
from onnx import TensorProto, helper

import refrt
from refrt._feeds import generate_feeds
from refrt.values import dtypes
from tests.support import parse_model, run_onnxruntime

TABLE = np.zeros((7, 4), np.float32)


def identities(*inputs):
    nodes = [helper.make_node("Identity", [info.name], [f"{info.name}_out"]) for info in inputs]
    outputs = [helper.make_value_info(f"{info.name}_out", info.type) for info in inputs]
    return helper.make_model(helper.make_graph(nodes, "g", inputs, outputs))


def tensor(name, shape, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def decoder(mask_size):
    return identities(
        tensor("input_ids", ["batch_size", "sequence_length"], TensorProto.INT64),
        tensor("attention_mask", ["batch_size", mask_size], TensorProto.INT64),
        tensor("position_ids", ["batch_size", "sequence_length"], TensorProto.INT64),
        tensor("past_key_values.0.key", ["batch_size", 2, "past_sequence_length", 8]),
        tensor("seqlens_k", ["batch_size"], TensorProto.INT32),
        tensor("use_cache_branch", [1], TensorProto.BOOL),
    )


@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(table, ids)",
        "a = Cast<to=6>(ids)\n b = Flatten(a)\n y = Gather(table, b)",
        "q = Cast<to=3>(table)\n t = DequantizeLinear(q, one)\n y = Gather(t, ids)",
        "a = Gather(wide, ids)\n b = Gather<axis=1>(turned, ids)\n y = Gather(table, ids)",
    ],
)
def test_ids_cover_their_table_and_stay_within_it(body):
    weights = {"table": TABLE, "turned": TABLE.T, "wide": np.zeros((90, 4), np.float32), "one": np.float32(1)}
    model = parse_model(f"g (int64[batch, n] ids) => (float[?, ?, 4] y) {{ {body} }}", **weights)
    feeds = generate_feeds(model, dims={"n": 200})
    assert set(feeds["ids"].flat) == set(range(7))
    assert run_onnxruntime(model, feeds)[0].shape == (1, 200, 4)


@pytest.mark.parametrize("size", ["past_sequence_length + 1", "past_sequence_length+sequence_length", "total", None])
def test_a_decoders_inputs_agree_with_one_another(size):
    feeds = generate_feeds(decoder(size), dims={"sequence_length": 3, "past_sequence_length": 5, "batch_size": 2})
    assert feeds["past_key_values.0.key"].shape == (2, 2, 5, 8)
    np.testing.assert_array_equal(feeds["attention_mask"], np.ones((2, 8), np.int64), strict=True)
    assert feeds["position_ids"].tolist() == [[5, 6, 7]] * 2
    assert feeds["seqlens_k"].tolist() == [7, 7]
    assert feeds["use_cache_branch"].tolist() == [True]


def test_generated_inputs_fit_given_ones():
    ids = np.zeros((3, 9), np.int64)
    feeds = generate_feeds(decoder("total"), given={"input_ids": ids}, dims={"past_sequence_length": 0})
    assert feeds["input_ids"] is ids
    assert feeds["attention_mask"].shape == (3, 9)
    assert not feeds["use_cache_branch"]


@pytest.mark.parametrize(
    ("name", "declared", "expected"),
    [
        ("x", ["batch", "num_channels", "height", "width"], (1, 3, 224, 224)),
        ("x", [None, None, None, 3], (1, 224, 224, 3)),
        ("x", [-1, 3, "?", "?"], (1, 3, 224, 224)),
        ("input_values", ["batch", "sequence_length"], (1, 16000)),
        ("x", ["n", "2*n + 1"], (1, 3)),
        ("x", [], ()),
    ],
)
def test_open_sizes_get_usual_values(name, declared, expected):
    assert generate_feeds(identities(tensor(name, declared)))[name].shape == expected


def test_weights_decide_the_sizes_that_they_meet():
    graph = (
        "g (float[n, c, 5, 5] x, float[] v) => (float[] y, float[] z) { y = Conv<group=2>(x, w)\n z = MatMul(v, m) }"
    )
    model = parse_model(graph, w=np.ones((2, 3, 1, 1), np.float32), m=TABLE)
    assert [value.shape for value in generate_feeds(model).values()] == [(1, 6, 5, 5), (1, 7)]


def test_lengths_and_divisors_are_valid():
    graph = """g (float[t, 2, 4] x, int32[2] lens, int64[500] d) => (float[] y, int64[500] q) {
        y = RNN<hidden_size=1>(x, w, r, "", lens)
        q = Div(d, d)
    }"""
    model = parse_model(graph, w=np.ones((1, 1, 4), np.float32), r=np.ones((1, 1, 1), np.float32))
    feeds = generate_feeds(model, dims={"t": 3})
    assert feeds["lens"].tolist() == [3, 3]
    assert feeds["d"].all()


@pytest.mark.parametrize("shape", [(), (2, 30)])
def test_every_element_type(shape):
    feeds = generate_feeds(identities(*(tensor(f"x{dtypes.to_code(d)}", shape, dtypes.to_code(d)) for d in dtypes.ALL)))
    assert [(type(value), value.dtype, value.shape) for value in feeds.values()] == [
        (np.ndarray, dtype, shape) for dtype in dtypes.ALL
    ]
    for value in feeds.values():
        assert (value == value).all()
        assert not shape or len(set(value.flat)) > 1


def test_sequences_optionals_and_maps_are_accepted_by_a_session():
    graph = """g (seq(float[2]) s, optional(int64[3]) o, map(string, float) m) => (int64 n, bool has, float[] v) {
        n = SequenceLength(s)
        has = OptionalHasElement(o)
        v = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(m)
    }"""
    model = parse_model(graph, imports='"ai.onnx.ml": 3')
    outputs = refrt.load(model, providers=["reference"]).run(generate_feeds(model))
    assert outputs["n"] > 0 and outputs["has"] and outputs["v"].all()


@pytest.mark.parametrize(
    "graph",
    [
        "(float[n, k] x) => (y) { w = Constant<value: type_proto = float[]>() y = MatMul(x, w) }",
        "(float[n, c, 3] x) => (y) <float[1, 1, 1] w = {1}> { y = Conv<group=-1>(x, w) }",
        "(int64[2] x) => (y) <float d = {-1e30}, float[2] v = {0, 1}> { y = OneHot(x, d, v) }",
        '(int64[2] x) => (y) <string d = {"3"}, float[2] v = {0, 1}> { y = OneHot(x, d, v) }',
        "(map(int64, float) x) => (y) { y = ai.onnx.ml.DictVectorizer<int64_vocabulary=3>(x) }",
        "(float[2, 2] x, int64[2] n) => (y) { y = ReverseSequence<time_axis=-9>(x, n) }",
    ],
)
def test_a_damaged_node_gets_inputs_and_the_session_names_it(graph):
    model = parse_model(f"g {graph}", imports='"ai.onnx.ml": 3')
    feeds = generate_feeds(model)
    with pytest.raises(refrt.RefrtError, match=model.graph.node[0].op_type):
        refrt.load(model, providers=["reference"]).run(feeds)


def test_the_seed_alone_decides():
    model = identities(tensor("a", [8]), tensor("b", [8]))
    first = generate_feeds(model, seed=1)
    assert not np.array_equal(first["a"], first["b"])
    assert np.array_equal(first["b"], generate_feeds(model, seed=1, given={"a": np.zeros(8)})["b"])
    assert not np.array_equal(first["b"], generate_feeds(model, seed=2)["b"])


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ({"dims": {"bach": 2}}, 'Did you mean "batch"'),
        ({"dims": {"batch": -1}}, "negative"),
        ({"dims": {"batch": 10**15}}, "above the limit"),
        ({"shapes": {"y": (1,)}}, 'no input "y"'),
        ({"shapes": {"x": (1,)}, "dims": {"batch": 2}}, "makes it 1"),
        ({"shapes": {"x": (1,)}, "given": {"x": np.zeros(1)}}, "both a value and a shape"),
        ({"seed": -1}, "negative"),
    ],
)
def test_impossible_wishes_are_refused(wishes, message):
    with pytest.raises(refrt.RefrtError, match=message):
        generate_feeds(identities(tensor("x", ["batch"])), **wishes)
