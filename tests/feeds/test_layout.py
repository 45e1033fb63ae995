import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from refrt import IoMeta
from refrt._feeds import data_sets, read_data_set, read_value, write_data_set, write_value
from refrt.values import dtypes

A, B = np.float32([1, 2]), np.float32([3, 4, 5])
INPUTS = [IoMeta(name, "tensor(float)", A.dtype, None) for name in ("a", "b")]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (3,)])
def test_onnx_reads_the_tensors_that_we_write(dtype, shape):
    array = np.full(shape, "é" if dtype == dtypes.STRING else 1, dtype)
    write_value("x.pb", array, "x")
    for again in (numpy_helper.to_array(onnx.load_tensor("x.pb")), read_value("x.pb")):
        assert (again.dtype, again.shape, again.tolist()) == (dtype, shape, array.tolist())


@pytest.mark.parametrize(
    ("kind", "value", "convert"),
    [
        ("seq(tensor(float))", [A, B], numpy_helper.from_list),
        ("seq(tensor(float))", [], numpy_helper.from_list),
        ("optional(tensor(float))", A, numpy_helper.from_optional),
        ("optional(tensor(float))", None, numpy_helper.from_optional),
        ("optional(seq(tensor(float)))", [A], numpy_helper.from_optional),
        ("map(string,tensor(float))", {"é": np.float32(2)}, numpy_helper.from_dict),
        ("seq(map(int64,tensor(float)))", [{1: np.float32(2), 3: np.float32(4)}], numpy_helper.from_list),
    ],
)
def test_structures_survive_both_our_writer_and_onnxs(tmp_path, kind, value, convert):
    write_data_set("ours", "output", {"y": value}, [IoMeta("y", kind, None, None)])
    (tmp_path / "theirs.pb").write_bytes(convert(value).SerializeToString())
    assert repr(read_data_set("ours", "output", [IoMeta("y", kind, None, None)])) == repr({"y": value})
    assert repr(read_value("theirs.pb", kind)) == repr(value)


def test_data_sets_go_by_number_and_rewriting_leaves_nothing_stale():
    for number in (10, 0, 2):
        write_data_set(f"case/test_data_set_{number}", "input", {"p": A, "q": B})
    assert [path.name for path in data_sets("case")] == [f"test_data_set_{n}" for n in (0, 2, 10)]
    np.testing.assert_equal(read_data_set("case/test_data_set_2", "input", INPUTS), {"a": A, "b": B})
    write_data_set("case/test_data_set_2", "input", {"b": A})
    np.testing.assert_equal(read_data_set("case/test_data_set_2", "input", INPUTS), {"b": A})
