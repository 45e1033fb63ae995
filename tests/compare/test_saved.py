"""A model against values that were saved from its source."""

import ml_dtypes
import numpy as np
import pytest

from tests.cli.calling import call
from tests.convert.models import VARIANCE, model, normal

X, GAIN, W = normal(1, 3, 4, 5), normal(3, 1, 1, seed=1), normal(60, 6, seed=2) / 8


def net(gain=1.0, head=1.0, last="Softmax"):
    body = f"""scaled = Mul(x, gain)  hidden = Tanh(scaled)  flat = Flatten(hidden)
               logits = MatMul(flat, w)  y = {last}(logits)"""
    return model(body, "(float[N, 3, 4, 5] x) => (float[N, 6] y)", gain=GAIN * np.float32(gain), w=W * np.float32(head))


def values(dtype=np.float32):
    hidden = np.tanh(X.astype(np.float64) * GAIN)
    logits = hidden.reshape(1, 60) @ W
    found = {"x": X, "hidden": hidden, "logits": logits, "y": np.exp(logits) / np.exp(logits).sum()}
    return {name: x.astype(dtype) for name, x in found.items()}


def renamed(saved):
    return dict(zip(["picture", "block1", "dense", "final"], saved.values(), strict=True))


def channels_last(saved):
    return {name: np.moveaxis(x, 1, -1) for name, x in saved.items()}


def unbatched(saved):
    return {name: x[0] for name, x in saved.items()}


FORMS = {
    "plain": values(),
    "float64": values(np.float64),
    "big-endian": values(">f4"),
    "tensorflow names": {f"{name}:0": x for name, x in values().items()},
    "other names": renamed(values()),
    "no names": {f"arr_{n}": x for n, x in enumerate(values().values())},
    "channels last": channels_last(values()),
    "no batch": unbatched(values()),
    "all at once": unbatched(channels_last(renamed(values(np.float64)))),
    "backwards": dict(reversed(values().items())),
}


@pytest.mark.parametrize("saved", FORMS.values(), ids=FORMS)
def test_the_first_value_that_departs_is_named(compare, saved):
    sound = compare(saved, net())
    assert (sound.status, [row["value"] for row in sound.report["values"]]) == (0, ["hidden", "logits", "y"]), sound.err
    for faulty, value in ((net(gain=1.001), "hidden"), (net(head=1.2), "logits"), (net(last="Sigmoid"), "y")):
        result = compare(saved, faulty)
        first = next(row for row in result.report["values"] if row["departs"])
        assert (result.status, first["value"], first["saved"]) == (1, value, result.report["first_departure"])
        assert f'node "{value}"' in result.err.splitlines()[0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_narrow_dump_is_held_to_its_own_rounding(compare, dtype):
    result = compare(values(dtype), net())
    assert (result.status, result.report["held_to"]) == (0, f"rounding to {np.dtype(dtype).name}"), result.err
    assert compare(values(dtype), net(head=1.03)).report["first_departure"] == "logits"


def test_a_tolerance_or_a_precision_replaces_rounding(compare):
    assert compare(values(), net(gain=1.001), "--tolerance", "0.01").status == 0
    assert compare(values(), net(gain=1.1), "--tolerance", "0.01").status == 1
    assert compare(values(), net(gain=1.0003), "--precision", "tf32").report["first_departure"] == "hidden"
    assert compare(values(), net(head=1.0003), "--precision", "tf32").status == 0


def test_inputs_may_come_from_elsewhere_but_are_never_generated(compare):
    outputs = {"y": values()["y"]}
    assert compare(outputs, net(), feeds=[{"x": X}]).status == 0
    assert compare(values(), net(), feeds=[values()]).status == 0
    assert compare(outputs, net(), feeds=[{"x": X}, {"x": -X}]).status == 2
    result = compare(outputs, net())
    assert (result.status, 'no saved value fits the input "x"' in result.err) == (2, True)
    assert compare(values(), net(), feeds=[{"x": X + 1}]).report["first_departure"] == "x"
    assert compare(values(), net(), "--dim", "N=2").status == 2


def test_the_model_may_come_first(compare):
    assert compare(net(), values()).status == 0


def test_a_part_is_not_the_whole(compare):
    stranger = {**values(), "labels": np.arange(7)}
    result = compare(stranger, net())
    assert (result.status, result.report["unmatched"], result.report["agrees"]) == (2, ["labels"], False)
    assert compare(stranger, net(), "--allow", "missing").status == 0
    inner = {name: values()[name] for name in ("x", "hidden")}
    result = compare(inner, net())
    assert (result.status, result.report["uncompared"]) == (2, ["y"])
    assert compare(inner, net(), "--allow", "added").status == 0


@pytest.mark.parametrize("rest", [{}, {"other": np.arange(7)}, {"w": W}])
def test_nothing_compared_is_never_fine(compare, rest):
    result = compare({"x": X, **rest}, net(), "--allow", "all")
    assert (result.status, "nothing was compared" in result.err) == (2, True)


def test_a_namesake_of_another_shape_departs(compare):
    result = compare({**values(), "y": np.zeros((1, 7), np.float32)}, net())
    assert (result.status, "expected float32[1, 7]" in result.err) == (1, True)


def test_swapped_outputs_are_not_mended_by_nearness(compare):
    twin = model("p = Tanh(x) q = Relu(x)", "(float[16] x) => (float[16] p, float[16] q)")
    x = normal(16)
    assert compare({"x": x, "q": np.tanh(x), "p": np.maximum(x, 0)}, twin).status == 1


def test_a_model_that_goes_on_after_the_saved_result_departs(compare):
    assert compare({"x": X, "output": values()["logits"]}, net()).status == 1


def test_an_input_is_told_from_an_output_of_its_shape(compare):
    x = normal(16)
    result = compare({"after": np.tanh(x), "before": x}, model("y = Tanh(x)", "(float[16] x) => (float[16] y)"))
    assert (result.status, result.report["inputs"]) == (0, {"x": "before"})


def test_a_model_that_its_own_rounding_ruins_departs(compare):
    x = normal(8, 64)
    ruined = model(VARIANCE, "(float[8, 64] x) => (float[8, 1] variance)", shift=3000.0)
    assert compare({"x": x, "variance": x.var(1, keepdims=True)}, ruined).status == 1


def test_a_flipped_label_departs(compare):
    x = normal(50, 1000)
    labelling, labels = model("y = ArgMax<axis=1, keepdims=0>(x)", "(float[N, 1000] x) => (int64[N] y)"), x.argmax(1)
    assert compare({"x": x, "y": labels.astype(np.int32)}, labelling).status == 0
    labels[3] += 1
    assert compare({"x": x, "y": labels}, labelling).status == 1


def test_a_value_that_was_folded_does_not_hide_the_error_that_lasts(compare):
    result = compare({**values(), "scaled": X * GAIN + 3}, net(head=1.2))
    assert result.report["first_departure"] == "scaled"
    assert 'The first whose error lasts: "logits"' in result.err


def test_values_are_found_under_the_names_of_their_modules(compare):
    exported = net(gain=-1)
    for node, name in zip(
        exported.graph.node, ["/stem/Mul", "/stem/act/Tanh", "/Flatten", "/fc/MatMul", "/Softmax"], strict=True
    ):
        node.name = name
    result = compare(dict(zip(["x", "stem.act", "fc", "y"], values().values(), strict=True)), exported)
    assert (result.report["first_departure"], result.report["unmatched"]) == ("stem.act", [])


def test_pickled_objects_are_refused(compare):
    result = compare({**values(), "extra": np.array({"a": 1}, object)}, net())
    assert (result.status, "pickled" in result.err) == (2, True)


def test_the_help_leads_to_both_sources():
    said = call("compare", "--help").out
    assert "refrt compare values.npz model.onnx" in said
    assert "from refrt_conformance.compare import compare_module" in said
