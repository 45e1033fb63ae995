import numpy as np
import pytest

import refrt
from refrt.providers.jit.kernels.dots import DotMicro
from refrt.providers.jit.kernels.product import Product
from tests.providers.jit.twins import (
    TARGETS,
    assert_same,
    check,
    check_node,
    kernels_run,
    load,
    machine_of,
    random,
    traces_of,
)
from tests.support import node_model, parse_model

CONVOLUTIONS = [
    ((2, 3, 13, 11), (17, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    ((1, 20, 9, 7), (65, 20, 1, 1), {}),
    ((1, 20, 9, 7), (5, 20, 1, 1), {"strides": [2, 3]}),
    ((2, 5, 8, 9), (7, 5, 3, 2), {"dilations": [2, 3], "pads": [0, 1, 2, 0]}),
    ((1, 6, 7, 7), (9, 2, 3, 3), {"group": 3, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ((1, 4, 7, 7), (8, 1, 3, 3), {"group": 4}),
    ((2, 150, 31), (19, 150, 5), {"pads": [2, 2]}),
    ((1, 3, 4, 5, 6), (5, 3, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 1]}),
    ((2, 19, 9, 15), (19, 1, 3, 3), {"group": 19, "pads": [1, 1, 1, 1]}),
    ((1, 32, 12, 16), (32, 1, 5, 5), {"group": 32, "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ((1, 5, 40), (5, 1, 9), {"group": 5, "dilations": [3], "pads": [12, 5]}),
]


@pytest.mark.parametrize(("image", "filters", "attributes"), CONVOLUTIONS)
def test_convolutions(image, filters, attributes):
    check_node("Conv", random(*image), random(*filters), random(filters[0]), constant=[1, 2], **attributes)


@pytest.mark.parametrize(("channels", "filters"), [(32, 48), (272, 256)])
def test_winograd_on_images_that_do_not_fill_their_tiles(channels, filters):
    graph = f"g (float[n, {channels}, h, w] x) => (y) {{ c = Conv<pads=[1, 0, 1, 2]>(x, k, b)  y = Relu(c) }}"
    model = parse_model(graph, k=random(filters, channels, 3, 3), b=random(filters))
    feeds = [{"x": random(n, channels, h, w)} for n, h, w in [(1, 1, 1), (2, 5, 7), (1, 8, 13), (2, 59, 61)]]
    session = check(model, *feeds, tolerance=3e-6)
    direct = load(model, disabled_passes=["winograd"])
    assert kernels_run(session, feeds[1]).count("Conv") == 6
    assert not np.array_equal(direct.run(feeds[1])["y"], session.run(feeds[1])["y"])


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e37])
def test_winograd_spreads_no_extreme_value_beyond_its_windows(value):
    x = random(1, 32, 9, 9)
    x[0, 3, 4, 4] = value
    model, feeds = node_model("Conv", [x, random(32, 32, 3, 3)], constant=[1])
    actual, expected = (refrt.load(model, providers=[p]).run(feeds)["y0"] for p in ("jit", "reference"))
    assert_same(actual, expected, 2e-6)
    assert_same(actual[..., :2, :], expected[..., :2, :], 2e-6)


@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 5, 9), (5, 7, 16), {"strides": [8], "pads": [4, 4]}),
        ((1, 4, 3, 5), (4, 3, 3, 2), {"strides": [2, 3], "group": 2, "output_padding": [1, 0]}),
        ((1, 3, 4, 4), (3, 17, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((1, 3, 1, 4), (3, 2, 3, 3), {"pads": [1, 2, 0, 1]}),
    ],
)
def test_transposed_convolutions(image, filters, attributes):
    bias = random(filters[1] * attributes.get("group", 1))
    check_node("ConvTranspose", random(*image), random(*filters), bias, constant=[1, 2], **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [2, 2], "dilations": [2, 3], "auto_pad": "SAME_LOWER"},
        {"kernel_shape": [9, 9]},
    ],
)
def test_pooling(attributes):
    x = random(2, 19, 9, 12)
    x[0, 0, 0, 0], x[1, 18, 8, 11] = np.nan, -np.inf
    check_node("MaxPool", x, **attributes)
    for count_include_pad in (0, 1):
        check_node("AveragePool", x, count_include_pad=count_include_pad, targets=TARGETS[:1], **attributes)


def test_max_pooling_of_bytes():
    for dtype in (np.int8, np.uint8):
        check_node("MaxPool", random(1, 19, 11, dtype=dtype), kernel_shape=[3], pads=[1, 1])


def test_a_residual_block_stays_channels_last_and_compiles_once_for_all_image_sizes():
    graph = """g (float[n, 8, h, w] x) => (y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, k)  r = Relu(a)  d = Conv<group=16, pads=[1, 1, 1, 1]>(r, depthwise)
        c = Conv(d, pointwise)  s = Add(c, r)  both = Concat<axis=1>(s, d)
        p = GlobalAveragePool(both)  y = Flatten(p) }"""
    model = parse_model(graph, k=random(16, 8, 3, 3), depthwise=random(16, 1, 3, 3), pointwise=random(16, 16, 1, 1))
    session = check(model, {"x": random(1, 8, 9, 9)}, targets=TARGETS[:1])
    routines = machine_of(session).routines
    feeds = {"x": random(3, 8, 14, 5)}
    assert_same(session.run(feeds)["y"], refrt.load(model, providers=["reference"]).run(feeds)["y"], 2e-6)
    assert machine_of(session).routines == routines
    assert not {"Relu", "Add"} & set(kernels_run(session, feeds))


def test_strided_convolutions_and_padded_averages_are_traced_once_for_all_image_sizes():
    graph = """g (float[n, 5, h, w] x) => (y) {
        a = Conv<strides=[2, 2], auto_pad="SAME_UPPER">(x, k)  b = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(a, k)
        y = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(b) }"""
    feeds = [{"x": random(1, 5, h, w)} for h, w in [(8, 8), (9, 9), (10, 15), (3, 22)]]
    assert traces_of(check(parse_model(graph, k=random(5, 5, 3, 3)), *feeds)) == 1


@pytest.mark.parametrize("shared", [False, True])
def test_dequantized_weights_are_packed_in_a_later_partition_too(shared):
    graph = f"""g (float[1, 32, 4, 4] x) => (y) {{
        k = DequantizeLinear(levels, scale)  other = DequantizeLinear(levels, half)  a = Conv<pads=[1, 1, 1, 1]>(x, k)
        b = Sinh(a)  y = Conv(b, {"k" if shared else "other"}) }}"""
    levels = random(32, 32, 3, 3, dtype=np.int8)
    model, feeds = (
        parse_model(graph, levels=levels, scale=np.float32(1e-3), half=np.float32(0.5)),
        {"x": random(1, 32, 4, 4)},
    )
    session = load(model)
    assert_same(session.run(feeds)["y"], refrt.load(model, providers=["reference"]).run(feeds)["y"], 1e-4)
    assert (len({p.partition for p in session.placements}), machine_of(session).fallbacks) == (3, 0)
    assert shared or "DequantizeLinear" not in kernels_run(session, feeds)


@pytest.mark.parametrize("name", ["MaxPool", "AveragePool"])
def test_pooling_of_volumes(name):
    attributes = {"kernel_shape": [3, 2, 3], "strides": [2, 1, 2], "pads": [1, 0, 1, 0, 1, 1], "ceil_mode": 1}
    check_node(name, random(2, 5, 6, 7, 8), **attributes)
    check_node(name, random(1, 3, 4, 3, 4, 5), kernel_shape=[2, 2, 1, 3], targets=TARGETS[:1])


@pytest.mark.parametrize(("channels", "filters", "group"), [(32, 1, 1), (32, 4, 2), (2048, 2, 1)])
def test_very_few_filters_take_their_vectors_along_the_channels(channels, filters, group):
    inputs = random(2, channels, 21), random(filters, channels // group, 7), random(filters)
    session = check_node("Conv", *inputs, constant=[1, 2], pads=[3, 3], group=group)
    assert any(isinstance(routine, DotMicro) for routine in machine_of(session)._linked) or TARGETS == ["neon"]


def test_convolutions_of_one_signal_share_its_padding():
    graph = """g (float[n, 5, length] x) => (a, b, c) {
        r = LeakyRelu(x)
        a = Conv<pads = [1, 2]>(r, w)  b = Conv<pads = [8, 8], dilations = [3]>(r, w)  c = Conv<pads = [9, 1]>(r, w)
    }"""
    model, feeds = parse_model(graph, w=random(7, 5, 3)), {"x": random(2, 5, 11)}
    session = check(model, feeds, {"x": random(1, 5, 1)})
    # Two padded copies with two borders each, three products, and their three results in the caller's layout.
    assert len(kernels_run(session, feeds)) <= 1 + 2 * 3 + 3 + 3


def test_a_float16_result_with_two_readers_is_rounded_and_widened_by_one_kernel():
    graph = """g (float16[1, 16, 3, 3] x) => (y) { a = Conv(x, w)  b = Conv(a, w)  c = Add(a, b)  y = Conv(c, w) }"""
    model, feeds = (
        parse_model(graph, w=random(16, 16, 1, 1, dtype=np.float16)),
        {"x": random(1, 16, 3, 3, dtype=np.float16)},
    )
    products = [routine for routine in machine_of(check(model, feeds))._linked if isinstance(routine, Product)]
    assert [product.accesses[-1].dtype for product in products] == ["float32", "float32", "float16"]
