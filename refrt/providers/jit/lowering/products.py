"""Matrix products."""

import math
from collections.abc import Sequence
from dataclasses import replace

from refrt.providers.jit.kernels.attention import launch_attention
from refrt.providers.jit.kernels.formula import Sink
from refrt.providers.jit.kernels.micro import Arithmetic, Micro
from refrt.providers.jit.kernels.product import launch_product, micro_for, pack_at_run_time
from refrt.providers.jit.lowering.integers import InIntegers, IntegerOperands
from refrt.providers.jit.lowering.table import Site, lowers
from refrt.providers.jit.tracing.commands import constant_view
from refrt.providers.jit.tracing.scheduler import Scheduler
from refrt.providers.jit.tracing.sizes import Dim, Shape, matches, product, same, shapes_match
from refrt.providers.jit.tracing.tensors import Anchor, Apply, Constant, Order, Tensor, broadcast_shapes, need
from refrt.providers.jit.tracing.views import View, dense_strides
from refrt.values.dtypes import FLOAT32


def arithmetic_for(weights: Constant) -> Arithmetic:
    return Arithmetic.HALF_WEIGHTS if weights.holds_halves else Arithmetic.FLOAT


def packed_panels(scheduler: Scheduler, micro: Micro, weights: Constant, batch: Shape) -> View:
    """The starts, in the shape `batch`, of the packed matrices of `weights`, which is [batch, taps, inner, columns]."""
    packed = scheduler.weights.prepared(weights, micro, micro.pack)
    strides = tuple(stride * packed[0].size for stride in dense_strides(batch))
    return replace(constant_view(packed), shape=batch, strides=strides)


def left_operand(scheduler: Scheduler, tensor: Tensor, order: Order, inner: Dim, arithmetic: Arithmetic) -> View:
    """If the inner axis ends within a step, that step reads a few bytes too far."""
    view = scheduler.dense(tensor, order)
    if same(inner % arithmetic.step, 0):
        return view
    if view.buffer is None or view.buffer.external is not None or view.buffer.array is not None:
        view = scheduler.copy(tensor, order)
    assert view.buffer is not None
    view.buffer.overread = True
    return view


class WeightProduct(Anchor):
    """[..., rows, inner] times constant matrices, [..., inner, columns]."""

    def __init__(self, left: Tensor, right: Constant, arithmetic: Arithmetic) -> None:
        need(left.shape[-1] == right.shape[-2], "the inner sizes differ")
        batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
        super().__init__((*batch, *left.shape[-2:-1], right.shape[-1]), arithmetic.sums, [left])
        need(not right.is_empty or self.is_empty, "the inner size is 0")
        self._right, self._arithmetic, self.regroups = right, arithmetic, right.rank == 2

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        """Regrouping the rows before the product lets what follows the reshape be its epilogue."""
        (left,) = self.inputs
        if self.is_shared or not self.regroups or not shape or not matches(shape[-1], self.shape[-1]):
            return super().reshape(shape)
        regrouped = WeightProduct(left.reshape([*shape[:-1], left.shape[-1]]), self._right, self._arithmetic)
        regrouped.label = self.label
        return regrouped

    def emit(self, scheduler: Scheduler, sink: Sink) -> None:
        (left,), (*batch, inner, columns) = self.inputs, self._right.sizes
        micro = Micro.choose(scheduler.commands.target, self._arithmetic, columns)
        weights = self._right.with_sizes([math.prod(batch), 1, inner, columns])
        batch_rank = self.rank - 2 if batch else 0
        panels = packed_panels(scheduler, micro, weights, tuple(batch)).broadcast(self.shape[:batch_rank])
        rows = left_operand(scheduler, left, range(left.rank), inner, self._arithmetic)
        launch_product(scheduler.commands, micro, rows.broadcast((*self.shape[:-1], inner)), panels, sink, batch_rank)


class ValueProduct(Anchor):
    """A product of two computed float tensors, each of at least two axes."""

    can_score = True

    def __init__(self, left: Tensor, right: Tensor, order: Order | None) -> None:
        need(left.shape[-1] == right.shape[-2], "the inner sizes differ")
        shape = (*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
        super().__init__(shape, left.dtype, [left, right], order if order and len(order) == len(shape) else None)

    def attends_to(self, weights: Tensor) -> bool:
        return weights is self.inputs[0] and shapes_match(weights.shape[:-1], self.shape[:-1])

    def _left(self, scheduler: Scheduler) -> View:
        left = self.inputs[0]
        return scheduler.dense(left, range(left.rank)).broadcast((*self.shape[:-1], left.shape[-1]))

    def emit(self, scheduler: Scheduler, sink: Sink) -> None:
        commands, right = scheduler.commands, scheduler.view(self.inputs[1])
        group = scheduler.attention_group(self.inputs[0])
        if group is None:
            micro = micro_for(commands, right)
            panels = pack_at_run_time(commands, micro, right).broadcast(self.shape[:-2])
            launch_product(commands, micro, self._left(scheduler), panels, sink, self.rank - 2)
            return
        scores = group.anchor
        assert isinstance(scores, ValueProduct)
        weights = scheduler.sink(group, View(None, self.dtype, group.shape, dense_strides(group.shape)))
        launch_attention(commands, scores._left(scheduler), scheduler.view(scores.inputs[1]), weights, right, sink)


def multiply(a: Tensor, b: Tensor, site: Site, arithmetic: Arithmetic | None = None) -> Tensor:
    """NumPy's matmul. Integers need constant weights, and their `arithmetic`."""
    need(a.rank and b.rank, "a product takes no scalars")
    if b.rank == 1:
        result = multiply(a, b.reshape([*b.shape, 1]), site, arithmetic)
        return result.reshape(result.shape[:-1])
    if a.rank == 1:
        result = multiply(a.reshape([1, *a.shape]), b, site, arithmetic)
        return result.reshape([*result.shape[:-2], result.shape[-1]])
    if isinstance(b, Constant):
        if b.rank == 2 and (exact := InIntegers.find(a, b, 1, site)):
            sums = multiply_levels(exact.levels, exact.zero_point, exact.weights, site)
            return sums.cast(FLOAT32) * Constant.of(exact.scales)
        return WeightProduct(a, b, arithmetic or arithmetic_for(b))
    (a, left_factor), (b, right_factor) = (_without_factor(x, site) for x in (a, b))
    result = ValueProduct(a, b, _order_of_reader(site))
    for factor in filter(None, (left_factor, right_factor)):
        result = result * factor
    return result


def multiply_levels(a: Tensor, a_zero: Tensor | None, weights: Constant, site: Site) -> Tensor:
    """Bytes less their zero point, times a `centred` matrix, as int32."""
    operands = IntegerOperands(a, a_zero, weights, site)
    return operands.corrected(multiply(operands.left, weights, site, operands.arithmetic), (0,), [-1])


def _without_factor(x: Tensor, site: Site) -> tuple[Tensor, Tensor | None]:
    """Exporters scale queries and keys before their product. After it, the factor joins the softmax and costs no copy.

    The pass `merge_scales` spares the keys on every provider; this takes the factor that it leaves on the queries.
    """
    if "fuse_attention" in site.fusions and isinstance(x, Apply) and x.op == "mul" and not x.is_shared:
        operand, factor = x.inputs
        is_scalar = isinstance(factor, Constant) and product(factor.shape) == 1 and factor.rank <= operand.rank
        if isinstance(factor, Constant) and is_scalar and 2**-6 <= abs(factor.load().item()) <= 1:
            return operand, factor
    return x, None


def _order_of_reader(site: Site) -> Order | None:
    """If only a Transpose reads the product, it is stored so that the transpose is contiguous."""
    readers = site.node.outputs[0].consumers()
    readers = [reader for reader in readers if reader.op_type != "Shape"]
    if [reader.op_type for reader in readers] == ["Reshape"]:  # Exporters add one that changes nothing.
        readers = [reader for reader in readers[0].outputs[0].consumers() if reader.op_type != "Shape"]
    perm = list(readers[0].attributes.get_ints("perm", ())) if [r.op_type for r in readers] == ["Transpose"] else []
    return perm if perm and sorted(perm) == list(range(len(perm))) and perm[-1] == len(perm) - 1 else None


def swap_last_axes(x: Tensor) -> Tensor:
    return x.transpose([*range(x.rank - 2), x.rank - 1, x.rank - 2]) if x.rank > 1 else x


@lowers("MatMul")
def matmul(a: Tensor, b: Tensor, *, site: Site) -> Tensor:
    return multiply(a, b, site)


@lowers("Gemm", since=7)
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int, site: Site
) -> Tensor:
    need(b.rank == 2 and (a.rank == 2 or site.version >= 29), "it takes matrices")
    y = multiply(swap_last_axes(a) if transA else a, swap_last_axes(b) if transB else b, site)
    y = y if alpha == 1 else y * alpha
    if c is None:
        return y
    need(broadcast_shapes(y.shape, c.shape) == y.shape, "C does not broadcast to the product")
    return y if beta == 0 else y + (c if beta == 1 else c * beta)
