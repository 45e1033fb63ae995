"""Matrix products."""

from collections.abc import Mapping

from refrt.compiler.ir.anchors import BlockProduct, WeightProduct
from refrt.compiler.ir.formula import FormulaTerm, Sink
from refrt.compiler.ir.sizes import product, same
from refrt.compiler.ir.tensors import Anchor, Constant, Tensor
from refrt.compiler.ir.views import View, coalesce
from refrt.providers.cuda.anchors.launcher import Launcher, is_inside, unwidened
from refrt.providers.cuda.anchors.linear import Linear, launch_linear
from refrt.providers.cuda.commands import CUBLAS
from refrt.providers.cuda.kernels.few_rows import BlockColumns, FloatColumns, launch_dequantize, launch_few_rows
from refrt.providers.cuda.kernels.formulas import with_given
from refrt.providers.cuda.kernels.product import Matrices
from refrt.providers.cuda.kernels.rows import launch_rows
from refrt.providers.cuda.kernels.writer import FEW_ROWS
from refrt.values.dtypes import FLOATS, INT16, UINT8


def as_operand(x: Tensor, weights: Constant, zero_point: Tensor | None) -> Tensor:
    """Integers without their zero point, and floats as narrow as both they and the weights once were."""
    if not x.is_float:
        return x.cast(INT16) if zero_point is None else x.cast(INT16) - zero_point.cast(INT16)
    return narrow if (narrow := unwidened(x)).dtype == weights.narrow else x


def expand_with_weights(anchor: WeightProduct) -> Tensor:
    return WeightProduct(as_operand(anchor.left, anchor.right, anchor.zero_point), anchor.right)


def has_few_rows(anchor: Anchor) -> bool:
    """Whether its kernel is the one for decoding, which takes any epilogue."""
    is_plain = isinstance(anchor, WeightProduct) and anchor.right.rank == 2 and anchor.is_float
    return (is_plain or isinstance(anchor, BlockProduct)) and product(anchor.shape[:-1]) <= FEW_ROWS


def launch_with_weights(anchor: WeightProduct, launcher: Launcher, sink: Sink) -> None:
    left, rank = launcher.operands.dense(anchor.left, range(anchor.left.rank)), anchor.right.rank
    right = launcher.weights.view(anchor.right.transpose([*range(rank - 2), rank - 1, rank - 2]), left.dtype)
    if has_few_rows(anchor):
        launch_few_rows(
            launcher.commands, left.with_axes(left.rank - 1, right.shape[-1:], (1,)), FloatColumns(right), sink
        )
    else:
        multiply(launcher, left, right, sink)


def launch_with_blocks(anchor: BlockProduct, launcher: Launcher, sink: Sink) -> None:
    """For many rows, the weights are spelled out in the arena first."""
    (columns, blocks, length), view = anchor.codes.sizes, launcher.weights.view
    zeros = anchor.zeros and Constant((columns, blocks), UINT8, anchor.zero_points, (anchor.zeros.key, anchor.bits))
    codes, scales = anchor.codes.with_sizes([columns, blocks * length]), anchor.scales.with_sizes([columns, blocks])
    weights = BlockColumns(
        view(codes), view(scales), view(zeros) if zeros else None, anchor.bits, length * 8 // anchor.bits
    )
    left, depth = launcher.operands.dense(anchor.left, range(anchor.left.rank)), blocks * weights.block_size
    left = left.with_axes(left.rank - 1, (depth,), (1,))
    if has_few_rows(anchor):
        launch_few_rows(launcher.commands, left, weights, sink)
    else:
        right = launcher.commands.allocate(left.dtype, (columns, depth))
        launch_dequantize(launcher.commands, weights, right)
        multiply(launcher, left, right, sink)


def multiply(launcher: Launcher, left: View, right: View, sink: Sink, with_library: bool = True) -> None:
    """`left` is [..., rows, inner] and `right` is [..., columns, inner]. Their other axes broadcast to the sink's."""
    *outer, columns = sink.out.shape
    depth, batch_rank = right.shape[-1], 0 if right.rank == 2 else len(outer) - 1
    left = left.with_axes(left.rank - 1, (depth,), left.strides[-1:]).broadcast((*outer, depth))
    right = right.broadcast((*outer[:batch_rank], columns, depth))
    if left.dtype in FLOATS and (product(outer[batch_rank:]) <= FEW_ROWS or columns <= FEW_ROWS):
        _launch_thin(launcher, left, right, sink)
        return

    def call(added: Mapping[str, View | None], out: View, relu: str | None) -> None:
        call_product(launcher, left, right, added, out, relu)

    callers = {CUBLAS: call} if with_library else {}
    launch_linear(launcher, Linear("product", left, right, Matrices(left, right), callers), sink)


def _launch_thin(launcher: Launcher, left: View, right: View, sink: Sink) -> None:
    """A tile would be nearly empty, so each result is the sum of a row."""
    shape, first = (*sink.out.shape, left.shape[-1]), len(sink.operands)
    for _ in range(len(shape) - right.rank):
        right = right.with_unit_axis(right.rank - 2)
    loads = [FormulaTerm("load", "float64", detail=first + side) for side in range(2)]
    sums = [
        *loads,
        FormulaTerm("mul", "float64", (0, 1)),
        FormulaTerm("sum", "float64", (2,)),
        FormulaTerm("cast", "float32", (3,)),
    ]
    *operands, out = (view.with_unit_axis(view.rank).broadcast(shape) for view in sink.views)
    operands += [view.broadcast(shape) for view in (left.with_unit_axis(left.rank - 1), right)]
    launch_rows(launcher.commands, Sink(with_given(sink.formula, sums), tuple(operands), out), len(shape) - 1)


def call_product(
    launcher: Launcher, left: View, right: View, added: Mapping[str, View | None], out: View, relu: str | None
) -> None:
    """With the shapes of `Matrices`."""
    batch_rank, residual = right.rank - 2, added.get("residual")

    def matrices(view: View) -> View:
        return _as_matrices(view, batch_rank) or matrices(launcher.copy(view))

    inputs = {"left": matrices(left), "right": matrices(right), "residual": residual and matrices(residual)}
    options = {"relu": relu is not None, "tf32": launcher.tf32}
    launcher.commands.call(CUBLAS, "product", {**added, **inputs}, matrices(out), **options)


def _as_matrices(view: View, batch_rank: int) -> View | None:
    """As [batch, rows, columns], if cuBLASLt can address it where it lies."""
    for start, stop in (batch_rank, view.rank - 1), (0, batch_rank):
        (merged,) = coalesce([view], start, stop)
        count = merged.rank - view.rank + stop - start
        if count > 1:
            return None
        view = merged if count else merged.with_unit_axis(start)
    is_dense = view.is_dense_along(1) or view.is_dense_along(2)
    repeats = any(same(view.strides[axis], 0) and not same(view.shape[axis], 1) for axis in (1, 2))
    return view if is_inside(view) and is_dense and not repeats else None
