"""Weights that a session's options supply. Most tests run on onnxruntime too, which shows that they are right."""

import numpy as np
import onnx
import onnxruntime
import pytest

import refrt
import refrt.compat
from refrt.compat._exec import journal
from tests.support import parse_model

X, W, OTHER = np.float32([1, 2]), np.float32([3, 4]), np.float32([5, 7])
FOLDER = "session.model_external_initializers_file_folder_path"
both = pytest.mark.parametrize("ort", [onnxruntime, refrt.compat], ids=["onnxruntime", "refrt"])


def model(location=None):
    proto = parse_model("g (float[2] x) => (float[2] y) { y = Mul(x, w) }", w=W)
    if location:
        onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location)
        proto.graph.initializer[0].ClearField("raw_data")
    return proto.SerializeToString()


def run(ort, content, options):
    return ort.InferenceSession(content, options).run(None, {"x": X})[0].tolist()


@both
def test_an_initializer_is_replaced_and_one_for_another_model_passed_over(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(OTHER)
    options.add_initializer("w", value)
    options.add_initializer("elsewhere", value)
    assert run(ort, model(), options) == [5, 14]


@both
def test_external_data_comes_as_tensors_as_files_or_from_a_folder(ort, tmp_path):
    tensors, files, folder = (ort.SessionOptions() for _ in range(3))
    value, content = ort.OrtValue.ortvalue_from_numpy(OTHER), OTHER.tobytes()
    tensors.add_external_initializers(["w"], [value])
    files.add_external_initializers_from_files_in_memory(["w.bin"], [content], [8])
    (tmp_path / "w.bin").write_bytes(content)
    folder.add_session_config_entry(FOLDER, str(tmp_path))
    assert [run(ort, model("w.bin"), options) for options in (tensors, files, folder)] == [[5, 14]] * 3


@both
@pytest.mark.parametrize(("name", "array"), [("v", OTHER), ("w", OTHER[:1]), ("w", OTHER.astype(np.int32))])
def test_an_external_initializer_must_fit(ort, name, array):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(array)
    options.add_external_initializers([name], [value])
    with pytest.raises(Exception, match=r"nitializer|eplacement"):
        run(ort, model("w.bin" if name == "w" else None), options)


def test_a_constant_node_is_not_passed_over_in_silence():
    proto = parse_model("g (float[2] x) => (float[2] y) { w = Constant<value_floats=[3.0, 4.0]>()  y = Mul(x, w) }")
    options = refrt.compat.SessionOptions()
    options.add_initializer("w", refrt.compat.OrtValue.ortvalue_from_numpy(OTHER))
    with pytest.raises(refrt.RefrtError, match="Constant node"):
        run(refrt.compat, proto.SerializeToString(), options)


def test_the_folder_confines_the_data(tmp_path):
    (tmp_path / "w.bin").write_bytes(OTHER.tobytes())
    options = refrt.compat.SessionOptions()
    options.add_session_config_entry(FOLDER, str(tmp_path / "inner"))
    with pytest.raises(refrt.RefrtError, match="must be relative"):
        run(refrt.compat, model("../w.bin"), options)


def test_a_session_and_its_recorded_case_hold_what_was_supplied(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "settings", lambda: {"record": str(tmp_path), "record_limit": 1})
    monkeypatch.setattr(journal, "note", lambda *_, **__: None)
    options, array = refrt.compat.SessionOptions(), OTHER.copy()
    options.add_initializer("w", refrt.compat.OrtValue.ortvalue_from_numpy(array))
    session = refrt.compat.InferenceSession(model(), options)
    array[:] = 0
    assert session.run(None, {"x": X})[0].tolist() == [5, 14]
    (case,) = tmp_path.iterdir()
    assert refrt.load(case / "model.onnx").run({"x": X})["y"].tolist() == [5, 14]
