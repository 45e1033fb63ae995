import numpy as np
import pytest

from refrt.errors import InvalidInputError
from tests.providers.jit.twins import TARGETS, check, check_node, load, random, traces_of
from tests.support import node_model


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("largest", [0, 1])
def test_ties_and_extremes_rank_as_in_the_twin(dtype, largest):
    if np.dtype(dtype).kind == "f":
        pool = np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, np.finfo(dtype).smallest_subnormal], dtype)
    else:
        pool = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1, 0, 1, 2], dtype)
    x = np.random.default_rng(0).choice(pool, (3, 53))
    model, feeds = node_model("TopK", [x, np.array([1])], outputs=2, largest=largest)
    session = check(
        model, *(feeds | {"x1": np.array([k])} for k in (2, 17, 40, 53)), targets=TARGETS[largest:][:1] or TARGETS
    )
    assert traces_of(session) == 1


@pytest.mark.parametrize(("axis", "k"), [(0, 2), (1, 1), (2, 0), (2, 300)])
def test_any_axis(axis, k):
    check_node("TopK", random(3, 4, 5000), np.array([k]), outputs=2, axis=axis, constant=[1], targets=TARGETS[:1])


def test_k_as_an_attribute():
    check_node("TopK", random(3, 40), outputs=2, opset=9, k=3, targets=TARGETS[:1])


@pytest.mark.parametrize("k", [-1, 5])
def test_a_k_that_does_not_fit_is_an_error(k):
    model, feeds = node_model("TopK", [random(2, 4), np.array([k])], outputs=2)
    with pytest.raises(InvalidInputError, match="k is"):
        load(model).run(feeds)
