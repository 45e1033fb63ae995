"""Follows the tutorial and every guide that the README lists."""

import importlib.util
import re
import shutil

import pytest
from huggingface_hub import try_to_load_from_cache

from tests.support import ROOT
from tests.transcripts import departures, fits, steps

README = (ROOT / "README.md").read_text(encoding="utf-8")
GUIDES = re.findall(r"\]\(docs/(\S+)\.md\)", re.search(r"(?m)^\| Guides \|.*\n(?:\|.*\n)+", README)[0])
NODE_EXAMPLE = ROOT / "conformance/examples/onnxruntime-node"


def in_a_clone(folder):
    for name in ("capi", "conformance", "refrt"):
        (folder / name).symlink_to(ROOT / name)


def in_the_node_example(folder):
    if not (NODE_EXAMPLE / "node_modules").exists():
        pytest.skip(f"it needs `npm install` in {NODE_EXAMPLE.name}")
    shutil.copy(NODE_EXAMPLE / "adapter.js", folder)
    (folder / "node_modules").symlink_to(NODE_EXAMPLE / "node_modules")


def with_t5(folder):
    if not all(map(importlib.util.find_spec, ["torch", "transformers", "onnxscript"])):
        pytest.skip("it needs torch, transformers and onnxscript")
    if not isinstance(try_to_load_from_cache("google-t5/t5-small", "model.safetensors"), str):
        pytest.skip("it needs t5-small: `hf download google-t5/t5-small model.safetensors`")


# What a page asks of its reader before its first command. The others start in an empty folder.
SETUPS = {
    "run-an-existing-program": in_the_node_example,
    "test-a-plugin": in_a_clone,
    "gate-a-runtime": in_the_node_example,
    "validate-an-export": with_t5,
}


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_prints_what_it_shows(guide, tmp_path):
    text = (ROOT / "docs" / f"{guide}.md").read_text(encoding="utf-8")
    assert sum(bool(step.shown) for step in steps(text)) >= 3
    if guide in SETUPS:
        SETUPS[guide](tmp_path)
    found = departures(text, tmp_path)
    assert not found, "\n".join(found)


def test_the_readme_prints_what_it_shows(tmp_path):
    assert "Verdict: fault" in next(steps(README)).shown
    in_a_clone(tmp_path)
    found = departures(README, tmp_path)
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("shown", "said", "expected"),
    [
        ("y  1.2e-07 (4 s)\n ───", "y 2.9e-07 (310 ms)", True),
        ("y 1.2e-07", "y 1.2e-06", False),
        ("it is 0.9960785", "it is 0.9960784", True),
        ("it is 0.9960785", "it is 0.9921569", False),
        ("it is 0.9960785", "it is -0.9960785", False),
        ("98 of 100", "97 of 100", False),
        ("a\n...\nb c", "a b d b c", True),
        ("a\n...\nb", "a b c", False),
        ("a ...", "b a", False),
        ("a", "a b", False),
    ],
)
def test_only_cuts_times_and_last_digits_may_differ(shown, said, expected):
    assert fits(shown, said) is expected


def test_a_page_that_misleads_is_caught(tmp_path):
    def page(*lines):
        return departures(
            '```sh title="a.sh"\necho "$1"; exit 1\n```\n```console\n' + "\n".join(lines) + "\n```", tmp_path
        )

    assert not page("$ X=one", "$ sh a.sh \\", "    $X", "one", "$ echo $?", "1")
    assert len(page("$ sh a.sh one", "two", "$ false", "$ no-such-command", "...", "$ python -c 1/0", "...")) == 4
