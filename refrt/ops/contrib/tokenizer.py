"""Tokenizer, with which scikit-learn's exported text pipelines begin."""

import re
from collections.abc import Sequence

from refrt.errors import InvalidModelError
from refrt.ops.checks import require, require_positive
from refrt.ops.contrib.common import contrib_op
from refrt.ops.strings import compile_regex, padded_rows
from refrt.values import dtypes
from refrt.values.arrays import Array

_START, _END = "\x02", "\x03"
_RUN_OF_ASCII = re.compile(r"\[(?:\w-\w|\w)+\]\+", re.ASCII)


@contrib_op("Tokenizer", types=["x"], device=False)
class Tokenizer:
    """Tokens are the longest matches of `tokenexp`, or else what lies between the matches of the `separators`."""

    def __init__(
        self, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
    ) -> None:
        require_positive("mincharnum", mincharnum)
        if bool(separators) == bool(tokenexp):
            raise InvalidModelError("exactly one of separators and tokenexp must be set.")
        self._marks, self._shortest, self._pad = mark, mincharnum, pad_value
        self._by_character = tokenexp == "." or list(separators) == [""]
        self._token = compile_regex(tokenexp, longest_match=True) if tokenexp else None
        # RE2's binding takes microseconds for each match. For scikit-learn's pattern, Python's own means the same.
        self._words = re.compile(tokenexp) if _RUN_OF_ASCII.fullmatch(tokenexp) else None
        self._separators = [compile_regex(separator, longest_match=True) for separator in separators]

    def __call__(self, x: Array) -> Array:
        require(x.dtype == dtypes.STRING and x.ndim in (1, 2), "the input must be strings of shape [C] or [N, C].")
        if not x.size:
            return x
        rows = list(map(self._pieces, x.flat))
        if self._words is None or self._shortest > 1:
            rows = [[token for token in row if len(token) >= self._shortest] for row in rows]
        if self._marks and any(rows):
            rows = [[_START, *row, _END] for row in rows]
        return padded_rows(rows, x.shape, self._pad)

    def _pieces(self, text: str) -> Sequence[str]:
        if self._by_character:
            return list(text)
        if self._words is not None:
            return self._words.findall(text)
        if self._token is not None:
            return [match.group() for match in self._token.finditer(text)]
        pieces = [text]
        for separator in self._separators:
            pieces = [part for piece in pieces for part in separator.split(piece)]
        return pieces
