"""Builds the sample plugin and variants of it, finds real plugins, and runs one in a fresh process."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from refrt_capi.abi.header import c_header
from tests.support import ROOT, parse_model

EXAMPLES = ROOT / "capi" / "examples"
COMPILER = os.environ.get("CC", "cc")
X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
W = np.float32([0.5, 2, -1])


def model_of(body, inputs="float[2, 3] x", outputs="float[2, 3] y", **constants):
    return parse_model(f"g ({inputs}) => ({outputs}) {{ {body} }}", **({"w": W} | constants))


def runners(session):
    """Each node's operator, and whether a plugin runs it."""
    return [(placement.operator, placement.provider.startswith("plugin:")) for placement in session.placements]


class Builder:
    def __init__(self, folder):
        if shutil.which(COMPILER) is None:
            pytest.skip("no C compiler to build the sample plugin")
        self.folder = folder
        (folder / "onnxruntime_c_api.h").write_text(c_header())
        self._compile("-Wall", "-Werror", "-c", *EXAMPLES.glob("*.c"))

    def _compile(self, *arguments):
        command = [COMPILER, "-fPIC", "-pthread", f"-I{self.folder}", f"-I{EXAMPLES}", *arguments]
        subprocess.run(command, check=True, cwd=self.folder)

    def build(self, name, *changes):
        """The sample, or a variant of it. Each three of `changes` are a file, a passage in it, and its replacement."""
        texts = {}
        for file, old, new in zip(changes[::3], changes[1::3], changes[2::3], strict=True):
            text = texts.get(file) or (EXAMPLES / file).read_text()
            assert text.count(old) == 1, old
            texts[file] = text.replace(old, new)
        parts = [f"{source.stem}.o" for source in EXAMPLES.glob("*.c") if source.name not in texts]
        for file, text in texts.items():
            (self.folder / f"{name}_{file}").write_text(text)
            parts.append(f"{name}_{file}")
        self._compile("-shared", *parts, "-o", f"lib{name}.so")
        return self.folder / f"lib{name}.so"

    def build_alone(self, source, *objects):
        """A plugin that is one file, and perhaps some of the sample's objects."""
        self._compile("-Wall", "-Werror", "-shared", source, *objects, "-o", f"lib{source.stem}.so")
        return self.folder / f"lib{source.stem}.so"


def installed_library(package, pattern):
    """A plugin's library within its package, which is not imported, since it might import onnxruntime."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"the package {package} is not installed")
    return next(Path(spec.submodule_search_locations[0]).glob(pattern))


def run_hosted(folder, model, library, options, feeds):
    """Outputs and placements from a process in which onnxruntime is neither imported nor mapped."""
    np.savez(folder / "feeds.npz", **feeds)
    command = [sys.executable, Path(__file__).with_name("hosted.py"), model, library, json.dumps(options), folder]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    report = json.loads((folder / "report.json").read_text())
    assert report["onnxruntime"] == []
    assert report["violations"] == []
    return dict(np.load(folder / "outputs.npz")), report
