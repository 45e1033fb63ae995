"""Products with constant matrices."""

import math

from refrt.compiler.ir.anchors import BlockProduct, WeightProduct
from refrt.compiler.ir.formula import Sink
from refrt.compiler.ir.tensors import Tensor
from refrt.compiler.ir.views import constant_view
from refrt.compiler.weights import Weights
from refrt.providers.jit.anchors.integers import IntegerOperands
from refrt.providers.jit.anchors.launcher import Launcher, arithmetic_for
from refrt.providers.jit.codegen.target import Target
from refrt.providers.jit.kernels.blockwise import BlockMicro
from refrt.providers.jit.kernels.micro import Micro
from refrt.providers.jit.kernels.product import launch_product


def expand(product: WeightProduct, target: Target, weights: Weights) -> Tensor:
    if product.dtype.kind == "f":
        return product
    operands = IntegerOperands(product.left, product.zero_point, product.right, target, weights)
    return operands.corrected(WeightProduct(operands.left, product.right), (0,), [-1])


def launch_with_weights(product: WeightProduct, launcher: Launcher, sink: Sink) -> None:
    left, (*batch, inner, columns) = product.left, product.right.sizes
    micro = Micro.choose(launcher.commands.target, arithmetic_for(left, product.right), columns)
    weights = product.right.with_sizes([math.prod(batch), 1, inner, columns])
    batch_rank = product.rank - 2 if batch else 0
    panels = launcher.packed_panels(micro, weights, tuple(batch)).broadcast(product.shape[:batch_rank])
    rows = launcher.left_operand(left, range(left.rank), inner, micro.arithmetic)
    launch_product(launcher.commands, micro, rows.broadcast((*product.shape[:-1], inner)), panels, sink, batch_rank)


def launch_with_blocks(product: BlockProduct, launcher: Launcher, sink: Sink) -> None:
    left, (columns, blocks, length) = product.left, product.codes.sizes
    micro = BlockMicro.of(launcher.commands.target, columns, product.bits, length * 8 // product.bits)
    packed = launcher.weights.prepared(
        product.codes,
        (micro, product.scales.key, product.zeros and product.zeros.key),
        lambda codes: micro.pack_blocks(codes, product.scales.load().reshape(columns, blocks), product.zero_points()),
    )
    first_block = launcher.operands.dense(left, range(left.rank)).sliced(left.rank - 1, 0, micro.block_size)
    taps = range(0, blocks * micro.block_size, micro.block_size)
    launch_product(launcher.commands, micro, first_block, constant_view(packed).permuted([]), sink, 0, taps)
