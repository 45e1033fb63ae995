"""Tells whether a conversion has put numbers into coarser types, and so is meant to lose accuracy."""

import re

import onnx_ir as ir

from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.precision import unit
from refrt_conformance.arbiter.program import with_inner_nodes

_QUANTIZING = re.compile(r"^Q|Quant|Integer|NBits|Bnb4")
_MIN_WEIGHTS = 16


def narrowed_to(before: LiteralRun, after: LiteralRun) -> DType | None:
    """The coarsest type of which the converted model makes more use, if the original had finer numbers to give up."""
    old, new = _reals(before), _reals(after)
    finest = min((coarseness(dtype) for value, dtype in old.items() if not _is_restated(value)), default=1.0)
    for dtype in sorted(set(new.values()), key=lambda dtype: (-coarseness(dtype), dtype.name)):
        was, now = (sum(coarseness(other) >= coarseness(dtype) for other in side.values()) for side in (old, new))
        if now > was and coarseness(dtype) > finest and (dtype != dtypes.FLOAT32 or _has_fewer_doubles(old, new)):
            return dtype
    return None


def coarsest_type(run: LiteralRun) -> DType | None:
    return max(set(_reals(run).values()), key=coarseness, default=None)


def _reals(run: LiteralRun) -> dict[ir.Value, DType]:
    """The values that stand for real numbers, and lead to an output. A mask of bytes is none."""
    live, waiting = set(run.program.outputs), list(run.program.outputs)
    while waiting:
        if (node := waiting.pop().producer()) is not None:
            read = {value for inner in with_inner_nodes(node) for value in inner.inputs if value is not None} - live
            live |= read
            waiting += read
    return {v: dtype for v, dtype in run.types.items() if v in live and (dtype in dtypes.FLOATS or _is_coded(v, dtype))}


def _is_coded(value: ir.Value, dtype: DType) -> bool:
    if dtype not in dtypes.INTEGERS or dtype.itemsize > 2:
        return False
    if (weights := graphs.constant(value)) is not None and weights.size >= _MIN_WEIGHTS and weights.max() > 1:
        return True
    return any(node and _QUANTIZING.search(node.op_type) for node in (value.producer(), *value.consumers()))


def _is_restated(value: ir.Value) -> bool:
    """As are the float32 inputs and outputs of a float16 model."""
    producer = value.producer()
    return all(node.op_type == "Cast" for node in (*value.consumers(), *([producer] if producer else [])))


def _has_fewer_doubles(old: dict[ir.Value, DType], new: dict[ir.Value, DType]) -> bool:
    return list(new.values()).count(dtypes.FLOAT64) < list(old.values()).count(dtypes.FLOAT64)


def coarseness(dtype: DType) -> float:
    """Integers share one scale among many elements, so that only about half their bits count."""
    return float(2.0 ** -(dtypes.bit_width(dtype) / 2) if dtype in dtypes.INTEGERS else unit(dtype))
