"""Replaces each Gradient node by standard nodes that compute it in reverse mode.

A target that is not a scalar is differentiated as the sum of its elements.
"""

import itertools
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import cast

import onnx_ir as ir

from refrt.errors import InvalidModelError, UnsupportedError, quoted
from refrt.model import graphs
from refrt.model.names import Names
from refrt.passes.gradient.composites import COMPOSITES
from refrt.passes.gradient.rules import PIECEWISE_CONSTANT, RULES, Edge, Site
from refrt.passes.gradient.terms import Builder, GradientTerm
from refrt.values import dtypes

DIFFERENTIABLE = frozenset({*RULES, *COMPOSITES, *PIECEWISE_CONSTANT})
"""The operators that may lie between a Gradient node's `xs` and its `y`."""

_FIRST_OPSET, _DEFAULT_OPSET = 11, 21
_ATTRIBUTES = ("xs", "zs", "y")
_CYCLE = "the target of a Gradient node depends on that node's own result."

_Scope = ChainMap[str, ir.Value]
_Gradients = dict[ir.Value, GradientTerm]


def expand_gradients(model: ir.Model) -> None:
    """Rewrite a built model in place. Its other nodes must have passed their schemas' checks."""
    scopes = list(_scopes(model.graph, ChainMap()))
    pending = {node: scope for graph, scope in scopes for node in graph if graphs.is_gradient(node)}
    opset = model.opset_imports.setdefault("", _DEFAULT_OPSET)
    if opset < _FIRST_OPSET:
        raise UnsupportedError(f"Gradient needs opset {_FIRST_OPSET} or later, but the model imports {opset}.")
    names = Names(name for graph, scope in scopes for name in (*scope.maps[0], *(node.name or "" for node in graph)))
    counter = itertools.count(sum(len(graph) for graph, _ in scopes))
    while pending:
        ready = [node for node, scope in pending.items() if not _Problem(node, scope).waits]
        if not ready:
            raise InvalidModelError(_CYCLE)
        for node in ready:
            _Problem(node, pending.pop(node)).expand(Builder(opset, names, counter))
    try:
        model.graph.sort()
    except ValueError as error:
        raise InvalidModelError(_CYCLE) from error


class _Problem:
    """One Gradient node, and the nodes that lead from its independent variables to its target."""

    def __init__(self, node: ir.Node, scope: _Scope) -> None:
        self._node, self._scope = node, scope
        if strangers := [name for name in node.attributes if name not in _ATTRIBUTES]:
            raise InvalidModelError(f"{graphs.describe_node(node)}: it has no attribute {quoted(strangers[0])}.")
        xs, zs, y = map(self._named, _ATTRIBUTES)
        if len(y) != 1 or len(node.inputs) != len(xs) + len(zs) or None in node.inputs or len(node.outputs) > len(xs):
            raise InvalidModelError(
                f"{graphs.describe_node(node)} needs one y, an input for each name in xs and zs, "
                "and at most one output for each name in xs."
            )
        self._variables, self._target = [*xs, *zs], y[0]
        self.forward = _ancestors(y, set(self._variables))

    @property
    def waits(self) -> bool:
        """A derivative of a derivative waits for the inner one."""
        return any(map(graphs.is_gradient, self.forward))

    def _named(self, attribute: str) -> list[ir.Value]:
        names = self._node.attributes[attribute].value if attribute in self._node.attributes else ()
        names = names if isinstance(names, list | tuple) else [names]
        for name in names:
            if not isinstance(name, str) or name not in self._scope:
                raise InvalidModelError(f"the {attribute} of a Gradient node names {quoted(name)}, which is no value.")
        return [self._scope[name] for name in names]

    def expand(self, b: Builder) -> None:
        forward, substitutes = self._substituted(b)
        wanted = {
            output: substitutes.get(x, x)
            for output, x in zip(self._node.outputs, self._variables, strict=False)
            if output.name
        }
        target = GradientTerm(b, substitutes.get(self._target, self._target))
        gradients = {target.value: b.filled(1.0, target)}
        _backpropagate(b, forward, wanted.values(), gradients)
        results = [b.Identity(gradients.get(x) or b.filled(0.0, GradientTerm(b, x))).value for x in wanted.values()]
        self._install(b, dict(zip(wanted, results, strict=True)))

    def _substituted(self, b: Builder) -> tuple[list[ir.Node], dict[ir.Value, ir.Value]]:
        """The forward nodes at the point that the node's inputs give. Those that this changes are repeated."""
        substitutes: dict[ir.Value, ir.Value] = {}
        for variable, given in zip(self._variables, self._node.inputs, strict=True):
            if given is not None and given is not variable:
                # Its own value, because one input may stand for two variables.
                substitutes[variable] = stand_in = b.Identity(GradientTerm(b, given)).value
                stand_in.shape = variable.shape and ir.Shape([None] * len(variable.shape))
        forward = []
        for node in self.forward:
            if not any(value in substitutes for value in _reads(node)):
                forward.append(node)
                continue
            if graphs.subgraphs(node):
                raise _no_derivative(node, "it holds a subgraph.")
            outputs = b.repeat(
                node, [None if x is None else GradientTerm(b, substitutes.get(x, x)) for x in node.inputs]
            )
            forward.append(cast(ir.Node, outputs[0].value.producer()))
            pairs = zip(node.outputs, outputs, strict=True)
            substitutes |= {old: new.value for old, new in pairs if old not in self._variables}
        return forward, substitutes

    def _install(self, b: Builder, results: Mapping[ir.Value, ir.Value]) -> None:
        graph = self._node.graph
        assert graph is not None
        written = set(b.tape.nodes)
        needed = written.intersection(graphs.ancestors(results.values(), lambda node, _: node in written))
        for node in written - needed:
            graphs.detach(node)
        for initializer in b.tape.initializers:
            if initializer.uses():
                graph.register_initializer(initializer)
        graph.insert_before(self._node, [node for node in b.tape.nodes if node in needed])
        for old, new in results.items():
            assert old.name is not None
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            new.name, new.type, new.shape = old.name, old.type, old.shape
            self._scope[old.name] = new
        graph.remove(self._node, safe=True)


def _backpropagate(b: Builder, nodes: Sequence[ir.Node], sources: Iterable[ir.Value], gradients: _Gradients) -> None:
    """Carry `gradients` from the outputs of the sorted `nodes` back to every value that depends on `sources`."""
    sources = set(sources)
    active = set(sources)
    for node in nodes:
        if not _is_flat(node) and any(value in active for value in _reads(node)):
            active.update(node.outputs)
    for node in reversed(nodes):
        known = {k: gradients[y] for k, y in enumerate(node.outputs) if y in gradients and y not in sources}
        if not known or _is_flat(node) or not any(value in active for value in _reads(node)):
            continue
        if node.domain or node.op_type not in DIFFERENTIABLE:
            raise _no_derivative(node, "there is no rule for this operator.\nRewrite that part with other operators.")
        try:
            step = _composite_step if node.op_type in COMPOSITES else _primitive_step
            for value, gradient in step(Site(b, node), known, active):
                _accumulate(gradients, value, gradient)
        except (InvalidModelError, UnsupportedError) as error:
            raise _no_derivative(node, str(error)) from error
        except (AssertionError, LookupError, TypeError, ValueError) as error:  # Only a run checks a node in full.
            raise InvalidModelError(f"{graphs.describe_node(node)} is malformed, and has no derivative.") from error


def _primitive_step(
    site: Site, known: Mapping[int, GradientTerm], active: set[ir.Value]
) -> Iterator[tuple[ir.Value, GradientTerm]]:
    rule = RULES[site.node.op_type]
    for output, g in known.items():
        for position, value in enumerate(site.node.inputs):
            if value is not None and value in active and position in rule.inputs and output in rule.outputs:
                yield value, rule.gradient(Edge(site.b, site.node, position, output, g))


def _composite_step(
    site: Site, known: Mapping[int, GradientTerm], active: set[ir.Value]
) -> Iterator[tuple[ir.Value, GradientTerm]]:
    start = len(site.b.tape.nodes)
    result = COMPOSITES[site.node.op_type](site)
    outputs = result if isinstance(result, tuple) else (result,)
    if max(known) >= len(outputs):
        raise UnsupportedError(f"its output {max(known)} has no derivative here.")
    sources = list(dict.fromkeys(x for x in site.node.inputs if x is not None and x in active))
    gradients = {outputs[k].value: g for k, g in known.items()}
    _backpropagate(site.b, site.b.tape.nodes[start:], sources, gradients)
    return ((x, gradients[x]) for x in sources if x in gradients)


def _accumulate(gradients: _Gradients, value: ir.Value, gradient: GradientTerm) -> None:
    gradients[value] = gradients[value] + gradient if value in gradients else gradient


def _is_flat(node: ir.Node) -> bool:
    if node.op_type == "Cast" and not node.domain:
        target = graphs.dtype_of(node.outputs[0])
        return target is not None and target not in dtypes.FLOATS
    return node.op_type in PIECEWISE_CONSTANT and not node.domain


def _no_derivative(node: ir.Node, reason: str) -> UnsupportedError:
    return UnsupportedError(f"Gradient cannot pass {graphs.describe_node(node)}: {reason}")


def _scopes(graph: ir.Graph, outer: _Scope) -> Iterator[tuple[ir.Graph, _Scope]]:
    scope = outer.new_child({value.name: value for value in graphs.own_values(graph) if value.name})
    yield graph, scope
    for node in graph:
        for subgraph in graphs.subgraphs(node).values():
            yield from _scopes(subgraph, scope)


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """The node's inputs, and the values that its subgraphs take from outside, constants included."""
    yield from (value for value in node.inputs if value is not None)
    for graph in graphs.subgraphs(node).values():
        yield from (value for inner in graph for value in _reads(inner) if value.graph is not graph)


def _ancestors(values: Iterable[ir.Value], stops: Collection[ir.Value]) -> list[ir.Node]:
    """The nodes that compute `values` from `stops`, sorted."""
    order: list[ir.Node] = []
    seen: set[ir.Node] = set()
    stack: list[ir.Value | ir.Node] = list(values)
    while stack:
        item = stack.pop()
        if isinstance(item, ir.Node):
            order.append(item)
            continue
        node = None if item in stops else item.producer()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [node, *_reads(node)]
    return order
