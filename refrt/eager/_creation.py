"""Makes tensors, without a copy wherever the data can stay as it is."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refrt.eager._devices import memory_for, place
from refrt.eager._literals import from_literal, is_literal
from refrt.eager._scopes import MEMORY
from refrt.errors import InvalidInputError
from refrt.ops.cast import convert
from refrt.values import dtypes, literals
from refrt.values.arrays import Array
from refrt.values.device import HOST, Device
from refrt.values.dtypes import DType, checked_dtype
from refrt.values.tensor import Tensor


def tensor(data: Any, dtype: DTypeLike | None = None, *, device: Device | str | None = None) -> Tensor:
    """A tensor that shares the memory of an array or a DLPack object, unless its type or device must change.

    Args:
        data: An array, a DLPack object, or Python's numbers: floats become float32, and integers int64.
        dtype: The element type to convert to, as Cast does.
        device: By default data on a device stays there, and host data goes to that of the `eager.device` block.
    """
    wanted = None if dtype is None else checked_dtype(dtype)
    source = Tensor(from_literal(data) if wanted is None and is_literal(data) else data)
    target = (MEMORY.get() if source.memory is HOST else source.memory) if device is None else memory_for(device)
    if wanted is not None and wanted != source.dtype:
        if source.dtype.kind == "c" and wanted.kind != "c":
            raise InvalidInputError("complex numbers can only become other complex numbers.\nTake their real part.")
        with np.errstate(all="ignore"):
            source = Tensor(_converted(data, source.numpy(), wanted))
    return place(source.data, source.memory, target)


def _converted(data: Any, given: Array, dtype: DType) -> Array:
    """`given` is the array of `data`. In a list that also holds floats, its large integers are already rounded."""
    y = convert(given, dtype)
    if dtype in dtypes.INTEGERS and isinstance(data, list | tuple) and literals.may_be_rounded(given):
        for index, item in np.ndenumerate(literals.items_of(data)):
            if literals.is_integer(item):
                y[index] = convert(np.array(item % 2**64, np.uint64), dtype)
    return y


def from_dlpack(exporter: Any) -> Tensor:
    """A tensor in the very memory of any object that has `__dlpack__`, on whichever device that is."""
    return Tensor.from_dlpack(exporter)
