"""Depthwise convolution and pooling in two dimensions, with the channels along the lanes."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from refrt.compiler.ir.formula import Formula, Sink, identity_of, varying
from refrt.compiler.ir.sizes import ceil_div
from refrt.compiler.ir.views import View
from refrt.ops.windows import Window
from refrt.providers.jit.codegen.builder import Function, Val, Variable
from refrt.providers.jit.commands import CpuCommands
from refrt.providers.jit.kernels.evaluation import Epilogue, apply, convert
from refrt.providers.jit.kernels.frame import KINDS, Access, Cursor, Frame, Kernel, describe_views, divide_work

_TILE_WIDTH = 7  # It divides the sizes that image models have.
_MAX_UNROLLED_ROWS, _MAX_UNROLLED_COLUMNS = 3, 7


class _Axis(NamedTuple):
    """A window along one axis, and how many outputs along it share their loads."""

    kernel: int
    stride: int
    dilation: int
    tile: int
    unrolled: bool

    @contextlib.contextmanager
    def over_taps(self, f: Function) -> Iterator[Val]:
        """The first tap of those that `reads` covers."""
        if self.unrolled:
            yield f.constant(0)
        else:
            with f.loop(0, self.kernel) as tap:
                yield tap

    def reads(self) -> dict[int, list[tuple[int, int]]]:
        """For each offset in the image, the outputs that read it, each with its tap."""
        reads: dict[int, list[tuple[int, int]]] = {}
        for output, tap in itertools.product(range(self.tile), range(self.kernel if self.unrolled else 1)):
            reads.setdefault(output * self.stride + tap * self.dilation, []).append((output, tap))
        return dict(sorted(reads.items()))


@dataclass(frozen=True)
class Sliding(Kernel):
    """The operands are the image, [batch, height, width, channels], those of the formula, and the output.

    A tap outside the image reads a pixel of padding values instead.
    """

    reduction: str
    weighted: bool
    sums: str
    rows: _Axis
    columns: _Axis
    formula: Formula
    accesses: tuple[Access, ...]
    varies: tuple[bool, ...]
    ragged: bool

    def run_task(self, frame: Frame) -> None:
        f, kind, lanes = frame.f, KINDS[self.sums], frame.f.target.lanes
        per_task, bands, bands_an_image, height, width, channels, out_height, out_width, top, left = frame.integers(10)
        padding, weights = frame.pointer(), frame.pointer()
        cursors = frame.cursors(self.accesses, 4)
        results = f.stack(kind, self.rows.tile * _TILE_WIDTH * lanes)
        with f.loop(*frame.share(frame.task, per_task, bands)) as band, f.loop(0, out_width, _TILE_WIDTH) as x:
            y = band % bands_an_image * self.rows.tile
            image, *sink = (cursor.along(0, band // bands_an_image) for cursor in cursors)
            corner = y * self.rows.stride - top, x * self.columns.stride - left
            pixels = _Pixels(image, padding, corner, (height, width), (self.rows, self.columns))

            def compute(channel: Val, mask: Val | None) -> None:
                totals = self._sum_tile(pixels, weights.at(channel, kind), channels, channel, mask)
                for index, total in enumerate(totals):
                    f.store(results.at(index * lanes, kind), total.get())
                at_tile = [cursor.along(1, y).along(2, x).along(-1, channel) for cursor in sink]
                epilogue = Epilogue(frame, self.formula, self.varies, at_tile, mask)
                with (
                    f.loop(0, f.at_most(out_height - y, self.rows.tile)) as i,
                    f.loop(0, f.at_most(out_width - x, _TILE_WIDTH)) as j,
                ):
                    given = f.load(results.at((i * _TILE_WIDTH + j) * lanes, kind), kind, lanes)
                    epilogue.finish([cursor.along(1, i).along(2, j) for cursor in at_tile], given)

            frame.vectors(0, channels, compute, self.ragged)

    def _sum_tile(
        self, pixels: "_Pixels", weights: Val, channels: Val, channel: Val, mask: Val | None
    ) -> list[Variable]:
        f, kind, lanes = weights.f, KINDS[self.sums], weights.f.target.lanes
        start = f.constant(identity_of(self.reduction, self.sums), kind, lanes)
        totals = [Variable(start) for _ in range(self.rows.tile * _TILE_WIDTH)]
        with self.rows.over_taps(f) as row_tap, self.columns.over_taps(f) as column_tap:
            factors: dict[tuple[int, int], Val] = {}
            for (dy, down), (dx, across) in itertools.product(self.rows.reads().items(), self.columns.reads().items()):
                value = convert(pixels.load((row_tap, column_tap), (dy, dx), channel, mask), pixels.dtype, self.sums)
                for (i, a), (j, b) in itertools.product(down, across):
                    if self.weighted and (a, b) not in factors:
                        index = (row_tap + a) * self.columns.kernel + column_tap + b
                        factors[a, b] = f.load(weights.at(index * channels, kind), kind, lanes, mask)
                    self._accumulate(totals[i * _TILE_WIDTH + j], value, factors.get((a, b)))
        return totals

    def _accumulate(self, total: Variable, value: Val, factor: Val | None) -> None:
        if factor is None:
            total.set(apply("add" if self.reduction == "sum" else "max", self.sums, total.get(), value))
        elif self.sums == "float32":
            total.set(value.f.math("fma", value, factor, total.get()))
        else:
            total.set(total.get() + value * factor)


class _Pixels:
    """The pixels that one tile reads. For an unrolled window, their addresses are found once for all channels."""

    def __init__(
        self, image: Cursor, padding: Val, corner: Sequence[Val], sizes: Sequence[Val], axes: Sequence[_Axis]
    ) -> None:
        f = padding.f
        self.dtype = image.access.dtype
        self._image, self._padding, self._corner, self._sizes, self._axes = image, padding, corner, sizes, axes
        self._rows, self._columns = (list(axis.reads()) for axis in axes)
        self._table = None
        if all(axis.unrolled for axis in axes):
            count = -(-len(self._columns) // 4) * 4
            self._table, self._pitch = f.stack("ptr", len(self._rows) * count), count
            x = corner[1] + f.series([*self._columns, *[0] * (count - len(self._columns))], "i64")
            for index, dy in enumerate(self._rows):
                f.store(self._table.at(index * count, "ptr"), self._address(corner[0] + dy, x))

    def _address(self, y: Val, x: Val) -> Val:
        f, (height, width) = y.f, self._sizes
        inside = x.is_within(f.select(y.is_within(height), width, 0))
        return f.select(inside, self._image.along(1, y).along(2, x).pointer, self._padding)

    def load(self, taps: Sequence[Val], offsets: tuple[int, int], channel: Val, mask: Val | None) -> Val:
        f, kind = channel.f, self._image.kind
        if self._table is None:
            parts = zip(self._corner, taps, self._axes, offsets, strict=True)
            pixel = self._address(*(start + tap * axis.dilation + offset for start, tap, axis, offset in parts))
        else:
            index = self._rows.index(offsets[0]) * self._pitch + self._columns.index(offsets[1])
            pixel = f.value("ptr", 0, f"load volatile ptr, {self._table.at(index, 'ptr')}")  # Not kept in registers.
        return f.load(pixel.at(channel, kind), kind, f.target.lanes, mask)


def launch_sliding(
    commands: CpuCommands,
    image: View,
    windows: Sequence[Window],
    padding: View,
    sink: Sink,
    *,
    reduction: str,
    sums: str,
    weights: View | None,
) -> None:
    """`padding` is [channels], and `weights` is [height, width, channels] of the type `sums`."""
    down, across = windows
    batch, height, width, channels = image.shape
    views = [image, *sink.views]
    shallow = down.kernel <= _MAX_UNROLLED_ROWS
    roomy = commands.target.registers >= 32 and sums != "float64"
    two_lines = shallow and down.stride * down.dilation < down.kernel and roomy
    rows = _Axis(down.kernel, down.stride, down.dilation, 1 + two_lines, shallow)
    columns = _Axis(across.kernel, across.stride, across.dilation, _TILE_WIDTH, across.kernel <= _MAX_UNROLLED_COLUMNS)
    bands = ceil_div(down.count, rows.tile)
    cost = rows.tile * across.count * channels * (1 + down.kernel * across.kernel // 8)
    tasks, per_task = divide_work(batch * bands, cost, commands.threads)
    kernel = Sliding(
        reduction,
        weights is not None,
        sums,
        rows,
        columns,
        sink.formula,
        tuple(map(Access.of, views)),
        varying(sink.views, (1, 2)),
        not isinstance(channels, int) or channels % commands.target.lanes != 0,
    )
    sizes = [height, width, channels, down.count, across.count, down.begin, across.begin]
    commands.launch(
        kernel, tasks, [per_task, batch * bands, bands, *sizes, padding, weights or padding, *describe_views(views)]
    )
