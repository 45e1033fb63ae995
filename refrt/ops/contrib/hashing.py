"""Hashes of values and of n-grams of tokens, which stand in for the rows of a vocabulary."""

from dataclasses import dataclass

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops.checks import require, require_positive, scalar
from refrt.ops.contrib.common import contrib_op, like_first_input, require_integers
from refrt.ops.contrib.packed import captured, requests
from refrt.ops.operands import require_shape
from refrt.values import dtypes
from refrt.values.arrays import Array


@contrib_op("MurmurHash3", shapes=like_first_input, device=False)
def murmur_hash3(x: Array, *, positive: int = 1, seed: int = 0) -> Array:
    """MurmurHash3_x86_32 of each string's UTF-8, or of each number's bytes in little-endian order."""
    if x.dtype == dtypes.STRING:
        keys = [text.encode(errors="surrogateescape") for text in x.flat]
        hashes, lengths = np.empty(x.size, np.uint32), np.array(list(map(len, keys)))
        for length in np.unique(lengths):
            (alike,) = np.nonzero(lengths == length)
            joined = np.frombuffer(b"".join(keys[i] for i in alike), np.uint8)
            hashes[alike] = _murmur(joined.reshape(len(alike), length), seed)
    else:
        require(x.dtype.kind in "iuf" and x.itemsize >= 4, "X must hold strings, or numbers of 32 or 64 bits.")
        hashes = _murmur(x.flatten().view(np.uint8).reshape(x.size, x.itemsize), seed)
    return hashes.view(np.uint32 if positive else np.int32).reshape(x.shape)


def _murmur(keys: Array, seed: int) -> Array:
    """The hash of each row of bytes."""
    count, length = keys.shape
    words = np.pad(keys, [(0, 0), (0, -length % 4)]).view("<u4")
    words = _rotated(words * 0xCC9E2D51, 15) * 0x1B873593
    state: Array = np.full(count, seed % 2**32, np.uint32)
    for position, word in enumerate(words.T):
        state ^= word
        if position < length // 4:  # A last word that is incomplete is not mixed.
            state = _rotated(state, 13) * 5 + 0xE6546B64
    state ^= length
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        state = (state ^ state >> shift) * factor
    return state


def _rotated(words: Array, bits: int) -> Array:
    return words << bits | words >> 32 - bits


@dataclass(kw_only=True)
class _NGramHashes:
    """For each token and each n from 2 on, hashes of the n tokens that end in it."""

    max_ngram_size: int
    n_head_per_ngram: int
    pad_id: int
    reset_on_eos: int = 0

    def __post_init__(self) -> None:
        require_positive("n_head_per_ngram", self.n_head_per_ngram)
        if self.max_ngram_size < 2:
            raise InvalidModelError(f"its max_ngram_size must be at least 2, but is {self.max_ngram_size}.")
        self._reach = self.max_ngram_size - 1

    def _blank(self, eos: Array | None) -> int:
        """What stands for a token before the start of a sequence."""
        return self.pad_id if eos is None else int(scalar(eos, "eos_token_id"))

    def _past(self, past: Array | None, batch: int, like: Array, eos: Array | None) -> Array:
        require_shape("past_ids", past, batch, self._reach)
        limits.check_tensor_size((batch, self._reach), like.itemsize)
        return np.full((batch, self._reach), self._blank(eos)).astype(like.dtype) if past is None else past

    def _hashes(
        self,
        history: Array,
        segments: Array | None,
        multipliers: Array,
        sizes: Array,
        offsets: Array | None,
        eos: Array | None,
    ) -> Array:
        """`history` holds the past tokens and then the new ones, and `segments` the segment of each."""
        heads, length = self._reach * self.n_head_per_ngram, history.shape[-1] - self._reach
        require_integers(input_ids=history, multipliers=multipliers, vocab_sizes=sizes, head_offsets=offsets)
        require(multipliers.ndim == 1 and len(multipliers) > self._reach, "each token of an n-gram needs a multiplier.")
        require_shape("vocab_sizes", sizes, heads)
        require_shape("head_offsets", offsets, heads)
        require((sizes > 0).all(), "vocab_sizes must be positive.")
        limits.check_tensor_size((*history.shape, heads), history.itemsize)
        ends = np.zeros(history.shape, bool)  # Where a token is the last of its sequence.
        if segments is not None:
            ends[..., :-1] = segments[..., :-1] != segments[..., 1:]
        if self.reset_on_eos and eos is not None:
            ends |= history == self._blank(eos)
        mixes, cut = [history[..., self._reach :] * multipliers[0]], np.zeros((), bool)
        for shift in range(1, self.max_ngram_size):
            earlier = slice(self._reach - shift, self._reach - shift + length)
            cut = cut | ends[..., earlier]
            mixes.append(mixes[-1] ^ np.where(cut, self._blank(eos), history[..., earlier]) * multipliers[shift])
        hashes: Array = np.stack(mixes[1:], axis=-1).repeat(self.n_head_per_ngram, axis=-1) % sizes
        return hashes if offsets is None else hashes + offsets


@contrib_op("NGramHashMapping", types=["input_ids"] * 2, device=False)
class NGramHashMapping(_NGramHashes):
    def __call__(
        self,
        input_ids: Array,
        multipliers: Array,
        vocab_sizes: Array,
        past_ids: Array | None = None,
        head_offsets: Array | None = None,
        eos_token_id: Array | None = None,
        segment_ids: Array | None = None,
    ) -> tuple[Array, Array]:
        require_shape("input_ids", input_ids, "batch", "sequence")
        require_shape("segment_ids", segment_ids, *input_ids.shape)
        history = np.concatenate([self._past(past_ids, len(input_ids), input_ids, eos_token_id), input_ids], axis=1)
        segments = None
        if segment_ids is not None and segment_ids.size:  # The past belongs to the first token's segment.
            segments = np.pad(segment_ids, [(0, 0), (self._reach, 0)], "edge")
        hashes = self._hashes(history, segments, multipliers, vocab_sizes, head_offsets, eos_token_id)
        return hashes, history[:, -self._reach :]


@contrib_op("VarlenNGramHashMapping", types=["input_ids", "input_ids", np.int32, "input_ids"], device=False)
@dataclass(kw_only=True)
class PackedNGramHashMapping(_NGramHashes):
    state_update_capacity: int = 0

    def __call__(
        self,
        input_ids: Array,
        multipliers: Array,
        vocab_sizes: Array,
        cumulative_sequence_length: Array,
        past_ids: Array | None = None,
        head_offsets: Array | None = None,
        eos_token_id: Array | None = None,
        segment_ids: Array | None = None,
        past_segment_ids: Array | None = None,
        capture_count: Array | None = None,
    ) -> tuple[Array, ...]:
        require_shape("input_ids", input_ids, "tokens")
        require_shape("segment_ids", segment_ids, len(input_ids))
        spans, reach = requests(cumulative_sequence_length, len(input_ids)), self._reach
        require_shape("past_segment_ids", past_segment_ids, len(spans), reach)
        past = self._past(past_ids, len(spans), input_ids, eos_token_id)
        histories = [np.concatenate([before, input_ids[span]]) for before, span in zip(past, spans, strict=True)]
        labels = np.zeros(len(input_ids), np.int32) if segment_ids is None else segment_ids
        if past_segment_ids is None or segment_ids is None:
            past_segment_ids = labels[[span.start for span in spans], None].repeat(reach, axis=1)
        segments = [np.concatenate([before, labels[s]]) for before, s in zip(past_segment_ids, spans, strict=True)]
        hashes = [
            self._hashes(history, own, multipliers, vocab_sizes, head_offsets, eos_token_id)
            for history, own in zip(histories, segments, strict=True)
        ]
        states = [np.lib.stride_tricks.sliding_window_view(history[1:], reach) for history in histories]
        return (
            np.concatenate(hashes),
            *(np.stack([row[-reach:] for row in rows]) for rows in (histories, segments)),
            captured(states, capture_count, self.state_update_capacity, self.pad_id),
        )
