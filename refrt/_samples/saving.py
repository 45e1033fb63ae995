"""Saves a run's outputs in the form that a path's suffix asks for."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from refrt._files import atomic_writer
from refrt._samples import layout
from refrt.errors import InvalidInputError, listed, quoted
from refrt.values import dtypes
from refrt.values.arrays import Array, describe

if TYPE_CHECKING:
    from refrt import InferenceSession


def save_outputs(path: Path, session: "InferenceSession", feeds: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
    """As .npz, .npy or .pb. Any other path is a folder, which gets the feeds too, as ONNX test data."""
    suffix = path.suffix.lower()
    if suffix == ".npz":
        _save_archive(path, outputs)
    elif suffix == ".npy":
        array = _for_numpy(*_only(outputs, suffix))
        with atomic_writer(path) as file:
            np.save(file, array, allow_pickle=False)
    elif suffix == ".pb":
        name, value = _only(outputs, suffix)
        layout.write_value(path, value, name, next((meta.type for meta in session.outputs if meta.name == name), None))
    elif suffix[1:].isalpha() and not path.is_dir():
        raise InvalidInputError(f"outputs cannot be saved as {quoted(suffix)}.\nUse .npz, .npy, .pb or a folder.")
    else:
        layout.write_data_set(path, "input", feeds, session.inputs)
        layout.write_data_set(path, "output", outputs, session.outputs)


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
