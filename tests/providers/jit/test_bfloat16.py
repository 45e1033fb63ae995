import numpy as np
import pytest

import refrt
from refrt.values.dtypes import BFLOAT16, to_code
from tests.providers.jit.twins import TARGETS, check, check_node, load, machine_of, random
from tests.support import node_model

ONE = TARGETS[:1]


def narrow(*shape, seed=0):
    return random(*shape, dtype=BFLOAT16, seed=seed)


def around_every_tie():
    """Each bfloat16, NaN and infinity too, with the lower halves that decide a rounding."""
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    return (upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)


@pytest.mark.parametrize("target", TARGETS)
def test_a_float32_rounds_to_the_nearest_even_and_nan_stays(target):
    x = around_every_tie()
    model, feeds = node_model("Cast", [x], opset=21, to=to_code(BFLOAT16))
    with np.errstate(all="ignore"):
        expected = x.astype(BFLOAT16).astype(np.float32)
    np.testing.assert_array_equal(load(model, target).run(feeds)["y0"].astype(np.float32), expected)


@pytest.mark.parametrize("x", [np.array([1 + 2**-8 + 2**-40, -1e300]), np.array([2**30 + 2**22 + 1, -3], np.int32)])
def test_wide_numbers_round_once(x):
    model, feeds = node_model("Cast", [x], opset=21, to=to_code(BFLOAT16))
    y = load(model).run(feeds)["y0"]
    assert float(y[0]) > x[0]
    np.testing.assert_array_equal(y, refrt.load(model, providers=["reference"]).run(feeds)["y0"])


@pytest.mark.parametrize("to", [np.float16, np.float64, np.int32, bool])
def test_casts_from_it(to):
    check_node("Cast", narrow(37) * BFLOAT16.type(9), opset=21, to=to_code(np.dtype(to)), targets=ONE)


def test_moving_keeps_every_bit():
    x = np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16).reshape(256, 256)
    model, feeds = node_model("Transpose", [x], opset=21)
    np.testing.assert_array_equal(load(model).run(feeds)["y0"].view(np.uint16), x.T.view(np.uint16))


def test_packed_weights_stay_narrow():
    session = check(*node_model("MatMul", [narrow(5, 300), narrow(300, 70)], constant=[1], opset=21))
    assert [array.dtype for array in machine_of(session).weights._arrays.values()] == [BFLOAT16]


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("Softmax", [narrow(3, 37)], {}),
        ("Clip", [np.array([-np.inf, np.nan, 1, np.inf], BFLOAT16)], {}),
        ("CumSum", [narrow(3, 37), np.array(1)], {"constant": [1]}),
        ("ReduceMean", [narrow(3, 37)], {}),
        ("ArgMax", [narrow(3, 37)], {"axis": 1}),
        ("Trilu", [narrow(5, 5)], {}),
        ("Pad", [narrow(3, 5), np.array([1, 0, 0, 2])], {"constant": [1]}),
        ("Gather", [narrow(9, 5), np.array([3, -1])], {"axis": 1}),
        ("ScatterND", [narrow(9, 5), np.array([[3]]), narrow(1, 5)], {}),
        ("Conv", [narrow(1, 5, 6, 6), narrow(7, 5, 3, 3)], {"constant": [1]}),
        ("MaxPool", [narrow(1, 5, 6, 6)], {"kernel_shape": [2, 2]}),
        ("Attention", [narrow(2, 2, 5, 8, seed=seed) for seed in range(3)], {"is_causal": 1}),
    ],
)
def test_operators(name, inputs, options):
    check_node(name, *inputs, opset=23, targets=ONE, **options)
