"""Confidence intervals of a ratio that stay valid when one looks at them after every round.

A round gives one ratio, however many runs it had: its runs share their processes' luck with memory layout and the
machine's mood, so they are not independent. The interval is Student's, on the logarithms of these ratios.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

FEWEST_ROUNDS = 2
_ASSUMED_CORRELATION, _ASSUMED_ROUNDS = 0.5, 10
"""A few rounds cannot show how much neighbours resemble each other, so this guess weighs in until there are many."""
_MAX_EXPONENT = 700.0


@dataclass(frozen=True)
class Interval:
    ratio: float
    """The geometric mean of the rounds' ratios."""
    low: float
    high: float
    rounds: int


def looks(ratios: Sequence[float], risk: float, first: int) -> Iterator[Interval]:
    """The interval after round `first` and after each later one. With probability 1 - `risk`, all hold the true ratio.

    The look at n rounds spends `first / (n (n + 1))` of the risk. These shares add up to 1, however long it goes on.
    """
    first, logs = max(first, FEWEST_ROUNDS), np.log(ratios)
    counts = np.arange(first, len(logs) + 1)
    quantiles = stats.t.isf(risk * first / (counts * (counts + 1)) / 2, counts - 1)
    for count, quantile in zip(counts.tolist(), quantiles, strict=True):
        mean, radius = logs[:count].mean(), quantile * _standard_error(logs[:count])
        yield Interval(math.exp(mean), math.exp(mean - radius), math.exp(min(mean + radius, _MAX_EXPONENT)), count)


def _standard_error(values: np.ndarray) -> float:
    """Of the mean. Neighbours that resemble each other, as in a long spell of noise, count for less."""
    deviations = values - values.mean()
    squares = deviations @ deviations
    if not squares:
        return 0.0
    seen = max(deviations[1:] @ deviations[:-1] / squares, 0)
    correlation = np.average([seen, _ASSUMED_CORRELATION], weights=[len(values), _ASSUMED_ROUNDS])
    return math.sqrt(squares / (len(values) - 1) / len(values) * (1 + correlation) / (1 - correlation))
