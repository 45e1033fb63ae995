"""The register-tiled core of every matrix product and convolution, and the layout of the panels that it reads.

A panel is `vectors` vectors of columns wide, and holds them for one step along the inner axis after another.
"""

import enum
from dataclasses import dataclass

import numpy as np

from refrt.compiler.ir.sizes import Dim, ceil_div
from refrt.providers.jit.codegen.builder import KIND_BYTES, Function, Val, Variable
from refrt.providers.jit.codegen.compiler import Routine
from refrt.providers.jit.codegen.target import Target
from refrt.providers.jit.commands import aligned_empty
from refrt.providers.jit.kernels.frame import from_bfloat
from refrt.values.arrays import Array
from refrt.values.dtypes import DType


class Arithmetic(enum.Enum):
    """The types of the left operand, the panels and the sums. One step reads four bytes of the left operand."""

    FLOAT = ("float32", "float32", "float32")
    HALF_WEIGHTS = ("float32", "float16", "float32")
    BFLOAT_WEIGHTS = ("float32", "bfloat16", "float32")
    BYTES = ("uint8", "int8", "int32")
    WORDS = ("int16", "int16", "int32")

    def __init__(self, left: str, right: str, sums: str) -> None:
        self.left, self.right, self.sums = np.dtype(left), np.dtype(right), np.dtype(sums)
        self.step = 4 // self.left.itemsize
        """The elements of the inner axis in one step."""


@dataclass(frozen=True)
class Micro(Routine):
    """Adds up to `rows` rows of the left operand, times one panel, to a tile of sums.

    Each row is read from several taps: a convolution's window, or the one place where a matrix's row starts.
    """

    arithmetic: Arithmetic
    vectors: int
    rows: int
    lanes: int

    returns = "void"
    parameters = ("i64", "ptr", "ptr", "ptr", "i64", "i64", "ptr", "ptr", "i64", "i1", "ptr", "i64")

    @classmethod
    def choose(cls, target: Target, arithmetic: Arithmetic, columns: int | None) -> "Micro":
        """The widest tile that wastes few columns. None stands for a number that is not fixed."""
        widest = 4 if target.registers >= 32 else 2

        def cost(vectors: int) -> float:
            assert columns is not None
            return -(-columns // (vectors * target.lanes)) * vectors * (1 + 0.25 / vectors**2)

        vectors = widest if columns is None else min(range(widest, 0, -1), key=cost)
        return cls(arithmetic, vectors, 6 if vectors == widest else 8, target.lanes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def step(self) -> int:
        """The elements of the inner axis in one step."""
        return self.arithmetic.step

    @property
    def step_bytes(self) -> int:
        """The bytes of a panel that one step reads."""
        return self.width * self.arithmetic.step * self.arithmetic.right.itemsize

    @property
    def left_step_bytes(self) -> int:
        """How far a step moves along the left operand."""
        return 4

    @property
    def step_cost(self) -> int:
        """The time of a step, as a multiple of that of one in floats."""
        return 1

    @property
    def grain(self) -> int:
        """Each call takes a multiple of so many steps."""
        return 1

    @property
    def outline(self) -> "Micro":
        """One for which a caller has the same code, so that callers are compiled less often."""
        return self

    @property
    def sum_kind(self) -> str:
        return "float" if self.arithmetic.sums.kind == "f" else "i32"

    def panel_count(self, columns: Dim) -> Dim:
        return ceil_div(columns, self.width)

    def pack(self, weights: Array) -> Array:
        return self.arranged(weights, self.arithmetic.right)

    def arranged(self, weights: Array, dtype: DType) -> Array:
        """From [batch, taps, inner, columns] to [batch, panels, taps, steps, width, step], filled up with zeros."""
        batch, taps, inner, columns = weights.shape
        step, panels = self.arithmetic.step, -(-columns // self.width)
        if inner % step:
            weights = np.pad(weights, [(0, 0), (0, 0), (0, -inner % step), (0, 0)])
        steps = weights.reshape(batch, taps, -1, step, columns).swapaxes(-1, -2)
        packed = aligned_empty((batch, panels, *steps.shape[1:3], self.width, step), dtype)
        packed[:, -1] = 0
        for panel in range(panels):
            part = steps[..., panel * self.width : (panel + 1) * self.width, :]
            packed[:, panel, :, :, : part.shape[-2]] = part
        return packed

    def even_offsets(self, pitch: Val) -> Val:
        """The table of offsets for rows of float32 that lie `pitch` elements apart."""
        offsets = pitch.f.stack("i64", self.rows)
        for row in range(self.rows):
            pitch.f.store(offsets.at(row, "i64"), pitch * (4 * row))
        return offsets

    def emit(self, f: Function) -> None:
        for rows in range(self.rows, 0, -1):
            with f.when(f.parameters[0].equals(rows)):
                self._emit_tile(f, rows)
                f.finish()
        f.finish()

    def _emit_tile(self, f: Function, rows: int) -> None:
        _, left, row_offsets, tap_offsets, taps, steps, panel, tile, tile_stride, resumes, ahead, pace = f.parameters
        places = [
            [tile.at(tile_stride * row + vector * self.lanes, self.sum_kind) for vector in range(self.vectors)]
            for row in range(rows)
        ]
        sums = [[Variable(f.constant(0, self.sum_kind, self.lanes)) for _ in row] for row in places]
        cells = [cell for row in zip(places, sums, strict=True) for cell in zip(*row, strict=True)]
        right, coming = Variable(panel), Variable(ahead)
        with f.loop(0, taps) as tap:
            window = left.at(f.load(tap_offsets.at(tap, "i64"), "i64"))
            starts = [window.at(f.load(row_offsets.at(row, "i64"), "i64")) for row in range(rows)]
            with f.loop(0, steps) as step:
                columns = [self._columns(right.get(), vector) for vector in range(self.vectors)]
                f.prefetch(coming.get(), level=2)
                for start, row_sums in zip(starts, sums, strict=True):
                    element = f.spread(f.load(start.at(step, "i32"), self.sum_kind), self.lanes)
                    for column, total in zip(columns, row_sums, strict=True):
                        total.set(self._multiply_add(element, column, total.get()))
                right.set(right.get().at(self.step_bytes))
                coming.set(coming.get().at(pace))
        with f.when(resumes):  # Only now, so that no product is rounded against the sums of earlier passes.
            for place, total in cells:
                total.set(total.get() + f.load(place, self.sum_kind, self.lanes))
        for place, total in cells:
            f.store(place, total.get())

    def _columns(self, right: Val, vector: int) -> Val:
        kind = {Arithmetic.HALF_WEIGHTS: "half", Arithmetic.BFLOAT_WEIGHTS: "i16"}.get(self.arithmetic, self.sum_kind)
        columns = right.f.load(right.at(vector * self.lanes * KIND_BYTES[kind]), kind, self.lanes)
        if kind == "i16":
            return from_bfloat(columns)
        return columns.convert("fpext", "float") if kind == "half" else columns

    def _multiply_add(self, left: Val, right: Val, total: Val) -> Val:
        f, lanes = left.f, self.lanes
        if self.sum_kind == "float":
            return f.math("fma", left, right, total)
        if self.arithmetic is Arithmetic.BYTES:
            return add_byte_products(total, *(operand.reinterpret("i8", 4 * lanes) for operand in (left, right)))
        return total + word_products(*(operand.reinterpret("i16", 2 * lanes) for operand in (left, right)))


def add_byte_products(total: Val, unsigned: Val, signed: Val) -> Val:
    """For x86. Four products join each 32-bit total, or two each 16-bit one. Without VNNI, a pair may saturate."""
    f, width = total.f, 8 * signed.lanes
    if total.kind == "i32" and f.target.byte_dot:
        return f.call(f"llvm.x86.avx512.vpdpbusd.{width}", "i32", total.lanes, total, unsigned, signed)
    name = "llvm.x86.avx512.pmaddubs.w.512" if width == 512 else "llvm.x86.avx2.pmadd.ub.sw"
    pairs = f.call(name, "i16", signed.lanes // 2, unsigned, signed)
    return total + (pairs if total.kind == "i16" else word_products(pairs, f.constant(1, "i16", pairs.lanes)))


def word_products(a: Val, b: Val) -> Val:
    """The 32-bit sums of pairs of products of 16-bit integers."""
    f = a.f
    if f.target.is_x86:
        name = "llvm.x86.avx512.pmaddw.d.512" if a.lanes == 32 else "llvm.x86.avx2.pmadd.wd"
        return f.call(name, "i32", a.lanes // 2, a, b)
    products = a.convert("sext", "i32") * b.convert("sext", "i32")
    return f.shuffle(products, range(0, a.lanes, 2)) + f.shuffle(products, range(1, a.lanes, 2))


def call_micro(
    micro: Val,
    *,
    rows: Val,
    left: Val,
    row_offsets: Val,
    tap_offsets: Val,
    taps: Val,
    steps: Val,
    panel: Val,
    tile: Val,
    tile_stride: Val,
    resumes: Val,
    ahead: Val,
    pace: Val,
) -> None:
    """Offsets are tables of bytes from `left`. `resumes` adds to the tile instead of setting it.

    Meanwhile, memory from `ahead` on is fetched into the cache, `pace` bytes further at each step.
    """
    arguments = (rows, left, row_offsets, tap_offsets, taps, steps, panel, tile, tile_stride, resumes, ahead, pace)
    micro.f.call(micro, "void", 0, *arguments)
