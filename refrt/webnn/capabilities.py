"""Finds out what a list of providers can do, by offering each of them a sample of every operator in every type."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt import limits
from refrt.errors import RefrtError, UnsupportedError
from refrt.model.source import open_model
from refrt.passes import pipeline
from refrt.passes.constants import fold_constants
from refrt.passes.inference import infer_shapes
from refrt.providers.protocol import GraphContext, Provider, SubgraphPlan
from refrt.providers.registry import create_provider
from refrt.session.options import Options
from refrt.webnn.descriptors import DATA_TYPES, MAX_RANK, MLOperandDescriptor, Shape
from refrt.webnn.operators import AllOperators
from refrt.webnn.recording import MLOperand, Recording
from refrt.webnn.resources import Resource
from refrt.webnn.samples import leading_operand, sample_call
from refrt.webnn.signatures import SIGNATURES, allowed_types

_Cell = tuple[str, str]
"""An operator and a data type."""


@dataclass(frozen=True)
class Capabilities:
    """What a context supports: its providers, its preferred layout of images, and the operators that it runs."""

    context_contract: str
    """How the context was chosen: by "accelerated", as the spec now has it, or by the older "device_type"."""
    accelerated: bool
    providers: tuple[str, ...]
    preferred_input_layout: str
    has_op_support_limits: bool
    has_tensor_io: bool
    operators: tuple[str, ...]
    operators_by_provider: Mapping[str, tuple[str, ...]]
    """Those that each provider runs wholly by itself, in at least one data type."""


@dataclass(frozen=True)
class Support:
    cells: Mapping[str | None, frozenset[_Cell]]
    """What each provider takes, and under None what they take between them."""
    preferred_layout: str
    tensor_io: bool

    def operators(self, provider: str | None) -> tuple[str, ...]:
        return tuple(sorted({name for name, _ in self.cells[provider]}))

    def limits(self) -> dict[str, Any]:
        taken = self.cells[None]
        everywhere = [data_type for data_type in DATA_TYPES if ("identity", data_type) in taken]
        found: dict[str, Any] = {
            "preferred_input_layout": self.preferred_layout,
            "max_tensor_byte_length": limits.MAX_TENSOR_BYTES,
            **{side: _tensor_limits(everywhere, 0, MAX_RANK) for side in ("input", "constant", "output")},
        }
        for name in self.operators(None):
            signature, leader = SIGNATURES[name], leading_operand(name)
            found[name] = {}
            for operand, rule in signature.items():
                free = leader not in (operand, rule.types)
                types = [each for each in allowed_types(signature, operand) if free or (name, each) in taken]
                found[name][operand] = _tensor_limits(types, rule.min_rank, rule.max_rank)
        return found


def _tensor_limits(types: Sequence[str], least: int, most: int) -> dict[str, Any]:
    return {"data_types": list(types), "rank_range": {"min": least, "max": most}}


@contextlib.contextmanager
def open_providers(options: Options) -> Iterator[list[Provider]]:
    settings, providers = options.settings(), []
    with contextlib.ExitStack() as stack:
        for name, own in options.provider_list():
            providers.append(create_provider(name, dataclasses.replace(settings, options=own)))
            stack.callback(providers[-1].close)
        yield providers


def probe(options: Options) -> Support:
    """Nothing is compiled or run: providers only say which nodes they would claim."""
    model, members = _sample_model(options)
    context = GraphContext(model, model.graph, None, _no_bodies)
    with open_providers(options) as providers:
        claims: dict[str | None, set[ir.Node]] = {None: set()}
        for provider in providers:
            claimed = {node for group in provider.claim(list(model.graph), context).groups for node in group}
            claims[provider.name] = claimed
            claims[None] |= claimed
        cells = {
            who: frozenset(cell for cell, nodes in members.items() if claimed.issuperset(nodes))
            for who, claimed in claims.items()
        }
        convolving = next((p for p in providers if ("conv2d", "float32") in cells[p.name]), providers[0])
        return Support(cells, convolving.preferred_layout, all(map(_copies_faithfully, providers)))


def _sample_model(options: Options) -> tuple[ir.Model, dict[_Cell, list[ir.Node]]]:
    """All samples as one graph, prepared as a session would for its providers, and the nodes of each."""
    recording = Recording(Resource())
    builder, cells = AllOperators(recording), {}
    outputs: dict[str, MLOperand] = {}

    def make(shape: Shape, data_type: str, constant: bool) -> MLOperand:
        if constant:
            return recording.add_constant(np.ones(shape, data_type))
        return recording.add_input(f"x{len(recording.inputs)}", MLOperandDescriptor(shape, data_type))

    for name, signature in SIGNATURES.items():
        for data_type in allowed_types(signature, leading_operand(name)):
            first = len(recording.nodes)
            for operand in sample_call(builder, name, data_type, make):
                outputs[f"y{len(outputs)}"] = operand
            newest_first = reversed(recording.nodes)
            cells[name, data_type] = [*itertools.islice(newest_first, len(recording.nodes) - first)][::-1]
    model, semantics = open_model(recording.finish(outputs)).build(), options.settings().semantics
    pipeline.normalize(model, semantics)
    fold_constants(model.graph, semantics)
    infer_shapes(model)
    built = {node.name: node for node in model.graph}
    return model, {cell: [built[n.name] for n in nodes if n.name in built] for cell, nodes in cells.items()}


def _no_bodies(graph: ir.Graph) -> SubgraphPlan:
    raise UnsupportedError("WebNN's operators have no subgraphs.")


def _copies_faithfully(provider: Provider) -> bool:
    sent = np.arange(4, dtype=np.float32)
    try:
        return bool(np.array_equal(provider.memory.download(provider.memory.upload(sent)), sent))
    except RefrtError:
        return False
