"""Shapes to run before the first real call, and the feeds that stand for them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from refrt import limits
from refrt.errors import InvalidInputError, listed, quoted, suggestion
from refrt.session.meta import IoMeta
from refrt.values import dtypes
from refrt.values.allocator import checked_shape


class WarmupShape:
    """The sizes of one warm-up run: `WarmupShape(batch=1, sequence=128)`, or `WarmupShape({"x": (1, 3, 224, 224)})`.

    A number is the size of a symbolic dimension, and a list or tuple is an input's shape. An array is the input itself,
    for one whose content matters, such as a sample rate.
    """

    def __init__(self, sizes: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        if not isinstance(sizes, Mapping | None):
            raise InvalidInputError(f'a warm-up shape is a dict such as {{"x": (1, 8)}}, not {quoted(sizes)}.')
        self._dimensions: dict[str, int] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._arrays: dict[str, Any] = {}
        for name, value in {**(sizes or {}), **named}.items():
            what = f"the warm-up shape of {quoted(name)}"
            if isinstance(value, np.ndarray):
                self._arrays[name] = value
            elif isinstance(value, int | np.integer):
                (self._dimensions[name],) = checked_shape([value], what)
            else:
                self._shapes[name] = checked_shape(value, what)

    def __repr__(self) -> str:
        arrays = {name: array.shape for name, array in self._arrays.items()}
        return f"WarmupShape({ {**self._dimensions, **self._shapes, **arrays} })"


def as_warmup_shape(value: WarmupShape | Mapping[str, Any]) -> WarmupShape:
    return value if isinstance(value, WarmupShape) else WarmupShape(value)


def warmup_feeds(warmup: WarmupShape, inputs: Sequence[IoMeta], fill: int) -> dict[str, Any]:
    """Arrays of the warm-up's sizes for a model's `inputs`, with `fill` in every element."""
    metas = {meta.name: meta for meta in inputs}
    symbols = dict.fromkeys(size for meta in inputs for size in meta.shape or () if isinstance(size, str))
    _refuse_strangers(warmup._shapes, metas, "input")
    _refuse_strangers(warmup._dimensions, symbols, "symbolic dimension")
    sizes: dict[Any, int] = {}
    for name, shape in (warmup._shapes | {name: array.shape for name, array in warmup._arrays.items()}).items():
        declared = metas[name].shape if name in metas else None
        sizes |= {symbol: size for symbol, size in zip(declared or (), shape, strict=False) if symbol in symbols}
    sizes |= warmup._dimensions
    generated = [meta for meta in inputs if meta.name not in warmup._arrays and not meta.type.startswith("optional")]
    return warmup._arrays | {meta.name: _filled(meta, warmup._shapes.get(meta.name), sizes, fill) for meta in generated}


def _filled(meta: IoMeta, shape: tuple[int, ...] | None, sizes: Mapping[Any, int], fill: int) -> Any:
    if meta.dtype is None:
        raise InvalidInputError(f"input {quoted(meta.name)} is {meta.type}.\nWarm up by running a real example.")
    if shape is None:
        if meta.shape is None or not all(isinstance(size, int) or size in sizes for size in meta.shape):
            raise InvalidInputError(
                f"the warm-up leaves the shape of input {quoted(meta.name)} open: it is {meta.description}.\n"
                "Give the input's shape, or a size for each of its symbolic dimensions."
            )
        shape = tuple(size if isinstance(size, int) else sizes[size] for size in meta.shape)
    limits.check_tensor_size(shape, meta.dtype.itemsize)
    return np.full(shape, str(fill) if meta.dtype == dtypes.STRING else fill, meta.dtype)


def _refuse_strangers(names: Mapping[str, Any], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise InvalidInputError(
                f"the model has no {kind} {quoted(name)} to warm up.{suggestion(name, known)}\nIt has {listed(known)}."
            )
