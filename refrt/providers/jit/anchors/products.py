"""Products with constant matrices."""

import math

from refrt.compiler.ir.anchors import WeightProduct
from refrt.compiler.ir.formula import Sink
from refrt.compiler.ir.tensors import Tensor
from refrt.compiler.weights import Weights
from refrt.providers.jit.anchors.integers import IntegerOperands
from refrt.providers.jit.anchors.launcher import Launcher
from refrt.providers.jit.codegen.target import Target
from refrt.providers.jit.kernels.product import launch_product


def expand(product: WeightProduct, target: Target, weights: Weights) -> Tensor:
    if product.dtype.kind == "f":
        return product
    operands = IntegerOperands(product.left, product.zero_point, product.right, target, weights)
    return operands.corrected(WeightProduct(operands.left, product.right), (0,), [-1])


def launch_with_weights(product: WeightProduct, launcher: Launcher, sink: Sink) -> None:
    left, (*batch, inner, columns) = product.left, product.right.sizes
    micro = launcher.micro_for(left, product.right, inner, columns)
    weights = product.right.with_sizes([math.prod(batch), 1, inner, columns])
    batch_rank = product.rank - 2 if batch else 0
    panels = launcher.packed_panels(micro, weights, tuple(batch)).broadcast(product.shape[:batch_rank])
    rows = launcher.left_operand(left, range(left.rank), inner, micro.arithmetic)
    launch_product(launcher.commands, micro, rows.broadcast((*product.shape[:-1], inner)), panels, sink, batch_rank)
