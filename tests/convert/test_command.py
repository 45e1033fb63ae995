"""`refrt convert --to`, as a user calls it."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.cli.calling import call, contents
from tests.convert.models import error, layers, model, normal, normalized, weight

CONVERT = ("convert", "in.onnx", "out.onnx")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(normalized(400), "in.onnx")
    for seed in range(2):
        np.savez(f"{seed}.npz", x=normal(8, 16, seed=seed))


def test_the_report_is_true_of_the_file_and_compare_passes_it():
    done = call(*CONVERT, "--to", "float16", "-i", "0.npz", "-i", "1.npz", "--json", "-")
    report = done.report
    errors = [error("in.onnx", "out.onnx", dict(np.load(f"{seed}.npz"))) for seed in range(2)]
    assert (done.status, report["written"], report["warnings"], report["narrow_share"]) == (0, True, [], 1)
    assert (report["error"], report["held_out_error"]) == pytest.approx((max(errors), errors[1]), rel=1e-3)
    assert (report["original_bytes"], report["bytes"]) == tuple(Path(f).stat().st_size for f in CONVERT[1:])
    assert {"name": "square", "operator": "Pow", "reason": "range"} in report["kept"]
    assert all(words in done.err for words in ('"square"', "Held out", "100.0% of the multiplications", "Size"))
    assert call("compare", "in.onnx", "out.onnx", "-i", "0.npz", "-i", "1.npz").status == 0


def test_small_scores_beside_large_boxes_are_not_sacrificed():
    """They do not show in the L2 error of their output, but compare would fail them."""
    body = """h = MatMul(x, w)  boxes = Mul(h, large)  far = Add(x, shift)  back = Sub(far, shift)
              y = Concat<axis = 1>(boxes, back)"""
    onnx.save(model(body, "(float[N, 16] x) => (float[N, 32] y)", w=weight(1), large=500.0, shift=3000.0), "in.onnx")
    np.savez("many.npz", x=normal(32, 16))
    arguments = (*CONVERT, "--to", "float16", "-i", "many.npz", "--json", "-")
    assert call(*arguments, "--tolerance", "0.01").report["kept"] == []
    assert [node["name"] for node in call(*arguments).report["kept"]] == ["far", "back"]
    assert call("compare", "in.onnx", "out.onnx", "-i", "many.npz").status == 0


def test_weak_evidence_is_called_so():
    assert 'generated inputs ("x") prove little' in call(*CONVERT, "--to", "float16", "--dim", "N=3").out
    assert "one data set says little" in call(*CONVERT, "--to", "float16", "-i", "0.npz").out


def test_nothing_is_written_if_the_tolerance_cannot_be_met():
    Path("out.onnx").write_text("kept")
    before = contents()
    done = call(*CONVERT, "--to", "float16", "--tolerance", "1e-6", "--json", "-")
    assert (done.status, done.report["written"], contents()) == (1, False, before)
    assert f"The nearest that the search came is {done.report['error']:.1e}" in done.err


def test_a_tolerance_that_the_original_misses_is_called_so():
    done = call(*CONVERT, "--to", "float16", "--tolerance", "1e-9")
    assert (done.status, "the original itself lies" in done.out) == (1, True)


@pytest.mark.parametrize("to", ["float16", "int8"])
def test_external_data_is_read_and_nothing_else_appears(to):
    pytest.importorskip("onnxruntime")
    onnx.save(layers(2, 64), "in.onnx", save_as_external_data=True, location="in.data")
    before = contents()
    report = call(*CONVERT, "--to", to, "--tolerance", "0.1", "--json", "-").report
    assert contents() == before | {"out.onnx": Path("out.onnx").read_bytes()}
    assert report["bytes"] < 0.6 * report["original_bytes"]


def test_only_int8_needs_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    done = call(*CONVERT, "--to", "int8")
    assert (done.status, 'pip install "refrt[oracle]"' in done.err) == (2, True)
    report = call(*CONVERT, "--to", "float16", "--json", "-").report
    assert (report["written"], report["onnxruntime_error"]) == (True, None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (CONVERT, "add --to float16"),
        ((*CONVERT, "--seed", "0"), "--seed belongs to --to"),
        ((*CONVERT, "--to", "float16", "--signature", "main"), "are for TFLite files"),
        ((*CONVERT, "--to", "float16", "--tolerance", "nan"), "tolerance must be"),
        (("convert", "in.onnx", "in.onnx", "--to", "float16"), "would replace"),
        ((*CONVERT, "--to", "float16", "-i", "0.npz", "--json", "0.npz"), "would replace"),
    ],
)
def test_mistakes_are_named_before_any_work(arguments, words):
    before = contents()
    done = call(*arguments)
    assert (done.status, words in done.err, contents()) == (2, True, before)
