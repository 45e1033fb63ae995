"""Operators on text. String tensors are object arrays of `str`, so these run on the host, element by element."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError, quoted
from refrt.ops.broadcasting import check_broadcast
from refrt.ops.checks import one_of, require
from refrt.ops.registry import op
from refrt.values import dtypes
from refrt.values.arrays import Array

_DOTTED_I_LANGUAGES = ("tr", "az")


def _string_array(items: Iterable[str]) -> Array:
    return np.array(list(items), dtypes.STRING)


@op("StringConcat", since=20, device=False)
def string_concat(x: Array, y: Array) -> Array:
    check_broadcast(x, y)
    return np.asarray(x + y, dtypes.STRING)


@op("StringSplit", since=20, device=False)
def string_split(x: Array, *, delimiter: str | None, maxsplit: int | None) -> tuple[Array, Array]:
    most = -1 if maxsplit is None else maxsplit
    # Python's split leaves trailing white space on the part after the last split; the spec removes it.
    rows = [text.split(delimiter, most) if delimiter else text.rstrip().split(None, most) for text in x.flat]
    return padded_rows(rows, x.shape, ""), np.array([len(row) for row in rows], np.int64).reshape(x.shape)


def padded_rows(rows: Sequence[Sequence[str]], shape: tuple[int, ...], fill: str) -> Array:
    """A tensor of `shape` and one more axis, along which lies each element's row of strings."""
    width = max(map(len, rows), default=0)
    limits.check_tensor_size((len(rows), width), dtypes.STRING.itemsize)
    padded = np.empty((len(rows), width), object)
    padded.fill(fill)
    for line, row in zip(padded, rows, strict=True):
        line[: len(row)] = row
    return padded.reshape(*shape, width)


@op("StringNormalizer", since=10, device=False)
class StringNormalizer:
    """Case follows Unicode, never the host's locale. `locale` decides on the Turkic dotted and dotless i."""

    def __init__(
        self, *, case_change_action: str, is_case_sensitive: int, locale: str | None, stopwords: Sequence[str] | None
    ) -> None:
        language = (locale or "en").replace("-", "_").split("_")[0].split(".")[0].lower()
        turkic = language in _DOTTED_I_LANGUAGES
        lower = _case_mapping(str.lower, {"I": "ı", "İ": "i"} if turkic else {"İ": "i"})
        upper = _case_mapping(str.upper, {"i": "İ"} if turkic else {})
        changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": lower, "UPPER": upper}
        self._change = changes[one_of("case_change_action", case_change_action, changes)]
        self._key = changes["NONE" if is_case_sensitive else "LOWER"]
        self._stopwords = frozenset(map(self._key, stopwords or ()))

    def __call__(self, x: Array) -> Array:
        require(x.ndim == 1 or (x.ndim == 2 and len(x) == 1), "the input must have shape [C] or [1, C].")
        kept = [self._change(word) for word in x.flat if self._key(word) not in self._stopwords]
        return _string_array(kept or [""]).reshape(*x.shape[:-1], -1)


def _case_mapping(change: Callable[[str], str], exceptions: dict[str, str]) -> Callable[[str], str]:
    """One character for one, as a C locale maps them: vocabularies that onnxruntime was checked on rely on it."""

    def character(c: str) -> str:
        changed = exceptions.get(c) or change(c)
        return changed if len(changed) == 1 else c

    plain_ascii = not any(map(str.isascii, exceptions))
    return lambda text: change(text) if plain_ascii and text.isascii() else "".join(map(character, text))


def compile_regex(pattern: str, *, longest_match: bool = False) -> Any:
    """RE2 itself matches, so its syntax holds exactly and time is linear in the text."""
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors, options.never_capture, options.longest_match = False, True, longest_match
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise InvalidModelError(f"the pattern {quoted(pattern)} is not valid RE2: {quoted(reason)}.") from error


@op("RegexFullMatch", since=20, device=False)
class RegexFullMatch:
    def __init__(self, *, pattern: str | None) -> None:
        if pattern is None:
            raise InvalidModelError('it needs the attribute "pattern".')
        self._regex = compile_regex(pattern)

    def __call__(self, x: Array) -> Array:
        return np.array([self._regex.fullmatch(text) is not None for text in x.flat], bool).reshape(x.shape)
