"""Slicing, gathering and scattering."""

import itertools

import numpy as np
import pytest

from tests.ops.tensors import assert_exact, f32, i64, refused, strings
from tests.support import run_op


def test_slice_clamps_as_the_spec_says():
    x, bounds = i64(range(3)), [-(2**63), *range(-5, 6), 2**63 - 1]
    for start, end, step in itertools.product(bounds, bounds, [-2, -1, 1, 2]):
        first, last = (bound + 3 if bound < 0 else bound for bound in (start, end))
        first = min(max(first, 0), 3 if step > 0 else 2)
        last = min(max(last, 0), 3) if step > 0 else min(max(last, -1), 2)
        y = run_op("Slice", x, i64([start]), i64([end]), i64([0]), i64([step]))
        assert y.tolist() == list(range(first, last, step))


def test_slice_by_attributes():
    assert_exact(run_op("Slice", f32([[1, 2], [3, 4]]), opset=1, starts=[1], ends=[9], axes=[1]), f32([[2], [4]]))


def test_one_gathered_string_is_a_tensor():
    assert_exact(run_op("Gather", strings(["a", "b"]), i64(-1)), strings("b"))
    assert_exact(run_op("GatherND", strings(["a", "b"]), i64([1])), strings("b"))


def test_gather_elements_does_not_broadcast_its_indices():
    assert_exact(run_op("GatherElements", f32([[1, 2], [3, 4]]), i64([[1]])), f32([[3]]))


def test_non_zero_of_scalars_and_strings():
    assert run_op("NonZero", f32(2)).shape == (0, 1)
    assert run_op("NonZero", f32(0)).shape == (0, 0)
    assert_exact(run_op("NonZero", strings(["", "0"])), i64([[1]]))


@pytest.mark.parametrize("index", [2, -3])
def test_indices_out_of_range_are_named(index):
    x = f32([1, 2])
    for name, *inputs in [
        ("Gather", i64(index)),
        ("GatherElements", i64([0, index])),
        ("GatherND", i64([[index]])),
        ("ScatterElements", i64([index]), f32([0])),
        ("ScatterND", i64([[index]]), f32([0])),
    ]:
        with refused(f"index {index} is out of range for axis 0 of size 2"):
            run_op(name, x, *inputs)


def test_scatter_neither_broadcasts_nor_writes_to_its_input():
    x = f32([1, 2])
    assert_exact(run_op("Scatter", x, i64([-1]), f32([5]), opset=9), f32([1, 5]))
    assert_exact(run_op("ScatterND", x, i64([[0], [-2]]), f32([5, 5]), reduction="add"), f32([11, 2]))
    assert_exact(x, f32([1, 2]))
    with refused("updates has shape"):
        run_op("ScatterND", x, i64([[0], [1]]), f32([5]))


def test_scattered_halves_round_once():
    y = run_op("ScatterElements", np.float16([2048]), i64([0, 0]), np.float16([1, 1]), reduction="add")
    assert_exact(y, np.float16([2050]))


def test_scattered_means_neither_overflow_nor_truncate():
    y = run_op("ScatterElements", i64([2**63 - 1, -1]), i64([0, 1]), i64([2**63 - 3, -2]), reduction="mean")
    assert_exact(y, i64([2**63 - 2, -2]))
    huge = np.array([1.5e308])
    assert_exact(run_op("ScatterElements", huge, i64([0]), huge, reduction="mean"), huge)


def test_only_a_circular_cache_wraps():
    inputs = f32([[0, 0, 0]]), f32([[1, 2]]), i64([2])
    assert_exact(run_op("TensorScatter", *inputs, axis=1, mode="circular"), f32([[2, 0, 1]]))
    with refused("write index 2 is out of range"):
        run_op("TensorScatter", *inputs, axis=1)


def test_a_sequence_cannot_outlast_its_tensor():
    with refused("sequence length 3 is out of range"):
        run_op("ReverseSequence", f32([[1], [2]]), i64([3]))
