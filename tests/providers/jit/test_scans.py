import numpy as np
import pytest

from tests.providers.jit.twins import TARGETS, check, check_node, random
from tests.support import parse_model


@pytest.mark.parametrize(("axis", "exclusive", "reverse"), [(-1, 0, 0), (1, 1, 0), (0, 0, 1), (2, 1, 1)])
def test_running_sums(axis, exclusive, reverse):
    x = random(3, 5, 19)
    x[1, 2, 3] = np.inf
    check_node("CumSum", x, np.array(axis), exclusive=exclusive, reverse=reverse, targets=TARGETS[:1])


def test_position_ids_from_a_mask():
    graph = "g (int32[b, s] mask) => (y) { counts = CumSum(mask, one)  y = Mul(counts, mask) }"
    feeds = [{"mask": random(*shape, dtype=np.int32)} for shape in [(1, 1), (3, 301)]]
    check(parse_model(graph, one=np.int64(1)), *feeds)
