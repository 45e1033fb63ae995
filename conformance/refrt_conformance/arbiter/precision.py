"""The precision that a backend is held to, and what that makes of the arithmetic of one node."""

import dataclasses
import enum
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from refrt.values import dtypes
from refrt.values.arrays import Value
from refrt.values.dtypes import DType

ROUNDING_TYPES = frozenset({dtypes.FLOAT64, dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16})
"""The types that kernels compute in. Narrower floats only store values, and are judged as quantized ones are."""
HALF_TYPES = frozenset({dtypes.FLOAT16, dtypes.BFLOAT16})


class Precision(enum.StrEnum):
    """What a backend may compute in, whatever the model's types. From the finest to the coarsest."""

    MODEL = "model"
    FLOAT32 = "float32"
    TF32 = "tf32"
    """float32, but products round their operands to 10 bits."""
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


_STORED_AS = {
    Precision.MODEL: dtypes.FLOAT64,
    Precision.FLOAT32: dtypes.FLOAT32,
    Precision.TF32: dtypes.FLOAT32,
    Precision.FLOAT16: dtypes.FLOAT16,
    Precision.BFLOAT16: dtypes.BFLOAT16,
}


@functools.cache
def limits(dtype: DType) -> Any:
    return ml_dtypes.finfo(real_type(dtype))  # type: ignore[no-untyped-call]


def real_type(dtype: DType) -> DType:
    return np.empty(0, dtype).real.dtype if dtype.kind == "c" else dtype


def rounds(dtype: DType | None) -> bool:
    return dtype is not None and real_type(dtype) in ROUNDING_TYPES


def unit(dtype: DType) -> float:
    """The largest relative error of one rounding: 2⁻²⁴ for float32."""
    return float(limits(dtype).eps) / 2


@dataclass(frozen=True)
class Arithmetic:
    """The units in which one node works."""

    step: float
    """Of each operation."""
    total: float
    """Of the running total of a sum."""

    @property
    def is_narrow(self) -> bool:
        return self.step > unit(dtypes.FLOAT32)

    def error(self, units: float) -> float:
        """So many units, as a relative error.

        Most of a float32 allowance is for approximations and long formulas. Those are far better than one 16-bit unit.
        """
        return self.step * (min(units, 4) + units / 32 if self.is_narrow else units)

    def of_terms(self, count: float) -> float:
        """The error of a sum of `count` terms, relative to the sum of their magnitudes."""
        return self.error(4) + self.wide_total * min(12 + math.sqrt(count), 252)

    def of_total(self, count: float, repeats: float = 0.0) -> float:
        """What a plain loop adds to that, relative to the sum itself.

        Terms of one sign may all round one way. Equal ones do, and `repeats` is their share.
        """
        if self.total > self.wide_total:
            return self.total * min(1.5 * math.sqrt(count), 128)
        return self.total * max(min(count / 4, 512), min(repeats * count / 2, 2**14))

    @property
    def wide_total(self) -> float:
        return min(self.total, unit(dtypes.FLOAT32))


@dataclass(frozen=True)
class Standard:
    """What one backend is held to."""

    precision: Precision = Precision.MODEL
    narrow_steps: bool = False
    """Whether it computes 16-bit types in 16 bits. Otherwise it computes them in 32, and rounds each result once."""
    coarse: bool = False
    """Whether kernels may differ by a step of quantization, as TFLite's do."""

    @property
    def lenient(self) -> "Standard":
        """Either way of computing a 16-bit type is legal."""
        return dataclasses.replace(self, narrow_steps=True)

    def coarser(self) -> list["Standard"]:
        precisions = list(Precision)
        return [dataclasses.replace(self, precision=p) for p in precisions[precisions.index(self.precision) + 1 :]]

    def stored_as(self, dtype: DType) -> DType:
        """The type in which the backend may hold a value that the model declares as `dtype`."""
        return max(real_type(dtype), _STORED_AS[self.precision], key=unit)

    def stored(self, value: Value, dtype: DType | None, saturate: bool = False) -> Value:
        """A value of the model's type `dtype` as the backend may hold it."""
        if not isinstance(value, np.ndarray) or dtype not in ROUNDING_TYPES or self.stored_as(dtype) == dtype:
            return value
        narrow = value.astype(self.stored_as(dtype)).astype(value.dtype)
        overflows = saturate and np.isinf(narrow) & np.isfinite(value)
        largest = value.dtype.type(min(float(limits(self.stored_as(dtype)).max), float(limits(value.dtype).max)))
        return np.where(overflows, np.copysign(largest, value), narrow)

    def arithmetic(self, types: Iterable[DType], multiplies: bool) -> Arithmetic:
        """For a node that works on `types`. One without any float still scales in float32."""
        coarsest = max((unit(self.stored_as(t)) for t in types if rounds(t)), default=unit(dtypes.FLOAT32))
        is_narrow = self.narrow_steps or _STORED_AS[self.precision] in HALF_TYPES
        total = coarsest if is_narrow else min(coarsest, unit(dtypes.FLOAT32))
        truncates = multiplies and self.precision == Precision.TF32
        return Arithmetic(max(total, unit(dtypes.FLOAT16)) if truncates else total, total)


STRICT = Standard()
"""The model's own types."""
