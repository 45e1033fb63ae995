"""What users see of a TFLite model: names, types, signatures, and `refrt convert`."""

import json

import numpy as np
import onnx
import pytest

import refrt
from refrt.tflite import Port, lower
from tests.cli.calling import call
from tests.serving.gates import accumulator
from tests.support import run_onnxruntime
from tests.tflite.building import Operator, Subgraph, Tensor, build, options, pack, result, unpack, variable
from tests.tflite.cases import Cases

X = np.float32([1, -2])


def unary(name, input_name="x", output_name="y"):
    return Subgraph([Operator(name, [Tensor(X, name=input_name)], [result(name=output_name)])])


def names(metas):
    return [meta.name for meta in metas]


def test_content_decides_the_format(tmp_path):
    data, path = build(unary("NEG")), tmp_path / "model.onnx"
    path.write_bytes(data)
    for model in (path, str(path), data, bytearray(data), memoryview(data), lower(data)):
        assert refrt.load(model).run({"x": X})["y"].tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("", "y"), ("tensor_0", "y")),
        (("same", "same"), ("tensor_0", "tensor_1")),
        (("tensor_1", ""), ("tensor_1", "tensor_1_")),
        (("a b:0", "ü/1"), ("a b:0", "ü/1")),
    ],
)
def test_names(given, expected):
    session = refrt.load(build(unary("NEG", *given)))
    assert (*names(session.inputs), *names(session.outputs)) == expected


def test_inputs_and_constants_may_be_outputs_and_inner_tensors_can_be_asked_for():
    x, inner, y, fixed = (
        Tensor(X, name="x"),
        result(name="inner"),
        result(name="y"),
        Tensor(X * 3, "constant", name="c"),
    )
    operators = [Operator("NEG", [x], [inner]), Operator("RELU", [inner], [y])]
    session = refrt.load(build(Subgraph(operators, [x], [y, x, fixed, y])))
    assert {name: value.tolist() for name, value in session.run({"x": X}).items()} == {
        "y": [0, 2],
        "x": [1, -2],
        "c": [3, -6],
    }
    assert session.run({"x": X}, ["inner"])["inner"].tolist() == [-1, 2]


def test_quantized_ends_are_raw_and_show_their_scales():
    x = Tensor(np.uint8([[0, 130]]), name="x", scale=0.5, zero_point=128, dynamic=(0,))
    data = build(Subgraph([Operator("QUANTIZE", [x], [result(np.int8, name="y", scale=0.25, zero_point=-1)])]))
    session = refrt.load(data)
    (given,), (found,) = session.inputs, session.outputs
    assert (given.dtype, given.shape, found.dtype) == (np.uint8, (None, 2), np.int8)
    assert (given.quantization.scale, given.quantization.zero_point) == ((0.5,), (128,))
    assert lower(data).outputs == (Port("y", (0.25,), (-1,)),)
    assert session.run({"x": x.value.repeat(3, 0)})["y"].tolist() == [[-128, 3]] * 3


def two_signatures():
    signatures = [("negate", 0, ["a"], ["b"]), ("rectify", 1, ["value"], ["value"])]
    return build(unary("NEG"), unary("RELU"), signatures=signatures)


def test_signatures():
    data = two_signatures()
    assert lower(data).signatures == ("negate", "rectify")
    assert list(refrt.load(data).run({"x": X})) == ["y"]
    assert refrt.load(data, signature="negate").run({"a": X})["b"].tolist() == [-1, 2]
    assert refrt.load(data, signature="rectify").run({"value": X})["value_output"].tolist() == [1, 0]
    with pytest.raises(refrt.InvalidInputError, match=r'no signature "negat"\. Did you mean "negate"'):
        refrt.load(data, signature="negat")


@pytest.mark.parametrize("field", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_field_may_hold_the_operator_code(field):
    model = unpack(build(unary("NEG")))
    setattr(model.operatorCodes[0], field, 0)
    assert refrt.load(pack(model)).run({"x": X})["y"].tolist() == [-1, 2]


def test_weights_may_follow_the_flatbuffer():
    model = unpack(build(Subgraph([Operator("ADD", [Tensor(X, name="x"), Tensor(X, "constant")], [result(name="y")])])))
    model.buffers[1].data, model.buffers[1].offset, model.buffers[1].size = None, 1001, 8
    data = pack(model).ljust(1001, b"\0") + np.float32([10, 20]).tobytes()
    assert refrt.load(data).run({"x": X})["y"].tolist() == [11, 18]


def test_convert_writes_a_model_whose_state_onnxruntime_can_carry(tmp_path):
    cases, source, target = Cases(), tmp_path / "rnn.tflite", tmp_path / "rnn.onnx"
    x, parameters = cases.floats(1, 2), [cases.weights(3, 2), cases.weights(3, 3), cases.weights(3), variable((1, 3))]
    source.write_bytes(build(Subgraph([Operator("RNN", [x, *parameters], [result(name="y")], options("RNN"))])))
    outcome = call("convert", source, target, "--json", "-")
    assert outcome.status == 0
    ((state, following),) = outcome.report["state"].items()
    model = onnx.load(target)
    onnx.checker.check_model(model, full_check=True)
    assert [output.name for output in model.graph.output] == ["y", following]
    assert json.loads(model.metadata_props[0].value)["state"] == {state: following}
    session, feeds = refrt.load(source), {"t0": x.value}
    for _ in range(3):
        y, feeds[state] = run_onnxruntime(target, feeds)
        np.testing.assert_allclose(y, session.run({"t0": x.value})["y"], atol=1e-6)


def test_convert_chooses_a_signature_and_a_rounding(tmp_path):
    cases, source, target = Cases(), tmp_path / "model.tflite", tmp_path / "model.onnx"
    source.write_bytes(two_signatures())
    assert "--signature chooses among negate, rectify" in call("convert", source, target).out
    assert call("convert", source, target, "--signature", "negate").status == 0
    assert onnx.load(target).graph.input[0].name == "a"
    x = cases.levels(np.int8, 4)
    source.write_bytes(build(Subgraph([Operator("ADD", [x, x], [result(np.int8, scale=0.1)])])))
    for flags, through_floats in (((), True), (("--reference-rounding",), False)):
        call("convert", source, target, *flags)
        assert any(node.op_type == "DequantizeLinear" for node in onnx.load(target).graph.node) == through_floats


def test_convert_loses_nothing_when_it_fails(tmp_path):
    source, target = tmp_path / "model.tflite", tmp_path / "model.onnx"
    source.write_bytes(data := build(unary("NEG")))
    target.write_text("kept")
    for arguments, words in (((source, source), "would replace"), ((target, source), "not a TFLite model")):
        outcome = call("convert", *arguments)
        assert (outcome.status, words in outcome.err) == (2, True)
    assert (source.read_bytes(), target.read_text()) == (data, "kept")


@pytest.mark.parametrize("report", ["model.tflite", "model.onnx"])
def test_the_report_of_convert_replaces_no_model(tmp_path, report):
    (source := tmp_path / "model.tflite").write_bytes(data := build(unary("NEG")))
    assert call("convert", source, tmp_path / "model.onnx", "--json", tmp_path / report).status == 2
    assert (source.read_bytes(), list(tmp_path.iterdir())) == (data, [source])


def test_nothing_is_saved_over_the_tflite_file(tmp_path):
    (source := tmp_path / "model.tflite").write_bytes(data := build(unary("NEG")))
    for option in ({"optimized_model_path": source}, {"ep_context": refrt.EpContextDumpConfig(file_path=source)}):
        with pytest.raises(refrt.InvalidInputError, match="would replace"):
            refrt.load(source, **option)
    assert source.read_bytes() == data


def test_converted_and_compiled_files_keep_their_scales(tmp_path):
    x, source = Tensor(np.uint8([0, 130]), name="x", scale=0.5, zero_point=128), tmp_path / "model.tflite"
    source.write_bytes(build(Subgraph([Operator("DEQUANTIZE", [x], [result(name="y")])])))
    assert call("convert", source, tmp_path / "model.onnx").status == call("compile", source).status == 0
    for name in ("model.onnx", "model_ctx.onnx"):
        session = refrt.load(tmp_path / name, allow_native_code=True)
        assert (session.inputs[0].quantization.scale, session.inputs[0].quantization.zero_point) == ((0.5,), (128,))
        assert session.run({"x": x.value})["y"].tolist() == [-64, 1]
    damaged = onnx.load(tmp_path / "model.onnx")
    damaged.metadata_props[0].value = '{"version": 1, "inputs": [5], "outputs": []}'
    with pytest.raises(refrt.InvalidModelError, match="is damaged"):
        refrt.load(damaged)


def test_compiling_does_not_freeze_state(tmp_path):
    (source := tmp_path / "model.tflite").write_bytes(accumulator())
    outcome = call("compile", source)
    assert (outcome.status, "stateful" in outcome.err, list(tmp_path.iterdir())) == (2, True, [source])
