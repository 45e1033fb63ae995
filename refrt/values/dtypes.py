"""The 28 ONNX element types as NumPy dtypes. Types narrower than a byte take one byte an element in memory."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from refrt.errors import InvalidInputError, InvalidModelError, quoted

DType: TypeAlias = np.dtype[Any]

# In the order of TensorProto.DataType, from 1, under the names that schemas use.
_BY_NAME: dict[str, DType] = {
    name: np.dtype(kind)
    for name, kind in {
        "float": np.float32,
        "uint8": np.uint8,
        "int8": np.int8,
        "uint16": np.uint16,
        "int16": np.int16,
        "int32": np.int32,
        "int64": np.int64,
        "string": np.object_,
        "bool": np.bool_,
        "float16": np.float16,
        "double": np.float64,
        "uint32": np.uint32,
        "uint64": np.uint64,
        "complex64": np.complex64,
        "complex128": np.complex128,
        "bfloat16": ml_dtypes.bfloat16,
        "float8e4m3fn": ml_dtypes.float8_e4m3fn,
        "float8e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
        "float8e5m2": ml_dtypes.float8_e5m2,
        "float8e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
        "uint4": ml_dtypes.uint4,
        "int4": ml_dtypes.int4,
        "float4e2m1": ml_dtypes.float4_e2m1fn,
        "float8e8m0": ml_dtypes.float8_e8m0fnu,
        "uint2": ml_dtypes.uint2,
        "int2": ml_dtypes.int2,
        "float6e2m3": ml_dtypes.float6_e2m3fn,
        "float6e3m2": ml_dtypes.float6_e3m2fn,
    }.items()
}
_NAMES = {dtype: name for name, dtype in _BY_NAME.items()}
_BY_CODE = dict(enumerate(_BY_NAME.values(), start=1))
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}

ALL: tuple[DType, ...] = tuple(_BY_NAME.values())
STRING = _BY_NAME["string"]
"""String tensors are object arrays of `str`."""
BOOL, INT32, INT64 = _BY_NAME["bool"], _BY_NAME["int32"], _BY_NAME["int64"]
INT8, UINT8, INT16, UINT16 = (_BY_NAME[name] for name in ("int8", "uint8", "int16", "uint16"))
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = (_BY_NAME[name] for name in ("float16", "bfloat16", "float", "double"))

FLOATS = frozenset(dtype for name, dtype in _BY_NAME.items() if "float" in name or name == "double")
NARROW_FLOATS = FLOATS - {FLOAT32, FLOAT64}
INTEGERS = frozenset(dtype for name, dtype in _BY_NAME.items() if "int" in name)


def from_code(code: int) -> DType:
    """The dtype for a `TensorProto.DataType` number."""
    try:
        return _BY_CODE[code]
    except KeyError:
        raise InvalidModelError(f"{code} is no ONNX element type; they run from 1 to {len(ALL)}.") from None


def to_code(dtype: DType) -> int:
    try:
        return _CODES[dtype]
    except KeyError:
        raise InvalidInputError(f"ONNX has no element type for {dtype}.") from None


def from_schema_name(name: str) -> DType:
    """The dtype for a name as schemas spell it, such as "float" or "double"."""
    return _BY_NAME[name]


def schema_name(dtype: DType) -> str:
    return _NAMES.get(dtype) or str(dtype)


def display_name(dtype: DType) -> str:
    """The name that messages use: NumPy's, but "string" for strings."""
    return "string" if dtype == STRING else dtype.name


def bit_width(dtype: DType) -> int:
    """The bits that one element takes in a model file."""
    if dtype.itemsize > 1 or dtype == BOOL:
        return 8 * dtype.itemsize
    describe: Any = ml_dtypes.finfo if dtype in FLOATS else ml_dtypes.iinfo
    return int(describe(dtype).bits)


def checked_dtype(given: Any) -> DType:
    try:
        dtype: DType = np.dtype(given)
    except (TypeError, ValueError, SyntaxError):  # NumPy parses a text as a list of fields.
        raise InvalidInputError(f"{quoted(given)} is no element type.\nGive one such as np.float32.") from None
    return STRING if dtype.kind in "UT" else from_code(to_code(dtype))
