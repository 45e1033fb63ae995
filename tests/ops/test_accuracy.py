"""The reference kernels on long sums, extreme rows and small bins."""

import numpy as np
import pytest

from refrt.ops import sums
from tests.ops.accuracy import CASES, full
from tests.ops.tensors import noise
from tests.support import run_op


@pytest.mark.parametrize("name", CASES)
def test_the_right_value(name):
    CASES[name].check("reference")


def test_twenty_million_ones():
    ones = full(1, 20_000_000)
    assert run_op("MatMul", ones, ones) == run_op("Einsum", ones, ones, equation="i,i") == 20_000_000


@pytest.mark.parametrize("depth", [5, 8, 9, 30])
@pytest.mark.parametrize("held", [1, 150, 1 << 20])
def test_no_run_of_a_product_is_longer_than_asked(monkeypatch, depth, held):
    def multiply(a, b):
        assert 0 < a.shape[-1] <= 4
        return a @ b

    monkeypatch.setattr(sums, "_PARTIAL_ELEMENTS", held)
    a, b = noise(2, 1, 3, depth, dtype="f8"), noise(5, depth, 2, dtype="f8")
    np.testing.assert_allclose(sums.product_in_runs(a, b, 4, multiply), a @ b, atol=1e-13)


def test_many_overlapping_patches():
    n = 20_000
    y = run_op("ConvTranspose", full(0.1, 1, 1, n), full(1, 1, 1, n))
    np.testing.assert_allclose(y[0, 0, n - 1], n * 0.1, 1e-7)


@pytest.mark.parametrize(("name", "factor"), [("HannWindow", 1), ("BlackmanWindow", 0.36)])
def test_the_edges_of_a_long_window(name, factor):
    n = 1 << 20
    y = run_op(name, np.array(n + 1), periodic=0, output_datatype=11)
    assert (y == y[::-1]).all() and (y[0], y[n // 2]) == (0, 1)
    np.testing.assert_allclose(y[1], factor * (np.pi / n) ** 2, 1e-9)


def test_large_integers_in_classical_models():
    ml = {"domain": "ai.onnx.ml", "opset": 3}
    x = np.int64([[2**60 - 1], [2**60], [2**60 + 1]])
    assert run_op("Scaler", x, offset=[2.0**60], scale=[1.0], **ml).ravel().tolist() == [-1, 0, 1]
    assert run_op("CastMap", {0: "9007199254740993.0"}, cast_to="TO_INT64", **ml).item() == 2**53 + 1
    stump = {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0] * 3, "n_targets": 1}
    stump |= {"nodes_values": [2.0**60] * 3, "nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0]}
    stump |= {"target_treeids": [0], "target_nodeids": [1], "target_ids": [0], "target_weights": [1.0]}
    for mode, expected in ("BRANCH_LEQ", [1, 1, 0]), ("BRANCH_LT", [1, 0, 0]):
        y = run_op("TreeEnsembleRegressor", x, nodes_modes=[mode, "LEAF", "LEAF"], **stump, **ml)
        assert y.ravel().tolist() == expected
