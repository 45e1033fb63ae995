"""Exporters give one name to axes that are unrelated, so no result may rest on the name of a dimension."""

import numpy as np
import pytest

import refrt
from refrt.errors import InvalidInputError
from tests.ops.tensors import assert_exact, noise
from tests.support import parse_model

MODEL = parse_model("""
    g (float[n, n] a, float[n, n] b) => (float[n, n] joined, int64[2] shape, float[n, n] product) {
        joined = Concat<axis = 0>(a, b)
        shape = Shape(joined)
        turned = Transpose(b)
        product = MatMul(a, turned)
    }""")


@pytest.mark.parametrize("providers", [["reference"], ["jit"]])
def test_one_name_may_stand_for_several_sizes(providers):
    session = refrt.load(MODEL, providers=providers)
    # Equal sizes come first, so that whatever the first run leaves cached has seen them agree.
    for rows, more, columns in [(3, 3, 3), (2, 4, 3), (3, 3, 2), (1, 5, 4)]:
        a, b = noise(rows, columns), noise(more, columns) + 1
        outputs = session.run({"a": a, "b": b})
        assert_exact(outputs["joined"], np.concatenate([a, b]))
        assert outputs["shape"].tolist() == [rows + more, columns]
        np.testing.assert_allclose(outputs["product"], a @ b.T, atol=1e-5)
    assert session.counters.reference_fallbacks == 0


def test_sizes_that_must_agree_are_refused_by_their_node():
    session = refrt.load(MODEL)
    session.run({"a": noise(3, 3), "b": noise(3, 3)})
    with pytest.raises(InvalidInputError, match="Concat"):
        session.run({"a": noise(3, 3), "b": noise(3, 2)})
