"""Transformer layers from weights. Each adds itself to a builder, and maps [T, D] or [B, T, D] to the same shape.

A mask is added to the attention scores, and broadcasts to [B, heads, T, T]. It is an array or an operand.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from refrt.errors import InvalidInputError, quoted, suggestion
from refrt.values.arrays import Array
from refrt.webnn.builder import MLGraphBuilder
from refrt.webnn.call import broadcasts_to, own_operand
from refrt.webnn.descriptors import Shape, whole_numbers
from refrt.webnn.recording import MLOperand
from refrt.webnn.signatures import FLOATS

__all__ = [
    "EncoderLayer",
    "FeedForward",
    "LayerNorm",
    "Linear",
    "SelfAttention",
    "bert_encoder_stack",
    "bert_layers",
    "causal_mask",
    "encoder_stack",
    "feed_forward",
    "layer_norm",
    "linear",
    "padding_mask",
    "self_attention",
    "transformer_encoder",
]

_Values: TypeAlias = ArrayLike | MLOperand
"""An array, which becomes a constant of the input's type, or an operand."""


def _expect(what: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InvalidInputError(f"{what} is {type(value).__name__}, but must be of the type {kind.__name__}.")


@dataclass(frozen=True, eq=False)
class _Weights:
    def __post_init__(self) -> None:
        for part in fields(self):
            if isinstance(part.type, type) and issubclass(part.type, _Weights):
                _expect(f"{type(self).__name__}: {part.name}", getattr(self, part.name), part.type)


@dataclass(frozen=True, eq=False)
class Linear(_Weights):
    """The weights of x @ weight + bias, with `weight` as [in, out]."""

    weight: _Values
    bias: _Values


@dataclass(frozen=True, eq=False)
class LayerNorm(_Weights):
    """The weights of a layer normalization, each with one element for each feature."""

    scale: _Values
    bias: _Values
    epsilon: float = 1e-5


@dataclass(frozen=True, eq=False)
class SelfAttention(_Weights):
    """The four projections of an attention layer, and its number of heads."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int


@dataclass(frozen=True, eq=False)
class FeedForward(_Weights):
    """The projections before and after the GELU of a feed-forward layer."""

    up: Linear
    down: Linear


@dataclass(frozen=True, eq=False)
class EncoderLayer(_Weights):
    """The weights of one layer of a transformer's encoder."""

    attention: SelfAttention
    attention_norm: LayerNorm
    feed_forward: FeedForward
    feed_forward_norm: LayerNorm


def _array(what: str, values: ArrayLike, kinds: str) -> Array:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InvalidInputError(f"{what} cannot be read as an array: {str(error)[:200]}") from error
    if array.dtype.kind not in kinds:
        raise InvalidInputError(f"{what} holds {array.dtype.name}, but must hold numbers.")
    return array


def _operand(builder: MLGraphBuilder, what: str, values: _Values, data_type: str) -> MLOperand:
    if isinstance(values, MLOperand):
        return own_operand(builder, what, values)
    array = _array(what, values, "iufV")
    with np.errstate(over="ignore"):
        return builder.constant(array.astype(data_type, copy=False))


def _check_input(builder: MLGraphBuilder, layer: str, x: MLOperand, weights: object, kind: type) -> None:
    _expect(f"{layer}: the builder", builder, MLGraphBuilder)
    _expect(f"{layer}: the weights", weights, kind)
    if len(own_operand(builder, f"{layer}: the input", x).shape) not in (2, 3) or x.data_type not in FLOATS:
        raise InvalidInputError(f"{layer}: the input is {x.descriptor}, but must be floats of [T, D] or [B, T, D].")


def _check_shape(what: str, operand: MLOperand, shape: Shape) -> None:
    if operand.shape != shape:
        raise InvalidInputError(
            f"{what} has shape {list(operand.shape)}, but must have {list(shape)}.\n"
            "A weight is [in, out]; transpose one that comes from PyTorch."
        )


def _project(builder: MLGraphBuilder, name: str, x: MLOperand, weights: Linear, width: int | None = None) -> MLOperand:
    weight = _operand(builder, f"{name}: the weight", weights.weight, x.data_type)
    bias = _operand(builder, f"{name}: the bias", weights.bias, x.data_type)
    width = width or math.prod(bias.shape)
    _check_shape(f"{name}: the weight", weight, (x.shape[-1], width))
    _check_shape(f"{name}: the bias", bias, (width,))
    return builder.add(builder.matmul(x, weight, label=name), bias, label=name)


def linear(builder: MLGraphBuilder, x: MLOperand, weights: Linear) -> MLOperand:
    """x @ weight + bias, along the last axis of x."""
    _check_input(builder, "linear", x, weights, Linear)
    return _project(builder, "linear", x, weights)


def layer_norm(builder: MLGraphBuilder, x: MLOperand, weights: LayerNorm) -> MLOperand:
    """Normalize the last axis of x, and then scale and shift it."""
    _check_input(builder, "layer_norm", x, weights, LayerNorm)
    scale = _operand(builder, "layer_norm: the scale", weights.scale, x.data_type)
    bias = _operand(builder, "layer_norm: the bias", weights.bias, x.data_type)
    _expect("layer_norm: epsilon", weights.epsilon, numbers.Real)
    epsilon = weights.epsilon
    if epsilon > 0:  # BERT's 1e-12 is 0 in float16, which would turn a constant row into NaN.
        epsilon = max(epsilon, float(np.finfo(x.data_type).smallest_subnormal))
    return builder.layer_normalization(x, scale=scale, bias=bias, axes=[len(x.shape) - 1], epsilon=epsilon)


def self_attention(
    builder: MLGraphBuilder, x: MLOperand, weights: SelfAttention, mask: _Values | None = None
) -> MLOperand:
    """For each head, softmax(Q @ Kᵀ / √(D / heads) + mask) @ V; then the output projection."""
    _check_input(builder, "self_attention", x, weights, SelfAttention)
    batch, tokens, width = (1, *x.shape)[-3:]
    heads = weights.heads
    if not isinstance(heads, int | np.integer) or heads < 1 or width % heads:
        raise InvalidInputError(f"self_attention: the width, {width}, does not divide into {heads!r} heads.")

    def by_head(name: str, projection: Linear, order: Sequence[int]) -> MLOperand:
        split = builder.reshape(_project(builder, name, x, projection, width), [batch, tokens, heads, width // heads])
        return builder.transpose(split, permutation=order)

    scores = builder.matmul(by_head("query", weights.query, [0, 2, 1, 3]), by_head("key", weights.key, [0, 2, 3, 1]))
    scores = builder.mul(scores, builder.constant(x.data_type, (width // heads) ** -0.5))
    if mask is not None:
        added = _operand(builder, "the mask", mask, x.data_type)
        if not broadcasts_to(added.shape, scores.shape):
            raise InvalidInputError(
                f"the mask has shape {list(added.shape)}, but [B, heads, T, T] is {list(scores.shape)}.\n"
                "Give a mask for each row of a batch the shape [B, 1, 1, T], as padding_mask does."
            )
        scores = builder.add(scores, added, label="mask")
    mixed = builder.matmul(builder.softmax(scores, 3), by_head("value", weights.value, [0, 2, 1, 3]))
    merged = builder.reshape(builder.transpose(mixed, permutation=[0, 2, 1, 3]), x.shape)
    return _project(builder, "attention output", merged, weights.output, width)


def feed_forward(builder: MLGraphBuilder, x: MLOperand, weights: FeedForward) -> MLOperand:
    """Linear, GELU in its exact form, Linear."""
    _check_input(builder, "feed_forward", x, weights, FeedForward)
    return _project(builder, "down", builder.gelu(_project(builder, "up", x, weights.up)), weights.down, x.shape[-1])


def transformer_encoder(
    builder: MLGraphBuilder, x: MLOperand, layer: EncoderLayer, mask: _Values | None = None
) -> MLOperand:
    """Pre-norm: h = x + attention(norm(x)), and y = h + feed_forward(norm(h))."""
    _check_input(builder, "transformer_encoder", x, layer, EncoderLayer)
    h = builder.add(x, self_attention(builder, layer_norm(builder, x, layer.attention_norm), layer.attention, mask))
    return builder.add(h, feed_forward(builder, layer_norm(builder, h, layer.feed_forward_norm), layer.feed_forward))


def _shared_mask(
    builder: MLGraphBuilder, x: MLOperand, layers: Sequence[EncoderLayer], mask: _Values | None
) -> MLOperand | None:
    if not isinstance(layers, Sequence) or not layers:
        raise InvalidInputError("a stack needs a list of at least one layer.")
    for layer in layers:
        _check_input(builder, "the stack", x, layer, EncoderLayer)
    return None if mask is None else _operand(builder, "the mask", mask, x.data_type)


def encoder_stack(
    builder: MLGraphBuilder, x: MLOperand, layers: Sequence[EncoderLayer], mask: _Values | None = None
) -> MLOperand:
    """One `transformer_encoder` after another, with no final norm."""
    shared = _shared_mask(builder, x, layers, mask)
    for layer in layers:
        x = transformer_encoder(builder, x, layer, shared)
    return x


def bert_encoder_stack(
    builder: MLGraphBuilder, x: MLOperand, layers: Sequence[EncoderLayer], mask: _Values | None = None
) -> MLOperand:
    """Post-norm: in each layer, h = norm(x + attention(x)), and y = norm(h + feed_forward(h))."""
    shared = _shared_mask(builder, x, layers, mask)
    for layer in layers:
        attended = self_attention(builder, x, layer.attention, shared)
        h = layer_norm(builder, builder.add(x, attended), layer.attention_norm)
        x = layer_norm(builder, builder.add(h, feed_forward(builder, h, layer.feed_forward)), layer.feed_forward_norm)
    return x


def causal_mask(tokens: int) -> Array:
    """[T, T], in which no token sees a later one."""
    shape = whole_numbers("the mask's shape", [tokens, tokens], least=1)
    return np.triu(np.full(shape, -np.inf, np.float32), 1)


def padding_mask(
    builder: MLGraphBuilder, valid: _Values, data_type: str = "float32", *, causal: bool = False
) -> MLOperand:
    """A mask from a tokenizer's `attention_mask`: [T] or [B, T], and 0 for padding. An operand is read at run time."""
    _expect("padding_mask: the builder", builder, MLGraphBuilder)
    flags = valid if isinstance(valid, MLOperand) else (_array("valid", valid, "biuf") != 0).astype(np.uint8)
    given = _operand(builder, "valid", flags, "uint8")
    if len(given.shape) not in (1, 2):
        raise InvalidInputError(f"valid is {given.descriptor}, but must have the shape [T] or [B, T].")
    batch, tokens = (1, *given.shape)[-2:]
    padding = builder.equal(builder.reshape(given, [batch, 1, 1, tokens]), builder.constant(given.data_type, 0))
    hidden = builder.cast(padding, data_type)
    if hidden.data_type not in FLOATS:
        raise InvalidInputError(f"a mask is float32 or float16, not {hidden.data_type}.")
    # Finite, so that a row of nothing but padding gives no NaN, and with room for a score to be added.
    mask = builder.mul(hidden, builder.constant(hidden.data_type, float(np.finfo(hidden.data_type).min) / 2))
    return builder.add(mask, _operand(builder, "the mask", causal_mask(tokens), data_type)) if causal else mask


def bert_layers(
    tensors: Mapping[str, ArrayLike], heads: int, *, prefix: str = "encoder", epsilon: float = 1e-12
) -> list[EncoderLayer]:
    """The layers in a Hugging Face BERT checkpoint, whose names start with `prefix` and whose weights are [out, in]."""
    start = f"{prefix}.layer." if prefix else "layer."

    def pair(name: str) -> tuple[Array, Array]:
        for key in (f"{name}.weight", f"{name}.bias"):
            if key not in tensors:
                raise InvalidInputError(f"the checkpoint has no tensor {quoted(key)}.{suggestion(key, tensors)}")
        return np.asarray(tensors[f"{name}.weight"]), np.asarray(tensors[f"{name}.bias"])

    def dense(name: str) -> Linear:
        weight, bias = pair(name)
        return Linear(weight.T, bias)

    def layer(name: str) -> EncoderLayer:
        query, key, value = (dense(f"{name}.attention.self.{part}") for part in ("query", "key", "value"))
        return EncoderLayer(
            SelfAttention(query, key, value, dense(f"{name}.attention.output.dense"), heads),
            LayerNorm(*pair(f"{name}.attention.output.LayerNorm"), epsilon),
            FeedForward(dense(f"{name}.intermediate.dense"), dense(f"{name}.output.dense")),
            LayerNorm(*pair(f"{name}.output.LayerNorm"), epsilon),
        )

    count = len({name.removeprefix(start).partition(".")[0] for name in tensors if name.startswith(start)})
    # With none, asking for the first one gives the error that suggests the right prefix.
    return [layer(f"{start}{index}") for index in range(max(count, 1))]
