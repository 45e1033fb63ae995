"""Running sums and products."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from refrt.providers.jit.kernels.formula import Sink
from refrt.providers.jit.kernels.scan import launch_scan
from refrt.providers.jit.lowering.table import NUMBERS, axis_of, lowers
from refrt.providers.jit.tracing.scheduler import Scheduler
from refrt.providers.jit.tracing.sizes import Dim
from refrt.providers.jit.tracing.tensors import Anchor, Tensor, need


class Running(Anchor):
    """Totals in 64 bits, as the reference kernels keep them."""

    def __init__(self, op: str, x: Tensor, axis: int, exclusive: int = 0, reverse: int = 0) -> None:
        super().__init__(x.shape, np.dtype(f"{x.dtype.kind}8"), [x], x.order)
        self._launch = functools.partial(
            launch_scan, axis=axis, op=op, dtype=self.dtype.name, exclusive=bool(exclusive), reverse=bool(reverse)
        )

    def emit(self, scheduler: Scheduler, sink: Sink) -> None:
        self._launch(scheduler.commands, scheduler.view(self.inputs[0]), sink)


def _cumulative(op: str) -> Callable[..., Tensor]:
    def lower(x: Tensor, axis: Sequence[Dim], *, exclusive: int, reverse: int) -> Tensor:
        need(len(axis) == 1, "the axis is no scalar")
        return Running(op, x, axis_of(axis[0], x.rank), exclusive, reverse)

    return lower


lowers("CumSum", types=NUMBERS, sizes=["axis"], widen=False)(_cumulative("add"))
lowers("CumProd", types=NUMBERS, sizes=["axis"], widen=False)(_cumulative("mul"))
