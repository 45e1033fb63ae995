"""The core of a product with weights of a few bits, which are quantized in blocks along the inner axis.

A block is one tap of the product. In a panel it is a float32 scale and a zero point byte for each column, followed by
16-bit words, each of which holds one column's codes for several steps.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from refrt.compiler.ir.sizes import Dim
from refrt.compiler.ir.views import View
from refrt.providers.jit.codegen.builder import Function, Val, Variable
from refrt.providers.jit.codegen.target import Target
from refrt.providers.jit.commands import CpuCommands, aligned_empty
from refrt.providers.jit.kernels.frame import Frame, Kernel, divide_work
from refrt.providers.jit.kernels.micro import Arithmetic, Micro
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32

WORD_BITS = 16
_HEAD_BYTES = 5
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_LOOK_AHEAD = 2048


@dataclass(frozen=True)
class BlockMicro(Micro):
    """It always takes whole blocks, so the driver's passes must not divide a tap."""

    bits: int
    block_size: int

    @classmethod
    def of(cls, target: Target, columns: int, bits: int, block_size: int) -> "BlockMicro":
        plain = Micro.choose(target, Arithmetic.FLOAT, columns)
        # Unpacking needs registers of its own, which leaves room for fewer rows.
        return cls(plain.arithmetic, plain.vectors, 4, plain.lanes, bits, block_size)

    @property
    def step_bytes(self) -> int:
        """Each step counts for its share of the block's scales and zero points."""
        return self.width * self.bits // 8 + -(-self.width * _HEAD_BYTES // self.block_size)

    def pack_blocks(self, codes: Array, scales: Array, zero_points: Array) -> Array:
        """From bytes of codes, [columns, blocks, bytes], and two [columns, blocks], to [panels, blocks, bytes]."""
        columns, blocks, _ = codes.shape
        packed = aligned_empty((-(-columns // self.width), blocks, self.step_bytes * self.block_size), codes.dtype)
        packed[-1] = 0
        for start, panel in zip(range(0, columns, self.width), packed, strict=True):
            chosen, count = slice(start, start + self.width), min(self.width, columns - start)
            words = np.ascontiguousarray(codes[chosen]).view(np.uint16).transpose(1, 2, 0)
            panel[:, : 4 * count].view(np.float32)[...] = scales[chosen].T
            panel[:, 4 * self.width : 4 * self.width + count] = zero_points[chosen].T
            room = panel[:, _HEAD_BYTES * self.width :][:, : 2 * words.shape[1] * self.width]
            room.view(np.uint16).reshape(blocks, -1, self.width)[..., :count] = words
        return packed

    def _emit_tile(self, f: Function, rows: int) -> None:
        _, left, row_offsets, tap_offsets, taps, _, panel, tile, tile_stride, resumes, _, _ = f.parameters
        columns = range(0, self.width, self.lanes)
        sums = f.stack("float", rows * self.width)  # Of this pass alone.
        places = [[sums.at(row * self.width + column, "float") for column in columns] for row in range(rows)]
        with f.loop(0, rows * self.width, self.lanes) as position:
            f.store(sums.at(position, "float"), f.constant(0, "float", self.lanes))
        with f.loop(0, taps) as tap:
            window = left.at(f.load(tap_offsets.at(tap, "i64"), "i64"))
            starts = [window.at(f.load(row_offsets.at(row, "i64"), "i64")) for row in range(rows)]
            block = panel.at(tap * (self.step_bytes * self.block_size))
            for row_places, row_sums in zip(places, self._block_sums(block, starts), strict=True):
                for column, place, total in zip(columns, row_places, row_sums, strict=True):
                    scale = f.load(block.at(column, "float"), "float", self.lanes)
                    f.store(place, f.math("fma", total.get(), scale, f.load(place, "float", self.lanes)))
        with f.loop(0, rows) as row:
            for column in columns:
                place = tile.at(tile_stride * row + column, "float")
                earlier = f.select(resumes, f.load(place, "float", self.lanes), 0)
                f.store(place, earlier + f.load(sums.at(row * self.width + column, "float"), "float", self.lanes))

    def _block_sums(self, block: Val, starts: list[Val]) -> list[list[Variable]]:
        """Each row times the block's codes less their zero points."""
        f = block.f
        sums = [[Variable(f.constant(0, "float", self.lanes)) for _ in range(self.vectors)] for _ in starts]
        for step, weights in self.centred_codes(block):
            for start, row_sums in zip(starts, sums, strict=True):
                element = f.load(start.at(step, "float"), "float")
                for weight, total in zip(weights, row_sums, strict=True):
                    total.set(f.math("fma", element, weight, total.get()))
        return sums

    def centred_codes(self, block: Val) -> Iterator[tuple[Val, list[Val]]]:
        """Emit a loop over the block's steps, and give each with its vectors of codes less their zero points.

        A code stays where it is in its word, and gets the exponent under which its lowest bit counts 1. That float is
        a power of two plus the code, so one subtraction centres it exactly.
        """
        f, columns = block.f, range(0, self.width, self.lanes)
        shifts = range(0, WORD_BITS, self.bits)
        zero_points = [
            f.load(block.at(4 * self.width + column), "i8", self.lanes).convert("uitofp", "float") for column in columns
        ]
        with f.loop(0, self.block_size // len(shifts)) as number:
            line = block.at((number * 2 + _HEAD_BYTES) * self.width)
            for part in range(0, 2 * self.width, 64):
                f.prefetch(line.at(_LOOK_AHEAD + part), level=1)
            words = [f.load(line.at(column, "i16"), "i16", self.lanes).convert("zext", "i32") for column in columns]
            for step, shift in enumerate(shifts):
                power = _MANTISSA_BITS - shift
                mask, exponent = (1 << self.bits) - 1 << shift, _EXPONENT_BIAS + power << _MANTISSA_BITS
                weights = [
                    (word & mask | exponent).convert("bitcast", "float") - (zero_point + 2.0**power)
                    for word, zero_point in zip(words, zero_points, strict=True)
                ]
                yield number * len(shifts) + step, weights


@dataclass(frozen=True)
class Unpack(Kernel):
    """Writes the blocks of a panel as the floats that a plain product reads."""

    micro: BlockMicro

    def run_task(self, frame: Frame) -> None:
        f, micro = frame.f, self.micro
        (per_task, blocks), source, target = frame.integers(2), frame.pointer(), frame.pointer()
        columns = range(0, micro.width, micro.lanes)
        with f.loop(*frame.share(frame.task, per_task, blocks)) as number:
            block = source.at(number * (micro.step_bytes * micro.block_size))
            scales = [f.load(block.at(column, "float"), "float", micro.lanes) for column in columns]
            for step, codes in micro.centred_codes(block):
                line = target.at((number * micro.block_size + step) * micro.width, "float")
                for column, code, scale in zip(columns, codes, scales, strict=True):
                    f.store(line.at(column, "float"), code * scale)


def unpacked(commands: CpuCommands, micro: BlockMicro, panels: View, blocks: Dim, times: Dim) -> View:
    """The start of the panels as floats, which are written in each run. `times` is 1, or 0 to write nothing."""
    floats = commands.allocate(FLOAT32, (times * blocks, micro.block_size * micro.width))
    tasks, per_task = divide_work(blocks, micro.block_size * micro.width, commands.threads)
    commands.launch(Unpack(micro), times * tasks, [per_task, blocks, panels, floats])
    return floats.permuted([])
