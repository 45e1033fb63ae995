import json
import lzma
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import refrt
from refrt import InvalidInputError, InvalidModelError, LimitError, UnsupportedError
from refrt.model import source, wire
from tests.support import parse_model

X = np.float32([1, 2])
WEIGHT = np.arange(2 * wire.LARGE, dtype=np.float32).reshape(2, -1)


def adder():
    model = parse_model("g (float[2] x) => (float[2] y) { y = Add(x, b) }", b=np.float32([10, 20]))
    model.doc_string = "größer"
    return model


def product(weight=WEIGHT):
    return parse_model("g (float[2] x) => (y) { p = MatMul(x, w) y = Neg(p) }", w=weight)


def answer(model):
    return refrt.load(model, providers=["reference"]).run({"x": X})["y"].tolist()


@pytest.mark.parametrize(
    "form",
    [
        lambda m: m,
        lambda m: m.SerializeToString(),
        lambda m: bytearray(m.SerializeToString()),
        lambda m: memoryview(m.SerializeToString()),
        ir.from_proto,
    ],
)
def test_every_form_in_memory_loads(form):
    assert answer(form(adder())) == [11, 22]
    assert answer(form(product())) == (-X @ WEIGHT).tolist()


@pytest.mark.parametrize("name", ["模型 è.onnx", "model", "model.json", os.fsdecode(b"caf\xe9.onnx")])
def test_any_file_name_will_do(tmp_path, name):
    (tmp_path / name).write_bytes(adder().SerializeToString())
    assert answer(tmp_path / name) == answer(str(tmp_path / name)) == [11, 22]


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("form", ["onnxtxt", "textproto", "json"])
@pytest.mark.parametrize(
    ("encoding", "ending", "named"),
    [("utf-8", "\n", True), ("utf-8-sig", "\r\n", True), ("utf-16", "\r\n", False), ("utf-8", "\r", False)],
)
def test_text_formats_are_known_by_name_or_content(tmp_path, form, encoding, ending, named):
    text = onnx.serialization.registry.get(form).serialize_proto(adder()).decode()
    text = text if form == "json" else f"# A comment.\n{text}"
    path = tmp_path / f"model.{form if named else 'txt'}"
    path.write_bytes(text.replace("\n", ending).encode(encoding))
    assert answer(path) == [11, 22]
    assert refrt.load(path.read_bytes()).metadata.description == "größer"


def test_a_text_may_start_with_any_field():
    as_json, as_textproto = (onnx.serialization.registry.get(f).serialize_proto(adder()) for f in ("json", "textproto"))
    version, _, rest = as_textproto.partition(b"\n")
    texts = [
        json.dumps(json.loads(as_json), sort_keys=True).encode(),
        rest + version,
        onnx.printer.to_text(adder()).replace("<", '<producer_name: "a",', 1).encode(),
    ]
    assert [answer(text) for text in texts] == [[11, 22]] * 3


def test_a_path_may_be_made_of_bytes(tmp_path):
    onnx.save(adder(), tmp_path / "m.onnx")
    (entry,) = os.scandir(bytes(tmp_path))
    assert answer(entry) == [11, 22]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        ("m.onnxtxt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("m.onnx", b"\xef\xbb\xbf\n\n<!DOCTYPE html>\n<html>", "HTML page"),
        ("m.onnx", b'<?xml version="1.0"?>\n<!-- 404 --><HTML>', "HTML page"),
        ("m.ort", b"\x14\0\0\0ORTM\0\0", r"\.ort format"),
        ("m.pt", b"PK\x03\x04\0\0", "zip archive"),
        ("m.onnx", lzma.compress(b"model"), "compressed archive"),
        ("m.tar", b"model.onnx".ljust(257, b"\0") + b"ustar", "tar archive"),
        ("m.onnx", "version https://git-lfs.github.com/spec/v1".encode("utf-16"), "Git LFS pointer"),
        ("m.onnx", b"../../.git/annex/objects/aa/bb", "git-annex"),
        ("m.onnx", b"<!-- a > b -->\n<meta charset=utf-8>", "HTML page"),
        ("m.onnxtxt", b"g (float x) => (y) { y = Neg(x) }", "declares no opset"),
        ("m.pkl", pickle.dumps([1]), "pickle"),
        ("m.safetensors", b'\x10\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
        ("m.onnx", b"Entry not found\n", 'text that starts with "Entry not found"'),
        ("m.onnx", bytes(1000), "not an ONNX model"),
        ("m.onnx", b"\x08\x0a", "holds no graph"),
        ("config.json", b'{"hidden_size": 384}', "json format"),
        ("m.onnxtxt", b"<ir_version: 10> g (float x) => (y) { y = }", "onnxtxt format"),
        ("m.onnxtxt", b'<ir_version: 10,\ndoc_string: "caf\xe9">', "line 2 .* not UTF-8"),
    ],
)
def test_what_is_no_model_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidModelError, match=words):
        refrt.load(tmp_path / name)


def test_what_is_no_file_is_named(tmp_path):
    for path, words in [(tmp_path / "none.onnx", "no file"), (tmp_path, "a folder"), ("a\0b", "cannot read")]:
        with pytest.raises(InvalidModelError, match=words):
            refrt.load(path)
    (tmp_path / "link").symlink_to("gone")
    for path, words in [(tmp_path / "link", "a link to a file that is gone"), ("hf://a/m.onnx", "Download")]:
        with pytest.raises(InvalidModelError, match=words):
            refrt.load(path)
    with pytest.raises(InvalidInputError, match="not int"):
        refrt.load(3)


def test_every_truncation_is_refused():
    whole = adder().SerializeToString()
    for size in range(len(whole)):
        with pytest.raises(InvalidModelError, match=r"truncated|empty"):
            refrt.load(whole[:size])


def test_a_newer_ir_version_is_unsupported():
    model = adder()
    model.ir_version = onnx.IR_VERSION + 1
    with pytest.raises(UnsupportedError, match="Upgrade onnx"):
        refrt.load(model)


def test_subgraphs_beyond_the_depth_of_protobuf_are_a_limit():
    model = adder()
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    graph.name = "innermost"
    with pytest.raises(LimitError, match="too deeply"):
        refrt.load(model.SerializeToString())


def test_strings_that_are_not_utf8_stay_readable_and_distinct(tmp_path):
    model = parse_model("g (float[nQQ] x) => (y) { [nodeQQ] aQQ = Neg(x) aRR = Abs(x) y = Sub(aRR, aQQ) }")
    model.doc_string = model.producer_name = model.graph.name = "cafQQ"
    helper.set_model_props(model, {"kQQ": "vQQ"})
    data = model.SerializeToString().replace(b"QQ", b"\xe9\xff").replace(b"RR", b"\xe8\xff")
    session = refrt.load(data, optimized_model_path=tmp_path / "saved.onnx")
    assert session.metadata.description == r"caf\xe9\xff"
    assert session.run({"x": X}, [r"a\xe9\xff"])[r"a\xe9\xff"].tolist() == [-1, -2]
    assert session.outputs[0].shape == (r"n\xe9\xff",)
    assert answer(data) == answer(tmp_path / "saved.onnx") == [2, 4]


def test_a_model_comes_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[product().SerializeToString()], daemon=True)
    writer.start()
    assert answer(pipe) == (-X @ WEIGHT).tolist()


def test_a_command_reads_its_model_from_standard_input(tmp_path):
    command = [sys.executable, "-m", "refrt", "run", "/dev/stdin", "-p", "reference", "--save", tmp_path / "y.npy"]
    subprocess.run(command, input=product().SerializeToString(), check=True, capture_output=True)
    assert np.load(tmp_path / "y.npy").shape == WEIGHT.shape[1:]


def test_an_endless_stream_is_refused(monkeypatch):
    monkeypatch.setattr(source, "_MAX_STREAM_BYTES", 1 << 20)
    with pytest.raises(LimitError, match="more than"):
        refrt.load("/dev/zero")


def test_the_callers_model_is_left_as_it_was():
    model = ir.from_proto(product())
    before = ir.to_proto(model)
    answer(model)
    assert ir.to_proto(model) == before
