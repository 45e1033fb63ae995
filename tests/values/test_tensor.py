import gc
import operator
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from refrt import InvalidInputError, Tensor, UnsupportedError
from refrt.values import operators
from tests.session.fakes import FakeMemory, OpaqueTensor


class Foreign:
    """Another library's tensor: it has DLPack, and nothing else."""

    def __init__(self, source, device=(1, 0)):
        self._source, self._device = source, device

    def __dlpack__(self, **arguments):
        return self._source.__dlpack__(**arguments)

    def __dlpack_device__(self):
        return self._device


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self._source.__dlpack__()


def test_numpy_is_shared_both_ways():
    array = np.arange(6.0).reshape(2, 3).T
    tensor = Tensor(array)
    assert tensor.numpy() is array
    assert np.shares_memory(np.asarray(tensor), array) and not np.shares_memory(np.array(tensor), array)
    assert (tensor.shape, tensor.dtype, tensor.size, tensor.nbytes, str(tensor.device)) == ((3, 2), "f8", 6, 48, "cpu")


@pytest.mark.parametrize("wrapper", [Foreign, Legacy])
@pytest.mark.parametrize("dtype", [np.float32, np.bool_, np.int64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_dlpack_is_shared_both_ways(wrapper, dtype):
    array = np.arange(12).reshape(3, 4).astype(dtype)[:, ::2]
    back = Tensor.from_dlpack(wrapper(Tensor(array))).numpy()
    assert back.dtype == dtype and np.shares_memory(back, array)
    np.testing.assert_array_equal(back, array)


def test_narrow_floats_are_exported_as_what_they_are():
    with pytest.raises((RuntimeError, BufferError), match="dtype"):
        np.from_dlpack(Tensor(np.ones(2, ml_dtypes.bfloat16)))


def test_an_exported_tensor_outlives_its_source():
    array = np.from_dlpack(Tensor(np.arange(1000.0)))
    gc.collect()
    assert array.sum() == 499500


def test_the_stream_reaches_a_device_and_is_refused_on_the_host():
    class OnDevice(OpaqueTensor):
        def __dlpack__(self, **arguments):
            return arguments

    tensor = Tensor(OnDevice(np.ones(1)), FakeMemory(OnDevice, Counter()))
    assert tensor.__dlpack__(stream=7, max_version=(1, 0)) == {"stream": 7, "max_version": (1, 0)}
    with pytest.raises(BufferError, match="no stream"):
        Tensor([1.0]).__dlpack__(stream=7)


def test_a_device_tensor_is_copied_to_the_host():
    counts = Counter()
    tensor = Tensor(OpaqueTensor(np.ones(100)), FakeMemory(OpaqueTensor, counts))
    assert repr(tensor) == "Tensor(float64[100] on fake:0)" and not counts
    assert tensor.cpu().tolist() == [1] * 100 and counts["downloads"] == 1
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(tensor, copy=False)
    with pytest.raises(BufferError, match="fake:0"):
        np.from_dlpack(tensor)


def test_repr():
    assert repr(Tensor(np.float32([1, 2]))) == "Tensor(float32[2] on cpu, [1., 2.])"
    assert repr(Tensor(["a"])) == "Tensor(string[1] on cpu, ['a'])"
    assert len(repr(Tensor(np.zeros((100, 100))))) < 400


@pytest.mark.parametrize("data", [[[1], [2, 3]], {"a": 1}, [1, "a"], None, np.zeros(1, "datetime64[s]")])
def test_what_is_no_tensor_is_refused(data):
    with pytest.raises(InvalidInputError):
        Tensor(data)


def test_an_unknown_device_is_refused():
    with pytest.raises(UnsupportedError, match="device type 8"):
        Tensor(Foreign(np.ones(1), device=(8, 0)))


def test_operators_reach_the_hook_in_written_order(monkeypatch):
    monkeypatch.setattr(operators, "implementation", lambda: lambda name, *operands: (name, *map(id, operands)))
    x, array = Tensor([1.0]), np.ones(1)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and_", "or_", "xor", "lshift"):
        assert getattr(operator, name)(x, array) == (name, id(x), id(array))
        assert getattr(operator, name)(array, x) == (name, id(array), id(x))
    assert (-x, x < array, x[array]) == (("neg", id(x)), ("lt", id(x), id(array)), ("getitem", id(x), id(array)))


def test_strings_are_kept_whole():
    assert Tensor(["a\0", "é"]).tolist() == ["a\0", "é"]
    assert Tensor(np.array(["a", "bc"])).tolist() == ["a", "bc"]
    assert Tensor("a").shape == ()
