"""Products of two computed tensors, and attention."""

import numpy as np

from refrt.compiler.ir.anchors import Truncated, ValueProduct
from refrt.compiler.ir.formula import FormulaTerm, Sink
from refrt.compiler.ir.sizes import Dim
from refrt.compiler.ir.views import View, constant_view
from refrt.providers.jit.anchors.launcher import Launcher, unwidened
from refrt.providers.jit.kernels.attention import Reach, launch_attention
from refrt.providers.jit.kernels.elementwise import launch_elementwise
from refrt.providers.jit.kernels.product import launch_product, micro_for, pack_at_run_time
from refrt.values.dtypes import FLOAT32, INT64


class DirectProduct(ValueProduct):
    """A product that scales its left side, and widens and truncates its right side, as it reads them.

    The factor comes before the sum, which could overflow without it.
    """

    def __init__(self, plain: ValueProduct, factor: float = 1) -> None:
        right = plain.right.whole if isinstance(plain.right, Truncated) else plain.right
        self.counts = plain.right.counts if isinstance(plain.right, Truncated) else None
        super().__init__(plain.left, unwidened(right), plain.order, plain.band)
        self.inputs += tuple(filter(None, (self.counts, self.band and self.band.first)))
        self.factor = np.array(factor, np.float32)


def launch_with_values(product: DirectProduct, launcher: Launcher, sink: Sink) -> None:
    commands, operands = launcher.commands, launcher.operands
    if scoring := operands.scoring(product):
        scores, weights = scoring
        assert isinstance(scores, DirectProduct)
        queries = operands.dense(scores.left, range(scores.left.rank))
        keys, values = _right_side(scores, launcher), operands.view(product.right)
        weights = _scaled(weights, product)
        rows, factor = _rows(queries, scores), constant_view(scores.factor)
        launch_attention(commands, rows, factor, keys, weights, values, _reach(product, launcher), sink)
    else:
        right = _right_side(product, launcher)
        micro = micro_for(commands, right)
        panels = pack_at_run_time(commands, micro, right).broadcast(product.shape[:-2])
        launch_product(commands, micro, _rows(_left_side(product, launcher), product), panels, sink, product.rank - 2)


def _rows(left: View, product: ValueProduct) -> View:
    return left.broadcast((*product.shape[:-1], left.shape[-1]))


def _scalar(size: Dim) -> View:
    return View(None, INT64, (), (), size)


def _reach(product: DirectProduct, launcher: Launcher) -> Reach:
    view, band = launcher.operands.view, product.band
    counts = _scalar(product.right.shape[-2]) if product.counts is None else view(product.counts)
    return (
        Reach(counts, _scalar(0), -1, -1) if band is None else Reach(counts, view(band.first), band.before, band.after)
    )


def _scaled(left: Sink, product: DirectProduct) -> Sink:
    """What computes the product's left side, with its factor."""
    if product.factor == 1:
        return left
    last, factor = len(left.formula) - 1, constant_view(product.factor).broadcast(left.out.shape)
    terms = FormulaTerm("load", "float32", detail=len(left.operands)), FormulaTerm("mul", "float32", (last, last + 1))
    return Sink((*left.formula, *terms), (*left.operands, factor), left.out)


def _left_side(product: DirectProduct, launcher: Launcher) -> View:
    left = product.left
    if product.factor == 1:
        return launcher.operands.dense(left, range(left.rank))
    out = launcher.commands.allocate(FLOAT32, left.shape)
    copy = Sink((FormulaTerm("load", "float32"),), (launcher.operands.view(left),), out)
    launch_elementwise(launcher.commands, _scaled(copy, product))
    return out


def _right_side(product: DirectProduct, launcher: Launcher) -> View:
    right = launcher.operands.view(product.right)
    if product.counts is None:
        return right
    formula = (
        FormulaTerm("load", right.dtype.name),
        FormulaTerm("cast", "float32", (0,)),
        FormulaTerm("load", "int64", detail=1),
        FormulaTerm("load", "int64", detail=2),
        FormulaTerm("less", "bool", (2, 3)),
        FormulaTerm("number", "float32", detail="0"),
        FormulaTerm("where", "float32", (4, 1, 5)),
    )
    rows = View(None, INT64, (right.shape[-2], 1), (1, 0))
    operands = right, rows, launcher.operands.view(product.counts)
    out = launcher.commands.allocate(FLOAT32, right.shape)
    launch_elementwise(launcher.commands, Sink(formula, tuple(view.broadcast(out.shape) for view in operands), out))
    return out
