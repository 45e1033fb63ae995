"""Layers with a state over packed requests."""

import numpy as np
import pytest

from tests.ops.contrib.peer import agree, both, floats, ours
from tests.ops.tensors import i32, refused

BOUNDS = i32([0, 4, 5, 8])


def test_causal_convolution():
    x, w = floats(8, 3), floats(3, 1, 3)
    agree("VarlenCausalConvWithState", x, w, BOUNDS, None, floats(3, 3, 2), outputs=2)
    options = {"activation": "silu", "dilation": 2, "state_update_capacity": 2}
    agree("VarlenCausalConvWithState", x, w, BOUNDS, floats(3), floats(3, 3, 4), i32([3, 2, -1]), outputs=3, **options)


@pytest.mark.parametrize("bounds", [[0, 4, 7], [1, 4, 8], [0, 8, 8], [0]])
def test_requests_must_cover_the_tokens(bounds):
    with refused("must rise from 0 to the number of tokens"):
        ours("VarlenCausalConvWithState", floats(8, 3), floats(3, 1, 3), i32(bounds), None, floats(2, 3, 2))


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_each_rule_of_the_delta_network(rule):
    decay, beta = -abs(floats(8, 4)) if "gated" in rule else None, abs(floats(8, 4)) / 2 if "delta" in rule else None
    inputs = floats(8, 2, 3), floats(8, 2, 3), floats(8, 4, 5), BOUNDS, decay, beta
    agree("GatedDeltaNet", *inputs, update_rule=rule, qk_l2_norm=1, outputs=2)


@pytest.mark.parametrize(("activation", "per_key"), [("softplus", ()), ("qwen", (3,)), ("sigmoid", (3,)), ("kda", ())])
@pytest.mark.parametrize("leading", [(8,), (2, 4)])
@pytest.mark.parametrize("packed", [False, True])
def test_the_gates_of_the_delta_network(activation, per_key, leading, packed):
    qkv = [floats(*leading, 2, 3), floats(*leading, 2, 3) / 100, floats(*leading, 4, 5)]
    qkv = [floats(*leading, 32), None, None] if packed else qkv
    gates = floats(*leading, 4, *per_key), floats(*leading, 4), floats(2, 4, 5, 3), floats(4), floats(4, *per_key)
    options = {"beta_activation": "sigmoid", "gate_lower_bound": -2.0, "qk_l2_norm": 1, "scale": 0.3}
    agree("GatedDeltaNet", *qkv, None, *gates, gate_activation=activation, outputs=2, **options)


def test_a_capacity_for_updates_needs_their_counts():
    with refused("capture_count and state_update_capacity"):
        ours("GatedDeltaNet", *np.ones((3, 8, 1, 2), np.float32), BOUNDS, state_update_capacity=2, update_rule="linear")


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize("per_key", [False, True])
@pytest.mark.parametrize("active", [0, 1])
def test_the_steps_of_a_draft_are_captured(rule, per_key, active):
    decay = -np.abs(floats(8, 4, *[3] * per_key)) if "gated" in rule else None
    beta = np.abs(floats(8, 4)) if "delta" in rule else None
    inputs = *floats(2, 8, 2, 3), floats(8, 4, 5), BOUNDS, decay, beta, floats(3, 4, 5, 3), None, None
    options = {"update_rule": rule, "qk_l2_norm": 1, "state_update_capacity": 3}
    results, expected = both("GatedDeltaNet", *inputs, i32([9, 2, 2]), i32([active]), outputs=3, **options)
    written = results[2] != 0  # What lies past a request's count is unspecified.
    width = (12 if per_key and decay is not None else 4) + 6 + 20
    assert written.sum(1).tolist() == [active * count * width for count in (3, 1, 2)]
    for actual, wanted in zip(results, (*expected[:2], np.where(written, expected[2], 0)), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-5, rtol=2e-5, strict=True)
