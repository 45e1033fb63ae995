"""Asks a plugin which nodes of a graph it takes: once, or, if it wants its images with the channels last, twice."""

from collections.abc import Sequence

import onnx_ir as ir

from refrt.model import graphs
from refrt_capi.abi import trace
from refrt_capi.api.views import ModelView, whole_graph
from refrt_capi.host.claims import PluginClaim
from refrt_capi.host.ep import Ep
from refrt_capi.host.rewrites import layout
from refrt_capi.host.rewrites.editor import GraphEditor
from refrt_capi.host.rewrites.quantized import separate_dequantizers

_ANOTHER_PROVIDER = "refrt"


def negotiate(ep: Ep, model: ModelView, graph: ir.Graph, offered: Sequence[ir.Node], split: bool) -> PluginClaim:
    """The plugin's claim on the `offered` nodes, which are rewritten as onnxruntime would rewrite them."""
    withheld = set(graph).difference(offered)

    def ask() -> PluginClaim:
        model.assigned |= dict.fromkeys(withheld, _ANOTHER_PROVIDER)
        free = [node for node in graph if node not in withheld]
        return PluginClaim(free, ep.capability(whole_graph(model, graph)), ep.memory is not None, split)

    editor = GraphEditor(model.model, graph)
    separate_dequantizers(editor, offered)
    claim = ask()
    if [node for node in claim.declined if _expand_cast_like(node)]:
        claim = ask()
    if not (claim.groups and ep.prefers_channels_last()):
        return claim

    claimed = claim.nodes
    wanted = [node for node in graph if node in claimed and _is_to_convert(ep, node)]
    obstacles = {node: reason for node in wanted if (reason := layout.obstacle(node))}
    withheld.update(obstacles)
    rewrite = layout.ChannelsLast(editor, claimed.difference(obstacles), set(wanted).difference(obstacles))
    model.assigned |= dict.fromkeys(claimed, ep.name)  # Plugins tell the second call from the first by this.
    claim = ask()
    claim.declined |= obstacles
    for node in set(rewrite.converted).difference(claim.nodes):
        operator = graphs.operator_name(node)
        trace.violation(f"GetCapability had a node turned into {operator}, and then left it; onnxruntime fails on that")
        claim.declined[node] = f"the plugin claims it, but not as {operator}, the form that it asks for"
        rewrite.restore(node)
    for node in claimed.difference(claim.nodes):
        del model.assigned[node]
    return claim


def _expand_cast_like(node: ir.Node) -> bool:
    """onnxruntime has no kernel for CastLike, so it offers a plugin that declines one the Cast that it stands for."""
    like = node.inputs[-1] if (node.domain, node.op_type) == ("", "CastLike") else None
    if like is None or like.dtype is None:
        return False
    node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", like.dtype)
    node.resize_inputs(1)
    return True


def _is_to_convert(ep: Ep, node: ir.Node) -> bool:
    if node.domain not in layout.DOMAINS:
        return False
    answer = ep.wants_channels_last(node.domain, node.op_type)
    return (node.op_type in layout.SENSITIVE if answer is None else answer) and layout.rank_of(node) is not None
