import numpy as np
import onnx
import pytest

from tests.cli.calling import call


@pytest.fixture
def compare(tmp_path):
    """Runs the command on two models, or on a dict of saved values and a model. `feeds` lists data sets."""

    def saved(content, stem):
        if isinstance(content, dict):
            np.savez(path := tmp_path / f"{stem}.npz", **content)
        else:
            onnx.save(content, path := tmp_path / f"{stem}.onnx")
        return path

    def run(original, converted, *arguments, feeds=()):
        inputs = [word for number, each in enumerate(feeds) for word in ("-i", saved(each, f"feeds{number}"))]
        return call("compare", saved(original, "a"), saved(converted, "b"), "--json", "-", *inputs, *arguments)

    return run
