"""Winograd's 3x3 convolution: tiles of the image are transformed, multiplied point by point, and transformed back.

Tiles of 4x4 outputs need a quarter of the multiplications and four times the weights; tiles of 2x2 need 4/9 and 16/9.

The transforms mix all pixels of a tile's patch, so the rounding error of the largest reaches every output of the tile.
A tile whose pixels are uneven, as beside a no-data value or a region of zeros, is therefore convolved directly.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from refrt.compiler.ir.formula import Formula, Sink
from refrt.compiler.ir.sizes import Dim, ceil_div, larger, pinned, smaller
from refrt.compiler.ir.views import View, constant_view
from refrt.ops.windows import Window
from refrt.providers.jit.codegen.builder import Function, Operand, Val, Variable
from refrt.providers.jit.commands import CpuCommands, aligned_empty
from refrt.providers.jit.kernels.evaluation import evaluate
from refrt.providers.jit.kernels.frame import Access, Frame, Kernel, describe_views, divide_work
from refrt.providers.jit.kernels.micro import Micro, call_micro
from refrt.providers.jit.kernels.product import launch_product
from refrt.providers.jit.kernels.rows import fold_lanes
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32, UINT8

_WIDEST_RANGE = 10  # Between the sizes of a patch's pixels.
_FULL_GAIN = 2.0**23  # With it, float32 holds the squares of values from 1e-29 to 1e12.
# With these bounds and finite levels, the transforms and sums cannot overflow.
_LARGEST_FILTER, _LEAST_SHARE = 1e9, 2.0**-20
_TAPS = 9

_BAND_TILES = 24
_CACHED_BYTES = 4 << 20

# Tiles of 2x2 interpolate at 0, ±1 and infinity, and those of 4x4 at 0, ±_NEAR, ±_FAR and infinity.
_NEAR, _FAR = 0.625, 1.5  # Their largest errors are a fraction of those with the usual 1 and 2.


def _filter_transform(*points: float) -> list[list[float]]:
    rows = [[p**power / math.prod(p - q for q in points if q != p) for power in range(3)] for p in points]
    return [*rows, [0, 0, 1]]


_FILTER = {2: _filter_transform(0, 1, -1), 4: _filter_transform(0, _NEAR, -_NEAR, _FAR, -_FAR)}


def channel_gains(weights: Array) -> Array:
    """How much each channel counts for in a pixel's level, which goes by its largest share of any filter.

    It is empty if the filters must not be transformed: they are huge, or one ignores most of the channels that others
    read, so that a level would not tell what that filter sees.
    """
    taps = weights.reshape(*weights.shape[:2], _TAPS)
    energies = np.einsum("mct,mct->mc", taps, taps)
    totals, read = energies.sum(1, keepdims=True), np.count_nonzero(energies, axis=1)
    shares = (energies / np.where(totals, totals, 1)).max(0)
    if not totals.max() <= _LARGEST_FILTER**2 or (2 * read[read > 0] < np.count_nonzero(shares)).any():
        return np.empty(0, np.float32)
    gains: Array = np.maximum(np.sqrt(shares), _LEAST_SHARE, dtype=np.float32) * _FULL_GAIN
    return gains


def pack_filters(weights: Array, tile: int, micro: Micro) -> Array:
    """From [filters, channels, 3, 3] to [matrices, panels, channels * width]: the points, and then the plain taps."""
    both_ways = np.vstack([np.kron(_FILTER[tile], _FILTER[tile]), np.eye(_TAPS)]).astype(np.float32)
    filters, channels = weights.shape[:2]
    starts = range(0, filters, micro.width)
    packed = aligned_empty((len(both_ways), len(starts), channels * micro.width), FLOAT32)
    for panel, start in enumerate(starts):
        chosen = weights[start : start + micro.width].reshape(-1, channels, _TAPS)
        taps = np.zeros((_TAPS, channels, micro.width), np.float32)
        taps[..., : len(chosen)] = chosen.T
        np.matmul(both_ways, taps.reshape(_TAPS, -1), out=packed[:, panel])
    return packed


def _forward(d: Sequence[Val]) -> list[Val]:
    if len(d) == 4:
        return [d[2] - d[0], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    fma = functools.partial(d[0].f.math, "fma")
    first, last = (fma(d[i], (_NEAR * _FAR) ** 2, fma(d[i + 2], -(_NEAR**2) - _FAR**2, d[i + 4])) for i in (0, 1))
    inner = []
    for point, other in ((_NEAR, _FAR), (_FAR, _NEAR)):
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        inner += [fma(odd, point, even), fma(odd, -point, even)]
    return [first, *inner, last]


def _backward(m: Sequence[Val]) -> list[Val]:
    plus, minus = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + plus, minus + m[3]]
    fma = functools.partial(m[0].f.math, "fma")
    far_plus, far_minus = m[3] + m[4], m[3] - m[4]
    return [
        m[0] + plus + far_plus,
        fma(far_minus, _FAR, minus * _NEAR),
        fma(far_plus, _FAR**2, plus * _NEAR**2),
        fma(far_minus, _FAR**3, fma(minus, _NEAR**3, m[5])),
    ]


def _tiles_of_task(frame: Frame) -> tuple[Val, Val, Val]:
    """Its first tile, its end, and what takes a tile to its row among the points. A band uses its thread's rows."""
    per_task, tiles, banded = frame.integers(3)
    first, end = frame.share(frame.task, per_task, tiles)
    return first, end, banded * (frame.thread * per_task - first)


class _Levels:
    """How large each pixel of a patch is. Each lane sums the squares of its channels, and the largest lane counts.

    Pixels are numbered column by column. Levels are compared by their unsigned bits, by which NaN is the largest.
    """

    def __init__(self, f: Function, tile: int) -> None:
        self._f, self._tile, self._side, self._lanes = f, tile, tile + 2, f.target.lanes
        self._sums = f.stack("float", self._side**2 * self._lanes)

    def _place(self, pixel: Operand) -> Val:
        return self._sums.at(pixel * self._lanes, "float")

    def clear(self, pixel: Val) -> None:
        self._f.store(self._place(pixel), self._f.constant(0, "float", self._lanes))

    def add(self, pixel: Val, values: Val, gains: Val) -> None:
        f, place, weighted = self._f, self._place(pixel), values * gains
        f.store(place, f.math("fma", weighted, weighted, f.load(place, "float", self._lanes)))

    def are_uneven(self, rows: Val, columns: Val) -> Val:
        """Whether the transforms could spoil one of the tile's outputs in its first `rows` and `columns`.

        They could if a pixel is far below the largest. A pixel of zeros is harmless, since padding is common and adds
        nothing to any output, unless a whole window is zeros, whose output must be 0 exactly.
        """
        f, side = self._f, self._side
        every = (f.load(self._place(pixel), "i32", self._lanes) for pixel in range(side**2))
        largest = functools.partial(f.math, "umax")
        top = fold_lanes(functools.reduce(largest, every), largest).convert("bitcast", "float")
        least = f.at_least((top * _WIDEST_RANGE**-2).convert("bitcast", "i32"), 1)
        large, nonzero = Variable(f.constant(0)), Variable(f.constant(0))  # A bit for each pixel.
        with f.loop(0, side**2) as count:
            level = f.load(self._place(side**2 - 1 - count), "i32", self._lanes)
            for bits, lanes in ((large, level >= least), (nonzero, level > 0)):
                bits.set(bits.get() * 2 + f.any(lanes).convert("zext", "i64"))
        # From here on, a bit stands for the window that starts at its pixel.
        seen = large.get() | large.get() >> 1 | large.get() >> 2
        seen = seen | seen >> side | seen >> 2 * side
        down = (f.constant(1) << f.at_most(rows, self._tile)) - 1
        across = (f.constant(1) << f.at_most(columns, self._tile) * side) - 1
        wanted = down * sum(1 << side * column for column in range(self._tile)) & across
        even = large.get().equals(nonzero.get()) & (seen & wanted).equals(wanted) & (top < math.inf)
        return ~(even | top.equals(0))


@dataclass(frozen=True)
class TransformInput(Kernel):
    """Marks each uneven tile, and leaves its pixels in the place of its points."""

    tile: int

    def run_task(self, frame: Frame) -> None:
        f, lanes, side = frame.f, frame.f.target.lanes, self.tile + 2
        first, end, shift = _tiles_of_task(frame)
        tiles_down, tiles_across, height, width, channels, top, left, pitch, out_height, out_width = frame.integers(10)
        zeros, gains, marks, points, image = (frame.pointer() for _ in range(5))
        item_stride, row_stride, column_stride = frame.integers(3)
        pixels, halfway = f.stack("ptr", side * side), f.stack("float", side * side * lanes)
        levels = _Levels(f, self.tile)
        with f.loop(first, end) as tile:
            line = tile // tiles_across
            item = image.at(line // tiles_down * item_stride, "float")
            corner = line % tiles_down * self.tile, tile % tiles_across * self.tile
            place = points.at((tile + shift) * channels, "float")
            with f.loop(0, side) as i, f.loop(0, side) as j:
                y, x = corner[0] + i - top, corner[1] + j - left
                pixel = item.at(y * row_stride + x * column_stride, "float")
                f.store(
                    pixels.at(j * side + i, "ptr"), f.select(y.is_within(height) & x.is_within(width), pixel, zeros)
                )
                levels.clear(j * side + i)
            with f.loop(0, channels, lanes) as channel:
                gain = f.load(gains.at(channel, "float"), "float", lanes)
                with f.loop(0, side) as j:
                    starts = [f.load(pixels.at(j * side + i, "ptr"), "ptr") for i in range(side)]
                    column = [f.load(start.at(channel, "float"), "float", lanes) for start in starts]
                    for start in starts:  # The next tile's: no hardware prefetcher follows this many lines.
                        f.prefetch(start.at(channel + column_stride * self.tile, "float"), level=2)
                    for k, value in enumerate(column):
                        levels.add(j * side + k, value, gain)
                    for k, value in enumerate(_forward(column)):
                        f.store(halfway.at((j + k * side) * lanes, "float"), value)
                with f.loop(0, side) as i:
                    row = [f.load(halfway.at((i * side + j) * lanes, "float"), "float", lanes) for j in range(side)]
                    for k, value in enumerate(_forward(row)):
                        f.store(place.at((i * side + k) * pitch + channel, "float"), value)
            uneven = levels.are_uneven(out_height - corner[0], out_width - corner[1])
            f.store(marks.at(tile), uneven.convert("zext", "i8"))
            with f.when(uneven), f.loop(0, side) as i, f.loop(0, side) as j:
                pixel = f.load(pixels.at(j * side + i, "ptr"), "ptr")
                _copy(pixel, place.at((i * side + j) * pitch, "float"), channels)


def _copy(source: Val, target: Val, count: Val) -> None:
    f, lanes = source.f, source.f.target.lanes
    with f.loop(0, count, lanes) as position:
        f.store(target.at(position, "float"), f.load(source.at(position, "float"), "float", lanes))


def _is_marked(marks: Val, tile: Val) -> Val:
    return marks.f.load(marks.at(tile), "i8") > 0


@dataclass(frozen=True)
class ConvolveDirectly(Kernel):
    """Convolves the pixels of each marked tile, and leaves its outputs, row by row, in the place of its products."""

    tile: int
    micro: Micro

    def run_task(self, frame: Frame) -> None:
        f, micro, side, outputs = frame.f, self.micro, self.tile + 2, self.tile**2
        first, end, shift = _tiles_of_task(frame)
        routine = frame.routine()
        channels, filters, pixel_pitch, result_pitch, tap_pitch = frame.integers(5)
        marks, pixels, results, taps = (frame.pointer() for _ in range(4))
        offsets, sums = f.stack("i64", outputs), f.stack("float", outputs * micro.width)
        with f.loop(0, outputs) as output:
            f.store(offsets.at(output, "i64"), (output // self.tile * side + output % self.tile) * pixel_pitch * 4)
        with f.loop(0, filters, micro.width) as column, f.loop(first, end) as tile, f.when(_is_marked(marks, tile)):
            with f.loop(0, _TAPS) as tap, f.loop(0, outputs, micro.rows) as output:
                panel = taps.at(tap * tap_pitch + column * channels, "float")
                call_micro(
                    routine,
                    rows=f.at_most(outputs - output, micro.rows),
                    left=pixels.at((tap // 3 * side + tap % 3) * pixel_pitch + (tile + shift) * channels, "float"),
                    row_offsets=offsets.at(output, "i64"),
                    tap_offsets=offsets,  # Its first entry is zero.
                    taps=f.constant(1),
                    steps=channels,
                    panel=panel,
                    tile=sums.at(output * micro.width, "float"),
                    tile_stride=f.constant(micro.width),
                    resumes=tap > 0,
                    ahead=panel.at(tap_pitch, "float"),
                    pace=f.constant(micro.step_bytes),
                )
            with f.loop(0, outputs) as output:
                place = results.at(output * result_pitch + (tile + shift) * filters + column, "float")
                _copy(sums.at(output * micro.width, "float"), place, f.at_most(filters - column, micro.width))


@dataclass(frozen=True)
class TransformOutput(Kernel):
    tile: int
    formula: Formula
    accesses: tuple[Access, ...]

    def run_task(self, frame: Frame) -> None:
        f, lanes, side = frame.f, frame.f.target.lanes, self.tile + 2
        first, end, shift = _tiles_of_task(frame)
        tiles_down, tiles_across, height, width, filters, pitch = frame.integers(6)
        marks, points = frame.pointer(), frame.pointer()
        sink = frame.cursors(self.accesses, 4)
        halfway, results = f.stack("float", self.tile * side * lanes), f.stack("float", self.tile * lanes)
        with f.loop(first, end) as tile, f.loop(0, filters, lanes) as channel:
            line = tile // tiles_across
            y, x = line % tiles_down * self.tile, tile % tiles_across * self.tile
            corner = [c.along(0, line // tiles_down).along(1, y).along(2, x).along(-1, channel) for c in sink]
            start = points.at((tile + shift) * filters + channel, "float")
            with f.loop(0, side) as j:
                column = [f.load(start.at((j + i * side) * pitch, "float"), "float", lanes) for i in range(side)]
                for k, value in enumerate(_backward(column)):
                    f.store(halfway.at((j + k * side) * lanes, "float"), value)
            with f.loop(0, f.at_most(height - y, self.tile)) as i:
                row = [f.load(halfway.at((i * side + j) * lanes, "float"), "float", lanes) for j in range(side)]
                for k, value in enumerate(_backward(row)):
                    f.store(results.at(k * lanes, "float"), value)
                with f.when(_is_marked(marks, tile)), f.loop(0, self.tile) as j:
                    direct = f.load(start.at((i * self.tile + j) * pitch, "float"), "float", lanes)
                    f.store(results.at(j * lanes, "float"), direct)
                with f.loop(0, f.at_most(width - x, self.tile)) as j:
                    given = f.load(results.at(j * lanes, "float"), "float", lanes)
                    evaluate(frame, self.formula, [cursor.along(1, i).along(2, j) for cursor in corner], given, None)


@dataclass(frozen=True)
class Band(Kernel):
    """Takes one band of tiles through all steps, so that its points stay in the cache.

    Its arguments hold the steps' commands. The product has a batch for each thread.
    """

    def run_task(self, frame: Frame) -> None:
        f = frame.f
        products = frame.integer()
        forward, multiply, directly, backward = frame.inner_kernels(4)
        forward(frame.task)
        with f.loop(frame.thread * products, (frame.thread + 1) * products) as task:
            multiply(task)
        directly(frame.task)
        backward(frame.task)


def launch_winograd(
    commands: CpuCommands,
    micro: Micro,
    tile: int,
    image: View,
    windows: Sequence[Window],
    panels: View,
    gains: Array,
    sink: Sink,
) -> None:
    """`image` and the sink are channels-last, with channels in whole vectors; `panels` is [matrices].

    A small image goes through each step as a whole, which reads the weights once; a large one goes in bands.
    """
    batch, height, width, channels = image.shape
    filters, points = sink.out.shape[-1], (tile + 2) ** 2
    rows, columns = windows
    grid = ceil_div(rows.count, tile), ceil_div(columns.count, tile)
    tiles = batch * grid[0] * grid[1]
    zeros = constant_view(np.zeros(pinned(channels), np.float32))
    transformed, taps = panels.sliced(0, 0, points), panels.sliced(0, points, _TAPS)

    def launch_steps(steps: CpuCommands, shares: int, room: Dim, tasks: Dim, per_task: Dim, banded: int) -> None:
        before, after = (_allocate_points(commands, points, shares, room, count) for count in (channels, filters))
        share, marks = (per_task, tiles, banded), commands.allocate(UINT8, (tiles,))
        sizes = [
            *grid,
            height,
            width,
            channels,
            rows.begin,
            columns.begin,
            before.strides[1],
            rows.count,
            columns.count,
        ]
        operands = [zeros, constant_view(gains), marks, before, image]
        steps.launch(TransformInput(tile), tasks, [*share, *sizes, *operands, *image.strides[:3]])
        launch_product(steps, micro, before, transformed.broadcast((shares, points)), Sink.plain(after), batch_rank=2)
        sizes = [channels, filters, before.strides[1], after.strides[1], taps.strides[0]]
        steps.launch(ConvolveDirectly(tile, micro), tasks, [*share, micro, *sizes, marks, before, after, taps])
        sizes = [*grid, rows.count, columns.count, filters, after.strides[1]]
        kernel = TransformOutput(tile, sink.formula, tuple(map(Access.of, sink.views)))
        steps.launch(kernel, tasks, [*share, *sizes, marks, after, *describe_views(sink.views)])

    fewest = larger(_CACHED_BYTES // (4 * points * (channels + filters)), 4 * _BAND_TILES * commands.threads)
    large = smaller(tiles // fewest, 1)
    with commands.only_if(1 - large):
        launch_steps(commands, 1, tiles, *divide_work(tiles, points * channels, commands.threads), banded=0)
    with commands.only_if(large):
        steps, bands = CpuCommands(commands.target, threads=1), ceil_div(tiles, _BAND_TILES)
        launch_steps(steps, commands.threads, _BAND_TILES, bands, _BAND_TILES, banded=1)
        commands.launch(Band(), bands, [steps.commands[1].tasks // commands.threads, *steps.as_arguments()])


def _allocate_points(commands: CpuCommands, points: int, shares: int, tiles: Dim, channels: Dim) -> View:
    """[shares, points, tiles, channels], with a gap after each point, lest all fall in one set of the cache."""
    pitch = shares * tiles * channels + 48
    memory = commands.allocate(FLOAT32, (points, pitch))
    return replace(memory, shape=(shares, points, tiles, channels), strides=(tiles * channels, pitch, channels, 1))
