"""Runs single operators by their functions in `refrt.ops`, on CuPy."""

from collections.abc import Callable, Sequence

import cupy
import numpy as np

from refrt.errors import ProviderError, RefrtError
from refrt.ops.kernel import Kernel
from refrt.ops.shape import checked_shape
from refrt.providers.cuda.device import device_failure
from refrt.providers.cuda.support import is_standard
from refrt.values import dtypes
from refrt.values.arrays import Value


def bind(kernel: Kernel) -> Callable[..., Sequence[Value]]:
    """Some operators give their outputs on the host. ConstantOfShape would too, having no input on the device."""
    if kernel.signature.name != "ConstantOfShape" or not is_standard(kernel):
        return kernel
    value = kernel.attributes["value"]
    value = np.zeros(1, dtypes.FLOAT32) if value is None else value
    if value.size != 1 or value.dtype == dtypes.BFLOAT16:
        return kernel

    def fill(shape: Value) -> Sequence[Value]:
        kernel.check_types([shape.dtype])
        y = cupy.empty(checked_shape(shape, value.dtype), value.dtype)
        y.fill(value.flat[0])
        return [y]

    return fill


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
