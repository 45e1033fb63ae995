"""The work of loading grows linearly with wide graphs. It is counted in function calls, which do not vary."""

import cProfile

import numpy as np
import pytest

import refrt
from tests.support import parse_model

# In each graph, text between two bars is repeated for every `i`.
GRAPHS = {
    "constant outputs": "g () => (|y{i}, |z) {{ |y{i} = Constant <value_int = {i}> () |z = Neg(k) }}",
    "folded outputs": "g () => (|y{i}, |z) {{ |y{i} = Neg(k) |z = Neg(k) }}",
    "outputs and identities": "g (float[1] x) => (|y{i}, |x) {{ |v{i} = Identity(x) y{i} = Neg(v{i}) d{i} = Abs(x) |}}",
    "a wide node": "g (float[1] x) => (y) {{ |v{i} = Neg(k) w{i} = Neg(x) |y = Concat <axis = 0> (|v{i}, w{i}, |x) }}",
    "a wide dead node": "g (float[1] x) => (x) {{ y = Concat <axis = 0> (|x, |x) }}",
}


def calls_to_load(template, count, options):
    parts = template.split("|")
    graph = "".join(part.format(i=i) for at, part in enumerate(parts) for i in range(count if at % 2 else 1))
    model = parse_model(graph, k=np.float32([1])).SerializeToString()
    with cProfile.Profile() as profile:
        refrt.load(model, providers=["reference"], **options)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in GRAPHS), ("outputs and identities", {"decode_precision": "fp16"})]
)
def test_twice_the_width_takes_twice_the_work(name, options):
    _, small, large = (calls_to_load(GRAPHS[name], count, options) for count in (1, 260, 520))
    assert large < 2.1 * small
