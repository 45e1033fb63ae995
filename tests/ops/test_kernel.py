"""What a kernel checks and converts for every operator, and how its failures are placed."""

import dataclasses

import numpy as np
import pytest

from refrt import InvalidInputError, InvalidModelError, LimitError, UnsupportedError
from refrt.ops import signature
from refrt.ops.failures import located
from refrt.ops.kernel import Kernel
from refrt.ops.registry import LATEST_OPSETS
from refrt.values import dtypes
from tests.support import run_op

X = np.float32([[1, 2]])
LATEST = LATEST_OPSETS[""]


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "words"),
    [
        ("Elu", [X], {"alfa": 1.0}, 'no attribute "alfa"'),
        ("Elu", [X], {"alpha": "1"}, "must be of type float"),
        ("Softmax", [X], {"axis": 1.5}, "must be of type int"),
        ("Transpose", [X], {"perm": 1}, "must be of type ints"),
        ("Cast", [X], {}, 'required attribute "to"'),
        ("Add", [X], {}, "takes 2 inputs, but has 1"),
        ("Add", [None, X], {}, 'required input "A"'),
        ("Neg", [X], {"outputs": 2}, "gives 1 output, not 2"),
    ],
)
def test_a_node_must_fit_its_schema(name, inputs, attributes, words):
    with pytest.raises(InvalidModelError, match=words):
        run_op(name, *inputs, **attributes)


def test_types_and_defaults_are_those_of_the_version_in_use():
    assert [Kernel("", "Softmax", opset, {}).attributes["axis"] for opset in (12, 13)] == [1, -1]
    Kernel("", "Relu", 14, {}).check_types([dtypes.INT32])
    with pytest.raises(InvalidInputError, match=r"cannot be int32; it takes .*float32"):
        Kernel("", "Relu", 13, {}).check_types([dtypes.INT32])


def test_one_kernel_checks_each_new_combination_of_types():
    kernel = Kernel("", "Add", LATEST, {})
    assert kernel(X, X)[0].tolist() == [[2, 4]]
    with pytest.raises(InvalidInputError, match="float32 and float64"):
        kernel(X, X.astype(np.float64))


def test_narrow_floats_round_once():
    y = run_op("Sum", *np.float16([[2048], [1], [1]]))
    assert (y.dtype, y.tolist()) == (np.float16, [2050])


def test_in_double_nothing_is_rounded():
    (y,) = Kernel("", "Add", LATEST, {}, double=True)(np.float16([2048]), np.float32([2**-30]))
    assert (y.dtype, y.tolist()) == (np.float64, [2048 + 2**-30])


def test_a_scalar_result_is_an_array():
    assert type(run_op("Neg", np.array(1, np.float32))) is np.ndarray


@pytest.mark.parametrize(
    ("error", "inputs", "kind"),
    [
        (ValueError("shapes differ\nand a dump"), [X], InvalidInputError),
        (ValueError("shapes differ"), None, InvalidModelError),
        (MemoryError(), [X], LimitError),
        (UnsupportedError("no"), [X], UnsupportedError),
    ],
)
def test_a_failure_is_placed_once_and_keeps_its_kind(error, inputs, kind):
    placed = located(error, "inner", inputs)
    assert type(placed) is kind and placed.__cause__ is error
    assert str(placed).startswith("inner: ") and "dump" not in str(placed)
    assert ("float32[1, 2]" in str(placed)) == (inputs is not None)
    assert located(placed, "outer", inputs) is placed


def test_a_message_is_never_a_dump():
    placed = located(InvalidInputError(f"perm {[0] * 50_000} is no permutation.\nMend it."), "node")
    assert len(str(placed)) < 700 and str(placed).endswith("is no permutation.\nMend it.")


def test_a_newer_onnx_runs_unchanged_operators_and_refuses_changed_ones(monkeypatch):
    real = signature._schema

    def schema(domain, name, opset):
        found = real(domain, name, opset)
        return dataclasses.replace(found, version=LATEST + 1) if name == "Abs" and opset > LATEST else found

    monkeypatch.setattr(signature, "_schema", schema)
    monkeypatch.setattr(signature, "_installed_opset", lambda domain: LATEST + 1)
    assert run_op("Neg", X, opset=LATEST + 1).tolist() == [[-1, -2]]
    assert run_op("Abs", X, opset=LATEST).tolist() == [[1, 2]]
    for name, opset in [("Abs", LATEST + 1), ("Neg", LATEST + 2)]:
        with pytest.raises(UnsupportedError, match="Upgrade refrt"):
            run_op(name, X, opset=opset)


def test_an_older_onnx_refuses_the_opsets_that_it_cannot_describe(monkeypatch):
    monkeypatch.setattr(signature, "_installed_opset", lambda domain: LATEST - 1)
    with pytest.raises(UnsupportedError, match="Upgrade onnx"):
        run_op("Neg", X, opset=LATEST)
