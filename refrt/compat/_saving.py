"""Saves models as onnxruntime's options ask: with fixed sizes, and with the weights in a file of a given name."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from refrt._files import Folder, PathLike, refuse_conflicts, signals
from refrt.compat._errors import InvalidArgument, as_translated, failure
from refrt.errors import quoted
from refrt.model import write
from refrt.model.files import files_of
from refrt.model.source import open_model


@dataclass(frozen=True)
class Destination:
    path: Path
    weights_name: PathLike | None
    """Relative to the folder of `path`."""
    threshold: int

    def weights(self) -> write.WeightsFile | None:
        if not self.weights_name:
            return None
        folder = os.path.normpath(self.path.parent)
        file = Path(os.path.normpath(self.path.parent / self.weights_name))
        if not file.is_relative_to(folder):
            raise failure(
                InvalidArgument, f"the initializers cannot go to {quoted(file)}.\nName a file in the model's folder."
            )
        return write.WeightsFile(file.relative_to(folder).as_posix(), max(self.threshold, 1))


@contextlib.contextmanager
def saving(
    original: str | bytes, destination: Destination, sizes: Mapping[str, int], *others: Path | Folder
) -> Iterator[Path]:
    """The path at which the block is to save a plain model. It is a temporary one if the model needs more work.

    `others` is what else the block writes.
    """
    source = original if isinstance(original, str) else None
    target, weights = destination.path, destination.weights()
    with as_translated():
        write.check_format(target)
        refuse_conflicts(files_of(source), [target, *others, *([target.parent / weights.name] if weights else [])])
    if weights is None and not sizes:
        yield target
        return
    with signals.unwinding(), tempfile.TemporaryDirectory(prefix="refrt-model-") as folder:
        yield (plain := Path(folder, target.name))
        own = (plain.name, f"{plain.name}.data")
        beside = {file.name: file.read_bytes() for file in plain.parent.iterdir() if file.name not in own}
        with as_translated():
            write.save_model(with_sizes(open_model(plain).build(), sizes), target, files_of(source), beside, weights)


def with_sizes(model: ir.Model, sizes: Mapping[str, int]) -> ir.Model:
    """The model, with these named dimensions fixed in its inputs and outputs."""
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([n if isinstance(n, int) else sizes.get(n.value or "", n) for n in value.shape])
    return model
