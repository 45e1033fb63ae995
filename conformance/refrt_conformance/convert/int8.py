"""Makes int8 models, by driving onnxruntime's static quantizer. It calibrates once for all trials."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from refrt.errors import ProviderError
from refrt.model.source import open_model
from refrt.model.write import to_proto
from refrt.values.arrays import Array, Value
from refrt_conformance.backends.base import import_peer
from refrt_conformance.case import Feeds
from refrt_conformance.convert import guards
from refrt_conformance.convert.guards import Reason
from refrt_conformance.convert.multiplications import PRODUCTS
from refrt_conformance.convert.original import Original
from refrt_conformance.convert.survey import Survey
from refrt_conformance.convert.target import Target
from refrt_conformance.results import one_line

_REMEDY = 'int8 needs its quantizer. Install it with: pip install "refrt[oracle]"'
_FIRST_OPSET_WITH_CHANNEL_SCALES = 13
_GIVE_FLOATS = ["Gemm", "MatMul"]  # onnxruntime has int8 kernels with float results for these, but not for Conv.
_STEPS = 255
_FATAL = 4
_MAX_MESSAGE_LENGTH = 400


class Int8(Target):
    """QuantizeLinear and DequantizeLinear around the nodes, with the ranges that the data sets reach.

    Args:
        folder: For the files that the quantizer writes beside its model.
        tuned: Lose less than the quantizer's defaults do: each channel of a weight gets a scale of its own, and a
            float32 value, such as a matrix product's result, is quantized only for the readers that need it.
    """

    overhead = 6

    def __init__(self, original: Original, folder: Path, tuned: bool) -> None:
        self._ort = import_peer("onnxruntime", _REMEDY)
        self._tools = import_peer("onnxruntime.quantization", _REMEDY)
        registry = import_peer("onnxruntime.quantization.registry", _REMEDY)
        self._operators = sorted({*registry.QLinearOpsRegistry, *registry.QDQRegistry})
        self._original, self._folder, self._tuned = original, folder, tuned
        graph = original.program.graph
        known = [node for node in graph if node.op_type in self._operators and _has_float32(node)]
        readers_of_defaults = {use.node for v in graph.inputs if v.const_value is not None for use in v.uses()}
        worthwhile = guards.on_activations(graph) - readers_of_defaults  # The quantizer would remove such an input.
        self.candidates = [str(node.name) for node in known if node in worthwhile]
        self._excluded = [str(node.name) for node in known if node not in worthwhile]
        self._proto, self._ranges = onnx.ModelProto(), None

    def prepare(self, survey: Survey) -> dict[str, Reason]:
        with self._quietly():
            onnx.save(self._in_a_fit_opset(), path := self._folder / "calibrated.onnx")
            calibrator = self._tools.create_calibrator(path, self._operators, str(self._folder / "augmented.onnx"))
            calibrator.collect_data(_Reader([run.feeds for run in survey.runs]))
            self._ranges = calibrator.compute_data()
            self._proto = self._tools.quant_utils.load_model_with_shape_infer(path)
            unbounded = {name for name, data in self._ranges.items() if not np.isfinite(np.ptp(data.range_value))}
        for name in unbounded:  # The quantizer would refuse them even where it does not use them.
            del self._ranges.data[name]
        graph = self._original.program.graph
        touching = [n for n in graph if any(v is not None and v.name in unbounded for v in (*n.inputs, *n.outputs))]
        return {
            **{str(node.name): Reason.RANGE for node in touching},
            **{str(node.name): Reason.MASK for node in guards.masked(graph, by_infinity=True)},
        }

    def _in_a_fit_opset(self) -> onnx.ModelProto:
        model = self._original.copy()
        proto = to_proto(model)
        if model.opset_imports[""] < _FIRST_OPSET_WITH_CHANNEL_SCALES:
            del proto.graph.value_info[:]  # Some types change with the opset, such as that of Dropout's mask.
            proto = onnx.version_converter.convert_version(proto, _FIRST_OPSET_WITH_CHANNEL_SCALES)
            proto.ir_version = max(proto.ir_version, onnx.helper.find_min_ir_version_for(proto.opset_import, True))
        return proto

    def convert(self, kept: Collection[str]) -> ir.Model:
        if not (narrow := [name for name in self.candidates if name not in kept]):
            return self._original.copy()  # To the quantizer, an empty list means all.
        signed = self._tools.QuantType.QInt8
        with self._quietly():
            quantizer = self._tools.QDQQuantizer(
                copy.deepcopy(self._proto),
                per_channel=self._tuned,
                reduce_range=False,
                weight_qType=signed,
                activation_qType=signed,
                tensors_range=copy.deepcopy(self._ranges),
                nodes_to_quantize=narrow,
                nodes_to_exclude=[],
                op_types_to_quantize=self._operators,
                extra_options={"OpTypesToExcludeOutputQuantization": _GIVE_FLOATS if self._tuned else []},
            )
            quantized = quantizer.quantize_model()
        model = open_model(quantized).build()
        if self._tuned:
            _read_floats(model.graph, self._original.nodes.keys() - narrow)
        return model

    def rounded(self, x: Array, value: ir.Value, node: ir.Node) -> Array:
        is_weight = value.const_value is not None and node.op_type in PRODUCTS
        gives_floats = self._tuned and node.op_type in _GIVE_FLOATS and value.producer() is node
        if gives_floats or (is_weight and x.ndim < 2):  # A bias has 32 bits.
            return x
        if is_weight:
            channels = x.ndim - 1 if node.op_type == "MatMul" else 0
            across = tuple(axis for axis in range(x.ndim) if axis != channels or not self._tuned)
            span = 2 * np.abs(x).max(across, keepdims=True, initial=0)
        else:
            span = x.max(initial=0) - x.min(initial=0)
        step = np.where(span > 0, span / _STEPS, 1)
        return np.asarray(np.rint(x / step) * step, np.float32)

    def is_narrow(self, product: ir.Node, inputs: list[Value]) -> bool:
        makers = list(map(_maker, product.inputs[:2]))
        is_dequantized = all(maker is not None and maker.op_type == "DequantizeLinear" for maker in makers)
        return is_dequantized and product.op_type in self._operators

    def block_list(self, kept: Collection[str]) -> list[str]:
        return [*(name for name in self.candidates if name in kept), *self._excluded]

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        """The quantizer logs to the root logger, which would give the process a handler, and raises what it likes."""
        root, silence = logging.getLogger(), logging.NullHandler()
        root.addHandler(silence)
        self._ort.set_default_logger_severity(_FATAL)
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                yield
        except (MemoryError, OSError):
            raise
        except Exception as error:
            reason = one_line(str(error) or type(error).__name__, _MAX_MESSAGE_LENGTH)
            raise ProviderError(f"onnxruntime cannot quantize the model: {reason}") from error
        finally:
            root.removeHandler(silence)


def _read_floats(graph: ir.Graph, wide: Collection[str]) -> None:
    """Let the wide nodes read values that are computed in float32 as they are.

    The quantizer hands a value's rounded form to all readers once one needs it, such as to a residual connection.
    """
    for node in (node for node in graph.all_nodes() if node.name in wide):
        for position, value in enumerate(node.inputs):
            source = _operand_of("QuantizeLinear", _operand_of("DequantizeLinear", value, wide), wide)
            maker = _maker(source)
            if source is not None and (maker is None or maker.name in wide or maker.op_type in _GIVE_FLOATS):
                node.replace_input_with(position, source)


def _operand_of(operator: str, result: ir.Value | None, wide: Collection[str]) -> ir.Value | None:
    """The first input of the value's maker, if that is such a node and the quantizer has added it."""
    node = _maker(result)
    return node.inputs[0] if node is not None and node.op_type == operator and node.name not in wide else None


def _maker(value: ir.Value | None) -> ir.Node | None:
    return None if value is None else value.producer()


class _Reader:
    """What the quantizer calls a CalibrationDataReader."""

    def __init__(self, data_sets: Sequence[Feeds]) -> None:
        self._rest = iter(data_sets)

    def get_next(self) -> dict[str, Any] | None:
        return next(map(dict, self._rest), None)


def _has_float32(node: ir.Node) -> bool:
    return any(value is not None and value.dtype == ir.DataType.FLOAT for value in node.inputs)
