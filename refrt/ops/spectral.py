"""Fourier transforms, window functions and the mel filter bank."""

import math

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops import patches
from refrt.ops.checks import normalize_axis, require, scalar, scalar_or
from refrt.ops.operands import require_rank, require_shape
from refrt.ops.registry import op
from refrt.ops.windows import sliding_windows
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace


def _numbers(x: Array) -> Array:
    """Real or complex numbers from a last axis of 1 or 2, in double precision.

    A transform's error in each bin is a share of the largest, so in float32 small bins are noise, or exactly zero.
    """
    require(x.shape[-1] in (1, 2), f"the last axis must have size 1 (real) or 2 (complex), but has {x.shape[-1]}.")
    numbers: Array = namespace(x).ascontiguousarray(x.astype(np.float64, copy=False))
    return (numbers if x.shape[-1] == 1 else numbers.view(np.complex128))[..., 0]


def _parts(spectrum: Array) -> Array:
    return namespace(spectrum).stack([spectrum.real, spectrum.imag], axis=-1)


def _count(value: Array, name: str, least: int) -> int:
    count = int(scalar(value, name))
    require(count >= least, f"{name} must be at least {least}, but is {count}.")
    return count


@op("DFT", host=("dft_length", "axis"))
def dft(
    x: Array, dft_length: Array | None = None, axis: Array | int | None = None, *, inverse: int, onesided: int
) -> Array:
    """The axis is an attribute that defaults to 1 before opset 20, and from then an input that defaults to -2."""
    fft = namespace(x).fft
    require_rank("the input", x, 2)
    along = normalize_axis(-2 if axis is None else scalar(axis, "axis"), x.ndim)
    require(along != x.ndim - 1, "the last axis holds real and imaginary parts, and cannot be transformed.")
    signal, size = _numbers(x), x.shape[along]
    if onesided:
        wanted = "inverse transform takes complex" if inverse else "transform takes real"
        require(x.shape[-1] == (2 if inverse else 1), f"a onesided {wanted} input only.")
    length = scalar_or(2 * (size - 1) if onesided and inverse else size, dft_length, "dft_length")
    require(length >= 1, f"the length of the transform must be at least 1, but is {length}.")
    limits.check_tensor_size((*signal.shape[:along], length, *signal.shape[along + 1 :]), 16)
    if onesided and inverse:
        real: Array = fft.irfft(signal, length, along)
        return real[..., None]
    return _parts((fft.rfft if onesided else fft.ifft if inverse else fft.fft)(signal, length, along))


@op("STFT", host=("frame_step", "frame_length"))
def stft(
    signal: Array, frame_step: Array, window: Array | None = None, frame_length: Array | None = None, *, onesided: int
) -> Array:
    fft = namespace(signal).fft
    if signal.ndim == 2:  # PyTorch's exporter leaves out the last axis of a real signal.
        signal = signal[..., None]
    require_shape("signal", signal, "batch", "length", "1 or 2")
    require_shape("window", window, "frame_length")
    size = signal.shape[1]
    length = scalar_or(size if window is None else len(window), frame_length, "frame_length")
    require(1 <= length <= size, f"a frame must have from 1 to the signal's {size} samples, but has {length}.")
    require_shape("window", window, length)
    windows = sliding_windows((size,), (length,), strides=(_count(frame_step, "frame_step", 1),))
    frames = patches.unfold(_numbers(signal), windows).swapaxes(1, 2)
    limits.check_tensor_size(frames.shape, 16)
    if window is not None:
        frames = frames * window
    if onesided and signal.shape[2] == 1:
        return _parts(fft.rfft(frames))
    return _parts(fft.fft(frames)[..., : length // 2 + 1 if onesided else length])


def _as_output(values: Array, element_type: int, double: bool) -> Array:
    dtype = dtypes.from_code(element_type)
    if dtype.kind not in "iuf" and dtype != dtypes.BFLOAT16:
        raise InvalidModelError(f"its output_datatype cannot be {dtypes.display_name(dtype)}.")
    return values if double and dtype in dtypes.FLOATS else values.astype(dtype)


def _hann(size: Array, periodic: int) -> Array:
    """(1 - cos(angle)) / 2 as a squared sine, which does not cancel. A symmetric window of one element is its peak."""
    length = _count(size, "size", 0)
    limits.check_tensor_size((length,), 8)
    period, places = length if periodic else length - 1, np.arange(length)
    return np.sin(math.pi * np.minimum(places, period - places) / period) ** 2 if period else np.ones(length)


@op("HannWindow", host=("size",), device=False)
def hann_window(size: Array, *, output_datatype: int, periodic: int, double: bool = False) -> Array:
    return _as_output(_hann(size, periodic), output_datatype, double)


@op("HammingWindow", host=("size",), device=False)
def hamming_window(
    size: Array,
    *,
    output_datatype: int,
    periodic: int,
    alpha: float = 25 / 46,
    beta: float = 21 / 46,
    double: bool = False,
) -> Array:
    """The defaults here are the fixed coefficients of opset 17."""
    hann = _hann(size, periodic)
    return _as_output((alpha - beta) * (1 - hann) + (alpha + beta) * hann, output_datatype, double)


@op("BlackmanWindow", host=("size",), device=False)
def blackman_window(size: Array, *, output_datatype: int, periodic: int, double: bool = False) -> Array:
    """0.42 - 0.5 cos(angle) + 0.08 cos(2 angle), as a polynomial in Hann's window."""
    hann = _hann(size, periodic)
    return _as_output(hann * (0.36 + 0.64 * hann), output_datatype, double)


@op("MelWeightMatrix", device=False)
def mel_weight_matrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge_hertz: Array,
    upper_edge_hertz: Array,
    *,
    output_datatype: int,
    double: bool = False,
) -> Array:
    """Triangles whose corners lie on whole bins, spaced as ONNX's tests fix them: one step short of the upper edge."""
    bands, length = _count(num_mel_bins, "num_mel_bins", 0), _count(dft_length, "dft_length", 1)
    rate, rows = _count(sample_rate, "sample_rate", 1), length // 2 + 1
    lower, upper = scalar(lower_edge_hertz, "lower_edge_hertz"), scalar(upper_edge_hertz, "upper_edge_hertz")
    fits = 0 <= lower <= upper and (length + 1) * upper / rate < rows + 1
    require(fits, f"the edges {lower} and {upper} must rise, from 0 at least to half the sample rate {rate} at most.")
    limits.check_tensor_size((rows, bands + 2), 8)
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in (lower, upper))
    hertz = 700 * (10 ** (np.linspace(low, high, bands + 2, endpoint=False) / 2595) - 1)
    hertz[0] = lower  # The way through the mel scale may round it into the bin below.
    corners = np.floor((length + 1) * hertz / rate)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(rows)[:, None]
    width = np.where(bins < peak, peak - left, right - peak)
    return _as_output(np.maximum(1 - abs(bins - peak) / np.maximum(width, 1), 0), output_datatype, double)
