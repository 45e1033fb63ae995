import numpy as np
import pytest

from tests.providers.jit.twins import TARGETS, check_node, load, random
from tests.support import node_model


@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, 0, 0), (1, 0, 1), (1, 1, 0), (2, 0, 0), (2, 1, 0), (2, 1, 1)]
)
@pytest.mark.parametrize(("length", "axis"), [(12, 1), (7, -2), (30, 1)])
def test_dft_cuts_or_pads_its_signal(parts, inverse, onesided, length, axis):
    inputs = random(2, 12, 9, parts), np.array(length), np.array(axis)
    check_node("DFT", *inputs, constant=[1, 2], inverse=inverse, onesided=onesided, targets=TARGETS[:1])


def test_the_axis_as_an_attribute():
    check_node("DFT", random(2, 12, 9, 1), np.array(16), constant=[1], opset=17, targets=TARGETS[:1])


@pytest.mark.parametrize(("shape", "onesided"), [((2, 1000, 1), 1), ((2, 1000), 0), ((1, 400, 2), 0)])
def test_stft(shape, onesided):
    options = {"onesided": onesided, "targets": TARGETS[:1]}
    check_node("STFT", random(*shape), np.array(24), np.hanning(60).astype(np.float32), constant=[1, 2], **options)
    check_node("STFT", random(*shape), np.array(7), None, np.array(20), constant=[1, 3], **options)


def test_a_tiny_bin_keeps_its_digits():
    """Vocoders take atan(imaginary / real), which is NaN where both have become 0."""
    signal = np.float32(0.3 + 1e-6 * np.sin(np.arange(4000) / 50)).reshape(1, -1, 1)
    window = np.hanning(21)[:20].astype(np.float32)
    model, feeds = node_model("STFT", [signal, np.array(5), window], constant=[1, 2])
    session = load(model)
    assert [placement.provider for placement in session.placements] == ["jit"]
    exact = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(np.float64(signal).ravel(), 20)[::5] * window)
    np.testing.assert_allclose(session.run(feeds)["y0"].view(np.complex64)[0, ..., 0], exact, rtol=1e-3)


def test_a_long_transform_is_left_to_the_fft():
    model, _ = node_model("DFT", [random(1, 4096, 1), np.array(4096)], constant=[1])
    assert [placement.provider for placement in load(model).placements] == ["reference"]
