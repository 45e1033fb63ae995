"""What the launch of an anchor has at hand."""

from dataclasses import dataclass, replace

from refrt.compiler.backend import Operands
from refrt.compiler.ir.sizes import Dim, Shape, same
from refrt.compiler.ir.tensors import HALVES, Apply, Constant, Order, Tensor
from refrt.compiler.ir.views import View, constant_view, dense_strides
from refrt.providers.jit.anchors.integers import byte_costs
from refrt.providers.jit.commands import CpuCommands
from refrt.providers.jit.kernels.byte_panels import LevelMicro
from refrt.providers.jit.kernels.micro import Arithmetic, Micro
from refrt.providers.jit.packed import PackedWeights
from refrt.values.dtypes import BFLOAT16, FLOAT16, INT16, UINT8

_NARROW_WEIGHTS = {FLOAT16: Arithmetic.HALF_WEIGHTS, BFLOAT16: Arithmetic.BFLOAT_WEIGHTS}


@dataclass(frozen=True)
class Launcher:
    commands: CpuCommands
    operands: Operands
    weights: PackedWeights

    def micro_for(self, left: Tensor, weights: Constant, inner: int, columns: int) -> Micro:
        """For a product of these operands, each tap of which has `inner` elements."""
        target = self.commands.target
        if left.dtype == UINT8:
            return LevelMicro.cheapest(target, byte_costs(weights, target, self.weights), inner, columns)
        floats = _NARROW_WEIGHTS[weights.narrow] if weights.narrow is not None else Arithmetic.FLOAT
        return Micro.choose(target, Arithmetic.WORDS if left.dtype == INT16 else floats, columns)

    def packed_panels(self, micro: Micro, weights: Constant, batch: Shape) -> View:
        """The starts, in the shape `batch`, of the packed matrices of `weights`: [batch, taps, inner, columns]."""
        packed = self.weights.panels(weights.unwidened or weights, micro)
        strides = tuple(stride * packed[0].size for stride in dense_strides(batch))
        return replace(constant_view(packed), shape=batch, strides=strides)

    def left_operand(self, tensor: Tensor, order: Order, inner: Dim, arithmetic: Arithmetic) -> View:
        """If the inner axis ends within a step, that step reads a few bytes too far."""
        view = self.operands.dense(tensor, order)
        if same(inner % arithmetic.step, 0):
            return view
        if view.buffer is None or view.buffer.external is not None or view.buffer.array is not None:
            view = self.operands.copy(tensor, order)
        assert view.buffer is not None
        view.buffer.overread = True
        return view


def unwidened(x: Tensor) -> Tensor:
    """The floats of 16 bits that `x` is a cast of, or else `x`. A kernel that reads them itself spares a copy."""
    return x.inputs[0] if isinstance(x, Apply) and x.op == "cast" and x.inputs[0].dtype in HALVES else x
