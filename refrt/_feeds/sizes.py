"""Chooses a size for each axis that a model leaves open."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from refrt._feeds.uses import sizes_from_weights
from refrt.errors import InvalidInputError, listed, quoted, suggestion
from refrt.model import graphs
from refrt.model.types import dimensions
from refrt.values import dtypes

_BATCH_SIZE = 1
_SEQUENCE_SIZE = 16
_PAST_SIZE = 4
_IMAGE_SIZE = 224
_CHANNELS = 3
_CHUNK_SIZE = 512
"""The samples that a model for streams of audio takes at a time."""
SAMPLE_RATE = 16000
"""Also the length of other audio: one second."""

# The first pattern that a symbol's name matches gives its size.
_BY_NAME = {
    r"batch|beam|^(n|b|bs|bsz)$": _BATCH_SIZE,
    r"past|cache": _PAST_SIZE,
    r"channel|^c$": _CHANNELS,
    r"height|width|^(h|w)$": _IMAGE_SIZE,
    r"samples|audio|wave": SAMPLE_RATE,
}
_SEQUENCE_NAME = re.compile(r"seq|len|token|time|frame|phoneme|step", re.IGNORECASE)
_AUDIO_NAME = re.compile(r"audio|wav|speech|samples|input_values", re.IGNORECASE)
_CACHE_NAME = re.compile(r"past|cache", re.IGNORECASE)
_MEANINGLESS = ("?", "-1", "None", "*")
SAMPLE_RATE_NAME = re.compile(r"^sr$|sampl\w*rate", re.IGNORECASE)


class Sizes:
    """The shape of every input. Given values count first, then the user's wishes, the weights, and names."""

    def __init__(
        self,
        inputs: Sequence[ir.Value],
        dims: Mapping[str, int],
        shapes: Mapping[str, Sequence[int]],
        given: Mapping[str, Any],
    ) -> None:
        self._inputs = {str(value.name): value for value in inputs}
        self._declared = {name: _declared(value) for name, value in self._inputs.items()}
        self._fixed = {name: tuple(shape) for name, shape in shapes.items()}
        self._check_wishes(dims)
        if twice := [name for name in shapes if name in given]:
            raise InvalidInputError(f"input {quoted(twice[0])} has both a value and a shape.\nLeave one of them out.")
        self._fixed |= {name: tuple(value.shape) for name, value in given.items() if hasattr(value, "shape")}
        self._symbols = dict(dims)
        for name, shape in self._fixed.items():
            self._check_fit(name, shape, dims)
            self._bind(name, dict(enumerate(shape)))
        self._bound = frozenset(self._symbols)
        for name, value in self._inputs.items():
            self._bind(name, sizes_from_weights(value)[1])
        self._shapes = {name: self._choose(name) for name in self._inputs}
        self.sequence = self._sequence_length()
        self.past = self._past_length()
        self._stretch_masks()

    def __getitem__(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def size(self, name: str, axis: int) -> int:
        """An input's size along an axis. For a value that is no input it is 1, which any sequence reaches."""
        shape = self._shapes.get(name, ())
        return shape[axis] if 0 <= axis < len(shape) else 1

    def _check_wishes(self, dims: Mapping[str, int]) -> None:
        symbols = [size for shape in self._declared.values() for size in shape if isinstance(size, str)]
        known = list(dict.fromkeys([*symbols, *(term.strip() for s in symbols for term in re.split(r"[+*]", s))]))
        for symbol in dims:
            if symbol not in known:
                raise InvalidInputError(
                    f"no input has a dimension named {quoted(symbol)}.{suggestion(symbol, known)}\n"
                    f"The named dimensions are {listed(dict.fromkeys(symbols))}; give an input's shape to set others."
                )
        for name in self._fixed:
            if name not in self._inputs:
                raise InvalidInputError(
                    f"the model has no input {quoted(name)}.{suggestion(name, self._inputs)}\n"
                    f"Its inputs are {listed(self._inputs)}."
                )
        for name, sizes in [*((symbol, (size,)) for symbol, size in dims.items()), *self._fixed.items()]:
            if any(size < 0 for size in sizes):
                raise InvalidInputError(f"{quoted(name)} cannot have a negative size.")

    def _check_fit(self, name: str, shape: tuple[int, ...], dims: Mapping[str, int]) -> None:
        for symbol, size in zip(self._declared.get(name, ()), shape, strict=False):
            if isinstance(symbol, str) and dims.get(symbol, size) != size:
                raise InvalidInputError(
                    f"{quoted(symbol)} is set to {dims[symbol]}, but input {quoted(name)} makes it {size}.\n"
                    "Leave one of them out."
                )

    def _bind(self, name: str, sizes: Mapping[int, int]) -> None:
        declared = self._declared.get(name, ())
        for axis, size in sizes.items():
            if -len(declared) <= axis < len(declared) and isinstance(symbol := declared[axis], str):
                self._symbols.setdefault(symbol, size)

    def _choose(self, name: str) -> tuple[int, ...]:
        if name in self._fixed:
            return self._fixed[name]
        declared, needed = self._declared[name], sizes_from_weights(self._inputs[name])[1]
        shape = []
        for axis, size in enumerate(declared):
            if not isinstance(size, int):
                usual = needed.get(axis) or needed.get(axis - len(declared)) or self._by_position(name, axis)
                size = usual if size is None else self._symbol(size, usual)
            shape.append(size)
        return tuple(shape)

    def _symbol(self, symbol: str, usual: int) -> int:
        """Exporters also write sums and products of symbols, such as "past_sequence_length + 1"."""
        symbol = symbol.strip()
        if symbol in self._symbols:
            return self._symbols[symbol]
        if symbol.isdecimal():
            size = int(symbol)
        elif "+" in symbol:
            size = sum(self._symbol(term, usual) for term in symbol.split("+"))
        elif "*" in symbol:
            first, _, rest = symbol.partition("*")
            size = self._symbol(first, usual) * self._symbol(rest, usual)
        else:
            size = _by_name(symbol, usual)
        self._symbols[symbol] = size
        return size

    def _by_position(self, name: str, axis: int) -> int:
        declared, real = self._declared[name], graphs.dtype_of(self._inputs[name]) in dtypes.FLOATS
        rank, last = len(declared), axis == len(declared) - 1
        if real and last and rank <= 3 and _AUDIO_NAME.search(name):
            return SAMPLE_RATE
        if real and last and rank == 2 and any(map(SAMPLE_RATE_NAME.search, self._inputs)):
            return _CHUNK_SIZE
        if axis == 0 or "state" in name.lower():
            return _BATCH_SIZE
        if _CACHE_NAME.search(name):
            return _PAST_SIZE
        if rank == 4 and "mask" not in name.lower():
            channel_axis = 3 if declared[3] in (1, 3, 4) else 1  # Grey, RGB or RGBA last, or else channels first.
            return _CHANNELS if axis == channel_axis else _IMAGE_SIZE
        return _SEQUENCE_SIZE

    def _sequence_length(self) -> int:
        """The length of the tokens: the last size of the first input that looks like them."""
        tokens = [
            name
            for name, value in self._inputs.items()
            if graphs.dtype_of(value) in dtypes.INTEGERS and len(self[name]) == 2 and "mask" not in name.lower()
        ]
        others = [self[name][1] for name in self._inputs if len(self[name]) in (2, 3) and "mask" not in name.lower()]
        return self[tokens[0]][1] if tokens else next(iter(others), 1)

    def _past_length(self) -> int:
        for name, declared in self._declared.items():
            if _CACHE_NAME.search(name) and "encoder" not in name and len(self[name]) == len(declared) >= 3:
                return next((self[name][a] for a in (-2, -3) if not isinstance(declared[a], int)), 0)
        return 0

    def _stretch_masks(self) -> None:
        """A decoder's mask covers its cache and its new tokens, whatever the exporter called that size."""
        for name, declared in self._declared.items():
            if "mask" not in name.lower() or "encoder" in name or name in self._fixed or len(declared) < 2:
                continue
            size = declared[-1]
            shared = any(size in other for key, other in self._declared.items() if key != name)
            open_size = size is None or (isinstance(size, str) and size not in self._bound and not shared)
            if open_size and (self.past or len(declared) == 2):
                self._shapes[name] = (*self[name][:-1], self.past + self.sequence)


def _by_name(symbol: str, usual: int) -> int:
    for pattern, size in _BY_NAME.items():
        if re.search(pattern, symbol, re.IGNORECASE):
            return size
    is_audio = usual in (SAMPLE_RATE, _CHUNK_SIZE)  # Exporters call its length a sequence too.
    return _SEQUENCE_SIZE if _SEQUENCE_NAME.search(symbol) and not is_audio else usual


def _declared(value: ir.Value) -> tuple[int | str | None, ...]:
    if value.shape is None:
        return (None,) * (sizes_from_weights(value)[0] or 1)
    return tuple(None if size in _MEANINGLESS else size for size in dimensions(value.shape))
