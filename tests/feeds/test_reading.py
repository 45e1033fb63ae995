import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from refrt import InvalidInputError, IoMeta
from refrt._feeds import read_feeds, write_data_set
from refrt.values import dtypes

A, B = np.float32([1, 2]), np.float32([3, 4, 5])


def meta(name, dtype=np.float32):
    return IoMeta(name, f"tensor({dtypes.schema_name(np.dtype(dtype))})", np.dtype(dtype), None)


INPUTS = [meta("a"), meta("b=c")]


@pytest.fixture(autouse=True)
def in_a_folder_of_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("first.npy", A)
    np.save("second.npy", B)
    np.save("a.npy", A)
    np.savez("named.npz", **{"b=c": B, "a": A})
    np.savez("positional.npz", A, B)
    onnx.save_tensor(numpy_helper.from_array(B, "b=c"), "tensor.pb")
    write_data_set("case/test_data_set_0", "input", {"b=c": B, "a": A}, INPUTS)


@pytest.mark.parametrize(
    "paths",
    [
        ["first.npy", "second.npy"],
        ["second.npy", "a.npy"],
        ["b=c=second.npy", "a=first.npy"],
        ["tensor.pb", "first.npy"],
        ["a=named.npz", "second.npy"],
        ["named.npz"],
        ["positional.npz"],
        ["case"],
        ["case/test_data_set_0"],
    ],
    ids=" ".join,
)
def test_each_way_to_give_inputs(paths):
    np.testing.assert_equal(read_feeds(paths, INPUTS), {"a": A, "b=c": B})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "x.json").write_bytes('{\r\n"größe": [[1, 2]],\r\n"text": ["é"]}\r\n'.encode(encoding))
    feeds = read_feeds(["x.json"], [meta("größe", np.int32), meta("text", object)])
    np.testing.assert_array_equal(feeds["größe"], np.int32([[1, 2]]), strict=True)
    assert feeds["text"].tolist() == ["é"]


@pytest.mark.parametrize("number", ["1.5", "300", "-1", "NaN", '"1"'])
def test_json_numbers_are_never_rounded_or_wrapped_into_integers(tmp_path, number):
    (tmp_path / "x.json").write_text(f"[1, {number}]")
    with pytest.raises(InvalidInputError, match="no uint8"):
        read_feeds(["x.json"], [meta("x", np.uint8)])


def test_json_numbers_may_be_rounded_but_not_to_infinity(tmp_path):
    (tmp_path / "x.json").write_text("[0.1, Infinity, 70000]")
    assert read_feeds(["x.json"], [meta("x")])["x"].tolist() == [np.float32(0.1), np.inf, 70000]
    with pytest.raises(InvalidInputError, match=r"70000 at \[2\], which is no float16"):
        read_feeds(["x.json"], [meta("x", np.float16)])


def test_one_input_is_taken_from_a_json_object_as_from_an_archive(tmp_path):
    (tmp_path / "x.json").write_text('{"other": [0], "a": [1, 2]}')
    np.testing.assert_equal(read_feeds(["a=x.json"], INPUTS), {"a": A})


def test_a_map_in_json_gets_its_integer_keys_back(tmp_path):
    (tmp_path / "x.json").write_text('{"1": 2.5, "-3": 1}')
    inputs = [IoMeta("m", "map(int64,tensor(float))", None, None)]
    assert read_feeds(["m=x.json"], inputs) == {"m": {1: 2.5, -3: 1}}


def test_narrow_floats_get_their_type_back():
    np.save("x.npy", A.astype(ml_dtypes.bfloat16))
    assert read_feeds(["x.npy"], [meta("x", ml_dtypes.bfloat16)])["x"].tolist() == [1, 2]


def test_pickles_are_not_loaded():
    np.save("objects.npy", np.array([{}], object))
    with pytest.raises(InvalidInputError, match="pickled"):
        read_feeds(["objects.npy"], INPUTS)


@pytest.mark.parametrize("name", ["first.npy", "named.npz", "tensor.pb"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.95])
def test_truncated_files_are_refused(tmp_path, name, kept):
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(InvalidInputError, match="damaged"):
        read_feeds([name], INPUTS)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["absent.npy"], "no file"),
        (["a.npy", "named.npz"], "given twice"),
        (["named.npz", "first.npy"], "no input is left"),
        (["."], "holds no input_N.pb"),
        (["twice.json"], '"a" comes twice'),
        (["ragged.json"], "differ in length"),
        (["null.json"], r"has null at \[1\], which is no float32"),
        (["table.csv"], "not a .npy"),
    ],
)
def test_mistakes_are_named(tmp_path, paths, message):
    files = {"twice.json": '{"a": 1, "a": 2}', "ragged.json": "[[1], []]", "null.json": "[1, null]", "table.csv": "1,2"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInputError, match=message):
        read_feeds(paths, INPUTS)
