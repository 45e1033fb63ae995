"""Winograd's 3x3 convolution: tiles of the image are transformed, multiplied point by point, and transformed back.

Tiles of 4x4 outputs need a quarter of the multiplications and four times the weights; tiles of 2x2 need 4/9 and 16/9.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from refrt.ops.windows import Window
from refrt.providers.jit.codegen.builder import Val, Variable
from refrt.providers.jit.kernels.formula import Formula, Sink, evaluate
from refrt.providers.jit.kernels.frame import Access, Frame, Kernel, Status, describe_views, divide_work
from refrt.providers.jit.kernels.micro import Micro
from refrt.providers.jit.kernels.product import launch_product
from refrt.providers.jit.tracing.commands import CommandList, constant_view
from refrt.providers.jit.tracing.sizes import Dim, ceil_div, larger, pinned, smaller
from refrt.providers.jit.tracing.views import View
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32

LARGEST_VALUE = 1e15
"""Inputs and weights up to this size cannot overflow in the transforms and sums."""

_BAND_TILES = 24
_CACHED_BYTES = 4 << 20

# Tiles of 2x2 interpolate at 0, ±1 and infinity, and those of 4x4 at 0, ±_NEAR, ±_FAR and infinity.
_NEAR, _FAR = 0.625, 1.5  # Their largest errors are a fraction of those with the usual 1 and 2.


def _filter_transform(*points: float) -> list[list[float]]:
    rows = [[p**power / math.prod(p - q for q in points if q != p) for power in range(3)] for p in points]
    return [*rows, [0, 0, 1]]


_FILTER = {2: _filter_transform(0, 1, -1), 4: _filter_transform(0, _NEAR, -_NEAR, _FAR, -_FAR)}


def transform_filters(weights: Array, tile: int) -> Array:
    """From [filters, channels, 3, 3] to [points, 1, channels, filters]."""
    both_ways = np.kron(_FILTER[tile], _FILTER[tile]).astype(np.float32)
    filters, channels = weights.shape[:2]
    taps = np.ascontiguousarray(weights.reshape(filters, channels * 9).T).reshape(channels, 9, filters)
    transformed: Array = (both_ways @ taps).swapaxes(0, 1)[:, None]
    return transformed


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


@dataclass(frozen=True)
class TransformInput(Kernel):
    tile: int

    def run_task(self, frame: Frame) -> None:
        f, lanes, side = frame.f, frame.f.target.lanes, self.tile + 2
        first, end, shift = _tiles_of_task(frame)
        tiles_down, tiles_across, height, width, channels, top, left, pitch = frame.integers(8)
        zeros, points, image = frame.pointer(), frame.pointer(), frame.pointer()
        item_stride, row_stride, column_stride = frame.integers(3)
        pixels, halfway = f.stack("ptr", side * side), f.stack("float", side * side * lanes)
        excess = Variable(f.constant(0, "i1", lanes))
        with f.loop(first, end) as tile:
            line = tile // tiles_across
            item = image.at(line // tiles_down * item_stride, "float")
            with f.loop(0, side) as i, f.loop(0, side) as j:
                y, x = line % tiles_down * self.tile + i - top, tile % tiles_across * self.tile + j - left
                pixel = item.at(y * row_stride + x * column_stride, "float")
                f.store(
                    pixels.at(j * side + i, "ptr"), f.select(y.is_within(height) & x.is_within(width), pixel, zeros)
                )
            with f.loop(0, channels, lanes) as channel:
                with f.loop(0, side) as j:
                    starts = [f.load(pixels.at(j * side + i, "ptr"), "ptr") for i in range(side)]
                    column = [f.load(start.at(channel, "float"), "float", lanes) for start in starts]
                    for start in starts:  # The next tile's: no hardware prefetcher follows this many lines.
                        f.prefetch(start.at(channel + column_stride * self.tile, "float"), level=2)
                    for value in column:
                        excess.set(excess.get() | ~(abs(value) <= LARGEST_VALUE))
                    for k, value in enumerate(_forward(column)):
                        f.store(halfway.at((j + k * side) * lanes, "float"), value)
                with f.loop(0, side) as i:
                    row = [f.load(halfway.at((i * side + j) * lanes, "float"), "float", lanes) for j in range(side)]
                    for k, value in enumerate(_forward(row)):
                        f.store(points.at((i * side + k) * pitch + (tile + shift) * channels + channel, "float"), value)
        frame.report(excess.get(), Status.NOT_FINITE)


@dataclass(frozen=True)
class TransformOutput(Kernel):
    tile: int
    formula: Formula
    accesses: tuple[Access, ...]

    def run_task(self, frame: Frame) -> None:
        f, lanes, side = frame.f, frame.f.target.lanes, self.tile + 2
        first, end, shift = _tiles_of_task(frame)
        tiles_down, tiles_across, height, width, filters, pitch = frame.integers(6)
        points = frame.pointer()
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
                with f.loop(0, f.at_most(width - x, self.tile)) as j:
                    given = f.load(results.at(j * lanes, "float"), "float", lanes)
                    evaluate(frame, self.formula, [cursor.along(1, i).along(2, j) for cursor in corner], given, None)


@dataclass(frozen=True)
class Band(Kernel):
    """Takes one band of tiles through all three steps, so that its points stay in the cache.

    Its arguments hold the steps' commands. The product has a batch for each thread.
    """

    def run_task(self, frame: Frame) -> None:
        f = frame.f
        products = frame.integer()
        forward, multiply, backward = frame.inner_kernels(3)
        forward(frame.task)
        with f.loop(frame.thread * products, (frame.thread + 1) * products) as task:
            multiply(task)
        backward(frame.task)


def launch_winograd(
    commands: CommandList, micro: Micro, tile: int, image: View, windows: Sequence[Window], panels: View, sink: Sink
) -> None:
    """`image` and the sink are channels-last, with channels in whole vectors; `panels` is [points].

    A small image goes through each step as a whole, which reads the weights once; a large one goes in bands.
    """
    batch, height, width, channels = image.shape
    filters, points = sink.out.shape[-1], (tile + 2) ** 2
    rows, columns = windows
    grid = ceil_div(rows.count, tile), ceil_div(columns.count, tile)
    tiles = batch * grid[0] * grid[1]
    zeros = constant_view(np.zeros(pinned(channels), np.float32))

    def launch_steps(steps: CommandList, shares: int, room: Dim, tasks: Dim, per_task: Dim, banded: int) -> None:
        before, after = (_allocate_points(commands, points, shares, room, count) for count in (channels, filters))
        sizes = [per_task, tiles, banded, *grid, height, width, channels, rows.begin, columns.begin, before.strides[1]]
        steps.launch(TransformInput(tile), tasks, [*sizes, zeros, before, image, *image.strides[:3]])
        launch_product(steps, micro, before, panels.broadcast((shares, points)), Sink.plain(after), batch_rank=2)
        sizes = [per_task, tiles, banded, *grid, rows.count, columns.count, filters, after.strides[1]]
        kernel = TransformOutput(tile, sink.formula, tuple(map(Access.of, sink.views)))
        steps.launch(kernel, tasks, [*sizes, after, *describe_views(sink.views)])

    fewest = larger(_CACHED_BYTES // (4 * points * (channels + filters)), 4 * _BAND_TILES * commands.threads)
    large = smaller(tiles // fewest, 1)
    with commands.only_if(1 - large):
        launch_steps(commands, 1, tiles, *divide_work(tiles, points * channels, commands.threads), banded=0)
    with commands.only_if(large):
        steps, bands = CommandList(commands.target, threads=1), ceil_div(tiles, _BAND_TILES)
        launch_steps(steps, commands.threads, _BAND_TILES, bands, _BAND_TILES, banded=1)
        commands.launch(Band(), bands, [steps.commands[1].tasks // commands.threads, *steps.as_arguments()])


def _allocate_points(commands: CommandList, points: int, shares: int, tiles: Dim, channels: Dim) -> View:
    """[shares, points, tiles, channels], with a gap after each point, lest all fall in one set of the cache."""
    pitch = shares * tiles * channels + 48
    memory = commands.allocate(FLOAT32, (points, pitch))
    return replace(memory, shape=(shares, points, tiles, channels), strides=(tiles * channels, pitch, channels, 1))
