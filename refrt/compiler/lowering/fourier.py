"""Short Fourier transforms, as products with a matrix of sines. Longer ones are quicker by the reference's FFT.

They are summed in float64. In float32 a small bin is noise or exactly zero, and the phase of that is NaN.
"""

import math

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.sizes import Dims, pinned
from refrt.compiler.ir.tensors import Constant, Tensor, need
from refrt.compiler.lowering.table import Attributes, Declines, axis_of, lowers
from refrt.model import graphs
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32, FLOAT64

_LONGEST = 64


def _unless_short(length_at: int, window_at: int | None = None) -> Declines:
    def declines(node: ir.Node, attributes: Attributes) -> str | None:
        given, window = (
            graphs.constant(node.inputs[at]) if at is not None and at < len(node.inputs) else None
            for at in (length_at, window_at)
        )
        lengths = given if given is not None else None if window is None else np.array(window.size)
        is_short = lengths is not None and (lengths <= _LONGEST).all()
        return None if is_short else f"its length is no constant of at most {_LONGEST}"

    return declines


def _waves(length: int, samples: int, parts: int, bins: int, inverse: bool) -> Array:
    """Complex [samples * parts, bins]: what each real or imaginary part adds to each bin. Quarter turns are exact."""
    quarters, rest = np.divmod(4 * np.arange(length), length)
    turns = np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * math.pi * rest / length)
    waves = (turns / length if inverse else turns.conj())[np.outer(np.arange(samples), np.arange(bins)) % length]
    return np.stack([waves, 1j * waves][:parts], 1).reshape(-1, bins)


def _transformed(x: Tensor, length: int, bins: int, inverse: bool, real: bool) -> Tensor:
    """From [..., samples, parts] to [..., bins, parts]. A `real` result takes the other samples as their mirror."""
    outer, sizes = x.shape[:-2], (pinned(x.shape[-2]), pinned(x.shape[-1]))

    def matrix() -> Array:
        waves = _waves(length, *sizes, bins, inverse)
        if not real:
            return waves.view(np.float64)
        is_mirrored = np.repeat(2 * np.arange(sizes[0]) % length != 0, sizes[1])
        weights: Array = waves.real * (1 + is_mirrored[:, None])
        return weights

    key = "fourier", length, sizes, bins, inverse, real
    inner = math.prod(sizes), bins * (2 - real)
    shape = (*outer, *inner)
    weights = Constant(inner, FLOAT64, matrix, key).broadcast_to(shape)
    samples = x.cast(FLOAT64).reshape([*shape[:-1], 1]).broadcast_to(shape)
    return (samples * weights).reduce("sum", [len(outer)]).cast(FLOAT32).reshape([*outer, bins, 2 - real])


@lowers("DFT", sizes=["dft_length", "axis"], declines=_unless_short(1))
def dft(x: Tensor, dft_length: Dims, axis: Dims | int | None = None, *, inverse: int, onesided: int) -> Tensor:
    axes = [-2] if axis is None else [axis] if isinstance(axis, int) else axis
    need(len(dft_length) == len(axes) == 1, "the length or the axis is no scalar")
    length, named = pinned(dft_length[0]), axes[0]
    along, real = axis_of(named, x.rank), bool(onesided and inverse)
    need(along < x.rank - 1 and length > 0 and not x.is_empty, "the axis or the length does not fit")
    need(x.shape[-1] in ((1 + real,) if onesided else (1, 2)), "the last axis does not fit")
    half, swap = length // 2 + 1, list(range(x.rank))
    swap[along], swap[-2] = swap[-2], swap[along]
    signal = x.slice(along, 0, min(x.shape[along], half if real else length)).transpose(swap)
    return _transformed(signal, length, half if onesided and not real else length, bool(inverse), real).transpose(swap)


@lowers("STFT", sizes=["frame_step", "frame_length"], declines=_unless_short(3, window_at=2))
def stft(
    signal: Tensor,
    frame_step: Dims,
    window: Tensor | None = None,
    frame_length: Dims | None = None,
    *,
    onesided: int,
) -> Tensor:
    signal = signal.reshape([*signal.shape, 1]) if signal.rank == 2 else signal
    lengths = frame_length or (window.shape if window else ())
    need(len(frame_step) == len(lengths) == 1, "the step or the length is no scalar")
    step, length = pinned(frame_step[0]), pinned(lengths[0])
    need(signal.rank == 3 and signal.shape[2] in (1, 2) and step > 0, "the signal or the step does not fit")
    need(0 < length <= signal.shape[1] and (window is None or window.shape == (length,)), "the frames do not fit")
    shape = (signal.shape[0], (signal.shape[1] - length) // step + 1, length, signal.shape[2])
    frames = signal.moved(shape, lambda view: view.with_axes(1, shape[1:3], (view.strides[1] * step, view.strides[1])))
    frames = frames if window is None else frames.cast(FLOAT64) * window.cast(FLOAT64).reshape([length, 1])
    return _transformed(frames, length, length // 2 + 1 if onesided else length, False, False)
