"""A node with very many inputs, any one of which can be replaced in constant time."""

import onnx_ir as ir

MIN_INPUTS = 256
"""Below this, the IR's own node is quick enough."""


class WideNode(ir.Node):
    """The IR copies all of a node's inputs to replace one, so a pass over a wide Concat would take quadratic time.

    It has no public way to replace several at once, which is why this class keeps the IR's books itself.
    """

    def replace_input_with(self, index: int, value: ir.Value | None) -> None:  # type: ignore[override]
        inputs = self._inputs if isinstance(self._inputs, list) else list(self._inputs)
        old, inputs[index] = inputs[index], value
        self._inputs = inputs  # type: ignore[assignment]
        if old is not None:
            old._remove_usage(self, index)
        if value is not None:
            value._add_usage(self, index)
