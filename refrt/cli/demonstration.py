"""`refrt run` without a model: the bundled classifier reads handwritten digits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from rich.console import Console

from refrt._samples import digits
from refrt.cli.checks import Checker, DataSet
from refrt.values.arrays import Array

_INK = np.array(list(" .:+#"))
_MAX_DRAWN = 8
_INDENT, _DIGIT_WIDTH = "  ", 8


def feeds() -> dict[str, Array]:
    return {"pixels": digits.held_out()["pixels"]}


def show(out: Console, outputs: Mapping[str, Array], checker: Checker) -> dict[str, Any]:
    """Print some digits with what the model reads, and return this part of the JSON report."""
    samples, probabilities = digits.held_out(), outputs["probabilities"].astype(np.float32)
    first_of_each_kind = np.sort(np.unique(samples["labels"], return_index=True)[1])
    fitting = (out.width - len(_INDENT) + 1) // (_DIGIT_WIDTH + 1)
    drawn = first_of_each_kind[: max(1, min(fitting, _MAX_DRAWN))]
    out.print("Handwritten digits that the model was not trained on, and what it reads", style="bold")
    _draw(out, samples["pixels"][drawn, 0], probabilities[drawn])

    predictions = probabilities.argmax(axis=1)
    right = int((predictions == samples["labels"]).sum())
    accuracy = right / len(predictions)
    out.print(f"{right} of {len(predictions)} are right: an accuracy of {accuracy:.0%}.", style="bold")
    trained = DataSet("the training script's own probabilities", feeds(), {"probabilities": samples["probabilities"]})
    check = checker.check(trained, {"probabilities": probabilities})
    return {"predictions": predictions.tolist(), "accuracy": accuracy, "checks": [check]}


def _draw(out: Console, images: Array, probabilities: Array) -> None:
    characters = _INK[np.rint(images * (len(_INK) - 1)).astype(int)]
    for row in characters.swapaxes(0, 1):
        out.print(_INDENT + " ".join("".join(line) for line in row))
    readings = [f"{chances.argmax()} ({chances.max():.0%})" for chances in probabilities]
    out.print(_INDENT + " ".join(reading.center(_DIGIT_WIDTH) for reading in readings))
