"""RNN, GRU and LSTM."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError, InvalidModelError
from tests.ops.tensors import assert_close, f32, noise
from tests.support import node_model, run_onnxruntime, run_op

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STATES = {"RNN": 1, "GRU": 1, "LSTM": 2}


def operands(name, lengths=None):
    """Five steps of three sequences in two directions, with a hidden size of 4."""
    width = 4 * GATES[name]
    states = [noise(2, 3, 4, seed=seed) for seed in range(STATES[name])]
    lengths = None if lengths is None else np.int32(lengths)
    return [noise(5, 3, 2), noise(2, width, 2), noise(2, width, 4), noise(2, 2 * width), lengths, *states]


def run(name, *inputs, **attributes):
    return run_op(name, *inputs, direction="bidirectional", outputs=1 + STATES[name], **attributes)


@pytest.mark.parametrize("name", GATES)
def test_each_sequence_runs_as_if_alone(name):
    x, w, r, b, lengths, *states = operands(name, [4, 0, 2])
    x[2:, 2] = np.nan
    y, *ends = run(name, x, w, r, b, lengths, *states)
    for i, length in enumerate(lengths):
        alone, *alone_ends = run(name, x[:length, [i]], w, r, b, None, *(state[:, [i]] for state in states))
        assert_close(y[:length, :, [i]], alone)
        assert not y[length:, :, i].any()
        assert_close(np.stack(ends)[:, :, [i]], np.stack(alone_ends))


@pytest.mark.parametrize("name", GATES)
def test_layout_only_moves_axes(name):
    x, w, r, b, lengths, *states = operands(name, [5, 1, 3])
    y, *ends = run(name, x, w, r, b, lengths, *states)
    moved, *moved_ends = run(name, x.swapaxes(0, 1), w, r, b, lengths, *(s.swapaxes(0, 1) for s in states), layout=1)
    assert_close(moved, y.transpose(2, 0, 1, 3))
    assert_close(np.stack(moved_ends), np.stack(ends).swapaxes(1, 2))


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize("output_sequence", [0, 1])
def test_opset_1(name, output_sequence):
    inputs = operands(name)
    assert_close(run(name, *inputs, opset=1, output_sequence=output_sequence)[0], run(name, *inputs)[0])


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("RNN", {"clip": 0.5, "activations": ["Softsign", "Elu"], "activation_alpha": [0.3]}),
        ("GRU", {"clip": 0.5, "linear_before_reset": 1}),
        ("LSTM", {"clip": 0.5}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Tanh", "LeakyRelu", "Sigmoid", "ScaledTanh", "Affine"],
                "activation_alpha": [0.3, 0.1, 0.9, 0.5],
                "activation_beta": [0.4, 0.7, 0.2],
            },
        ),
    ],
)
def test_attributes_agree_with_onnxruntime(name, attributes):
    pytest.importorskip("onnxruntime")
    inputs = operands(name, [5, 1, 3]) + [noise(2, 12)] * (name == "LSTM")
    shared = {"direction": "bidirectional", "hidden_size": 4, "outputs": 1 + STATES[name], **attributes}
    expected = run_onnxruntime(*node_model(name, inputs, **shared))
    for actual, wanted in zip(run_op(name, *inputs, **shared), expected, strict=True):
        assert_close(actual, wanted, 1e-4)


def test_activation_defaults():
    inputs = f32([[[-1]]]), f32([[[1]]]), f32([[[0]]])
    assert run_op("RNN", *inputs, activations=["LeakyRelu"]).item() == pytest.approx(-0.01)
    assert run_op("RNN", *inputs, activations=["HardSigmoid"]).item() == pytest.approx(0.3)


def test_bad_inputs():
    with pytest.raises(InvalidInputError, match="sequence_lens 6 is out of range"):
        run("GRU", *operands("GRU", [6, 1, 1]))
    with pytest.raises(InvalidInputError, match="hidden_size is 5"):
        run("GRU", *operands("GRU"), hidden_size=5)
    with pytest.raises(InvalidModelError, match="needs 4 activations"):
        run("GRU", *operands("GRU"), activations=["Tanh", "Tanh"])
    with pytest.raises(InvalidModelError, match='activation "Gelu"'):
        run("RNN", *operands("RNN"), activations=["Gelu", "Tanh"])


def test_the_first_gru_runs_forward_by_default_though_its_schema_misspells_that():
    operands = noise(3, 1, 2), noise(1, 6, 2), noise(1, 6, 2)
    assert_close(run_op("GRU", *operands, opset=1, outputs=2)[1], run_op("GRU", *operands, outputs=2)[1])
