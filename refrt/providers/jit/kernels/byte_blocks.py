"""A product with weights in blocks, whose left side is rounded to bytes so that byte dot products do the work.

Each row of the left side is cut into *parts*, which are blocks or pieces of one. A part becomes a *record*: its levels
from -127 to 127, its scale, and what its sums start from. Records lie as [tile of rows, part, row].

In a panel, a block is a scale for each column, then their zero points if the model has any, and then 32-bit words of
codes as the model has them, one for each column. Masking a word's bytes gives four codes that lie some way apart, and a
record has its levels in that order.
"""

import math
from dataclasses import dataclass

import numpy as np

from refrt.compiler.ir.sizes import product
from refrt.compiler.ir.views import View, coalesce
from refrt.providers.jit.codegen.builder import Function, Val, Variable, type_name
from refrt.providers.jit.codegen.target import Target
from refrt.providers.jit.commands import ALIGNMENT, CpuCommands, aligned_empty
from refrt.providers.jit.kernels.evaluation import convert
from refrt.providers.jit.kernels.frame import Access, Cursor, Frame, Kernel, Lanes, Status, describe_views, divide_work
from refrt.providers.jit.kernels.micro import Arithmetic, Micro, add_byte_products, word_products
from refrt.providers.jit.kernels.rows import fold_lanes
from refrt.values.arrays import Array
from refrt.values.dtypes import UINT8

_ORIGIN, _ORIGIN_BITS = 1.5 * 2**23, 0x4B400000
"""Up to 2**22 from this float, adding to it and adding to its bits are the same. That spares the conversions."""
LARGEST_SCALE = 2.0**100
"""Of the weights. Times the origin it is still finite."""
_LEAST_PEAK = 2.0**-119  # The scale of a part stays a normal number.
_INFINITY_BITS = 0x7F800000
_LOOK_AHEAD = 2048


def _bits_of(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def _load_anew(pointer: Val, kind: str, lanes: int) -> Val:
    """The integer sums need the registers, and LLVM would rather spill those than load anything twice."""
    return pointer.f.value(kind, lanes, f"load volatile {type_name(kind, lanes)}, {pointer}, align 1")


@dataclass(frozen=True)
class Records:
    """The form of a left side."""

    size: int
    """The levels in each."""
    bits: int
    tile_rows: int
    has_zero_points: bool
    """If so, a record ends in minus the sum of its levels. Otherwise it ends in the very start of its sums."""

    @property
    def bytes(self) -> int:
        return self.size + 8

    @property
    def order(self) -> list[int]:
        fields = 8 // self.bits
        return np.arange(self.size).reshape(-1, 4, fields).swapaxes(1, 2).ravel().tolist()


@dataclass(frozen=True)
class Quantize(Kernel):
    """Writes the records of a left side."""

    records: Records
    dtype: str
    row_rank: int

    def run_task(self, frame: Frame) -> None:
        f, records = frame.f, self.records
        per_task, rows, parts = frame.integers(3)
        out, row_sizes = frame.pointer(), frame.integers(self.row_rank)
        cursors = frame.cursors([Access(self.dtype, Lanes.DENSE)], self.row_rank + 1)
        with frame.walk(cursors, *frame.share(frame.task, per_task, rows), row_sizes) as (row, (source,)):
            within = row % records.tile_rows
            first = (row - within) * parts + within
            with f.loop(0, parts) as part:
                x = convert(source.moved(part * records.size).load(lanes=records.size), self.dtype, "float32")
                self._write(frame, x, out.at((first + part * records.tile_rows) * records.bytes))

    def _write(self, frame: Frame, x: Val, record: Val) -> None:
        """A NaN becomes the scale, and so reaches every sum. So does an infinity, with the others as level 0."""
        f, size = frame.f, self.records.size
        magnitudes = abs(x).convert("bitcast", "i32")  # As integers, a NaN is the largest.
        top = fold_lanes(magnitudes, lambda a, b: f.math("smax", a, b))
        peak = f.at_least(top, _bits_of(_LEAST_PEAK)).convert("bitcast", "float")
        rounded = Variable(f.math("fma", x, 127 / peak, _ORIGIN))
        with f.when(top.equals(_INFINITY_BITS)):
            infinite = magnitudes.equals(_INFINITY_BITS)
            rounded.set(f.select(infinite, f.math("copysign", 1, x), 0) + _ORIGIN)
            frame.report(fold_lanes(infinite.convert("zext", "i32"), Val.__add__) > 1, Status.UNUSUAL)
        levels = rounded.get().convert("bitcast", "i32") - _ORIGIN_BITS
        total = fold_lanes(levels, Val.__add__)
        start = -total if self.records.has_zero_points else _ORIGIN_BITS - (total << self.records.bits - 1)
        f.store(record, f.shuffle(levels.convert("trunc", "i8"), self.records.order))
        f.store(record.at(size), peak * (1 / 127))
        f.store(record.at(size + 4), start)


def launch_quantize(commands: CpuCommands, records: Records, left: View, out: View) -> None:
    """`left` is dense along its last axis, which has a whole number of parts."""
    (left,) = coalesce([left], 0, left.rank - 1)
    *row_sizes, inner = left.shape
    rows = product(row_sizes)
    tasks, per_task = divide_work(rows, 2 * inner, commands.threads)
    arguments = [per_task, rows, inner // records.size, out, *row_sizes, *describe_views([left])]
    commands.launch(Quantize(records, left.dtype.name, len(row_sizes)), tasks, arguments)


@dataclass(frozen=True)
class ByteMicro(Micro):
    """A step is a block. It reads only the first row's offset, and takes the tile to be `width` sums wide."""

    records: Records
    block_size: int
    scales: str
    """Their type in a panel."""

    @staticmethod
    def suits(target: Target, bits: int) -> bool:
        """Without VNNI, pairs of products are summed in 16 bits, which codes of 8 bits would overflow."""
        return target.byte_dot or (target.is_x86 and bits < 8)

    @classmethod
    def of(cls, target: Target, bits: int, block_size: int, scales: str, has_zero_points: bool) -> "ByteMicro":
        vectors, rows = (3, 8) if target.registers >= 32 else (2, 5)
        # The sums of a part must stay near the origin, and without VNNI a quarter of them must fit 16 bits.
        records = Records(min(block_size, 128 if target.byte_dot else 32), bits, rows, has_zero_points)
        return cls(Arithmetic.FLOAT, vectors, rows, target.lanes, records, block_size, scales)

    @property
    def _layout(self) -> np.dtype[np.void]:
        words = self.block_size * self.records.bits // 32
        zeros = self.width * self.records.has_zero_points
        return np.dtype(
            [("scales", self.scales, self.width), ("zeros", "u1", zeros), ("words", "u4", (words, self.width))]
        )

    @property
    def step_bytes(self) -> int:
        return self._layout.itemsize

    @property
    def left_step_bytes(self) -> int:
        return self.block_size // self.records.size * self.rows * self.records.bytes

    @property
    def step_cost(self) -> int:
        return self.block_size // 2

    def pack_blocks(self, codes: Array, scales: Array, zero_points: Array) -> Array:
        """From bytes of codes, [columns, blocks, bytes], and two [columns, blocks], to [panels, blocks, bytes]."""
        columns, blocks, _ = codes.shape
        packed = aligned_empty((math.ceil(columns / self.width), blocks, self.step_bytes), UINT8)
        packed[-1] = 0
        # Without its last two bits, a scale times the origin is exact.
        exact = (np.ascontiguousarray(scales).view(np.int32) & -4).view(np.float32)
        fields = {"scales": exact, "zeros": zero_points, "words": np.ascontiguousarray(codes).view(np.uint32)}
        whole, rest = divmod(columns, self.width)
        for name, source in fields.items():
            if name != "zeros" or self.records.has_zero_points:
                by_column = np.moveaxis(packed.view(self._layout)[..., 0][name], -1, 1)
                by_column[:whole] = source[: columns - rest].reshape(by_column[:whole].shape)
                by_column[-1, :rest] = source[columns - rest :]
        return packed

    def _emit_tile(self, f: Function, rows: int) -> None:
        _, left, row_offsets, _, _, steps, panel, tile, _, resumes, ahead, pace = f.parameters
        records, columns = self.records, range(0, self.width, self.lanes)
        places = [[tile.at(row * self.width + column, "float") for column in columns] for row in range(rows)]
        with f.when(~resumes):
            for place in (place for row in places for place in row):
                f.store(place, f.constant(0, "float", self.lanes))
        first = left.at(f.load(row_offsets, "i64"))
        parts, words = self.block_size // records.size, records.size * records.bits // 32
        with f.loop(0, steps) as step, f.loop(0, parts) as part:
            block = panel.at(step * self.step_bytes)
            here = first.at((step * parts + part) * (self.rows * records.bytes))
            starts = [here.at(row * records.bytes) for row in range(rows)]
            lines = block.at(part * (4 * words * self.width) + self._offset("words"))
            f.prefetch(block.at(_LOOK_AHEAD), level=1)
            if rows == self.rows:
                with f.loop(0, pace, ALIGNMENT) as distance:
                    f.prefetch(ahead.at(step * pace + distance), level=2)
            sums = self._sums(block, lines, starts, words)
            for column, column_sums, column_places in zip(
                columns, zip(*sums, strict=True), zip(*places, strict=True), strict=True
            ):
                stored = Cursor(Access(self.scales, Lanes.DENSE), block, (), f.constant(column)).load()
                scale = convert(stored, self.scales, "float32")
                for start, total, place in zip(starts, column_sums, column_places, strict=True):
                    scaled = f.math("fma", total.convert("bitcast", "float"), scale, scale * -_ORIGIN)
                    row_scale = f.load(start.at(records.size), "float")
                    f.store(place, f.math("fma", scaled, row_scale, _load_anew(place, "float", self.lanes)))

    def _offset(self, field: str) -> int:
        assert self._layout.fields is not None
        return self._layout.fields[field][1]

    def _sums(self, block: Val, lines: Val, starts: list[Val], words: int) -> list[list[Val]]:
        """For each row, the origin's bits plus the levels of one part times its centred codes."""
        f, lanes, bits = block.f, self.lanes, self.records.bits
        columns, in_pairs = range(0, self.width, lanes), not f.target.byte_dot
        sums = [
            [Variable(f.constant(0, "i16", 2 * lanes) if in_pairs else self._start(block, start, c)) for c in columns]
            for start in starts
        ]
        with f.loop(0, words) as word:
            line = lines.at(word * (4 * self.width))
            for distance in range(0, 4 * self.width, ALIGNMENT):
                f.prefetch(line.at(_LOOK_AHEAD + distance), level=1)
            for field, shift in enumerate(range(0, 8, bits)):
                packed = [_load_anew(line.at(column, "i32"), "i8", 4 * lanes) for column in columns]
                codes = [f.binary("lshr", vector, shift) & (1 << bits) - 1 for vector in packed]
                for start, row_sums in zip(starts, sums, strict=True):
                    four = f.load(start.at(word * (8 // bits) + field, "i32"), "i32")
                    levels = f.spread(four, lanes).reinterpret("i8", 4 * lanes)
                    for vector, total in zip(codes, row_sums, strict=True):
                        total.set(add_byte_products(total.get(), vector, levels))
        if not in_pairs:
            return [[total.get() for total in row] for row in sums]
        ones = f.constant(1, "i16", 2 * lanes)
        return [
            [
                word_products(total.get(), ones) + self._start(block, start, c)
                for c, total in zip(columns, row, strict=True)
            ]
            for start, row in zip(starts, sums, strict=True)
        ]

    def _start(self, block: Val, record: Val, column: int) -> Val:
        """The origin's bits, less the zero points times the sum of the levels."""
        f, lanes = block.f, self.lanes
        start = f.spread(f.load(record.at(self.records.size + 4), "i32"), lanes)
        if not self.records.has_zero_points:
            return start
        zeros = f.load(block.at(self._offset("zeros") + column), "i8", lanes).convert("zext", "i32")
        return word_products(*(vector.reinterpret("i16", 2 * lanes) for vector in (zeros, start))) + _ORIGIN_BITS
