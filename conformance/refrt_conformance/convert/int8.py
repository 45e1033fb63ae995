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
from refrt_conformance.convert.original import Original
from refrt_conformance.convert.survey import Survey, magnitude
from refrt_conformance.convert.target import Target
from refrt_conformance.results import one_line

_REMEDY = 'int8 needs its quantizer. Install it with: pip install "refrt[oracle]"'
_FIRST_OPSET_WITH_CHANNEL_SCALES = 13
_STEPS = 255
_FATAL = 4
_MAX_MESSAGE_LENGTH = 400


class Int8(Target):
    """QuantizeLinear and DequantizeLinear around the nodes, with the ranges that the data sets reach.

    Args:
        folder: For the files that the quantizer writes beside its model.
        per_channel: Give each channel of a weight a scale of its own, which the quantizer does only on request.
    """

    overhead = 6

    def __init__(self, original: Original, folder: Path, per_channel: bool) -> None:
        self._ort = import_peer("onnxruntime", _REMEDY)
        self._tools = import_peer("onnxruntime.quantization", _REMEDY)
        registry = import_peer("onnxruntime.quantization.registry", _REMEDY)
        self._operators = sorted({*registry.QLinearOpsRegistry, *registry.QDQRegistry})
        self._original, self._folder, self._per_channel = original, folder, per_channel
        graph = original.program.graph
        known = [node for node in graph if node.op_type in self._operators and _has_float32(node)]
        readers_of_defaults = {use.node for v in graph.inputs if v.const_value is not None for use in v.uses()}
        worthwhile = guards.on_activations(graph) - readers_of_defaults  # The quantizer would remove such an input.
        self.candidates = [str(node.name) for node in known if node in worthwhile]
        self._excluded = [str(node.name) for node in known if node not in worthwhile]
        self._proto, self._ranges = onnx.ModelProto(), None

    def prepare(self, survey: Survey) -> dict[str, Reason]:
        with self._quietly():
            proto = to_proto(self._original.copy())
            if self._per_channel and self._original.program.model.opset_imports[""] < _FIRST_OPSET_WITH_CHANNEL_SCALES:
                proto = onnx.version_converter.convert_version(proto, _FIRST_OPSET_WITH_CHANNEL_SCALES)
                proto.ir_version = max(proto.ir_version, onnx.helper.find_min_ir_version_for(proto.opset_import, True))
            onnx.save(proto, path := self._folder / "calibrated.onnx")
            calibrator = self._tools.create_calibrator(path, self._operators, str(self._folder / "augmented.onnx"))
            calibrator.collect_data(_Reader([run.feeds for run in survey.runs]))
            self._ranges = calibrator.compute_data()
            self._proto = self._tools.quant_utils.load_model_with_shape_infer(path)
        graph = self._original.program.graph
        unbounded = {name for name, data in self._ranges.items() if not np.isfinite(np.ptp(data.range_value))}
        touching = [n for n in graph if any(v is not None and v.name in unbounded for v in (*n.inputs, *n.outputs))]
        return {
            **{str(node.name): Reason.RANGE for node in touching},
            **{str(node.name): Reason.MASK for node in guards.masked(graph)},
        }

    def convert(self, kept: Collection[str]) -> ir.Model:
        signed = self._tools.QuantType.QInt8
        with self._quietly():
            quantizer = self._tools.QDQQuantizer(
                copy.deepcopy(self._proto),
                per_channel=self._per_channel,
                reduce_range=False,
                weight_qType=signed,
                activation_qType=signed,
                tensors_range=copy.deepcopy(self._ranges),
                nodes_to_quantize=[],
                nodes_to_exclude=self.block_list(kept),
                op_types_to_quantize=self._operators,
                extra_options={},
            )
            quantized = quantizer.quantize_model()
        return open_model(quantized).build()

    def rounded(self, x: Array, value: ir.Value) -> Array:
        if self._per_channel and value.const_value is not None:
            return x
        step = (magnitude(np.maximum(x, 0)) + magnitude(np.minimum(x, 0))) / _STEPS
        return np.asarray(np.rint(x / step) * step, np.float32) if step else x

    def is_narrow(self, product: ir.Node, inputs: list[Value]) -> bool:
        makers = [value and value.producer() for value in product.inputs[:2]]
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


class _Reader:
    """What the quantizer calls a CalibrationDataReader."""

    def __init__(self, data_sets: Sequence[Feeds]) -> None:
        self._rest = iter(data_sets)

    def get_next(self) -> dict[str, Any] | None:
        return next(map(dict, self._rest), None)


def _has_float32(node: ir.Node) -> bool:
    return any(value is not None and value.dtype == ir.DataType.FLOAT for value in node.inputs)
