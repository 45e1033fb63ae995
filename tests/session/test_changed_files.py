"""A session keeps its own weights, whatever becomes of the files that it was loaded from."""

import mmap
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import refrt
from refrt import limits
from refrt.model import source, storage, tensors
from refrt.values.memory import owner
from tests.support import parse_model

SIDE = 520  # Above a megabyte, from which external data is mapped.
X = np.ones((2, SIDE), np.float32)


def model(weight):
    graph = f"g (float[n, {SIDE}] x) => (y) {{ p = MatMul(x, w) y = Neg(p) z = ReduceMax<keepdims = 0>(w) }}"
    return parse_model(graph, w=np.full((SIDE, SIDE), weight, np.float32))


def write(folder, kind, weight):
    Path(folder).mkdir()
    path = f"{folder}/m.onnx"
    if kind == "compiled":
        refrt.load(model(weight), ep_context=refrt.EpContextDumpConfig(file_path=path, embed_mode=0))
    else:
        onnx.save(model(weight), path, save_as_external_data=kind != "inline", location="m.data")
    return ir.load(path) if kind == "ir" else path


CHANGES = {
    "touched": lambda path: os.utime(path, (1e9, 1e9)),
    "replaced": lambda path: os.replace(f"other/{path.name}", path),
    "overwritten": lambda path: shutil.copyfile(f"other/{path.name}", path),
    "cut": lambda path: os.truncate(path, 0),
    "deleted": os.unlink,
    "left": lambda path: os.chdir(path.parents[1] / "other"),
}


@pytest.fixture(autouse=True)
def every_file_is_large(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_MAX_BYTES_READ_WHOLE", 0)
    monkeypatch.chdir(tmp_path)


def assert_outlives(change, kind, provider):
    write("other", kind, 2)
    session = refrt.load(write("own", kind, 1), providers=[provider], allow_native_code=True)
    for path in list(Path("own").absolute().iterdir()):
        CHANGES[change](path)
    for x in X, X[:1]:
        assert (session.run({"x": x})["y"] == -SIDE).all()
    assert session.outputs[0].dtype == np.float32
    if kind == "compiled":
        assert (session.run({"x": X}, ["x", "y"])["y"] == -SIDE).all()
    else:
        inner = session.run({"x": X}, ["p", "z"])
        assert (inner["p"] == SIDE).all() and inner["z"] == 1


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["inline", "external", "ir", "compiled"])
def test_the_jit_keeps_its_weights(change, kind):
    assert_outlives(change, kind, "jit")


@pytest.mark.parametrize("change", ["overwritten", "cut"])
@pytest.mark.parametrize("kind", ["inline", "external", "ir"])
def test_the_reference_keeps_its_weights(change, kind):
    assert_outlives(change, kind, "reference")


@pytest.mark.parametrize("kind", ["inline", "external", "ir"])
@pytest.mark.parametrize("lack", ["folder", "room"])
def test_without_temporary_files_the_weights_are_held_in_memory(monkeypatch, kind, lack):
    if lack == "folder":
        monkeypatch.setattr(tempfile, "tempdir", "absent")
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: pytest.fail("it fills the disk"))
    assert_outlives("overwritten", kind, "reference")


def test_a_file_above_the_limit_is_not_copied_and_gives_no_wrong_weights(monkeypatch):
    monkeypatch.setattr(limits, "MAX_COPIED_BYTES", 1000)
    write("other", "inline", 2)
    session = refrt.load(path := write("own", "inline", 1))
    shutil.copyfile("other/m.onnx", path)
    os.utime(path, (1e9, 1e9))
    with pytest.raises(refrt.InvalidModelError, match="was changed"):
        session.run({"x": X})


def test_a_file_that_changes_while_it_is_copied_is_refused(monkeypatch):
    path, private_file = write("own", "inline", 1), storage.private_file
    monkeypatch.setattr(storage, "private_file", lambda *job: os.truncate(path, 9) or private_file(*job))
    with pytest.raises(refrt.InvalidModelError, match="was changed"):
        refrt.load(path)


@pytest.mark.parametrize("shift", range(4))
def test_weights_within_a_model_file_are_mapped_wherever_they_start(shift):
    proto = model(1)
    proto.producer_name = "p" * shift
    onnx.save(proto, "m.onnx")
    weights = tensors.to_array(source.open_model("m.onnx", lasting=True).build().graph.initializers["w"].const_value)
    assert isinstance(owner(weights).base.obj, mmap.mmap)
    assert (weights == 1).all()
