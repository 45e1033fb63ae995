"""What the search needs to know of a narrow type."""

import abc
from collections.abc import Collection

import onnx_ir as ir

from refrt.values.arrays import Array, Value
from refrt_conformance.convert.guards import Reason
from refrt_conformance.convert.survey import Survey


class Target(abc.ABC):
    """Nodes go by their names in the original."""

    candidates: list[str]
    """The nodes that can be made narrow, in the order in which they run."""
    overhead = 1
    """What it costs to make and run a model, in runs of the original."""

    @abc.abstractmethod
    def prepare(self, survey: Survey) -> dict[str, Reason]:
        """Adapt to the data sets that were surveyed. Returns the nodes that stay in float32 in any case."""

    @abc.abstractmethod
    def convert(self, kept: Collection[str]) -> ir.Model:
        """The model in which all candidates but these are narrow."""

    @abc.abstractmethod
    def rounded(self, x: Array, value: ir.Value, node: ir.Node) -> Array:
        """Roughly what is left of a narrow node's input or result, in float32. It only serves to rank nodes."""

    @abc.abstractmethod
    def is_narrow(self, product: ir.Node, inputs: list[Value]) -> bool:
        """Whether a product in a converted model multiplies narrow numbers."""

    @abc.abstractmethod
    def block_list(self, kept: Collection[str]) -> list[str]:
        """The names that make onnxruntime's own tool leave as much in float32 as `convert` does."""
