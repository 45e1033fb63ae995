"""Operators on strings and tokens."""

from typing import Any

from refrt.values import dtypes
from refrt_conformance.cells.sources import INTEGERS, among, anything
from refrt_conformance.cells.variants import Given, computes, moves

moves("StringConcat", plain=Given(anything(2, 3), anything(3)), scalar=Given(anything(), anything()))
moves(
    "StringSplit",
    plain=Given([["a b", "  lead and  trail "], ["", "größe"]]).outputs(2),
    delimiter=Given(["a,b,,c", ",", "none"], delimiter=",").outputs(2),
    maxsplit=Given(["a--b--c--d", "e--f"], delimiter="--", maxsplit=2).outputs(2),
    empty=Given(anything(0)).outputs(2),
)
# Other locales, the default among them, exist on some machines only.
_DAYS = ["Monday", "tuesday", "MONDAY", "Friday"]
moves(
    "StringNormalizer",
    plain=Given(_DAYS, stopwords=["monday"], case_change_action="UPPER", locale="C"),
    sensitive=Given(
        [_DAYS], stopwords=["Monday"], is_case_sensitive=1, case_change_action="LOWER", locale="C"
    ).static(),
    unchanged=Given(_DAYS, is_case_sensitive=1),
    nothing_left=Given([["a", "a"]], stopwords=["a"], is_case_sensitive=1).static(),
)
moves(
    "RegexFullMatch",
    plain=Given([["ab1", "ab"], ["xab1", "größe9"]], pattern=r"(ab|\p{L}{5})\d+"),
    empty=Given(anything(2, 0), pattern="a*"),
)

_POOL = [1, 2, 3, 1, 2, 2, 3, 3, 1]  # Three single tokens, then three pairs.


def _counting(shape: tuple[int, ...], mode: str, lengths: tuple[int, int], skip: int, **more: Any) -> list[Given]:
    attributes = {
        "mode": mode,
        "min_gram_length": lengths[0],
        "max_gram_length": lengths[1],
        "max_skip_count": skip,
        "ngram_counts": [0, 3],
        "ngram_indexes": [0, 1, 2, 3, 4, 5],
        **more,
    }
    return [
        Given(among([1, 2, 3, 4], *shape), pool_int64s=_POOL, **attributes).only(INTEGERS),
        Given(among(["1", "2", "3", "4"], *shape), pool_strings=[*map(str, _POOL)], **attributes).only([dtypes.STRING]),
    ]


_WEIGHTS = [0.5, 1, 1.5, 2, 2.5, 3]
for _name, _calls in {
    "plain": _counting((12,), "TF", (1, 2), 0),
    "skipping": _counting((2, 9), "TF", (2, 2), 2, ngram_indexes=[5, 4, 3, 2, 1, 0]),
    "idf": _counting((2, 9), "IDF", (1, 2), 1, weights=_WEIGHTS),
    "tfidf": _counting((12,), "TFIDF", (1, 1), 0, weights=_WEIGHTS),
}.items():
    for _call in _calls:
        computes("TfIdfVectorizer", **{_name: _call})
