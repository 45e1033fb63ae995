"""Makes feeds that a model accepts, from a seed."""

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt import limits
from refrt._feeds.sizes import SAMPLE_RATE, SAMPLE_RATE_NAME, Sizes
from refrt._feeds.uses import demands_on, known_keys
from refrt.errors import InvalidInputError, quoted
from refrt.model.source import ModelLike
from refrt.model.types import MapType
from refrt.session.loading import load_model
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

_ITEMS = 3
_SMALL_INTEGERS = 10
_UNSIGNED_FLOAT = dtypes.from_schema_name("float8e8m0")
_WORDS = np.array(["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"], object)


def generate_feeds(
    model: ModelLike,
    *,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    given: Mapping[str, Any] | None = None,
    signature: str | None = None,
) -> dict[str, Any]:
    """A value for each input that needs one, in graph order.

    `dims` sets named dimensions and `shapes` whole inputs. Values in `given` are kept, and the others fit their sizes.
    """
    if seed < 0:
        raise InvalidInputError(f"a seed cannot be negative, but it is {seed}.")
    given = given or {}
    graph = load_model(model, signature).source.build().graph
    inputs = {str(value.name): value for value in graph.inputs if value.const_value is None}
    sizes = Sizes(list(inputs.values()), dims or {}, shapes or {}, given)
    feeds = {
        name: given[name] if name in given else _Generator(value, sizes, seed).value(value.type)
        for name, value in inputs.items()
    }
    return {**feeds, **given}


class _Generator:
    """Draws one input. Each has its own stream, so giving one input a value leaves the others as they were."""

    def __init__(self, value: ir.Value, sizes: Sizes, seed: int) -> None:
        self._input, self._name = value, str(value.name)
        self._sizes, self._shape = sizes, sizes[self._name]
        self._demands = demands_on(value)
        self._random = np.random.default_rng([seed, zlib.crc32(self._name.encode(errors="replace"))])

    def value(self, value_type: Any) -> Any:
        if isinstance(value_type, ir.OptionalType):
            return self.value(value_type.elem_type)
        if isinstance(value_type, ir.SequenceType):
            return [self.value(value_type.elem_type) for _ in range(_ITEMS)]
        if isinstance(value_type, MapType):
            usual_keys = list(_WORDS[:_ITEMS]) if value_type.key_type == ir.DataType.STRING else range(_ITEMS)
            keys = known_keys(self._input, value_type.key_type) or usual_keys
            return dict(zip(keys, self._tensor(dtypes.from_code(value_type.dtype), (len(keys),)), strict=True))
        if value_type is None:
            raise InvalidInputError(f"input {quoted(self._name)} has no type, so none can be made.\nGive it a value.")
        return self._tensor(dtypes.from_code(value_type.dtype), self._shape)

    def _tensor(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        limits.check_tensor_size([size or 1 for size in shape], dtypes.FLOAT64.itemsize)  # As they are drawn.
        if dtype == dtypes.STRING:
            return np.array(self._random.choice(_WORDS, shape), object)
        if self._named("mask"):
            # A mask of reals is added to scores if it has their rank, and otherwise multiplies.
            is_added = dtype in dtypes.FLOATS and len(shape) == 4 and self._named("att")
            return np.full(shape, not is_added, dtype)
        if dtype == dtypes.BOOL:
            drawn = np.full(shape, self._sizes.past > 0) if self._named("use_cache") else self._booleans(shape)
        elif dtype in dtypes.INTEGERS or self._demands.bound not in (None, 1):
            drawn = self._integers(dtype, shape)
        else:
            drawn = self._reals(dtype, shape)
        return np.asarray(drawn).astype(dtype, order="C")

    def _booleans(self, shape: tuple[int, ...]) -> Array:
        return self._random.random(shape) < 0.5

    def _integers(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        sizes, demands = self._sizes, self._demands
        smallest, largest = _whole_numbers(dtype)
        if dtype in dtypes.INTEGERS and dtype.itemsize == 1 and demands.bound is None:
            return self._random.integers(1 if demands.positive else smallest, largest + 1, shape)
        largest = min(largest, (demands.bound or largest + 1) - 1)
        if self._named("position|pos_ids") and shape:
            return np.broadcast_to(np.minimum(sizes.past + np.arange(shape[-1]), largest), shape)
        if self._named("token_type|segment|type_ids"):
            return np.zeros(shape, np.int64)
        if (fixed := self._fixed_integer(shape)) is not None:
            return np.full(shape, min(fixed, largest))
        if demands.bound is None:
            largest = min(largest, _SMALL_INTEGERS - 1)
        return self._random.integers(min(int(demands.positive), largest), largest, shape, endpoint=True)

    def _fixed_integer(self, shape: tuple[int, ...]) -> int | None:
        """The one value that an input can have if it describes the others."""
        total = self._sizes.past + self._sizes.sequence
        if self._named(SAMPLE_RATE_NAME.pattern):
            return SAMPLE_RATE
        if self._named("seqlens_k"):
            return total - 1
        if self._demands.lengths_of is not None:
            name, axis = self._demands.lengths_of
            return self._sizes.size(name, axis)
        if len(shape) <= 1 and self._named(r"length|(^|_)lens?$"):
            if self._named("total"):
                return total
            return self._sizes.past if self._named("past") else self._sizes.sequence
        return 1 if self._demands.counts else None

    def _reals(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        if dtype.kind == "c":
            return self._random.standard_normal(shape) + 1j * self._random.standard_normal(shape)
        if self._demands.positive or self._named("scale|speed|temperature") or dtype == _UNSIGNED_FLOAT:
            return self._random.uniform(0.5, 1.5, shape)
        return self._random.standard_normal(shape, np.float64 if dtype == dtypes.FLOAT64 else np.float32)

    def _named(self, pattern: str) -> bool:
        return re.search(pattern, self._name, re.IGNORECASE) is not None


def _whole_numbers(dtype: DType) -> tuple[int, int]:
    """The smallest and largest of an integer type. For floats that serve as indices, those that float16 holds."""
    if dtype not in dtypes.INTEGERS:
        return 0, 1 << 11
    count = 1 << dtypes.bit_width(dtype)
    return (0, count - 1) if dtype.name.startswith("u") else (-count // 2, count // 2 - 1)
