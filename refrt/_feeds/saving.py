"""Saves a run's outputs in the form that a path's suffix asks for."""

import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from refrt._feeds import layout, saved_model
from refrt._files import Drafts, Folder, atomic_writer
from refrt.errors import InvalidInputError, listed, quoted
from refrt.values import dtypes
from refrt.values.arrays import Array, describe

if TYPE_CHECKING:
    from refrt import InferenceSession

_SUFFIXES = (".npz", ".npy", ".pb")
_FORMAT = re.compile(r"\.([a-z]+|h5|hdf5|bz2|7z|mp3|mp4|f16|f32|f64)")  # "run-1.2" and "a.seed1" name folders.


def target(name: str, model: Path) -> Path | Folder:
    """What saving to `name` writes: a file of a known format, or test data in a folder."""
    path, suffix = Path(name), Path(name).suffix.lower()
    is_folder = name.endswith(("/", os.sep)) or path.is_dir()
    if not name:
        raise InvalidInputError("the path to save to is empty.\nName a file or a folder.")
    if suffix in _SUFFIXES and not is_folder:
        return path
    if name == "-" or (not is_folder and (_FORMAT.fullmatch(suffix) or path.exists())):
        raise InvalidInputError(
            f"outputs cannot be saved as {quoted(name)}.\nUse .npz, .npy, .pb or a folder, whose name may end in /."
        )
    if Folder(path, [layout.DATA_SET]).files():
        raise InvalidInputError(
            f"{quoted(path)} holds test_data_set_N folders, which would be read in place of what is saved.\n"
            f"Save to one of them, such as {quoted(path / 'test_data_set_0')}."
        )
    return Folder(path, [layout.VALUE, *saved_model.owned(path, model)])


def save_outputs(
    name: str,
    model: Path,
    signature: str | None,
    session: "InferenceSession",
    feeds: Mapping[str, Any],
    outputs: Mapping[str, Any],
) -> None:
    """As .npz, .npy or .pb. A folder gets the feeds and the model too, as a case in ONNX's test-data layout."""
    path, suffix = target(name, model), Path(name).suffix.lower()
    if isinstance(path, Folder):
        outputs = {meta.name: outputs[meta.name] for meta in session.outputs if meta.name in outputs} | dict(outputs)
        files = layout.value_files("input", feeds, session.inputs) | layout.value_files(
            "output", outputs, session.outputs
        )
        if path.claims(path.path.resolve() / saved_model.MODEL):
            files |= saved_model.files(model, signature, outputs)
        with Drafts() as drafts:
            drafts.write_folder(path, files)
    elif suffix == ".npz":
        _save_archive(path, outputs)
    elif suffix == ".npy":
        array = _for_numpy(*_only(outputs, suffix))
        with atomic_writer(path) as file:
            np.save(file, array, allow_pickle=False)
    else:
        name, value = _only(outputs, suffix)
        layout.write_value(path, value, name, next((meta.type for meta in session.outputs if meta.name == name), None))


def _save_archive(path: Path, outputs: Mapping[str, Any]) -> None:
    """`numpy.savez` takes names as keywords, so it cannot store an output that is called "file"."""
    with atomic_writer(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _for_numpy(name, value), allow_pickle=False)


def _only(outputs: Mapping[str, Any], suffix: str) -> tuple[str, Any]:
    if len(outputs) != 1:
        raise InvalidInputError(
            f"a {suffix} file holds one value, but there are {listed(outputs)}.\nChoose one with --output, or use .npz."
        )
    return next(iter(outputs.items()))


def _for_numpy(name: str, value: Any) -> Array:
    """NumPy's files hold no objects, and know bfloat16, float8 and the like only as plain bytes."""
    if not isinstance(value, np.ndarray):
        raise InvalidInputError(
            f"output {quoted(name)} is {describe(value)}, which a NumPy file cannot hold.\nSave to a folder instead."
        )
    if value.dtype == dtypes.STRING:
        return value.astype(str)
    return value if value.dtype.type.__module__ == "numpy" else value.view(f"V{value.itemsize}")
