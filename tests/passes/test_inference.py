import numpy as np

import refrt
from tests.support import parse_model


def test_undeclared_outputs_are_inferred_with_the_users_dimensions():
    graph = "g (float[batch, 3] x) => (y, z) <float[9] a> { a = Neg(x) y = ArgMax <axis = 1> (a) z = NonZero(x) }"
    outputs = refrt.load(parse_model(graph)).outputs
    assert [(meta.dtype, meta.shape) for meta in outputs] == [(np.int64, ("batch", 1)), (np.int64, (2, None))]
