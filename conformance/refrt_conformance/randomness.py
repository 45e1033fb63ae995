"""Judges models with random operators, whose expected values are one draw that no other generator repeats.

The backend runs the model many times without seeds. So does refrt, with the random operators replaced by the plain
definitions below, so that its own kernels are not their own judge. Both samples must fit one distribution.
"""

import copy
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx

import refrt
from refrt.model.structure import bodies, sorted_nodes
from refrt.model.tensors import read_tensor
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt_conformance import comparison
from refrt_conformance.backends.base import Backend, Prepared, Settings, as_proto
from refrt_conformance.case import Content, DataSet, Feeds, Tolerance
from refrt_conformance.comparison import StructureError, identical, paired_tensors, widened

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
_FALSE_ALARM = 1e-9
_MAX_DRAWS, _MIN_DRAWS, _SECONDS = 1000, 100, 5.0
_MAX_ELEMENTS = 2048
_LEVELS = np.linspace(0.1, 0.9, 9)
_STANDARD_ERRORS = 7.0


def is_random(model: onnx.ModelProto, feeds: Feeds) -> bool:
    return bool(_random_values(model, feeds))


def _random_values(model: onnx.ModelProto, feeds: Feeds) -> set[str]:
    """The values of the main graph that depend on a draw. If any function draws, all are taken to."""
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=1)

    def draws(node: onnx.NodeProto) -> bool:
        return node.op_type in RANDOM_OPERATORS or (node.op_type == "Dropout" and _may_train(node, opset, model, feeds))

    in_functions = any(draws(node) for function in model.functions for node in with_inner_nodes(function.node))
    calls = {function.name for function in model.functions} if in_functions else set()
    random: set[str] = set()
    for node in sorted_nodes(model.graph.node):
        within = with_inner_nodes([node])
        if any(draws(inner) or inner.op_type in calls or not random.isdisjoint(inner.input) for inner in within):
            random.update(filter(None, node.output))
    return random


def with_inner_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from with_inner_nodes(body.node)


def _may_train(node: onnx.NodeProto, opset: int, model: onnx.ModelProto, feeds: Feeds) -> bool:
    if opset <= 6:
        return not any(attribute.name == "is_test" and attribute.i for attribute in node.attribute)
    mode = node.input[2] if len(node.input) > 2 else ""
    stored = [tensor for tensor in model.graph.initializer if tensor.name == mode]
    constants = [other for other in model.graph.node if other.op_type == "Constant" and mode in other.output]
    stored += [attribute.t for other in constants for attribute in other.attribute if attribute.name == "value"]
    return bool(mode) and bool(np.any(feeds.get(mode, [*map(read_tensor, stored)] or True)))


def mismatch(backend: Backend, content: Content, data_set: DataSet, outputs: Sequence[Any]) -> str | None:
    """How a random model's results are wrong, if they are. `outputs` came from the model as it stands."""
    names, random = [value.name for value in content.model.graph.output], _random_values(content.model, data_set.feeds)
    for name, got, expected in zip(names, outputs, data_set.expected, strict=False):
        if name not in random and (difference := comparison.mismatch([got], [expected], content.tolerance, [name])):
            return difference
    model = _without_seeds(as_proto(content.path or content.model))
    oracle = refrt.load(model, providers=["reference"], optimization="none", operators=_plain_definitions())
    try:
        places = [place for place, _, _ in paired_tensors(outputs, data_set.expected, names)]
        drawn = _sample(backend.prepare(model, Settings()), data_set)
        wanted = _sample(lambda feeds: [*map(oracle.run(feeds).get, names)], data_set)
    except StructureError as error:
        return str(error)
    for place, first, got, due in zip(places, _elements(outputs, data_set), drawn, wanted, strict=True):
        if got.size and (reason := _misfit(np.vstack([first, got]), due, content.tolerance)):
            return f"{place} is not drawn from the right distribution: {reason}"
    return None


def _without_seeds(original: onnx.ModelProto) -> onnx.ModelProto:
    model = copy.deepcopy(original)
    for node in with_inner_nodes([*model.graph.node, *(n for function in model.functions for n in function.node)]):
        for attribute in [attribute for attribute in node.attribute if attribute.name == "seed"]:
            node.attribute.remove(attribute)
    return model


def _sample(run: Prepared, data_set: DataSet) -> list[Array]:
    """For each output tensor, a row of elements for each run."""
    rows: list[list[Array]] = []
    deadline = time.monotonic() + _SECONDS
    while len(rows) < _MIN_DRAWS or (len(rows) < _MAX_DRAWS and time.monotonic() < deadline):
        rows.append(_elements(run(data_set.feeds), data_set))
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _elements(outputs: Sequence[Any], data_set: DataSet) -> list[Array]:
    tensors = [tensor.reshape(-1) for _, tensor, _ in paired_tensors(outputs, data_set.expected)]
    picked = [tensor[:: tensor.size // _MAX_ELEMENTS + 1] for tensor in tensors]
    return [widened(np.array([*map(hash, x)]) if x.dtype == dtypes.STRING else x).real.copy() for x in picked]


def _misfit(got: Array, wanted: Array, tolerance: Tolerance) -> str | None:
    """Compares each element's distribution at nine quantiles, and then the elements pooled, which is sharper."""
    got, wanted = (np.nan_to_num(sample, nan=1e300, posinf=1e299, neginf=-1e299) for sample in (got, wanted))
    marks = np.quantile(wanted, _LEVELS, axis=0, method="nearest")[:, None]
    slack = tolerance.atol + tolerance.rtol * np.abs(marks)
    # Hoeffding's bound, over all the comparisons that are made.
    allowed = math.sqrt(math.log(4 * marks.size / _FALSE_ALARM) * (1 / len(got) + 1 / len(wanted)) / 2)
    for sign in (1, -1):
        beyond, due = sign * (got - marks) > slack, sign * (wanted - marks) > 0
        excess = beyond.mean(1) - due.mean(1)
        if excess.max() > allowed:
            level, element = np.unravel_index(excess.argmax(), excess.shape)
            return (
                f"an element lies {'above' if sign > 0 else 'below'} {marks[level, 0, element]:g} in "
                f"{beyond[level, :, element].mean():.0%} of draws, expected {due[level, :, element].mean():.0%}"
            )
        shares, due_shares = beyond.mean(2), due.mean(2)
        error = np.sqrt(shares.var(1) / len(got) + due_shares.var(1) / len(wanted)) + 2 / min(len(got), len(wanted))
        if (shares.mean(1) - due_shares.mean(1) > _STANDARD_ERRORS * error).any():
            return f"its elements lie too {'high' if sign > 0 else 'low'}, taken together"
    is_binary = wanted.size >= _MAX_DRAWS and np.isin(wanted, (0, 1)).all()
    if is_binary and not identical(got, got.round()).all():
        return "it holds fractions where only 0 and 1 can be drawn"
    return None


def _plain_definitions() -> refrt.OperatorRegistry:
    registry, random = refrt.OperatorRegistry(), np.random.default_rng(0)

    def typed(values: Any, dtype: int | None, like: Array | None = None) -> Array:
        return np.asarray(values).astype(like.dtype if like is not None and not dtype else dtypes.from_code(dtype or 1))

    @registry.op("Bernoulli", widen=False, pure=False)
    def bernoulli(x: Array, *, dtype: int | None, seed: None) -> Array:
        return typed(random.binomial(1, widened(x)), dtype, x)

    @registry.op("RandomUniform", pure=False)
    def uniform(*, shape: Sequence[int], dtype: int, low: float, high: float, seed: None) -> Array:
        return typed(random.uniform(low, high, shape), dtype)

    @registry.op("RandomUniformLike", widen=False, pure=False)
    def uniform_like(x: Array, *, dtype: int | None, low: float, high: float, seed: None) -> Array:
        return typed(random.uniform(low, high, x.shape), dtype, x)

    @registry.op("RandomNormal", pure=False)
    def normal(*, shape: Sequence[int], dtype: int, mean: float, scale: float, seed: None) -> Array:
        return typed(random.normal(mean, scale, shape), dtype)

    @registry.op("RandomNormalLike", widen=False, pure=False)
    def normal_like(x: Array, *, dtype: int | None, mean: float, scale: float, seed: None) -> Array:
        return typed(random.normal(mean, scale, x.shape), dtype, x)

    @registry.op("Multinomial", pure=False)
    def multinomial(x: Array, *, dtype: int, sample_size: int, seed: None) -> Array:
        noise = random.gumbel(size=(len(x), sample_size, x.shape[1]))
        return typed((widened(x)[:, None] + noise).argmax(-1), dtype)

    return registry
