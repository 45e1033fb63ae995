"""Matrix products and determinants."""

import functools
import math
import operator
import re

import numpy as np

from refrt import limits
from refrt.errors import InvalidInputError, InvalidModelError, quoted
from refrt.ops.broadcasting import broadcast_shape
from refrt.ops.checks import require
from refrt.ops.data_checks import require_below
from refrt.ops.operands import require_broadcast, require_rank, require_shape
from refrt.ops.registry import op
from refrt.ops.sums import accumulator, product
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace
from refrt.values.dtypes import DType

_SMALL_PRODUCT = 1 << 12
"""Up to this many elements in the operands, preparing a faster product costs more than it saves."""

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"{_TERM}(?:,{_TERM})*(?:->{_TERM})?")


def exact_float(bound: int) -> DType | None:
    """The narrowest float type that holds every integer up to `bound` in magnitude, if there is one.

    Where `bound` is at least the sum of the magnitudes of a dot product's terms, every partial sum in any order is such
    an integer. BLAS then never rounds.
    """
    if bound <= 1 << 24:
        return dtypes.FLOAT32
    return dtypes.FLOAT64 if bound <= 1 << 53 else None


@op("MatMul")
def matmul(a: Array, b: Array) -> Array:
    require(a.ndim and b.ndim, "a matrix product takes no scalars.")
    depth = a.shape[-1]
    if depth != (rows := b.shape[-min(b.ndim, 2)]):
        raise InvalidInputError(f"the first matrix has {depth} columns, but the second has {rows} rows.")
    if b.ndim > 2:
        batch = b.shape[:-2] if a.shape[:-2] == b.shape[:-2] else broadcast_shape(a.shape[:-2], b.shape[:-2])
        shape = (*batch, *a.shape[-2:-1], b.shape[-1])
        limits.check_tensor_size(shape, a.itemsize)
        return _product(a, b) if all(shape) else namespace(a, b).empty(shape, a.dtype)
    shape = a.shape[:-1] + b.shape[1:]
    limits.check_tensor_size(shape, a.itemsize)
    return _product(a.reshape(math.prod(a.shape[:-1]), depth), b).reshape(shape)


def _product(a: Array, b: Array) -> Array:
    """NumPy multiplies integer matrices without BLAS, so they go through a float type wherever that is exact."""
    if a.dtype.kind in "iu" and namespace(a, b) is np and min(a.size, b.size) and a.size + b.size > _SMALL_PRODUCT:
        carrier = exact_float(a.shape[-1] * _magnitude(a) * _magnitude(b))
        if carrier is not None:
            return (a.astype(carrier) @ b.astype(carrier)).astype(np.int64).astype(a.dtype, copy=False)
    return product(a, b)


def _magnitude(x: Array) -> int:
    return max(-int(x.min()), int(x.max()), 1)


@op("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
    version: int = 29,
) -> Array:
    """A is a matrix before opset 29. Before opset 7, C broadcasts only on request."""
    if version < 29:
        require_shape("A", a, "M", "K")
    require_shape("B", b, "K", "N")
    y = matmul(a.swapaxes(-1, -2) if transA and a.ndim > 1 else a, b.T if transB else b)
    if broadcast:
        require_broadcast("C", c, y.shape)
    else:
        require_shape("without broadcast=1, C", c, *y.shape)
    terms = [(y, alpha)] if c is None or beta == 0 else [(y, alpha), (c, beta)]
    if y.dtype.kind in "iu" and not all(float(factor).is_integer() for _, factor in terms):
        return _truncated_sum(terms).astype(y.dtype)
    return functools.reduce(operator.add, (_scaled(x, factor) for x, factor in terms))


def _scaled(x: Array, factor: float) -> Array:
    if factor == 1:
        return x
    return x * (np.uint64(int(factor) % 2**64).astype(x.dtype) if x.dtype.kind in "iu" else factor)


def _truncated_sum(terms: list[tuple[Array, float]]) -> Array:
    """The exact sum of integers times floats, rounded toward zero. It needs more bits than any type of NumPy's has."""
    if not all(math.isfinite(factor) for _, factor in terms):
        raise InvalidModelError("integers can only be scaled by a finite alpha and beta.")
    ratios = [(x.astype(object), *factor.as_integer_ratio()) for x, factor in terms]
    common = math.lcm(*(denominator for _, _, denominator in ratios))
    total = np.asarray(sum(x * (numerator * common // denominator) for x, numerator, denominator in ratios), object)
    return np.asarray(np.where(total < 0, -(-total // common), total // common) % 2**64).astype(np.uint64)


@op("GroupedMatMul")
def grouped_matmul(x: Array, weights: Array, group_indices: Array, bias: Array | None = None, *, transB: int) -> Array:
    """One product for each group in use, over the rows that chose it."""
    xp = namespace(x)
    require_shape("input", x, "M", "K")
    require_shape("weights", weights, "G", *(("N", x.shape[1]) if transB else (x.shape[1], "N")))
    weights = weights.swapaxes(1, 2) if transB else weights
    groups, _, columns = weights.shape
    require_shape("group_indices", group_indices, len(x), "S")
    require_shape("bias", bias, groups, columns)
    require_below("group_indices", group_indices, groups)
    limits.check_tensor_size((group_indices.size, columns), x.itemsize)
    y: Array = xp.empty((*group_indices.shape, columns), x.dtype)
    for group in xp.unique(group_indices).tolist():
        rows, selections = xp.nonzero(group_indices == group)
        part = product(x[rows], weights[group])
        y[rows, selections] = part if bias is None else part + bias[group]
    return y


@op("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    equation = equation.replace(" ", "")
    if not _EQUATION.fullmatch(equation):
        raise InvalidModelError(f"its equation {quoted(equation)} is not of the form term,term->term.")
    terms, arrow, result = equation.partition("->")
    sizes, ellipsis = _label_sizes(terms.split(","), operands)
    labels = result.replace("...", "") if arrow else [label for label in sizes if terms.count(label) == 1]
    if len(set(labels)) != len(labels) or not set(labels) <= set(sizes):
        raise InvalidModelError(f"each output label of {quoted(equation)} must occur once, and in some operand too.")
    limits.check_tensor_size([*ellipsis, *(sizes[label] for label in labels)], operands[0].itemsize)
    xp, large = namespace(*operands), math.prod(sizes.values()) + sum(x.size for x in operands) > _SMALL_PRODUCT
    summed_ellipsis = bool(arrow) and "..." in terms and "..." not in result  # NumPy refuses to sum these axes.
    summed = [size for label, size in sizes.items() if label not in labels] + [*ellipsis] * summed_ellipsis
    wide = [x.astype(accumulator(x.dtype, math.prod(summed)), copy=False) for x in operands]
    y: Array = xp.einsum(equation + "..." * summed_ellipsis, *wide, optimize=large and len(operands) > 1)
    return y.sum(tuple(range(len(labels), y.ndim)), y.dtype) if summed_ellipsis else y


def _label_sizes(terms: list[str], operands: tuple[Array, ...]) -> tuple[dict[str, int], tuple[int, ...]]:
    """The size of each label's axis, and the shape that the ellipsis stands for. A size of 1 broadcasts."""
    if len(terms) != len(operands):
        raise InvalidModelError(f"its equation has {len(terms)} terms for {len(operands)} inputs.")
    sizes: dict[str, int] = {}
    spans = []
    for term, x in zip(terms, operands, strict=True):
        head, ellipsis, tail = term.partition("...")
        spare = x.ndim - len(head + tail)
        require(spare >= 0 if ellipsis else spare == 0, f"the term {quoted(term)} does not fit rank {x.ndim}.")
        spans.append(x.shape[len(head) : len(head) + spare])
        own: dict[str, int] = {}
        for label, size in zip(head + tail, x.shape[: len(head)] + x.shape[len(head) + spare :], strict=True):
            require(own.setdefault(label, size) == size, f"the diagonal in {quoted(term)} needs axes of one size.")
            known = sizes.get(label, 1)
            require(size == known or 1 in (size, known), f"the label {quoted(label)} has sizes {known} and {size}.")
            sizes[label] = size if known == 1 else known
    return sizes, broadcast_shape(*spans)


@op("Det")
def det(x: Array) -> Array:
    require_rank("X", x, 2)
    require(x.shape[-1] == x.shape[-2], f"the matrices must be square, but are {x.shape[-2]} by {x.shape[-1]}.")
    return namespace(x).linalg.det(x.astype(np.float64))
