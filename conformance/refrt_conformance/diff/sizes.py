"""Proposes smaller forms of a trial: with one data set, or with tensors cut in half."""

import collections
import copy
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from refrt.model.tensors import read_tensor
from refrt.values.arrays import Array
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.arbiter.validity import is_valid

_Axis: TypeAlias = tuple[str, int]
"""A tensor's name, and one of its axes."""
_Half: TypeAlias = Callable[[int], slice]

_HALVES: tuple[_Half, ...] = (lambda size: slice(_halved(size)), lambda size: slice(size // 2, None))
_SHAPE_OPERANDS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1}


def smaller_trials(trial: Trial) -> Iterator[Trial]:
    """The boldest first. They pass onnx's checker, but only a run tells whether their operands still fit."""
    model = trial.model
    if not isinstance(model, onnx.ModelProto):
        return
    if len(trial.feeds) > 1:
        yield from (Trial(model, [feeds]) for feeds in trial.feeds)
    for sizes, axes in _axes_by_size(model, trial):
        # Axes of one size are often one dimension, and must shrink together. A symbol says that they are.
        singles = [[axis] for axis in axes if len(axes) > 1 and not _is_symbolic(model, axis)]
        for chosen, half in itertools.product([axes, *singles], _HALVES):
            smaller = _cut_model(model, chosen, half)
            if chosen is axes and len(set(sizes)) == 1:
                _replace_size(smaller, sizes[0], _halved(sizes[0]))
            if is_valid(smaller):
                yield Trial(smaller, [{n: _cut(n, x, chosen, half) for n, x in feeds.items()} for feeds in trial.feeds])


def _halved(size: int) -> int:
    return size - size // 2


def _axes_by_size(model: onnx.ModelProto, trial: Trial) -> list[tuple[tuple[int, ...], list[_Axis]]]:
    """The axes of the feeds and weights that can shrink, by their size in each data set, the longest first."""
    steering = _shape_operands(model)
    shapes = {t.name: [tuple(t.dims)] * len(trial.feeds) for t in model.graph.initializer if t.name not in steering}
    for name in trial.feeds[0]:
        if name not in steering and all(isinstance(feeds[name], np.ndarray) for feeds in trial.feeds):
            shapes[name] = [feeds[name].shape for feeds in trial.feeds]
    found = collections.defaultdict(list)
    for name, in_each_set in shapes.items():
        for axis, sizes in enumerate(zip(*in_each_set, strict=False)):
            if max(sizes) > 1:
                found[sizes].append((name, axis))
    return sorted(found.items(), key=lambda pair: -max(pair[0]))


def _shape_operands(model: onnx.ModelProto) -> set[str]:
    nodes = (node for node in model.graph.node if node.op_type in _SHAPE_OPERANDS)
    return {name for node in nodes for name in node.input[_SHAPE_OPERANDS[node.op_type] :]}


def _declared_dims(model: onnx.ModelProto) -> Iterator[tuple[_Axis, onnx.TensorShapeProto.Dimension]]:
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            yield (value.name, axis), dim


def _is_symbolic(model: onnx.ModelProto, axis: _Axis) -> bool:
    return any(declared == axis and dim.dim_param for declared, dim in _declared_dims(model))


def _cut(name: str, value: Any, axes: Collection[_Axis], half: _Half) -> Any:
    if all(name != cut for cut, _ in axes):
        return value
    index = tuple(half(size) if (name, axis) in axes else slice(None) for axis, size in enumerate(value.shape))
    return value[index].copy()


def _cut_model(original: onnx.ModelProto, axes: Collection[_Axis], half: _Half) -> onnx.ModelProto:
    model, names = copy.deepcopy(original), {name for name, _ in axes}
    for tensor in model.graph.initializer:
        if tensor.name in names:
            _store(tensor, _cut(tensor.name, read_tensor(tensor), axes, half))
    for axis, dim in _declared_dims(model):
        if axis in axes and dim.HasField("dim_value"):
            dim.dim_value = _halved(dim.dim_value)
    return model


def _replace_size(model: onnx.ModelProto, old: int, new: int) -> None:
    """Follow a dimension that has shrunk in the shapes that the model spells out, and in a depthwise convolution."""
    steering = _shape_operands(model)
    for tensor in model.graph.initializer:
        if tensor.name in steering:
            shape = read_tensor(tensor)
            _store(tensor, np.where(shape == old, new, shape))
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "group" and attribute.i == old:
            attribute.i = new


def _store(tensor: onnx.TensorProto, array: Array) -> None:
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
