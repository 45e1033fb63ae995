"""Pooling, convolution, normalization and recurrent layers."""

import itertools
import math

import numpy as np

from tests.conformance.witnesses.derivations.evaluator import LeftOpen, NotDerived, build, derives, each


def _windows(sizes, *, kernel_shape, auto_pad, strides=None, dilations=None, pads=None, ceil_mode=0):
    """For each axis and each output along it, the places of the input that its window holds."""
    rank, windows = len(sizes), []
    for axis, size in enumerate(sizes):
        stride, dilation = strides[axis] if strides else 1, dilations[axis] if dilations else 1
        reach = (kernel_shape[axis] - 1) * dilation + 1
        before, after = (pads[axis], pads[axis + rank]) if pads else (0, 0)
        count = (math.ceil if ceil_mode else math.floor)((size + before + after - reach) / stride + 1)
        if auto_pad.startswith("SAME"):
            count = math.ceil(size / stride)
            total = (count - 1) * stride + reach - size
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        starts = [start for start in range(-before, count * stride - before, stride) if start < size]
        windows.append([[p for p in range(start, start + reach, dilation) if 0 <= p < size] for start in starts])
    return windows


def _pooled(x, summary, **geometry):
    """`summary` gets the indices of the elements in one window."""
    windows = _windows(x.shape[2:], **geometry)

    def element(n, c, *index):
        return summary([*itertools.product([n], [c], *(axis[at] for axis, at in zip(windows, index, strict=True)))])

    return build((*x.shape[:2], *map(len, windows)), element)


@derives("AveragePool", until=6)
def average_pool(x, **geometry):
    return _pooled(x, lambda window: sum(x[index] for index in window) / len(window), **geometry)


@derives("GlobalAveragePool")
def global_average_pool(x):
    return average_pool(x, kernel_shape=x.shape[2:], auto_pad="VALID")


@derives("MaxPool")
def max_pool(x, *, storage_order=0, **geometry):
    if storage_order:
        raise LeftOpen("whether a column-major index also turns the axes of the batch and the channels")
    peaks = _pooled(x, lambda window: max(window, key=x.__getitem__), **geometry)
    return each(x.__getitem__, peaks), each(lambda index: np.ravel_multi_index(index, x.shape), peaks)


@derives("ConvTranspose")
def conv_transpose(x, w, bias=None, *, group, auto_pad, context, output_shape=None, pads=None, **geometry):
    rank = x.ndim - 2
    strides, dilations = geometry.get("strides", [1] * rank), geometry.get("dilations", [1] * rank)
    extra, pads = geometry.get("output_padding", [0] * rank), pads or [0] * 2 * rank
    starts, sizes = [], []
    for a in range(rank):
        full = strides[a] * (x.shape[2 + a] - 1) + extra[a] + (w.shape[2 + a] - 1) * dilations[a] + 1
        start, size = pads[a], full - pads[a] - pads[a + rank]
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[a] if output_shape else x.shape[2 + a] * strides[a]
            smaller_first = (auto_pad == "SAME_UPPER") == (context.version >= 11)  # Opset 11 reverses the condition.
            start = (full - size) // 2 if smaller_first else (full - size) - (full - size) // 2
        starts.append(start)
        sizes.append(size)
    y = build((len(x), w.shape[1] * group, *sizes), lambda n, m, *_: 0 if bias is None else bias[m])
    for (n, c, *source), (m, *tap) in itertools.product(np.ndindex(*x.shape), np.ndindex(*w.shape[1:])):
        place = [source[a] * strides[a] + tap[a] * dilations[a] - starts[a] for a in range(rank)]
        if all(0 <= at < size for at, size in zip(place, sizes, strict=True)):
            y[n, c // (len(w) // group) * w.shape[1] + m, *place] += x[n, c, *source] * w[c, m, *tap]
    return y


@derives("BatchNormalization", until=13)
def batch_normalization(x, scale, bias, mean, variance, *, epsilon, momentum, spatial=1, is_test=1):
    """With one output, which is the test mode."""

    def element(*index):
        own = index[1 : 1 + scale.ndim]
        return (x[index] - mean[own]) / math.sqrt(variance[own] + epsilon) * scale[own] + bias[own]

    return build(x.shape, element)


_ACTIVATIONS = {
    "Relu": lambda x: max(0, x),
    "Tanh": lambda x: (1 - math.exp(-2 * x)) / (1 + math.exp(-2 * x)),
    "Sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "LeakyRelu": lambda x, alpha: x if x >= 0 else alpha * x,
    "HardSigmoid": lambda x, alpha, beta: min(max(alpha * x + beta, 0), 1),
}


def _activation(name, alphas, betas, clip):
    """It takes the parameters that it needs from the front of the lists."""
    function = _ACTIVATIONS[name]
    parameters = [supply.pop(0) for supply in (alphas, betas)[: function.__code__.co_argcount - 1]]
    return lambda vector: each(lambda v: function(min(max(v, -clip), clip), *parameters), vector)


def _rnn_step(inputs, r, rb, h, c, activations):
    (f,) = activations
    return f(inputs[0] + r[0].dot(h) + rb[0]), c


def _gru_step(inputs, r, rb, h, c, activations, *, linear_before_reset=0):
    f, g = activations
    update, reset = (f(inputs[gate] + r[gate].dot(h) + rb[gate]) for gate in (0, 1))
    recurrence = reset * (r[2].dot(h) + rb[2]) if linear_before_reset else r[2].dot(reset * h) + rb[2]
    return (1 - update) * g(inputs[2] + recurrence) + update * h, c


def _lstm_step(inputs, r, rb, h, c, activations, *, input_forget, peepholes=(0, 0, 0)):
    if input_forget:
        raise LeftOpen("how input_forget couples the gates")
    f, g, squash = activations
    into, out, forget, cell = (inputs[gate] + r[gate].dot(h) + rb[gate] for gate in range(4))
    c = f(forget + peepholes[2] * c) * c + f(into + peepholes[0] * c) * g(cell)
    return f(out + peepholes[1] * c) * squash(c), c


_CELLS = {
    "RNN": (_rnn_step, ["Tanh"]),
    "GRU": (_gru_step, ["Sigmoid", "Tanh"]),
    "LSTM": (_lstm_step, ["Sigmoid", "Tanh", "Tanh"]),
}


@derives("RNN GRU LSTM")
def recurrent(x, w, r, b=None, lengths=None, h0=None, c0=None, p=None, *, hidden_size, direction, context, **more):
    """The equations of opset 7 serve the earlier opsets too, whose text omits the transposition of R.

    The spec does not say what Y holds past a sequence's length. That is taken to be 0, as in onnxruntime.
    """
    step, defaults = _CELLS[context.operator]
    if more.pop("layout", 0):
        raise NotDerived("batch first")
    more.pop("output_sequence", None)  # It only lets a model omit Y.
    names, clip = more.pop("activations", defaults * 2), more.pop("clip", math.inf)
    parameters = more.pop("activation_alpha", []), more.pop("activation_beta", [])
    activations = [_activation(name, *parameters, clip) for name in names]
    y = np.zeros((len(x), len(w), x.shape[1], hidden_size), object)
    h, c = (np.zeros(y.shape[1:], object) if state is None else state.copy() for state in (h0, c0))
    for way, n in np.ndindex(len(w), x.shape[1]):
        wb, rb = (np.zeros(2 * w.shape[1], object) if b is None else b[way]).reshape(2, -1, hidden_size)
        own = activations[way * len(defaults) : (way + 1) * len(defaults)]
        recurrence = r[way].reshape(-1, hidden_size, hidden_size)
        options = more if p is None else more | {"peepholes": p[way].reshape(3, -1)}
        times = range(len(x) if lengths is None else lengths[n])
        for t in reversed(times) if way or direction == "reverse" else times:
            inputs = w[way].dot(x[t, n]).reshape(-1, hidden_size) + wb
            h[way, n], c[way, n] = step(inputs, recurrence, rb, h[way, n], c[way, n], own, **options)
            y[t, way, n] = h[way, n]
    return y, h, c
