"""The copy of the model that makes a folder of saved inputs and outputs a whole case.

A hidden file holds the copy's digest. A `model.onnx` that it does not vouch for is the user's, and is never replaced.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt._feeds import layout
from refrt.model.source import read_file, stands_alone
from refrt.model.write import fits_one_file, to_proto
from refrt.session.loading import load_model
from refrt.values import dtypes

MODEL, _STAMP = "model.onnx", ".saved-model"
_STAMP_VERSION = 1


def owned(folder: Path, model: Path) -> list[str]:
    """Patterns for the files that a save of `model` may write besides its values."""
    held, stamp = folder / MODEL, folder / _STAMP
    if re.fullmatch(layout.DATA_SET, folder.resolve().name):  # The model of a case lies one folder up.
        return []
    if held.exists() or held.is_symlink():
        is_ours = held.is_file() and stamp.is_file() and stamp.read_bytes() == _stamp(held.read_bytes())
        if not is_ours or (model.exists() and held.samefile(model)):
            return []
    return [re.escape(MODEL), re.escape(_STAMP)]


def files(model: Path, signature: str | None, outputs: Mapping[str, Any]) -> dict[str, bytes]:
    """One ONNX file that gives just these outputs, and its stamp.

    There is none if the weights do not fit one file, or if the model was run in another precision than its own.
    """
    built = load_model(model, signature).source.build()
    if not fits_one_file(built) or any(
        _is_retyped(value, outputs.get(str(value.name))) for value in built.graph.outputs
    ):
        return {}
    is_whole = [value.name for value in built.graph.outputs] == list(outputs)
    if not (is_whole and stands_alone(content := read_file(model))):
        values = ir.convenience.create_value_mapping(built.graph, include_subgraphs=False)
        built.graph.outputs[:] = [_typed(values[name], value) for name, value in outputs.items()]
        content = to_proto(built).SerializeToString()
    return {MODEL: content, _STAMP: _stamp(content)}


def _is_retyped(value: ir.Value, result: Any) -> bool:
    return isinstance(result, np.ndarray) and value.dtype not in (None, _tensor_type(result).dtype)


def _typed(value: ir.Value, result: Any) -> ir.Value:
    """An output must declare its type and its rank, which an inner value need not."""
    if isinstance(result, np.ndarray) and not value.is_graph_output():
        value.type, value.shape = _tensor_type(result), ir.Shape([None] * result.ndim)
    elif isinstance(result, list) and result and isinstance(result[0], np.ndarray) and value.type is None:
        value.type = ir.SequenceType(_tensor_type(result[0]))
    return value


def _tensor_type(array: Any) -> ir.TensorType:
    return ir.TensorType(ir.DataType(dtypes.to_code(array.dtype)))


def _stamp(content: bytes) -> bytes:
    return f'{{"version": {_STAMP_VERSION}, "sha256": "{hashlib.sha256(content).hexdigest()}"}}\n'.encode()
