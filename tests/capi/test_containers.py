"""Sequences and optionals at the border of a plugin, which is also as old and as bare as a plugin can be."""

from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import refrt
from tests.capi.plugins import X, model_of, runners


@pytest.fixture(scope="module")
def providers(builder):
    return [f"plugin:{builder.build_alone(Path(__file__).with_name('container_ep.c'))}"]


def test_a_sequence_goes_in_but_does_not_come_out(providers):
    body = "t = SequenceInsert(s, x) y = SequenceAt(t, last)"
    model = model_of(body, "seq(float[2, 3]) s, float[2, 3] x, int64 last")
    with refrt.load(model, providers=providers) as session:
        assert runners(session) == [("SequenceInsert", False), ("SequenceAt", True)]
        assert '"t" would come from the plugin' in session.placements[0].declines[0].reason
        x = X.copy()
        assert_array_equal(session.run({"s": [-X], "x": x, "last": -1})["y"], X)
    assert_array_equal(x, X)


def test_an_index_beyond_a_sequence_is_an_error(providers):
    model = model_of("y = SequenceAt(s, last)", "seq(float[2, 3]) s, int64 last")
    with refrt.load(model, providers=providers) as session, pytest.raises(refrt.ProviderError, match="sequence of 0"):
        session.run({"s": [], "last": -1})


def test_an_optional_goes_in_full_or_empty(providers):
    model = model_of("y = OptionalHasElement(o)", "optional(float[2, 3]) o", "bool y")
    with refrt.load(model, providers=providers, strict=True) as session:
        assert [session.run({"o": given})["y"] for given in (X, None)] == [True, False]
