"""`refrt check` on NaN, overflow and division by zero, and on what float16 would make of a model."""

import numpy as np
import pytest

from refrt._feeds import write_data_set
from tests.conformance.checking import assert_error, assert_sound, check, found
from tests.support import parse_model

f32 = np.float32
CONSTANTS = {"one": f32(1), "zero": f32(0), "lowest": np.finfo(f32).min, "minus_inf": f32(-np.inf)}


def model(nodes, output="float[3] y", kind="float", **constants):
    return parse_model(f"g ({kind}[3] x) => ({output}) {{ {nodes} }}", **CONSTANTS, **constants)


# Nodes, the first element of a bad input, and words of the message. On [1, 2, 3], each is sound.
HARMFUL = {
    "NaN": ("[culprit] r = Sqrt(x)  y = Add(r, one)", -1, "makes NaN"),
    "overflow": ("[culprit] e = Exp(x)  s = ReduceSum(e)  y = Div(e, s)", 100, "overflows float32"),
    "a hidden overflow": ("[culprit] s = Mul(x, x)  r = Sqrt(s)  y = Div(x, r)", 1e30, "overflows float32"),
    "by zero": ("[culprit] q = Div(one, x)  y = Neg(q)", 0, "divides by zero"),
    "zero by zero": ("[culprit] q = Div(x, x)  y = Neg(q)", 0, "zero by zero"),
    "by zero, then NaN": ("[culprit] q = Reciprocal(x)  y = Sub(q, q)", 0, "divides by zero"),
    "logarithm": ("[culprit] l = Log(x)  y = Mul(l, x)", 0, "logarithm of zero"),
    "the second pole": ("l = Log(x)  s = Sigmoid(l)  [culprit] y = Div(one, s)", 0, "divides by zero"),
    "beside a mask": ("[culprit] q = Div(one, x)  b = Less(one, x)  y = Where(b, minus_inf, q)", 0, "by zero"),
}


@pytest.mark.parametrize(("nodes", "bad", "words"), HARMFUL.values(), ids=HARMFUL)
def test_the_first_trouble_that_reaches_an_output(tmp_path, nodes, bad, words):
    assert_error(check(tmp_path, model(nodes), x=f32([bad, 2, 3])), "numbers", "culprit", words, '"y"')
    assert_sound(check(tmp_path, model(nodes), x=f32([1, 2, 3])))


HARMLESS = {
    "a mask before Softmax": "l = Log(x)  y = Softmax(l)",
    "a guarded division": "q = Div(x, x)  b = Equal(x, zero)  y = Where(b, zero, q)",
    "NaN that is replaced": "q = Div(x, x)  b = IsNaN(q)  y = Where(b, zero, q)",
    "a dead node": "q = Div(one, x)  y = Neg(x)",
    "masked logits": "b = Equal(x, zero)  y = Where(b, minus_inf, x)",
    "a guarded cast": "l = Log(x)  i = Cast<to = 7>(l)  f = Cast<to = 1>(i)  b = Equal(x, zero)  y = Where(b, x, f)",
}


@pytest.mark.parametrize("nodes", HARMLESS.values(), ids=HARMLESS)
def test_what_does_not_reach_an_output_is_no_error(tmp_path, nodes):
    assert_sound(check(tmp_path, model(nodes), x=f32([0, 2, 3])))


@pytest.mark.parametrize("last", ["ArgMax(n)", "Cast<to = 7>(n)"])
def test_nan_that_an_integer_hides(tmp_path, last):
    labels = model(f"[culprit] r = Sqrt(x)  n = Neg(r)  y = {last}", "int64[?] y")
    assert_error(check(tmp_path, labels, x=f32([1, -2, 3])), "numbers", "culprit", "NaN", "hides")
    assert_sound(check(tmp_path, labels, x=f32([1, 2, 3])))


def test_an_integer_divided_by_zero(tmp_path):
    integers = model("[culprit] y = Div(x, x)", "int64[3] y", "int64")
    assert_error(check(tmp_path, integers, x=np.int64([1, 0, 3])), "numbers", "culprit", "by zero")
    assert_sound(check(tmp_path, integers))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_weight_is_an_error_and_a_bad_feed_a_note(tmp_path, bad):
    nodes = "[scale] s = Mul(x, w)  y = Neg(s)"
    assert_error(check(tmp_path, model(nodes, w=f32([1, bad, 1]))), "numbers", "scale", '"w"')
    assert_sound(result := check(tmp_path, model(nodes, w=f32(1)), x=f32([1, bad, 1])))
    assert found(result, "note") == [("numbers", "y")]


def test_trouble_in_the_second_data_set(tmp_path):
    for number, first in enumerate([1, 300]):
        write_data_set(tmp_path / f"case/test_data_set_{number}", "input", {"x": np.float16([first, 2, 3])})
    result = check(tmp_path, model("[square] y = Mul(x, x)", "float16[3] y", "float16"), "-i", tmp_path / "case")
    assert_error(result, "numbers", "square", "overflows float16", "in data set 1")


def test_what_would_overflow_in_float16(tmp_path):
    norm = model("[square] s = Mul(x, x)  copy = Identity(s)  [total] m = ReduceSum(copy)  r = Sqrt(m)  y = Div(x, r)")
    result = check(tmp_path, norm, x=f32([300, 2, 3]))
    assert (result.status, found(result, "warning")) == (0, [("float16", "square"), ("float16", "total")])
    assert check(tmp_path, norm, x=f32([255, 2, 3])).report["findings"] == []


def test_a_weight_beyond_float16(tmp_path):
    result = check(tmp_path, model("[shrink] y = Div(x, w)", w=f32(1e5)))
    assert found(result, "warning") == [("float16", "shrink")] and '"w"' in result.err
    assert_sound(check(tmp_path, model("y = Max(x, lowest)")))


def test_a_division_by_zero_that_is_absorbed_is_noted(tmp_path):
    assert_sound(result := check(tmp_path, model("[pole] q = Div(one, x)  y = Tanh(q)"), x=f32([0, 2, 3])))
    assert found(result, "note") == [("numbers", "pole")]


def test_a_mask_beyond_float16_is_only_noted(tmp_path):
    masked = model("b = Equal(x, zero)  [mask] m = Where(b, lowest, x)  y = Softmax(m)")
    assert_sound(result := check(tmp_path, masked, x=f32([0, 2, 3])))
    assert found(result, "note") == [("float16", "mask")]
    assert found(check(tmp_path, masked, x=f32([0, 0, 0])), "warning") == [("float16", "mask")]
