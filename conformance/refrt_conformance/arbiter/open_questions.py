"""Recognises the nodes whose result the spec does not settle on the inputs at hand."""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.ops.cast import finite_range
from refrt.ops.kernel import Kernel
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.comparison import widened
from refrt_conformance.randomness import RANDOM_OPERATORS


class Openness(enum.Enum):
    RANDOM = enum.auto()
    UNDEFINED = enum.auto()
    """Any result is allowed, even between two providers of one runtime."""
    UNORDERED = enum.auto()
    """A runtime may treat it one way in a node's own kernel, and another way in a fusion."""
    CHOICE = enum.auto()
    """A runtime chooses one reading, which shows when the node runs alone."""


@dataclass(frozen=True)
class Question:
    openness: Openness
    text: str
    leeway: Array | None = field(default=None, compare=False)
    """How far each element of the first result may move for it. None if the whole result is open."""
    permutes: bool = False
    """Whether the order of the results is open."""


@dataclass(frozen=True)
class _Asked:
    name: str
    version: int
    attributes: Mapping[str, Any]
    inputs: list[Value]
    results: list[Value]
    kernel: Kernel

    def input(self, position: int) -> Value:
        return self.inputs[position] if position < len(self.inputs) else None


def question(node: ir.Node, kernel: Kernel, inputs: list[Value], results: list[Value]) -> Question | None:
    if node.domain:
        return None
    call = _Asked(node.op_type, kernel.signature.version, kernel.attributes, inputs, results, kernel)
    return next(filter(None, (rule(call) for names, rule in _RULES if call.name in names)), None)


def _choice(applies: object, text: str, leeway: Array | None = None) -> Question | None:
    return Question(Openness.CHOICE, text, leeway) if applies else None


def _only(elements: Array) -> Array:
    """The leeway that leaves these elements open, and no others."""
    return np.where(elements, np.inf, 0.0)


def _floats(x: Value) -> Array:
    return widened(x) if isinstance(x, np.ndarray) and x.dtype in dtypes.FLOATS else np.empty(0)


def _random(call: _Asked) -> Question | None:
    if call.name == "Dropout":
        mode = call.input(2)
        is_training = not call.attributes["is_test"] if call.version <= 6 else mode is not None and mode.any()
        if not is_training:
            return None
    return Question(Openness.RANDOM, "its values are random")


def _nan_order(call: _Asked) -> Question | None:
    if not any(np.isnan(_floats(x)).any() for x in call.inputs):
        return None
    return Question(Openness.UNORDERED, "how NaN compares with numbers", _reach_of_nan(call))


def _reach_of_nan(call: _Asked) -> Array | None:
    """The elements that change when NaN becomes the least or the greatest number."""
    if len(call.results) > 1 or call.name in ("TopK", "Unique"):
        return None
    reached = np.zeros(call.results[0].shape, bool)
    for end in (-np.inf, np.inf):
        ordered = [np.where(x != x, x.dtype.type(end), x) if _floats(x).size else x for x in call.inputs]
        reached |= call.kernel(*ordered)[0] != call.results[0]
    return _only(reached)


def _cast(call: _Asked) -> Question | None:
    x, target = _floats(call.inputs[0]), call.results[0].dtype
    if x.size and target in dtypes.INTEGERS:
        low, high = finite_range(target)
        fits, is_fraction = (x > low - 1) & (x < high + 1), x != np.trunc(x)
        leeway = _only(~fits) + is_fraction
        if not fits.all():
            return Question(Openness.UNDEFINED, "a float that is out of range for its integer type", leeway)
        return _choice(is_fraction.any(), "the direction in which a float is rounded to an integer", leeway)
    if "fnuz" in target.name:
        return _choice(np.isinf(x).any(), "what infinity saturates to in a float8 type without one", _only(np.isinf(x)))
    return _choice(x.size and target == dtypes.STRING, "the format of a float as a string")


def _quantize(call: _Asked) -> Question | None:
    x = _floats(call.inputs[0])
    if call.results[0].dtype in dtypes.INTEGERS and (
        np.isnan(x).any() or (call.name.startswith("Dynamic") and not (np.isfinite(x).all() and x.any()))
    ):
        leeway = None if call.name.startswith("Dynamic") else _only(np.isnan(x))
        return Question(Openness.UNDEFINED, "quantizing NaN, or without a finite, positive scale", leeway)
    return None


def _divide(call: _Asked) -> Question | None:
    if call.inputs[1].dtype in dtypes.INTEGERS and not call.inputs[1].all():
        return Question(Openness.UNDEFINED, "an integer divided by zero")
    return None


def _empty_mean(call: _Asked) -> Question | None:
    if call.results[0].size and not call.inputs[0].size:
        return Question(Openness.UNDEFINED, "the mean of no elements")
    return None


def _clip(call: _Asked) -> Question | None:
    unbounded = call.version < 11 or call.input(1) is None or call.input(2) is None
    infinite = np.isinf(_floats(call.inputs[0]))
    return _choice(unbounded and infinite.any(), "whether an omitted bound clips infinity", _only(infinite))


def _resize(call: _Asked) -> Question | None:
    x, scales = call.inputs[0], call.input(1 if call.version < 11 else 2)
    scales = np.asarray(call.attributes.get("scales", ()) if scales is None else scales, np.float64)
    nearest = call.attributes.get("mode") == "nearest"
    if call.version < 11:
        is_open, text = not nearest or (scales % 1).any(), "how coordinates map before opset 11"
    else:
        sizes = [x.shape[axis] for axis in call.attributes.get("axes") or range(x.ndim)]
        is_open = scales.size and (scales * sizes % 1).any()
        text = "whether coordinates use the given scale or the ratio of the sizes"
    if is_open:
        return Question(Openness.CHOICE, text, _among_neighbours(x, call.results[0]))
    is_rounded = x.dtype in dtypes.INTEGERS and not nearest
    return _choice(is_rounded, "how interpolated integers are rounded", np.ones(call.results[0].shape))


def _among_neighbours(x: Array, y: Array) -> Array | None:
    """Under any reading, an element of a resized tensor comes from near its own place in the input."""
    if x.dtype.kind not in "fiu" or not (x.size and y.size):
        return None
    from scipy import ndimage

    sizes, values = list(zip(x.shape, y.shape, strict=True)), np.nan_to_num(widened(x), nan=np.inf)
    window = [1 if old == new else 2 * math.ceil(old / new) + 5 for old, new in sizes]
    spread = ndimage.maximum_filter(values, window) - ndimage.minimum_filter(values, window)
    nearby = spread[np.ix_(*(np.arange(new) * old // new for old, new in sizes))]
    return np.asarray(np.nan_to_num(1.5 * nearby, nan=np.inf) + (x.dtype.kind != "f"))


def _pool(call: _Asked) -> Question | None:
    given, sizes, y = call.attributes, call.inputs[0].shape[2:], call.results[0]
    rank, ceil = len(sizes), given.get("ceil_mode")
    if given["auto_pad"].startswith("SAME"):
        return None
    pads = given.get("pads") or (0,) * 2 * rank
    dilations, strides = (given.get(name) or (1,) * rank for name in ("dilations", "strides"))
    spans = [(k - 1) * d + 1 for k, d in zip(given["kernel_shape"], dilations, strict=True)]
    rooms = [size + pads[i] + pads[rank + i] - span for i, (span, size) in enumerate(zip(spans, sizes, strict=True))]
    overhangs = np.zeros(y.shape, bool)
    for axis, (room, stride) in enumerate(zip(rooms, strides, strict=True), 2):
        np.moveaxis(overhangs, axis, 0)[max(room // stride + 1, 0) :] = True
    is_partial = any(room % stride for room, stride in zip(rooms, strides, strict=True))
    counts_overhang = given.get("count_include_pad") and overhangs.any()
    return (
        _choice(ceil and given["auto_pad"] == "VALID" and is_partial, "VALID padding with ceil_mode")
        or _choice(min(rooms) < 0, "a kernel that is longer than its input")
        or _choice(counts_overhang, "whether a window's overhang counts as padding", _only(overhangs))
    )


def _top_k(call: _Asked) -> Question | None:
    if call.attributes.get("sorted", 1):
        return None
    return Question(Openness.UNORDERED, "the order of unsorted results", np.zeros(()), permutes=True)


def _split(call: _Asked) -> Question | None:
    parts, size = call.attributes.get("num_outputs"), call.inputs[0].shape[call.attributes["axis"] or 0]
    return _choice(parts and math.ceil(size / parts) * (parts - 1) >= size, "how to split when the last part is empty")


def _recurrent(call: _Asked) -> Question | None:
    lengths, layout = call.input(4), call.attributes.get("layout", 0)
    if call.name == "LSTM" and call.attributes.get("clip"):
        return Question(Openness.CHOICE, "whether clip applies to the cell")
    steps = call.inputs[0].shape[layout]
    if lengths is None or (lengths >= steps).all():
        return None
    past = np.arange(steps)[:, None] >= lengths
    leeway = _only(
        np.broadcast_to(past.T[..., None, None] if layout else past[:, None, :, None], call.results[0].shape)
    )
    return Question(Openness.CHOICE, "the outputs past the end of a sequence", leeway if lengths.all() else None)


def _loop(call: _Asked) -> Question | None:
    scanned = call.results[max(len(call.inputs) - 2, 0) :]
    return _choice(any(not len(y) for y in scanned), "the shape of scan outputs after no iteration")


_ORDERING = """ArgMax ArgMin Clip GlobalMaxPool HardSigmoid HardSwish Hardmax Max MaxPool Min ReduceMax ReduceMin Relu
    Shrink Sign ThresholdedRelu TopK Unique"""
_RULES: tuple[tuple[frozenset[str], Callable[[_Asked], Question | None]], ...] = (
    (RANDOM_OPERATORS | {"Dropout"}, _random),
    (frozenset(_ORDERING.split()), _nan_order),
    (frozenset({"TopK"}), _top_k),
    (frozenset({"Cast", "CastLike"}), _cast),
    (frozenset({"QuantizeLinear", "DynamicQuantizeLinear"}), _quantize),
    (frozenset({"Div", "Mod"}), _divide),
    (frozenset({"ReduceMean"}), _empty_mean),
    (frozenset({"Clip"}), _clip),
    (frozenset({"Resize", "Upsample"}), _resize),
    (frozenset({"AveragePool", "LpPool", "MaxPool"}), _pool),
    (frozenset({"Split"}), _split),
    (frozenset({"GRU", "LSTM", "RNN"}), _recurrent),
    (frozenset({"Loop"}), _loop),
)
