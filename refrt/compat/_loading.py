"""Loads a model, and fails with the classes of error that onnxruntime raises."""

import os
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

import refrt
from refrt.compat._errors import InvalidProtobuf, NoSuchFile, as_failure, translated
from refrt.errors import InvalidModelError, RefrtError
from refrt.model.source import ModelSource
from refrt.session.loading import load_model


def path_or_bytes_of(model: object) -> str | bytes:
    if not isinstance(model, str | bytes | os.PathLike):
        raise TypeError(f"a model is a path or bytes, not {type(model).__name__}.")
    return model if isinstance(model, bytes) else os.fsdecode(model)


def open_source(model: str | bytes) -> ModelSource:
    is_absent = isinstance(model, str) and not os.path.exists(model)
    with as_failure(NoSuchFile if is_absent else InvalidProtobuf):
        return load_model(model, None).source


def load(model: str | bytes | ir.Model, arguments: Mapping[str, Any]) -> refrt.InferenceSession:
    """`arguments` are the keywords of `refrt.load`."""
    try:
        return refrt.load(model, **arguments)
    except RefrtError as error:
        if isinstance(error, InvalidModelError) and not isinstance(model, ir.Model):
            open_source(model)  # Only opening it again tells a bad file from a bad graph.
        raise translated(error) from error
