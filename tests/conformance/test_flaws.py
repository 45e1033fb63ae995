"""New faults, planted behind known ones."""

import numpy as np
import pytest

from refrt_conformance import flaws
from refrt_conformance.case import Content, DataSet
from tests.support import parse_model

Y = np.arange(1, 21, dtype=np.float32)
MODEL = parse_model("g (float[20] x) => (float[20] y, float[20] z) { y = Relu(x) z = Abs(x) }")


def spoiled(count, value):
    return np.concatenate([np.full(count, value, Y.dtype), Y[count:]])


def measure(*runs, expected=(Y, Y)):
    content = Content(MODEL, [DataSet({}, expected)] * len(runs))
    found = {key: flaw for n, outputs in enumerate(runs) for key, flaw in flaws.measure(content, n, outputs).items()}
    return flaws.from_data(flaws.as_data(found))


@pytest.mark.parametrize(
    ("before", "now", "words"),
    [
        ([Y * 1.01, Y], [Y * 1.02, Y], ""),
        ([Y * 1.01, Y], [Y * 1.1, Y], "error 0.1, up from 0.01"),
        ([Y * 100, Y], [Y * 100, Y * 1.01], '"z" was right'),
        ([Y[:3], Y], [Y[:3], Y * 1.01], '"z" was right'),
        ([spoiled(1, 1e9), Y], [spoiled(1, 1e9) * 1.01, Y], "20 wrong elements, up from 1"),
        ([Y * 1.01, Y], [spoiled(1, np.nan) * 1.01, Y], "NaN"),
        ([spoiled(1, np.nan) * 1.01, Y], [spoiled(1, np.nan) * 9, Y], "relative error"),
        ([spoiled(1, np.nan), Y], [spoiled(1, 7), Y], ""),
        ([Y * 1.01, Y], [Y.astype(np.float64), Y], "type and shape"),
        ([Y * 1.01, Y], [Y], "type and shape"),
        ([Y[:3], Y], [Y * 1.01, Y], ""),
        ([Y.astype(np.float64), Y], [Y.astype(np.int64), Y], ""),
        ([Y.astype(np.float64), Y], [-Y.astype(np.float64), Y], "20 wrong elements, up from 0"),
        ([Y[None], Y], [Y[::-1], Y], "20 wrong elements"),
        ([Y[None], Y], [Y[:3], Y], "number of elements"),
    ],
)
def test_what_counts_as_much_worse(before, now, words):
    found = flaws.worsening(measure(before), measure(now))
    assert (bool(found), words in found) == (bool(words), True), found


def test_a_later_data_set_is_measured_apart():
    assert "data set 1" in flaws.worsening(measure([-Y, Y], [Y, Y]), measure([-Y, Y], [Y * 1.01, Y]))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (np.array("a", object), np.array("b", object)),
        (np.array(True), np.array(False)),
        (np.int64(2**63 - 1), np.int64(-(2**63))),
        (np.float64(1e-300), np.float64(1e308)),
        (np.float32(0), np.float32(1)),
        (np.complex64(1j), np.complex64(1)),
    ],
)
def test_every_type_has_a_measure_also_in_a_sequence(right, wrong):
    def run(count):
        return [[np.array([wrong] * count + [right] * (9 - count), right.dtype)], None]

    assert "9 wrong elements" in flaws.worsening(*(measure(run(count), expected=run(0)) for count in (1, 9)))
