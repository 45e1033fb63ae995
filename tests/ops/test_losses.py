"""Classification losses."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError
from tests.ops.tensors import f32, noise
from tests.support import run_op


def test_an_ignored_sample_counts_for_nothing_even_if_infinite():
    x = f32([[-np.inf, np.nan], [-1, -3]])
    assert run_op("NegativeLogLikelihoodLoss", x, np.array([-100, 1]), ignore_index=-100).item() == 3


def test_the_mean_of_no_samples_is_nan():
    assert np.isnan(run_op("NegativeLogLikelihoodLoss", noise(1, 2), np.array([1]), ignore_index=1))


def test_large_scores_do_not_overflow():
    assert run_op("SoftmaxCrossEntropyLoss", f32([[1000, 0]]), np.array([1])).item() == 1000


@pytest.mark.parametrize("label", [-1, 2])
def test_label_out_of_range(label):
    with pytest.raises(InvalidInputError, match=f"target {label} is out of range"):
        run_op("SoftmaxCrossEntropyLoss", noise(1, 2), np.array([label]))
