"""Products with weights of a few bits: in floats, or in bytes where the model allows that and the CPU gains by it."""

from dataclasses import replace

import numpy as np

from refrt.compiler.ir.anchors import BlockProduct
from refrt.compiler.ir.formula import Sink
from refrt.compiler.ir.sizes import product, round_up, same, smaller
from refrt.compiler.ir.tensors import Anchor, Tensor
from refrt.compiler.ir.views import View, constant_view, dense_strides
from refrt.compiler.weights import Weights
from refrt.providers.jit.anchors.launcher import Launcher, unwidened
from refrt.providers.jit.codegen.target import Target
from refrt.providers.jit.kernels.blockwise import BlockMicro, unpacked
from refrt.providers.jit.kernels.byte_blocks import LARGEST_SCALE, ByteMicro, Records, launch_quantize
from refrt.providers.jit.kernels.micro import Arithmetic, Micro
from refrt.providers.jit.kernels.product import launch_product
from refrt.values.arrays import Array
from refrt.values.dtypes import BFLOAT16, FLOAT16, FLOAT32

_MANY_ROWS = 24
_MOST_UNPACKED = 1 << 22  # In weights. More would not stay in the cache.


class QuantizedRows(Anchor):
    """The records of a left side, as 32-bit words. It only feeds products, so its sink has no formula."""

    def __init__(self, left: Tensor, records: Records) -> None:
        *rows, inner = left.shape
        words = inner // records.size * records.bytes // 4
        super().__init__((round_up(product(rows), records.tile_rows), words), FLOAT32, [left])
        self.records = records


class ByteProduct(Anchor):
    def __init__(self, plain: BlockProduct, rows: QuantizedRows, micro: ByteMicro) -> None:
        super().__init__(plain.shape, plain.dtype, [rows])
        self.plain, self.micro = plain, micro


class ByteExpansion:
    """For one trace. Products that share their left side, as queries, keys and values do, share its records."""

    def __init__(self, target: Target, weights: Weights) -> None:
        self._target, self._weights = target, weights
        self._rows: dict[tuple[Tensor, Records], QuantizedRows] = {}

    def expand(self, plain: BlockProduct) -> Tensor:
        if not (plain.may_round_left and ByteMicro.suits(self._target, plain.bits)):
            return plain
        scales = self._weights.fact(plain.scales, "narrowest type", _narrowest_type).item()
        if not scales:
            return plain
        micro = ByteMicro.of(self._target, plain.bits, plain.block_size, scales, plain.zeros is not None)
        key = unwidened(plain.left), micro.records
        return ByteProduct(plain, self._rows.setdefault(key, QuantizedRows(*key)), micro)


def _narrowest_type(scales: Array) -> Array:
    """The name of a type that holds them all exactly, or "" if one is too large or no number.

    A model that was trained in 16 bits often has such scales, and a decoding step is then a tenth less to read.
    """
    if not abs(scales).max() <= LARGEST_SCALE:
        return np.array("")
    return np.array(next((t for t in (BFLOAT16, FLOAT16) if (scales.astype(t) == scales).all()), FLOAT32).name)


def launch_rows(rows: QuantizedRows, launcher: Launcher, sink: Sink) -> None:
    (left,) = rows.inputs
    launch_quantize(launcher.commands, rows.records, launcher.operands.dense(left, range(left.rank)), sink.out)


def launch_in_bytes(product: ByteProduct, launcher: Launcher, sink: Sink) -> None:
    plain, records = product.plain, launcher.operands.view(product.inputs[0])
    rows = plain.shape[:-1]
    left = replace(records, shape=(*rows, plain.codes.sizes[1]), strides=dense_strides((*rows, records.shape[1])))
    launch_product(launcher.commands, product.micro, left, _panels(plain, product.micro, launcher), sink, 0)


def launch_in_floats(anchor: BlockProduct, launcher: Launcher, sink: Sink) -> None:
    """A few rows unpack the weights in registers. Many rows share floats that are unpacked first, if those are few.

    Both ways are scheduled, and the sizes give one of them no task, so that a new number of rows compiles nothing.
    """
    commands, (columns, blocks, _) = launcher.commands, anchor.codes.sizes
    micro = BlockMicro.of(commands.target, columns, anchor.bits, anchor.block_size)
    left, panels = launcher.operands.dense(anchor.left, range(anchor.left.rank)), _panels(anchor, micro, launcher)
    inner = blocks * micro.block_size
    many = smaller(product(left.shape[:-1]) // _MANY_ROWS, 1) if columns * inner <= _MOST_UNPACKED else 0
    if not same(many, 0):
        floats = unpacked(commands, micro, panels, micro.panel_count(columns) * blocks, many)
        launch_product(
            commands, Micro.choose(commands.target, Arithmetic.FLOAT, columns), left, floats, sink, 0, times=many
        )
    if not same(many, 1):
        first_block, taps = left.sliced(left.rank - 1, 0, micro.block_size), range(0, inner, micro.block_size)
        launch_product(commands, micro, first_block, panels, sink, 0, taps, 1 - many)


def _panels(product: BlockProduct, micro: BlockMicro | ByteMicro, launcher: Launcher) -> View:
    packed = launcher.weights.prepared(
        product.codes,
        (micro, product.scales.key, product.zeros and product.zeros.key),
        lambda codes: micro.pack_blocks(codes, product.scales.load().reshape(codes.shape[:2]), product.zero_points()),
    )
    return constant_view(packed).permuted([])
