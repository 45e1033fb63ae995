import onnx_ir as ir
import pytest

from refrt.model import graphs, wide_node
from refrt.model.source import open_model
from tests.support import parse_model


def built(graph):
    return open_model(parse_model(graph)).build().graph


@pytest.mark.parametrize("width", [2, wide_node.MIN_INPUTS])
def test_uses_follow_the_edits_of_a_node_of_any_width(width):
    graph = built(f"g (float a, float b) => (a) {{ y = Sum(b, {', '.join(['a'] * width)}) }}")
    (a, b), (node,) = graph.inputs, graph
    graphs.redirect(a, b)
    assert list(node.inputs) == [b] * (width + 1)
    assert (list(a.uses()), sorted(use.idx for use in b.uses())) == ([], list(range(width + 1)))
    graphs.remove_nodes(graph, [node])
    assert graphs.is_unused(b) and not graphs.is_unused(a) and len(graph) == 0


def test_an_output_is_replaced_wherever_it_is_even_after_the_outputs_have_moved():
    graph = built("g (float a, float b) => (a, b, a) {}")
    (a, b), c, d = graph.inputs, ir.Value(name="c"), ir.Value(name="d")
    graphs.replace_output(a, c)
    graph.outputs.insert(0, b)
    graphs.replace_output(b, d)
    assert list(graph.outputs) == [d, c, d, c]
