"""What the spec leaves open, or rounding decides, excuses nothing else."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pytest

from refrt_conformance.arbiter.trial import Arbiter, Observation, Trial
from refrt_conformance.diff.examine import diagnose, hear
from refrt_conformance.diff.hearing import Hearing
from refrt_conformance.diff.witness import Witness
from refrt_conformance.results import Status
from tests.support import node_model, parse_model

RANDOM = np.random.default_rng(0)
IMAGE, X = RANDOM.standard_normal((1, 1, 10, 10), np.float32), RANDOM.standard_normal((16, 16), np.float32)


@dataclasses.dataclass(frozen=True)
class Changed(Witness):
    """onnxruntime, with the outputs changed of each model that has at least so many nodes."""

    change: Callable = None
    nodes: int = 1

    def observe(self, trial):
        seen = super().observe(trial)
        if len(trial.model.graph.node) < self.nodes or (self.nodes > 1 and len(trial.model.graph.output) > 1):
            return seen
        try:
            return dataclasses.replace(seen, outputs=[list(map(self.change, run)) for run in seen.outputs])
        except ZeroDivisionError as error:
            return Observation(Status.ERROR, str(error))


def verdict(model, feeds, change, nodes=1):
    arbiter, witness = Arbiter(Trial(model, [feeds])), Changed(None, "onnxruntime", change=change, nodes=nodes)
    hearing = Hearing(witness, witness.observe(arbiter.trial))
    hear(arbiter, [hearing])
    return diagnose(arbiter, hearing, 0).verdict


def last_row(y):
    return np.concatenate([y[..., :-1, :], y[..., -1:, :] / 2], -2)


POOL = {"kernel_shape": [3, 3], "ceil_mode": 1, "count_include_pad": 1}
OPEN_NODES = {
    "Resize": ([IMAGE, None, np.float32([1, 1, 0.75, 0.75])], {"mode": "linear", "constant": [2]}),
    "AveragePool": ([IMAGE], {**POOL, "strides": [3, 3]}),
}


@pytest.mark.parametrize("operator", OPEN_NODES)
def test_an_open_point_allows_another_reading_but_not_any_result(operator):
    model, feeds = node_model(operator, OPEN_NODES[operator][0], **OPEN_NODES[operator][1])
    changes = last_row, lambda y: y * 0 + 777, lambda y: y.astype(np.int8), lambda y: 1 // 0
    assert [verdict(model, feeds, change) for change in changes] == ["open", "fault", "fault", "fault"]


class TakesNoPart(Witness):
    def observe(self, trial):
        return Observation(Status.DECLINED) if trial.model.graph.name == "part" else super().observe(trial)


def test_a_declined_branch_does_not_count_as_judged():
    branches = (
        "then_branch = t () => (float[16, 16] a) { a = Neg(x) }, else_branch = e () => (float[16, 16] b) { b = Abs(x) }"
    )
    model = parse_model(f"g (bool c, float[16, 16] x) => (float[16, 16] y) {{ y = If<{branches}>(c) }}")
    arbiter, witness = Arbiter(Trial(model, [{"c": np.array(True), "x": X}])), TakesNoPart(None, "onnxruntime")
    hearing = Hearing(witness, witness.observe(arbiter.trial))
    hear(arbiter, [hearing])
    assert (hearing.record.nodes, diagnose(arbiter, hearing, 0).verdict) == (0, "incomplete")


def test_one_nan_leaves_only_its_own_place_open():
    model = parse_model("g (float[16, 16] x) => (float[16, 16] y) { a = Relu(x) b = Mul(a, a) y = Tanh(b) }")
    feeds = {"x": np.where(np.arange(256).reshape(16, 16) == 5, np.float32(np.nan), X)}
    assert verdict(model, feeds, np.nan_to_num, nodes=3) == "open"
    assert verdict(model, feeds, lambda y: np.nan_to_num(y) * 2, nodes=3) == "fault"


def test_a_row_that_rounding_decides_excuses_no_other():
    mask = np.triu(np.full((16, 16), -1e9, np.float32), 1)
    mask[:, 0] = -1e9
    model = parse_model("g (float[16, 16] x) => (float[16, 16] y) { a = Add(x, mask) y = Softmax(a) }", mask=mask)
    assert (verdict(model, {"x": X}, lambda y: y), verdict(model, {"x": X}, last_row, nodes=2)) == ("rounding", "fault")
