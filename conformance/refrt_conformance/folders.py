"""Reads and writes cases as folders in ONNX's test-data layout.

A case is a folder with `model.onnx` and `test_data_set_N/{input,output}_K.pb`. An optional `data.json` holds its
tolerance: `rtol` and `atol` as onnx's runner reads them, and `ulps`.
"""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

import onnx
from google.protobuf.message import DecodeError

from refrt import _feeds
from refrt._feeds import layout
from refrt._files import Drafts, Folder
from refrt.errors import InvalidInputError, RefrtError, quoted
from refrt.model import files as model_files
from refrt.model.types import read_type, type_string
from refrt.session.meta import IoMeta
from refrt_conformance.backends.base import as_proto
from refrt_conformance.case import Case, Content, DataSet, Suite, Tolerance, labels
from refrt_conformance.results import printable

FILES = (r"model\.onnx", r"data\.json", f"{layout.DATA_SET}/{layout.VALUE}")
"""What a case that refrt writes consists of."""

_SETTINGS_VERSION = 1


def load(folder: Path) -> Suite:
    """The cases at any depth below `folder`, named by their paths; or the folder itself, if it is a case."""
    if not folder.is_dir():
        raise InvalidInputError(f"{quoted(folder)} is not a folder.\nGive one that holds cases in ONNX's test layout.")
    root = folder.resolve()
    names = {path: path.relative_to(root).as_posix() if path != root else root.name for path in _case_folders(root)}
    if not names and layout.data_sets(root):
        raise InvalidInputError(
            f"{quoted(folder)} holds test data, but no model.\nCopy the model into it as model.onnx."
        )
    return Suite(printable(root.name), [_case(printable(name), path) for path, name in names.items()])


def files_of(root: Path) -> Iterator[Path]:
    """The files that the cases below `root` are read from."""
    for folder in _case_folders(root):
        yield from model_files.files_of(_model_file(folder))
        yield from layout.files_of(folder)


def _case_folders(root: Path) -> Iterator[Path]:
    """A folder with only a model or only data counts too, so that a damaged case is an error and does not vanish."""
    seen = set()
    for folder, below, files in os.walk(root, onerror=_refuse_unreadable, followlinks=True):
        below[:] = sorted(name for name in below if not name.startswith((".", "__MACOSX")))
        if os.path.realpath(folder) in seen:
            below.clear()
        elif "model.onnx" in files or any(name.startswith("test_data_set_") for name in below):
            below[:] = [name for name in below if not name.startswith("test_data_set_")]
            yield Path(folder)
        seen.add(os.path.realpath(folder))


def _refuse_unreadable(error: OSError) -> NoReturn:
    raise InvalidInputError(f"cannot list the cases in {quoted(error.filename)}: {error.strerror}.") from error


def _case(name: str, folder: Path) -> Case:
    load_content = functools.partial(read_case, folder)
    try:
        return Case(name, load_content, *labels(_read_model(_model_file(folder))))
    except InvalidInputError:
        return Case(name, load_content)  # It fails again when it runs, as that one case's result.


def _model_file(folder: Path) -> Path:
    models = [path for path in folder.glob("*.onnx") if not path.name.startswith(".")]
    return models[0] if len(models) == 1 else folder / "model.onnx"


def _read_model(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, load_external_data=False)
    except (OSError, DecodeError) as error:
        raise InvalidInputError(f"{quoted(path)} cannot be read as an ONNX model: {error}") from error


def read_case(folder: Path) -> Content:
    path = _model_file(folder)
    model = _read_model(path)
    inputs, outputs = interface(model)
    data_sets = []
    for data in _feeds.data_sets(folder):
        feeds, expected = _read_values(data, "input", inputs), _read_values(data, "output", outputs)
        data_sets.append(DataSet(feeds, [expected[meta.name] for meta in outputs]))
    if not data_sets or not outputs:
        raise InvalidInputError(f"{quoted(folder)} has no test_data_set_0 with outputs to compare.")
    tolerance = stated_tolerance(folder)
    return Content(model, data_sets, tolerance or Tolerance(), path, states_tolerance=tolerance is not None)


def _read_values(data: Path, role: Literal["input", "output"], metas: Sequence[IoMeta]) -> dict[str, Any]:
    """A lost file is the case's fault, and must not count as the backend's. Only an optional input needs none."""
    values = _feeds.read_data_set(data, role, metas)
    for meta in metas:
        if meta.name not in values and not (role == "input" and meta.type.startswith("optional")):
            raise InvalidInputError(f"{quoted(data)} holds no value for the {role} {quoted(meta.name)}.")
    return values


def interface(model: onnx.ModelProto) -> tuple[list[IoMeta], list[IoMeta]]:
    """The inputs and outputs that files are numbered by. It is read without refrt's loader, which may be on trial."""

    def meta(value: onnx.ValueInfoProto) -> IoMeta:
        kind = read_type(value.type)[0]
        return IoMeta(value.name, "tensor(float)" if kind is None else type_string(kind), None, None)

    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer} | {s.values.name for s in graph.sparse_initializer}
    return [meta(value) for value in graph.input if value.name not in weights], list(map(meta, graph.output))


def stated_tolerance(folder: Path) -> Tolerance | None:
    path = folder / "data.json"
    if not path.exists():
        return None
    try:
        settings = json.loads(path.read_bytes())
        given = {name: settings[name] for name in ("rtol", "atol", "ulps") if name in settings}
        if not all(math.isfinite(value) and value >= 0 for value in given.values()):
            raise ValueError("a tolerance is negative or not finite")
        if settings.get("version", _SETTINGS_VERSION) != _SETTINGS_VERSION:
            raise ValueError(f"its version is not {_SETTINGS_VERSION}")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InvalidInputError(f'{quoted(path)} is not of the form {{"rtol": 1e-3, "atol": 0}}: {error}') from error
    return Tolerance(**given) if given else None


def export_target(case: Case, root: Path) -> Folder:
    folder = root / case.name
    if not folder.resolve().is_relative_to(root.resolve()):
        raise InvalidInputError(f"the case {quoted(case.name)} would be written outside {quoted(root)}.")
    return Folder(folder, FILES)


def exported(case: Case) -> dict[str, bytes]:
    try:
        return case_files(case.load())
    except (RefrtError, OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InvalidInputError(f"the case {quoted(case.name)} cannot be exported: {error}") from error


def write_case(content: Content, folder: Path) -> None:
    with Drafts() as drafts:
        drafts.write_folder(Folder(folder, FILES), case_files(content))


def case_files(content: Content) -> dict[str, bytes]:
    """The files of a case's folder, by their relative paths."""
    model = as_proto(content.path or content.model)
    inputs, outputs = interface(model)
    settings = {"version": _SETTINGS_VERSION, **dataclasses.asdict(content.tolerance)}
    files = {"data.json": f"{json.dumps(settings)}\n".encode()}
    for number, data_set in enumerate(content.data_sets):
        expected = {meta.name: value for meta, value in zip(outputs, data_set.expected, strict=True)}
        values = layout.value_files("input", data_set.feeds, inputs) | layout.value_files("output", expected, outputs)
        files |= {f"test_data_set_{number}/{name}": message for name, message in values.items()}
    return files | {"model.onnx": model.SerializeToString()}
