"""The model that is converted, in the form from which every trial starts."""

import itertools
from collections.abc import Collection, Iterable

import onnx_ir as ir

from refrt.model import graphs
from refrt.model.source import ModelLike, open_model
from refrt.passes import cleanup, pipeline
from refrt.passes.inference import infer_element_types
from refrt.passes.nodes import Semantics
from refrt.session.loading import load_model
from refrt_conformance.arbiter.program import Program

_FIRST_IR_WITH_UNLISTED_WEIGHTS = 4


class Original:
    """Functions are inlined, dead nodes are gone, and every node has a name of its own, by which all else knows it.

    Args:
        fed: The names of the inputs that some data set gives.
    """

    def __init__(self, model: ModelLike, fed: Collection[str]) -> None:
        built = load_model(model, None).source.build()
        self.constant_nodes = {
            node.outputs[0].name: graphs.node_name(node)
            for node in built.graph.all_nodes()
            if node.op_type == "Constant" and node.outputs
        }
        """For each constant that a node gave in the file, that node's name."""
        pipeline.normalize(built, Semantics())
        if built.ir_version < _FIRST_IR_WITH_UNLISTED_WEIGHTS:  # Such a file had to list its weights as inputs.
            inputs = [value for value in built.graph.inputs if value.const_value is None or value.name in fed]
            built.graph.inputs.clear()
            built.graph.inputs.extend(inputs)
        cleanup.remove_dead_nodes(built.graph, Semantics())
        for value in built.graph.inputs:
            if value.const_value is not None:  # A default stays one, even if nothing reads it.
                built.graph.initializers[str(value.name)] = value
        infer_element_types(built.graph, Semantics())
        name_nodes(built.graph.all_nodes())
        self._source = open_model(built)
        self.program = Program(built)
        self.nodes = {str(node.name): node for node in self.program.graph.all_nodes()}
        """In the order in which they run."""

    def copy(self) -> ir.Model:
        """A model to edit. All copies share the weights."""
        return self._source.build()


def name_nodes(nodes: Iterable[ir.Node]) -> None:
    """Give each node a name that no other has. Those that have one keep it, the earlier before the later."""
    taken: set[str] = set()
    for node in sorted(nodes, key=lambda node: not node.name):
        wish = graphs.node_name(node) or node.op_type
        names = itertools.chain([wish], (f"{wish}_{number}" for number in itertools.count(1)))
        node.name = name = next(name for name in names if name not in taken)
        taken.add(name)
