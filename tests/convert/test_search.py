"""The search by itself, and the count of multiplications that prices a node."""

import numpy as np
import pytest

from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.program import Program
from refrt_conformance.convert.search import pruned, shortest_prefix
from refrt_conformance.convert.survey import Survey
from tests.convert.models import model

NAMES = [f"{number:03}" for number in range(500)]


def needing(*needed):
    trials = set()
    return trials, lambda kept: trials.add(kept) or kept >= set(needed)


@pytest.mark.parametrize("last", [0, 3, 4, 77, 498, 499])
def test_the_shortest_prefix_takes_few_trials(last):
    trials, suffices = needing(NAMES[last])
    assert shortest_prefix(NAMES, suffices) == set(NAMES[: last + 1])
    assert len(trials) <= 15


def test_all_nodes_are_given_if_nothing_suffices():
    assert shortest_prefix(NAMES, lambda kept: False) == set(NAMES)


def test_pruning_leaves_what_is_needed():
    trials, suffices = needing("100", "101", "102", "400")
    assert pruned(NAMES, dict.fromkeys(NAMES, 1), suffices, 100) == {"100", "101", "102", "400"}
    assert len(trials) <= 40


def test_pruning_spends_its_trials_on_the_costly_nodes():
    trials, suffices = needing("a", "d")
    assert pruned("abcd", {"a": 1, "b": 1, "c": 9, "d": 1}, suffices, 2) == set("abd")
    assert len(trials) == 2


@pytest.mark.parametrize(
    ("node", "shapes", "count"),
    [
        ("MatMul(a, b)", [(2, 3, 5), (5, 7)], 2 * 3 * 5 * 7),
        ("MatMul(a, b)", [(5,), (5,)], 5),
        ("Gemm<transA = 1>(a, b)", [(5, 3), (5, 7)], 3 * 5 * 7),
        ("Conv<group = 2>(a, b)", [(1, 4, 7), (6, 2, 3)], 6 * 5 * 2 * 3),
        ("ConvTranspose(a, b)", [(1, 4, 7), (4, 6, 3)], 4 * 7 * 6 * 3),
        ('Einsum<equation = "...ij, ...jk -> ...ik">(a, b)', [(2, 3, 5), (2, 5, 7)], 2 * 3 * 5 * 7),
        ('Einsum<equation = "ij,jk">(a, b)', [(3, 5), (5, 7)], 3 * 5 * 7),
        ("GRU<hidden_size = 2>(a, b, c)", [(7, 3, 5), (1, 6, 5), (1, 6, 2)], 7 * 3 * 6 * (5 + 2)),
        ("Attention(a, b, c)", [(1, 2, 3, 5), (1, 2, 7, 5), (1, 2, 7, 5)], 2 * 2 * 3 * 7 * 5),
        ("Mul(a, b)", [(3,), (3,)], 0),
    ],
)
def test_multiplications(node, shapes, count):
    feeds = {name: np.ones(shape, np.float32) for name, shape in zip("abc", shapes, strict=False)}
    inputs = ", ".join(f"float[] {name}" for name in feeds)
    survey = Survey()
    survey.add(LiteralRun(Program(model(f"y = {node}", f"({inputs}) => (float[] y)", opset=23)), feeds))
    assert survey.multiplications["y"] == count
