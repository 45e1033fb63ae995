import collections
import shutil

import ml_dtypes
import numpy as np
import pytest

from refrt.errors import InvalidInputError
from refrt_conformance import folders
from refrt_conformance.case import EXACT, Case, Content, DataSet, Tolerance
from refrt_conformance.comparison import mismatch
from refrt_conformance.results import Status
from refrt_conformance.runner import judge_case
from refrt_conformance.suites import Selection, load_suites
from tests.conformance.fakes import REPORTED, unary_content, write_unary_cases
from tests.support import node_model


def assert_round_trip(case, root):
    folders.write_case(case.load(), root / case.name)
    before, after = case.load(), folders.read_case(root / case.name)
    assert (after.model, after.tolerance) == (before.model, before.tolerance)
    for old, new in zip(before.data_sets, after.data_sets, strict=True):
        assert list(new.feeds) == list(old.feeds)
        assert mismatch([*new.feeds.values(), *new.expected], [*old.feeds.values(), *old.expected], EXACT) is None


def test_the_backend_suite_is_whole_and_survives_an_export(tmp_path):
    from onnx.backend.test.loader import load_model_tests

    suite = load_suites()
    assert len(suite.cases) == sum(len(load_model_tests(kind=kind)) for kind in ("node", "simple", "real"))
    operators = {case.name: case.operator for case in suite.cases}
    assert operators["test_softmax_axis_0_expanded_ver18"] == "Softmax"
    one_of_each_type = {case.dtype: case for case in suite.cases if case.operator != "(model)"}
    assert {"sequence", "optional", "string", "int4", "none"} <= one_of_each_type.keys()
    for case in one_of_each_type.values():
        assert_round_trip(case, tmp_path)


def test_a_tolerance_and_several_data_sets_survive_an_export(tmp_path):
    x = np.array([1, -2, 3], ml_dtypes.int4)
    model, feeds = node_model("Identity", [x])
    assert_round_trip(Case.of("a/b", Content(model, [DataSet(feeds, [x])] * 11, Tolerance(0, 0.5, 3))), tmp_path)
    assert_round_trip(Case.of("a/b", Content(model, [DataSet(feeds, [x])])), tmp_path)
    assert [case.name for case in folders.load(tmp_path).cases] == ["a/b"]
    assert [case.name for case in folders.load(tmp_path / "a" / "b").cases] == ["b"]


def test_an_operator_whose_name_is_not_utf8_gets_a_label(tmp_path):
    model = write_unary_cases(tmp_path, Abs=abs) / "abs" / "model.onnx"
    model.write_bytes(model.read_bytes().replace(b"Abs", b"A\xffs"))
    assert "A\\xffs" in folders.load(tmp_path).cases[0].operator


def test_an_export_stays_in_its_folder(tmp_path):
    with pytest.raises(InvalidInputError, match="outside"):
        folders.export_target(Case.of("../escape", unary_content("Abs", abs)), tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "model.onnx").write_text("not a model"),
        lambda folder: (folder / "model.onnx").write_text(""),
        lambda folder: (folder / "model.onnx").unlink(),
        lambda folder: shutil.rmtree(folder / "test_data_set_0"),
        lambda folder: (folder / "test_data_set_0" / "output_0.pb").unlink(),
        lambda folder: (folder / "test_data_set_0" / "input_0.pb").unlink(),
        lambda folder: (folder / "test_data_set_0" / "input_0.pb").write_bytes(b"\xff\xff"),
        lambda folder: (folder / "data.json").write_text('{"atol": "large"}'),
        lambda folder: (folder / "data.json").write_text('{"atol": Infinity}'),
    ],
)
def test_a_damaged_case_is_an_error_and_does_not_vanish(tmp_path, damage):
    damage(write_unary_cases(tmp_path, Abs=abs) / "abs")
    (case,) = folders.load(tmp_path).cases
    status, detail = judge_case("refrt:reference", case)
    assert (status, detail[:23]) == (Status.ERROR, "the case cannot be read")


def test_shards_divide_a_selection():
    suite = load_suites(folders=[REPORTED])
    shards = [Selection.parse(shard=f"{i}/3").apply(suite) for i in (1, 2, 3)]
    assert collections.Counter(case.name for shard in shards for case in shard) == {c.name: 1 for c in suite.cases}
    chosen = Selection.parse(["GRU", "*_opset1?"]).apply(suite)
    assert [case.name for case in chosen] == [
        "dequantize_opset13",
        "gru_activations",
        "gru_bidirectional",
        "resize_opset10",
    ]


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "a/b", "1/0", "", "-1/2"])
def test_a_bad_shard_is_refused(shard):
    with pytest.raises(InvalidInputError, match="is not I/N"):
        Selection.parse(shard=shard)


def test_two_cases_of_one_name_are_refused():
    with pytest.raises(InvalidInputError, match="several cases are named"):
        load_suites(folders=[REPORTED, REPORTED])
