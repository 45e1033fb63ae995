"""The residual streams of language models with hyper-connections, and the gates that feed them."""

import math

import numpy as np

from refrt.ops.activations import sigmoid
from refrt.ops.checks import require, single
from refrt.ops.contrib.common import contrib_op, given, like_first_input, require_floats
from refrt.ops.linalg import matmul
from refrt.ops.normalization import rms_normalization
from refrt.ops.operands import require_rank, require_shape
from refrt.values.arrays import Array

_LEAST_AGREEMENT = 1e-6


def _branches(x: Array, count: int) -> Array:
    """[..., branches, width], from that or, if `count` is given, from [..., branches * width]."""
    require_rank("the input", x, 1 if count else 2)
    if not count:
        return x
    require(count > 0 and x.shape[-1] % count == 0, f"the width {x.shape[-1]} does not divide into {count} branches.")
    return x.reshape(*x.shape[:-1], count, x.shape[-1] // count)


def _gates(name: str, gates: Array, streams: Array) -> Array:
    """One gate for each branch or for each feature, shaped to broadcast against the branches."""
    *rows, count, width = streams.shape
    forms = [(*rows, count), (*rows, count, 1), (*rows, count, width), (*rows, count * width)]
    require(gates.shape in forms, f"{name} has shape {list(gates.shape)}, but the streams have {list(streams.shape)}.")
    return gates.reshape(*rows, count, 1 if gates.shape in forms[:2] else width)


@contrib_op("BranchwiseRMSNorm", types=["x"], shapes=like_first_input, device=False)
def branchwise_rms_norm(x: Array, scale: Array | None = None, *, epsilon: float = 1e-5, num_branches: int = 0) -> Array:
    require_floats(X=x, scale=scale)
    branches = _branches(x, num_branches)
    count, width = branches.shape[-2:]
    if scale is None:
        scale = np.ones((), x.dtype)
    elif scale.shape == (count * width,):
        scale = scale.reshape(count, width)
    return rms_normalization(branches, scale, epsilon=epsilon).reshape(x.shape)


@contrib_op("HyperConnectionPreMix", types=["streams"], device=False)
def pre_mix(streams: Array, gates: Array, *, num_branches: int = 0, reduction_scale: float = 1.0) -> Array:
    require_floats(streams=streams, pre_mix=gates)
    branches = _branches(streams, num_branches)
    total: Array = (branches * _gates("pre_mix", gates, branches)).sum(-2, np.float64)
    return reduction_scale * total


@contrib_op("HyperConnectionPostMix", types=["streams"], shapes=like_first_input, device=False)
def post_mix(
    streams: Array, block_output: Array, gates: Array, stream_mix: Array | None = None, *, num_branches: int = 0
) -> Array:
    require_floats(streams=streams, block_output=block_output, post_mix=gates, stream_mix=stream_mix)
    branches = _branches(streams, num_branches)
    *rows, count, width = branches.shape
    require_shape("block_output", block_output, *rows, width)
    require_shape("stream_mix", stream_mix, *rows, count, count)
    mixed = branches if stream_mix is None else matmul(stream_mix.swapaxes(-1, -2), branches)
    y: Array = mixed + _gates("post_mix", gates, branches) * block_output[..., None, :]
    return y.reshape(streams.shape)


@contrib_op("EngramGate", types=["key", "key"], device=False)
def engram_gate(
    key: Array,
    query: Array,
    value: Array,
    key_norm_scale: Array,
    query_norm_scale: Array,
    conv_norm_scale: Array | None = None,
    *,
    epsilon: float = 1e-5,
    output_count: int = 1,
) -> tuple[Array, ...]:
    """Each branch admits the value as far as its key and its query agree."""
    require_floats(key=key, query=query, value=value)
    require_shape("key", key, "batch", "sequence", "branches", "width")
    require_shape("query", query, *key.shape)
    require_shape("value", value, *key.shape[:2], key.shape[3])
    keys = rms_normalization(key, key_norm_scale, epsilon=epsilon)
    queries = rms_normalization(query, query_norm_scale, epsilon=epsilon)
    agreement = (keys * queries).sum(-1, np.float64, keepdims=True) / math.sqrt(key.shape[3] or 1)
    y = sigmoid(np.sign(agreement) * np.sqrt(np.maximum(abs(agreement), _LEAST_AGREEMENT))) * value[:, :, None]
    if output_count == 1:
        return (y,)
    return y, rms_normalization(y, given("conv_norm_scale", conv_norm_scale), epsilon=epsilon)


@contrib_op("GatedAdd", types=["x"], shapes=like_first_input, device=False)
def gated_add(x: Array, y: Array, gate: Array, gate_weight: Array | None = None) -> Array:
    require_floats(X=x, Y=y, gate=gate, gate_weight=gate_weight)
    require_rank("X", x, 1)
    require_shape("Y", y, *x.shape)
    require_shape("gate_weight", gate_weight, "K", 1)
    if gate_weight is not None:
        gate = sigmoid(matmul(gate, gate_weight))
    require_shape("gate", gate, *x.shape[:-1], 1)
    total: Array = x + y * gate
    return total


@contrib_op("ScaledSiLU", types=["x"], shapes=like_first_input, device=False)
def scaled_silu(x: Array, scale: Array | None = None, *, alpha: float = 1.0) -> Array:
    require_floats(X=x, scale=scale)
    scaled = x * (alpha if scale is None else single("scale", scale))
    y: Array = scaled * sigmoid(scaled)
    return y
