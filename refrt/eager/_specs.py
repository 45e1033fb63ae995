"""`TensorSpec`: a tensor without its content."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from refrt.errors import InvalidInputError, quoted
from refrt.values import dtypes
from refrt.values.dtypes import DType, checked_dtype

_MAX_SIZE = 2**63 - 1


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A tensor without its content. None stands for what is not known, and a string names a size."""

    dtype: DType | None
    shape: tuple[int | str | None, ...] | None

    def __init__(self, dtype: DTypeLike | None, shape: Sequence[int | str | None] | None = None) -> None:
        object.__setattr__(self, "dtype", None if dtype is None else checked_dtype(dtype))
        object.__setattr__(self, "shape", None if shape is None else _checked_sizes(shape))

    def __repr__(self) -> str:
        dtype = "?" if self.dtype is None else dtypes.display_name(self.dtype)
        sizes = "..." if self.shape is None else ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"TensorSpec({dtype}[{sizes}])"


def _checked_sizes(shape: object) -> tuple[int | str | None, ...]:
    if not isinstance(shape, list | tuple | np.ndarray) or not all(map(_is_size, shape)):
        raise InvalidInputError(f"a TensorSpec's shape is a list of sizes, names and None, not {quoted(shape)}.")
    return tuple(int(size) if isinstance(size, np.integer) else size for size in shape)


def _is_size(size: object) -> bool:
    return 0 <= int(size) <= _MAX_SIZE if isinstance(size, int | np.integer) else isinstance(size, str | None)
