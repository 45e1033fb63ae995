"""Mixtures of experts: each token goes through the few feed-forward networks that a router chooses for it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from refrt.errors import InvalidModelError, UnsupportedError
from refrt.ops import activations
from refrt.ops.checks import one_of, require, require_positive
from refrt.ops.contrib.blockwise import BlockMatrix, panel_product, unpacked
from refrt.ops.contrib.common import contrib_op, given, require_floats, supported
from refrt.ops.contrib.float_weights import float4_values, scaled_in_blocks
from refrt.ops.linalg import matmul
from refrt.ops.operands import require_rank, require_shape
from refrt.ops.ordering import top_k
from refrt.ops.shape import ceil_div
from refrt.values.arrays import Array

_Layer = Callable[[int, Array], Array]
"""One of the experts' linear layers: from an expert's number and its tokens, to their projections."""

_LEAST_SCORE = 1e-20
_JITTER = 0.01
_FLOAT4_BLOCKS = {"fp4": 32, "nvfp4": 16}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": activations.relu,
    "relu2": lambda x: np.square(activations.relu(x)),
    "gelu": functools.partial(activations.gelu, approximate="tanh"),
    "silu": activations.swish,
    "identity": lambda x: x,
}
_INTERLEAVED, _HALVES = 1, 2


@dataclass(kw_only=True)
class _Mixture:
    """The attributes, the routing and the activations that MoE and QMoE share."""

    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    activation_type: str = "relu"
    k: int = 1
    normalize_routing_weights: int = 0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: int = 0
    use_sparse_mixer: int = 0

    def __post_init__(self) -> None:
        require_positive("k", self.k)
        one_of("swiglu_fusion", self.swiglu_fusion, (0, _INTERLEAVED, _HALVES))
        supported("activation_type", self.activation_type, (*_ACTIVATIONS, "swiglu", "geglu"))
        if self.use_sparse_mixer and self.k != 2:
            raise InvalidModelError(f"the sparse mixer chooses two experts, but k is {self.k}.")

    def _tokens(self, x: Array, logits: Array) -> Array:
        require_floats(input=x, router_probs=logits)
        require_rank("input", x, 2)
        tokens = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        require_shape("router_probs", logits, len(tokens), "experts")
        return tokens

    def _mixed(
        self, tokens: Array, chosen: Array, shares: Array, first: _Layer, second: _Layer, third: _Layer | None
    ) -> Array:
        """The sum of the chosen experts' outputs, each by its share. `third` gives what `first` gates."""
        y = np.zeros_like(tokens)
        for expert in np.unique(chosen).tolist():
            rows, ranks = np.nonzero(chosen == expert)
            hidden = self._activated(first(expert, tokens[rows]), third and third(expert, tokens[rows]))
            outputs = second(expert, hidden)
            require_shape("an expert's output", outputs, len(rows), y.shape[1])
            y[rows] += shares[rows, ranks, None] * outputs
        return y

    def _activated(self, gate: Array, value: Array | None) -> Array:
        require_shape("the output of fc3", value, *gate.shape)
        if self.activation_type in _ACTIVATIONS:
            activated = _ACTIVATIONS[self.activation_type](gate)
            return activated if value is None else activated * value
        if bool(self.swiglu_fusion) != (value is None):
            raise InvalidModelError(
                "a gated activation takes its values either from fc3 or, with swiglu_fusion, from fc1."
            )
        if value is None:
            require(gate.shape[1] % 2 == 0, "with swiglu_fusion, fc1 needs an even number of rows.")
            gate, value = np.hsplit(gate, 2) if self.swiglu_fusion == _HALVES else (gate[:, ::2], gate[:, 1::2])
        if self.activation_type == "geglu":
            return _ACTIVATIONS["gelu"](gate) * value
        if self.swiglu_limit_after_activation:
            opened = np.minimum(activations.swish(gate, alpha=self.activation_alpha), self.swiglu_limit)
        else:
            opened = activations.swish(np.minimum(gate, self.swiglu_limit), alpha=self.activation_alpha)
        return opened * (value.clip(-self.swiglu_limit, self.swiglu_limit) + self.activation_beta)


def _sparsely_mixed(logits: Array) -> tuple[Array, Array]:
    """The two experts of Phi-3.5-MoE, and their shares. Each shares only with the rivals that it barely beats."""
    best, chosen = top_k(logits, 2, axis=1)
    leads = best[:, :, None] - logits[:, None]
    is_rival = leads <= 2 * _JITTER * np.maximum(abs(logits)[:, None], best[:, :, None])
    is_rival[np.arange(len(logits)), 1, chosen[:, 0]] = False
    return chosen, 1 / np.exp(-np.where(is_rival, leads, math.inf)).sum(2)


def _layer(name: str, product: _Layer, weights: Array, bias: Array | None, experts: int) -> _Layer:
    require_shape(f"{name}_experts_weights", weights, experts, "outputs", "inputs")
    require_shape(f"{name}_experts_bias", bias, *weights.shape[:2])
    return product if bias is None else lambda expert, x: product(expert, x) + bias[expert]


@contrib_op("MoE", types=["x"], device=False)
class MoE(_Mixture):
    def __call__(
        self,
        x: Array,
        router_probs: Array,
        fc1_weights: Array,
        fc1_bias: Array | None = None,
        fc2_weights: Array | None = None,
        fc2_bias: Array | None = None,
        fc3_weights: Array | None = None,
        fc3_bias: Array | None = None,
    ) -> Array:
        """`router_probs` holds logits, despite its name."""
        tokens = self._tokens(x, router_probs)

        def layer(name: str, weights: Array, bias: Array | None) -> _Layer:
            require_floats(**{f"{name}_experts_weights": weights})
            return _layer(name, lambda expert, x: matmul(x, weights[expert].T), weights, bias, router_probs.shape[1])

        first = layer("fc1", fc1_weights, fc1_bias)
        second = layer("fc2", given("fc2_experts_weights", fc2_weights), fc2_bias)
        third = None if fc3_weights is None else layer("fc3", fc3_weights, fc3_bias)
        return self._mixed(tokens, *self._routed(router_probs), first, second, third).reshape(x.shape)

    def _routed(self, logits: Array) -> tuple[Array, Array]:
        if self.use_sparse_mixer:
            return _sparsely_mixed(logits)
        shares, chosen = top_k(activations.softmax(logits, axis=1), self.k, axis=1)
        return chosen, shares / shares.sum(1, keepdims=True) if self.normalize_routing_weights else shares


@contrib_op("QMoE", types=["x"], device=False)
@dataclass(kw_only=True)
class QMoE(_Mixture):
    """Experts with quantized weights. As in MatMulNBits, activations keep their precision, which meets every level."""

    accuracy_level: int = 0
    block_size: int = 0
    expert_weight_bits: int = 4
    fc1_expert_weight_bits: int | None = None
    fc2_expert_weight_bits: int | None = None
    fc3_expert_weight_bits: int | None = None
    quant_type: str = "int"
    weights_prepacked: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("accuracy_level", self.accuracy_level, range(5))
        supported("quant_type", self.quant_type, ("int", "fp8", *_FLOAT4_BLOCKS))
        supported("weights_prepacked", self.weights_prepacked, (-1, 0) if self.quant_type == "int" else (-1, 0, 1))

    def __call__(
        self,
        x: Array,
        router_probs: Array,
        fc1_weights: Array,
        fc1_scales: Array | None = None,
        fc1_bias: Array | None = None,
        fc2_weights: Array | None = None,
        fc2_scales: Array | None = None,
        fc2_bias: Array | None = None,
        fc3_weights: Array | None = None,
        fc3_scales: Array | None = None,
        fc3_bias: Array | None = None,
        fc1_zero_points: Array | None = None,
        fc2_zero_points: Array | None = None,
        fc3_zero_points: Array | None = None,
        router_weights: Array | None = None,
        fc1_global_scale: Array | None = None,
        fc2_global_scale: Array | None = None,
        *activation_scales: Array | None,
    ) -> Array:
        if any(scale is not None for scale in activation_scales):
            raise UnsupportedError("refrt has no experts with float8 activations.\nQuantize only the weights.")
        tokens = self._tokens(x, router_probs)

        def layer(
            name: str,
            bits: int | None,
            weights: Array | None,
            scales: Array | None,
            zero_points: Array | None,
            bias: Array | None,
            global_scale: Array | None,
        ) -> _Layer:
            weights, experts = given(f"{name}_experts_weights", weights), router_probs.shape[1]
            require_floats(**{f"{name}_scales": scales, f"{name}_global_scale": global_scale})
            require_shape(f"{name}_global_scale", global_scale, experts)
            for label, parameter in (("scales", scales), ("zero_points", zero_points)):
                require(
                    parameter is None or parameter.shape[:1] == (experts,), f"{name}_{label} must cover each expert."
                )
            if self.quant_type == "int":
                require(global_scale is None, "integer weights take no global scale.")
                product = self._integer_product(bits, weights, given(f"{name}_scales", scales), zero_points)
                return _layer(name, product, weights, bias, experts)
            require(zero_points is None, "weights that are floats take no zero points.")
            if self.quant_type == "fp8":
                return _layer(name, self._float8_product(name, weights, scales, global_scale), weights, bias, experts)
            scales, global_scale = given(f"{name}_scales", scales), given(f"{name}_global_scale", global_scale)
            require_shape(f"{name}_experts_weights", weights, experts, "inputs", "outputs / 2")
            require_shape(f"{name}_scales", scales, experts, 2 * weights.shape[2], "blocks")
            return _layer(name, self._float4_product(weights, scales, global_scale), scales, bias, experts)

        bits = self.fc1_expert_weight_bits, self.fc2_expert_weight_bits, self.fc3_expert_weight_bits
        first = layer("fc1", bits[0], fc1_weights, fc1_scales, fc1_zero_points, fc1_bias, fc1_global_scale)
        second = layer("fc2", bits[1], fc2_weights, fc2_scales, fc2_zero_points, fc2_bias, fc2_global_scale)
        third = None
        if fc3_weights is not None:
            third = layer("fc3", bits[2], fc3_weights, fc3_scales, fc3_zero_points, fc3_bias, None)
        chosen, shares = self._routed(router_probs, router_weights)
        return self._mixed(tokens, chosen, shares, first, second, third).reshape(x.shape)

    def _routed(self, logits: Array, weights: Array | None) -> tuple[Array, Array]:
        if self.use_sparse_mixer:
            require(weights is None, "the sparse mixer takes no router_weights.")
            return _sparsely_mixed(logits)
        best, chosen = top_k(logits, self.k, axis=1)
        if weights is None:
            return chosen, activations.softmax(best, axis=1)
        require_shape("router_weights", weights, *logits.shape)
        shares = np.take_along_axis(weights, chosen, axis=1)
        return chosen, shares / shares.sum(1, keepdims=True) if self.normalize_routing_weights else shares

    def _integer_product(
        self, own_bits: int | None, weights: Array, scales: Array, zero_points: Array | None
    ) -> _Layer:
        bits = supported("expert_weight_bits", own_bits or self.expert_weight_bits, (2, 4, 8))

        def product(expert: int, x: Array) -> Array:
            count, depth = weights.shape[1], x.shape[1]
            zeros = None if zero_points is None else zero_points[expert]
            if zeros is not None and zeros.ndim == 1:  # With one block to a row, they are packed across the rows.
                zeros = unpacked(zeros, bits, x.dtype)[:count]
            block_size = self.block_size if self.block_size > 0 and scales.ndim == 3 else depth
            matrix = BlockMatrix(
                weights[expert], scales[expert].astype(x.dtype), zeros, None, (count, depth), bits, block_size
            )
            return panel_product(x, matrix.rows, count)

        return product

    def _float8_product(self, name: str, weights: Array, scales: Array | None, global_scale: Array | None) -> _Layer:
        """A scale covers a square of weights or, without `block_size`, a whole expert."""
        require_floats(**{f"{name}_experts_weights": weights})
        size = self.block_size
        if size <= 0:
            factors = given(f"{name}_global_scale", global_scale)
            return lambda expert, x: matmul(x, weights[expert].T) * factors[expert]
        squares = given(f"{name}_scales", scales)
        require_shape(
            f"{name}_scales", squares, len(weights), *(ceil_div(length, size) for length in weights.shape[1:])
        )
        return lambda expert, x: matmul(
            x, scaled_in_blocks(weights[expert], squares[expert, np.arange(weights.shape[1]) // size], size).T
        )

    def _float4_product(self, weights: Array, scales: Array, global_scale: Array) -> _Layer:
        """The weights are [experts, K, N / 2]. NVFP4's may lie as [experts, N, K / 2] under that same shape."""
        by_rows = self.quant_type == "nvfp4" and self.weights_prepacked == 1

        def product(expert: int, x: Array) -> Array:
            values = float4_values(weights[expert], x.dtype)
            rows = values.reshape(values.shape[::-1]) if by_rows else values.T
            matrix = scaled_in_blocks(rows, scales[expert], _FLOAT4_BLOCKS[self.quant_type])
            return matmul(x, matrix.T) * global_scale[expert]

        return product


@contrib_op("MoEGroupRouter", types=["logits", np.float32, np.float32], device=False)
def group_router(
    logits: Array,
    expert_bias: Array,
    projection_weight: Array | None = None,
    *,
    top_k: int,
    group_topk: int = 2,
    n_group: int = 1,
    router_sentinel: float = -10000.0,
    topk_group: int = 1,
) -> tuple[Array, Array, Array]:
    """The log-scores of the best experts within the best groups; then every score, with the bias and without."""
    require_floats(logits=logits, expert_bias=expert_bias, projection_weight=projection_weight)
    for name, count in {"top_k": top_k, "group_topk": group_topk, "n_group": n_group, "topk_group": topk_group}.items():
        require_positive(name, count)
    if projection_weight is not None:
        require_shape("projection_weight", projection_weight, "experts", "width")
        logits = matmul(logits, projection_weight.T)
    require(logits.ndim and logits.shape[-1], "logits must have an entry for each expert.")
    experts = logits.shape[-1]
    require_shape("expert_bias", expert_bias, experts)
    size, rest = divmod(experts, n_group)
    require(not rest and top_k <= topk_group * size <= experts, f"the groups do not fit {experts} experts and top_k.")
    scores = activations.sigmoid(logits.reshape(-1, experts))
    biased = scores + expert_bias
    merits = np.sort(biased.reshape(len(scores), n_group, size))[..., -group_topk:].sum(-1)
    eligible = _among_best(merits, topk_group).repeat(size, axis=1)
    chosen = _among_best(np.where(eligible, biased, -np.inf), top_k)
    return np.where(chosen, np.log(np.maximum(scores, _LEAST_SCORE)), router_sentinel), biased, scores


def _among_best(scores: Array, count: int) -> Array:
    """Which entries are among the `count` largest of their row. Of equal ones, the first win."""
    return np.argsort(np.argsort(-scores, kind="stable")) < count
