"""Inverses and distances."""

import numpy as np
import pytest

from tests.ops.contrib.peer import agree, floats, ours
from tests.ops.tensors import refused


def test_inverse():
    agree("Inverse", floats(2, 3, 3) + 3 * np.eye(3, dtype=np.float32))
    with refused("singular"):
        ours("Inverse", np.ones((2, 2), np.float32))


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric):
    agree("CDist", floats(3, 4), floats(2, 4), metric=metric)
