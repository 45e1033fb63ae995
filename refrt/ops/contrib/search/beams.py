"""Beam search: each batch entry keeps its few likeliest sequences, and extends them a token at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refrt.ops.activations import log_softmax
from refrt.ops.checks import require
from refrt.ops.contrib.search.models import LanguageModel
from refrt.ops.contrib.search.rules import Rules
from refrt.ops.ordering import top_k
from refrt.ops.shape import checked_shape
from refrt.values.arrays import Array

_UNUSED_BEAM = -1e9
"""The beams of an entry begin alike. All but one get this score, so that the first step tells them apart."""


class Hypothesis(NamedTuple):
    """A finished sequence."""

    score: float
    tokens: Array
    rows: Array
    """The row that it had in each run of the model after the first."""


class Outcome(NamedTuple):
    ranked: list[list[Hypothesis]]
    """For each batch entry, as many hypotheses as there are beams, the best first."""
    first_logits: Array
    step_scores: Array
    """[steps, batch, beams, vocabulary], or no steps if they are not kept. Steps that never ran hold zeros."""


@dataclass(frozen=True)
class Beams:
    model: LanguageModel
    rules: Rules
    pad: int
    length_penalty: float
    early_stopping: bool

    def search(self, keep_scores: bool) -> Outcome:
        first_logits, beams = self.model.first_logits(), self.model.beams
        (batch, vocabulary), steps = first_logits.shape, self.model.max_length - self.model.prompts.shape[1]
        require(vocabulary > 1, "a beam search needs a vocabulary of two tokens or more.")
        shape = checked_shape((batch, beams, vocabulary), first_logits.dtype)
        kept = np.zeros(checked_shape((steps * keep_scores, *shape), first_logits.dtype), first_logits.dtype)
        entries = np.arange(batch).repeat(beams)
        logits, sequences, rows = first_logits[entries], self.model.prompts[entries], np.empty((len(entries), 0), int)
        totals = np.full((batch, beams), _UNUSED_BEAM, logits.dtype)
        totals[:, 0] = 0
        ranked: list[list[Hypothesis]] = [[] for _ in range(batch)]
        unfinished = set(range(batch))
        for step in range(steps):
            scores = self.rules.applied(log_softmax(logits, axis=1).reshape(shape), sequences, step) + totals[..., None]
            kept[step : step + 1] = scores
            # At most one candidate of each beam ends its sequence, so twice as many always fill the beams again.
            best, places = top_k(scores.reshape(batch, -1), 2 * beams, axis=1)
            origins, candidates = places // vocabulary + beams * np.arange(batch)[:, None], places % vocabulary
            parents, tokens = entries.reshape(batch, beams) * beams, np.full((batch, beams), self.pad, np.int32)
            totals = np.zeros_like(totals)
            for b in sorted(unfinished):
                ends = candidates[b] == self.rules.eos
                for rank in np.flatnonzero(ends[:beams]):
                    self._enter(ranked[b], best[b, rank], sequences[origins[b, rank]], rows[origins[b, rank]])
                going = np.flatnonzero(~ends)[:beams]
                parents[b], tokens[b], totals[b] = origins[b, going], candidates[b, going], best[b, going]
                if self._is_settled(ranked[b], best[b, 0], sequences.shape[1]):
                    unfinished.remove(b)
            extended = parents.reshape(-1)
            sequences, rows = np.column_stack([sequences[extended], tokens.reshape(-1)]), rows[extended]
            if not unfinished or step == steps - 1:
                break
            logits = self.model.next_logits(sequences, extended if step else entries)
            rows = np.column_stack([rows, np.arange(len(rows))])
        for row, b in enumerate(entries.tolist()):
            if b in unfinished:
                self._enter(ranked[b], totals.flat[row], sequences[row], rows[row])
        return Outcome(ranked, first_logits, kept)

    def _enter(self, ranked: list[Hypothesis], total: float, tokens: Array, rows: Array) -> None:
        ranked.append(Hypothesis(self._score(total, len(tokens)), tokens, rows))
        ranked.sort(key=lambda hypothesis: -hypothesis.score)
        del ranked[self.model.beams :]

    def _is_settled(self, ranked: list[Hypothesis], best_total: float, length: int) -> bool:
        """Whether the list is full, and the best candidate would not enter it if it ended now."""
        is_full = len(ranked) == self.model.beams
        return is_full and (self.early_stopping or ranked[-1].score >= self._score(best_total, length))

    def _score(self, total: float, length: int) -> float:
        return float(total / np.float64(length) ** self.length_penalty)
