"""What a conversion does to inputs, outputs and dynamic axes."""

import numpy as np
import pytest

from tests.convert.models import model, normal

BODY = "d = Sub(a, b)  y = Tanh(d)  z = Relu(d)"
INPUTS, OUTPUTS = "float[N, 8] a, float[N, 8] b", "float[N, 8] y, float[N, 8] z"


def form(inputs=INPUTS, outputs=OUTPUTS, body=BODY, **weights):
    return model(body, f"({inputs}) => ({outputs})", **weights)


def kinds(result):
    return {finding["kind"] for finding in result.report["findings"]}


CHANGES = [
    ("order", '"b", "a"', form(inputs="float[N, 8] b, float[N, 8] a")),
    ("order", '"z", "y"', form(outputs="float[N, 8] z, float[N, 8] y")),
    ("names", '"left"', form(inputs=INPUTS.replace(" a", " left"), body=BODY.replace("(a,", "(left,"))),
    ("names", '"out"', form(outputs=OUTPUTS.replace(" y", " out"), body=BODY.replace(" y =", " out ="))),
    ("types", '"a"', form("double[N, 8] a, float[N, 8] b", body="c = Cast<to=1>(a)" + BODY.replace("(a,", "(c,"))),
    (
        "types",
        '"z"',
        form(outputs="float[N, 8] y, double[N, 8] z", body="d = Sub(a, b) y = Tanh(d) r = Relu(d) z = Cast<to=11>(r)"),
    ),
    ("types", '"z"', form(body="d = Sub(a, b) y = Tanh(d) r = Relu(d) z = Cast<to=11>(r)")),
    ("sizes", '"b"', form(inputs="float[N, 8] a, float[1, 8] b")),
    ("sizes", '"b"', form("float[5, 8] a, float[5, 8] b", "float[5, 8] y, float[5, 8] z")),
    ("sizes", '"z"', form(outputs="float[N, 8] y, float[1, 8] z")),
    (
        "shapes",
        '"z"',
        form(
            outputs="float[N, 8] y, float[N, 1, 8] z",
            body="d = Sub(a, b) y = Tanh(d) r = Relu(d) z = Unsqueeze(r, one)",
            one=[1],
        ),
    ),
    ("added", '"c"', form(inputs=f"{INPUTS}, int64[N] c")),
    ("added", '"d"', form(outputs=f"{OUTPUTS}, float[N, 8] d")),
    ("missing", '"z"', form(outputs="float[N, 8] y")),
]


@pytest.mark.parametrize(("kind", "name", "converted"), CHANGES, ids=[change[0] for change in CHANGES])
def test_a_change_fails_and_is_named_unless_it_is_allowed(compare, kind, name, converted):
    result = compare(form(), converted)
    assert (result.status, kinds(result)) == (1, {kind}), result.err
    assert name in " ".join(finding["message"] for finding in result.report["findings"])
    assert f"--allow {kind}" in result.err
    assert compare(form(), converted, "--allow", "order" if kind == "names" else "names").status == 1
    allowed = compare(form(), converted, "--allow", kind)
    assert (allowed.status, "Allowed: " in allowed.err) == (0, True), allowed.err
    wrong = form(body=BODY.replace("Tanh", "Softsign"))
    assert kinds(compare(wrong, converted, "--allow", "all")) == {"values"}


def test_an_input_that_was_baked_in_is_missing_and_wrong(compare):
    result = compare(form(), form(inputs="float[N, 8] a", b=normal(1, 8)))
    assert kinds(result) == {"missing", "values"}


def test_an_unknown_change_cannot_be_allowed(compare):
    result = compare(form(), form(), "--allow", "values")
    assert (result.status, "cannot be allowed" in result.err) == (2, True)


def test_a_declaration_may_become_more_exact_or_more_general(compare):
    vague = form(outputs="float[N, width] y, float[?, ?] z")
    assert compare(vague, form(outputs="float[N, 8] y, float[N, 8] z")).status == 0
    assert compare(form("float[1, 8] a, float[1, 8] b"), form(INPUTS.replace("N", "batch"))).status == 0


def test_an_output_whose_nameless_axis_varies_must_stay_dynamic(compare):
    result = compare(form(outputs="float[?, 8] y"), form(outputs="float[1, 8] y"))
    assert (result.status, kinds(result)) == (1, {"sizes"})


def test_channels_may_move_if_that_is_allowed(compare):
    first = form("float[N, 3, H, W] x", "float[N, 3, H, W] y", "y = Mul(x, w)", w=normal(3, 1, 1))
    last = form("float[1, 4, 5, 3] x", "float[1, 4, 5, 3] y", "y = Mul(x, w)", w=normal(3))
    assert kinds(compare(first, last)) == {"shapes"}
    assert compare(first, last, "--allow", "shapes").status == 0


def flattening(sizes, body="y = Relu(flat)", outputs="float[N, M] y"):
    return form("float[N, T, 4] x", outputs, f"flat = Reshape(x, sizes) {body}", sizes=sizes, w=normal(64, 2))


@pytest.mark.parametrize(
    ("sizes", "body", "kind"),
    [
        ([1, 64], "y = Relu(flat)", "sizes"),
        ([1, -1], "y = Relu(flat)", "values"),
        ([1, -1], "r = Relu(flat) y = MatMul(r, w)", "sizes"),
        ([-1, 64], "y = Relu(flat)", "values"),
    ],
    ids=["refused", "wrong shape", "refused later", "second axis"],
)
def test_a_baked_size_is_traced_to_its_node(compare, sizes, body, kind):
    models = flattening([0, -1], body), flattening(sizes, body)
    result = compare(*models)
    assert (result.status, kinds(result)) == (1, {kind})
    assert 'node "flat"' in result.err.splitlines()[0]
    assert compare(*models, "--allow", "sizes").status == (kind == "values")


def test_a_baked_limit_shows_at_a_larger_size(compare):
    capped = form(body="s = Sub(a, b) d = Slice(s, zero, limit) y = Tanh(d) z = Relu(d)", zero=[0], limit=[8])
    result = compare(form(), capped)
    assert (result.status, 'node "d" (Slice' in result.err.splitlines()[0]) == (1, True)


def test_two_axes_that_were_free_of_each_other_must_stay_so(compare):
    inputs, outputs = "float[N, 8] a, float[M, 8] b", "float[K, 8] y"
    tied = "u = Unsqueeze(a, zero) v = Unsqueeze(b, zero) c = Concat<axis=0>(u, v) y = Reshape(c, rows)"
    result = compare(
        form(inputs, outputs, "y = Concat<axis=0>(a, b)"), form(inputs, outputs, tied, zero=[0], rows=[-1, 8])
    )
    assert (result.status, kinds(result)) == (1, {"sizes"})


def test_sizes_that_the_original_refuses_too_are_no_finding(compare):
    assert compare(flattening([1, 64]), flattening([1, 64])).status == 0


def test_wrong_values_at_another_size_cannot_be_allowed(compare):
    mean = form("float[1, T] x", "float[1, 1] y", "y = ReduceMean<axes=[1]>(x)")
    baked = form("float[1, T] x", "float[1, 1] y", "s = ReduceSum(x, axis) y = Div(s, n)", axis=[1], n=16.0)
    result = compare(mean, baked, "--allow", "all")
    assert (result.status, result.report["culprit"], result.report["data_sets"][0] < 1e-6) == (1, "y", True)
    assert 'axis 1 ("T") of input "x" has size 32' in result.err


def test_a_model_that_runs_on_no_data_set_fails(compare):
    result = compare(flattening([0, -1]), flattening([1, 64]), "--allow", "all", feeds=[{"x": normal(2, 3, 4)}])
    assert (result.status, result.report["data_sets"], 'node "flat"' in result.err) == (1, [None], True)


def test_every_data_set_counts(compare):
    clipped = form("float[4] x", "float[4] y", "y = Clip(x, low, high)", low=0.0, high=6.0)
    feeds = [{"x": np.float32([-1, 1, 2, top])} for top in (3, 60, 4)]
    result = compare(form("float[4] x", "float[4] y", "y = Relu(x)"), clipped, feeds=feeds)
    assert (result.status, [error > 0 for error in result.report["data_sets"]]) == (1, [False, True, False])
    assert result.err.startswith('On data set 1, node "y" (Clip)')
