"""Runs the manual's examples, follows its links, and looks for each public name in the API reference."""

import itertools
import re
import shlex
import shutil
import subprocess
import sys

import griffe
import pytest
import typer.main

from refrt._samples import digits
from refrt.cli import build_app
from tests.support import ROOT
from tests.test_public_api import PACKAGES, SNAPSHOT
from tests.transcripts import FENCE

TOOL_INDEX = ROOT / "tools" / "README.md"
DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *DOCS, TOOL_INDEX]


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


def unknown_words(line, command):
    """The subcommands and flags of a command line that refrt does not have."""
    words = shlex.split(line, comments=True)[1:]
    while words and words[0] in getattr(command, "commands", ()):
        command = command.commands[words.pop(0)]
    flags = {"--help", *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))}
    own = itertools.takewhile(lambda word: word not in ("--", "|", "&&"), words)
    named = (word for word in own if re.match(r"--?[a-z]", word) or hasattr(command, "commands"))
    return [word for word in named if word.partition("=")[0] not in flags]


def test_the_commands_and_flags_that_are_shown_exist():
    app = typer.main.get_command(build_app())
    assert unknown_words("refrt ep check lib.so --cases=x --cases-of y  # --not", app) == ["--cases-of"]
    assert unknown_words("refrt dif", app) == ["dif"]
    blocks = [block for page in PAGES for block in FENCE.findall(page.read_text(encoding="utf-8"))]
    shell = "".join(code for _, language, code in blocks if language in ("sh", "console")).replace("\\\n", " ")
    lines = re.findall(r"(?m)^(?:\$ |time |\.venv/bin/)?(refrt (?!is |\d).*)", shell)
    assert len(lines) > 50
    assert {line: unknown for line in lines if (unknown := unknown_words(line, app))} == {}


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.+?\]\((docs/\S+)\)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert {ROOT / path for path in listed} == {
        page for page in DOCS if page.parent.name != "api" or page.stem == "README"
    }


def test_the_api_reference_has_a_docstring_for_each_public_name_and_method():
    """It reads the source as mkdocstrings does, so a docstring that only exists at run time does not count."""
    rendered = re.findall(r"(?m)^::: (\S+)", "".join(page.read_text(encoding="utf-8") for page in DOCS))
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "capi", ROOT / "conformance"])
    for root in {package.partition(".")[0] for package in PACKAGES}:
        loader.load(root)
    entries, owner = {}, None
    for line in SNAPSHOT.read_text(encoding="utf-8").partition("$ refrt")[0].splitlines():
        if member := re.match(r"    \.([^_]\w*)", line):
            path = f"{owner}.{member[1]}"
            item = loader.modules_collection[path]
            if item.is_function or "property" in item.labels:
                entries[path] = item
        elif not line.startswith(" "):
            owner = re.match(r"(?:class )?([\w.]+?)(?:\.\w+ = |[( ]|$)", line)[1]
            entries[owner] = loader.modules_collection[owner]
    assert len(entries) > 400
    assert set(rendered) == {*PACKAGES, *(path for path, item in entries.items() if item.is_module)}
    assert [path for path, item in entries.items() if not item.docstring] == []


def test_the_index_of_tools_has_a_row_for_each():
    rows = re.findall(r"(?m)^\| `(\w+\.py)`", TOOL_INDEX.read_text(encoding="utf-8"))
    assert sorted(rows) == sorted(path.name for path in TOOL_INDEX.parent.glob("*.py"))
