"""What the launch of an anchor has at hand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes

from refrt.compiler.backend import Operands
from refrt.compiler.ir.sizes import product, same
from refrt.compiler.ir.tensors import HALVES, Apply, Moved, Tensor
from refrt.compiler.ir.views import View
from refrt.providers.cuda.commands import CudaCommands
from refrt.providers.cuda.kernels.elementwise import launch_copy
from refrt.providers.cuda.weights import DeviceWeights
from refrt.values.dtypes import FLOAT16, FLOAT32, DType

LEAST_WORK = 1 << 20
"""With fewer multiplications, a launch takes as long as the work, and a choice of kernels gains nothing."""
_FLOAT32_TOLERANCE = 2e-5
float_limits: Callable[[DType], Any] = ml_dtypes.finfo


@dataclass(frozen=True)
class Launcher:
    commands: CudaCommands
    operands: Operands
    weights: DeviceWeights
    tf32: bool

    def copy(self, view: View) -> View:
        """Contiguous, in the arena."""
        result = self.commands.allocate(view.dtype, view.shape)
        launch_copy(self.commands, view, result)
        return result

    def for_library(self, view: View) -> View:
        return view if is_inside(view) and view.is_contiguous else self.copy(view)

    def tolerance(self, dtype: DType) -> float:
        """How far two sound kernels on operands of this type may differ, relative to the largest result."""
        if dtype == FLOAT32 and not self.tf32:
            return _FLOAT32_TOLERANCE
        return 4 * float(float_limits(FLOAT16 if dtype == FLOAT32 else dtype).eps)


def is_inside(view: View) -> bool:
    """Whether a library may be given it. The caller's buffers move from run to run, which a recording would miss."""
    return view.buffer is not None and view.buffer.external is None


def fills_its_buffer(view: View) -> bool:
    """A library's result that lay within a growing cache would move at each step."""
    return (
        view.buffer is not None
        and is_inside(view)
        and same(view.buffer.size, product(view.shape) * view.dtype.itemsize)
    )


def unwidened(x: Tensor) -> Tensor:
    """The same values in the 16 bits that they were widened from, or else `x`."""
    if isinstance(x, Apply) and x.op == "cast" and x.dtype == FLOAT32 and x.inputs[0].dtype in HALVES:
        return x.inputs[0]
    if isinstance(x, Moved) and (source := unwidened(x.inputs[0])) is not x.inputs[0]:
        return source.moved(x.shape, x.move)
    return x
