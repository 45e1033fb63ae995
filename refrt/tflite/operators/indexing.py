"""Operators that read or write elements at indices that data gives."""

import numpy as np

from refrt.tflite import quantized
from refrt.tflite.call import TfliteCall
from refrt.tflite.graph import Term
from refrt.tflite.operand import Operand, checked_axis, expect, laid_out
from refrt.tflite.operators.registry import Result, lowers


@lowers("GATHER", moves=True)
def gather(call: TfliteCall, x: Operand, indices: Operand) -> Result:
    axis, positions = checked_axis(call.options.axis, x.rank), indices.term
    positions = positions if positions.dtype == np.int32 else positions.cast(np.int64)
    batch = call.options.batch_dims + (indices.rank if call.options.batch_dims < 0 else 0)
    expect(0 <= batch <= min(axis, indices.rank), f"it has {call.options.batch_dims} batch axes before axis {axis}.")
    if axis == 0 and x.source is not None and x.source.quantization is not None:
        return quantized.real_rows(x.source, x.source.quantization, positions)
    if batch == 0 and indices.rank == 1:
        return x.holding(x.stored.op("Gather", positions, axis=x.axis(axis)))
    if batch == 0:
        return x.term.op("Gather", positions, axis=axis)
    # GatherND indexes the axis that follows the batch axes, so the ones between move behind it, and back.
    moved = x.arranged([*range(batch), axis, *(a for a in range(batch, x.rank) if a != axis)])
    y = moved.op("GatherND", positions.cast(np.int64).unsqueeze(-1), batch_dims=batch)
    end = axis + indices.rank - batch
    return laid_out(y, [*range(batch), *range(axis, end), *range(batch, axis), *range(end, y.rank)])


@lowers("GATHER_ND", moves=True)
def gather_nd(call: TfliteCall, x: Operand, indices: Operand) -> Term:
    return x.term.op("GatherND", indices.term.cast(np.int64))


@lowers("EMBEDDING_LOOKUP")
def embedding_lookup(call: TfliteCall, indices: Operand, table: Operand) -> Term:
    table = table.source or table
    if table.quantization is None or call.dtype == table.dtype:
        return table.term.op("Gather", indices.term).cast(call.dtype)
    return quantized.real_rows(table, table.quantization, indices.term).cast(call.dtype)


@lowers("ONE_HOT")
def one_hot(call: TfliteCall, indices: Operand, depth: Operand, on: Operand, off: Operand) -> Term:
    """Unlike in ONNX's OneHot, a negative index matches nothing."""
    axis = checked_axis(call.options.axis, indices.rank + 1)
    classes = call.graph.arange(depth.term.cast(np.int64)).unsqueeze(*range(1, indices.rank + 1 - axis))
    return indices.term.cast(np.int64).unsqueeze(axis).op("Equal", classes).where(on.term.reshape(), off.term.reshape())


@lowers("WHERE")
def where(call: TfliteCall, condition: Operand) -> Term:
    found = condition.term.cast(np.bool_).op("NonZero").refined((condition.rank, None))
    return found.op("Transpose", perm=[1, 0])


@lowers("BUCKETIZE")
def bucketize(call: TfliteCall, x: Operand) -> Operand:
    passed = x.stored.cast(np.float64).unsqueeze(-1).op("GreaterOrEqual", call.options.boundaries.astype(np.float64))
    return x.holding(passed.cast(np.int32).op("ReduceSum", [-1], keepdims=0))


@lowers("SCATTER_ND")
def scatter_nd(call: TfliteCall, indices: Operand, updates: Operand, shape: Operand) -> Term:
    zeros = call.graph.full(shape.term.cast(np.int64), 0, updates.dtype)
    return zeros.op("ScatterND", indices.term.cast(np.int64), updates.term, reduction="add")


@lowers("SPARSE_TO_DENSE")
def sparse_to_dense(call: TfliteCall, indices: Operand, shape: Operand, values: Operand, default: Operand) -> Term:
    positions = indices.term.cast(np.int64)
    positions = positions if indices.rank == 2 else positions.reshape(-1, 1)
    background = default.term.reshape().op("Expand", shape.term.cast(np.int64))
    return background.op("ScatterND", positions, values.term.op("Expand", positions.size(0)))


def _segments(call: TfliteCall, x: Operand, ids: Term, count: Term, reduction: str) -> Term:
    extent = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    neutral = {"add": 0, "mul": 1, "max": extent.min, "min": extent.max}[reduction]
    # Rows with a negative id are dropped: they go to one more segment, which is cut off.
    start = call.graph.full(call.graph.vector(count + 1, *x.sizes()[ids.rank :]), neutral, x.dtype)
    targets = (ids < 0).where(count.reshape(), ids).unsqueeze(-1)
    y = start.refined((None, *x.shape[ids.rank :])).op("ScatterND", targets, x.term, reduction=reduction)
    return y.narrow(0, 0, count)


@lowers("SEGMENT_SUM")
def segment_sum(call: TfliteCall, x: Operand, ids: Operand) -> Term:
    wide = ids.term.cast(np.int64)
    return _segments(call, x, wide, wide.op("ReduceMax").op("Max", -1) + 1, "add")


_REDUCTIONS = {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}


@lowers(*(f"UNSORTED_SEGMENT_{name}" for name in _REDUCTIONS))
def unsorted_segments(call: TfliteCall, x: Operand, ids: Operand, count: Operand) -> Term:
    reduction = _REDUCTIONS[call.name.rpartition("_")[2]]
    return _segments(call, x, ids.term.cast(np.int64), count.term.cast(np.int64).reshape(1), reduction)


def _on_diagonal(rows: Term, columns: Term) -> Term:
    return rows.graph.arange(rows).unsqueeze(1).op("Equal", rows.graph.arange(columns))


@lowers("MATRIX_DIAG")
def matrix_diag(call: TfliteCall, diagonal: Operand) -> Term:
    return _on_diagonal(diagonal.size(-1), diagonal.size(-1)).where(diagonal.term.unsqueeze(-1), 0)


@lowers("MATRIX_SET_DIAG")
def matrix_set_diag(call: TfliteCall, x: Operand, diagonal: Operand) -> Term:
    rows = x.size(-2)
    by_row = diagonal.term.op("Gather", call.graph.arange(rows).op("Min", diagonal.size(-1) - 1), axis=-1)
    return _on_diagonal(rows, x.size(-1)).where(by_row.unsqueeze(-1), x.term)
