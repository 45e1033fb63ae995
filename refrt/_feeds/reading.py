"""Reads feeds from the files that users hold them in."""

import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from refrt._feeds import layout
from refrt._files import PathLike
from refrt.errors import InvalidInputError, listed, quoted
from refrt.session.meta import IoMeta
from refrt.values import dtypes, literals
from refrt.values.arrays import Array

_NUMPY_FAILURES = (OSError, EOFError, ValueError, MemoryError, OverflowError, SyntaxError, TokenError, zlib.error)


def read_feeds(paths: Iterable[PathLike], inputs: Sequence[IoMeta]) -> dict[str, Any]:
    """Feeds from .npy, .npz, .pb and .json files and test-data folders. `NAME=FILE` says which input a file is for.

    A lone value goes to the input that it or its file is named after, or else to the first one still unfed.
    """
    feeds: dict[str, Any] = {}
    nameless = []
    for argument in paths:
        name, path = _split(os.fspath(argument), inputs)
        if name is None and not _holds_several(path):
            name = _own_name(path, inputs)
            if name is None:
                nameless.append(path)
                continue
        found = _read_several(path, inputs) if name is None else {name: _read_one(path, name, inputs)}
        if twice := [name for name in found if name in feeds]:
            raise InvalidInputError(f"input {quoted(twice[0])} is given twice.\nLeave one of them out.")
        feeds |= found
    for path in nameless:
        free = next((meta.name for meta in inputs if meta.name not in feeds), None)
        if free is None:
            raise InvalidInputError(
                f"no input is left for {quoted(path)}.\nThe model's inputs are {listed(m.name for m in inputs)}."
            )
        feeds[free] = _read_one(path, free, inputs)
    declared = {meta.name: meta for meta in inputs}
    return {name: _retyped(value, declared.get(name)) for name, value in feeds.items()}


def read_feed_sets(paths: Iterable[PathLike], inputs: Sequence[IoMeta]) -> list[dict[str, Any]]:
    """Every data set among `read_feeds`' arguments: those of a case, and files or folders that give the same inputs.

    What is given only once goes into all of them.
    """
    shared: list[PathLike] = []
    rivals: dict[frozenset[str], list[Path]] = {}
    for argument in paths:
        name, path = _split(os.fspath(argument), inputs)
        if name is None and _holds_several(path):
            for source in (layout.data_sets(path) if path.is_dir() else []) or [path]:
                rivals.setdefault(frozenset(_read_several(source, inputs)), []).append(source)
        else:
            shared.append(argument)
    shared += [sources[0] for sources in rivals.values() if len(sources) == 1]
    several = [sources for sources in rivals.values() if len(sources) > 1]
    if len({len(sources) for sources in several}) > 1:
        counts = ", and ".join(f"{len(sources)} like {quoted(sources[0])}" for sources in several)
        raise InvalidInputError(f"the data sets do not pair up: there are {counts}.\nGive as many of each.")
    return [read_feeds([*own, *shared], inputs) for own in list(zip(*several, strict=True)) or [()]]


def _split(argument: str, inputs: Sequence[IoMeta]) -> tuple[str | None, Path]:
    """Both names and paths may hold "=", so the model's names and the files that exist decide."""
    name = max((meta.name for meta in inputs if argument.startswith(meta.name + "=")), key=len, default=None)
    if os.path.exists(argument) or "=" not in argument:
        name = None
    elif name is None:
        name = argument.partition("=")[0]
    path = os.path.expanduser(argument if name is None else argument[len(name) + 1 :])
    if not os.path.exists(path):
        raise InvalidInputError(f"there is no file {quoted(path)}.\nGive an input as FILE, NAME=FILE or FOLDER.")
    return name, Path(path)


def _holds_several(path: Path) -> bool:
    suffix = path.suffix.lower()
    return path.is_dir() or suffix == ".npz" or (suffix == ".json" and isinstance(_read_json(path), dict))


def _own_name(path: Path, inputs: Sequence[IoMeta]) -> str | None:
    stored = layout.stored_name(layout.file_bytes(path)) if path.suffix.lower() == ".pb" else None
    return next((name for name in (stored, path.stem) if any(meta.name == name for meta in inputs)), None)


def _read_several(path: Path, inputs: Sequence[IoMeta]) -> dict[str, Any]:
    if path.is_dir():
        sets = layout.data_sets(path)
        if not sets:
            raise InvalidInputError(
                f"{quoted(path)} holds no input_N.pb files and no test_data_set_N folders.\n"
                "Give a folder of ONNX test data, or the files one by one."
            )
        return layout.read_data_set(sets[0], "input", inputs)
    if path.suffix.lower() == ".json":
        return dict(_read_json(path))
    arrays = read_arrays(path)
    positional = {f"arr_{number}": meta.name for number, meta in enumerate(inputs)}  # From savez without keywords.
    names = {meta.name for meta in inputs}
    return {name if name in names else positional.get(name, name): array for name, array in arrays.items()}


def _read_one(path: Path, name: str, inputs: Sequence[IoMeta]) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".pb":
        return layout.read_value(path, next((meta.type for meta in inputs if meta.name == name), None))
    if suffix == ".json":
        content = _read_json(path)
        takes_tensor = any(meta.name == name and meta.dtype is not None for meta in inputs)
        return _named(content, name, path) if takes_tensor and isinstance(content, dict) else content
    if suffix not in (".npy", ".npz"):
        raise InvalidInputError(f"{quoted(path)} is not a .npy, .npz, .pb or .json file.\nSave it with numpy.save.")
    return _named(read_arrays(path), name, path)


def _named(arrays: dict[str, Any], name: str, path: Path) -> Any:
    """The array of that name, or the only one."""
    if name not in arrays and len(arrays) != 1:
        raise InvalidInputError(f"{quoted(path)} has no array {quoted(name)}; it has {listed(arrays)}.")
    return arrays[name] if name in arrays else next(iter(arrays.values()))


def read_arrays(path: Path) -> dict[str, Any]:
    """The arrays of a .npz file, or the one of a .npy file under the name that `numpy.savez` would give it."""
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            return {"arr_0": content} if isinstance(content, np.ndarray) else dict(content)
    except (*_NUMPY_FAILURES, zipfile.BadZipFile) as error:
        if "Object arrays" in str(error):
            raise InvalidInputError(
                f"{quoted(path)} holds pickled objects, which could run code when read.\n"
                "Save strings with .astype(str), and sequences or maps as .pb files."
            ) from error
        raise InvalidInputError(
            f"{quoted(path)} is damaged, or not a NumPy file.\nWrite it with numpy.save or numpy.savez."
        ) from error


def _read_json(path: Path) -> Any:
    try:
        return json.loads(layout.file_bytes(path), object_pairs_hook=_without_repeats, parse_float=_json_number)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(
            f'{quoted(path)} is not valid JSON: {error}.\nWrite it in UTF-8, as in {{"x": [[1.0, 2.0]]}}.'
        ) from error


def _json_number(text: str) -> float | Decimal:
    """A number with a point or an exponent. One that may be meant for a 64-bit integer keeps all its digits."""
    number = float(text)
    return Decimal(text) if literals.EXACT_IN_FLOAT64 <= abs(number) <= 2**64 else number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {quoted(key)} comes twice")
        result[key] = value
    return result


def _retyped(value: Any, meta: IoMeta | None) -> Any:
    """JSON has no element types or integer keys, and NumPy's files store narrow types as plain bytes."""
    if meta is not None and meta.type.startswith("map(int64") and isinstance(value, dict):
        return {int(key) if re.fullmatch(r"-?\d{1,19}", str(key)) else key: item for key, item in value.items()}
    if meta is None or meta.dtype is None:
        return value
    if not isinstance(value, np.ndarray):
        return _from_lists(value, meta.name, meta.dtype)
    raw = value.dtype == np.dtype(f"V{meta.dtype.itemsize}") and meta.dtype != dtypes.STRING
    return value.view(meta.dtype) if raw else value


def _from_lists(value: Any, name: str, dtype: dtypes.DType) -> Array:
    items = np.array(value, object)
    if any(isinstance(item, list) for item in items.flat):
        raise InvalidInputError(f"the lists of input {quoted(name)} differ in length.\nPad them to one shape.")
    try:
        array = literals.as_type(items, dtype)
    except literals.MisfitError as error:
        raise _misfit(name, items, error.index, dtype) from error
    if dtype in dtypes.FLOATS or dtype.kind == "c":  # A float may be rounded, but not to infinity.
        for index in map(tuple, np.argwhere(~np.isfinite(array)).tolist()):
            if math.isfinite(items[index]):
                raise _misfit(name, items, index, dtype)
    return array


def _misfit(name: str, items: Array, index: tuple[int, ...], dtype: dtypes.DType) -> InvalidInputError:
    item = items[index]
    shown = str(item) if isinstance(item, Decimal) else json.dumps(item, default=float)
    return InvalidInputError(
        f"input {quoted(name)} has {shown[:60]} at {list(index)}, which is no {dtypes.display_name(dtype)}.\n"
        "Write numbers in the type's range and without quotes, text within them, and a missing number as NaN."
    )
