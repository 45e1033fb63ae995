"""A partition as the compiler holds it, and the way to run it without generated code."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from refrt.compiler import shape_arithmetic
from refrt.compiler.lowering.table import LOWERINGS
from refrt.model import graphs
from refrt.ops.failures import located
from refrt.ops.kernel import Kernel
from refrt.values.arrays import Value, read_only


@dataclass(frozen=True)
class Region:
    """The nodes of a partition, with the kernels that define them."""

    nodes: Sequence[tuple[ir.Node, Kernel]]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]

    def inputs_read_as_sizes(self) -> list[int]:
        """The positions of the inputs whose content, not just whose shape, decides other shapes."""
        wanted: set[ir.Value | None] = set()
        for node, _ in reversed(self.nodes):
            lowering = LOWERINGS[node.domain, node.op_type]
            passes_on = shape_arithmetic.covers(node) and not wanted.isdisjoint(node.outputs)
            wanted.update(v for i, v in enumerate(node.inputs) if passes_on or lowering.input_name(i) in lowering.sizes)
        return [position for position, value in enumerate(self.inputs) if value in wanted]

    def interpret(self, inputs: Sequence[Value], check: Callable[[], None] | None) -> list[Value]:
        """Run the nodes one by one on the reference kernels. `check` is called before each."""
        guarded = (read_only(x) if isinstance(x, np.ndarray) else x for x in inputs)
        values: dict[ir.Value | None, Value] = dict(zip(self.inputs, guarded, strict=True))
        readers = Counter([*self.outputs, *(value for node, _ in self.nodes for value in node.inputs)])
        for node, kernel in self.nodes:
            if check is not None:
                check()
            arguments = [values[value] if value in values else graphs.constant(value) for value in node.inputs]
            try:
                with np.errstate(all="ignore"):
                    values.update(zip(node.outputs, kernel(*arguments), strict=True))
            except Exception as error:
                raise located(error, graphs.describe_node(node), arguments)  # noqa: B904 (it sets the cause)
            readers.subtract(node.inputs)
            for value in node.inputs:
                if not readers[value]:
                    values.pop(value, None)
        return [values[value] for value in self.outputs]
