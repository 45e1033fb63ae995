"""Exact products of unsigned bytes with centred levels, which may range from -255 to 255.

A panel holds signed bytes. Without VNNI, its products are summed in 16 bits, two in each step and for a *run* of steps,
which is exact if the positive weights of such a sum total at most 128, and the negative ones too. Few weights break
these limits. They are left out of the panels, as the *excess*, and multiplied afterwards.

Each packed matrix is followed by its excess, in 32-bit words. First comes, for each vector of columns, the word at
which its entries start. An entry is a vector of one step's weights, then its tap, and then its step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refrt.providers.jit.codegen.builder import Function, Val, Variable, type_name
from refrt.providers.jit.codegen.target import Target
from refrt.providers.jit.commands import ALIGNMENT, aligned_empty
from refrt.providers.jit.kernels.micro import Arithmetic, Micro, add_byte_products, word_products
from refrt.values.arrays import Array
from refrt.values.dtypes import INT8, INT16

_WITH_VNNI = 0
"""Stands for a run where sums have 32 bits, and so no limit."""
_RUNS = (1, 2, 3, 4, 6, 8)
_LIMIT = 128
_SAMPLED_COLUMNS = 64
_PART = 1 << 17  # So many weights stay in the cache while they are packed.


def _exceeding(steps: Array) -> Array:
    """From [runs, run, columns, 4] to whether each sum, [runs, columns, 2], may leave its 16 bits."""
    pairs = steps.reshape(*steps.shape[:-1], 2, 2)
    sizes, totals = (part[..., 0] + part[..., 1] for part in (abs(pairs).sum(1, np.int16), pairs.sum(1, np.int16)))
    exceeding: Array = sizes + abs(totals) > 2 * _LIMIT
    return exceeding


def estimate_costs(columns: Array, target: Target) -> Array:
    """The time of a product with these levels, [columns, inner...], for each run. In 16-bit integers it is 1."""
    sample = columns[:: max(len(columns) // _SAMPLED_COLUMNS, 1)]
    sample = sample.reshape(len(sample), -1)
    costs = np.full(max(_RUNS) + 1, np.inf)
    if target.byte_dot:
        outside = np.mean((sample < -128) | (sample > 127))
        costs[_WITH_VNNI] = (1 + 2 * (1 - (1 - outside) ** (4 * target.lanes))) / 2
    elif target.is_x86:
        for run in _RUNS:
            whole = np.pad(sample, [(0, 0), (0, -sample.shape[1] % (4 * run))])
            share = _exceeding(whole.reshape(-1, run, 1, 4)).mean() / run
            entries = 1 - (1 - share) ** (2 * target.lanes)
            costs[run] = (2 + 1 / run + 4 * entries) / 4  # In instructions for one vector of one step.
    return costs


@dataclass(frozen=True)
class LevelMicro(Micro):
    """It multiplies the panels alone. `add_excess` does the rest."""

    run: int

    @classmethod
    def cheapest(cls, target: Target, costs: Array, inner: int, columns: int) -> "LevelMicro":
        plain, steps = Micro.choose(target, Arithmetic.BYTES, columns), -(-inner // 4)
        runs = [_WITH_VNNI] if target.byte_dot else [run for run in _RUNS if steps % run == 0]
        return cls(plain.arithmetic, plain.vectors, plain.rows, plain.lanes, min(runs, key=costs.__getitem__))

    @property
    def grain(self) -> int:
        return self.run or 1

    @property
    def outline(self) -> Micro:
        return Micro(self.arithmetic, self.vectors, self.rows, self.lanes)

    def pack(self, weights: Array) -> Array:
        """From [batch, taps, inner, columns] to [batch, bytes]."""
        matrices = [self._pack_matrix(matrix) for matrix in weights]
        longest = max(sum(part.size for part in parts) for parts in matrices)
        packed = aligned_empty((len(matrices), longest + -longest % ALIGNMENT), INT8)
        for place, parts in zip(packed, matrices, strict=True):
            np.concatenate(parts, out=place[: sum(part.size for part in parts)])
        return packed

    def _pack_matrix(self, matrix: Array) -> list[Array]:
        """Its panels, a few at a time, and then its excess."""
        taps, inner, columns = matrix.shape
        steps, span = -(-inner // 4), (_PART // (taps * inner * self.width) + 1) * self.width
        parts, positions, values = [], [], []
        for column in range(0, columns, span):
            wide = self.arranged(matrix[None, ..., column : column + span], INT16).reshape(-1)
            where, excess = self._take_excess(wide)
            positions.append(where + column * taps * steps * 4)
            values.append(excess)
            parts.append(wide.astype(INT8))
        table = self._table(np.concatenate(positions), np.concatenate(values), (-(-columns // self.width), taps, steps))
        return [*parts, table.view(INT8)]

    def _take_excess(self, flat: Array) -> tuple[Array, Array]:
        """Sets the weights that break a limit to zero, and gives their positions and their values."""
        fits = flat.min() >= -128 and flat.max() <= 127
        positions = [np.empty(0, np.intp) if fits else np.flatnonzero((flat < -128) | (flat > 127))]
        values = [flat[positions[0]]]
        flat[positions[0]] = 0
        if self.run:
            pitch = 4 * self.width
            sums = np.flatnonzero(_exceeding(flat.reshape(-1, self.run, self.width, 4)))
            firsts = sums // (pitch // 2) * (self.run * pitch) + sums % (pitch // 2) * 2
            members = firsts[:, None] + (pitch * np.arange(self.run)[:, None] + [0, 1]).ravel()
            while len(members):  # Each sum that is still too large loses the largest weight on that side.
                weights = flat[members]
                sided = weights * np.sign(weights.sum(1, keepdims=True) * 2 + 1)
                over = np.maximum(sided, 0).sum(1) > _LIMIT
                members = members[over]
                positions.append(members[np.arange(len(members)), sided[over].argmax(1)])
                values.append(flat[positions[-1]])
                flat[positions[-1]] = 0
        return np.concatenate(positions), np.concatenate(values)

    def _table(self, positions: Array, values: Array, shape: Sequence[int]) -> Array:
        """`shape` is [panels, taps, steps]."""
        panels, taps, steps = shape
        panel, place, vector, within = np.unravel_index(positions, (panels, taps * steps, self.vectors, 4 * self.lanes))
        keys, owners = np.unique((panel * self.vectors + vector) * (taps * steps) + place, return_inverse=True)
        rest = np.zeros((len(keys), 4 * self.lanes), np.int16)
        rest[owners, within] = values
        parts = [(keys[:0], rest[:0])]
        while len(keys):  # An entry must keep the limits too, so a step may take several.
            part = rest.clip(-128, 127)
            if self.run:
                part[:, 1::2][abs(part[:, ::2] + part[:, 1::2]) > _LIMIT] = 0
            parts.append((keys, part))
            left = (rest != part).any(1)
            keys, rest = keys[left], (rest - part)[left]
        keys, entries = map(np.concatenate, zip(*parts, strict=True))
        order = keys.argsort()
        vector, tap, step = np.unravel_index(keys[order], (panels * self.vectors, taps, steps))
        count = panels * self.vectors + 1
        starts = count + vector.searchsorted(np.arange(count)) * (self.lanes + 2)
        words = np.column_stack([entries[order].astype(np.int8).view(np.int32), tap, step])
        return np.concatenate([starts, words.ravel()]).astype(np.int32)

    def _emit_tile(self, f: Function, rows: int) -> None:
        if self.run < 2:
            super()._emit_tile(f, rows)
            return
        _, left, row_offsets, tap_offsets, taps, steps, panel, tile, _, resumes, ahead, pace = f.parameters
        lanes, ones = self.lanes, f.constant(1, "i16", 2 * self.lanes)
        places = [tile.at(index * lanes, "i32") for index in range(rows * self.vectors)]
        with f.when(~resumes):
            for place in places:
                f.store(place, f.constant(0, "i32", lanes))
        right, coming = Variable(panel), Variable(ahead)

        def add_step(starts: list[Val], step: Val, sums: list[Variable]) -> None:
            columns = [f.load(right.get().at(4 * lanes * vector), "i8", 4 * lanes) for vector in range(self.vectors)]
            for row, start in enumerate(starts):
                four = _four_bytes(start.at(step, "i32"), lanes)
                for column, total in zip(columns, sums[row * self.vectors :], strict=False):
                    total.set(add_byte_products(total.get(), four, column))
            f.prefetch(coming.get(), level=2)
            right.set(right.get().at(self.step_bytes))
            coming.set(coming.get().at(pace))

        with f.loop(0, taps) as tap:
            window = left.at(f.load(tap_offsets.at(tap, "i64"), "i64"))
            starts = [window.at(f.load(row_offsets.at(row, "i64"), "i64")) for row in range(rows)]
            with f.loop(0, steps, self.run) as first:
                sums = [Variable(f.constant(0, "i16", 2 * lanes)) for _ in places]
                add_step(starts, first, sums)
                with f.loop(1, self.run) as later:
                    add_step(starts, first + later, sums)
                for place, total in zip(places, sums, strict=True):  # The registers are for the sums of 16 bits.
                    earlier = f.value("i32", lanes, f"load volatile {type_name('i32', lanes)}, {place}, align 1")
                    f.store(place, earlier + word_products(total.get(), ones))


def _four_bytes(place: Val, lanes: int) -> Val:
    return place.f.spread(place.f.load(place, "i32"), lanes).reinterpret("i8", 4 * lanes)


def add_excess(
    micro: Micro, table: Val, panel: Val, *, rows: Val, left: Val, row_offsets: Val, tap_offsets: Val, tile: Val
) -> None:
    """Completes a tile of sums, as `call_micro` takes it. The tile has room for all the rows that `micro` allows."""
    f, lanes = table.f, micro.lanes

    def word(index: Val) -> Val:
        return f.load(table.at(index, "i32"), "i32").convert("zext", "i64")

    first = panel * micro.vectors
    with f.when(word(first) < word(first + micro.vectors)):
        starts = [left.at(f.load(row_offsets.at(f.at_most(rows - 1, row), "i64"), "i64")) for row in range(micro.rows)]
        with f.loop(0, micro.vectors) as vector:
            places = [tile.at(vector * lanes + row * micro.width, "i32") for row in range(micro.rows)]
            sums = [Variable(f.load(place, "i32", lanes)) for place in places]
            with f.loop(word(first + vector), word(first + vector + 1), lanes + 2) as entry:
                weights = f.load(table.at(entry, "i32"), "i8", 4 * lanes)
                offset = f.load(tap_offsets.at(word(entry + lanes), "i64"), "i64") + 4 * word(entry + lanes + 1)
                for start, total in zip(starts, sums, strict=True):
                    total.set(add_byte_products(total.get(), _four_bytes(start.at(offset), lanes), weights))
            for place, total in zip(places, sums, strict=True):
                f.store(place, total.get())
