"""Frees a graph's weights as soon as its owner is done with it.

The IR's nodes and values refer to each other, so a graph that is dropped waits for the cycle collector. That goes by
the number of objects and not by their size, and may not come before the memory is full.
"""

import weakref
from collections.abc import Sequence

import onnx_ir as ir

from refrt.model import graphs


class OwnedModel:
    """Empties `model` when it is closed or dropped, and with it the nodes and bodies that passes have taken out."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        bodies = list(graphs.all_graphs(model.graph))
        holders = [node for body in bodies for node in body if _holds_a_tensor(node)]
        self.close = weakref.finalize(self, _empty, bodies, holders)
        self.close.atexit = False

    def __enter__(self) -> ir.Model:
        return self.model

    def __exit__(self, *exception: object) -> None:
        self.close()


def _holds_a_tensor(node: ir.Node) -> bool:
    return any(attribute.type == ir.AttributeType.TENSOR for attribute in node.attributes.values())


def _empty(bodies: Sequence[ir.Graph], holders: Sequence[ir.Node]) -> None:
    every = dict.fromkeys([*bodies, *graphs.all_graphs(bodies[0])])
    for graph in every:
        for value in graphs.own_values(graph):
            value.const_value = None
    for node in (*holders, *(node for graph in every for node in graph)):
        node.attributes.clear()
