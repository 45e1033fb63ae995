"""What every backend offers, and the two ways in which one may refuse a model."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, TypeGuard

import onnx

from refrt.errors import ProviderError, quoted
from refrt.model import formats
from refrt.model.source import read_file
from refrt.tflite import interface
from refrt_conformance.case import Feeds
from refrt_conformance.environment import refuse_telemetry

Model: TypeAlias = onnx.ModelProto | Path | bytes
"""Bytes are the content of a TFLite file."""
Prepared: TypeAlias = Callable[[Feeds], Sequence[Any]]
"""Runs a model, and gives its outputs in graph order."""

_TFLITE_HEAD = 8


class Unsupported(Exception):
    """The backend says that it does not implement the model."""


class Declined(Exception):
    """The provider under test left the model, or a part of it, to another one."""


@dataclass(frozen=True)
class Settings:
    optimize: bool = True
    disabled: frozenset[str] = frozenset()
    """Optimizers to switch off, from `Backend.optimizers`."""
    fallback: bool = False
    """Whether the provider under test may leave some nodes, though never all, to another."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `refrt.load`, for the backend "refrt"."""


class Backend(ABC):
    version: str
    fallbacks = 0
    """How many runs one of refrt's providers has left to the reference kernels, in this process."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def prepare(self, model: Model, settings: Settings) -> Prepared: ...

    def optimizers(self, model: Model) -> list[str]:
        """The optimizers that may touch `model`. A backend that names none ignores the settings for them."""
        return []


def import_peer(module: str, remedy: str) -> ModuleType:
    refuse_telemetry()
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ProviderError(f"{module} cannot be imported: {error}.\n{remedy}") from error


def as_proto(model: Model) -> onnx.ModelProto:
    if isinstance(model, bytes):
        raise Unsupported("it reads no TFLite files")
    if not isinstance(model, Path):
        return model
    if (form := _text_format(model)) is None:
        return onnx.load(model, "protobuf")
    proto = onnx.load_model_from_string(formats.parse_text(read_file(model), form, quoted(model)))
    onnx.load_external_data_for_model(proto, str(model.parent))
    return proto


def is_binary_file(model: Model) -> TypeGuard[Path]:
    """Whether another runtime can open it by its path. Few of them read ONNX's text formats."""
    return isinstance(model, Path) and _text_format(model) is None


def _text_format(path: Path) -> str | None:
    return formats.text_format(read_file(path, formats.HEAD), path.suffix)


def as_bytes(model: Model) -> bytes:
    if isinstance(model, onnx.ModelProto):
        return bytes(model.SerializeToString())
    return read_file(model) if isinstance(model, Path) else model


def as_path_or_bytes(model: Model) -> str | bytes:
    """Native runtimes take only paths that are valid Unicode."""
    if is_binary_file(model) and str(model).isprintable():
        return str(model)
    return as_proto(model).SerializeToString()


def is_tflite(model: Model) -> bool:
    return interface.is_tflite(read_file(model, _TFLITE_HEAD)) if isinstance(model, Path) else isinstance(model, bytes)
