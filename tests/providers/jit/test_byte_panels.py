"""Byte products stay exact where 16-bit sums would saturate, and where weights fit no signed byte."""

import numpy as np
import pytest

from refrt.providers.jit.codegen.target import host_targets
from refrt.providers.jit.kernels.byte_panels import LevelMicro
from refrt.providers.jit.kernels.micro import Arithmetic
from tests.providers.jit.twins import check, machine_of, random
from tests.support import node_model


def runs_of(session):
    return {routine.run for routine in machine_of(session)._linked if isinstance(routine, LevelMicro)}


def with_outliers(shape, spread):
    """uint8 weights around 100, with stretches along the channels of the largest and smallest levels."""
    rng = np.random.default_rng(spread)
    weights = rng.normal(100, spread, shape).clip(0, 255).astype(np.uint8)
    weights[0, :18], weights[-1, -7:], weights[1, 2:4], weights[2, 4:6] = 255, 0, 165, 164
    return weights


def extreme_feeds(*shape):
    return {"x0": np.full(shape, 255, np.uint8)}, {"x0": random(*shape, dtype=np.uint8)}


@pytest.mark.parametrize(("spread", "inner"), [(2, 4702), (30, 1043)])
def test_products_with_a_few_extreme_weights(target, spread, inner):
    feeds = extreme_feeds(13, inner)
    inputs = feeds[0]["x0"], with_outliers((75, inner), spread).T, np.uint8(3), np.uint8(100)
    session = check(node_model("MatMulInteger", inputs, constant=[1, 2, 3])[0], *feeds, targets=[target])
    if (chosen := host_targets()[target]).is_x86:
        assert runs_of(session) == {0 if chosen.byte_dot else 8 if spread == 2 else 1}


def test_each_group_and_tap_of_a_convolution_has_its_own_excess(target):
    feeds = extreme_feeds(1, 96, 5, 7)
    inputs = feeds[0]["x0"], with_outliers((256, 48, 3, 2), 5), np.uint8(250), np.uint8(100)
    model, _ = node_model("ConvInteger", inputs, constant=[1, 2, 3], group=2, pads=[1, 1, 1, 1], dilations=[1, 2])
    assert runs_of(check(model, *feeds, targets=[target])) or not host_targets()[target].is_x86


@pytest.mark.parametrize("run", [0, 1, 2, 3, 8])
def test_panels_and_excess_add_up_to_any_weights_and_keep_the_limits(run):
    micro = LevelMicro(Arithmetic.BYTES, 2, 6, 8, run)
    weights = np.random.default_rng(run).integers(-255, 256, (2, 3, 96, 32), np.int16)
    weights[0, 0, :, :4] = [255, -255, -128, 64]

    def assert_within_limits(sums):
        for sign in (1, -1):
            assert not run or (255 * np.maximum(sign * sums, 0).sum((1, -1))).max() < 2**15

    for packed, wanted in zip(micro.pack(weights), micro.arranged(weights, weights.dtype), strict=True):
        total = packed[: wanted.size].astype(int).reshape(2, 3, 24, 2, 32)
        assert_within_limits(total.reshape(-1, run or 1, 32, 2))
        table = packed[wanted.size :].view(np.int32)
        for vector in range(4):
            for entry in table[table[vector] : table[vector + 1]].reshape(-1, 10):
                levels = entry[:8].view(np.int8).astype(int)
                assert_within_limits(levels.reshape(-1, 1, 2))
                total[vector // 2, entry[8], entry[9], vector % 2] += levels
        np.testing.assert_array_equal(total.ravel(), wanted.ravel())
