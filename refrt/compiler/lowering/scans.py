"""Running sums and products."""

from collections.abc import Callable, Sequence

from refrt.compiler.ir.anchors import Running
from refrt.compiler.ir.sizes import Dim
from refrt.compiler.ir.tensors import Tensor, need
from refrt.compiler.lowering.table import NUMBERS, axis_of, lowers


def _cumulative(op: str) -> Callable[..., Tensor]:
    def lower(x: Tensor, axis: Sequence[Dim], *, exclusive: int, reverse: int) -> Tensor:
        need(len(axis) == 1, "the axis is no scalar")
        return Running(op, x, axis_of(axis[0], x.rank), exclusive, reverse)

    return lower


lowers("CumSum", types=NUMBERS, sizes=["axis"], widen=False)(_cumulative("add"))
lowers("CumProd", types=NUMBERS, sizes=["axis"], widen=False)(_cumulative("mul"))
