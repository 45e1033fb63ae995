"""The record of who confirms the generated suite: that it is true, that it cannot go stale, and that it can say no."""

import copy
import dataclasses
import re
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

import refrt
from refrt.errors import InvalidInputError, RefrtError
from refrt.values import dtypes
from refrt_conformance import cells
from refrt_conformance.case import DataSet, Tolerance
from refrt_conformance.cells import Evidence, Witness
from refrt_conformance.cells.evidence import RECORD, format_record, parse_record, read_record, recorded_evidence
from tests.conformance.witnesses import derivations
from tests.conformance.witnesses.hearing import hear, question, weigh
from tests.support import ROOT
from tools import confirm_cells

REMEDY = "Run tools/confirm_cells.py --changed, and look into every case that loses a witness."


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in cells.load().cases}


def one_in(count, names):
    return [name for name in names if zlib.crc32(name.encode()) % count == 1]


def with_expected(content, change):
    """The case with its first output changed."""
    (data_set,) = content.data_sets
    first, *others = copy.deepcopy(data_set.expected)
    return dataclasses.replace(content, data_sets=[DataSet(data_set.feeds, [change(first), *others])])


def spoiled(content, place=-1):
    """The case with one expected element wrong by two and a half times its tolerance, or else by the least step."""

    def change(y):
        flat, tolerance = y.flatten(), content.tolerance
        value = flat[place]
        if y.dtype in dtypes.FLOATS and tolerance.atol:
            flat[place] = float(value) + 2.5 * (tolerance.atol + tolerance.rtol * abs(float(value)))
        elif y.dtype == np.float64:
            flat[place] = value * (1 + 1e-9) + 1e-11
        elif y.dtype == object:
            flat[place] += "!"
        else:
            flat.view(np.uint8)[place * y.itemsize] ^= 1
        return flat.reshape(y.shape)

    return with_expected(content, change)


def test_the_record_has_a_line_for_each_case(cases):
    assert read_record().keys() ^ cases.keys() == set(), REMEDY


def test_the_record_reads_back_and_has_a_version():
    text = RECORD.read_text(encoding="utf-8")
    assert format_record(parse_record(text), re.search(r"with (.*)\.\n", text)[1]) == text
    with pytest.raises(RefrtError, match='starts with "version 2"'):
        parse_record(text.replace("version 1", "version 2"))


def test_the_manual_gives_the_counts_of_the_record():
    evidence = [entry.evidence for entry in read_record().values()]
    page = (ROOT / "docs" / "generated-suite.md").read_text(encoding="utf-8")
    assert "\n".join(confirm_cells.count_table(evidence)) in page
    assert f"{sum(bool(found.confirmed_by) for found in evidence):,} of its {len(evidence):,} cases" in page


def test_a_sample_is_confirmed_again(cases):
    """Another processor may give a peer other kernels, so a few cases may gain or lose one witness of several."""
    names = one_in(150, cases)
    for witness in Witness:
        names += [name for name in cases if read_record()[name].evidence.confirmed_by[:1] == (witness,)][:2]
    recorded = {name: read_record()[name].evidence for name in names}
    found = {name: weigh(hear(cases[name].load())) for name in names}
    differing = [name for name in names if found[name] != recorded[name]]
    assert [name for name in differing if set(found[name].confirmed_by).isdisjoint(recorded[name].confirmed_by)] == []
    assert len(differing) <= len(names) // 20, differing


def test_derivations_settle_every_case_that_rests_on_them(cases):
    """Those are the cases that no peer confirms as they stand, and those that a witness contradicts."""
    failed = {}
    for name, (evidence, _) in read_record().items():
        in_doubt = evidence.contradicted_by or {Witness.ONNXRUNTIME, Witness.ONNX_REFERENCE}.isdisjoint(
            evidence.confirmed_by
        )
        if in_doubt and Witness.DERIVATION in evidence.confirmed_by:
            content = cases[name].load()
            said = question(derivations.Derivation(), content)
            if not said.agrees or recorded_evidence(name, content) != evidence:
                failed[name] = said.words or REMEDY
    assert failed == {}


def test_no_witness_runs_refrt(cases, monkeypatch):
    content = cases["Softsign_22_bfloat16_scalar"].load()
    monkeypatch.setattr(refrt, "load", None)
    assert {Witness.TRANSLATION, Witness.DERIVATION} <= set(weigh(hear(content)).confirmed_by)
    sources = [path.read_text(encoding="utf-8") for path in Path(derivations.__file__).parent.glob("*.py")]
    imported = {name for text in sources for name in re.findall(r"(?m)^\s*(?:from|import) (\w+)", text)}
    assert imported - sys.stdlib_module_names == {"numpy", "onnx", "tests"}


@pytest.mark.parametrize(
    ("name", "witness"),
    [
        ("Conv_22_float32_plain", Witness.ONNXRUNTIME),
        ("Conv_22_float64_plain", Witness.ONNX_REFERENCE),
        ("LayerNormalization_17_float32_plain", Witness.FUNCTION_BODY),
        ("MaxRoiPool_22_float32_plain", Witness.TRANSLATION),
        ("ReduceSumSquare_18_uint32_plain", Witness.TRANSLATION),
        ("Cast_28_int64_to_float8_e8m0fnu", Witness.DERIVATION),
        ("Gradient_1_float64_plain", Witness.DERIVATION),
    ],
)
def test_a_planted_fault_is_confirmed_by_nobody(cases, name, witness):
    content = cases[name].load()
    assert witness in weigh(hear(content)).confirmed_by
    wider = with_expected(content, lambda y: y.astype(np.complex128))
    for wrong in spoiled(content), wider, with_expected(content, lambda y: y[None]):
        assert weigh(hear(wrong)).confirmed_by == ()
        assert recorded_evidence(name, wrong) == Evidence()


def test_draws_that_only_fit_a_distribution_count_for_no_more_than_that():
    assert cells.evidence_for("Multinomial_7_float32_plain") == Evidence((Witness.DISTRIBUTION,))


def test_any_wrong_element_costs_a_case_its_evidence(cases):
    tried, kept = 0, []
    for name in [*one_in(50, cases), "Conv_22_float32_large"]:
        content = cases[name].load()
        y = content.data_sets[0].expected[0]
        if not isinstance(y, np.ndarray) or not y.size or y.dtype.kind == "c":
            continue
        place = zlib.crc32(name.encode()) % y.size
        if y.dtype not in dtypes.FLOATS or np.isfinite(y.flat[place]):
            tried += 1
            kept += [name] * (recorded_evidence(name, spoiled(content, place)) != Evidence())
    assert tried > 250
    assert kept == []


def test_a_changed_model_feed_or_tolerance_costs_a_case_its_evidence(cases):
    name = "Gemm_29_float64_transposed"
    original = cases[name].load()
    changes = [copy.deepcopy(original) for _ in range(4)]
    changes[0].model.graph.node[0].attribute.pop()
    changes[1].model.opset_import[0].version += 1
    changes[2].data_sets[0].feeds["x0"][1, 1] += 1e-9
    stored = changes[3].model.graph.initializer[0]
    stored.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(stored)[::-1], stored.name))
    changes.append(dataclasses.replace(original, tolerance=Tolerance(rtol=1e-5, atol=1e-6)))
    assert recorded_evidence(name, original).confirmed_by
    assert [recorded_evidence(name, content) for content in changes] == [Evidence()] * 5


@pytest.mark.parametrize(
    ("name", "steps", "share"),
    [
        ("Conv_22_float32_large", 16, 1),
        ("Exp_13_float64_plain", 1000, 1),
        ("Transpose_25_float64_matrix", 2, 1),
        ("MatMul_13_float16_plain", 1, 0.03),  # These are rounded from float32, so few of them ever differ.
        ("MatMul_13_bfloat16_plain", 1, 0.03),
    ],
)
def test_other_last_bits_cost_a_case_nothing(cases, name, steps, share):
    content, random = cases[name].load(), np.random.RandomState(0)

    def jittered(y):
        bits = y.view(f"i{y.itemsize}")
        noise = random.randint(-steps, steps + 1, y.shape) * (random.random_sample(y.shape) < share)
        return (bits + noise).astype(bits.dtype).view(y.dtype)

    assert all(recorded_evidence(name, with_expected(content, jittered)).confirmed_by for _ in range(20))


def test_evidence_is_looked_up_by_name():
    assert str(cells.evidence_for("Shrink_9_int64_huge")) == (
        "confirmed by a derivation from the spec; contradicted by onnxruntime and onnx.reference"
    )
    assert str(cells.evidence_for("Trilu_14_string_plain")) == "confirmed by nobody; contradicted by onnx.reference"
    with pytest.raises(InvalidInputError, match='no case "Abs_13_float32_plane"'):
        cells.evidence_for("Abs_13_float32_plane")


def test_the_tool_finds_and_redoes_what_has_changed(tmp_path, capsys):
    record, text = tmp_path / "evidence.txt", RECORD.read_text(encoding="utf-8")
    stale = re.sub(r"(?m)^(Not_1_bool_plain) .*", r"\1 - 000000", text) + "Gone_1_bool_plain o 000000\n"
    record.write_text(stale, encoding="utf-8")
    arguments = ["-k", "Not_1_*", "--record", str(record)]
    assert confirm_cells.main([*arguments, "--check"]) == 1
    assert "2 (Gone 1, Not 1)" in capsys.readouterr().out
    assert confirm_cells.main([*arguments, "--changed"]) == 0
    assert "3 of 3 cases are confirmed" in capsys.readouterr().out
    assert parse_record(record.read_text(encoding="utf-8")) == read_record()
    assert confirm_cells.main([*arguments, "--check"]) == 0
