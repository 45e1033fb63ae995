"""`refrt check` on what breaks the spec, and on declarations. Each fault has a sound twin."""

import csv

import numpy as np
import pytest
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from tests.cli.calling import call
from tests.conformance.checking import assert_error, assert_sound, check, found
from tests.support import ROOT, node_model, parse_model

DATA = ROOT / "tests" / "data"
FLAWED = {
    "resize13_tf_half_pixel_for_nn": "tf_half_pixel_for_nn",
    "gridsample16_volume": "GridSample",
    "initializer_listed_twice": "more than once",
    "dim_name_shared_by_two_inputs": "is declared as",
    "ml_domain_not_imported": "ai.onnx.ml",
    "thresholdedrelu_opset9": "only from opset 10",
    "nodes_not_sorted": "comes before",
    "dim_value_minus_one": "size -1",
}


def indexed_cases():
    for folder in ("refused-files", "reported-cases"):
        with (DATA / folder / "index.tsv").open(newline="", encoding="utf-8") as file:
            for case, _, _, reason, *_ in list(csv.reader(file, delimiter="\t"))[1:]:
                yield pytest.param(DATA / folder / case, "NOT CONFORMING" in reason, id=case)


@pytest.mark.parametrize(("case", "is_flawed"), list(indexed_cases()))
def test_the_cases_that_users_have_reported(case, is_flawed):
    result = call("check", case / "model.onnx", "-i", case, "--json", "-")
    ignored = ["numbers"] * case.name.startswith("cast_")  # These overflow on purpose.
    errors = [f for f in result.report["findings"] if f["severity"] == "error" and f["kind"] not in ignored]
    if is_flawed or case.name in FLAWED:
        assert result.status == 1 and FLAWED[case.name] in errors[0]["message"]
        assert errors[0]["node"] or errors[0]["value"]
    else:
        assert errors == [] and result.report["data_sets"]


def ones(*shape):
    return np.ones(shape, np.float32)


f32, i64, X, IMAGE, NOTHING = np.float32, np.int64, ones(2, 4), ones(1, 2, 2, 2), ones(0)
SCALES, BOXES = f32([1, 1, 2, 2]), [IMAGE, f32([[0, 0, 1, 1]]), i64([0])]
SCATTERED = [X, i64([[0]]), ones(1, 4)]
# An operator, its inputs and attributes, and then what differs in the flawed and in the sound form.
NODES = {
    "too early": ("Gelu", [X], {"opset": 19}, {"opset": 20}),
    "deprecated": ("Upsample", [IMAGE, SCALES], {"opset": 10}, {"opset": 9}),
    "deprecated Scatter": ("Scatter", [X, i64([[0]]), ones(1, 1)], {"opset": 11}, {"opset": 10}),
    "experimental": ("Affine", [X], {"opset": 8}, {"name": "Relu", "opset": 8}),
    "early form": ("MeanVarianceNormalization", [IMAGE], {"opset": 8, "across_channels": 1}, {"opset": 9}),
    "negative axis": ("Softmax", [X], {"opset": 10, "axis": -1}, {"opset": 11, "axis": -1}),
    "negative axes": ("ReduceSum", [X], {"opset": 10, "axes": [0, -1]}, {"opset": 10, "axes": [0, 1]}),
    "negative axis in Gather": (
        "Concat",
        [X, X],
        {"opset": 9, "axis": -1},
        {"name": "Gather", "inputs": [X, i64(0)], "opset": 9, "axis": -1},
    ),
    "negative axes as an input": ("Slice", [X, i64([0]), i64([1]), i64([-1])], {"opset": 10}, {"opset": 11}),
    "a list for a scalar": ("Clip", [X, f32(0)], {"inputs": [X, f32([0])]}, {}),
    "a matrix for a scalar": ("CumSum", [X, i64(0)], {"inputs": [X, i64([[0]])]}, {}),
    "a scalar for k": ("TopK", [X, i64([1])], {"inputs": [X, i64(1)], "outputs": 2}, {"outputs": 2}),
    "a row for a list": ("Reshape", [X, i64([4, 2])], {"inputs": [X, i64([[4, 2]])]}, {}),
    "a scalar for a list": ("Unsqueeze", [X, i64([0])], {"inputs": [X, i64(0)]}, {}),
    "a column of scales": ("Resize", [IMAGE, None, SCALES], {"inputs": [IMAGE, None, SCALES[:, None]]}, {}),
    "empty for omitted": ("Clip", [X, None, f32(1)], {"inputs": [X, NOTHING, f32(1)]}, {}),
    "empty split": ("Split", [X], {"inputs": [X, i64([])], "opset": 13, "outputs": 2}, {"opset": 13, "outputs": 2}),
    "empty part": ("Concat", [X, ones(0, 4)], {"inputs": [X, ones(0, 3)], "axis": 0}, {"axis": 0}),
    "volume": ("GridSample", [ones(1, 1, 2, 2, 2), ones(1, 1, 1, 1, 3)], {"opset": 19}, {"opset": 20}),
    "old mode": ("GridSample", [IMAGE, IMAGE], {"mode": "bilinear"}, {"mode": "linear"}),
    "new mode": ("GridSample", [IMAGE, IMAGE], {"opset": 16, "mode": "cubic"}, {"opset": 16, "mode": "bicubic"}),
    "default axes": ("MeanVarianceNormalization", [ones(2, 2, 2)], {}, {"axes": [0, 2]}),
    "wrap": ("Pad", [X, i64([0, 1, 0, 1])], {"opset": 18, "mode": "wrap"}, {"opset": 19, "mode": "wrap"}),
    "channels": ("QuantizeLinear", [X, ones(4)], {"opset": 10}, {"opset": 13}),
    "bilinear": ("Resize", [IMAGE, None, SCALES], {"mode": "bilinear"}, {"mode": "linear"}),
    "cubic": ("Resize", [IMAGE, SCALES], {"opset": 10, "mode": "cubic"}, {"opset": 10, "mode": "linear"}),
    "symmetric": (
        "Resize",
        [IMAGE, None, SCALES],
        {"opset": 18, "coordinate_transformation_mode": "half_pixel_symmetric"},
        {"opset": 19, "coordinate_transformation_mode": "half_pixel_symmetric"},
    ),
    "capitals": ("RoiAlign", BOXES, {"mode": "AVG"}, {"mode": "avg"}),
    "max": ("ScatterND", SCATTERED, {"opset": 16, "reduction": "max"}, {"opset": 18, "reduction": "max"}),
    "mean": ("ScatterND", SCATTERED, {"opset": 28, "reduction": "mean"}, {"opset": 29, "reduction": "mean"}),
    "axis of a scalar": ("ReduceSum", [f32(1)], {"inputs": [f32(1), i64([0])]}, {}),
    "equal parts": ("Split", [X], {"outputs": 2}, {"outputs": 2, "num_outputs": 2}),
    "flat signal": ("STFT", [ones(1, 8, 1), i64(2), ones(4)], {"inputs": [ones(1, 8), i64(2), ones(4)]}, {}),
    "float Mod": ("Mod", [X, X], {}, {"fmod": 1}),
}


@pytest.mark.parametrize(("name", "inputs", "flawed", "sound"), NODES.values(), ids=NODES)
def test_a_node_that_takes_more_than_the_spec(tmp_path, name, inputs, flawed, sound):
    def checked(changes):
        model, feeds = node_model(**{"name": name, "inputs": inputs, **changes})
        for output in model.graph.output:
            output.type.tensor_type.elem_type = {"y1": 7 if name == "TopK" else 1}.get(output.name, 1)
        if name == "QuantizeLinear":
            model.graph.output[0].type.tensor_type.elem_type = TensorProto.UINT8
        return check(tmp_path, model, **feeds)

    assert_error(checked(flawed), "spec", "y0", name)
    assert_sound(checked(sound))


def test_what_converters_usually_write_is_no_error(tmp_path):
    resize = "g (float[1, 2, 2, 2] x) => (float[1, 2, 4, 4] y) { y = Resize(x, roi, scales) }"
    assert_sound(check(tmp_path, parse_model(resize, opset=11, roi=NOTHING, scales=SCALES)))
    result = check(tmp_path, parse_model(resize, opset=13, roi=NOTHING, scales=SCALES))
    assert (result.status, found(result, "warning")) == (0, [("spec", "y")])
    bias = parse_model("g (int32[4] x) => (float[4] y) { y = DequantizeLinear(x, scale) }", scale=ones(1))
    assert_sound(result := check(tmp_path, bias))
    assert found(result, "note") == [("spec", "y")]


LOOP = """g (float[2] x) => (float[2] y) {
    [repeat] y = Loop(count, "", x) <body = b (int64SHAPE i, bool going, float[2] v) => (bool more, float[SIZE] next) {
        more = Identity(going)
        next = Neg(v)
    }>
}"""


def test_a_loop_body(tmp_path):
    def checked(shape, size):
        return check(tmp_path, parse_model(LOOP.replace("SHAPE", shape).replace("SIZE", size), count=i64(2)))

    assert_sound(checked("", "2"))
    assert_error(checked("[1]", "2"), "spec", "repeat", "iteration number")
    assert_error(checked("", "3"), "declaration", "next", "float32[3]")


def test_a_branch_that_does_not_run_is_held_to_the_spec_and_named(tmp_path):
    graph = """g (float[2] x) => (float[2] y) {
        y = If(yes) <then_branch = a () => (float[2] p) { p = Neg(x) },
                     else_branch = b () => (float[2] q) { [idle] q = Clip(x, low) }>
    }"""
    assert_error(check(tmp_path, parse_model(graph, yes=True, low=f32([0]))), "spec", "idle")
    assert_sound(result := check(tmp_path, parse_model(graph, yes=True, low=f32(0))))
    assert '"idle"' in result.report["unchecked"][0] and "not checked: " in result.err


def small():
    graph = """g (float[N, 4] x) => (float[N, 4] y) {
        [first] h = Add(x, w)
        [second] y = local.Leak<slope = 0.5>(h)
    }
    <domain: "local", opset_import: ["": 21]>
    Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    return parse_model(graph, imports='"local": 1', w=ones(4))


def constant(name):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(ones(4)))


def declare(model, name, kind, shape):
    model.graph.value_info.append(helper.make_tensor_value_info(name, kind, shape))


def set_size(value, axis, **size):
    value.type.tensor_type.shape.dim[axis].MergeFrom(type(value.type.tensor_type.shape.dim[axis])(**size))


EDITS = {
    "weight twice": (lambda m: m.graph.initializer.append(m.graph.initializer[0]), "spec", "w"),
    "weight and Constant": (lambda m: m.graph.node.insert(0, constant("w")), "spec", "w"),
    "nameless weight": (lambda m: m.graph.initializer.append(numpy_helper.from_array(X)), "spec", ""),
    "input twice": (lambda m: m.graph.input.append(m.graph.input[0]), "spec", "x"),
    "attribute twice": (lambda m: m.graph.node[1].attribute.append(m.graph.node[1].attribute[0]), "spec", "second"),
    "one name": (lambda m: setattr(m.graph.node[1], "name", "first"), "spec", "first"),
    "domain twice": (lambda m: m.opset_import.add(domain="ai.onnx", version=20), "spec", None),
    "no import": (lambda m: m.opset_import.pop(), "spec", "second"),
    "no standard import": (lambda m: m.opset_import.pop(0), "spec", "first"),
    "a tool's note": (lambda m: m.graph.node[0].attribute.append(helper.make_attribute("__a", 1)), "spec", "first"),
    "stray attribute": (lambda m: m.graph.node[1].attribute.append(helper.make_attribute("a", 1)), "spec", "second"),
    "unsorted": (lambda m: m.graph.node.reverse(), "spec", "second"),
    "negative size": (lambda m: declare(m, "h", 1, [-1, 4]), "spec", "h"),
    "only the checker knows": (lambda m: m.graph.ClearField("name"), "spec", None),
    "refrt refuses it too": (lambda m: m.graph.node[0].input.append("x"), "spec", None),
    "output type": (lambda m: setattr(m.graph.output[0].type.tensor_type, "elem_type", 7), "declaration", "y"),
    "output size": (lambda m: set_size(m.graph.output[0], 1, dim_value=5), "declaration", "y"),
    "one name, two sizes": (lambda m: set_size(m.graph.output[0], 1, dim_param="N"), "declaration", "y"),
    "stale type": (lambda m: declare(m, "h", TensorProto.FLOAT16, ["N", 4]), "declaration", "h"),
    "stale rank": (lambda m: declare(m, "h", 1, [4]), "declaration", "h"),
    "stale weight": (lambda m: declare(m, "w", 1, [3]), "declaration", "w"),
    "stale at another size": (lambda m: declare(m, "h", 1, [1, 4]), "declaration", "h"),
}


@pytest.mark.parametrize(("edit", "kind", "place"), EDITS.values(), ids=EDITS)
def test_a_file_that_breaks_a_rule(tmp_path, edit, kind, place):
    edit(model := small())
    result = check(tmp_path, model)
    (error,) = [finding for finding in result.report["findings"] if finding["severity"] == "error"]
    assert (result.status, error["kind"]) == (1, kind)
    assert error["value" if kind == "declaration" or not error["node"] else "node"] == place


def test_the_sound_file(tmp_path):
    model = small()
    declare(model, "h", 1, ["N", "width"])
    declare(model, "w", 1, ["width"])
    declare(model, "gone", 7, [3])
    result = check(tmp_path, model)
    assert (result.status, result.report["findings"], result.report["unchecked"]) == (0, [], [])
    assert (result.report["format"], result.report["version"], result.report["verdict"]) == ("refrt-check", 1, "sound")


def test_a_formula_that_does_not_hold(tmp_path):
    model = parse_model('g (float[N] x) => (float["2*N"] y) { y = Concat<axis = 0>(x, x) }')
    assert_sound(check(tmp_path, model))
    model.graph.node[0].input.append("x")
    assert found(check(tmp_path, model), "warning") == [("declaration", "y")]


def test_an_attribute_that_a_function_never_reads(tmp_path):
    model = small()
    del model.functions[0].node[0].attribute[:]
    assert found(check(tmp_path, model), "warning") == [("spec", "second")]


@pytest.mark.parametrize("is_external", [False, True])
def test_large_weights_do_not_trouble_the_checker(tmp_path, is_external):
    model = parse_model("g (float[1, 99] x) => (float[1, 99] y) { y = MatMul(x, w) }", w=ones(99, 99))
    if is_external:
        external_data_helper.convert_model_to_external_data(model, location="weights.bin")
    assert_sound(result := check(tmp_path, model))
    assert result.report["unchecked"] == [] and (tmp_path / "weights.bin").exists() == is_external
    if is_external:
        (tmp_path / "weights.bin").unlink()
        assert call("check", tmp_path / "model.onnx").status == 2


def test_notes(tmp_path):
    graph = """g (float[2] x, float[2] spare, float[2] dead) => (float[2] y) {
        unread = Neg(dead)
        [noise] r = RandomUniformLike(x)
        [fused] y = com.microsoft.Gelu(r)
    }"""
    assert_sound(result := check(tmp_path, parse_model(graph, imports='"com.microsoft": 1')))
    assert found(result, "note") == [("open", "noise"), ("unused", "spare"), ("unused", "dead"), ("operator", "fused")]


def test_a_model_that_cannot_run_is_not_called_sound(tmp_path):
    result = check(tmp_path, parse_model("g (float[2] x) => (float[2] y) { y = own.Op(x) }", imports='"own": 1'))
    assert (result.status, result.report["verdict"], found(result, "note")) == (2, "incomplete", [("operator", "y")])
    assert "no kernel" in result.report["unchecked"][0]
