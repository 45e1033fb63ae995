"""Binds an operator for a GPU: to a quicker function of the provider's if there is one, and else to `refrt.ops`."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from refrt.errors import ProviderError, RefrtError
from refrt.ops.kernel import Kernel
from refrt.ops.shape import checked_shape
from refrt.providers.cuda import products, windows
from refrt.providers.cuda.device import device_failure
from refrt.providers.cuda.scope import Scope
from refrt.providers.cuda.support import is_standard
from refrt.values import dtypes
from refrt.values.arrays import Value
from refrt.values.dtypes import DType

_Operation = Callable[..., Sequence[Value]]
"""Takes a `Scope` and a node's inputs, and gives its outputs. Some operators give them on the host."""


def _constant_of_shape(kernel: Kernel, scope: Scope, shape: Any) -> Any:
    value = kernel.attributes["value"]
    value = np.zeros(1, dtypes.FLOAT32) if value is None else value
    if value.size != 1 or value.dtype == dtypes.BFLOAT16:
        return None
    y = cupy.empty(checked_shape(shape, value.dtype), value.dtype)
    y.fill(value.flat[0])
    return y


_OWN: dict[str, Callable[..., Any]] = {
    "AveragePool": windows.average_pool,
    "ConstantOfShape": _constant_of_shape,
    "Conv": windows.conv,
    "Gemm": products.gemm,
    "MatMul": products.matmul,
    "MaxPool": windows.max_pool,
}


def bind(kernel: Kernel, literal: bool = False, **options: Any) -> _Operation:
    """With `literal`, nothing but the operator's own function runs."""
    own = _OWN.get(kernel.signature.name) if is_standard(kernel) and not literal else None
    checked: set[tuple[DType | None, ...]] = set()

    def run(scope: Scope, *inputs: Value) -> Sequence[Value]:
        if own is not None:
            if (types := tuple([None if x is None else x.dtype for x in inputs])) not in checked:
                kernel.check_types(types)
                checked.add(types)
            if (y := own(kernel, scope, *inputs, **options)) is not None:
                return [y]
        return kernel(*inputs)

    return run


def blamed(error: Exception) -> Exception:
    """A failure of the GPU or of CuPy is the provider's, and not that of the inputs."""
    if isinstance(error, RefrtError):
        return error
    failure = device_failure(error)
    if failure is None and isinstance(error, TypeError | NotImplementedError | AttributeError):
        failure = ProviderError(f'CuPy cannot compute this: {str(error)[:200]}\nUse device="cpu".')
    if failure is None:
        return error
    failure.__cause__ = error
    return failure
