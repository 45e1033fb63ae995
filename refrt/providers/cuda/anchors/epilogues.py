"""What a library can do to a product before it stores it: add a bias and a residual, and apply a ReLU."""

from collections.abc import Sequence
from typing import NamedTuple

from refrt.compiler.ir.formula import Formula, Sink
from refrt.compiler.ir.sizes import same
from refrt.compiler.ir.tensors import Anchor, Apply, Number, Tensor
from refrt.compiler.ir.views import View
from refrt.values.dtypes import FLOAT32, DType


class Epilogue(NamedTuple):
    bias: View | None = None
    """One value for each column."""
    residual: View | None = None
    relu: bool = False


def end_of_epilogue(anchor: Anchor, chain: Sequence[Apply], dtype: DType, axis: int) -> Tensor | None:
    """How far a library follows the chain, for operands and results of `dtype` whose columns run along `axis`."""
    end: Tensor | None = anchor if dtype == FLOAT32 else None
    previous: Tensor = anchor
    left = ["bias", "residual", "relu"]
    for tensor in chain:
        other = next((operand for operand in tensor.inputs if operand is not previous), previous)
        if tensor.op == "add" and "relu" in left:
            sizes = dict(enumerate(other.shape, anchor.rank - other.rank))
            is_bias = "bias" in left and all(same(size, 1) for at, size in sizes.items() if at != axis % anchor.rank)
            if not (is_bias or "residual" in left):
                break
            left.remove("bias" if is_bias else "residual")
        elif tensor.op == "at_least" and "relu" in left and isinstance(other, Number) and other.text == "0.0":
            left = []
        elif tensor.op != "cast" or tensor.dtype not in (dtype, FLOAT32):
            break
        end, previous = tensor if tensor.dtype == dtype else end, tensor
    return end


def epilogue_of(sink: Sink, dtype: DType) -> Epilogue | None:
    """None unless the formula is exactly such a one, but for roundings to `dtype`, the operands' type, on the way."""
    formula, out = sink.formula, sink.out.dtype
    if out not in (dtype, FLOAT32):
        return None

    def bare(index: int) -> int:
        return without_casts(formula, index, out)

    index, added = bare(len(formula) - 1), list[View]()
    relu = formula[index].op == "at_least" and formula[formula[index].arguments[1]][::3] == ("number", "0.0")
    index = bare(formula[index].arguments[0]) if relu else index
    while formula[index].op == "add" and len(added) < 2:
        index, other = sorted(map(bare, formula[index].arguments), key=lambda at: formula[at].op == "load")
        if formula[other].op != "load":
            return None
        added.append(sink.operands[int(formula[other].detail)])
    if formula[index].op != "given" or any(view.dtype != dtype for view in added) or (out != dtype and (added or relu)):
        return None
    bias = next((view for view in reversed(added) if _is_bias(view)), None)
    residuals = [view for view in added if view is not bias]
    return None if residuals[1:] else Epilogue(bias and bias.permuted([-1]), next(iter(residuals), None), relu)


def without_casts(formula: Formula, index: int, dtype: DType) -> int:
    """The term that this one is, but for casts between float32 and `dtype`."""
    types = dtype.name, FLOAT32.name
    while (term := formula[index]).op == "cast" and term.dtype in types and formula[term.arguments[0]].dtype in types:
        (index,) = term.arguments
    return index


def _is_bias(view: View) -> bool:
    return view.is_dense_along(-1) and view.permuted(range(view.rank - 1)).is_uniform
