import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import refrt
from refrt import InvalidModelError, LimitError, UnsupportedError, limits
from refrt.model.source import open_model
from tests.support import parse_model

X = np.float32([-2, 4])
HEADER = '<domain: "f", opset_import: ["": 21, "f": 1]>'


def with_functions(body, *functions, outputs="y"):
    text = f"g (float[2] x) => ({outputs}) {{ {body} }}" + "".join(f"\n{HEADER} {function}" for function in functions)
    return parse_model(text, imports='"f": 1')


def answers(model, **feeds):
    """The outputs, which are the same literally and optimized."""
    sessions = [refrt.load(model, providers=["reference"], optimization=level) for level in ("none", "all")]
    literal, optimized = ([y.tolist() for y in session.run({"x": X} | feeds).values()] for session in sessions)
    assert literal == optimized
    return literal


def test_the_first_ir_version_has_no_opsets_or_attribute_types():
    model = parse_model("g (float[2] x) => (y) { y = LeakyRelu <alpha = 0.5> (x) }")
    model.ir_version = 1
    del model.opset_import[:]
    model.graph.node[0].attribute[0].ClearField("type")
    assert answers(model) == [[-1, 4]]


def test_initializers_may_be_listed_as_inputs():
    model = parse_model("g (float[2] b, float[2] x) => (y) { y = Add(x, b) }", opset=8, b=np.float32([1, 1]))
    model.ir_version = 3
    assert [meta.name for meta in refrt.load(model).inputs] == ["x"]
    assert answers(model) == [[-1, 5]]


def test_nodes_are_sorted_by_what_their_subgraphs_read_too():
    branch = "b () => (r) { r = Neg(late) }"
    graph = f"g (float[-1] x) => (y) {{ y = If <then_branch = {branch}, else_branch = {branch}> (c) late = Abs(x) }}"
    assert answers(parse_model(graph, c=True)) == [[-2, -4]]


def test_stale_declarations_change_nothing():
    model = parse_model("g (float[2] x) => (float[7] y) <bool[9, 9] a> { a = Neg(x) y = Relu(a) }")
    assert answers(model) == [[2, 0]]
    assert refrt.load(model).run({"x": X})["y"].tolist() == [2, 0]


def test_a_stale_declaration_may_have_a_type_that_does_not_exist():
    model = parse_model("g (float[2] x) => (y) <float[2] a> { a = Neg(x) y = Relu(a) }")
    model.graph.value_info[0].type.tensor_type.elem_type = 99
    assert answers(model) == [[2, 0]]


def test_the_highest_of_repeated_imports_counts():
    model = parse_model("g (float[2] x) => (y) { y = Gelu(x) }", imports='"ai.onnx": 11')
    assert refrt.load(model).metadata.opsets == {"": 21}


def test_inputs_and_initializers_may_be_outputs():
    assert answers(parse_model("g (float[2] x) => (x, b) {}", b=np.int64(3))) == [[-2, 4], 3]


def test_maps_are_inputs_and_outputs():
    graph = """g (map(string, float) m) => (seq(map(int64, float)) y) {
        v = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (m)
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 8]> (v) }"""
    session = refrt.load(parse_model(graph, imports='"ai.onnx.ml": 1'))
    assert session.run({"m": {"b": 2.0}})["y"] == [{7: 0, 8: 2}]


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        ("a = Neg(y) y = Neg(a)", InvalidModelError, "cycle"),
        ("y = Neg(y)", InvalidModelError, "cycle"),
        ("y = If <then_branch = b () => (y) {}, else_branch = b () => (x) {}> (x)", InvalidModelError, "cycle"),
        ("y = Neg(x) y = Abs(x)", InvalidModelError, "two producers"),
        ("x = Constant <value_int = 1> () y = Abs(x)", InvalidModelError, "defined twice"),
        ("hidden = Neg(x) y = Neg(hiden)", InvalidModelError, 'Did you mean "hidden"'),
        ("z = Neg(x)", InvalidModelError, 'nothing produces the output "y"'),
        ("y = Elu <alpha = 1.0, alpha = 2.0> (x)", InvalidModelError, "twice"),
        ("y = Elu <alpha: float = @a> (x)", InvalidModelError, "in no function"),
        ("y, z = Constant <value = float {1}, value_int = 1> ()", InvalidModelError, "gives 1 output"),
        ("y = other.Neg(x)", UnsupportedError, "no kernel implements"),
        ("y = Rellu(x)", UnsupportedError, 'Did you mean "Relu"'),
    ],
)
def test_malformed_graphs_are_refused(body, error, words):
    with pytest.raises(error, match=words):
        refrt.load(with_functions(body))


@pytest.mark.parametrize("domain", ["", "ai.onnx.ml"])
@pytest.mark.parametrize("opset", [0, -(2**63), 1000, 2**63 - 1])
def test_impossible_opsets_are_refused(domain, opset):
    model = with_functions(f"y = {'ai.onnx.ml.Binarizer' if domain else 'Neg'}(x)")
    model.opset_import[0].CopyFrom(helper.make_opsetid(domain, opset))
    with pytest.raises(UnsupportedError if opset > 0 else InvalidModelError, match="opset"):
        refrt.load(model)


def test_attribute_references_pass_through_calls_and_fall_back_on_defaults():
    model = with_functions(
        "a = f.Outer <slope = 0.5> (x) b = f.Outer(x) c = f.Bare(x)",
        "Outer <slope> (p) => (q) { q = f.Inner <k: float = @slope> (p) }",
        "Inner <k: float = 0.25> (p) => (q) { q = LeakyRelu <alpha: float = @k> (p) }",
        "Bare <k> (p) => (q) { q = ThresholdedRelu <alpha: float = @k> (p) }",
        outputs="a, b, c",
    )
    assert answers(model) == [[-1, 4], [-0.5, 4], [0, 4]]


def test_overloads_choose_among_functions_of_one_name():
    model = with_functions("a = f.F(x) b = f.F(x)", "F (p) => (q) { q = Neg(p) }", "F (p) => (q) { q = Abs(p) }")
    model.graph.output[0].name = "a"
    model.graph.output.add(name="b")
    with pytest.raises(InvalidModelError, match="two different definitions"):
        refrt.load(model)
    model.functions[1].overload = model.graph.node[1].overload = "absolute"
    assert answers(model) == [[2, -4], [2, 4]]


def test_a_functions_names_are_its_own():
    function = """F (y) => (x) { t = Neg(y) c = Constant <value = bool {1}> ()
        x = If <then_branch = b () => (u) { u = Add(t, y) }, else_branch = b () => (t) {}> (c) }"""
    assert answers(with_functions("u = Abs(x) t = f.F(u) v = f.F(x) y = Sum(t, u, v)", function)) == [[2, 4]]


def test_a_made_up_name_may_be_the_models_own():
    function = "F (p) => (q) { k = Constant <value_float = 1.0> () q = Add(p, k) }"
    model = with_functions('a = f.F(x) y = Add(a, "F#1/k")', function)
    model.graph.initializer.append(numpy_helper.from_array(np.float32(100), "F#1/k"))
    assert answers(model) == [[99, 105]]


def test_functions_take_optional_inputs_and_pass_values_through():
    function = "F (p, low, high) => (q, p) { q = Clip(p, low, high) }"
    body = 'one = Constant <value_float = 1.0> () a, b = f.F(x, "", one) c = f.F(x, one)'
    assert answers(with_functions(body, function, outputs="a, b, c")) == [[-2, 1], [-2, 4], [1, 4]]


def test_a_graph_that_is_passed_to_a_function_reads_its_callers_values():
    function = """F <body> (p) => (q) { x = Neg(p) c = Constant <value = bool {1}> ()
        q = If <then_branch: graph = @body, else_branch: graph = @body> (c) }"""
    assert answers(with_functions("y = f.F <body = b () => (r) { r = Relu(x) }> (x)", function)) == [[0, 4]]


def test_a_function_keeps_its_own_opset_and_is_not_saved_under_another(tmp_path):
    model = with_functions("y = f.F(x)", "F (p) => (q) { q = Clip <min = 0.0, max = 1.0> (p) }")
    model.functions[0].opset_import[0].version = 6
    assert answers(model) == [[0, 1]]
    with pytest.raises(UnsupportedError, match="one opset"):
        refrt.load(model, optimized_model_path=tmp_path / "saved.onnx")


def chain(depth, calls):
    """Functions of which each calls the next `calls` times."""
    steps = [" ".join(f"v{i + 1} = f.F{level + 1}(v{i})" for i in range(calls)) for level in range(depth)]
    functions = [f"F{level} (v0) => (v{calls}) {{ {body} }}" for level, body in enumerate(steps)]
    return with_functions("y = f.F0(x)", *functions, f"F{depth} (p) => (q) {{ q = Neg(p) }}")


@pytest.mark.parametrize(
    ("functions", "words"),
    [
        (["F (p) => (q) { q = f.F(p) }"], "calls itself"),
        (
            ["F (p) => (q) { q = f.G(p) }", "G (p) => (q) { q = If <then_branch = b () => (r) { r = f.F(p) }> (p) }"],
            "itself",
        ),
        (["F (p) => (q) { r = Neg(p) }"], "never sets"),
        (["F () => (q) { q = Neg(x) }"], "more inputs"),
        (["F (p) => (q) { q = Neg(x) }"], "nothing produces"),
    ],
)
def test_malformed_functions_are_refused(functions, words):
    with pytest.raises(InvalidModelError, match=words):
        refrt.load(with_functions("y = f.F(x)", *functions))


def test_exponential_functions_are_refused_before_they_expand():
    with pytest.raises(LimitError, match="MAX_NODES"):
        refrt.load(chain(50, 2))
    heavy = chain(14, 2)
    heavy.functions[-1].node.append(helper.make_node("Constant", [], ["k"], value_floats=[1.0] * 50_000))
    with pytest.raises(LimitError, match="MAX_EXPANDED_BYTES"):
        refrt.load(heavy)


def test_a_large_weight_in_a_function_is_shared_by_its_calls():
    model = chain(1, 2)
    weight = helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(np.ones(10_000, np.float32)))
    model.functions[-1].node.append(weight)
    first, second = (n.attributes["value"].value for n in open_model(model).build().graph if n.op_type == "Constant")
    assert first is second


def test_a_default_graph_that_calls_its_function_meets_the_nesting_limit():
    function = """F <body: graph = b () => (r) { r = f.F(p) }> (p) => (q) {
        q = If <then_branch: graph = @body, else_branch: graph = @body> (p) }"""
    with pytest.raises(LimitError, match="MAX_NESTING"):
        refrt.load(with_functions("y = f.F(x)", function))


def test_limits_can_be_raised(monkeypatch):
    with pytest.raises(LimitError, match="MAX_NESTING"):
        refrt.load(chain(100, 1))
    monkeypatch.setattr(limits, "MAX_NESTING", 10_000)
    assert answers(chain(100, 1)) == [[2, -4]]
    with pytest.raises(LimitError, match="setrecursionlimit"):
        refrt.load(chain(3000, 1))


def test_an_input_needs_a_type_that_exists():
    model = with_functions("y = Neg(x)")
    for code, words in [(TensorProto.UNDEFINED, "has no type"), (99, "no ONNX element type")]:
        model.graph.input[0].type.tensor_type.elem_type = code
        with pytest.raises(InvalidModelError, match=words):
            refrt.load(onnx.ModelProto.FromString(model.SerializeToString()))
