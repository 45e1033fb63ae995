"""What a file's own opset does not list, but a neighbouring one does. It means what it means there."""

import numpy as np
import pytest

import refrt
from refrt.errors import InvalidModelError
from tests.ops.tensors import assert_close, f32, i64, noise, refused
from tests.support import node_model, parse_model, run_op

X, IMAGE, VOLUME = noise(3, 4), noise(1, 2, 4, 5), noise(1, 2, 3, 4, 5)
SCALES, GRID, PADS = f32([1, 1, 1.5, 0.7]), noise(1, 3, 3, 2), [1, 2, 0, 1]
LEVELS, STEPS = np.int8(X * 20), f32([0.1, 0.2, 0.3, 0.4])
TRANSFORMATION = "coordinate_transformation_mode"


def computed(name, inputs, opset, providers, **attributes):
    model, feeds = node_model(name, inputs, opset=opset, constant=range(1, len(inputs)), **attributes)
    return refrt.load(model, providers=providers).run(feeds)["y0"]


@pytest.fixture(params=["reference", "jit"])
def providers(request):
    return [request.param]


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "opset", "listed_in"),
    [
        ("Resize", [IMAGE, f32([]), SCALES], {TRANSFORMATION: "tf_half_pixel_for_nn"}, 19, 11),
        ("Resize", [IMAGE, f32([]), SCALES], {TRANSFORMATION: "half_pixel_symmetric", "mode": "linear"}, 11, 19),
        ("Pad", [X, i64(PADS)], {"mode": "wrap"}, 11, 19),
        ("ScatterElements", [X, i64([[0, 1, 2, 0]]), noise(1, 4)], {"reduction": "max"}, 16, 18),
        ("ScatterND", [X, i64([[0], [0]]), noise(2, 4)], {"reduction": "min"}, 16, 18),
        ("ScatterND", [X, i64([[0], [0]]), noise(2, 4)], {"reduction": "mean"}, 18, 29),
        ("GridSample", [VOLUME, noise(1, 2, 2, 2, 3)], {}, 16, 20),
        ("GridSample", [IMAGE, GRID], {"mode": "linear"}, 16, 20),
        ("GridSample", [IMAGE, GRID], {"mode": "cubic"}, 16, 20),
        ("GridSample", [IMAGE, GRID], {"mode": "bilinear"}, 22, 16),
        ("GridSample", [IMAGE, GRID], {"mode": "bicubic"}, 22, 16),
        ("QuantizeLinear", [X, STEPS, LEVELS[0]], {}, 10, 13),
        ("DequantizeLinear", [LEVELS, STEPS, LEVELS[0]], {}, 10, 13),
        *[(name, [X], {"axis": -1}, 9, 11) for name in ("ArgMax", "Concat", "Flatten", "Softmax")],
        ("ThresholdedRelu", [X], {"alpha": 0.2}, 7, 10),
        ("Gelu", [X], {}, 13, 20),
        ("LayerNormalization", [X, STEPS], {}, 11, 17),
    ],
)
def test_a_node_means_what_a_neighbouring_opset_says(name, inputs, attributes, opset, listed_in, providers):
    expected = run_op(name, *inputs, opset=listed_in, **attributes)
    assert_close(computed(name, inputs, opset, providers, **attributes), expected)


def test_wrap_while_pads_were_an_attribute(providers):
    assert_close(computed("Pad", [X], 7, providers, pads=PADS, mode="wrap"), np.pad(X, [(1, 0), (2, 1)], "wrap"))


@pytest.mark.parametrize(("name", "opset"), [("Upsample", 9), ("Resize", 10), ("Upsample", 13)])
@pytest.mark.parametrize("mode", ["cubic", "bilinear"])
def test_later_modes_keep_the_early_coordinates(name, opset, mode, providers):
    scales = f32([1, 1, 2, 3])
    expected = run_op("Resize", IMAGE, None, scales, mode=mode.removeprefix("bi"), **{TRANSFORMATION: "asymmetric"})
    assert_close(computed(name, [IMAGE, scales], opset, providers, mode=mode), expected)


def test_other_spellings_of_a_mode(providers):
    resized = computed("Resize", [IMAGE, None, SCALES], 13, providers, mode="bilinear", nearest_mode="")
    assert_close(resized, run_op("Resize", IMAGE, None, SCALES, mode="linear"))
    regions = [IMAGE, f32([[0, 0, 2, 3]]), i64([0])]
    assert_close(computed("RoiAlign", regions, 16, providers, mode="AVG"), run_op("RoiAlign", *regions))


@pytest.mark.parametrize(("data", "scale"), [(np.float16, np.float32), (np.float32, np.float16)])
def test_layer_normalization_before_its_opset_gives_the_type_of_its_scale(data, scale, providers):
    x, steps = X.astype(data), STEPS.astype(scale)
    y = computed("LayerNormalization", [x, steps], 12, providers)
    assert y.dtype == scale
    assert_close(y, run_op("LayerNormalization", f32(x), f32(steps)).astype(scale), 1e-3)


def test_the_default_axes_of_an_image_serve_a_lower_rank(providers):
    expected = run_op("MeanVarianceNormalization", IMAGE[0], axes=[0, 2])
    assert_close(computed("MeanVarianceNormalization", [IMAGE[0]], 13, providers), expected)


def test_weights_with_a_scale_for_each_column_in_opset_10(providers):
    graph = "g (float[4, 3] x) => (y) { w = DequantizeLinear(levels, steps) y = MatMul(x, w) }"
    session = refrt.load(parse_model(graph, opset=10, levels=LEVELS, steps=STEPS), providers=providers)
    assert_close(session.run({"x": X.T})["y"], X.T @ (LEVELS * STEPS))


def test_what_no_opset_lists_is_refused():
    with refused('"reduction" is "sum"', InvalidModelError):
        run_op("ScatterND", X, i64([[0]]), noise(1, 4), reduction="sum")
    with refused('"nearest_mode" is ""', InvalidModelError):
        run_op("Resize", IMAGE, None, SCALES, nearest_mode="")
