import re
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import refrt
from refrt import InvalidInputError, LimitError, limits
from refrt.model import graphs
from refrt.model.source import open_model
from refrt.passes import costs, pipeline
from refrt.passes.nodes import Semantics
from tests.support import parse_model

WEIGHT = np.arange(1 << 20, dtype=np.float32).reshape(512, -1)


def optimized(source):
    model = source.build()
    pipeline.normalize(model, Semantics())
    pipeline.optimize(model, Semantics(), {"fold_constants", "remove_dead_nodes"})
    return model.graph


def folded_bytes(model):
    graph = optimized(open_model(model))
    return sum(v.const_value.nbytes for inner in graphs.all_graphs(graph) for v in inner.initializers.values())


def test_moves_and_casts_of_a_large_weight_hold_no_copy():
    graph = "g () => (y) { a = Transpose(w) b = Reshape(a, shape) y = Cast <to = 11> (b) }"
    source = open_model(parse_model(graph, w=WEIGHT, shape=np.int64([-1, 4])))
    optimized(source)  # Whatever is imported on first use is not the graph's.
    tracemalloc.start()
    try:
        result = optimized(source)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < WEIGHT.nbytes / 8 and len(result) == 0
    tensor = result.outputs[0].const_value
    assert (tensor.dtype, tensor.shape) == (ir.DataType.DOUBLE, (WEIGHT.size // 4, 4))
    np.testing.assert_array_equal(tensor.numpy(), WEIGHT.T.reshape(-1, 4).astype(np.float64), strict=True)


def test_a_long_chain_of_moves_does_not_exhaust_the_stack():
    steps = " ".join(f"v{i + 1} = Transpose(v{i})" for i in range(601))
    model = parse_model(f"g () => (v601) {{ {steps} }}", v0=WEIGHT[:4])
    np.testing.assert_array_equal(refrt.load(model).run()["v601"], WEIGHT[:4].T)


@pytest.mark.parametrize("node", ["Reshape(w, n)", "Gather(w, n)"])
def test_a_constant_node_that_fails_does_so_only_if_it_runs(node):
    branches = f"then_branch = t () => (r) {{ r = {node} }}, else_branch = e () => (r) {{ r = Neg(w) }}"
    session = refrt.load(parse_model(f"g (bool c) => (y) {{ y = If <{branches}> (c) }}", w=WEIGHT[:4], n=np.int64([7])))
    assert session.run({"c": np.array(False)})["y"].shape == (4, 2048)
    with pytest.raises(InvalidInputError, match=node.partition("(")[0]):
        session.run({"c": np.array(True)})


@pytest.mark.parametrize("providers", [None, ["reference"]])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = ConstantOfShape(shape)",
        "a = Expand(one, shape) y = Neg(a)",
        "y = Tile(one, shape)",
        "y = Range(zero, huge, step)",
        "a = Range(zero, long, step) b = Unsqueeze(a, axes) y = Add(a, b)",
    ],
)
def test_a_constant_larger_than_memory_is_refused(nodes, providers):
    scalars = {"zero": 0, "step": 1, "long": 1 << 21, "huge": 1 << 50}
    constants = {"shape": np.int64([1 << 25, 1 << 25]), "one": np.float32([[1]]), "axes": np.int64([1])}
    with pytest.raises(LimitError):
        refrt.load(parse_model(f"g () => (y) {{ {nodes} }}", **scalars, **constants), providers=providers).run()


def test_a_value_that_would_grow_too_far_is_computed_in_the_run(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDED_BYTES", 1000)
    model = parse_model("g () => (y) { y = ConstantOfShape(shape) }", shape=np.int64([500]))
    assert folded_bytes(model) == 8
    assert refrt.load(model).run()["y"].shape == (500,)


def test_doubling_a_constant_again_and_again_stops_at_the_budget(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDED_TOTAL_BYTES", 1 << 20)
    steps = " ".join(f"v{i + 1} = Concat <axis = 0> (v{i}, v{i})" for i in range(60))
    assert 1 << 18 <= folded_bytes(parse_model(f"g () => (v60) {{ {steps} }}", v0=np.float32([1]))) <= 1 << 20


def test_subgraphs_share_the_budget(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDED_TOTAL_BYTES", 1 << 20)
    body = "b () => (r) { r = ConstantOfShape(shape) }"
    nodes = " ".join(f"y{i} = If <then_branch = {body}, else_branch = {body}> (c)" for i in range(9))
    model = parse_model(
        f"g (bool c) => ({', '.join(f'y{i}' for i in range(9))}) {{ {nodes} }}", shape=np.int64([10**5])
    )
    assert folded_bytes(model) == 2 * 4 * 10**5 + 8


def test_the_steps_of_a_chain_give_their_room_back(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDED_TOTAL_BYTES", 3 * WEIGHT.nbytes)
    steps = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(9))
    graph = optimized(open_model(parse_model(f"g () => (v9) {{ {steps} }}", v0=WEIGHT)))
    np.testing.assert_array_equal(graphs.constant(graph.outputs[0]), -WEIGHT)


def test_quantized_weights_and_optionals_stay_nodes():
    graph = "g () => (y, z) { y = DequantizeLinear(q, s) z = Optional(s) }"
    left = optimized(open_model(parse_model(graph, q=np.int8([1]), s=np.float32(2))))
    assert [node.op_type for node in left] == ["DequantizeLinear", "Optional"]


def test_changing_a_constant_result_does_not_change_the_next():
    session = refrt.load(parse_model("g () => (y) { y = Neg(w) }", w=np.float32([1])))
    session.run()["y"][0] = 9
    assert session.run()["y"].tolist() == [-1]


def operators_left(nodes, **constants):
    return [node.op_type for node in optimized(open_model(parse_model(f"g () => (y) {{ {nodes} }}", **constants)))]


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("MatMul(a, a)", [4000, 4000]),
        ("Gemm <transA = 1> (a, a)", [4000, 4000]),
        ("Conv <pads = [500, 500, 500, 500]> (a, a)", [1, 1, 1000, 1000]),
        ("ConvTranspose(a, a)", [1, 1, 1000, 1000]),
        ("MaxPool <kernel_shape = [999, 999], pads = [998, 998, 998, 998]> (a)", [1, 1, 1, 1]),
        ("Det(a)", [4000, 4000]),
        ('Einsum <equation = "ij,jk,kl,li,ik,jl->"> (a, a, a, a, a, a)', [500, 500]),
        ("Cast <to = 8> (a)", [10**7]),
        (f"Max({', '.join(['a'] * 1000)})", [10**7]),
    ],
    ids=lambda value: str(value)[:14],
)
def test_a_node_that_would_take_long_is_left_to_the_run(node, shape):
    assert operators_left(f"a = ConstantOfShape(shape) y = {node}", shape=np.int64(shape)) == [
        re.match(r"\w+", node)[0]
    ]


@pytest.mark.parametrize("node", ["MatMul(a, a)", "Conv(a, a)", "ConvTranspose(a, a)", "Det(a)", "Cast <to = 8> (a)"])
def test_the_same_node_is_folded_when_it_is_small(node):
    assert operators_left(f"y = {node}", a=np.ones((2, 2, 8, 8), np.float32)) == []


@pytest.mark.parametrize("link", ["Neg(v{i})", "MatMul(v{i}, v0)", "Cast <to = 11> (v0)"])
def test_the_work_of_many_nodes_adds_up_but_shape_arithmetic_still_folds(monkeypatch, link):
    monkeypatch.setattr(limits, "MAX_FOLDING_STEPS", 10**6)
    links = " ".join(f"v{i + 1} = {link.format(i=i)}" for i in range(50))
    nodes = f"v0 = ConstantOfShape(shape) {links} n = Size(v0) m = Neg(n) y = Reshape(v50, m)"
    left = operators_left(nodes, shape=np.int64([64, 64]))
    assert left[-1] == "Reshape" and set(left[:-1]) == {re.match(r"\w+", link)[0]} and len(left) < 50


def test_a_models_own_weights_earn_work(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDING_STEPS", 0)
    assert operators_left("a = Neg(w) b = Transpose(a) y = Abs(b)", w=WEIGHT) == []


def test_a_text_that_doubles_again_and_again_stops_at_the_budget():
    links = " ".join(f"v{i + 1} = StringConcat(v{i}, v{i})" for i in range(60))
    assert folded_bytes(parse_model(f"g () => (v60) {{ {links} }}", v0=np.array(["a"], object))) < 1 << 20


def test_small_results_count_against_the_room_too(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FOLDED_TOTAL_BYTES", 40_000)
    names = [f"y{i}" for i in range(50)]
    nodes = " ".join(f"{name} = ConstantOfShape(shape)" for name in names)
    assert folded_bytes(parse_model(f"g () => ({', '.join(names)}) {{ {nodes} }}", shape=np.int64([1000]))) == 40_008


def test_each_quadratic_operator_exists():
    assert {schema.name for schema in onnx.defs.get_all_schemas()} >= costs._QUADRATIC
