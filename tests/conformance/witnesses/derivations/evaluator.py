"""Runs a graph on derivations. A tensor holds Python's own numbers, so integers are exact and floats are double."""

import inspect

import numpy as np
from onnx import AttributeProto, defs, helper, numpy_helper

_DERIVATIONS = {}


class NotDerived(Exception):
    """Nobody has written this derivation."""


class LeftOpen(Exception):
    """The spec does not say what the result is."""


def derives(operators, since=1, until=99):
    """Inputs are positional and attributes are keywords. A derivation may also ask for `context`, a `Context`."""

    def register(function):
        for operator in operators.split():
            _DERIVATIONS.setdefault(operator, []).append((range(since, until + 1), function))
        return function

    return register


class Context:
    """One node at work: its schema, and the graph and values around it."""

    def __init__(self, node, graph, values, opsets):
        self.node, self.graph, self.values, self.opsets = node, graph, values, opsets
        self.schema = defs.get_schema(node.op_type, opsets[node.domain], node.domain)
        self.operator, self.version = node.op_type, self.schema.since_version

    def dtype(self, position):
        return self.values[self.node.input[position]].dtype

    def call(self, body, *arguments):
        names = [value.name for value in body.input]
        return evaluate(body, self.values | dict(zip(names, arguments, strict=True)), self.opsets)

    def raw_inputs(self):
        return [self.values[name] if name else None for name in self.node.input]

    def run(self):
        found = [function for versions, function in _DERIVATIONS.get(self.operator, ()) if self.version in versions]
        if not found:
            raise NotDerived(f"{self.operator}-{self.version}")
        formals = self.schema.attributes.values()
        attributes = [*(formal.default_value for formal in formals if formal.default_value.name), *self.node.attribute]
        keywords = {attribute.name: _attribute(attribute) for attribute in attributes}
        keywords.pop("consumed_inputs", None)  # A hint about memory.
        if "context" in inspect.signature(found[0]).parameters:
            keywords["context"] = self
        results = found[0](*map(plain, self.raw_inputs()), **keywords)
        results = results if isinstance(results, tuple) else (results,)
        return {name: self._typed(results[place], place) for place, name in enumerate(self.node.output)}

    def _typed(self, result, place):
        """In the type that the schema gives this output. Where it gives none, the derivation has chosen one."""
        if not isinstance(result, np.ndarray) or result.dtype != object:
            return result
        formal = self.schema.outputs[min(place, len(self.schema.outputs) - 1)]
        for position, candidate in enumerate(self.schema.inputs[: len(self.node.input)]):
            if candidate.type_str == formal.type_str and self.node.input[position]:
                return typed(result, self.dtype(position))
        if len(formal.types) == 1:
            name = next(iter(formal.types)).removeprefix("tensor(").rstrip(")")
            return typed(result, np.dtype({"float": "float32", "string": "object"}.get(name, name)))
        return result


def evaluate(graph, given, opsets):
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer} | given
    for node in graph.node:
        values |= Context(node, graph, values, opsets).run()
    return [values[output.name] for output in graph.output]


class Derivation:
    """The derivations as a backend."""

    def prepare(self, model, settings):
        opsets = {entry.domain: entry.version for entry in model.opset_import}
        return lambda feeds: evaluate(model.graph, dict(feeds), opsets)


def _attribute(attribute):
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode() for item in value]
    if attribute.type == AttributeProto.TENSOR:
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def is_integer(dtype):
    return "int" in dtype.name


def plain(value):
    return value.astype(object) if isinstance(value, np.ndarray) else value


def typed(tensor, dtype):
    if not is_integer(dtype):
        return (each(float, tensor) if "float" in dtype.name else tensor).astype(dtype)
    if any(element != int(element) for element in tensor.flat):
        raise LeftOpen("how a fraction becomes an integer")
    return each(int, tensor).astype(dtype)


def build(shape, element):
    """The tensor that holds `element(*index)` at each index."""
    tensor = np.empty(tuple(shape), object)
    for index in np.ndindex(*shape):
        tensor[index] = element(*index)
    return tensor


def each(function, *tensors):
    """`function` of the elements at each index, with NumPy's broadcasting, to which the spec refers."""
    tensors = np.broadcast_arrays(*tensors)
    return build(tensors[0].shape, lambda *index: function(*(tensor[index] for tensor in tensors)))


def replaced(index, axis, place):
    changed = list(index)
    changed[axis] = place
    return tuple(changed)
