import numpy as np
import pytest

import refrt
import refrt.compat as ort
from refrt.compat import _environment
from tests.support import parse_model

GRAPH = """g (float[50] x) => (float[50] a, float[50] b, float[50] dropped, float[50] own) {
    a = RandomNormalLike(x)
    b = RandomNormalLike(x)
    dropped = Dropout(x, ratio, training)
    own = RandomUniformLike<seed=1.0>(x)
}"""
MODEL = parse_model(GRAPH, ratio=np.float32(0.5), training=True).SerializeToString()
FEEDS = {"x": np.ones(50, np.float32)}


@pytest.fixture(autouse=True)
def unseeded(monkeypatch):
    monkeypatch.setattr(_environment, "_seed", None)


def two_runs(session):
    return np.array([session.run(None, FEEDS) for _ in range(2)])


def seeded(seed):
    ort.set_seed(seed)
    return ort.InferenceSession(MODEL)


@pytest.mark.parametrize("seed", [0, -1, np.int64(2**40)])
def test_sessions_of_one_seed_draw_one_series(seed):
    first, second = seeded(seed), seeded(seed)
    np.testing.assert_array_equal(two_runs(first), two_runs(second))


def test_runs_nodes_and_seeds_still_differ_but_a_nodes_own_seed_wins():
    draws, other = two_runs(seeded(1)), two_runs(seeded(2))
    assert not np.array_equal(draws[0, 0], draws[0, 1])
    for again in (draws[1], other[0]):
        assert list(map(np.array_equal, draws[0], again)) == [False, False, False, True]


def test_the_seed_reaches_neither_earlier_sessions_nor_native_ones():
    earlier, native = [ort.InferenceSession(MODEL) for _ in range(2)], refrt.load(MODEL)
    draws = []
    for session in earlier:
        seeded(1).run(None, FEEDS)
        draws.append((native.run(FEEDS)["a"], session.run(None, FEEDS)[0]))
    assert not any(map(np.array_equal, *draws))
