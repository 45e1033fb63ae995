"""Opens a model as ONNX or as TFLite, by its content."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from refrt import tflite
from refrt.errors import InvalidInputError
from refrt.model.owned import OwnedModel
from refrt.model.source import ModelLike, ModelSource, open_model, read_file
from refrt.session.meta import Quantization
from refrt.tflite import LoweredModel, Port, interface

_HEAD = 8  # The bytes that tell a TFLite file.


@dataclass(frozen=True)
class LoadedModel:
    source: ModelSource
    state: Mapping[str, str] = field(default_factory=dict)
    """For each input that carries state, the output that holds its next value. Its initializer is the first value."""
    quantization: Mapping[str, Quantization] = field(default_factory=dict)


def load_model(model: ModelLike | LoweredModel, signature: str | None, *, lasting: bool = False) -> LoadedModel:
    """`lasting` is as for `open_model`."""
    if isinstance(model, str | os.PathLike) and interface.is_tflite(read_file(model, _HEAD)):
        return _lowered(model, signature, Path(os.fsdecode(model)).absolute())
    if isinstance(model, bytes | bytearray | memoryview) and interface.is_tflite(bytes(model[:_HEAD])):
        return _lowered(model, signature, None)
    if signature is not None:
        raise InvalidInputError("only TFLite files have signatures.\nLeave the option out for this model.")
    if isinstance(model, LoweredModel):
        return _opened(model)
    source = open_model(model, lasting=lasting)
    described = source.metadata.get(interface.KEY)
    return LoadedModel(source, {}, {} if described is None else quantization_of(interface.ports(described)))


def _lowered(
    model: str | os.PathLike[str] | bytes | bytearray | memoryview, signature: str | None, path: Path | None
) -> LoadedModel:
    lowered = tflite.lower(model, signature)
    with OwnedModel(lowered.model):
        return _opened(lowered, path)


def _opened(lowered: LoweredModel, path: Path | None = None) -> LoadedModel:
    source = open_model(lowered.model)
    source.path = path
    return LoadedModel(source, lowered.state, quantization_of([*lowered.inputs, *lowered.outputs]))


def quantization_of(ports: Iterable[Port]) -> dict[str, Quantization]:
    return {port.name: Quantization(port.scale, port.zero_point, port.axis) for port in ports if port.scale}
