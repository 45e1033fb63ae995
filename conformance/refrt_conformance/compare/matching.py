"""Pairs the values of a converted model with those of its original."""

import collections
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from refrt.model import graphs
from refrt.ops.cast import finite_range
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.arbiter.program import Program
from refrt_conformance.comparison import is_float, widened
from refrt_conformance.distance import relative_error

# What quantizers and float16 converters add to the name of a value that they wrap.
_WRAPPING = re.compile(r"_quantized$|_QuantizeLinear_Input$|_cast_to_fp(16|32)$|_fp16$")
_ALIKE = 0.05
_MIN_TO_RECOGNIZE = 8
_SAMPLE = 4096
# These only restate a value in another type, so their error belongs to the node that reads them.
_WRAPPERS = frozenset({"Cast", "DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"})


@dataclass(frozen=True)
class _Coding:
    """How a tensor stands for real numbers."""

    scale: float = 1.0
    zero_point: float = 0.0
    bounds: tuple[float, float] = (-np.inf, np.inf)
    """Where the quantization that follows saturates. Quantizers leave a Relu or a Clip to that."""

    def decode(self, stored: Array) -> Array:
        return np.asarray(np.clip((widened(stored) - self.zero_point) * self.scale, *self.bounds))

    def encode(self, real: Array, like: Array) -> Array:
        if like.dtype not in dtypes.INTEGERS:
            return real.astype(like.dtype)
        limits = np.iinfo(like.dtype)
        return np.asarray(np.clip(np.rint(real / self.scale) + self.zero_point, limits.min, limits.max), like.dtype)


@dataclass(frozen=True)
class Twin:
    original: ir.Value
    exact: Array
    coding: _Coding


def find_twins(
    original: Program,
    exact: Mapping[ir.Value, Value],
    converted: Program,
    values: Mapping[ir.Value, Value],
    renamed: Mapping[str, str],
) -> dict[ir.Value, Twin]:
    """By the value's name, else by its node's name, else by being nearly equal; and always of one shape.

    `renamed` has the original's name for each output of the converted model.
    """
    candidates = {v: x for v, x in exact.items() if v.producer() is not None and is_float(x)}
    by_name = {str(value.name): value for value in candidates}
    by_name |= {new: by_name[old] for new, old in renamed.items() if old in by_name}
    by_node = {(node.name, node.op_type): node for node in original.graph if node.name}
    by_shape = collections.defaultdict(list)
    for value, array in candidates.items():
        by_shape[array.shape].append(value)
    twins = {}
    for node in converted.graph:
        for position, value in enumerate(node.outputs):
            coding = _coding(node, value, values[value])
            if coding is None:
                continue
            namesake = by_node.get((node.name or "", node.op_type))
            named = [by_name.get(str(value.name)), by_name.get(_WRAPPING.sub("", str(value.name)))]
            named += namesake.outputs[position : position + 1] if namesake else ()
            fitting = [v for v in named if v in candidates and candidates[v].shape == values[value].shape]
            if not fitting and node.op_type not in _WRAPPERS:
                fitting = _lookalikes(coding.decode(values[value]), by_shape[values[value].shape], candidates)
            if fitting:
                twin = fitting[0]
                if coding != _Coding():
                    twin = _with_activation(twin, coding.decode(values[value]), candidates)
                twins[value] = Twin(twin, candidates[twin], coding)
    return twins


def _with_activation(twin: ir.Value, actual: Array, exact: Mapping[ir.Value, Array]) -> ir.Value:
    """A quantized value may keep its name and yet stand for the result of the activation that read it."""
    activated = [use.node.outputs[0] for use in twin.uses() if use.node.op_type in ("Clip", "Relu") and use.idx == 0]
    return min([twin, *activated], key=lambda value: relative_error(actual, exact[value]))


def _coding(node: ir.Node, value: ir.Value, result: Value) -> _Coding | None:
    """A quantized operator takes its output's scale and zero point as the last such pair, or as the first inputs."""
    if is_float(result):
        readers = [use.node for use in value.uses()]
        if len(readers) != 1 or readers[0].op_type != "QuantizeLinear" or len(readers[0].inputs) < 3:
            return _Coding()
        scale, zero = _scalars(readers[0])[1:3]
        if scale is None or zero is None or zero.dtype not in dtypes.INTEGERS:
            return _Coding()
        low, high = ((end - float(zero.item())) * float(scale.item()) for end in finite_range(zero.dtype))
        return _Coding(bounds=(low, high))
    if not node.op_type.startswith(("QLinear", "QGemm")):
        return None
    pairs = [
        _Coding(float(scale.item()), float(zero.item()))
        for scale, zero in itertools.pairwise(_scalars(node))
        if scale is not None and zero is not None and is_float(scale) and zero.dtype == result.dtype
    ]
    return pairs[0 if node.op_type == "QLinearConcat" else -1] if pairs else None


def _scalars(node: ir.Node) -> list[Array | None]:
    return [graphs.constant(v) if v and v.const_value and v.const_value.size == 1 else None for v in node.inputs]


def _lookalikes(array: Array, pool: list[ir.Value], exact: Mapping[ir.Value, Array]) -> list[ir.Value]:
    if array.size < _MIN_TO_RECOGNIZE or not pool:
        return []
    places = np.random.default_rng(0).integers(0, array.size, min(array.size * 2, _SAMPLE))
    errors = {value: relative_error(array.flat[places], exact[value].flat[places]) for value in pool}
    best = min(errors, key=errors.__getitem__)
    return [best] if errors[best] < _ALIKE else []
