"""Recipes for matrix products: MatMul, Gemm and Einsum, attention and its look-alikes, and quantized forms."""

import numpy as np

from refrt.values import dtypes
from refrt_conformance.fuzz.builder import Builder
from refrt_conformance.fuzz.elementwise import broadcast_shape, either_order, epilogue, scalar
from refrt_conformance.fuzz.movement import reshape_to
from refrt_conformance.fuzz.terms import FuzzTerm, Size, require


def _factor(b: Builder, shape: list[Size], like: FuzzTerm, terms: Size) -> FuzzTerm:
    """The other operand of a product over `terms` elements. It is sometimes stored transposed."""
    if b.chance(0.3) and (found := b.existing(lambda y: y.dtype == like.dtype and y.shape == shape)):
        return found
    scale = max(*terms, 1) ** -0.5
    if len(shape) < 2 or b.chance(0.75):
        return b.weights(shape, like.dtype, scale=scale, fed=0.35)
    order = list(range(len(shape)))
    if b.chance(0.7):
        order[-2:] = order[:-3:-1]
    else:
        b.random.shuffle(order)
    stored = b.weights([shape[order.index(axis)] for axis in range(len(shape))], like.dtype, scale=scale, fed=0.6)
    return b.node("Transpose", stored, perm=order)


def matmul(b: Builder) -> FuzzTerm:
    x = b.pick(range(1, 5), floats=b.chance(0.93))
    outer = b.size() if b.chance(0.2) else b.as_size(b.count())
    batch = [b.as_size(1) if b.chance(0.3) else size for size in x.shape[:-2]][b.between(0, max(x.rank - 2, 0)) :]
    batch = [] if b.chance(0.5) else [b.size()] if x.rank <= 2 and b.chance(0.3) else batch
    if b.chance(0.2):
        inner = x.shape[max(x.rank - 2, 0)]
        y = b.node("MatMul", _factor(b, [inner] if b.chance(0.1) else [*batch, outer, inner], x, inner), x)
    else:
        inner = x.shape[-1]
        y = b.node("MatMul", x, _factor(b, [inner] if b.chance(0.1) else [*batch, inner, outer], x, inner))
    return epilogue(b, y)


def gemm(b: Builder) -> FuzzTerm:
    x, flip_a, flip_b = b.pick([2]), b.chance(0.3), b.chance(0.5)
    rows, inner = x.shape[::-1] if flip_a else x.shape
    columns, one = b.as_size(b.count()), b.as_size(1)
    weights = _factor(b, [columns, inner] if flip_b else [inner, columns], x, inner)
    shapes: list[list[Size]] = [[columns], [columns], [rows, columns], [rows, one], [one, columns], [one], []]
    bias = b.weights(b.choice(shapes), x.dtype) if b.chance(0.75) else None
    alpha, beta = b.choice([None, None, 0.5, -2.0]), b.choice([None, None, 0.25, 0.0, -1.0])
    return epilogue(b, b.node("Gemm", x, weights, bias, transA=int(flip_a), transB=int(flip_b), alpha=alpha, beta=beta))


def einsum(b: Builder) -> FuzzTerm:
    x = b.pick(range(1, 5))
    sizes = dict(zip("abcd", x.shape, strict=False)) | {"n": b.size()}
    left, right = list(sizes)[:-1], b.random.sample(list(sizes), b.between(1, min(len(sizes), 3)))
    kept = [label for label in dict.fromkeys(left + right) if label not in left or label not in right or b.chance(0.3)]
    b.random.shuffle(kept)
    other = b.weights([sizes[label] for label in right], x.dtype, fed=0.5)
    return b.node("Einsum", x, other, equation=f"{''.join(left)},{''.join(right)}->{''.join(kept)}")


def attention(b: Builder) -> FuzzTerm:
    q, k, v = _projected_heads(b) if b.chance(0.4) else _given_heads(b)
    if b.opset >= 23 and q.rank == 4 and b.chance(0.4):
        mask = b.input([q.shape[2], k.shape[2]], q.dtype, "normal") if b.chance(0.4) else None
        return b.node("Attention", q, k, v, mask, is_causal=b.choice([None, 1]), scale=b.choice([None, 0.3]))
    factor = scalar(b, q, b.choice([0.125, 0.35, 1, -0.5]))
    scaled_early = b.chance(0.3)
    order = [*range(k.rank - 2), k.rank - 1, k.rank - 2]
    keys = b.node("Transpose", k, perm=order)
    keys = b.node("Mul", keys, factor) if scaled_early and b.chance(0.5) else keys
    scores = b.node("MatMul", b.node("Mul", q, factor) if scaled_early else q, keys)
    if not scaled_early and b.chance(0.85):
        scores = either_order(b, "Mul", scores, factor) if b.chance(0.5) else b.node("Div", scores, scalar(b, q, 4))
    scores = _masked(b, b.node("Tanh", scores) if b.chance(0.07) else scores)
    weights = b.node(
        b.choice(["Softmax"] * 15 + ["LogSoftmax"]), scores, axis=b.choice([-1] * 8 + [scores.rank - 1, -2])
    )
    if b.chance(0.15):
        weights = b.node("Where", b.node("IsNaN", weights), b.constant(0, q.dtype), weights)
    elif b.chance(0.07):
        weights = b.node("Mul", weights, b.input(broadcast_shape(b, weights, widen=False), q.dtype))
    y = b.node("MatMul", weights, v)
    if y.rank == 4 and b.chance(0.6):
        y = b.node("Transpose", y, perm=[0, 2, 1, 3])
        y = b.node("Reshape", y, b.constant([0, 0, y.fixed(2) * y.fixed(3)]))
    return y


def _given_heads(b: Builder) -> tuple[FuzzTerm, FuzzTerm, FuzzTerm]:
    q = b.pick([2, 3, 4, 4])
    batch = [b.as_size(1) if b.chance(0.15) else size for size in q.shape[:-2]]
    length = q.shape[-2] if b.chance(0.5) else b.size()
    k = q if length == q.shape[-2] and b.chance(0.1) else b.weights([*batch, length, q.shape[-1]], q.dtype, fed=0.85)
    width = q.shape[-1] if b.chance(0.6) else b.as_size(b.count())
    return q, k, b.input([*batch, length, width], q.dtype)


def _projected_heads(b: Builder) -> tuple[FuzzTerm, FuzzTerm, FuzzTerm]:
    x, heads, width = b.pick([3]), b.between(1, 4), b.choice([2, 3, 8, 16, 20, 32, 64])
    features = x.fixed(-1)

    def project() -> FuzzTerm:
        y = b.node("MatMul", x, b.weights([features, heads * width], x.dtype, scale=(features or 1) ** -0.5, fed=0))
        y = either_order(b, "Add", y, b.weights([heads * width], x.dtype, fed=0)) if b.chance(0.7) else y
        return b.node("Transpose", reshape_to(b, y, [0, 1], [heads, width]), perm=[0, 2, 1, 3])

    return project(), project(), project()


def _masked(b: Builder, scores: FuzzTerm) -> FuzzTerm:
    lowest = b.choice([-np.inf, -1e4, -1e4, -1e8 if scores.dtype.itemsize > 2 else -100])
    shape = broadcast_shape(b, scores, widen=b.chance(0.2))
    match b.between(0, 4):
        case 0:
            return either_order(b, "Add", scores, b.weights(shape, scores.dtype, fed=0.7))
        case 1:
            return b.node("Where", b.input(shape, bool), scores, b.constant(lowest, scores.dtype))
        case 2:
            mask = b.node("Where", b.input(shape, bool), b.constant(0, scores.dtype), b.constant(lowest, scores.dtype))
            return either_order(b, "Add", scores, mask)
    return scores


def _quantization(b: Builder, x: FuzzTerm, axis: int | None = None) -> tuple[FuzzTerm, FuzzTerm]:
    kind, shape = np.dtype(b.choice(["uint8", "int8"])), [] if axis is None else [x.fixed(axis)]
    scale = b.weights(shape, dtypes.FLOAT32, "positive", b.choice([0.02, 0.05, 1]), fed=0)
    return scale, b.weights(shape, kind, fed=0) if b.chance(0.6) else b.constant(np.zeros(shape), kind)


def fake_quantized(b: Builder, x: FuzzTerm) -> FuzzTerm:
    require(x.dtype == dtypes.FLOAT32 and x.is_finite)
    axis = b.axis(x) if b.opset >= 13 and x.rank and b.chance(0.2) else None
    parameters = _quantization(b, x, axis)
    return b.node("DequantizeLinear", b.node("QuantizeLinear", x, *parameters, axis=axis), *parameters, axis=axis)


def _quantized_weights(b: Builder, shape: list[int], axis: int) -> tuple[FuzzTerm, FuzzTerm, FuzzTerm]:
    """Bytes, with one scale and zero point, or one for each position on `axis`. Most are symmetric, as tools write."""
    kind = np.dtype(b.choice(["int8", "int8", "uint8"]))
    sizes = [shape[axis]] if b.opset >= 13 and b.chance(0.5) else []
    middle = np.full(sizes, 128 if kind == dtypes.UINT8 else 0)
    zero = b.weights(sizes, kind, fed=0) if b.chance(0.3) else b.constant(middle, kind)
    return b.weights(shape, kind, fed=0.1), b.weights(sizes, dtypes.FLOAT32, "positive", 0.004, fed=0), zero


def dequantized_weights(b: Builder, shape: list[int], channel_axis: int) -> FuzzTerm:
    """Now and then the scales lie along another axis, from which they cannot be moved past the sum."""
    axis = channel_axis if b.chance(0.85) else b.between(0, len(shape) - 1)
    levels, scale, zero = _quantized_weights(b, shape, axis)
    return b.node("DequantizeLinear", levels, scale, zero, axis=axis if scale.rank else None)


def _dequantized_product(b: Builder, x: FuzzTerm) -> FuzzTerm:
    inner, columns, flipped = x.fixed(-1), b.count(), b.chance(0.4)
    weights = dequantized_weights(b, [columns, inner], 0) if flipped else dequantized_weights(b, [inner, columns], 1)
    if x.rank == 2 and b.chance(0.6):
        return b.node("Gemm", x, weights, b.weights([columns], x.dtype), transB=int(flipped))
    return b.node("MatMul", x, b.node("Transpose", weights) if flipped else weights)


def quantized(b: Builder) -> FuzzTerm:
    x = b.pick(range(2, 5), fits=lambda x: x.dtype == dtypes.FLOAT32 and x.is_finite)
    if b.chance(0.25):
        return fake_quantized(b, fake_quantized(b, x) if b.chance(0.3) else x)
    if b.chance(0.4):
        y = _dequantized_product(b, fake_quantized(b, x) if b.chance(0.8) else x)
        return fake_quantized(b, y) if b.chance(0.6) else epilogue(b, y)
    weights, scale, zero = _quantized_weights(b, [x.fixed(-1), b.count()], axis=1)
    if b.chance(0.35):
        before, after = _quantization(b, x), _quantization(b, x)
        y = b.node("QLinearMatMul", b.node("QuantizeLinear", x, *before), *before, weights, scale, zero, *after)
        return b.node("DequantizeLinear", y, *after)
    require(all(array.any() for array in x.arrays))
    stored, x_scale, x_zero = b.nodes("DynamicQuantizeLinear", 3, x)
    product = b.cast(b.node("MatMulInteger", stored, weights, x_zero, zero), np.float32)
    return epilogue(b, b.node("Mul", product, b.node("Mul", x_scale, scale)))
