"""Convolutions, pooling, products, recurrent layers and detection, each against LiteRT's reference kernel."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from tests.tflite.building import Operator, Subgraph, Tensor, build, constant, options, result, variable
from tests.tflite.cases import NONE, RELU, RELU6, SAME, TANH, VALID, Cases, quantized, run, sizes

cases = Cases()
add, floats, levels, weights, filters, bias = (
    getattr(cases, name) for name in ("add", "floats", "levels", "weights", "filters", "bias")
)
SPACE = (0, 1, 2)
WINDOWS = {
    "same": {"padding": SAME, "strideH": 2, "strideW": 3, "fusedActivationFunction": RELU6},
    "valid": {"padding": VALID, "strideH": 1, "strideW": 2},
    "dilated": {"padding": SAME, "strideH": 1, "strideW": 1, "dilationHFactor": 2, "dilationWFactor": 3},
}
# The input's type, the weights' and the bias's, and whether there is a scale for each output channel.
SCHEMES = (
    (np.int8, np.int8, np.int32, True),
    (np.uint8, np.uint8, np.int32, False),
    (np.int16, np.int8, np.int64, True),
    (np.int16, np.int8, np.int32, True),
)


def quantized_operands(scheme, x_shape, w_shape, axis):
    dtype, w_dtype, bias_dtype, by_channel = scheme
    x, w = levels(dtype, *x_shape), filters(*w_shape, axis=axis if by_channel else None, dtype=w_dtype)
    return x, w, bias(w_shape[axis], x, w, bias_dtype)


for label, window in WINDOWS.items():
    plain, depthwise = options("Conv2D", **window), options("DepthwiseConv2D", depthMultiplier=2, **window)
    add("CONV_2D", [floats(2, 8, 7, 3), weights(4, 3, 2, 3), weights(4)], None, plain, label=label)
    add("DEPTHWISE_CONV_2D", [floats(2, 8, 7, 3), weights(1, 3, 2, 6), weights(6)], None, depthwise, label=label)
for scheme in SCHEMES:
    y, window = quantized(scheme[0], 8), WINDOWS["same"]
    checks = {"label": np.dtype(scheme[2]).name, "exact_on_request": True}
    add("CONV_2D", quantized_operands(scheme, (2, 8, 7, 3), (4, 3, 2, 3), 0), y, options("Conv2D", **window), **checks)
    add("FULLY_CONNECTED", quantized_operands(scheme, (6, 9), (20, 9), 0), y, options("FullyConnected"), **checks)
    x, w, b = quantized_operands(scheme, (1, 3, 4, 3), (2, 3, 3, 3), 0)
    add("TRANSPOSE_CONV", [[1, 6, 12, 2], w, x, b], y, options("TransposeConv", **window), **checks)
    if scheme != SCHEMES[-1]:
        depthwise = options("DepthwiseConv2D", depthMultiplier=2, **window)
        add("DEPTHWISE_CONV_2D", quantized_operands(scheme, (2, 8, 7, 3), (1, 3, 2, 6), 3), y, depthwise, **checks)
plain = options("Conv2D", **WINDOWS["same"])
add("CONV_2D", [floats(1, 5, 5, 6), weights(4, 3, 3, 3), weights(4)], None, plain, label="groups", vary=SPACE)
add("CONV_2D", [floats(1, 5, 5, 3), floats(4, 3, 3, 3), weights(4)], None, plain, label="fed filters", vary=(0,))
add("CONV_2D", [floats(2, 5, 5, 3), filters(4, 3, 3, 3), weights(4)], None, plain, label="hybrid")
add("CONV_2D", [floats(2, 5, 5, 3), filters(4, 3, 3, 3, axis=0), weights(4)], None, plain, label="hybrid by channel")
depthwise = options("DepthwiseConv2D", depthMultiplier=1, **WINDOWS["same"])
add("DEPTHWISE_CONV_2D", [floats(2, 5, 5, 3), filters(1, 3, 3, 3, axis=3), weights(3)], None, depthwise, label="hybrid")
volume = options("Conv3D", strideD=2, strideH=1, strideW=3, fusedActivationFunction=RELU)
add("CONV_3D", [floats(1, 4, 5, 6, 2), weights(2, 3, 4, 2, 3), weights(3)], None, volume)
add("CONV_3D_TRANSPOSE", [[1, 4, 2, 6, 3], weights(3, 2, 4, 3, 2), floats(1, 2, 2, 2, 2), weights(3)], result(), volume)
for label, (padding, kernel, shape) in {
    "same": (SAME, (3, 4), [2, 6, 10, 2]),
    "same odd": (SAME, (3, 4), [2, 5, 8, 2]),
    "valid": (VALID, (3, 4), [2, 7, 10, 2]),
    "valid longer": (VALID, (3, 4), [2, 8, 12, 2]),
    "gaps": (SAME, (1, 2), [2, 6, 9, 2]),
}.items():
    spreading = options("TransposeConv", padding=padding, strideH=2, strideW=3)
    operands = [weights(2, *kernel, 3), floats(2, 3, 4 if label == "same" else 3, 3), weights(2)]
    add("TRANSPOSE_CONV", [shape, *operands], result(), spreading, label=label)
    x, w, b = quantized_operands(SCHEMES[0], operands[1].value.shape, operands[0].value.shape, 0)
    y = quantized(SCHEMES[0][0], 8)
    add("TRANSPOSE_CONV", [sizes(shape), w, x, b], y, spreading, label=f"quantized {label}", exact_on_request=True)
add("TRANSPOSE_CONV", [sizes(shape), *operands], result(), spreading, label="fed shape")
hybrid = [[2, 6, 9, 2], filters(2, 3, 3, 3, axis=0), floats(2, 3, 3, 3), weights(2)]
add("TRANSPOSE_CONV", hybrid, result(), spreading, label="hybrid")

for label in ("same", "valid"):
    pool = options("Pool2D", filterHeight=3, filterWidth=2, **WINDOWS[label])
    add("L2_POOL_2D", [floats(2, 8, 7, 3)], None, pool, label=label)
    for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        add(name, [floats(2, 8, 7, 3)], None, pool, label=label)
        for dtype in (np.int8, np.uint8, np.int16):
            add(name, [levels(dtype, 2, 8, 7, 3)], None, pool, label=label, steps=0)
whole = options("Pool2D", filterHeight=3, filterWidth=2, **WINDOWS["valid"])
add("AVERAGE_POOL_2D", [levels(np.int8, 2, 3, 2, 30)], None, whole, label="global", steps=0)

dense = options("FullyConnected", fusedActivationFunction=RELU)
add("FULLY_CONNECTED", [floats(2, 3, 2, 4), weights(5, 8), weights(5)], None, dense)
add("FULLY_CONNECTED", [floats(2, 3, 8), floats(5, 8), None], None, options("FullyConnected", keepNumDims=True))
for asymmetric in (False, True):
    label, x = "hybrid" + " asymmetric" * asymmetric, floats(3, 16, low=-1)
    x.value[1] = 0
    dense = options("FullyConnected", asymmetricQuantizeInputs=asymmetric, fusedActivationFunction=TANH)
    add("FULLY_CONNECTED", [x, filters(5, 16), weights(5)], None, dense, label=label)
    add("FULLY_CONNECTED", [x, filters(5, 16, axis=0), None], None, dense, label=f"{label} by channel")
    add(
        "BATCH_MATMUL",
        [x, filters(16, 5)],
        None,
        options("BatchMatMul", asymmetricQuantizeInputs=asymmetric),
        label=label,
    )
add("BATCH_MATMUL", [floats(2, 1, 3, 4), floats(5, 4, 2)], None, options("BatchMatMul"))
adjoint = options("BatchMatMul", adjX=True, adjY=True)
add("BATCH_MATMUL", [floats(2, 1, 4, 3), floats(5, 2, 4)], None, adjoint, label="adjoint")
for dtype in (np.int8, np.int16):
    add(
        "BATCH_MATMUL",
        [levels(dtype, 2, 4, 9), levels(dtype, 9, 4)],
        quantized(dtype, 30),
        adjoint,
        exact_on_request=True,
    )


def nibbles(*shape, **details):
    values = cases.rng.integers(-7, 8, shape, np.int8)
    pairs = values.reshape(-1, 2).view(np.uint8) & 15
    return constant(values, type="int4", raw=(pairs[:, 0] | pairs[:, 1] << 4).tobytes(), **details)


x, w = levels(np.int8, 1, 5, 5, 2), nibbles(4, 3, 3, 2, scale=[0.02, 0.03, 0.04, 0.05])
add("CONV_2D", [x, w, bias(4, x, w)], quantized(np.int8, 6), plain, label="int4", exact_on_request=True)
w = nibbles(4, 64, blocks=(constant(cases.rng.uniform(0.01, 0.1, (4, 2)), np.float16), 32))
dense = options("FullyConnected", asymmetricQuantizeInputs=True)
add("FULLY_CONNECTED", [floats(1, 64), w, None], None, dense, label="int4 blocks", kernels="optimized")


def lstm_weights(matrix, vector, offsets, *, coupled=False, peephole=False, projection=0):
    """For 4 inputs, 6 cells and as many outputs, or `projection` of them."""
    gates, outputs = [not coupled, True, True, True], projection or 6
    return [
        *(matrix(6, 4) if gate else None for gate in gates),
        *(matrix(6, outputs) if gate else None for gate in gates),
        *(vector(6) if gate and peephole else None for gate in gates[:3]),
        *(offsets(6) if gate else None for gate in gates),
        *((matrix(outputs, 6), offsets(outputs)) if projection else (None, None)),
    ]


def small_integers(count, dtype, scale, high):
    return cases.integers(count, low=-high, high=high, dtype=dtype, role="constant", scale=scale)


for label, variant in {
    "plain": {},
    "coupled": {"coupled": True, "peephole": True},
    # LiteRT's integer kernel takes the number of outputs for the length of a peephole, so here they must be equal.
    "projected": {"projection": 6, "peephole": True},
    "normalized": {"projection": 3},
}.items():
    width, normalized = variant.get("projection", 6), label == "normalized"
    clips = {"fusedActivationFunction": TANH, "cellClip": 0.8, "projClip": 0.2}
    sequence = options("UnidirectionalSequenceLSTM", timeMajor=label == "coupled", **clips)
    shape = (5, 2, 4) if label == "coupled" else (2, 5, 4)
    held = [variable((2, width)), variable((2, 6)), *(weights(6) if normalized else None for _ in range(4))]
    parameters = [*lstm_weights(weights, weights, weights, **variant), *held]
    add("LSTM", [floats(2, 4), *parameters], None, options("LSTM", **clips), label=label)
    add("UNIDIRECTIONAL_SEQUENCE_LSTM", [floats(*shape), *parameters], None, sequence, label=label)
    parameters = [*lstm_weights(filters, filters, weights, **variant), *held]
    add("UNIDIRECTIONAL_SEQUENCE_LSTM", [floats(*shape), *parameters], None, sequence, label=f"hybrid {label}")

    output = {"scale": 1 / 200, "zero_point": 3}
    parameters = [
        *lstm_weights(
            filters,
            lambda count: small_integers(count, np.int16, 2e-5, 30000),
            lambda count: small_integers(count, np.int32, 1e-4, 3000),
            **variant,
        ),
        variable((2, width), np.int8, **output),
        variable((2, 6), np.int16, scale=2**-11),
        *(small_integers(6, np.int16, 4e-5, 30000) if normalized else None for _ in range(4)),
    ]
    inner = [*(result(np.int16, (0,), scale=3e-4) for _ in range(4)), result(np.int8, (0,), **output)]
    checks = {"label": label, "intermediates": inner, "steps": int(normalized)}
    add(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [levels(np.int8, *shape), *parameters],
        result(np.int8, **output),
        sequence,
        **checks,
    )

for merged in (False, True):
    label, outputs = "merged" * merged, [result() for _ in range(2 - merged)]
    both = [*lstm_weights(weights, weights, weights), *lstm_weights(weights, weights, weights, coupled=True)]
    flags = {"fusedActivationFunction": TANH, "mergeOutputs": merged, "timeMajor": merged}
    x = floats(5, 2, 4) if merged else floats(2, 5, 4)
    operands = [x, *both, *(variable((2, 6)) for _ in range(4)), *[None] * 9]
    add("BIDIRECTIONAL_SEQUENCE_LSTM", operands, outputs, options("BidirectionalSequenceLSTM", **flags), label=label)
    forward, backward = ([weights(3, 4), weights(3, 3), weights(3), variable((2, 3))] for _ in range(2))
    operands = [x, *forward, *backward, None, None, None]
    add("BIDIRECTIONAL_SEQUENCE_RNN", operands, outputs, options("BidirectionalSequenceRNN", **flags), label=label)
add("RNN", [floats(2, 4), *forward], None, options("RNN", fusedActivationFunction=RELU))
add(
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    [floats(2, 5, 4), *forward],
    None,
    options("SequenceRNN", fusedActivationFunction=TANH),
)

for label, matrix in {"": weights, "hybrid": filters}.items():
    operands = [floats(2, 4), matrix(6, 4), matrix(6, 3), weights(3), variable((2, 18))]
    add("SVDF", operands, None, options("SVDF", rank=2, fusedActivationFunction=NONE), label=label)
times = cases.integers(6, 3, low=-999, high=999, dtype=np.int16, role="constant", scale=1e-3)
operands = [levels(np.int8, 2, 4), filters(6, 4), times, small_integers(3, np.int32, 1e-6, 99999)]
state, y = variable((2, 18), np.int16, scale=1e-3), result(np.int8, scale=0.02, zero_point=-128)
add("SVDF", [*operands, state], y, options("SVDF", rank=2, fusedActivationFunction=RELU), steps=0)

corners = floats(30, 2, low=0, high=1).value
boxes = Tensor(np.concatenate([corners, corners + floats(30, 2, low=0.3, high=0.6).value], axis=1))
suppression = [boxes, floats(30, low=0, high=1), 25, 0.3, 0.2]
add("NON_MAX_SUPPRESSION_V4", suppression, [result(np.int32), result(np.int32)], vary=(0,))
add("NON_MAX_SUPPRESSION_V5", [*suppression, 0.0], [result(np.int32), result(), result(np.int32)], vary=(0,))
for regular, per_box in ((False, 1), (False, 2), (True, 1)):
    settings = {"max_detections": 6, "max_classes_per_detection": per_box, "num_classes": 3, "use_regular_nms": regular}
    settings |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.4, "detections_per_class": 3}
    settings |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    operands = [floats(1, 30, 4), floats(1, 30, 4, low=0, high=1), floats(30, 4, low=0.2, high=0.8, role="constant")]
    outputs, custom = [result() for _ in range(4)], bytes(flexbuffers.Dumps(settings))
    add("TFLite_Detection_PostProcess", operands, outputs, custom, label=f"{regular} {per_box}", vary=(1,))
one_row = options("FullyConnected", keepNumDims=True, asymmetricQuantizeInputs=True)
add("FULLY_CONNECTED", [floats(6), filters(3, 6), None], None, one_row, label="hybrid vector")


@pytest.mark.parametrize("case", cases.all)
def test_operator(case):
    case.check()


def test_a_transposed_convolution_sums_its_integers_exactly():
    """Large products cancel here, so a sum in float32 would lose the small ones."""
    pixel = np.tile(np.int16([32767, 32765, 1, 3]), 1024)
    x = Tensor(np.concatenate([pixel, -pixel, np.int16([5])]).reshape(1, 1, 1, -1), scale=1.0, zero_point=0)
    largest = np.full((1, 1, 1, x.value.size), 127, np.int8)
    operands = [constant([1, 1, 1, 1]), constant(largest, scale=1.0, zero_point=0), x]
    settings = options("TransposeConv", strideH=1, strideW=1)
    subgraph = Subgraph([Operator("TRANSPOSE_CONV", operands, [result(np.int16, scale=1.0, zero_point=0)], settings)])
    assert run(build(subgraph), [[x.value]])[0][0].item() == 5 * 127
