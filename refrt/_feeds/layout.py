"""ONNX's test-data layout: `test_data_set_N/input_K.pb` and `output_K.pb`, each one value as a protobuf message."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from onnx import MapProto, OptionalProto, SequenceProto, TensorProto

from refrt._files import Drafts, Folder, PathLike, write_atomically
from refrt.errors import InvalidInputError, RefrtError, listed, quoted
from refrt.model import tensors
from refrt.session.meta import IoMeta
from refrt.values import dtypes
from refrt.values.arrays import Array

DATA_SET, VALUE = r"test_data_set_(\d+)", r"(?:in|out)put_(\d+)\.pb"

_Role: TypeAlias = Literal["input", "output"]

_MESSAGES: dict[str, Any] = {"seq": SequenceProto, "map": MapProto, "optional": OptionalProto}
# Sequences and optionals number their kinds of content alike, and name their fields after them.
_CONTENTS = {"tensor": 1, "seq": 3, "map": 4, "optional": 5}
_FIELDS = {1: "tensor_value", 3: "sequence_value", 4: "map_value", 5: "optional_value"}


def data_sets(folder: PathLike) -> list[Path]:
    """The `test_data_set_N` folders of a case in order, or the folder itself if it holds values."""
    sets = _numbered(Path(folder), DATA_SET)
    if not sets and _numbered(Path(folder), VALUE):
        return [Path(folder)]
    return [path for _, path in sets]


def files_of(folder: Path) -> list[Path]:
    """The test data in a case or in a data set."""
    return Folder(folder, [VALUE, f"{DATA_SET}/{VALUE}", r"data\.json"]).files()


def read_data_set(folder: PathLike, role: _Role, metas: Sequence[IoMeta]) -> dict[str, Any]:
    """The inputs or outputs in one data set, by name. `metas` describes the model's, in graph order.

    Files go by the names within them if those are the model's, and otherwise by their numbers.
    """
    files = [(number, path, file_bytes(path)) for number, path in _numbered(Path(folder), role + r"_(\d+)\.pb")]
    types = {meta.name: meta.type for meta in metas}
    names = [stored_name(data) for _, _, data in files]
    by_name = len(set(names)) == len(names) and all(
        name in types or (name and number >= len(metas)) for name, (number, _, _) in zip(names, files, strict=True)
    )
    values = {}
    for name, (number, path, data) in zip(names, files, strict=True):
        if not by_name and number >= len(metas):
            raise InvalidInputError(
                f"{quoted(path)} matches no {role} of the model, whose {role}s are {listed(types)}.\n"
                "Give the data set that belongs to this model."
            )
        key = name if by_name else metas[number].name
        values[key] = _decode(data, types.get(key), quoted(path))
    return values


def write_data_set(folder: PathLike, role: _Role, values: Mapping[str, Any], metas: Sequence[IoMeta] = ()) -> None:
    """Write `values` in place of the folder's earlier ones of that role."""
    with Drafts() as drafts:
        drafts.write_folder(Folder(Path(folder), [role + r"_\d+\.pb"]), value_files(role, values, metas))


def value_files(role: _Role, values: Mapping[str, Any], metas: Sequence[IoMeta]) -> dict[str, bytes]:
    """The files that hold `values`. Those that `metas` describes come first, and in that order."""
    types = {meta.name: meta.type for meta in metas}
    names = [name for name in dict.fromkeys([*types, *values]) if name in values]
    return {f"{role}_{number}.pb": _encode(values[name], name, types.get(name)) for number, name in enumerate(names)}


def read_value(path: PathLike, type_string: str | None = None) -> Any:
    """One .pb file. It does not say what it holds, so `type_string` does, as `IoMeta.type` spells it."""
    return _decode(file_bytes(path), type_string, quoted(path))


def write_value(path: PathLike, value: Any, name: str = "", type_string: str | None = None) -> None:
    """Write one .pb file. `type_string` is needed only to tell an optional from its content."""
    write_atomically(path, _encode(value, name, type_string))


def file_bytes(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidInputError(f"cannot read {quoted(path)}: {reason}.\nCheck the path.") from error


def stored_name(data: bytes) -> str:
    """The name in a message of any of the four kinds, or "" if it has none."""
    for message in (TensorProto, SequenceProto):  # Maps and optionals keep their name where sequences do.
        try:
            name = message.FromString(data).name
        except DecodeError:
            continue
        if name and isinstance(name, str):
            return name
    return ""


def _decode(data: bytes, type_string: str | None, label: str) -> Any:
    message = _MESSAGES.get(_split(type_string)[0], TensorProto)
    try:
        return _from_message(message.FromString(data))
    except (DecodeError, RefrtError, KeyError, ValueError) as error:
        raise InvalidInputError(
            f"{label} does not hold {type_string or 'a tensor'} as a {message.__name__}: "
            "it is damaged, or something else.\nGive a file in the form of ONNX's test data."
        ) from error


def _encode(value: Any, name: str, type_string: str | None = None) -> bytes:
    message = _to_message(value, type_string)
    if name:
        message.name = name
    return bytes(message.SerializeToString())


def _from_message(message: Any) -> Any:
    if isinstance(message, TensorProto):
        return tensors.read_tensor(message).copy()
    if isinstance(message, MapProto):
        texts = [key.decode(errors="surrogateescape") for key in message.string_keys]
        items = [v[()] if isinstance(v, np.ndarray) and not v.ndim else v for v in _from_message(message.values)]
        return dict(zip(texts or message.keys, items, strict=True))
    if not message.elem_type:
        return [] if isinstance(message, SequenceProto) else None
    field = _FIELDS[message.elem_type]
    if isinstance(message, SequenceProto):
        return [_from_message(item) for item in getattr(message, field + "s")]
    return _from_message(getattr(message, field)) if message.HasField(field) else None


def _to_message(value: Any, type_string: str | None) -> Any:
    outer, inner = _split(type_string)
    if outer == "optional" or value is None:
        content = _CONTENTS.get(_split(inner)[0]) or (0 if value is None else _content_of(value))
        fields = {} if value is None else {_FIELDS[content]: _to_message(value, inner)}
        return OptionalProto(elem_type=content, **fields)
    if isinstance(value, Mapping):
        return _map_message(value, inner)
    if isinstance(value, list | tuple) and outer != "tensor":
        content = _CONTENTS.get(_split(inner)[0]) or (_content_of(value[0]) if value else _CONTENTS["tensor"])
        fields = {_FIELDS[content] + "s": [_to_message(item, inner) for item in value]}
        return SequenceProto(elem_type=content, **fields)
    declared = dtypes.from_schema_name(inner) if outer == "tensor" and not hasattr(value, "dtype") else None
    return _tensor_message(np.asarray(value, declared))


def _map_message(value: Mapping[Any, Any], inner: str) -> MapProto:
    key_name, _, item_type = inner.partition(",")
    values = _to_message(list(value.values()), f"seq({item_type})")
    if key_name == "string" or any(isinstance(key, str) for key in value):
        keys = [key.encode(errors="surrogateescape") for key in value]
        return MapProto(key_type=TensorProto.STRING, string_keys=keys, values=values)
    return MapProto(key_type=TensorProto.INT64, keys=[int(key) for key in value], values=values)


def _tensor_message(array: Array) -> TensorProto:
    if array.dtype.kind in "OUST":
        texts = [s if isinstance(s, bytes) else str(s).encode(errors="surrogateescape") for s in array.flat]
        return TensorProto(data_type=TensorProto.STRING, dims=array.shape, string_data=texts)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    raw = tensors.from_array(array).tobytes() if array.size else b""
    return TensorProto(data_type=dtypes.to_code(array.dtype), dims=array.shape, raw_data=raw)


def _content_of(value: Any) -> int:
    return _CONTENTS["map" if isinstance(value, Mapping) else "seq" if isinstance(value, list | tuple) else "tensor"]


def _split(type_string: str | None) -> tuple[str, str]:
    """A type's outermost word, and what stands in its brackets."""
    outer, _, rest = (type_string or "").partition("(")
    return outer, rest[:-1]


def _numbered(folder: Path, pattern: str) -> list[tuple[int, Path]]:
    try:
        matches = [(re.fullmatch(pattern, path.name), path) for path in folder.iterdir()]
    except OSError as error:
        raise InvalidInputError(f"cannot read the folder {quoted(folder)}: {error.strerror}.") from error
    return sorted((int(match[1]), path) for match, path in matches if match)
