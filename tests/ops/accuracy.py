"""Nodes whose plain float32 arithmetic goes wrong, each with its right result. Every provider is held to them."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import refrt
from tests.support import node_model

LONG = 100_003
"""That many tenths, added one by one in float32, are off by 1.4e-4."""
TENTH = float(np.float32(0.1))
CONTRIB = {"domain": "com.microsoft", "opset": 1}


class Case(NamedTuple):
    operator: str
    inputs: list
    expected: Any
    options: dict = {}  # noqa: RUF012
    rtol: float = 2e-5

    def check(self, provider):
        model, feeds = node_model(self.operator, self.inputs, **({"opset": 23} | self.options))
        y = refrt.load(model, providers=[provider]).run(feeds)["y0"]
        if y.dtype.kind in "iu":
            assert y.ravel().tolist() == self.expected
        else:
            assert y.size
            np.testing.assert_allclose(y.astype("f8"), np.broadcast_to(self.expected, y.shape), self.rtol)


def full(value, *shape, dtype="f4"):
    return np.full(shape, value, dtype)


def _long_sums():
    total, n = LONG * TENTH, LONG
    yield "dot", Case("MatMul", [full(0.1, n), full(1, n)], total)
    yield "vector by matrix", Case("MatMul", [full(0.1, n), full(1, n, 3)], total)
    yield "batches", Case("MatMul", [full(0.1, 2, 1, 2, n), full(1, 3, n, 2)], total)
    yield "gemm", Case("Gemm", [full(0.1, n, 2), full(1, 3, n)], total, {"transA": 1, "transB": 1})
    yield "einsum", Case("Einsum", [full(0.1, n, 2), full(1, n, 2)], total, {"equation": "ij,ij->j"})
    yield "einsum of one", Case("Einsum", [full(0.1, n, 2)], total, {"equation": "ij->j"})
    yield "ellipsis", Case("Einsum", [full(0.1, n, 2)], total, {"equation": "...j->j"})
    yield "pointwise", Case("Conv", [full(0.1, 1, n, 3), full(1, 1, n, 1)], total)
    yield "long filter", Case("Conv", [full(0.1, 1, 1, n + 2), full(1, 1, 1, n)], total)
    yield "depthwise", Case("Conv", [full(0.1, 1, 2, n + 2), full(1, 2, 1, n)], total, {"group": 2})
    yield "transposed", Case("ConvTranspose", [full(0.1, 1, n, 3), full(1, n, 1, 1)], total)
    yield "average", Case("AveragePool", [full(0.1, 1, 1, n, 2)], TENTH, {"kernel_shape": [n, 1]})
    yield "softmax", Case("Softmax", [np.float32([[0, 0]] + [[-2, -2]] * n)], _long_softmax(), {"axis": 0})
    yield "attention", Case("Attention", [full(0, 1, 1, 1, 2), full(0, 1, 1, n, 2), full(0.1, 1, 1, n, 2)], TENTH)
    yield "scatter", Case("ScatterElements", [full(0, 1), full(0, n, dtype="i8"), full(0.1, n)], total, _ADD)
    yield "halves", Case("MatMul", [full(0.25, n, dtype="f2"), full(1, n, 2, dtype="f2")], n / 4, rtol=5e-4)


_ADD = {"reduction": "add"}


def _long_softmax():
    return np.array([[1]] + [[math.exp(-2)]] * LONG) / (1 + LONG * math.exp(-2))


def _norms(x, label, expected, rtol=1e-6, epsilon=1e-12):
    """Every operator that takes one row to mean 0 and variance 1."""
    n, options = len(x), {"epsilon": epsilon}
    one, zero, ones, zeros = (full(v, size, dtype=x.dtype) for size in (1, n) for v in (1, 0))
    cases = {
        "LayerNormalization": ([x[None], ones], options),
        "InstanceNormalization": ([x[None, None], one, zero], options),
        "GroupNormalization": ([x[None, None], one, zero], options | {"num_groups": 1}),
        "BatchNormalization": ([x[None, None], one, zero, zero, one], options | {"training_mode": 1, "outputs": 3}),
        "MeanVarianceNormalization": ([x[None]], {"axes": [1]}),
        "SkipLayerNormalization": ([x[None, None], zeros[None, None], ones], options | CONTRIB),
    }
    for operator, (inputs, given) in cases.items():
        yield f"{operator} {label} {x.dtype}", Case(operator, inputs, expected, given, rtol)


def _extreme_rows():
    signs = np.resize([1.0, -1.0], 768)
    for dtype, value in ("f4", 10000.1), ("f8", 1e9 + 0.1), ("f2", 77.7), (ml_dtypes.bfloat16, 1e30):
        yield from _norms(full(value, 777, dtype=dtype), "constant", 0)
    yield from _norms(np.float32(2**23 + (signs > 0)), "large mean", signs)
    for dtype, large in ("f4", 3e38), ("f8", 1e308), (ml_dtypes.bfloat16, 2.0**120):
        x, name = (signs * large).astype(dtype), np.dtype(dtype).name
        pair, rtol = abs(x[None, None, :2]), 1e-6 if x.itemsize > 2 else 4e-3
        yield from _norms(x, "huge", signs)
        yield f"RMS {name}", Case("RMSNormalization", [x, full(1, 768, dtype=dtype)], signs)
        yield f"Lp {name}", Case("LpNormalization", [x / x.dtype.type(64)], signs / 768**0.5, rtol=rtol)
        lrn = {"size": 1, "alpha": 1.0, "beta": 0.5}
        yield f"LRN {name}", Case("LRN", [x[None, :, None, None]], signs[:, None, None], lrn)
        yield f"mean {name}", Case("ReduceMean", [pair, np.int64([-1])], large)
        yield f"Mean {name}", Case("Mean", [pair, pair], large)
        yield f"global average {name}", Case("GlobalAveragePool", [pair], large)
        yield f"average {name}", Case("AveragePool", [pair], large, {"kernel_shape": [2]})
        yield f"global norm {name}", Case("GlobalLpPool", [pair], large * 2**0.1, {"p": 10}, rtol)
    yield "tiny norm", Case("ReduceL2", [np.float64([3e-200, 4e-200])], 5e-200)
    lp = {"kernel_shape": [2], "strides": [2]}
    yield "windows of any size", Case("LpPool", [np.float64([[[3e200, 4e200, 3e-200, 4e-200]]])], [5e200, 5e-200], lp)


def _transforms():
    x = np.float32(0.3 + 1e-6 * np.sin(np.arange(61) ** 2))
    pairs = np.stack([x, x[::-1]], -1)
    numbers = np.float64(pairs) @ [1, 1j]

    def parts(spectrum):
        return np.stack([spectrum.real, spectrum.imag], -1)

    yield "DFT", Case("DFT", [pairs[None]], parts(np.fft.fft(numbers)))
    yield "inverse DFT", Case("DFT", [pairs[None]], parts(np.fft.ifft(numbers)), {"inverse": 1})
    real = np.fft.irfft(numbers)[:, None]
    yield "inverse onesided DFT", Case("DFT", [pairs[None]], real, {"inverse": 1, "onesided": 1})
    window = np.float32(np.hanning(62)[:-1])
    spectrum = parts(np.fft.rfft(np.float64(x) * window))
    yield "STFT", Case("STFT", [x[None, :, None], np.array(1), window], spectrum)


def _integers():
    a, one, n = np.int64([[2**60 + 2], [-(2**60) - 3]]), np.int64([[1]]), 2**59
    yield "half of a product", Case("Gemm", [a, one], [n + 1, -n - 1], {"alpha": 0.5})
    yield "half of a bias", Case("Gemm", [a, one, one * 3], [2 * n + 3, -2 * n - 1], {"beta": 0.5})


CASES = dict([*_long_sums(), *_extreme_rows(), *_transforms(), *_integers()])
