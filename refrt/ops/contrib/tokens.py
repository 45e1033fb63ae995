"""Operators on sequences of tokens: steps of a search, alignment in time, and embeddings of words."""

import itertools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refrt import limits
from refrt.ops.checks import require, require_positive, scalar
from refrt.ops.contrib.common import contrib_op, require_floats, require_integers
from refrt.ops.convolution import conv
from refrt.ops.data_checks import require_below
from refrt.ops.operands import require_shape
from refrt.values.arrays import Array


@contrib_op("NGramRepeatBlock", types=["scores"], device=False)
def block_repeated_ngrams(input_ids: Array, scores: Array, *, ngram_size: int) -> Array:
    """A token that would complete an n-gram which its row already holds gets the score -inf."""
    require_positive("ngram_size", ngram_size)
    require_integers(input_ids=input_ids)
    require_floats(scores=scores)
    require_shape("input_ids", input_ids, "batch", "sequence")
    require_shape("scores", scores, len(input_ids), "vocabulary")
    y = scores.copy()
    y[repeating_tokens(input_ids, ngram_size, scores.shape[1])] = -math.inf
    return y


def repeating_tokens(sequences: Array, size: int, vocabulary: int) -> tuple[Array, Array]:
    """The rows, and for each a token that would complete an n-gram of `size` which the row already holds."""
    length = sequences.shape[1]
    if length < size:
        return np.empty(0, int), np.empty(0, int)
    ngrams = sliding_window_view(sequences, size, axis=1)
    limits.check_tensor_size(ngrams.shape, 1)
    rows, starts = np.nonzero((ngrams[..., :-1] == sequences[:, None, length - size + 1 :]).all(-1))
    tokens = ngrams[rows, starts, -1]
    require_below("the token", tokens, vocabulary)
    return rows, tokens


@contrib_op("BifurcationDetector", types=["current", "previous_match"], device=False)
def detect_bifurcation(
    source: Array,
    current: Array,
    previous_match: Array,
    predicted: Array | None = None,
    *,
    max_ngram_size: int = 3,
    min_ngram_size: int = 1,
) -> tuple[Array, Array]:
    """Accept predicted tokens up to the first that departs from the source, and find where the source goes on."""
    require_positive("min_ngram_size", min_ngram_size)
    require_integers(src_tokens=source, cur_tokens=current, prev_suffix_match_idx=previous_match, pred_tokens=predicted)
    require_shape("src_tokens", source, "length")
    require_shape("cur_tokens", current, "length")
    tokens, match = current, -1
    if predicted is not None:
        require_below("prev_suffix_match_idx", previous_match, len(source) + 1)
        draft = source[scalar(previous_match, "prev_suffix_match_idx") :]
        require_shape("pred_tokens", predicted, len(draft) + 1)
        agreed = np.logical_and.accumulate(predicted[:-1] == draft).sum()
        tokens = np.concatenate([current, predicted[: agreed + 1]])
    for size in range(min_ngram_size, min(max_ngram_size, len(tokens), len(source)) + 1):
        ends = size + np.flatnonzero((sliding_window_view(source, size) == tokens[-size:]).all(-1))
        if not len(ends):
            break
        match = ends[0] if len(ends) == 1 else -1
    return tokens, np.full(previous_match.shape, match)


@contrib_op("DynamicTimeWarping", types=[np.int32], device=False)
def dynamic_time_warping(costs: Array) -> Array:
    """The rows and the columns of the cheapest path from the first element to the last."""
    require_floats(input=costs)
    costs = costs[0] if costs.ndim == 3 and len(costs) == 1 else costs
    require_shape("input", costs, "M", "N")
    require(costs.size, "an empty matrix has no path.")
    totals = np.pad(costs.astype(np.float64), [(1, 0), (1, 0)], constant_values=math.inf).tolist()
    totals[0][0] = 0.0
    for above, row in itertools.pairwise(totals):
        for j in range(1, len(row)):
            row[j] += min(row[j - 1], above[j - 1], above[j])
    path = [costs.shape]
    while path[-1] != (1, 1):
        i, j = path[-1]
        steps = [step for step in ((i, j - 1), (i - 1, j - 1), (i - 1, j)) if all(step)]
        path.append(min(steps, key=lambda step: totals[step[0]][step[1]]))
    return np.array(path[::-1]).T - 1


@contrib_op("WordConvEmbedding", types=["w"], device=False)
def word_conv_embedding(
    words: Array,
    w: Array,
    b: Array,
    characters: Array,
    *,
    char_embedding_size: int | None = None,
    conv_window_size: int | None = None,
    embedding_size: int | None = None,
) -> Array:
    """For each word, the largest response of each filter along its characters. The character 0 pads a word."""
    require_integers(Sequence=words)
    require_floats(W=w, B=b, C=characters)
    require_shape("Sequence", words, "words", "characters")
    require_shape("C", characters, "alphabet", char_embedding_size or "width")
    require_shape("W", w, embedding_size or "filters", 1, conv_window_size or "window", characters.shape[1])
    require_below("the character", words, len(characters))
    require(0 < w.shape[2] <= words.shape[1], f"the words must be padded to the window of {w.shape[2]} characters.")
    limits.check_tensor_size((*words.shape, characters.shape[1]), characters.itemsize)
    responses = np.tanh(conv(characters[words][:, None], w, b)[..., 0])
    last_start = np.maximum((words > 0).sum(1) - w.shape[2], 0)
    within = np.arange(responses.shape[2]) <= last_start[:, None, None]
    return np.where(words[:, :1] > 0, responses.max(2, where=within, initial=-1), 0)
