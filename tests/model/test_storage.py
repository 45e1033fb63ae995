import os
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto

import refrt
from refrt import InvalidModelError
from refrt.model import write
from refrt.model.source import open_model
from tests.support import parse_model, run_onnxruntime

WEIGHT = np.float32([1, 2, 3])


def add_external(model, name, shape, **entries):
    tensor = model.graph.initializer.add(name=name, data_type=TensorProto.FLOAT, dims=shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def saved(path, graph="g () => (y) { y = Neg(w) }", shape=(3,), **entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(add_external(parse_model(graph), "w", shape, **entries).SerializeToString())
    return path


def answer(model):
    return refrt.load(model).run()["y"].tolist()


@pytest.mark.parametrize("entries", [{"offset": 1}, {"offset": 4096, "length": 12}, {"offset": 1 << 20, "length": 0}])
def test_data_lies_at_any_offset_of_a_file_in_any_subfolder(tmp_path, entries):
    path = saved(tmp_path / "m.onnx", location="./données/w.bin", **entries)
    (tmp_path / "données").mkdir()
    (tmp_path / "données/w.bin").write_bytes(bytes(entries["offset"]) + WEIGHT.tobytes() + b"rest")
    assert answer(path) == [-1, -2, -3]


def test_a_location_may_have_the_backslashes_of_windows(tmp_path):
    path = saved(tmp_path / "m.onnx", location=".\\weights\\w.bin")
    (tmp_path / "weights").mkdir()
    WEIGHT.tofile(tmp_path / "weights/w.bin")
    assert answer(path) == [-1, -2, -3]


def test_the_links_of_a_hugging_face_cache_are_followed(tmp_path, monkeypatch):
    saved(tmp_path / "blobs/aa", location="model.onnx_data")
    WEIGHT.tofile(tmp_path / "blobs/bb")
    (folder := tmp_path / "snapshots/main/onnx").mkdir(parents=True)
    (folder / "model.onnx").symlink_to("../../../blobs/aa")
    (folder / "model.onnx_data").symlink_to("../../../blobs/bb")
    monkeypatch.chdir(folder)
    assert answer(folder / "model.onnx") == answer("model.onnx") == [-1, -2, -3]


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"location": "../outside"}, "must be relative"),
        ({"location": "a/../../outside"}, "must be relative"),
        ({"location": "..\\outside"}, "must be relative"),
        ({"location": "{root}/outside"}, "must be relative"),
        ({"location": "C:outside"}, "must be relative"),
        ({}, "must be relative"),
        ({"location": "link"}, "leads out"),
        ({"location": "up/outside"}, "leads out"),
        ({"location": "absent"}, "missing from"),
        ({"location": "loop"}, "missing from"),
        ({"location": "pipe"}, "missing from"),
        ({"location": "x" * 5000}, "missing from"),
        ({"location": "up\\outside"}, "leads out"),
        ({"location": "pointer"}, "Git LFS pointer"),
        ({"location": "empty"}, "cut short"),
        ({"location": "w", "offset": "4"}, "cut short"),
        ({"location": "w", "length": "8"}, "holds 8 bytes"),
        ({"location": "w", "offset": "-4"}, "the offset"),
        ({"location": "w", "length": "9" * 5000}, "the offset"),
    ],
)
def test_bad_locations_are_refused(tmp_path, entries, words):
    path = saved(tmp_path / "model/m.onnx", **{key: value.format(root=tmp_path) for key, value in entries.items()})
    for target in (tmp_path / "outside", path.with_name("w")):
        WEIGHT.tofile(target)
    for link, target in {"link": "../outside", "up": "..", "loop": "loop"}.items():
        path.with_name(link).symlink_to(target)
    path.with_name("empty").touch()
    path.with_name("pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    os.mkfifo(path.with_name("pipe"))
    with pytest.raises(InvalidModelError, match=words):
        refrt.load(path)


def test_bytes_have_no_folder(tmp_path, monkeypatch):
    WEIGHT.tofile(tmp_path / "w")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidModelError, match="by its path"):
        refrt.load(saved(tmp_path / "m.onnx", location="w").read_bytes())


@pytest.mark.parametrize("size", [3, 100_000])
def test_an_ir_model_whose_data_is_gone_is_refused(tmp_path, size):
    model = ir.load(saved(tmp_path / "m.onnx", shape=[size], location="absent"))
    with pytest.raises(InvalidModelError):
        answer(model)


def test_a_file_for_each_tensor_holds_no_descriptor_for_each(tmp_path):
    names = [f"w{i}" for i in range(50)]
    model = parse_model(f"g () => (y) {{ y = Sum({', '.join(names)}) }}")
    for name in names:
        add_external(model, name, [3], location=name)
        WEIGHT.tofile(tmp_path / name)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    before = len(os.listdir("/dev/fd"))
    session = refrt.load(tmp_path / "m.onnx", providers=["reference"])
    assert len(os.listdir("/dev/fd")) < before + 10
    assert session.run()["y"].tolist() == [50, 100, 150]


@pytest.mark.parametrize("providers", [None, ["reference"]])
def test_three_gigabytes_are_mapped_and_not_read_into_memory(tmp_path, providers):
    rows, width = 3 << 18, 1024
    with (tmp_path / "table").open("wb") as file:  # A sparse file: only the last row is written.
        file.seek((rows - 1) * width * 4)
        file.write(np.full(width, 7, np.float32).tobytes())
    graph = f"g (int64[2] i) => (y) <int64[2] s = {{{rows}, {width}}}> {{ t = Reshape(w, s) y = Gather(t, i) }}"
    path = saved(tmp_path / "m.onnx", graph, [rows * width], location="table")
    tracemalloc.start()
    try:
        y = refrt.load(path, providers=providers).run({"i": np.int64([0, -1])})["y"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert y[:, 0].tolist() == [0, 7]
    assert peak < 200 << 20


def test_weights_beyond_one_message_are_saved_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "_MAX_MESSAGE_BYTES", 1000)
    a, b = np.arange(5001, dtype=np.float32), np.ones(5001, np.float32)
    model = parse_model("g () => (float[5001] y) { y = Add(a, b) }", a=a, b=b)
    write.save_model(open_model(model).build(), path := tmp_path / "m.onnx")
    onnx.checker.check_model(path)
    assert path.stat().st_size < 1000
    assert answer(path) == run_onnxruntime(path, {})[0].tolist() == (a + b).tolist()


def test_a_matrix_beyond_the_limit_is_never_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(refrt.limits, "MAX_PACKED_BYTES", 1 << 20)
    rows, width = 3 << 11, (1 << 14) + 5
    with (tmp_path / "matrix").open("wb") as file:
        file.seek((rows - 1) * width * 4)
        file.write(np.arange(width, dtype=np.float32).tobytes())
    graph = f"g (float[1, {rows}] x) => (y) {{ p = MatMul(x, w) y = Neg(p) }}"
    path = saved(tmp_path / "m.onnx", graph, [rows, width], location="matrix")
    tracemalloc.start()
    try:
        y = refrt.load(path).run({"x": np.ones((1, rows), np.float32)})["y"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (y == -np.arange(width)).all()
    assert peak < 200 << 20
