"""TfIdfVectorizer: counts of known n-grams."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops.checks import one_of, require
from refrt.ops.registry import op
from refrt.values import dtypes
from refrt.values.arrays import Array

_Gram = tuple[Hashable, ...]


@op("TfIdfVectorizer", since=9, device=False)
class TfIdfVectorizer:
    def __init__(
        self,
        *,
        max_gram_length: int,
        max_skip_count: int,
        min_gram_length: int,
        mode: str,
        ngram_counts: Sequence[int],
        ngram_indexes: Sequence[int],
        pool_int64s: Sequence[int] | None,
        pool_strings: Sequence[str] | None,
        weights: Sequence[float] | None,
        double: bool,
    ) -> None:
        if bool(pool_int64s) == bool(pool_strings):
            raise InvalidModelError("exactly one of pool_int64s and pool_strings must be set.")
        if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
            raise InvalidModelError("it needs 1 <= min_gram_length <= max_gram_length and max_skip_count >= 0.")
        grams = list(_pooled_grams(pool_strings or pool_int64s or (), ngram_counts))
        if len(ngram_indexes) != len(grams) or min(ngram_indexes, default=-1) < 0:
            raise InvalidModelError(f"ngram_indexes must give a column to each of the pool's {len(grams)} n-grams.")
        if weights and len(weights) != len(grams):
            raise InvalidModelError(f"weights has {len(weights)} entries, but the pool has {len(grams)} n-grams.")
        self._mode = one_of("mode", mode, ("TF", "IDF", "TFIDF"))
        self._takes_strings = bool(pool_strings)
        self._tokens = {token: number for number, token in enumerate(dict.fromkeys(pool_strings or pool_int64s or ()))}
        lengths = sorted({len(gram) for gram in grams if min_gram_length <= len(gram) <= max_gram_length})
        self._finders = [_GramFinder(grams, length, self._tokens) for length in lengths]
        self._max_skip, self._dtype = max_skip_count, dtypes.FLOAT64 if double else dtypes.FLOAT32
        self._columns = np.array(ngram_indexes)
        self._width = max(ngram_indexes) + 1
        self._weights = np.array(weights) if weights and mode != "TF" else np.ones(len(grams))

    def __call__(self, x: Array) -> Array:
        require(x.ndim in (1, 2), "the input must have shape [C] or [N, C].")
        require(
            (x.dtype == dtypes.STRING) == self._takes_strings,
            f"the pool holds {'strings' if self._takes_strings else 'integers'}, and so must the input.",
        )
        rows = np.atleast_2d(x)
        limits.check_tensor_size((len(rows), self._width), 8)
        numbers = map(self._tokens.get, rows.reshape(-1).tolist(), itertools.repeat(-1))
        tokens = np.fromiter(numbers, np.int64, rows.size).reshape(rows.shape)
        cells, counts = np.unique(np.concatenate([np.empty(0, np.int64), *self._matches(tokens)]), return_counts=True)
        row, gram = np.divmod(cells, len(self._columns))
        weighted = self._weights[gram] * (1 if self._mode == "IDF" else counts)
        filled, shares = np.unique(row * self._width + self._columns[gram], return_inverse=True)
        y = np.zeros(len(rows) * self._width, self._dtype)
        y[filled] = np.bincount(shares, weighted)
        return y.reshape(*x.shape[:-1], self._width)

    def _matches(self, tokens: Array) -> Iterator[Array]:
        """For each occurrence of a known n-gram, its row times the size of the pool, plus its position in the pool."""
        for finder in self._finders:
            # Skipping means nothing for a single token, which must count once.
            widest = 1 if finder.length == 1 else min(self._max_skip + 1, (tokens.shape[1] - 1) // (finder.length - 1))
            for stride in range(1, widest + 1):
                rows, positions = finder.find(tokens, stride)
                yield rows * len(self._columns) + positions


class _GramFinder:
    """The pool's n-grams of one length, as a trie: the sorted codes of their first token, first two, and so on."""

    def __init__(self, grams: Sequence[_Gram], length: int, tokens: Mapping[Hashable, int]) -> None:
        self.length, self._base = length, len(tokens) + 1
        own = {gram: position for position, gram in enumerate(grams) if len(gram) == length}
        prefixes = np.zeros(len(own), np.int64)
        self._levels = []
        for column in zip(*own, strict=True):
            codes, prefixes = np.unique(
                prefixes * self._base + [tokens[token] for token in column], return_inverse=True
            )
            self._levels.append(codes)
        self._positions = np.array(list(own.values()))[prefixes.argsort()]

    def find(self, tokens: Array, stride: int) -> tuple[Array, Array]:
        """The row, and the position in the pool, of each occurrence. A token that the pool lacks is -1."""
        rows, starts = np.nonzero(tokens[:, : tokens.shape[1] - (self.length - 1) * stride] >= 0)
        prefixes = np.zeros(len(rows), np.int64)
        for depth, level in enumerate(self._levels):
            codes = prefixes * self._base + tokens[rows, starts + depth * stride]
            prefixes = level.searchsorted(codes, "right") - 1
            known = level[prefixes] == codes
            rows, starts, prefixes = rows[known], starts[known], prefixes[known]
        return rows, self._positions[prefixes]


def _pooled_grams(pool: Sequence[Hashable], starts: Sequence[int]) -> Iterator[_Gram]:
    for length, (start, stop) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=False), start=1):
        if not 0 <= start <= stop <= len(pool) or (stop - start) % length:
            raise InvalidModelError(f"ngram_counts does not mark off whole {length}-grams in a pool of {len(pool)}.")
        yield from (tuple(pool[i : i + length]) for i in range(start, stop, length))
