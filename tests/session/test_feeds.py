import ml_dtypes
import numpy as np
import pytest

import refrt
from refrt import InvalidInputError, Tensor
from tests.session.models import chain, floats
from tests.support import parse_model

IDS = np.ones((2, 3), np.int64)


@pytest.fixture(scope="module")
def session():
    session = refrt.load(parse_model("g (int64[n, 3] ids, int64[n, k] mask) => (int64[n, 3] y) { y = Add(ids, mask) }"))
    session.run({"ids": IDS, "mask": IDS})  # Bad feeds must not slip through what a good run leaves cached.
    return session


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"idz": IDS, "mask": IDS}, 'no input "idz". Did you mean "ids"'),
        ({"ids": IDS, "mask": IDS, "more": IDS}, 'no input "more"'),
        ({"ids": IDS}, r'"mask" is missing.\nFeed it int64\[n, k\]'),
        ({"ids": IDS.astype(np.int32), "mask": IDS}, r"is int32, but the model wants int64\[n, 3\].\n.*np.int64"),
        ({"ids": IDS.view(np.float64), "mask": IDS}, "is float64"),
        ({"ids": [[1.5, 2, 3]], "mask": IDS}, r"has 1.5 at \[0, 0\], which is no int64"),
        ({"ids": IDS[0], "mask": IDS}, "of rank 2.\nAdd the missing axis"),
        ({"ids": IDS[:, :2], "mask": IDS}, "Give axis 1 the size 3"),
        ({"ids": [[1], [2, 3]], "mask": IDS}, "cannot be read as an array"),
        ({"ids": None, "mask": IDS}, "is None"),
        ([IDS, IDS], "feeds are a dict"),
    ],
)
def test_bad_feeds_are_refused(session, feeds, message):
    with pytest.raises(InvalidInputError, match=message):
        session.run(feeds)


@pytest.mark.parametrize(
    "arguments",
    [{"outputs": "y"}, {"outputs": [["y"]]}, {"outputs": 3}, {"outputs": ["z"]}, {"bindings": [1]}, {"profile": True}],
)
def test_bad_arguments_are_refused(session, arguments):
    session.run({"ids": IDS, "mask": IDS}, ["y"])
    with pytest.raises(InvalidInputError):
        session.run({"ids": IDS, "mask": IDS}, **arguments)


def test_a_symbolic_dimension_is_held_to_one_size_on_request():
    model = parse_model("g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    feeds = {"a": floats(1, 2), "b": floats(10)}
    assert refrt.load(model, independent_dimensions=True).run(feeds)["y"].tolist() == [11, 12]
    with pytest.raises(refrt.InvalidInputError, match='"b" makes "n" 1, but input "a" makes it 2'):
        refrt.load(model, independent_dimensions=False).run(feeds)


def test_feeds_come_in_many_forms():
    session, x = refrt.load(chain()), floats(-1, 2)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    strided = floats(2, 0, -1)[::-2]
    for feed in (x, x, unaligned, strided, x.astype(">f4"), [-1, 2], Tensor(x), np.ma.array(x)):
        assert session.run({"x": feed})["y"].tolist() == [-1, 0]


def test_a_list_of_strings_arrives_whole():
    session = refrt.load(parse_model("g (string[n] x) => (string[n] y) { y = Identity(x) }"))
    assert session.run({"x": ["a\0", b"b"]})["y"].tolist() == ["a\0", "b"]
    with pytest.raises(InvalidInputError, match="other than strings"):
        session.run({"x": ["a", 1]})


def test_a_feed_may_be_any_dlpack_object():
    class Foreign:
        __dlpack__ = Tensor(np.array([1, 2], ml_dtypes.bfloat16)).__dlpack__

    session = refrt.load(parse_model("g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }"))
    result = session.run({"x": Foreign()}, as_tensors=True)["y"]
    assert isinstance(result, Tensor) and result.tolist() == [-1, -2]


def test_an_initializer_that_is_an_input_can_be_overridden():
    model = parse_model("g (float[1] x, float[1] w) => (float[1] y) { k = Neg(w) y = Mul(x, k) }", w=floats(2))
    session = refrt.load(model)
    assert [m.name for m in session.inputs] == ["x"] and [m.name for m in session.overridable_initializers] == ["w"]
    for _ in range(2):
        assert session.run({"x": floats(3)})["y"] == -6
        assert session.run({"x": floats(3), "w": floats(5)})["y"] == -15


@pytest.mark.parametrize("providers", [None, ["reference"]])
@pytest.mark.parametrize("optimization", ["none", "all"])
def test_results_are_the_callers_own(providers, optimization):
    model = parse_model(
        """g (float[2] x) => (float[2] x, float[2] same, float[1, 2] view, float[2] w, float[2] a, float[2] b,
                              float[1, 2] c, float[2, 2] wide) {
            same = Identity(x) view = Unsqueeze(x, zero) a = Add(x, w) b = Add(x, w) c = Unsqueeze(a, zero)
            wide = Expand(a, square)
        }""",
        w=floats(1, 1),
        zero=np.array([0]),
        square=np.array([2, 2]),
    )
    session, x = refrt.load(model, providers=providers, optimization=optimization), floats(1, 2)
    arrays = [x, *(y for _ in range(3) for y in session.run({"x": x}).values())]
    for position, array in enumerate(arrays):
        assert array.flags.writeable and array.flags.c_contiguous
        assert not any(np.shares_memory(array, other) for other in arrays[:position])
        array[...] = 0
    assert session.run({"x": x})["a"].tolist() == [1, 1]


def test_a_kernel_cannot_write_to_a_feed():
    registry, writes = refrt.OperatorRegistry(), iter([False, True])

    @registry.op("Relu")
    def careless(x):
        return np.maximum(x, 0, out=x if next(writes) else None)

    session, x = refrt.load(chain(), operators=registry), floats(-1)
    session.run({"x": x})
    with pytest.raises(InvalidInputError, match="read-only"):
        session.run({"x": x})
    assert x == -1


@pytest.mark.filterwarnings("error")
def test_infinities_raise_no_warning():
    session = refrt.load(parse_model("g (float[1] x) => (float[1] y) { y = Log(x) }"), providers=["reference"])
    assert [session.run({"x": floats(0)})["y"] for _ in range(2)] == [-np.inf] * 2
