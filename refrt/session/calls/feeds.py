"""Checks a caller's feeds against the model's inputs, and gives them to kernels as read-only arrays."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from refrt.errors import InvalidInputError, listed, quoted, suggestion
from refrt.model.types import MapType, type_string
from refrt.session.meta import IoMeta, Quantization, meta_of
from refrt.values import dtypes, literals
from refrt.values.arrays import Array, Value, describe, read_only
from refrt.values.dtypes import DType
from refrt.values.sequence import TensorSequence
from refrt.values.tensor import Tensor

Symbols: TypeAlias = dict[str, tuple[int, str]]
"""The sizes that feeds have given to symbolic dimensions, and who gave each."""

Conversions: TypeAlias = Mapping[DType, DType]
"""The element types that a session computes in another."""


_UNRELATED_SIZES = ("?", "-1", "None", "*")
"""What exporters write in the place of a symbol for sizes that have nothing to do with one another."""


def converted(meta: IoMeta, conversions: Conversions) -> IoMeta:
    if meta.dtype is None or meta.dtype not in conversions:
        return meta
    dtype = conversions[meta.dtype]
    return dataclasses.replace(meta, type=f"tensor({dtypes.schema_name(dtype)})", dtype=dtype)


class Interface:
    """The inputs of a model, as a session takes them."""

    def __init__(self, graph: ir.Graph, conversions: Conversions, quantization: Mapping[str, Quantization]) -> None:
        self._conversions = conversions
        self.checkers = {str(v.name): InputChecker(v, conversions, quantization.get(str(v.name))) for v in graph.inputs}
        self.defaulted = frozenset(str(value.name) for value in graph.inputs if value.const_value is not None)
        self.required = tuple(checker.meta for name, checker in self.checkers.items() if name not in self.defaulted)

    def checker(self, name: str) -> "InputChecker":
        if not isinstance(name, str) or name not in self.checkers:
            raise InvalidInputError(
                f"the model has no input {quoted(name)}.{suggestion(name, self.checkers)}\n"
                f"Its inputs are {listed(meta.name for meta in self.required)}."
            )
        return self.checkers[name]

    def check_names(self, given: Collection[str]) -> None:
        for name in given:
            self.checker(name)
        for meta in self.required:
            if meta.name not in given and not self.checkers[meta.name].may_be_omitted:
                raise InvalidInputError(f"input {quoted(meta.name)} is missing.\nFeed it {meta.description}.")

    def widened(self, value: Value) -> Value:
        """A result in the session's own precision, even if its operator insists on another type."""
        if isinstance(value, TensorSequence):
            return TensorSequence(map(self.widened, value))
        if isinstance(value, np.ndarray) and value.dtype in self._conversions:
            return value.astype(self._conversions[value.dtype])
        return value


class InputChecker:
    """Admits the feeds of one input. Where the session computes in another type than the model, it takes both."""

    def __init__(
        self, value: ir.Value, conversions: Conversions | None = None, quantization: Quantization | None = None
    ) -> None:
        declared = meta_of(value, quantization)
        self.computed = converted(declared, conversions or {})
        # An arbiter is fed what the model declares, so that it sees the same numbers as the runtimes that it judges.
        self.meta = declared if self.computed.dtype == dtypes.FLOAT64 else self.computed
        self._declared_dtype = declared.dtype
        self._doubled = {old for old, new in (conversions or {}).items() if new == dtypes.FLOAT64}
        self._type: Any = value.type
        self._label = f"input {quoted(self.meta.name)}"

    @property
    def may_be_omitted(self) -> bool:
        return isinstance(self._type, ir.OptionalType)

    def takes_unchanged(self, dtype: DType) -> bool:
        return self.computed.dtype is not None and dtype == self.computed.dtype != dtypes.STRING

    def admit(self, feed: Any, symbols: Symbols | None) -> Value:
        """The feed as kernels take it. Without `symbols`, a symbolic dimension may have several sizes."""
        if self._declared_dtype is None or self.computed.dtype is None:
            return self._structure(feed, self._type)
        array = self._tensor(feed, self._declared_dtype, self.computed.dtype)
        self._check_shape(array.shape, symbols)
        return array

    def as_tensor(self, feed: Any) -> Tensor:
        try:
            return Tensor(feed)
        except InvalidInputError as error:
            raise InvalidInputError(f"{self._label}: {error}") from error

    def check_resident(self, tensor: Tensor, symbols: Symbols | None) -> None:
        """Check a tensor that is used where it is, and so cannot be converted."""
        if self.computed.dtype is None or tensor.dtype != self.computed.dtype:
            raise InvalidInputError(
                f"{self._label} is {describe(tensor)}, but the model wants {self.computed.description}.\n"
                "Bind a buffer of that type."
            )
        self._check_shape(tensor.shape, symbols)

    def _structure(self, feed: Any, kind: Any) -> Value:
        if isinstance(kind, ir.OptionalType):
            return None if feed is None else self._structure(feed, kind.elem_type)
        if isinstance(kind, ir.TensorType):
            declared = dtypes.from_code(kind.dtype)
            return self._tensor(feed, declared, dtypes.FLOAT64 if declared in self._doubled else declared)
        if isinstance(kind, ir.SequenceType) and isinstance(feed, list | tuple):
            dtype = dtypes.from_code(kind.elem_type.dtype) if isinstance(kind.elem_type, ir.TensorType) else None
            return TensorSequence([self._structure(item, kind.elem_type) for item in feed], dtype)
        if isinstance(kind, MapType) and isinstance(feed, Mapping):
            key_type = str if kind.key_type == ir.DataType.STRING else int | np.integer
            if all(isinstance(key, key_type) for key in feed):
                return {key: self._map_value(item, kind.elem_type) for key, item in feed.items()}
        raise InvalidInputError(
            f"{self._label} is {describe(feed)}, but the model wants {type_string(kind)}.\n"
            "Pass a list for a sequence, and a dict for a map."
        )

    def _map_value(self, item: Any, kind: Any) -> Value:
        value = self._structure(item.item() if isinstance(item, np.generic) else item, kind)
        return value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value

    def _tensor(self, feed: Any, declared: DType, dtype: DType) -> Array:
        if feed is None:
            raise InvalidInputError(f"{self._label} is None, but is not optional.\nFeed it {self.meta.description}.")
        array = feed if type(feed) is np.ndarray else self._as_array(feed, dtype)
        if dtype == dtypes.STRING and array.dtype.kind in "OUST":
            return self._strings(array)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        if array.dtype == declared != dtype:
            with np.errstate(over="ignore"):
                array = array.astype(dtype)
        if array.dtype != dtype:
            module = "np" if dtype.type.__module__ == "numpy" else "ml_dtypes"
            raise InvalidInputError(
                f"{self._label} is {dtypes.display_name(array.dtype)}, but the model wants {self.meta.description}.\n"
                f"Convert it with .astype({'str' if dtype == dtypes.STRING else f'{module}.{dtype.name}'})."
            )
        return read_only(array if array.flags.aligned else array.copy())

    def _as_array(self, feed: Any, dtype: DType) -> Array:
        """Arrays of other libraries keep their type; Python's numbers and lists take the model's, if they fit it."""
        try:
            if isinstance(feed, np.ndarray | np.generic):
                return np.asarray(feed)
            if hasattr(feed, "__dlpack__"):
                return self.as_tensor(feed).numpy()
            if dtype == dtypes.STRING and not hasattr(feed, "__array__"):
                return np.array(feed, object)  # NumPy's own strings drop the null characters at their end.
            return np.asarray(feed) if hasattr(feed, "__array__") else literals.as_type(feed, dtype)
        except literals.MisfitError as error:
            raise InvalidInputError(f"{self._label} has {error}.\nPass {self.meta.description}.") from error
        except (ValueError, TypeError, BufferError, RuntimeError) as error:
            raise InvalidInputError(
                f"{self._label} cannot be read as an array: {str(error)[:200]}\nPass {self.meta.description}."
            ) from error

    def _strings(self, array: Array) -> Array:
        texts = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else item for item in array.flat]
        if not all(isinstance(text, str) for text in texts):
            raise InvalidInputError(f"{self._label} holds objects other than strings.\nConvert it with .astype(str).")
        return np.array([str(text) for text in texts], object).reshape(array.shape)

    def _misfit(self, shape: tuple[int, ...]) -> str:
        return f"{self._label} has shape {list(shape)}, but the model wants {self.meta.description}"

    def _check_shape(self, shape: tuple[int, ...], symbols: Symbols | None) -> None:
        if (wanted := self.meta.shape) is None:
            return
        if len(shape) != len(wanted):
            hint = "Add the missing axis, as with x[None]." if len(shape) == len(wanted) - 1 else "Reshape it."
            raise InvalidInputError(f"{self._misfit(shape)}, of rank {len(wanted)}.\n{hint}")
        for axis, (size, declared) in enumerate(zip(shape, wanted, strict=True)):
            if isinstance(declared, int) and size != declared:
                raise InvalidInputError(f"{self._misfit(shape)}.\nGive axis {axis} the size {declared}.")
            if isinstance(declared, str) and symbols is not None and declared not in _UNRELATED_SIZES:
                other, giver = symbols.setdefault(declared, (size, self._label))
                if other != size:
                    raise InvalidInputError(
                        f"{self._label} makes {quoted(declared)} {size}, but {giver} makes it {other}.\n"
                        "Give both the same size along that axis."
                    )


def checked_list(items: Any, kind: type, name: str) -> tuple[Any, ...]:
    if isinstance(items, kind):
        raise InvalidInputError(f"{name} is a list.\nWrite {name}=[{quoted(items) if kind is str else 'binding'}].")
    found = tuple(items) if isinstance(items, Iterable) else (items,)
    for item in found:
        if not isinstance(item, kind):
            raise InvalidInputError(f"{name} is a list of {kind.__name__}, but holds a {type(item).__name__}.")
    return found
