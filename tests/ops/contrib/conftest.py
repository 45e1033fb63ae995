"""Each test draws the same operands, whichever tests ran before it."""

import numpy as np
import pytest

from tests.ops.contrib.peer import rng


@pytest.fixture(autouse=True)
def _seed():
    rng.bit_generator.state = np.random.default_rng(1).bit_generator.state
