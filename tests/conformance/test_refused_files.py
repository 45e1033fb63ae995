"""Small files that break a rule of the spec or need an operator of onnxruntime's. index.tsv says what each means."""

import csv

import pytest

from refrt_conformance import folders
from refrt_conformance.results import Status
from refrt_conformance.runner import judge_case
from tests.support import ROOT

FOLDER = ROOT / "tests" / "data" / "refused-files"
CASES = folders.load(FOLDER).cases


def test_every_case_of_the_index_is_there():
    with (FOLDER / "index.tsv").open(newline="", encoding="utf-8") as file:
        listed = [row["case"] for row in csv.DictReader(file, delimiter="\t")]
    assert sorted(listed) == [case.name for case in CASES] != []


@pytest.mark.parametrize("backend", ["refrt:reference", "refrt"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_refrt_passes(case, backend):
    assert judge_case(backend, case) == (Status.PASS, "")
