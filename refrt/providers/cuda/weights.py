"""Constants as the device holds them. Tracing only describes one; it is read and uploaded when a kernel needs it."""

import math
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refrt.compiler.ir.tensors import Constant
from refrt.compiler.ir.views import Buffer, View, dense_strides
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

_KNOWN_BY_CONTENT = 64


@dataclass(eq=False, kw_only=True)
class Weight(Buffer):
    array: Array | None = field(default_factory=lambda: np.empty(0))
    """It only tells the compiler that this is a constant."""
    load: Callable[[], Array]
    on_device: Any = None


class DeviceWeights:
    """Each is held once for all shapes, for as long as a trace uses it."""

    def __init__(self) -> None:
        self._weights: weakref.WeakValueDictionary[Hashable, Weight] = weakref.WeakValueDictionary()

    def view(self, constant: Constant, dtype: DType | None = None) -> View:
        """Contiguous. Unless `dtype` says otherwise, widened floats lie as narrow as they were."""
        stored, size = dtype or constant.narrow or constant.dtype, math.prod(constant.sizes)
        constant = constant.unwidened if constant.unwidened and constant.unwidened.dtype == stored else constant
        key = (constant.dtype, constant.load().tobytes()) if size <= _KNOWN_BY_CONTENT else constant.key
        weight = self._weights.get((key, stored))
        if weight is None:
            weight = self._weights[key, stored] = Weight(
                size * stored.itemsize, load=lambda: constant.load().astype(stored, order="C", copy=False)
            )
        return View(weight, stored, constant.sizes, dense_strides(constant.sizes))


def scalar_in(view: View) -> float | None:
    """The value of a constant of one element."""
    is_scalar = isinstance(view.buffer, Weight) and view.buffer.size == view.dtype.itemsize
    return float(view.buffer.load().item()) if isinstance(view.buffer, Weight) and is_scalar else None
