import numpy as np
import pytest
import scipy.special

import refrt
from refrt.providers.jit.codegen.target import host_targets
from tests.providers.jit.twins import TARGETS, check, check_node, kernels_run, load, machine_of, random
from tests.support import node_model, parse_model

SPECIAL = np.array(
    [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-40, 3e38, -3e38, 88.5, -103, 0.5, 2.5, -1.5], np.float32
)
SWEEP = np.concatenate([np.linspace(-20, 20, 4001), np.geomspace(1e-30, 80, 999), -np.geomspace(1e-30, 80, 999)])
EXACT = {
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Tanh": np.tanh,
    "Erf": scipy.special.erf,
    "Sin": np.sin,
    "Cos": np.cos,
    "Atan": np.arctan,
    "Sigmoid": scipy.special.expit,
}
MAX_ULPS = 4


@pytest.mark.parametrize("target", host_targets())
@pytest.mark.parametrize("name", EXACT)
def test_elementary_functions_are_right_to_a_few_ulps(name, target):
    x = np.concatenate([SWEEP.astype(np.float32), SPECIAL])
    model, feeds = node_model(name, [x], opset=29)
    actual = load(model, target).run(feeds)["y0"]
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert (abs(actual[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))).max() <= MAX_ULPS


@pytest.mark.parametrize("target", host_targets())
@pytest.mark.parametrize("name", ["Sin", "Cos"])
def test_large_angles_and_those_near_a_zero_keep_their_precision(name, target):
    x = np.concatenate([np.geomspace(1, 3e38, 5000), np.arange(5000) ** 2 * (np.pi / 2)]).astype(np.float32)
    model, feeds = node_model(name, [x])
    exact = EXACT[name](x.astype(np.float64))
    actual = load(model, target).run(feeds)["y0"]
    assert (abs(actual - exact) / np.spacing(abs(exact).astype(np.float32))).max() <= MAX_ULPS


@pytest.mark.parametrize("target", host_targets())
def test_gelu_keeps_its_relative_precision_in_the_lower_tail(target):
    x = np.linspace(-12, 6, 999, dtype=np.float32)
    model, feeds = node_model("Gelu", [x])
    np.testing.assert_allclose(load(model, target).run(feeds)["y0"], x * scipy.special.ndtr(x.astype(float)), rtol=2e-5)


@pytest.mark.parametrize(
    "name",
    "Abs Neg Sqrt Floor Ceil Round Sin Cos Reciprocal Sign IsNaN Relu LeakyRelu Elu Selu HardSigmoid HardSwish "  # noqa: SIM905
    "Softplus Softsign Mish Gelu Clip".split(),
)
def test_unary_operators_with_tails_and_special_values(name):
    check_node(name, np.concatenate([random(37), SPECIAL[abs(SPECIAL) != 3e38]]), targets=TARGETS[:1])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.int64, np.int8, np.uint8, np.uint32])
def test_arithmetic_and_comparisons(dtype):
    kind = {"float32": "float", "float64": "double"}.get(np.dtype(dtype).name, np.dtype(dtype).name)
    model = parse_model(f"""g ({kind}[n, 1, m] a, {kind}[k, m] b) => (y, z) {{
        s = Add(a, b)  d = Sub(s, b)  p = Mul(d, a)  q = Div(p, b)  most = Max(q, a)  least = Min(most, b)
        less = Less(a, b)  same = Equal(least, b)  more = GreaterOrEqual(a, q)  either = Xor(same, more)
        z = And(less, either)  y = Where(z, most, least) }}""")
    b = random(3, 19, dtype=dtype)
    check(model, {"a": random(2, 1, 19, dtype=dtype), "b": np.where(b == 0, 1, b).astype(dtype)})


def test_extremes_propagate_nan_from_either_side():
    for name in ("Max", "Min"):
        check_node(name, SPECIAL[:, None], SPECIAL)


@pytest.mark.parametrize("fmod", [0, 1])
def test_integer_division_and_remainder_at_the_edges(fmod):
    a, b = np.array([[-(2**63)], [7], [-7], [2**63 - 1]]), np.array([-1, 2, -2, 3, 2**62])
    check_node("Mod", a, b, fmod=fmod)
    check_node("Div", a, b)


def test_division_by_zero_is_the_reference_error():
    model, feeds = node_model("Div", [np.arange(20), np.arange(20)])
    with pytest.raises(refrt.InvalidInputError, match="divided by zero"):
        load(model).run(feeds)


@pytest.mark.parametrize("source", [np.float64, np.float32, np.float16, np.int64, np.uint8, bool])
def test_casts(source):
    x = abs(random(21, dtype=source)) if source is not bool else random(21, dtype=bool)
    targets = [1, 2, 3, 6, 7, 9, 10, 11, 13]
    nodes = "\n".join(f"y{to} = Cast<to={to}>(x)" for to in targets)
    kind = {"float32": "float", "float64": "double"}.get(np.dtype(source).name, np.dtype(source).name)
    check(parse_model(f"g ({kind}[n] x) => ({', '.join(f'y{to}' for to in targets)}) {{ {nodes} }}"), {"x": x})


def test_a_double_rounds_to_float16_once():
    x = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-11, 65519.999999, 1e300, -1e-300, np.nan])
    model, feeds = node_model("Cast", [x], to=10)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(load(model).run(feeds)["y0"], x.astype(np.float16))


@pytest.mark.parametrize("to", [6, 7])
def test_casting_infinity_to_a_wide_integer_stays_native(to):
    check_node("Cast", np.resize(SPECIAL, 35), to=to)


def test_attribute_values_share_one_kernel():
    nodes = "\n".join(f"y{i} = LeakyRelu<alpha={i}.25>(x)" for i in range(20))
    model = parse_model(f"g (float[n] x) => ({', '.join(f'y{i}' for i in range(20))}) {{ {nodes} }}")
    assert machine_of(check(model, {"x": random(9)}, targets=TARGETS[:1])).routines == 1


def test_a_float_outside_an_integers_range_casts_as_in_the_reference():
    model, feeds = node_model("Cast", [np.array([1.5, 300, np.nan], np.float32)], to=3)
    session = load(model)
    np.testing.assert_array_equal(session.run(feeds)["y0"], refrt.load(model, providers=["reference"]).run(feeds)["y0"])
    assert machine_of(session).fallbacks == 1


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -1, 4])
def test_powers(exponent):
    check_node("Pow", np.concatenate([random(21), SPECIAL[:7]]), np.float32(exponent), constant=[1])


def test_a_chain_is_one_kernel_unless_fusion_is_off():
    model = parse_model("g (float[n] x) => (y) { a = Exp(x)  b = Add(a, x)  c = Tanh(b)  y = Mul(c, a) }")
    feeds = {"x": random(50_001)}
    assert len(kernels_run(check(model, feeds), feeds)) == 1
    assert len(kernels_run(check(model, feeds, disabled_passes=["fuse_elementwise"]), feeds)) == 4


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    nodes = "\n".join(f"x{i + 1} = {'Neg' if i % 2 else 'Abs'}(x{i})" for i in range(2000))
    session = check(parse_model(f"g (float[n] x0) => (x2000) {{ {nodes} }}"), {"x0": random(9)}, targets=TARGETS[:1])
    assert machine_of(session).routines <= 2


def test_strided_reversed_and_broadcast_feeds():
    model = parse_model("g (float[n, m] a, float[n, m] b) => (y) { y = Add(a, b) }")
    big = random(40, 70)
    views = [big[::2, :35], big[:20, ::2], big[::-2, ::-2], big.T[:20, :35], np.broadcast_to(big[0, :35], (20, 35))]
    check(model, *({"a": view, "b": views[0]} for view in views))


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_shifts_up_to_and_beyond_the_width(direction):
    x, amounts = random(3, 11, dtype=np.uint8), np.arange(11, dtype=np.uint8)
    check_node("BitShift", x, amounts, constant=[1], direction=direction, targets=TARGETS[:1])
