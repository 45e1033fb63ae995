"""Winograd's transforms may not spoil an output that the plain convolution gets right."""

import functools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import refrt
from refrt.providers.jit.codegen.target import host_targets
from tests.providers.jit.twins import load, random
from tests.support import parse_model

pytestmark = pytest.mark.parametrize("target", host_targets())

TOLERANCE = 2e-5
"""Of the size that an output's own terms give it."""
LARGE_TILES, SMALL_TILES = (48, 32, 3, 3), (256, 272, 3, 3)


def convolution(w):
    return parse_model(f"g (float[n, {w.shape[1]}, h, w] x) => (y) {{ y = Conv<pads=[1, 1, 1, 1]>(x, k) }}", k=w)


@functools.cache
def session_for(filters, target, **options):
    return load(convolution(random(*filters)), target, **options)


def exact(x, w):
    windows = sliding_window_view(np.pad(np.float64(x), [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("nchwij,mcij->nmhw", windows, np.float64(w), optimize=True)


def assert_each_output_is_right(y, x, w):
    sizes = np.sqrt(exact(np.float64(x) ** 2, np.float64(w) ** 2))
    assert (abs(y - exact(x, w)) <= TOLERANCE * sizes).all()


PLACES = {
    "a pixel": np.s_[..., 6, 6],
    "one channel of a pixel": np.s_[:, 5, 3, 8],
    "a corner": np.s_[..., 0, 0],
    "a region": np.s_[..., :7, 5:],
    "one channel of a region": np.s_[:, 17, 4:, :6],
    "one image": np.s_[1, :, 2:, 7],
}


@pytest.mark.parametrize("place", PLACES)
def test_outputs_beside_a_no_data_value(place, target):
    for scale, fill in [(1, 15), (1, -99), (1, -9999), (1, -1e9), (1, -1e30), (0.01, 255), (1e-20, 1e-15), (1, 0)]:
        x = random(2, 32, 13, 14) * np.float32(scale)
        x[PLACES[place]] = fill
        assert_each_output_is_right(session_for(LARGE_TILES, target).run({"x": x})["y"], x, random(*LARGE_TILES))


@pytest.mark.parametrize(("filters", "image"), [(SMALL_TILES, (1, 272, 7, 9)), (LARGE_TILES, (1, 32, 90, 90))])
def test_small_tiles_and_bands_give_the_same_bits_on_any_number_of_threads(filters, image, target):
    x, w = random(*image), random(*filters)
    x[..., 4::23, 3::19] = -999999
    y = session_for(filters, target).run({"x": x})["y"]
    assert_each_output_is_right(y, x, w)
    alone = refrt.load(convolution(w), providers=[("jit", {"target": target})], threads=1)
    np.testing.assert_array_equal(alone.run({"x": x})["y"], y)


def test_a_no_data_value_under_a_weight_of_zero(target):
    x, w = random(1, 32, 12, 12), random(*LARGE_TILES)
    x[..., 1::3, :], w[..., 1, :] = -9999, 0
    assert_each_output_is_right(load(convolution(w), target).run({"x": x})["y"], x, w)


@pytest.mark.parametrize("apart", [False, True])
def test_a_channel_of_large_values_does_not_hide_a_no_data_value_in_another(apart, target):
    x, w = random(1, 32, 12, 12), random(32, 32, 3, 3)
    x[:, 0], x[:, 1:, 5, 5] = 1e6, -9999
    if apart:
        w *= np.eye(32)[..., None, None]
    else:
        w[:, 0] *= 1e-6
    assert_each_output_is_right(load(convolution(w), target).run({"x": x})["y"], x, w)


def test_a_no_data_value_in_a_deep_layer(target):
    graph = """g (float[1, 3, 16, 16] x) => (hidden, y) {
        a = Conv(x, first)  hidden = Relu(a)  y = Conv<pads=[1, 1, 1, 1]>(hidden, k) }"""
    x, w = random(1, 3, 16, 16), random(*LARGE_TILES)
    x[..., 9, 9] = -999999
    outputs = load(parse_model(graph, first=random(32, 3, 3, 3), k=w), target).run({"x": x})
    assert_each_output_is_right(outputs["y"], outputs["hidden"], w)


def test_only_the_uneven_tiles_of_a_run_leave_winograd(target):
    """The two ways round differently, so the bits of a tile tell which it took."""
    session, x = session_for(LARGE_TILES, target), np.maximum(random(2, 32, 16, 16), 0)
    x[..., 0, :] = x[..., -1] = 0  # As a Pad node leaves it.
    clean = session.run({"x": x})["y"]
    x[0, :, 1, 1] = -9999
    changed = (session.run({"x": x})["y"] != clean).any(1)
    assert changed[0, :4, :4].all() and changed.sum() == 16

    x[0, :, 1, 1] = x[0, :, 3, 3]
    w = np.zeros(LARGE_TILES, np.float32)
    w[..., 1, 1] = 1
    counts = load(convolution(w), target).run({"x": np.round(8 * x)})["y"]
    tiles = (counts != counts.round()).reshape(2, -1, 4, 4, 4, 4)
    assert tiles.any((1, 3, 5)).all()  # The plain product of small integers would be exact.
