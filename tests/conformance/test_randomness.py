import numpy as np
import pytest

from refrt_conformance.case import Case, Content, DataSet
from refrt_conformance.randomness import is_random
from refrt_conformance.results import Status
from refrt_conformance.runner import judge_case
from tests.conformance import fakes
from tests.support import node_model, parse_model

CHANCES = np.linspace(0.05, 0.95, 10, dtype=np.float32)
NODES = {
    "Bernoulli": ([CHANCES], {"seed": 3.0}),
    "RandomUniformLike": ([CHANCES], {"high": 2.0}),
    "RandomNormal": ([], {"shape": [10], "scale": 1.0}),
}


def case(operator, expected=None):
    """Its expected value is no possible draw, so only the distribution can make it pass."""
    inputs, attributes = NODES[operator]
    model, feeds = node_model(operator, inputs, **attributes)
    return Case.of(
        "", Content(model, [DataSet(feeds, [np.full(10, 50, np.float32) if expected is None else expected])])
    )


@pytest.mark.parametrize("operator", NODES)
def test_the_right_distribution_passes_and_a_biased_one_fails(operator):
    assert judge_case("refrt:reference", case(operator)) == (Status.PASS, "judged by distribution")
    status, detail = judge_case(fakes.named(fakes.Biased), case(operator))
    assert status == Status.WRONG
    assert "distribution" in detail


def test_type_and_shape_stay_strict():
    status, detail = judge_case("refrt:reference", case("Bernoulli", np.zeros(10, np.float64)))
    assert status == Status.WRONG
    assert "expected float64[10]" in detail


@pytest.mark.parametrize("constant", [(), (2,)])
@pytest.mark.parametrize("training", [False, True])
def test_dropout_is_random_only_in_training(training, constant):
    model, feeds = node_model("Dropout", [CHANCES, np.array(0.5, np.float32), np.array(training)], constant=constant)
    assert is_random(model, feeds) == training


@pytest.mark.parametrize("training", [0, 1])
def test_a_constant_node_may_say_whether_dropout_trains(training):
    body = f"mode = Constant<value = bool {{{training}}}>() y = Dropout(x, , mode)"
    assert is_random(parse_model(f"g (float[2] x) => (float[2] y) {{ {body} }}"), {}) == training


def test_an_output_that_no_draw_reaches_must_be_the_expected_one():
    model = parse_model("g (float[10] x) => (float[10] y, float[10] z) { y = RandomUniformLike(x) z = Neg(x) }")

    def judged(z):
        return judge_case("refrt:reference", Case.of("", Content(model, [DataSet({"x": CHANCES}, [CHANCES, z])])))

    assert judged(-CHANCES)[0] == Status.PASS
    status, detail = judged(CHANCES)
    assert (status, detail[:10]) == (Status.WRONG, 'output "z"')
