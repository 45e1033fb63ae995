"""Fourier transforms, windows and the mel filter bank."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError
from tests.ops.tensors import assert_close, f32, noise
from tests.support import run_op


def test_the_default_axis_moved_in_opset_20():
    x = noise(2, 3, 4, 1)
    assert_close(run_op("DFT", x, opset=17)[..., 0], np.fft.fft(x[..., 0], axis=1).real)
    assert_close(run_op("DFT", x, opset=20)[..., 0], np.fft.fft(x[..., 0], axis=2).real)


@pytest.mark.parametrize("length", [6, 7])
def test_onesided_round_trip_in_float64(length):
    x = noise(2, length, 1, dtype=np.float64)
    assert_close(run_op("DFT", run_op("DFT", x, onesided=1), np.array(length), onesided=1, inverse=1), x, 1e-14)


def test_stft_of_a_complex_signal():
    x, window = noise(2, 9, 2), noise(4)
    frames = np.stack([x[:, start : start + 4] for start in (0, 2, 4)], axis=1) * window[:, None]
    assert_close(run_op("STFT", x, np.array(2), window, onesided=0), run_op("DFT", frames))


def test_hamming_coefficients_changed_in_opset_29():
    assert run_op("HammingWindow", np.array(4), opset=17)[0] == pytest.approx(4 / 46)
    assert run_op("HammingWindow", np.array(4), opset=29)[0] == pytest.approx(0.08)


@pytest.mark.parametrize("name", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_a_symmetric_window_of_one_element_is_one(name):
    assert run_op(name, np.array(1), periodic=0, output_datatype=11, opset=17).tolist() == [1]


def test_blackman_starts_at_exactly_zero():
    assert run_op("BlackmanWindow", np.array(4), output_datatype=11)[0] == 0


def test_mel_triangles_peak_at_one():
    weights = run_op("MelWeightMatrix", np.array(10), np.array(512), np.array(16000), f32(20), f32(8000))
    assert weights.shape == (257, 10)
    assert (weights.max(0) == 1).all()
    assert (np.diff(weights.argmax(0)) > 0).all()


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("DFT", [noise(1, 4, 3)], {}, "size 1 .real. or 2"),
        ("DFT", [noise(1, 4, 2)], {"onesided": 1}, "real input only"),
        ("DFT", [noise(1, 4, 2), None, np.array(-1)], {}, "cannot be transformed"),
        ("STFT", [noise(1, 8, 1), np.array(0)], {}, "frame_step must be at least 1"),
        ("STFT", [noise(1, 8, 1), np.array(1), noise(3), np.array(4)], {}, "window must have shape"),
        ("HannWindow", [np.array(-1)], {}, "size must be at least 0"),
    ],
)
def test_bad_inputs(name, inputs, attributes, message):
    with pytest.raises(InvalidInputError, match=message):
        run_op(name, *inputs, **attributes)
