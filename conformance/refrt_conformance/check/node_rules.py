"""Where a node relies on more than the spec gives its operator. docs/semantics.md lists what refrt takes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import defs

from refrt.errors import quoted
from refrt.model import graphs
from refrt.ops.kernel import Kernel
from refrt.ops.registry import LATEST_OPSETS
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.check.findings import Finding, Kind, Severity


def _table(text: str) -> dict[str, list[str]]:
    """From rows of the form "Operator Operator: input input", which end in semicolons."""
    rows = [row.split(":") for row in text.split(";")]
    return {name: inputs.split() for names, inputs in rows for name in names.split()}


_SCALARS = _table(
    """Adagrad Adam Momentum: R T; BlackmanWindow HammingWindow HannWindow: size; Clip: min max; CumProd CumSum: axis;
    ConvInteger: x_zero_point; DFT: dft_length axis; Dropout: ratio training_mode; Pad: constant_value;
    MelWeightMatrix: num_mel_bins dft_length sample_rate lower_edge_hertz upper_edge_hertz; Range: start limit delta;
    NonMaxSuppression: max_output_boxes_per_class iou_threshold score_threshold; Loop: M cond; Trilu: k; Unpack: count;
    QLinearConv: x_scale x_zero_point y_scale y_zero_point; SequenceAt SequenceErase SequenceInsert: position;
    STFT: frame_step frame_length"""
)
_LISTS = _table(
    """AffineGrid: size; CenterCropPad Expand Reshape: shape; Col2Im: image_shape block_shape; Compress: condition;
    ConstantOfShape: input; MaxUnpool: output_shape; Pad: pads axes; Resize Upsample: roi scales sizes;
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
    Squeeze Unsqueeze: axes; Slice: starts ends axes steps; Split: split; Tile: repeats; TopK: K"""
)
_EITHER = _table("OneHot: depth; SplitToSequence: split")
_LISTS_OF_ONE_ARE_USUAL = frozenset({"Loop", "NonMaxSuppression", "QLinearConv", "SequenceInsert"})
"""onnx's own tests and the exporters write their scalars with shape [1]."""
_EVER_FROM_THE_BACK = frozenset({"Gather", "LpNormalization", "OneHot", "Scatter", "TopK"})
_AXIS_ATTRIBUTES = ("axis", "axes", "scan_input_axes", "scan_output_axes")
_NEVER = 1 << 31
_CHOICES: dict[tuple[str, str], dict[str, range]] = {
    ("GridSample", "mode"): {
        **dict.fromkeys(("bilinear", "bicubic"), range(16, 20)),
        **dict.fromkeys(("linear", "cubic"), range(20, _NEVER)),
    },
    ("Pad", "mode"): {"wrap": range(19, _NEVER)},
    ("Resize", "mode"): {"bilinear": range(0), "cubic": range(11, _NEVER)},
    ("Resize", "coordinate_transformation_mode"): {
        "tf_half_pixel_for_nn": range(11, 13),
        "half_pixel_symmetric": range(19, _NEVER),
    },
    ("Upsample", "mode"): {"bilinear": range(1, 7), "linear": range(7, _NEVER), "cubic": range(0)},
    **{
        (name, "reduction"): {"max": range(18, _NEVER), "min": range(18, _NEVER), "mean": range(29, _NEVER)}
        for name in ("ScatterElements", "ScatterND")
    },
}
"""The values of attributes that only some versions have, with those versions."""
SUCCESSORS = {
    "Affine": "Mul and Add",
    "ConstantFill": "ConstantOfShape",
    "Crop": "Slice",
    "DynamicSlice": "Slice",
    "GivenTensorFill": "Constant",
    "ImageScaler": "Mul and Add",
    "ParametricSoftplus": "Mul and Softplus",
    "Scale": "Mul",
    "ScaledTanh": "Mul and Tanh",
    "Scatter": "ScatterElements",
    "Upsample": "Resize",
    **dict.fromkeys(("TreeEnsembleClassifier", "TreeEnsembleRegressor"), "TreeEnsemble"),
}


class _Breach(NamedTuple):
    deed: str
    remedy: str
    severity: Severity = Severity.ERROR


@dataclass(frozen=True)
class _Inspected:
    node: ir.Node
    kernel: Kernel
    inputs: dict[str, Array]
    """The tensors that are known, by the names that the schema gives them."""
    values: Sequence[Value]

    @property
    def name(self) -> str:
        return self.node.op_type

    @property
    def version(self) -> int:
        return self.kernel.signature.version

    def attribute(self, name: str) -> Any:
        return self.kernel.attributes.get(name)


def breaches(node: ir.Node, kernel: Kernel, inputs: Sequence[Value]) -> Iterator[Finding]:
    """`inputs` has None for what is omitted or not known."""
    if node.domain not in LATEST_OPSETS:
        return
    named = {kernel.signature.input(i).name: x for i, x in enumerate(inputs) if isinstance(x, np.ndarray)}
    call = _Inspected(node, kernel, named, inputs)
    rules = (_opset, _negative_axis, _choices, _ranks, _OWN_RULES.get(node.op_type))
    for rule in filter(None, rules if kernel.signature.standard else rules[:1]):
        for breach in rule(call):
            yield Finding.at(node, breach.severity, Kind.SPEC, breach.deed, breach.remedy)


def _opset(call: _Inspected) -> Iterator[_Breach]:
    history, opset = _history(call.node.domain, call.name), call.node.version or 1
    current = [is_deprecated for version, is_deprecated in history if version <= opset]
    later = next((version for version, is_deprecated in history if version > opset and not is_deprecated), None)
    replace = f"Write it with {SUCCESSORS.get(call.name, 'standard operators')}."
    remedy = replace if later is None else f"Export the model for opset {later} or later."
    if not history and call.name in SUCCESSORS:
        yield _Breach("has an experimental operator, which the standard has dropped", remedy)
    elif history and not current:
        yield _Breach(f"has an operator that the standard has only from opset {history[0][0]}", remedy)
    elif history and current[-1]:
        yield _Breach("has an operator that its opset deprecates", remedy)


@functools.cache
def _history(domain: str, name: str) -> list[tuple[int, bool]]:
    """Each version of an operator, and whether it is deprecated."""
    return sorted((s.since_version, s.deprecated) for s in _schemas() if (s.domain, s.name) == (domain, name))


_schemas = functools.cache(defs.get_all_schemas_with_history)


def _negative_axis(call: _Inspected) -> Iterator[_Breach]:
    if not call.node.domain and (call.node.version or 1) < 11 and call.name not in _EVER_FROM_THE_BACK:
        given = [call.attribute(name) for name in _AXIS_ATTRIBUTES] + [call.inputs.get("axes")]
        if negative := [axis for axes in given if axes is not None for axis in np.ravel(axes) if axis < 0]:
            remedy = "Count the axis from the front, or export the model for opset 11 or later."
            yield _Breach(f"has the axis {negative[0]}, but axes can be negative only from opset 11", remedy)


def _choices(call: _Inspected) -> Iterator[_Breach]:
    for name in call.node.attributes:
        versions = _CHOICES.get((call.name, name))
        if versions and call.version not in (allowed := versions.get(call.attribute(name), [call.version])):
            remedy = "Choose a value that its opset lists" + (
                f", or export for opset {allowed[0]}." if allowed else "."
            )
            yield _Breach(f"has the {name} {quoted(call.attribute(name))}, which its opset does not list", remedy)


def _ranks(call: _Inspected) -> Iterator[_Breach]:
    for name, x in call.inputs.items():
        given = f"has an input {quoted(name)} of shape {list(x.shape)}"
        if not x.size and name in (*_SCALARS.get(call.name, ()), "split"):
            yield _Breach(f"has an empty tensor for its input {quoted(name)}", "Omit the input instead.")
        elif not x.size and call.name == "Resize" and name in ("roi", "scales", "sizes"):
            if call.version >= 13 or name == "sizes":  # Opset 11 asks for empty ones, and converters leave them.
                severity = Severity.ERROR if name == "sizes" else Severity.WARNING
                yield _Breach(f"has an empty tensor for its input {quoted(name)}", "Omit the input instead.", severity)
        elif name in _SCALARS.get(call.name, ()) and x.ndim > (call.name in _LISTS_OF_ONE_ARE_USUAL):
            yield _Breach(f"{given}, which must be a scalar", "Give it the shape [], as with a Squeeze.")
        elif (name in _LISTS.get(call.name, ()) and x.ndim != 1) or (name in _EITHER.get(call.name, ()) and x.ndim > 1):
            yield _Breach(f"{given}, which must have rank 1", "Give it the shape [n], as with a Reshape to [-1].")


def _concat(call: _Inspected) -> Iterator[_Breach]:
    axis = 1 if call.attribute("axis") is None else call.attribute("axis")
    shapes = [list(x.shape) for x in call.values if x is not None and -x.ndim <= axis < x.ndim]
    if not all(shape[axis] for shape in shapes) and len({tuple(np.delete(shape, axis)) for shape in shapes}) > 1:
        remedy = "Give the empty input the same sizes as the others on those axes."
        yield _Breach(f"joins an empty input whose other sizes differ, in {' and '.join(map(str, shapes))}", remedy)


def _grid_sample(call: _Inspected) -> Iterator[_Breach]:
    if call.version < 20 and (ranks := {x.ndim for x in call.inputs.values()} - {4}):
        remedy = 'Export the model for opset 20 or later, where the modes are "linear" and "cubic".'
        yield _Breach(f"samples a tensor of rank {min(ranks)}, but takes only rank 4 before opset 20", remedy)


def _loop(call: _Inspected) -> Iterator[_Breach]:
    """The spec's text calls them scalars, and its schema allows a list of one."""
    roles = ("iteration number", "condition")
    for role, value in zip(roles, graphs.subgraphs(call.node)["body"].inputs, strict=False):
        if value.shape is not None and len(value.shape):
            deed = f"has a body that declares its {role} {quoted(value.name)} with rank {len(value.shape)}"
            yield _Breach(deed, "Declare it as a scalar.")


def _mean_variance(call: _Inspected) -> Iterator[_Breach]:
    if "X" in call.inputs and "axes" not in call.node.attributes and (rank := call.inputs["X"].ndim) < 4:
        yield _Breach(f"has the default axes 0, 2 and 3, but its input has rank {rank}", 'Set its attribute "axes".')


def _mod(call: _Inspected) -> Iterator[_Breach]:
    if call.version < 28 and not call.attribute("fmod") and any(x.dtype in dtypes.FLOATS for x in call.inputs.values()):
        remedy = "Export the model for opset 28 or later, or write it as a - b * Floor(a / b)."
        yield _Breach("takes floats with fmod=0, which is allowed only from opset 28", remedy)


def _quantization(call: _Inspected) -> Iterator[_Breach]:
    parameters = {name: x for name, x in call.inputs.items() if name != "x" and x.ndim}
    if call.version < 13 and any(x.size != 1 for x in parameters.values()):
        remedy = "Export the model for opset 13 or later."
        yield _Breach("has a scale for each channel, which is allowed only from opset 13", remedy)
    elif "x" in call.inputs and not call.attribute("block_size"):
        shape, axis = call.inputs["x"].shape, call.attribute("axis")
        is_per_axis = axis is not None and -len(shape) <= axis < len(shape) and shape[axis] == 1
        if not is_per_axis and (lone := [name for name, x in parameters.items() if x.size == 1]):
            deed = f"has an input {quoted(lone[0])} of shape [1], which must be a scalar for a whole tensor"
            yield _Breach(
                deed, "Give it the shape []. Quantizers write this, and most runtimes take it.", Severity.NOTE
            )


def _reduce(call: _Inspected) -> Iterator[_Breach]:
    axes = call.inputs.get("axes", call.attribute("axes"))
    if "data" in call.inputs and not call.inputs["data"].ndim and axes is not None and np.size(axes):
        yield _Breach("names an axis of a scalar, which has none", "Omit the axes.")


def _roi_align(call: _Inspected) -> Iterator[_Breach]:
    if not call.attribute("mode").islower():
        yield _Breach(f"has the mode {quoted(call.attribute('mode'))}, in capitals", 'Write "avg" or "max".')


def _split(call: _Inspected) -> Iterator[_Breach]:
    if call.version >= 18 and len(call.node.inputs) < 2 and call.attribute("num_outputs") is None:
        remedy = f'Set its attribute "num_outputs" to {len(call.node.outputs)}.'
        yield _Breach('has neither "split" nor "num_outputs", but needs one from opset 18', remedy)


def _stft(call: _Inspected) -> Iterator[_Breach]:
    if "signal" in call.inputs and call.inputs["signal"].ndim == 2:
        yield _Breach("has a signal of rank 2, which must have rank 3", "Unsqueeze it to [batch, length, 1].")


_OWN_RULES: dict[str, Callable[[_Inspected], Iterator[_Breach]]] = {
    "Concat": _concat,
    "GridSample": _grid_sample,
    "Loop": _loop,
    "MeanVarianceNormalization": _mean_variance,
    "Mod": _mod,
    "RoiAlign": _roi_align,
    "Split": _split,
    "STFT": _stft,
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantization),
    **{name: _reduce for name in _LISTS if name.startswith("Reduce")},
}
