"""The rules that raise, lower or ban the scores of a next token. onnxruntime calls them logits processors."""

from dataclasses import dataclass

import numpy as np

from refrt.ops.checks import require
from refrt.ops.contrib.tokens import repeating_tokens
from refrt.ops.data_checks import require_below
from refrt.ops.operands import require_shape
from refrt.values.arrays import Array

BANNED = float(np.finfo(np.float32).min)
"""The score of a token that must not come next."""

_LATEST_FIRST_TIMESTAMP = 50
"""Whisper's first timestamp lies within one second, which is this many of its steps."""


@dataclass(frozen=True)
class Timestamps:
    """Whisper's grammar of timestamps: they come in pairs around text, and never go back."""

    eos: int
    first: int
    """The token for the time 0. Every later token is a timestamp too."""
    never: tuple[int, ...]
    only_before: tuple[int, ...]
    """Tokens that may not follow a timestamp."""

    def apply(self, scores: Array, sequence: Array) -> None:
        require(0 < self.first < len(scores), f"the first timestamp, {self.first}, is no token of the vocabulary.")
        times = np.flatnonzero(sequence >= self.first)
        begun = len(times) > 0 and times[0] < len(sequence) - 1
        scores[[token for token in self.never + self.only_before * bool(begun) if 0 <= token < len(scores)]] = BANNED
        ends_text = begun and sequence[-1] >= self.first > sequence[-2]
        if ends_text:
            scores[: self.eos] = BANNED
        elif sequence[-1] >= self.first:
            scores[self.first :] = BANNED
        if len(times):  # The next stretch of text may start when the last one ended.
            scores[self.first : sequence[times[-1]] + (not ends_text)] = BANNED
        if not begun:
            scores[self.first + _LATEST_FIRST_TIMESTAMP + 1 :] = BANNED
        if np.logaddexp.reduce(scores[self.first :]) > scores[: self.first].max():
            scores[: self.first] = BANNED


@dataclass(frozen=True, kw_only=True)
class Rules:
    """They apply in the order of the fields. A tensor with a batch axis has one row for all beams of an entry."""

    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    vocab_mask: Array | None = None
    prefix_vocab_mask: Array | None = None
    min_length: int = 0
    eos: int
    temperature: float = 1.0
    presence_mask: Array | None = None
    presence_penalty: float = 0.0
    timestamps: Timestamps | None = None
    forced: Array | None = None
    """[batch, steps]: the tokens that come first, up to an entry's first negative one."""

    def applied(self, scores: Array, sequences: Array, step: int) -> Array:
        """`scores` is [batch, beams, vocabulary], and `sequences` is [batch * beams, length]. The first step is 0."""
        batch, _, vocabulary = scores.shape
        self._check(batch, vocabulary)
        scores = scores.copy()
        rows = scores.reshape(len(sequences), vocabulary)
        if self.repetition_penalty != 1:
            require_below("the token", sequences, vocabulary)
            seen, penalty = np.take_along_axis(rows, sequences, 1), self.repetition_penalty
            np.put_along_axis(rows, sequences, np.where(seen < 0, seen * penalty, seen / penalty), 1)
        if self.no_repeat_ngram_size > 0:
            rows[repeating_tokens(sequences, self.no_repeat_ngram_size, vocabulary)] = BANNED
        if self.vocab_mask is not None:
            rows[:, self.vocab_mask == 0] = BANNED
        if self.prefix_vocab_mask is not None and step == 0:
            np.copyto(scores, BANNED, where=self.prefix_vocab_mask[:, None] == 0)
        if sequences.shape[1] < self.min_length and 0 <= self.eos < vocabulary:
            rows[:, self.eos] = BANNED
        if self.temperature > 0:
            scores /= self.temperature
        if self.presence_mask is not None:
            scores -= self.presence_mask[:, None] * self.presence_penalty
        if self.timestamps is not None:
            for row, sequence in zip(rows, sequences, strict=True):
                self.timestamps.apply(row, sequence)
        if self.forced is not None and step < self.forced.shape[1]:
            entries = np.flatnonzero((self.forced[:, : step + 1] >= 0).all(1))
            require_below("the forced token", self.forced[entries, step], vocabulary)
            scores[entries] = BANNED
            scores[entries, :, self.forced[entries, step]] = 0
        return scores

    def _check(self, batch: int, vocabulary: int) -> None:
        require(self.repetition_penalty > 0, f"repetition_penalty must be positive, but is {self.repetition_penalty}.")
        require_shape("vocab_mask", self.vocab_mask, vocabulary)
        require_shape("prefix_vocab_mask", self.prefix_vocab_mask, batch, vocabulary)
        require_shape("presence_mask", self.presence_mask, batch, vocabulary)
        require_shape("extra_decoding_ids", self.forced, batch, "steps")
