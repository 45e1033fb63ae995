"""TopK."""

from refrt.compiler.ir.anchors import Ranking
from refrt.compiler.ir.sizes import Dims
from refrt.compiler.ir.tensors import Tensor, extent, need
from refrt.compiler.lowering.indexing import gather_elements
from refrt.compiler.lowering.table import NUMBERS, axis_of, lowers


@lowers("TopK", types=NUMBERS, sizes=["k"], widen=False)
def top_k(x: Tensor, k: Dims | int, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """With `sorted` off any order will do, and the sorted one is among them."""
    axis, counts = axis_of(axis, x.rank), [k] if isinstance(k, int) else k
    need(len(counts) == 1 and counts[0] <= x.shape[axis], "k does not fit")
    swap = list(range(x.rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    indices = Ranking(x.transpose(swap), extent(counts[0]), bool(largest)).transpose(swap)
    return gather_elements(x, indices, axis=axis), indices
