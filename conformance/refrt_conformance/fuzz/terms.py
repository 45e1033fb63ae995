"""The values of a graph that is being grown, each with what it holds in every data set.

A size is a tuple with one entry for each data set. Where the entries differ, the model declares a symbol.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx
from onnx import helper

from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType
from refrt_conformance.comparison import widened
from refrt_conformance.diff.pieces import size_or_symbol

Size: TypeAlias = tuple[int, ...]


class Misfit(Exception):
    """A recipe does not suit the graph so far. What it has added is taken back."""


@dataclass(frozen=True, eq=False)
class FuzzTerm:
    """A value of the graph, and what it is in each data set."""

    name: str
    arrays: tuple[Array, ...]
    """Or sequences, which have no rank or shape, and stay within the recipe that makes them."""

    @property
    def dtype(self) -> DType:
        return self.arrays[0].dtype

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    @property
    def shape(self) -> list[Size]:
        return list(zip(*(array.shape for array in self.arrays), strict=True))

    @property
    def is_float(self) -> bool:
        return self.dtype in dtypes.FLOATS

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(widened(array)).all() for array in self.arrays)

    def fixed(self, axis: int) -> int:
        """The size of an axis that must not vary."""
        require(-self.rank <= axis < self.rank and is_fixed(self.shape[axis]))
        return self.shape[axis][0]

    def declared(self, sized: bool) -> onnx.ValueInfoProto:
        sizes: Sequence[int | str | None] = [size_or_symbol(size) if sized else None for size in self.shape]
        return helper.make_tensor_value_info(self.name, dtypes.to_code(self.dtype), sizes)


def require(condition: object) -> None:
    if not condition:
        raise Misfit


def is_fixed(size: Size) -> bool:
    return len(set(size)) == 1
