"""Descriptions of a model and of its inputs and outputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from refrt.model import graphs
from refrt.model.types import dimensions, type_string
from refrt.values import dtypes
from refrt.values.dtypes import DType


@dataclass(frozen=True)
class Quantization:
    """How a TFLite model's input or output stands for real numbers: real = (stored - zero_point) * scale.

    There is one pair for the whole tensor, or one for each index along `axis`.
    """

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int | None = None


@dataclass(frozen=True)
class IoMeta:
    """The name, type and shape of one of a session's inputs or outputs."""

    name: str
    type: str
    """As ONNX spells it, such as "tensor(float)" or "seq(map(int64,tensor(float)))"."""
    dtype: DType | None
    """The element type of a tensor; None for other values."""
    shape: tuple[int | str | None, ...] | None
    """For each axis a size, a symbol's name or None; None as a whole when the rank is unknown."""
    quantization: Quantization | None = None
    """For a quantized input or output of a TFLite model, what its integers stand for."""

    @property
    def description(self) -> str:
        """Type and shape in one word, such as "int64[batch, sequence]"."""
        if self.dtype is None:
            return self.type
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{dtypes.display_name(self.dtype)}[{', '.join(sizes)}]"


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about the model. A session has it as `metadata`."""

    graph_name: str
    description: str
    graph_description: str
    producer_name: str
    producer_version: str
    domain: str
    version: int
    """The version that its author gave the model."""
    ir_version: int
    opsets: Mapping[str, int]
    """The version of each domain of operators that it imports."""
    properties: Mapping[str, str]
    """The entries of its `metadata_props`."""


def meta_of(value: ir.Value, quantization: Quantization | None = None) -> IoMeta:
    shape = None if value.shape is None else dimensions(value.shape)
    return IoMeta(str(value.name), type_string(value.type), graphs.dtype_of(value), shape, quantization)


def metadata_of(model: ir.Model) -> ModelMetadata:
    return ModelMetadata(
        model.graph.name or "",
        model.doc_string or "",
        model.graph.doc_string or "",
        model.producer_name or "",
        model.producer_version or "",
        model.domain or "",
        model.model_version or 0,
        model.ir_version,
        dict(model.opset_imports),
        dict(model.metadata_props),
    )
