"""Elementwise operators, reductions and products."""

import math
import operator
import random
from fractions import Fraction

import numpy as np
from onnx import helper

from tests.conformance.witnesses.derivations.evaluator import LeftOpen, build, derives, each, is_integer, typed


def _divide(a, b):
    return int(Fraction(a, b)) if isinstance(a, int) else a / b if b else a * math.copysign(math.inf, b)


_BINARY = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Pow": operator.pow,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "Less": operator.lt,
}


@derives(" ".join(_BINARY))
def binary(a, b, *, context, broadcast=0, axis=None):
    if broadcast and axis is not None:  # B's shape is the part of A's that starts at `axis`.
        b = b.reshape(b.shape + (1,) * (a.ndim - axis - b.ndim))
    return each(_BINARY[context.operator], a, b)


@derives("Tanh")
def tanh(x):
    return each(math.tanh, x)


@derives("Softsign")
def softsign(x):
    return each(lambda v: v / (1 + abs(v)), x)


@derives("Selu")
def selu(x, *, alpha, gamma):
    return each(lambda v: gamma * v if v > 0 else gamma * (alpha * math.exp(v) - alpha), x)


@derives("Shrink")
def shrink(x, *, bias, lambd):
    exact = Fraction(bias)
    return each(lambda v: v + exact if v < -lambd else v - exact if v > lambd else 0, x)


@derives("Clip", until=10)
def clip(x, *, min=-math.inf, max=math.inf):
    return each(lambda v: max if v > max else min if v < min else v, x)


def log_sum_exp(values):
    top = max(values, default=-math.inf)
    return top + math.log(sum(math.exp(v - top) for v in values)) if values else top


def softmax(values):
    return [math.exp(v - log_sum_exp(values)) for v in values]


_OF_ROWS = {
    "Softmax": softmax,
    "LogSoftmax": lambda row: [v - log_sum_exp(row) for v in row],
    "Hardmax": lambda row: [int(place == row.index(max(row))) for place in range(len(row))],
}


@derives(" ".join(_OF_ROWS), until=12)
def over_coerced_rows(x, *, axis, context):
    rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])).tolist()
    return np.array([*map(_OF_ROWS[context.operator], rows)], object).reshape(x.shape)


_REDUCTIONS = {
    "ReduceSum": sum,
    "ReduceProd": math.prod,
    "ReduceL1": lambda values: sum(map(abs, values)),
    "ReduceSumSquare": lambda values: sum(v * v for v in values),
    "ReduceMean": lambda values: sum(map(Fraction, values)) / len(values),
    "ReduceLogSum": lambda values: math.log(sum(values)) if values else -math.inf,
    "ReduceLogSumExp": log_sum_exp,
}


@derives(" ".join(_REDUCTIONS))
def reduce(x, listed=None, *, keepdims, context, axes=(), noop_with_empty_axes=0):
    axes = [axis % x.ndim for axis in (axes if listed is None else listed)]
    if not axes and not noop_with_empty_axes:
        axes = range(x.ndim)

    def element(*index):
        group = x[(*(slice(None) if axis in axes else place for axis, place in enumerate(index)), ...)]
        result = _REDUCTIONS[context.operator](list(group.flat))
        return _whole(result) if is_integer(context.dtype(0)) else result

    y = build([1 if axis in axes else size for axis, size in enumerate(x.shape)], element)
    return y if keepdims else y.squeeze(tuple(axes))


def _whole(number):
    if round(number) != int(number):
        raise LeftOpen("whether an integer result is rounded to nearest or toward zero")
    return int(number)


def _product(a, b):
    """Of two matrices, or of two equally long stacks of them."""
    return build(
        (*a.shape[:-1], b.shape[-1]),
        lambda *index: sum(a[(*index[:-1], k)] * b[(*index[:-2], k, index[-1])] for k in range(a.shape[-1])),
    )


@derives("Gemm")
def gemm(a, b, c=0, *, alpha, beta, transA, transB, broadcast=1):
    a, b = a.T if transA else a, b.T if transB else b
    product = _product(a, np.broadcast_to(b, a.shape[:-2] + b.shape))
    return each(lambda p, q: Fraction(alpha) * p + Fraction(beta) * q, product, np.asarray(c, object))


def _per_row(parameter):
    return parameter.reshape(-1, 1) if parameter.ndim == 1 else parameter


@derives("MatMulInteger")
def matmul_integer(a, b, a_zero=None, b_zero=None):
    a = a if a_zero is None else a - _per_row(a_zero)
    return _product(a, b if b_zero is None else b - b_zero)


@derives("Einsum")
def einsum(*operands, equation):
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [term.replace("...", "#") for term in left.split(",")]
    extra = max(x.ndim - len(term.replace("#", "")) for x, term in zip(operands, terms, strict=True))
    ellipsis = "0123456789"[:extra]
    terms = [term.replace("#", ellipsis) for term in terms]
    once = sorted(label for label in left if label.isalpha() and left.count(label) == 1)
    kept = right.replace("...", ellipsis) if arrow else ellipsis + "".join(once)
    sizes = {}
    for x, term in zip(operands, terms, strict=True):
        sizes |= {label: max(size, sizes.get(label, 0)) for label, size in zip(term, x.shape, strict=True)}
    summed = [label for label in sizes if label not in kept]

    def term_at(places):
        at = dict(zip([*kept, *summed], places, strict=True))
        return math.prod(
            x[tuple(at[label] % size for label, size in zip(term, x.shape, strict=True))]
            for x, term in zip(operands, terms, strict=True)
        )

    inner = list(np.ndindex(*(sizes[label] for label in summed)))
    return build([sizes[label] for label in kept], lambda *index: sum(term_at(index + rest) for rest in inner))


@derives("Adam")
def adam(rate, count, x, g, v, h, *, alpha, beta, epsilon, norm_coefficient, norm_coefficient_post):
    rate, count = rate.item(), count.item()
    g = norm_coefficient * x + g
    v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
    adjusted = rate * math.sqrt(1 - beta**count) / (1 - alpha**count) if count > 0 else rate
    return (1 - norm_coefficient_post) * (x - adjusted * v / (each(math.sqrt, h) + epsilon)), v, h


_DRAWS = random.Random(0)


@derives("Bernoulli")
def bernoulli(p, *, context, dtype=None, seed=None):
    drawn = each(lambda chance: int(_DRAWS.random() < chance), p)
    return typed(drawn, helper.tensor_dtype_to_np_dtype(dtype) if dtype else context.dtype(0))


@derives("Multinomial")
def multinomial(x, *, dtype, sample_size, seed=None):
    classes = range(x.shape[1])
    drawn = build((len(x), sample_size), lambda n, _: _DRAWS.choices(classes, softmax(list(x[n])))[0])
    return typed(drawn, helper.tensor_dtype_to_np_dtype(dtype))
