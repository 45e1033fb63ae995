"""Keeps the rounding error of a float32 product from growing with its inner size.

The inner axis is taken in passes of a few hundred steps. Each pass sums from zero, and is then added to the float32
sums of its round. Only a product with more than one round needs totals in float64, to which each round is carried.
"""

from refrt.providers.jit.codegen.builder import Function, Operand, Val

LONGEST_PASS = 512
"""In steps. A launcher may exceed it by half, to spare a short last pass."""
PASSES_A_ROUND = 64


def resumes(number: Val) -> Val:
    """Whether the pass with this number adds to the float32 sums, rather than sets them."""
    return number % PASSES_A_ROUND > 0


class Carry:
    """The float64 totals of a block of sums, which has up to `rows` rows of `width` columns in whole vectors."""

    def __init__(self, f: Function, rows: int, width: int) -> None:
        self._totals, self._width = f.stack("double", rows * width), width

    def after_pass(
        self, number: Val, is_last: Val, sums: Val, pitch: Operand, first_row: Operand, end: Operand
    ) -> None:
        """Call it for the rows that the pass has added to. After the last pass, `sums` holds their whole sums."""
        f, lanes = sums.f, sums.f.target.lanes
        has_totals = number >= PASSES_A_ROUND
        with (
            f.when(f.select(is_last, has_totals, ~resumes(number + 1))),
            f.loop(first_row, end) as row,
            f.loop(0, self._width, lanes) as column,
        ):
            place, kept = sums.at(row * pitch + column, "float"), self._totals.at(row * self._width + column, "double")
            earlier = f.select(has_totals, f.load(kept, "double", lanes), 0)
            total = earlier + f.load(place, "float", lanes).convert("fpext", "double")
            f.store(kept, total)
            f.store(place, total.convert("fptrunc", "float"))
