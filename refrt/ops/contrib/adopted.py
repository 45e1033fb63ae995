"""Operators that onnxruntime had before the standard did, and that mean what the standard's do."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from refrt.ops import convolution, generators, indexing, ordering, padding, quantization, sampling, shape
from refrt.ops.attention import merge_heads, split_heads
from refrt.ops.checks import normalize_axis, one_of, require, require_positive
from refrt.ops.contrib.common import contrib_op, like_first_input, require_floats, require_integers, supported
from refrt.ops.linear_attention import linear_attention as standard_linear_attention
from refrt.ops.operands import require_rank, require_shape
from refrt.ops.registry import op
from refrt.values.arrays import Array, Value, namespace

_LONGEST_WINDOW = 8


@contrib_op("QuantizeLinear", types=[("zero_point", np.uint8)], shapes=like_first_input, widen=False)
def quantize_linear(x: Array, scale: Array, zero_point: Array | None = None, *, axis: int = 1) -> Array:
    """onnxruntime's quantizer writes it for 4-bit and 16-bit types before opset 21."""
    require_floats(x=x, y_scale=scale)
    return quantization.quantize_linear(x, scale, zero_point, axis=axis)


@contrib_op("DequantizeLinear", types=["scale"], shapes=like_first_input, widen=False)
def dequantize_linear(x: Array, scale: Array, zero_point: Array | None = None, *, axis: int = 1) -> Array:
    require_floats(x_scale=scale)
    return quantization.dequantize_linear(x, scale, zero_point, axis=axis)


@contrib_op("Trilu", types=["x"], shapes=like_first_input, host=["k"], widen=False)
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    return padding.trilu(x, k, upper=upper)


@contrib_op("Pad", types=["x"], widen=False, device=False)
def pad(x: Array, pads: Array, value: Array | None = None, *, mode: str = "constant") -> Array:
    require_integers(pads=pads)
    return padding.pad(x, pads, value, mode=mode)


@contrib_op("Range", types=["start"], widen=False, device=False)
def range_of(start: Array, limit: Array, delta: Array | None = None) -> Array:
    return generators.range_of(start, limit, np.ones((), start.dtype) if delta is None else delta)


@contrib_op("GatherND", types=["x"], widen=False, device=False)
def gather_nd(x: Array, indices: Array) -> Array:
    require_integers(indices=indices)
    return indexing.gather_nd(x, indices)


@contrib_op("ExpandDims", types=["x"], widen=False, device=False)
def expand_dims(x: Array, axis: Array) -> Array:
    require_integers(axis=axis)
    require(axis.size == 1, f"axis must hold one element, but has shape {list(axis.shape)}.")
    return shape.unsqueeze(x, axis)


@contrib_op("Unique", types=["x", np.int64, np.int64], device=False)
def unique(x: Array) -> tuple[Array, Array, Array]:
    values, _, inverse, counts = ordering.unique(x, axis=None, sorted=0)
    return values, inverse, counts


@contrib_op("UnfoldTensor", types=["x"], widen=False, device=False)
def unfold_tensor(x: Array, *, size: int, dim: int = -1, step: int = 1) -> Array:
    """Windows along one axis. The elements of each lie along a new last axis."""
    require_positive("size", size)
    require_positive("step", step)
    axis = normalize_axis(dim, x.ndim)
    require(size <= x.shape[axis], f"a window of {size} does not fit axis {axis} of size {x.shape[axis]}.")
    windows = shape.select_along(np.lib.stride_tricks.sliding_window_view(x, size, axis), axis, slice(None, None, step))
    shape.checked_shape(windows.shape, x.dtype)
    return windows.copy()


@op("MemcpyFromHost", types=["x"], shapes=like_first_input, widen=False)
@op("MemcpyToHost", types=["x"], shapes=like_first_input, widen=False)
@contrib_op("SampleOp", types=["x"], shapes=like_first_input, widen=False)
def identity(x: Value) -> Value:
    """A model that onnxruntime saved for a GPU holds its copies as nodes. refrt places its own."""
    return x


@contrib_op("GridSample", types=["x"])
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "bilinear", padding_mode: str = "zeros"
) -> Array:
    require_floats(Grid=grid)
    return sampling.grid_sample(x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


@contrib_op("CausalConvWithState", types=["x", "x"])
def causal_conv_with_state(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> tuple[Array, Array]:
    supported("ndim", ndim, (1,))
    require_floats(input=x, weight=weight, bias=bias, past_state=past_state)
    require_rank("input", x, 3)
    convolve = functools.partial(convolution.causal_conv_with_state, activation=activation, dilation=dilation)
    if state_window:

        def run(span: slice, state: Array | None) -> tuple[Array, Array]:
            part = x[:, span] if channels_last else x[:, :, span]
            return causal_conv_with_state(
                part, weight, bias, state, activation=activation, channels_last=channels_last, dilation=dilation
            )

        axis = 1 if channels_last else 2
        return _with_window(run, past_state, state_window, x.shape[axis], axis)
    if not channels_last:
        return convolve(x, weight, bias, past_state)
    channels = x.shape[2:]  # They may lie along several axes.
    require_shape("past_state", past_state, len(x), "positions", *channels)

    def turned(rows: Array) -> Array:
        return rows.reshape(*rows.shape[:2], math.prod(channels)).swapaxes(1, 2)

    results = convolve(turned(x), weight, bias, None if past_state is None else turned(past_state))
    y, state = (result.swapaxes(1, 2).reshape(len(x), result.shape[2], *channels) for result in results)
    return y, state


@contrib_op("LinearAttention", types=["query", ("past_state", "query")], widen=False)
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Array, ...]:
    """`kv_num_heads` counts the heads of the values. Queries and keys may have fewer, which adjacent ones share."""
    require_floats(query=query, key=key, value=value, past_state=past_state, decay=decay, beta=beta)
    require_positive("kv_num_heads", kv_num_heads)
    queries = split_heads("query", query, q_num_heads)
    keys = split_heads("key", key, key.shape[-1] // max(queries.shape[3], 1))
    heads = max(q_num_heads, kv_num_heads)
    query, key = _repeated("query", queries, heads), _repeated("key", keys, kv_num_heads)

    def run(span: slice, state: Array | None) -> tuple[Array, ...]:
        return standard_linear_attention(
            *(query[:, span], key[:, span], value[:, span], state),
            *(None if gate is None else gate[:, span] for gate in (decay, beta)),
            chunk_size=chunk_size,
            kv_num_heads=kv_num_heads,
            q_num_heads=heads,
            scale=scale,
            update_rule=update_rule,
        )

    for name, x in {"value": value, "decay": decay, "beta": beta}.items():
        require_shape(name, x, *query.shape[:2], "width")
    if state_window:
        return _with_window(run, past_state, state_window, query.shape[1], 1)
    return run(slice(None), past_state)


def _with_window(
    run: Callable[[slice, Array | None], tuple[Array, ...]], past: Array | None, window: int, length: int, axis: int
) -> tuple[Array, Array]:
    """A layer's output, and its state after each of the last `window` tokens, to which a rejected draft can return.

    `run` takes some of the tokens, which lie along `axis`, from a state. Places before the first token hold zeros.
    """
    one_of("state_window", window, range(_LONGEST_WINDOW + 1))
    require(past is None or past.shape[:1] == (window,), f"past_state must begin with the window's axis, of {window}.")
    require(length, "a window of states needs at least one token.")
    state, outputs, states = None if past is None else past[-1], [], []
    for span in itertools.pairwise([0, *range(max(length - window, 0) + 1, length + 1)]):
        y, state = run(slice(*span), state)[:2]
        outputs.append(y)
        states.append(state)
    xp = namespace(outputs[0])
    return xp.concatenate(outputs, axis), xp.stack([xp.zeros_like(states[0])] * (window - len(states)) + states)


def _repeated(name: str, heads: Array, count: int) -> Array:
    require(count % heads.shape[1] == 0, f"the {heads.shape[1]} heads of {name} cannot be shared among {count}.")
    return merge_heads(heads.repeat(count // heads.shape[1], axis=1))
