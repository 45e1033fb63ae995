"""What the decorator checks, and what a function's signature says about its attributes."""

from collections.abc import Sequence

import numpy as np
import pytest

from refrt.errors import InvalidModelError
from refrt.ops.kernel import Kernel
from refrt.ops.registry import GLOBAL, OperatorRegistry, all_operators
from tests.ops.tensors import f32, refused


@pytest.fixture
def registry():
    return OperatorRegistry()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": ["data"]}, '"data" among its types'),
        ({"types": [("y", np.float32)]}, "among its types"),
        ({"types": [None]}, "among its types"),
        ({"types": []}, "an entry in types for each output"),
        ({"since": 3, "until": 2}, "serves no version"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(registry, options, message):
    with refused(message):
        registry.op("Mine", domain="acme", **options)(lambda x: x)


@pytest.mark.parametrize(
    ("annotation", "kind"),
    [("float", "float"), (int | None, "int"), (Sequence[str], "strings"), ("tuple[int, ...]", "ints"), (bool, None)],
)
def test_annotations_give_the_kinds_of_attributes(registry, annotation, kind):
    @registry.op("Mine", domain="acme")
    def mine(x, *, option: annotation = None):
        return x

    assert Kernel("acme", "Mine", 1, {}, operators=registry).signature.attributes["option"].kind == kind


def test_an_output_may_take_its_type_from_an_optional_input(registry):
    @registry.op("Mine", domain="acme", types=[("like", np.int8)])
    def mine(x, like=None):
        return x

    kernel = Kernel("acme", "Mine", 1, {}, operators=registry)
    assert [kernel(f32(1), like)[0].dtype for like in (None, np.array(0, np.int32))] == [np.int8, np.int32]
    assert kernel.signature.output_dtypes({0: np.dtype(np.float32), 1: None}, 1) == [None]


def test_a_replacement_must_take_only_the_attributes_that_its_node_sets(registry):
    registry.op("Transpose")(lambda x: x + 1)
    assert Kernel("", "Transpose", 21, {}, operators=registry)(f32(1))[0] == 2
    with refused('does not take its attribute "perm"', InvalidModelError):
        Kernel("", "Transpose", 21, {"perm": [0]}, operators=registry)


def test_a_replacement_may_take_all_attributes_at_once(registry):
    seen = {}
    registry.op("Conv")(lambda x, w, **attributes: seen.update(attributes) or x)
    Kernel("", "Conv", 21, {"strides": [2]}, operators=registry)(f32(1), f32(1))
    assert seen == {"auto_pad": "NOTSET", "group": 1, "strides": (2,)}


def test_a_registry_lists_its_own_operators_before_the_global_ones(registry):
    registry.op("Mine", domain="acme")(lambda x: x)
    mine, *others = all_operators(registry)
    assert (mine.name, others) == ("Mine", list(all_operators()))


@pytest.fixture
def global_operators(monkeypatch):
    list(all_operators())
    monkeypatch.setattr(GLOBAL, "_operators", {key: list(versions) for key, versions in GLOBAL._operators.items()})
    return GLOBAL


def test_a_global_operator_may_replace_one_of_onnxruntime_but_no_standard_one(global_operators):
    global_operators.op("SampleOp", domain="com.microsoft")(lambda x: x + 1)
    assert Kernel("com.microsoft", "SampleOp", 1, {})(f32(1))[0] == 2
    with refused("already registered"):
        global_operators.op("Relu")(lambda x: x)
