"""Feeds and outputs in built-in types. NumPy's own pickles do not cross between its versions."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np


def packed(value: Any) -> Any:
    """Each tensor, of whichever library, becomes a tuple of its type, its shape and its content."""
    if isinstance(value, Mapping):
        return {_built_in(key): packed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [packed(item) for item in value]
    if value is None or type(value) in (float, int, str):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "OUST":
        texts = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item) for item in array.flat]
        return "object", array.shape, texts
    return array.dtype.name, array.shape, array.astype(array.dtype.newbyteorder("="), copy=False).tobytes()


def unpacked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: unpacked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [unpacked(item) for item in value]
    if not isinstance(value, tuple):
        return value
    name, shape, content = value
    if name == "object":
        return np.array(content, object).reshape(shape)
    dtype = name if name in np.sctypeDict else getattr(importlib.import_module("ml_dtypes"), name)
    return np.frombuffer(content, dtype).reshape(shape).copy()


def _built_in(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key
