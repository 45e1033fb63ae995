"""Derivatives of the primitive operators. A rule gives what one output's gradient adds to one input's."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from refrt.errors import UnsupportedError
from refrt.ops.signature import resolve
from refrt.passes.gradient.terms import Builder, GradientTerm

_EVERY = range(2**31)

PIECEWISE_CONSTANT = frozenset(
    {"ArgMax", "ArgMin", "Ceil", "ConstantOfShape", "Equal", "EyeLike", "Floor", "Greater", "GreaterOrEqual", "Hardmax"}
    | {"IsInf", "IsNaN", "Less", "LessOrEqual", "NonZero", "RandomNormalLike", "RandomUniformLike", "Round", "Shape"}
    | {"Sign", "Size"}
)
"""Operators through which no gradient flows."""


@dataclass(frozen=True)
class Site:
    """A node of the forward graph, as terms."""

    b: Builder
    node: ir.Node

    @property
    def opset(self) -> int:
        return self.node.version or self.b.opset

    def has(self, position: int) -> bool:
        return position < len(self.node.inputs) and self.node.inputs[position] is not None

    def input(self, position: int) -> GradientTerm:
        value = self.node.inputs[position]
        assert value is not None
        return GradientTerm(self.b, value)

    @property
    def inputs(self) -> list[GradientTerm | None]:
        return [None if value is None else GradientTerm(self.b, value) for value in self.node.inputs]

    @property
    def x(self) -> GradientTerm:
        return self.input(0)

    def attribute(self, name: str) -> Any:
        """The attribute's value, or its default at the node's opset, or None."""
        if name in self.node.attributes:
            return self.node.attributes[name].value
        declared = resolve("", self.node.op_type, self.opset)[1].attributes.get(name)
        return None if declared is None else declared.default


@dataclass(frozen=True)
class Edge(Site):
    """The way from one output, whose gradient is `g`, back to the input at `position`."""

    position: int
    output: int
    g: GradientTerm

    @property
    def y(self) -> GradientTerm:
        return GradientTerm(self.b, self.node.outputs[self.output])

    @property
    def wrt(self) -> GradientTerm:
        return self.input(self.position)

    def unbroadcast(self, gradient: GradientTerm) -> GradientTerm:
        return self.b.sum_to(gradient, self.wrt.shape)


class _Rule(NamedTuple):
    gradient: Callable[[Edge], Any]
    inputs: Container[int] = (0,)
    """The differentiable ones. The others are shapes, indices and masks."""
    outputs: Container[int] = (0,)


RULES: dict[str, _Rule] = {}
_F = TypeVar("_F", bound=Callable[[Edge], Any])


def _rule(*op_types: str, inputs: Container[int] = (0,), outputs: Container[int] = (0,)) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        RULES.update(dict.fromkeys(op_types, _Rule(function, inputs, outputs)))
        return function

    return register


def _where_positive(e: Edge, otherwise: GradientTerm | float) -> Any:
    return e.b.Where(e.b.Greater(e.x, 0.0), e.g, otherwise)


_ELEMENTWISE: dict[str, Callable[[Edge], Any]] = {
    "Abs": lambda e: e.g * e.b.Sign(e.x),
    "Acos": lambda e: -e.g / e.b.Sqrt(1.0 - e.x * e.x),
    "Asin": lambda e: e.g / e.b.Sqrt(1.0 - e.x * e.x),
    "Atan": lambda e: e.g / (e.x * e.x + 1.0),
    "Cos": lambda e: -e.g * e.b.Sin(e.x),
    "Cosh": lambda e: e.g * e.b.Sinh(e.x),
    "Elu": lambda e: _where_positive(e, e.g * (e.y + e.attribute("alpha"))),
    "Erf": lambda e: e.g * e.b.Exp(-e.x * e.x) * (2 / math.sqrt(math.pi)),
    "Exp": lambda e: e.g * e.y,
    "Identity": lambda e: e.g,
    "LeakyRelu": lambda e: _where_positive(e, e.g * e.attribute("alpha")),
    "Log": lambda e: e.g / e.x,
    "Neg": lambda e: -e.g,
    "Reciprocal": lambda e: -e.g * e.y * e.y,
    "Relu": lambda e: _where_positive(e, 0.0),
    "Sigmoid": lambda e: e.g * e.y * (1.0 - e.y),
    "Sin": lambda e: e.g * e.b.Cos(e.x),
    "Sinh": lambda e: e.g * e.b.Cosh(e.x),
    "Softplus": lambda e: e.g * e.b.Sigmoid(e.x),
    "Sqrt": lambda e: e.g / (e.y + e.y),
    "Tan": lambda e: e.g * (e.y * e.y + 1.0),
    "Tanh": lambda e: e.g * (1.0 - e.y * e.y),
}
RULES.update({op_type: _Rule(function) for op_type, function in _ELEMENTWISE.items()})


@_rule("Add", "Sum", inputs=_EVERY)
def _add(e: Edge) -> GradientTerm:
    return e.unbroadcast(e.g)


@_rule("Sub", inputs=_EVERY)
def _sub(e: Edge) -> GradientTerm:
    return e.unbroadcast(-e.g if e.position else e.g)


@_rule("Mul", inputs=_EVERY)
def _mul(e: Edge) -> GradientTerm:
    return e.unbroadcast(e.g * e.input(1 - e.position))


@_rule("Div", inputs=_EVERY)
def _div(e: Edge) -> GradientTerm:
    return e.unbroadcast((-e.g * e.y if e.position else e.g) / e.input(1))


@_rule("Pow", inputs=_EVERY)
def _pow(e: Edge) -> GradientTerm:
    b, exponent = e.b, e.b.like(e.input(1), e.x)
    # Both guards keep 0 * inf out of the gradient at a base of 0.
    if e.position:
        return b.like(e.unbroadcast(e.g * e.y * b.Log(b.Where(b.Equal(e.x, 0.0), 1.0, e.x))), e.wrt)
    return e.unbroadcast(e.g * exponent * b.Pow(e.x, b.Where(b.Equal(exponent, 0.0), 0.0, exponent - 1.0)))


@_rule("Max", "Min", inputs=_EVERY)
def _extreme(e: Edge) -> GradientTerm:
    """Equal inputs share the gradient."""
    chosen = [e.b.like(e.b.Equal(x, e.y), e.g) for x in e.inputs]
    return e.unbroadcast(e.g * chosen[e.position] / e.b.Sum(*chosen))


@_rule("Where", inputs=(1, 2))
def _where(e: Edge) -> GradientTerm:
    return e.unbroadcast(e.b.Where(e.x, *((e.g, 0.0) if e.position == 1 else (0.0, e.g))))


@_rule("Cast", "CastLike")
def _cast(e: Edge) -> GradientTerm:
    return e.b.like(e.g, e.x)


@_rule("Dropout")
def _dropout(e: Edge) -> Any:
    if not e.has(2):
        return e.g
    # The mask must come from this very node: another would draw other numbers.
    e.node.resize_outputs(2)
    mask = GradientTerm(e.b, e.node.outputs[1])
    mask.value.name = mask.value.name or e.b.fresh_name()
    ratio = e.b.like(e.input(1) if e.has(1) else 0.5, e.g)
    return e.b.Where(e.input(2), e.b.Where(mask, e.g / (1.0 - ratio), 0.0), e.g)


@_rule("MatMul", inputs=_EVERY)
def _matmul(e: Edge) -> GradientTerm:
    b, left, right = e.b, e.x, e.input(1)
    left_is_matrix, right_is_matrix = (b.Where(b.Equal(x.rank, 1), 0, 1) for x in (left, right))
    left = left.reshape(b.join([1], left.shape)[left_is_matrix:])
    right = right.reshape(b.join(right.shape, b.term([1])[right_is_matrix:]))
    batch = e.g.shape[: e.g.rank - left_is_matrix - right_is_matrix]
    g = e.g.reshape(b.join(batch, left.shape[-2:-1], right.shape[-1:]))
    gradient, operand = (_transposed(left) @ g, right) if e.position else (g @ _transposed(right), left)
    return b.sum_to(gradient, operand.shape).reshape(e.wrt.shape)


def _transposed(x: GradientTerm) -> Any:
    """With the last two axes swapped."""
    b, shape = x.builder, x.shape
    stack = b.Transpose(x.reshape(b.join([-1], shape[-2:])), perm=[0, 2, 1])
    return stack.reshape(b.join(shape[:-2], shape[-1:], shape[-2:-1]))


@_rule("Softmax", "LogSoftmax")
def _softmax(e: Edge) -> Any:
    b, axis, g, y = e.b, e.attribute("axis"), e.g, e.y
    if e.opset < 13:
        g, y, axis = b.Flatten(g, axis=axis), b.Flatten(y, axis=axis), 1
    if e.node.op_type == "Softmax":
        return (y * (g - b.with_axes("ReduceSum", g * y, [axis]))).reshape(e.x.shape)
    return (g - b.Exp(y) * b.with_axes("ReduceSum", g, [axis])).reshape(e.x.shape)


def _with_reduced_axes(e: Edge, reduced: GradientTerm) -> GradientTerm:
    """`reduced`, shaped so that it broadcasts against the reduction's input."""
    axes = e.input(1) if e.has(1) else e.attribute("axes")
    return reduced if e.attribute("keepdims") == 1 or not axes else e.b.with_axes("Unsqueeze", reduced, axes)


@_rule("ReduceSum")
def _reduce_sum(e: Edge) -> Any:
    return e.b.Expand(_with_reduced_axes(e, e.g), e.x.shape)


@_rule("ReduceMean", "GlobalAveragePool")
def _reduce_mean(e: Edge) -> Any:
    return _reduce_sum(e) / e.b.like(e.x.size / e.y.size, e.g)


@_rule("ReduceMax", "ReduceMin", "GlobalMaxPool")
def _reduce_extreme(e: Edge) -> Any:
    y = _with_reduced_axes(e, e.y)
    chosen = e.b.like(e.b.Equal(e.x, y), e.g)
    return _with_reduced_axes(e, e.g) * chosen / e.b.sum_to(chosen, y.shape)


@_rule("ReduceProd")
def _reduce_prod(e: Edge) -> Any:
    """The product of the other elements, which a plain y / x would miss where x is 0."""
    b, is_zero = e.b, e.b.Equal(e.x, 0.0)
    factors, zeros = b.Where(is_zero, 1.0, e.x), b.like(is_zero, e.x)
    product = _with_reduced_axes(e, b.repeat(e.node, [factors, *e.inputs[1:]])[0])
    no_other_zero = b.Equal(b.sum_to(zeros, product.shape), zeros)
    return b.Where(no_other_zero, _with_reduced_axes(e, e.g) * product / factors, 0.0)


_REDUCTION_SLOPES: dict[str, Callable[[Builder, GradientTerm, GradientTerm], Any]] = {
    "ReduceL1": lambda b, x, y: b.Sign(x),
    "ReduceL2": lambda b, x, y: x / b.Where(b.Equal(y, 0.0), 1.0, y),
    "ReduceLogSum": lambda b, x, y: b.Expand(b.Exp(-y), x.shape),
    "ReduceLogSumExp": lambda b, x, y: b.Exp(x - y),
    "ReduceSumSquare": lambda b, x, y: x + x,
}


@_rule(*_REDUCTION_SLOPES)
def _reduce_through(e: Edge) -> Any:
    return _with_reduced_axes(e, e.g) * _REDUCTION_SLOPES[e.node.op_type](e.b, e.x, _with_reduced_axes(e, e.y))


@_rule("CumSum")
def _cumsum(e: Edge) -> Any:
    return e.b.CumSum(e.g, e.input(1), exclusive=e.attribute("exclusive"), reverse=1 - e.attribute("reverse"))


@_rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(e: Edge) -> GradientTerm:
    return e.g.reshape(e.x.shape)


@_rule("Expand")
def _expand(e: Edge) -> GradientTerm:
    return e.unbroadcast(e.g)


@_rule("Transpose")
def _transpose(e: Edge) -> Any:
    perm = e.attribute("perm")
    return e.b.Transpose(e.g, perm=sorted(range(len(perm)), key=perm.__getitem__) if perm else None)


@_rule("Concat", inputs=_EVERY)
def _concat(e: Edge) -> Any:
    axis = [e.attribute("axis")]
    *before, own = (e.b.Gather(e.input(i).shape, axis) for i in range(e.position + 1))
    start = sum(before, e.b.term([0]))
    return e.b.Slice(e.g, start, start + own, axis)


def _sources(e: Edge) -> GradientTerm:
    """For an operator that only moves data: where each element of the output was, from 1, or 0 if it is padding."""
    numbers = e.b.Range(1, e.x.size + 1, 1).reshape(e.x.shape)
    others = e.inputs[1:]
    if e.node.op_type == "Pad" and e.has(2):
        others[1] = None
    return e.b.repeat(e.node, [numbers, *others])[e.output]


@_rule("DepthToSpace", "Gather", "GatherElements", "GatherND", "Slice", "SpaceToDepth", "Tile", "Trilu")
@_rule("Split", outputs=_EVERY)
def _moved(e: Edge) -> GradientTerm:
    return e.b.scatter_sum(e.g, _sources(e), e.x.size + 1)[1:].reshape(e.x.shape)


@_rule("Pad", inputs=(0, 2))
def _pad(e: Edge) -> GradientTerm:
    return e.unbroadcast(e.b.Where(e.b.Equal(_sources(e), 0), e.g, 0.0)) if e.position else _moved(e)


@_rule("ScatterElements", inputs=(0, 2))
def _scatter_elements(e: Edge) -> Any:
    axis, reduction = e.attribute("axis"), e.attribute("reduction") or "none"
    if reduction not in ("none", "add"):
        raise UnsupportedError("only its reductions none and add have a derivative here.")
    if e.position:
        return e.b.GatherElements(e.g, e.input(1), axis=axis)
    return e.g if reduction == "add" else e.b.ScatterElements(e.g, e.input(1), e.b.filled(0.0, e.input(2)), axis=axis)


@_rule("MaxPool")
def _max_pool(e: Edge) -> GradientTerm:
    sources = e.b.node("MaxPool", [e.x], {**e.node.attributes, "storage_order": 0}, 2)[1]
    return e.b.scatter_sum(e.g, sources, e.x.size).reshape(e.x.shape)


@_rule("Conv", "ConvTranspose", inputs=_EVERY)
def _conv(e: Edge) -> Any:
    b, w = e.b, e.input(1)
    if e.position == 2:
        return b.sum_to(e.g, b.join(e.wrt.shape, b.ones(e.g.rank - 2))).reshape(e.wrt.shape)
    window = _Window(e)
    if e.node.op_type == "Conv":
        return window.weight_gradient(e.x, w, e.g) if e.position else window.input_gradient(e.x, w, e.g)
    if e.attribute("output_shape") or e.attribute("auto_pad").startswith("SAME"):
        raise UnsupportedError("it has a derivative here only with explicit pads.")
    # ConvTranspose is Conv's adjoint, so its output's gradient plays the part of Conv's input.
    if e.position:
        return window.weight_gradient(e.g, w, e.x)
    whole = b.Conv(e.g, w, pads=window.pads, **window.attributes)
    return b.Slice(whole, [0] * (window.rank + 2), e.x.shape)


class _Window:
    """The geometry of a convolution from `x`, by `w`, to an output whose gradient is `g`."""

    def __init__(self, site: Site) -> None:
        self._b, self._auto_pad, self.rank = site.b, site.attribute("auto_pad"), _spatial_rank(site)
        self._strides = list(site.attribute("strides") or [1] * self.rank)
        self._dilations = list(site.attribute("dilations") or [1] * self.rank)
        self._group = site.attribute("group")
        self._axes = list(range(2, 2 + self.rank))
        self.pads = list(site.attribute("pads") or [0] * 2 * self.rank)
        self.attributes = {"strides": self._strides, "dilations": self._dilations, "group": self._group}

    def _padding(self, x: GradientTerm, w: GradientTerm, g: GradientTerm) -> tuple[GradientTerm, GradientTerm]:
        b = self._b
        if not self._auto_pad.startswith("SAME"):
            return b.term(self.pads[: self.rank]), b.term(self.pads[self.rank :])
        total = (g.shape[2:] - 1) * self._strides + (w.shape[2:] - 1) * self._dilations + 1 - x.shape[2:]
        total = b.Where(b.Less(total, 0), 0, total)
        less, more = total / 2, total - total / 2
        return (less, more) if self._auto_pad == "SAME_UPPER" else (more, less)

    def input_gradient(self, x: GradientTerm, w: GradientTerm, g: GradientTerm) -> Any:
        b, (before, _) = self._b, self._padding(x, w, g)
        # The last windows may stop up to a stride short of the input's end.
        whole = b.Pad(b.ConvTranspose(g, w, **self.attributes), [0] * (self.rank + 4) + self._strides)
        return b.Slice(whole, before, before + x.shape[2:], self._axes)

    def weight_gradient(self, x: GradientTerm, w: GradientTerm, g: GradientTerm) -> Any:
        """A convolution of the input by the gradient, in which batch and channels swap roles."""
        b, (before, after) = self._b, self._padding(x, w, g)
        padded = b.Pad(x, b.join([0, 0], before, [0, 0], after))
        sizes, swap = padded.shape[2:], [1, 0, *self._axes]
        grouped = padded.reshape(b.join(x.shape[:1], [self._group], w.shape[1:2], sizes))
        images = b.Transpose(grouped, perm=[2, 1, 0, *(axis + 1 for axis in self._axes)])
        images = images.reshape(b.join(w.shape[1:2], [-1], sizes))
        filters = b.Transpose(g, perm=swap)
        whole = b.Conv(images, filters, strides=self._dilations, dilations=self._strides, group=self._group)
        return b.Slice(b.Transpose(whole, perm=swap), [0] * self.rank, w.shape[2:], self._axes)


def _spatial_rank(site: Site) -> int:
    for name, per_axis in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("pads", 2)):
        if values := site.attribute(name):
            return len(values) // per_axis
    for value in (site.input(1).value, site.x.value):
        shape = value.shape if value.const_value is None else value.const_value.shape
        if shape is not None:
            return len(shape) - 2
    raise UnsupportedError('the number of its spatial axes is not known.\nSet its attribute "kernel_shape".')
