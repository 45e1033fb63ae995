"""Residual streams and their gates."""

import numpy as np
import pytest

from tests.ops.contrib.peer import agree, floats, ours
from tests.ops.tensors import assert_close, f32, refused

FORMS = pytest.mark.parametrize(("shape", "branches"), [((2, 3, 4), 0), ((2, 12), 3)])


@FORMS
@pytest.mark.parametrize("scale", [None, (12,), (3, 4), (4,)])
def test_each_branch_is_normalized(shape, branches, scale):
    agree("BranchwiseRMSNorm", floats(*shape), scale and floats(*scale), num_branches=branches, epsilon=0.1)


@FORMS
@pytest.mark.parametrize("gates", [(2, 3), (2, 3, 1), (2, 3, 4)])
def test_mixing(shape, branches, gates):
    agree("HyperConnectionPreMix", floats(*shape), floats(*gates), num_branches=branches, reduction_scale=0.3)
    for mix in None, floats(2, 3, 3):
        agree("HyperConnectionPostMix", floats(*shape), floats(2, 4), floats(*gates), mix, num_branches=branches)


def test_flat_gates():
    agree("HyperConnectionPreMix", floats(2, 12), floats(2, 12), num_branches=3)
    with refused(r"pre_mix has shape \[2, 4\]"):
        ours("HyperConnectionPreMix", floats(2, 12), floats(2, 4), num_branches=3)


def test_engram_gate():
    key, query = floats(2, 2, 3, 2, 4)
    key[0, 0] = 0
    agree("EngramGate", key, query, floats(2, 3, 4), *floats(2, 2, 4))
    agree("EngramGate", key, query, floats(2, 3, 4), *floats(3, 2, 4), epsilon=0.1, outputs=2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 3e-3)])
def test_gates(dtype, tolerance):
    x, y = floats(2, 3, 4).astype(dtype)
    agree("GatedAdd", x, y, floats(3, 1).astype(dtype), tolerance=tolerance)
    agree("ScaledSiLU", x, alpha=0.7, tolerance=tolerance)
    agree("ScaledSiLU", x, f32(1.5), alpha=0.7, tolerance=tolerance)


def test_a_projected_gate():
    """onnxruntime has this form on CUDA alone."""
    assert_close(ours("GatedAdd", f32([[1, 2]]), f32([[4, 8]]), f32([[1, 2]]), f32([[np.log(3)], [0]])), [[4, 8]])
