"""How reports name a node, in an ONNX model and in a TFLite file."""

from typing import NamedTuple

import onnx_ir as ir

from refrt.errors import quoted
from refrt.model import graphs
from refrt.tflite.reader import Subgraph, read_model
from refrt_conformance.arbiter.trial import Arbiter
from refrt_conformance.backends.base import as_bytes
from refrt_conformance.results import one_line


class Label(NamedTuple):
    name: str
    operator: str
    description: str

    def as_json(self) -> dict[str, str]:
        return {"name": self.name, "operator": self.operator}


def label(node: ir.Node) -> Label:
    return Label(graphs.node_name(node), graphs.operator_name(node), graphs.describe_node(node))


def tflite_label(subgraph: Subgraph, position: int) -> Label:
    """TFLite's operators have no names, so they go by that of their first output."""
    operator = subgraph.operators[position]
    name = subgraph.tensors[operator.outputs[0]].name if operator.outputs else ""
    return Label(name, operator.name, f"node {quoted(name)} ({one_line(operator.name)})")


def node_labels(arbiter: Arbiter) -> list[Label]:
    """The nodes of a trial's model."""
    if not arbiter.trial.is_tflite:
        return [label(node) for node in arbiter.program.graph]
    main = read_model(as_bytes(arbiter.trial.model)).subgraphs[0]
    return [tflite_label(main, position) for position in range(len(main.operators))]
