"""Convolutions, against a direct sum and against one another."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError, LimitError
from refrt.ops import convolution
from tests.ops.tensors import assert_close, f32, noise, signal
from tests.support import run_op


def direct_conv(x, w, group, strides, dilations, pads):
    x = np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]])
    spans = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    pairs = zip(np.split(windows, group, axis=1), np.split(w, group), strict=True)
    return np.concatenate([np.einsum("nchwij,mcij->nmhw", *pair) for pair in pairs], axis=1)


def random_case(seed):
    rng = np.random.default_rng(seed)
    group, channels, maps, *kernel = rng.integers(1, 4, 5).tolist()
    strides, dilations = rng.integers(1, 3, (2, 2)).tolist()
    attributes = {"group": group, "strides": strides, "dilations": dilations, "pads": rng.integers(0, 2, 4).tolist()}
    return noise(3, group * channels, 7, 6), noise(group * maps, channels, *kernel), attributes


@pytest.mark.parametrize("block", [1, 300, 1 << 22])
@pytest.mark.parametrize("seed", range(12))
def test_conv_in_blocks_of_any_size(seed, block, monkeypatch):
    monkeypatch.setattr(convolution, "_PATCH_ELEMENTS", block)
    x, w, attributes = random_case(seed)
    assert_close(run_op("Conv", np.asfortranarray(x), w, **attributes), direct_conv(x, w, **attributes))


@pytest.mark.parametrize("seed", range(12))
def test_conv_transpose_is_the_adjoint_of_conv(seed):
    x, w, attributes = random_case(seed)
    y = run_op("Conv", x, w, **attributes)
    back = run_op("ConvTranspose", y, w, **attributes)
    attributes["output_padding"] = np.subtract(x.shape[2:], back.shape[2:]).tolist()
    back = run_op("ConvTranspose", y, w, **attributes)
    assert np.vdot(back, x) == pytest.approx(np.vdot(y, y), rel=1e-4)


def test_conv_transpose_changed_sides_in_opset_11():
    x, w = signal(1, 10), signal(1, 2)
    assert_close(run_op("ConvTranspose", x, w, output_shape=[2], opset=1), signal(1, 12))
    assert_close(run_op("ConvTranspose", x, w, output_shape=[2], opset=11), signal(12, 20))


def test_empty_batch_and_no_channels():
    assert run_op("Conv", noise(0, 2, 5), noise(3, 2, 2)).shape == (0, 3, 4)
    assert run_op("ConvTranspose", noise(0, 2, 5), noise(2, 3, 2)).shape == (0, 3, 6)
    assert_close(run_op("Conv", noise(1, 0, 3), noise(1, 0, 2), f32([7])), signal(7, 7))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([[2**60, 1], [1, 5]]), [2**60, 2, 5]),
        (np.array([[True, False], [True, False]]), [True, True, False]),
        (np.array([["a", "b"], ["c", "d"]], object), ["a", "bc", "d"]),
    ],
)
def test_col2im_adds_in_the_input_type(values, expected):
    assert run_op("Col2Im", values[None], np.array([1, 3]), np.array([1, 2])).ravel().tolist() == expected


def test_causal_conv_carries_its_state_across_chunks():
    x, w = noise(2, 3, 9), noise(3, 1, 3)
    state, pieces = None, []
    for chunk in np.split(x, [1, 1, 6], axis=2):
        piece, state = run_op("CausalConvWithState", chunk, w, None, state, dilation=2, outputs=2)
        pieces.append(piece)
    assert_close(np.concatenate(pieces, axis=2), run_op("Conv", x, w, group=3, dilations=[2], pads=[4, 0]))


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([noise(1, 3, 5), noise(2, 2, 3)], {}, "X has 3 channels"),
        ([noise(1, 2, 5), noise(3, 1, 3)], {"group": 2}, "do not divide into 2 groups"),
        ([noise(1, 2, 5), noise(2, 2, 3), noise(1)], {}, "B must have shape"),
        ([noise(1, 2, 5), noise(2, 2, 3)], {"kernel_shape": [2]}, "kernel_shape is"),
        ([noise(1, 2, 2), noise(2, 2, 3)], {}, "larger than the padded input"),
    ],
)
def test_bad_inputs(inputs, attributes, message):
    with pytest.raises(InvalidInputError, match=message):
        run_op("Conv", *inputs, **attributes)


@pytest.mark.parametrize(
    ("name", "attribute"), [("Conv", {"pads": [2**50, 0]}), ("ConvTranspose", {"strides": [2**50]})]
)
def test_huge_output_is_refused(name, attribute):
    with pytest.raises(LimitError):
        run_op(name, signal(1, 2), signal(1), **attribute)
