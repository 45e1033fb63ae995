"""Arrays of NumPy and of device libraries that mirror it, and the values that kernels exchange."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refrt import _forks
from refrt.values import dtypes
from refrt.values.sequence import TensorSequence

Array: TypeAlias = NDArray[Any]
"""A NumPy array, or a CuPy array, which has the same interface."""

Value: TypeAlias = Any
"""An `Array`, a `TensorSequence`, a dict (a map), or None (an empty optional or an omitted input)."""


def namespace(*arrays: object) -> Any:
    """The library that holds `arrays`: CuPy if any of them is on a device, else NumPy."""
    for array in arrays:
        if hasattr(type(array), "__cuda_array_interface__"):
            return sys.modules["cupy"]
    return np


def special(*arrays: object) -> Any:
    """`scipy.special`, or its counterpart for the device that holds `arrays`. It is imported on first use."""
    return _forks.imported("scipy.special" if namespace(*arrays) is np else "cupyx.scipy.special")


def read_only(array: Array) -> Array:
    """A view that no kernel can write through."""
    view = array.view()
    view.flags.writeable = False
    return view


def describe(value: Value) -> str:
    """A value's type and shape for a message, such as "float32[2, 3]"."""
    if value is None:
        return "none"
    if isinstance(value, TensorSequence | list):
        return f"sequence of {len(value)}" + (f", the first {describe(value[0])}" if len(value) else "")
    if isinstance(value, dict):
        return f"map of {len(value)}"
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{dtypes.display_name(np.dtype(value.dtype))}{list(value.shape)}"
    return type(value).__name__
