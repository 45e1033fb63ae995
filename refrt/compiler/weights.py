"""One provider's constants and packed weights, each held once for all shapes and plans."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar, cast

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.tensors import Constant
from refrt.model import tensors
from refrt.values import dtypes
from refrt.values.arrays import Array

T = TypeVar("T")


@dataclass(frozen=True)
class _Identity:
    """A key that is equal only for the same tensor, and keeps it alive so that its id stays its own."""

    number: int
    tensor: ir.TensorProtocol = field(compare=False)


def constant_of(tensor: ir.TensorProtocol) -> Constant:
    key = _Identity(id(tensor), tensor)
    return Constant(tensor.shape.numpy(), dtypes.from_code(tensor.dtype), lambda: tensors.to_array(tensor), key)


class Weights:
    """Arrays live for as long as a trace uses them. An original that is only needed packed is not kept."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
        self._facts: dict[Hashable, object] = {}

    def plain(self, constant: Constant) -> Array:
        return self.prepared(constant, "plain", lambda array: array if array.flags.c_contiguous else array.copy())

    def prepared(self, constant: Constant, how: Hashable, prepare: Callable[[Array], Array]) -> Array:
        """The constant after `prepare`. `how` tells one preparation from another."""
        array = self._arrays.get((constant.key, how))
        if array is None:
            array = self._arrays[constant.key, how] = np.asarray(prepare(constant.load()))
        return array

    def fact(self, constant: Constant, what: Hashable, find: Callable[[Array], Array]) -> Array:
        """Something small that is learnt from a large constant, so that a later trace need not read it again."""
        return np.asarray(self.made_once((constant.key, what), lambda: find(constant.load())))

    def made_once(self, key: Hashable, make: Callable[[], T]) -> T:
        """It is kept for as long as the provider."""
        if key not in self._facts:
            self._facts[key] = make()
        return cast("T", self._facts[key])
