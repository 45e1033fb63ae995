import numpy as np
import pytest

import refrt
from tests.providers.jit.twins import TARGETS, check, check_node, load, random
from tests.support import node_model

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def weights(name, directions, hidden=19):
    width = GATES[name] * hidden
    return random(directions, width, 5) / 2, random(directions, width, hidden) / 5, random(directions, 2 * width) / 2


@pytest.mark.parametrize(
    ("name", "options"), [("LSTM", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("RNN", {})]
)
def test_both_directions_with_lengths_and_states(name, options):
    states = [random(2, 11, 19, seed=seed) for seed in range(1 + (name == "LSTM"))]
    inputs = [random(6, 11, 5), *weights(name, 2), np.arange(11, dtype=np.int32) % 7, *states]
    model, feeds = node_model(
        name, inputs, constant=[1, 2, 3], outputs=1 + len(states), direction="bidirectional", hidden_size=19, **options
    )
    session = check(model, feeds, targets=TARGETS if name == "LSTM" else TARGETS[:1])
    with pytest.raises(refrt.InvalidInputError, match="sequence_lens"):
        session.run(feeds | {"x4": feeds["x4"] + 1})


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_batch_first_without_bias_and_with_a_nan(direction):
    x = random(3, 7, 5)
    x[1, 3, 2] = np.nan
    options = {"constant": [1, 2], "outputs": 3, "layout": 1, "direction": direction, "targets": TARGETS[:1]}
    check_node("LSTM", x, *weights("LSTM", 1)[:2], **options)


def test_other_activations_are_declined():
    inputs = [random(2, 1, 5), *weights("RNN", 1)]
    (placement,) = load(node_model("RNN", inputs, constant=[1, 2, 3], activations=["Relu"])[0]).placements
    assert "activations" in placement.declines[0].reason


@pytest.mark.parametrize(("batch", "direction", "by_gate"), [(1, "bidirectional", False), (9, "forward", True)])
def test_an_lstm_in_bytes_rounds_the_state_of_the_whole_batch(batch, direction, by_gate):
    directions, hidden = 1 + (direction == "bidirectional"), 19
    w, r = (random(directions, size, 4 * hidden, dtype=np.int8) for size in (5, hidden))
    shape = (directions, 4 * hidden)[: 1 + by_gate]
    parameters = abs(random(*shape)) / 400, random(*shape, dtype=np.int8) // 16
    lengths, first = np.arange(batch, dtype=np.int32) % 3 + 2, random(directions, batch, hidden)
    inputs = [random(4, batch, 5), w, r, random(directions, 8 * hidden), lengths, first, first, None, *parameters * 2]
    options = {"domain": "com.microsoft", "opset": 1, "outputs": 3, "constant": [1, 2, 3, 8, 9, 10, 11]}
    check_node("DynamicQuantizeLSTM", *inputs, hidden_size=hidden, direction=direction, **options)
