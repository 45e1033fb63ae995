"""Converts between the names of types in onnxruntime, NumPy, ONNX and torch, for clients that bind buffers."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from refrt.compat._session import InferenceSession, NodeArg
from refrt.errors import quoted
from refrt.values import dtypes
from refrt.values.dtypes import DType

__all__ = ["TypeHelper"]

_T = TypeVar("_T")

_BY_TYPE = {f"tensor({dtypes.schema_name(dtype)})": dtype for dtype in dtypes.ALL}
_BY_NAME = {dtype.name: dtype for dtype in dtypes.ALL}  # torch names its types as NumPy and ml_dtypes do.


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_inputs(), name, "input")

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_outputs(), name, "output")

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _scalar_type(_look_up(_BY_TYPE, ort_type))

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return dtypes.to_code(_look_up(_BY_TYPE, ort_type))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(_look_up(_BY_TYPE, ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        torch, name = importlib.import_module("torch"), np.dtype(numpy_type).name
        if not isinstance(getattr(torch, name, None), torch.dtype):
            raise ValueError(f"torch has no type {name}.")
        return getattr(torch, name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        return _scalar_type(_look_up(_BY_NAME, str(torch_type).removeprefix("torch.")))

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return _type_map(ort_session, TypeHelper.ort_type_to_numpy_type)

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return _type_map(ort_session, TypeHelper.ort_type_to_onnx_type)

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _type_map(ort_session, TypeHelper.ort_type_to_torch_type)


def _type_of(arguments: Sequence[NodeArg], name: str, role: str) -> str:
    for argument in arguments:
        if argument.name == name:
            return argument.type
    raise ValueError(f"the model has no {role} {quoted(name)}.")


def _look_up(table: dict[str, DType], name: str) -> DType:
    if name not in table:
        raise ValueError(f"{quoted(name)} is not a type of ONNX's tensors.")
    return table[name]


def _scalar_type(dtype: DType) -> type:
    return bool if dtype == dtypes.BOOL else dtype.type


def _type_map(session: InferenceSession, convert: Callable[[str], _T]) -> dict[str, _T]:
    return {argument.name: convert(argument.type) for argument in (*session.get_inputs(), *session.get_outputs())}
