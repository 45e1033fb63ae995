"""What a session must know of TFLite: its mark, and a lowered model's ends, which a saved file keeps as metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import onnx_ir as ir

from refrt.errors import InvalidModelError, quoted

KEY = "refrt.tflite"
_VERSION = 1


@dataclass(frozen=True)
class Port:
    """An input or output. With a scale, real = (stored - zero_point) * scale, for the tensor or along `axis`."""

    name: str
    scale: tuple[float, ...] = ()
    zero_point: tuple[int, ...] = ()
    axis: int | None = None


@dataclass(frozen=True)
class LoweredModel:
    """A TFLite model translated to ONNX, as `lower` returns it. `refrt.load` takes one."""

    model: ir.Model
    """Standard ONNX. Its graph lists `inputs` and `outputs` first, with their types and shapes, and then the state."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    state: Mapping[str, str]
    """For each input that carries state, the output that holds its next value. Its initializer is the first value."""
    signatures: tuple[str, ...]
    """All that the file offers."""


def is_tflite(head: bytes) -> bool:
    """Whether a file that begins with these bytes, of which eight suffice, is a TFLite model."""
    return head[4:8] == b"TFL3"


def describe(lowered: LoweredModel) -> dict[str, Any]:
    return {
        "inputs": [asdict(port) for port in lowered.inputs],
        "outputs": [asdict(port) for port in lowered.outputs],
        "state": dict(lowered.state),
    }


def entry(lowered: LoweredModel) -> str:
    return json.dumps({"version": _VERSION, **describe(lowered)})


def ports(text: str) -> list[Port]:
    """The inputs and outputs in an entry. One of a later version gives none, since the model runs without it."""
    try:
        found = json.loads(text)
        return [_port(**port) for port in found["inputs"] + found["outputs"]] if found["version"] == _VERSION else []
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise InvalidModelError(
            f"the model's metadata entry {quoted(KEY)} is damaged.\nRemove it, or convert the model again."
        ) from error


def _port(name: str, scale: list[float], zero_point: list[int], axis: int | None) -> Port:
    return Port(str(name), tuple(map(float, scale)), tuple(map(int, zero_point)), None if axis is None else int(axis))
