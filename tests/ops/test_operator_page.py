"""docs/operators.md is current. tools/generate_operator_page.py --check compares all of it, which takes longer."""

import re

import pytest

from refrt_conformance.cells.grid import all_cells, all_versions
from tools import generate_operator_page as generator

PAGE = generator.PAGE.read_text(encoding="utf-8")


def test_it_lists_every_operator_version():
    rows = re.findall(r"^\| (\w+) \| ([\d, ]+) \|", PAGE, re.MULTILINE)
    listed = [(name, int(version)) for name, versions in rows for version in versions.split(", ")]
    assert listed == [(name, version) for _, name, version in all_versions()]
    assert "\n".join(generator.contrib_section()) in PAGE


def test_it_lists_what_only_onnxruntime_has():
    pytest.importorskip("onnxruntime")
    assert "\n".join(generator.missing_section()) in PAGE


@pytest.mark.parametrize("operator", ["Conv", "Det", "Relu"])
def test_it_says_what_the_providers_claim(operator):
    with generator.cuda_without_gpu():
        rows = generator.operator_rows([cell for cell in all_cells() if cell.operator == operator])
    assert [row for row in rows if row not in PAGE] == []
