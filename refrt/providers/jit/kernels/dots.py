"""The core of a product with so few columns that its vectors are better laid along the inner axis."""

from dataclasses import dataclass

from refrt.providers.jit.codegen.builder import Function, Val, Variable
from refrt.providers.jit.codegen.target import Target
from refrt.providers.jit.commands import aligned_empty
from refrt.providers.jit.kernels.micro import Arithmetic, Micro
from refrt.providers.jit.kernels.rows import fold_lanes
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32


@dataclass(frozen=True)
class DotMicro(Micro):
    """A step is a whole vector of the inner axis. The one panel holds it for each column in turn."""

    columns: int

    @classmethod
    def find(cls, target: Target, inner: int, columns: int) -> "DotMicro | None":
        if inner % target.lanes or 4 * columns > target.lanes:
            return None
        return cls(Arithmetic.FLOAT, 1, 8 if columns == 1 else 4, target.lanes, columns)

    @property
    def step(self) -> int:
        return self.lanes

    @property
    def step_bytes(self) -> int:
        return self.columns * self.left_step_bytes

    @property
    def left_step_bytes(self) -> int:
        return 4 * self.lanes

    def pack(self, weights: Array) -> Array:
        steps = weights.reshape(len(weights), -1, self.lanes, self.columns).swapaxes(-1, -2)
        packed = aligned_empty(steps.shape, FLOAT32)
        packed[...] = steps
        return packed

    def _emit_tile(self, f: Function, rows: int) -> None:
        _, left, row_offsets, tap_offsets, taps, steps, panel, tile, tile_stride, resumes, _, _ = f.parameters
        lanes, zeros = self.lanes, f.constant(0, "float", self.lanes)
        sums = [[Variable(zeros) for _ in range(self.columns)] for _ in range(rows)]
        with f.loop(0, taps) as tap:
            window = left.at(f.load(tap_offsets.at(tap, "i64"), "i64"))
            starts = [window.at(f.load(row_offsets.at(row, "i64"), "i64")) for row in range(rows)]
            with f.loop(0, steps) as step:
                right = panel.at((tap * steps + step) * self.step_bytes)
                columns = [f.load(right.at(column * lanes, "float"), "float", lanes) for column in range(self.columns)]
                for start, row_sums in zip(starts, sums, strict=True):
                    values = f.load(start.at(step * lanes, "float"), "float", lanes)
                    for column, total in zip(columns, row_sums, strict=True):
                        total.set(f.math("fma", values, column, total.get()))
        for row, row_sums in enumerate(sums):
            place, line = tile.at(tile_stride * row, "float"), zeros
            for lane, total in enumerate(row_sums):
                line = f.value(
                    "float", lanes, f"insertelement {line}, {fold_lanes(total.get(), Val.__add__)}, i32 {lane}"
                )
            f.store(place, f.select(resumes, line + f.load(place, "float", lanes), line))
