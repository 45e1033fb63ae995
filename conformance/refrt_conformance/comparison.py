"""The rules by which a result equals an expected value: strict on structure, type and shape, tolerant on floats."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from refrt.errors import quoted
from refrt.values import dtypes
from refrt.values.arrays import Array, describe
from refrt.values.dtypes import DType
from refrt_conformance.case import Tolerance

_BFLOAT16_RTOL = 2.0**-6  # onnx's runner allows this, since its default rtol is below one step of the type.


class StructureError(Exception):
    """Two values differ in kind, length, keys, element type or shape."""


def mismatch(
    actual: Sequence[Any], expected: Sequence[Any], tolerance: Tolerance, names: Sequence[str] = ()
) -> str | None:
    """The first way in which a run's outputs differ from the expected ones, or None if they pass."""
    try:
        for place, got, wanted in paired_tensors(actual, expected, names):
            if np.array_equal(got, wanted):  # Far cheaper than a tolerance.
                continue
            wrong = ~close(got, wanted, tolerance)
            if wrong.any():
                return f"{place}: {describe_wrong_elements(got, wanted, wrong)}"
    except StructureError as error:
        return str(error)
    return None


def paired_tensors(
    actual: Sequence[Any], expected: Sequence[Any], names: Sequence[str] = ()
) -> Iterator[tuple[str, Array, Array]]:
    """Each tensor within a run's outputs, with its place and its expected twin of the same type and shape."""
    if len(actual) != len(expected):
        raise StructureError(f"there are {len(actual)} outputs, expected {len(expected)}")
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        yield from _paired(got, wanted, f"output {quoted(names[position]) if position < len(names) else position}")


def _paired(got: Any, wanted: Any, place: str) -> Iterator[tuple[str, Array, Array]]:
    if _kind(got) != _kind(wanted):
        raise StructureError(f"{place} is {describe(got)}, expected {describe(wanted)}")
    if isinstance(wanted, list | tuple):
        if len(got) != len(wanted):
            raise StructureError(f"{place} has {len(got)} items, expected {len(wanted)}")
        for index, pair in enumerate(zip(got, wanted, strict=True)):
            yield from _paired(*pair, place=f"{place}[{index}]")
    elif isinstance(wanted, Mapping):
        if set(got) != set(wanted):
            raise StructureError(f"{place} has other keys than expected")
        for key in wanted:
            yield from _paired(*_map_values(got[key], wanted[key]), place=f"{place}[{quoted(key)}]")
    elif wanted is not None:
        got, wanted = as_tensor(got), as_tensor(wanted)
        if got.dtype != wanted.dtype or got.shape != wanted.shape:
            raise StructureError(f"{place} is {describe(got)}, expected {describe(wanted)}")
        yield place, got, wanted


def is_float(value: Any) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.dtype in dtypes.FLOATS


def tensors_in(value: Any) -> Iterator[Array]:
    """A tensor, or those within a sequence or a map."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif value is not None:
        yield as_tensor(np.float32(value) if type(value) is float else value)


def kinds_in(value: Any) -> set[tuple[DType, int]]:
    """The element type and the rank of each tensor within a value."""
    return {(tensor.dtype, tensor.ndim) for tensor in tensors_in(value)}


def _kind(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "sequence"
    return "none" if value is None else "map" if isinstance(value, Mapping) else "tensor"


def _map_values(got: Any, wanted: Any) -> tuple[Any, Any]:
    """Runtimes give a map's floats as Python's, which have no element type to be strict about."""
    return (np.float32(got), np.float32(wanted)) if float in (type(got), type(wanted)) else (got, wanted)


def as_tensor(value: Any) -> Array:
    """An array, with strings as `str` objects however the runtime holds them."""
    array = np.asarray(value)
    if array.dtype.kind not in "OUST":
        return array
    texts = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item) for item in array.flat]
    return np.array(texts, object).reshape(array.shape)


def close(got: Array, wanted: Array, tolerance: Tolerance) -> Array:
    """Which elements pass. NaN matches only NaN, and an infinity only itself."""
    if wanted.dtype in dtypes.INTEGERS:
        return np.asarray(integer_distance(got, wanted) <= max(tolerance.ulps, int(min(tolerance.atol, 2.0**63))))
    if wanted.dtype not in dtypes.FLOATS and wanted.dtype.kind != "c":
        return np.asarray(got == wanted)
    rtol = max(tolerance.rtol, _BFLOAT16_RTOL) if wanted.dtype == dtypes.BFLOAT16 and tolerance.rtol else tolerance.rtol
    a, b = widened(got), widened(wanted)
    with np.errstate(all="ignore"):
        near = np.abs(a - b) <= tolerance.atol + rtol * np.abs(b)
    if tolerance.ulps and wanted.dtype in dtypes.FLOATS:
        near |= integer_distance(_ordinals(got), _ordinals(wanted)) <= tolerance.ulps
    return np.asarray(identical(a, b) | (near & np.isfinite(a) & np.isfinite(b)))


def identical(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | ((a != a) & (b != b)))


def widened(array: Array) -> Array:
    """Numbers as float64, or as complex128."""
    with np.errstate(invalid="ignore"):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def integer_distance(a: Array, b: Array) -> Array:
    """|a - b| as uint64, exact over the whole range of any integer type."""
    wide = np.uint64 if a.dtype == np.uint64 else np.int64
    a, b = a.astype(wide), b.astype(wide)
    return np.asarray(np.subtract(np.maximum(a, b).astype(np.uint64), np.minimum(a, b).astype(np.uint64)))


def _ordinals(array: Array) -> Array:
    """Integers that count a float type's values in order, with both zeros at 0."""
    bits = array.view(f"u{array.dtype.itemsize}").astype(np.uint64)
    if dtypes.schema_name(array.dtype) == "float8e8m0":  # It has no sign.
        return bits.astype(np.int64)
    sign = np.uint64(1 << dtypes.bit_width(array.dtype) - 1)
    magnitude = (bits & (sign - np.uint64(1))).astype(np.int64)
    return np.where(bits & sign, -magnitude, magnitude)


def describe_wrong_elements(got: Array, wanted: Array, wrong: Array) -> str:
    """How many elements are wrong, and the worst of them."""
    badness = wrong.astype(np.float64)
    if wanted.dtype != dtypes.STRING:
        with np.errstate(all="ignore"):
            badness = np.where(wrong, np.nan_to_num(np.abs(widened(got) - widened(wanted)), nan=np.inf), -1.0)
    index = np.unravel_index(int(np.argmax(badness)), wrong.shape)
    return (
        f"{int(wrong.sum()):,} of {wrong.size:,} elements are wrong; "
        f"at {[int(i) for i in index]} it is {_shown(got[index])}, expected {_shown(wanted[index])}"
    )


def _shown(element: Any) -> str:
    return quoted(element) if isinstance(element, str) else str(element)
