"""Takes the text of its labels out of a classifier, so that a provider without strings can run it."""

import onnx_ir as ir

from refrt.model import graphs
from refrt.ops.registry import is_builtin
from refrt.passes.nodes import Semantics

_NUMBERS = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}


def number_labels(graph: ir.Graph, semantics: Semantics) -> None:
    """The classifier gives each label's position instead, and a CategoryMapper after it gives the text."""
    for node in [node for node in graph if node.domain == "ai.onnx.ml" and node.op_type in _NUMBERS]:
        texts, labels = node.attributes.get_strings("classlabels_strings"), node.outputs[0]
        if not texts or not _is_builtin(node, semantics):
            continue
        numbers = list(range(len(texts)))
        categories = [ir.AttrInt64s("cats_int64s", numbers), ir.AttrStrings("cats_strings", texts)]
        mapper = ir.Node(node.domain, "CategoryMapper", [None], categories, version=node.version)
        if not _is_builtin(mapper, semantics):
            continue
        del node.attributes["classlabels_strings"]
        node.attributes.add(ir.AttrInt64s(_NUMBERS[node.op_type], numbers))
        if not labels.name:
            continue
        (text,), name = mapper.outputs, labels.name
        text.type, text.shape = labels.type, labels.shape
        graphs.redirect(labels, text)
        graphs.replace_output(labels, text)
        labels.name, labels.type, text.name = f"{name}/position", ir.TensorType(ir.DataType.INT64), name
        mapper.replace_input_with(0, labels)
        mapper.name = f"{graphs.node_name(node)}/labels"
        graph.insert_after(node, mapper)


def _is_builtin(node: ir.Node, semantics: Semantics) -> bool:
    found = semantics.lookup(node)
    return found is not None and is_builtin(found[0])
