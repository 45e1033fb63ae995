"""Matrix products."""

from refrt.compiler.ir.anchors import ValueProduct, WeightProduct
from refrt.compiler.ir.sizes import product
from refrt.compiler.ir.tensors import Apply, Constant, Order, Tensor, broadcast_shapes, need
from refrt.compiler.lowering.integers import InIntegers
from refrt.compiler.lowering.levels import Scaled
from refrt.compiler.lowering.table import Site, lowers
from refrt.values.dtypes import FLOAT32


def multiply(a: Tensor, b: Tensor, site: Site, zero_point: Tensor | None = None) -> Tensor:
    """NumPy's matmul. Bytes, less their `zero_point`, need a `centred` matrix, and give int32."""
    need(a.rank and b.rank, "a product takes no scalars")
    if b.rank == 1:
        result = multiply(a, b.reshape([*b.shape, 1]), site, zero_point)
        return result.reshape(result.shape[:-1])
    if a.rank == 1:
        result = multiply(a.reshape([1, *a.shape]), b, site, zero_point)
        return result.reshape([*result.shape[:-2], result.shape[-1]])
    if isinstance(b, Constant):
        if b.rank == 2 and (exact := InIntegers.find(a, b, 1, site)):
            sums = multiply(exact.levels, exact.weights, site, exact.zero_point)
            return Scaled(sums.cast(FLOAT32), Constant.of(exact.scales))
        return site.backend.expand(WeightProduct(a, b, zero_point))
    (a, left_factor), (b, right_factor) = (_without_factor(x, site) for x in (a, b))
    factors = [factor for factor in (left_factor, right_factor) if factor is not None]
    return site.backend.expand_scaled(ValueProduct(a, b, _order_of_reader(site)), factors)


def _without_factor(x: Tensor, site: Site) -> tuple[Tensor, Constant | None]:
    """Exporters scale queries and keys before their product. Within attention's kernel, the factor costs no copy.

    The pass `merge_scales` spares the keys on every provider; this takes the factor that it leaves on the queries.
    """
    if "fuse_attention" in site.backend.fusions and isinstance(x, Apply) and x.op == "mul" and not x.is_shared:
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
