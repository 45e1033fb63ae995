"""Integers arrive exactly, by every door that takes Python's numbers."""

import json
from fractions import Fraction

import numpy as np
import pytest

import refrt
from refrt import compat, eager, webnn
from refrt._feeds.reading import read_feeds
from refrt.eager import ops
from refrt.values.tensor import Tensor
from tests.support import parse_model

LISTS = [
    ("uint64", [2**63 + 1, 1]),
    ("uint64", [2**64 - 1, True]),
    ("uint64", [[2**63 + 1], [0]]),
    ("int64", [2**53 + 1, 1.0]),
    ("int64", [[-(2**63) + 1, 2.0], [2**63 - 1, 0]]),
]


def identity(kind):
    return parse_model(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")


def run(dtype, feed):
    return refrt.load(identity(f"{dtype}[]"), providers=["reference"]).run({"x": feed})["y"]


def from_json(dtype, text, folder):
    (folder / "x.json").write_text(text)
    return read_feeds([folder / "x.json"], refrt.load(identity(f"{dtype}[]"), providers=["reference"]).inputs)["x"]


def through_webnn(dtype, shape, build):
    context = webnn.ML().create_context()
    builder = webnn.MLGraphBuilder(context)
    y = build(builder, builder.input("x", shape, dtype))
    return context.compute(builder.build({"y": y}), {"x": np.zeros(shape, dtype)})["y"].tolist()


@pytest.mark.parametrize(("dtype", "numbers"), LISTS)
def test_lists_are_exact_by_every_door(dtype, numbers, tmp_path):
    shape = np.shape(numbers)
    zeros, descriptor = eager.tensor(np.zeros(shape, dtype)), webnn.MLOperandDescriptor(shape, dtype)
    assert run(dtype, numbers).tolist() == run(dtype, tuple(numbers)).tolist() == numbers
    session = compat.InferenceSession(identity(f"{dtype}[]").SerializeToString())
    assert session.run(None, {"x": numbers})[0].tolist() == numbers
    assert refrt.load(identity(f"seq({dtype}[])")).run({"x": [numbers]})["y"][0].tolist() == numbers
    assert from_json(dtype, json.dumps(numbers), tmp_path).tolist() == numbers
    assert eager.tensor(numbers, dtype).tolist() == numbers
    assert (zeros + numbers).tolist() == ops.add(numbers, zeros).tolist() == numbers
    assert through_webnn(dtype, shape, lambda b, x: b.add(x, b.constant(descriptor, numbers))) == numbers


@pytest.mark.parametrize(
    "feed",
    [
        [np.uint64(2**63 + 1), np.int64(1)],
        [np.array(2**63 + 1, np.uint64), 1],
        [np.uint64([2**63 + 1]), np.int64([1])],
        [Fraction(2**63 + 1), np.float32(1)],
    ],
)
def test_lists_of_mixed_number_types(feed):
    assert run("uint64", feed).ravel().tolist() == [2**63 + 1, 1]


def test_a_list_of_integers_gets_an_integer_type():
    for make in Tensor, eager.tensor:
        assert make([2**63 + 1, 1]).tolist() == [2**63 + 1, 1]
        with pytest.raises(refrt.InvalidInputError, match="no int64"):
            make([2**63 + 1, -1])
    assert Tensor([1.0, 2]).dtype == np.float64


@pytest.mark.parametrize(
    ("dtype", "item"),
    [("int64", 2**63), ("int64", 2.0**63), ("uint64", -1), ("uint64", 2**64), ("int64", 0.5), ("int32", np.nan)],
)
def test_a_number_that_does_not_fit_is_named(dtype, item):
    with pytest.raises(refrt.InvalidInputError, match=rf'input "x" has \S+ at \[1\], which is no {dtype}'):
        run(dtype, [1, item])


def test_an_integer_of_any_size_feeds_a_float():
    assert run("double", [10**30, 1]).tolist() == [1e30, 1]


def test_json_numbers_with_a_point_or_an_exponent_keep_their_digits(tmp_path):
    text = "[9007199254740993.0, 1.234567890123456789e18]"
    assert from_json("int64", text, tmp_path).tolist() == [2**53 + 1, 1234567890123456789]
    assert from_json("double", text, tmp_path).tolist() == json.loads(text)
    with pytest.raises(refrt.InvalidInputError, match=r"has 9007199254740992\.5 at \[0\]"):
        from_json("int64", "[9007199254740992.5]", tmp_path)


@pytest.mark.parametrize(("dtype", "n"), [("int64", 2**62 + 1), ("uint64", 2**64 - 3)])
def test_scalars_of_webnn_are_exact(dtype, n):
    assert through_webnn(dtype, [1], lambda b, x: b.pad(x, [1], [0], value=n)) == [n, 0]
    assert through_webnn(dtype, [1], lambda b, x: b.clamp(x, min_value=n, max_value=n + 1)) == [n]
    assert through_webnn(dtype, [1], lambda b, x: b.add(x, b.constant(dtype, n))) == [n]
