"""Operators that reduce, accumulate or rank along axes."""

import math

import numpy as np

from refrt.tflite import quantized
from refrt.tflite.call import TfliteCall
from refrt.tflite.graph import Term
from refrt.tflite.operand import Operand, checked_axis
from refrt.tflite.operators.registry import Result, lowers
from refrt.tflite.quantized import real

_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    "REDUCE_PROD": "ReduceProd",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_ALL": "ReduceMin",
}


@lowers(*_REDUCTIONS)
def reduce(call: TfliteCall, x: Operand, axes: Operand) -> Operand:
    levels, x, op_type, keep = x, real(x), _REDUCTIONS[call.name], int(call.options.keep_dims)
    if axes.stored.constant is None:
        chosen = axes.term.cast(np.int64).reshape(-1)
        return call.finish(Operand(x.term.op(op_type, chosen, keepdims=keep, noop_with_empty_axes=1)))
    reduced = sorted({checked_axis(axis, x.rank) for axis in axes.integers("axes")})
    if not reduced:
        return call.finish(x)
    held = sorted(map(x.axis, reduced))
    sizes = [x.shape[axis] or 0 for axis in reduced]
    if call.name == "MEAN" and call.program.reference_rounding and levels.is_quantized and all(sizes):
        total = quantized.centered(levels, np.int64).op("ReduceSum", held, keepdims=keep)
        y = _divided(total, math.prod(sizes), levels.scale / float(call.quantization.scale))
        return call.finish_steps(x.holding(y) if keep else x.without(y, reduced))
    if x.dtype == np.bool_:  # By counting, which also gives an empty tensor its right answer.
        is_any = call.name == "REDUCE_ANY"
        found = (x.stored if is_any else x.stored.op("Not")).cast(np.int32).op("ReduceSum", held, keepdims=keep)
        y = found > 0 if is_any else found < 1
    else:
        y = x.stored.op(op_type, held, keepdims=keep)
    return call.finish(x.holding(y) if keep else x.without(y, reduced))


def _divided(total: Term, count: int, factor: float) -> Term:
    """The count divides the multiplier rather than the sum."""
    multiplier, exponent = quantized.split_multiplier(factor)
    shift = min(count.bit_length() - 1, 31 + int(exponent))
    return quantized.multiply(total, np.asarray((multiplier << shift) // count), exponent - shift)


@lowers("ARG_MAX", "ARG_MIN")
def arg_extreme(call: TfliteCall, x: Operand, axis: Operand) -> Operand:
    reduced = checked_axis(axis.integer("axis"), x.rank)
    y = x.stored.op("ArgMax" if call.name == "ARG_MAX" else "ArgMin", axis=x.axis(reduced), keepdims=0)
    return x.without(y.cast(call.dtype), [reduced])


@lowers("CUMSUM")
def cumsum(call: TfliteCall, x: Operand, axis: Operand) -> Operand:
    held = np.array(x.axis(axis.integer("axis")), np.int64)
    return x.holding(
        x.stored.op("CumSum", held, exclusive=int(call.options.exclusive), reverse=int(call.options.reverse))
    )


@lowers("TOPK_V2")
def top_k(call: TfliteCall, x: Operand, k: Operand) -> list[Result]:
    values, indices = call.graph.ops("TopK", 2, x.stored, k.term.cast(np.int64).reshape(1), axis=x.axis(-1))
    return [x.holding(values), x.holding(indices.cast(call.output_dtype(1)))]


@lowers("UNIQUE")
def unique(call: TfliteCall, x: Operand) -> list[Term]:
    values, _, positions = call.graph.ops("Unique", 3, x.term, sorted=0)
    return [values.refined((None,)), positions.refined(x.shape).cast(call.output_dtype(1))]
