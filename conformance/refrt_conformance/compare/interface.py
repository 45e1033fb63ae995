"""Pairs the inputs and outputs of two forms of a model, tells what has changed, and carries values across."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from refrt._feeds import generate_feeds
from refrt.errors import listed, quoted
from refrt.model.types import type_string
from refrt.ops.cast import finite_range
from refrt.session.loading import load_model
from refrt.session.meta import IoMeta, Quantization, meta_of
from refrt.values import dtypes
from refrt.values.arrays import Array, Value, describe
from refrt.values.dtypes import DType
from refrt_conformance import axes
from refrt_conformance.backends.base import Model
from refrt_conformance.case import Feeds
from refrt_conformance.compare.findings import Finding, Kind
from refrt_conformance.compare.layouts import fits, layouts, retyped
from refrt_conformance.comparison import widened

Pairs: TypeAlias = list[tuple[IoMeta, IoMeta]]


class Ports:
    """What one model declares."""

    def __init__(self, model: Model) -> None:
        loaded = load_model(model, None)
        graph = loaded.source.build().graph
        metas = {
            value: meta_of(value, loaded.quantization.get(str(value.name))) for value in (*graph.inputs, *graph.outputs)
        }
        self.inputs = [metas[value] for value in graph.inputs if value.const_value is None]
        self.defaults = {str(value.name) for value in graph.inputs if value.const_value is not None}
        self.outputs = [metas[value] for value in graph.outputs if value.name not in loaded.state.values()]
        self.state = set(loaded.state.values())
        """The hidden outputs of a TFLite model that carry its state. Its ONNX form shows them."""


class Interface:
    def __init__(self, original: Model, converted: Model) -> None:
        self._converted = converted
        self.before, self.after = Ports(original), Ports(converted)
        self.inputs = _paired(self.before.inputs, self.after.inputs)
        self.outputs = _paired(self.before.outputs, self.after.outputs)
        self._changes = {
            (finding.kind, role, name): finding
            for role, before, after, pairs in (
                ("input", self.before.inputs, self.after.inputs, self.inputs),
                ("output", self.before.outputs, self.after.outputs, self.outputs),
            )
            for name, finding in self._declared_changes(role, before, after, pairs)
        }

    @property
    def changes(self) -> list[Finding]:
        """Those that are declared, and those that the runs so far have shown."""
        return list(self._changes.values())

    def _declared_changes(
        self, role: str, before: Sequence[IoMeta], after: Sequence[IoMeta], pairs: Pairs
    ) -> Iterator[tuple[str, Finding]]:
        kept, successors = [a for a, _ in pairs], [b for _, b in pairs]
        for meta in before:
            if meta not in kept and meta.name not in self.after.state:
                yield meta.name, Finding(Kind.MISSING, f"The {role} {quoted(meta.name)} is missing.")
        for meta in after:
            if meta not in successors and meta.name not in self.before.state:
                yield meta.name, Finding(Kind.ADDED, f"The {role} {quoted(meta.name)} is new.")
        # A new one that comes first moves the others too.
        if list(after[: len(successors)]) != successors:
            old, new = (listed((meta.name for meta in side), len(side)) for side in (before, after))
            yield "", Finding(Kind.ORDER, f"The order of the {role}s has changed from {old} to {new}.")
        for a, b in pairs:
            subject, forms = f"The {role} {quoted(a.name)}", f"it was {a.description}, and is {b.description}"
            if a.name != b.name:
                yield a.name, Finding(Kind.NAMES, f"{subject} is now named {quoted(b.name)}.")
            if a.type != b.type and type_string(None) not in (a.type, b.type):
                yield a.name, Finding(Kind.TYPES, f"{subject} has another type: {forms}.")
            if _is_reshaped(a, b):
                yield a.name, Finding(Kind.SHAPES, f"{subject} has another shape: {forms}.")
            elif self._loses_axis(role, a, b):
                yield a.name, Finding(Kind.SIZES, f"{subject} has lost a dynamic axis: {forms}.")

    def _loses_axis(self, role: str, a: IoMeta, b: IoMeta) -> bool:
        """Optimizers fill in sizes of outputs that never varied. That is a loss only if a run shows another size."""
        if b.shape is None or a.shape is None:
            return role == "input" and b.shape is not None
        fed = {size for meta in self.before.inputs for size in meta.shape or () if axes.is_name(size)}
        return any(
            isinstance(new, int) and not isinstance(old, int) and (role == "input" or old in fed)
            for old, new in zip(a.shape, b.shape, strict=True)
        )

    def fixed_size(self, axis: axes.Axis) -> int | None:
        """The one size that the converted model takes along a dynamic axis of the original, if it takes only one."""
        for a, b in self.inputs:
            sizes = _in_the_order_of(a, b)
            for name, position in axis.places:
                if name == a.name and position < len(sizes) and isinstance(size := sizes[position], int):
                    return size
        return None

    def own_feeds(self, feeds: Feeds) -> Feeds:
        """Without those that are given for inputs that only the converted model has."""
        added = {meta.name for meta in self.after.inputs} - {meta.name for meta in self.before.inputs}
        return {name: value for name, value in feeds.items() if name not in added - self.before.defaults}

    def converted_feeds(self, feeds: Feeds) -> Feeds:
        """The original's feeds as the converted model takes them. A new input that has none gets a generated one."""
        needed = {meta.name for meta in self.after.inputs}
        fitted = {name: value for name, value in feeds.items() if name in needed | self.after.defaults}
        fitted |= {b.name: _carried(feeds[a.name], a, b, b.dtype, b.shape) for a, b in self.inputs if a.name in feeds}
        if needed <= fitted.keys():
            return fitted
        return fitted | generate_feeds(self._converted, given={n: x for n, x in fitted.items() if n in needed})

    def original_outputs(self, before: Sequence[Value], after: Sequence[Value]) -> dict[str, Value]:
        """The converted model's outputs under the original's names, and in its types and layouts if they can be."""
        old, new = (
            dict(zip(self.before.outputs, before, strict=True)),
            dict(zip(self.after.outputs, after, strict=True)),
        )
        carried = {}
        for a, b in self.outputs:
            x, y = old[a], new[b]
            carried[a.name] = y
            if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
                carried[a.name] = _carried(y, b, a, x.dtype, x.shape)
                self._observe(a, b, x, y, carried[a.name].shape == x.shape)
        return carried

    def _observe(self, a: IoMeta, b: IoMeta, x: Array, y: Array, is_comparable: bool) -> None:
        """A declaration may be stale, or absent."""
        subject, forms = f"The output {quoted(a.name)}", f"it was computed as {describe(x)}, and now as {describe(y)}"
        found = []
        if x.dtype != y.dtype:
            found.append(Finding(Kind.TYPES, f"{subject} has another type: {forms}."))
        if x.shape != y.shape and is_comparable:
            found.append(Finding(Kind.SHAPES, f"{subject} has another shape: {forms}."))
        if x.shape == y.shape and fits(x.shape, a.shape) and not fits(y.shape, b.shape):
            message = f"{subject} is now declared as {b.description}, but comes out as {describe(y)}."
            found.append(Finding(Kind.SIZES if len(b.shape or ()) == y.ndim else Kind.SHAPES, message))
        for finding in found:
            if finding.kind == Kind.TYPES or (Kind.SHAPES, "output", a.name) not in self._changes:
                self._changes.setdefault((finding.kind, "output", a.name), finding)


def _paired(before: Sequence[IoMeta], after: Sequence[IoMeta]) -> Pairs:
    """By name; then, in order, those of one type and shape, and of one shape; then the rest, if there are as many."""
    keys: list[Callable[[IoMeta], object]] = [lambda m: m.name, lambda m: (m.type, _sizes(m)), _sizes]
    successors: dict[int, IoMeta] = {}
    free = list(after)
    for key in keys:
        for position, meta in enumerate(before):
            if position not in successors and (alike := [other for other in free if key(other) == key(meta)]):
                successors[position] = alike[0]
                free.remove(alike[0])
    if len(rest := [position for position in range(len(before)) if position not in successors]) == len(free):
        successors.update(zip(rest, free, strict=True))
    return [(before[position], successors[position]) for position in sorted(successors)]


def _sizes(meta: IoMeta) -> tuple[int | None, ...] | None:
    return None if meta.shape is None else tuple(size if isinstance(size, int) else None for size in meta.shape)


def _is_reshaped(a: IoMeta, b: IoMeta) -> bool:
    old, new = _sizes(a), _sizes(b)
    if old is None or new is None:
        return False
    if len(old) != len(new) or any(None not in pair and pair[0] != pair[1] for pair in zip(old, new, strict=True)):
        return True
    return len(old) > 2 and old != new and new in ((old[0], *old[2:], old[1]), (old[0], old[-1], *old[1:-1]))


def _in_the_order_of(a: IoMeta, b: IoMeta) -> Sequence[int | None]:
    """The sizes of `b`, each in the place that its axis has in `a`."""
    old, new = _sizes(a), _sizes(b) or ()
    if old is None or len(old) != len(new) or not new:
        return ()
    orders = [new, (new[0], new[-1], *new[1:-1]), (new[0], *new[2:], *new[1:2])]
    return next((order for order in orders if all(n in (None, m) for n, m in zip(old, order, strict=False))), new)


def _carried(
    x: Any, source: IoMeta, target: IoMeta, dtype: DType | None, shape: Sequence[int | str | None] | None
) -> Any:
    """A value of one model's port as the other's holds it. What cannot be carried stays as it is."""
    if not isinstance(x, np.ndarray) or dtype is None:
        return x
    if source.quantization != target.quantization:
        x = _quantized(_dequantized(x, source.quantization), target.quantization, dtype)
    x = retyped(x, dtype)
    return next((layout.array for layout in layouts(x, shape)), x)


def _coefficients(x: Array, quantization: Quantization) -> tuple[Array, Array]:
    shape = [-1 if axis == quantization.axis else 1 for axis in range(x.ndim)]
    return np.reshape(quantization.scale, shape), np.reshape(quantization.zero_point, shape)


def _dequantized(x: Array, quantization: Quantization | None) -> Array:
    if quantization is None or x.dtype not in dtypes.INTEGERS:
        return x
    scale, zero = _coefficients(x, quantization)
    return np.asarray((widened(x) - zero) * scale)


def _quantized(x: Array, quantization: Quantization | None, dtype: DType) -> Array:
    if quantization is None or dtype not in dtypes.INTEGERS or x.dtype not in dtypes.FLOATS:
        return x
    scale, zero = _coefficients(x, quantization)
    return np.asarray(np.clip(np.rint(widened(x) / scale) + zero, *finite_range(dtype)), dtype)
