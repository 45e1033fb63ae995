"""Runs the manual's examples, and follows its links."""

import re
import shutil
import subprocess
import sys

import pytest

from refrt._samples import digits
from tests.support import ROOT

TOOL_INDEX = ROOT / "tools" / "README.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), TOOL_INDEX]
FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)


def examples(page):
    """The page as a script, in which each example keeps its line numbers. Sketches are left out."""
    text = page.read_text(encoding="utf-8")
    lines = []
    for block in FENCE.finditer(text):
        indent, language, code = block.groups()
        if language.strip() == "python":
            lines += [""] * (text.count("\n", 0, block.start(3)) - len(lines))
            lines += [line.removeprefix(indent) for line in code.splitlines()]
    return "\n".join(lines)


def name(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=name)
def test_the_examples_run(page, tmp_path):
    """In a process of their own, since they may register operators and change limits."""
    (folder := tmp_path / "empty").mkdir()
    shutil.copy(digits.MODEL, folder / "model.onnx")
    (script := tmp_path / page.name).write_text(examples(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_index_of_tools_has_a_row_for_each():
    rows = re.findall(r"(?m)^\| `(\w+\.py)`", TOOL_INDEX.read_text(encoding="utf-8"))
    assert sorted(rows) == sorted(path.name for path in TOOL_INDEX.parent.glob("*.py"))
