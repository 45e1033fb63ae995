"""Joins the IR's nodes to the kernels that define them."""

import inspect
from dataclasses import dataclass
from typing import cast

import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.model import graphs
from refrt.ops.failures import located
from refrt.ops.kernel import Kernel, check_presence
from refrt.ops.registry import GLOBAL, Operator, OperatorRegistry, is_builtin
from refrt.ops.signature import Signature, resolve

_PREPARED = "refrt.kernel"


@dataclass(frozen=True)
class Semantics:
    """What nodes mean in one session: whose operators they are, and whether floats compute in double."""

    operators: OperatorRegistry = GLOBAL
    double: bool = False

    def kernel(self, node: ir.Node) -> Kernel:
        """The node's reference kernel. Raises, with the node's place, if it is malformed or has none."""
        found = self.lookup(node)
        if found is None or not (found[0].pure and inspect.isclass(found[0].function)):
            return self._new_kernel(node)
        # Such an operator prepares tables, which for a large forest takes seconds. Attributes never change in place.
        origin = (*found, self.double, len(node.outputs), *(value is None for value in node.inputs))
        origin += tuple(node.attributes.values())
        known_origin, kernel = node.meta.get(_PREPARED, (None, None))
        if known_origin != origin:
            kernel = self._new_kernel(node)
            node.meta[_PREPARED] = origin, kernel
        return cast("Kernel", kernel)

    def _new_kernel(self, node: ir.Node) -> Kernel:
        try:
            attributes = graphs.attributes(node)
            kernel = Kernel(
                *(node.domain, node.op_type, node.version or 1, attributes, len(node.outputs)),
                operators=self.operators,
                double=self.double,
            )
            check_presence(kernel.signature, [value is not None for value in node.inputs])
        except Exception as error:
            raise located(error, graphs.describe_node(node)) from error
        return kernel

    def lookup(self, node: ir.Node) -> tuple[Operator, Signature] | None:
        try:
            return resolve(node.domain, node.op_type, node.version or 1, self.operators)
        except RefrtError:
            return None

    def is_standard(self, node: ir.Node, *names: str) -> bool:
        """Whether the node is one of the named ai.onnx operators, with the meaning that refrt gives it."""
        if node.domain or node.op_type not in names:
            return False
        found = self.lookup(node)
        return found is not None and is_builtin(found[0])

    def is_pure(self, node: ir.Node) -> bool:
        """Whether the node can be folded or shared."""
        found = self.lookup(node)
        return found is not None and found[0].pure and not graphs.subgraphs(node)
