"""Generation that follows one sequence for each batch entry, by the likeliest token or by a drawn one."""

from collections.abc import Callable

import numpy as np

from refrt.ops.activations import softmax
from refrt.ops.contrib.search.models import LanguageModel
from refrt.ops.contrib.search.rules import Rules
from refrt.ops.data_checks import require_all
from refrt.ops.shape import checked_shape
from refrt.values import dtypes
from refrt.values.arrays import Array

_MULTIPLIER, _MODULUS = 16807, 2**31 - 1


def generate(model: LanguageModel, rules: Rules, pad: int, choose: Callable[[Array], Array]) -> Array:
    """[batch, max_length]. Padding takes the place of the token that ends a sequence, and of all after it."""
    logits = model.first_logits()
    batch, start = model.prompts.shape
    sequences = np.full(checked_shape((batch, model.max_length), dtypes.INT32), pad, np.int32)
    sequences[:, :start] = model.prompts
    ended = np.zeros(batch, bool)
    for length in range(start, model.max_length):
        if length > start:
            logits = model.next_logits(sequences[:, :length].copy(), np.arange(batch))
        tokens = choose(rules.applied(logits[:, None], sequences[:, :length], length - start)[:, 0])
        ended |= tokens == rules.eos
        if ended.all():
            break
        sequences[:, length] = np.where(ended, pad, tokens)
    return sequences


class Nucleus:
    """Draws from the likeliest tokens whose probabilities add up to `top_p`.

    The draws are those of Park and Miller's generator, which onnxruntime uses on Linux. A seed thus gives its text.
    """

    filtered: Array
    """The scores that the last tokens were drawn from."""

    def __init__(self, seed: int, top_p: float, filter_value: float, least_kept: int) -> None:
        self._top_p, self._filter_value, self._least_kept = top_p, filter_value, max(least_kept, 1)
        self._state = seed % _MODULUS or 1

    def __call__(self, scores: Array) -> Array:
        order = np.argsort(-scores, axis=1, kind="stable")
        shares = softmax(np.take_along_axis(scores, order, 1).astype(np.float64), axis=1)
        dropped = shares.cumsum(1) - shares >= self._top_p if self._top_p < 1 else np.zeros(scores.shape, bool)
        dropped[:, : self._least_kept] = False
        self.filtered = np.where(np.take_along_axis(dropped, order.argsort(1), 1), self._filter_value, scores)
        bounds = softmax(self.filtered.astype(np.float64), axis=1).cumsum(1)
        require_all(np.isfinite(bounds), "the scores are no distribution: they hold NaN or +inf, or nothing but -inf.")
        return np.array([np.searchsorted(row, self._uniform() * row[-1], side="right") for row in bounds])

    def _uniform(self) -> float:
        """A number in [0, 1), of two digits to the generator's base."""
        low = self._state * _MULTIPLIER % _MODULUS
        self._state = low * _MULTIPLIER % _MODULUS
        return (low - 1 + (self._state - 1) * (_MODULUS - 1)) / (_MODULUS - 1) ** 2
