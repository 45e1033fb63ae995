"""A tensor's methods mean what those of an array do."""

from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from refrt import InvalidInputError, Tensor, UnsupportedError
from refrt.values import dtypes
from tests.session.fakes import FakeMemory, OpaqueTensor

CALLS = [
    *("T", "mT", "transpose()", "transpose(1, 0, 2)", "transpose((2, 0, 1))", "swapaxes(0, -1)", "reshape(-1)"),
    *("reshape(4, 3)", "reshape([2, -1])", "squeeze()", "squeeze(1)", "ravel()", "flatten()", "copy()"),
    *("astype('int16')", "astype(np.float16)", "astype(bool)", "cumsum()", "cumsum(2, 'float64')"),
    *("sum(dtype='int8')", "sum(0, 'float32')", "var(2, ddof=1)", "clip(1, 3)", "clip(max=2)", "round()"),
    *("clip(np.float32([1, 2, 1, 2]))", "argmax()", "argmin(-1, keepdims=True)"),
    *(
        f"{name}({arguments})"
        for name in ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all")
        for arguments in ("", "-1", "(0, 2), keepdims=True")
    ),
]
X = np.random.default_rng(0).uniform(0, 4, (3, 1, 4))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "int32", "uint8", "bool"])
def test_methods_give_what_numpy_gives(dtype):
    array = X.astype(dtype)
    for call in CALLS:
        got, expected = (eval(f"x.{call}", {"x": x, "np": np}) for x in (Tensor(array), array))
        assert type(got) is Tensor and type(got.data) is np.ndarray, call
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), call
        np.testing.assert_allclose(got.data, expected, rtol=4e-3 if dtype == "float16" else 0, err_msg=call)
        assert np.shares_memory(got.data, array) == np.shares_memory(expected, array), call


@pytest.mark.parametrize("dtype", [dtype for dtype in dtypes.ALL if dtype != dtypes.STRING], ids=str)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_every_number_type_converts_and_reduces(dtype):
    ones = Tensor(np.ones(2, np.float32)).astype(dtype)
    assert ones.dtype == ones.max().dtype == dtype and ones.argmax().item() == 0 and ones.all().item()
    assert ones.sum().item() == 2 and ones.mean().item() == 1
    assert ones.astype(ml_dtypes.float8_e5m2).astype(ml_dtypes.int4).astype(int).tolist() == [1, 1]


def test_narrow_floats_are_rounded_once():
    ones = Tensor(np.ones((4096, 2), ml_dtypes.bfloat16))
    assert ones.sum(0).dtype == ones.dtype and ones.sum(0).tolist() == [4096, 4096]
    assert ones.sum(dtype=np.float16).item() == 8192


def test_numpys_functions_give_numpys_results():
    x = Tensor(X)
    assert type(np.sum(x, where=X > 1)) is np.float64 and np.mean(a=x) == X.mean()
    assert np.array_equal(np.reshape(x, -1, order="F"), X.ravel("F"))
    assert np.array_equal(np.concatenate([x, X]), np.concatenate([X, X]))


def test_text_moves_but_is_no_number():
    text = Tensor([["1", "2"]])
    assert text.T.tolist() == [["1"], ["2"]]
    for call in (text.sum, lambda: text.astype(np.int32), lambda: Tensor(X).astype(str)):
        with pytest.raises(InvalidInputError, match="numbers"):
            call()


@pytest.mark.parametrize("call", ["reshape(5)", "sum(3)", "squeeze(0)", "transpose(0, 0, 1)", "sum('rows')"])
def test_a_misfit_names_the_method_and_the_tensor(call):
    with pytest.raises(InvalidInputError, match=rf"{call.split('(')[0]} does not fit a tensor of float64\[3, 1, 4\]"):
        eval(f"x.{call}", {"x": Tensor(X)})


def test_a_plugins_tensor_must_come_to_the_host_first():
    memory = FakeMemory(OpaqueTensor, Counter())
    with pytest.raises(UnsupportedError, match=r"x\.cpu\(\)"):
        Tensor(memory.upload(X), memory).sum()
