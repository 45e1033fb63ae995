"""What lies between a DequantizeLinear and a QuantizeLinear is folded, and gives the levels that the spec does."""

import numpy as np
import pytest

from tests.providers.jit.twins import TARGETS, check, kernels_run, machine_of, random
from tests.support import parse_model

EVERY_PAIR = dict(zip("ab", np.mgrid[:256, :256].astype(np.uint8).reshape(2, 1, 16, 64, 64), strict=True))


def between_levels(body, dtype=np.uint8, scales=(0.25, 0.5, 1), zeros=(3, 100, 77)):
    """`body` makes r of x and y. Powers of two make many exact ties, which the spec decides."""
    name = np.dtype(dtype).name
    graph = f"""g ({name}[1, 16, 64, 64] a, {name}[1, 16, 64, 64] b) => (c) {{
        x = DequantizeLinear(a, s0, z0)  y = DequantizeLinear(b, s1, z1)
        {body}
        c = QuantizeLinear(r, s2, z2)
    }}"""
    constants = {f"s{i}": np.float32(s) for i, s in enumerate(scales)} | {
        f"z{i}": dtype(z) for i, z in enumerate(zeros)
    }
    constants |= {"low": np.float32(-7.25), "high": np.float32(20.5), "huge": np.float32(2**126)}
    return parse_model(graph, **constants), {key: x.view(dtype) for key, x in EVERY_PAIR.items()}


def operations_of(session):
    return {term.op for routine in machine_of(session)._linked for term in getattr(routine, "formula", ())}


@pytest.mark.parametrize(
    ("body", "dtype", "folds"),
    [
        ("r = Add(x, y)", np.int8, True),
        ("d = Sub(x, y)  r = Relu(d)", np.uint8, True),
        ("d = Mul(low, x)  e = Sub(high, d)  r = Clip(e, low, high)", np.int8, True),
        ("d = Relu(x)  r = Clip(d, high, low)", np.uint8, True),
        ("q = QuantizeLinear(x, s1, z0)  d = DequantizeLinear(q, s1, z0)  r = Add(d, y)", np.int8, True),
        ("q = QuantizeLinear(x, s1, z0)  d = DequantizeLinear(q, s1, z1)  r = Add(d, y)", np.int8, True),
        ("r = Concat<axis = 1>(x, y, x)", np.int8, True),
        ("p = Constant<value_ints = [0, 0, 1, 0, 0, 0, 2, 1]>()  r = Pad(x, p, high)", np.uint8, True),
        ("r = Mul(x, y)", np.uint8, False),
        ("d = Mul(x, huge)  e = Mul(x, huge)  r = Add(d, e)", np.uint8, False),
    ],
)
def test_sums_and_clamps_need_no_division(body, dtype, folds):
    assert ("div" not in operations_of(check(*between_levels(body, dtype)))) == folds


def test_it_can_be_switched_off():
    session = check(*between_levels("r = Add(x, y)"), targets=TARGETS[:1], disabled_passes=["fuse_quantized"])
    assert "fma" not in operations_of(session)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("scale", "last_zero", "in_bytes"), [(0.3, 9, True), (0.3, 8, False), (-0.3, 9, False)])
def test_pooling_and_moving_stay_in_bytes(dtype, scale, last_zero, in_bytes):
    body = "p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)  r = Transpose<perm = [0, 2, 3, 1]>(p)"
    session = check(*between_levels(body, dtype, (scale, 1, scale), (9, 0, last_zero)), targets=TARGETS[:1])
    assert ("roundeven" not in operations_of(session)) == in_bytes


def test_a_residual_block_in_int8_takes_one_kernel_for_each_convolution():
    lines, constants = ["x = DequantizeLinear(a, s, z)"], {"s": np.float32(0.0713), "z": np.int8(-100)}

    def requantized(name, operation):
        constants.update({f"{name}s": np.float32(np.log(len(lines) + 2) / 7), f"{name}z": np.int8(len(lines))})
        parameters = f"{name}s, {name}z"
        lines.append(f"{name}f = {operation}  {name}q = QuantizeLinear({name}f, {parameters})")
        lines.append(f"{name} = DequantizeLinear({name}q, {parameters})")

    def convolved(name, source):
        weights = random(24, 24, 1, 1, seed=len(lines)) * 20
        constants.update(
            {f"{name}l": weights.astype(np.int8), f"{name}t": abs(random(24)) / 70, f"{name}b": random(24)}
        )
        lines.append(f"{name}w = DequantizeLinear<axis = 0>({name}l, {name}t)")
        requantized(name, f"Conv({source}, {name}w, {name}b)")

    for name, source in (("first", "x"), ("left", "first"), ("right", "first")):
        convolved(name, source)
    requantized("joined", "Add(left, right)")
    convolved("again", "joined")
    requantized("last", "Add(joined, again)")
    model = parse_model(f"g (int8[1, 24, 5, 5] a) => (last) {{ {'  '.join(lines)} }}", **constants)
    feeds = {"a": random(1, 24, 5, 5, dtype=np.int8)}
    session = check(model, feeds)
    assert len(kernels_run(session, feeds)) <= 4 + 3  # The input is raised and laid out, and the output laid out.
    products = [routine for routine in machine_of(session)._linked if hasattr(routine, "carries")]
    assert {product.accesses[-1].dtype for product in products} == {"uint8", "float32"}
