"""Peers on a model that the standard says is equivalent: its function body, another opset, or another element type."""

import copy
import functools
import itertools

import numpy as np
from onnx import ModelProto, defs, helper, inliner, numpy_helper, version_converter

from refrt.values import dtypes
from refrt_conformance.backends.base import Unsupported

_OPSETS = (7, 13, 21)
"""onnxruntime starts at 7, and lacks some kernels for the newest opsets."""
_COMMON_TYPES = (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT32, dtypes.INT64)


def schema_of(node, model):
    version = next(entry.version for entry in model.opset_import if entry.domain == node.domain)
    return defs.get_schema(node.op_type, version, node.domain)


def type_variables(names, formals):
    """The schema's type variable for each of a node's inputs or outputs. The last formal one may be variadic."""
    return {name: formals[min(place, len(formals) - 1)].type_str for place, name in enumerate(names) if name}


class FunctionBody:
    """onnx replaces the node by the body in its schema, and the peer runs the operators of that body."""

    def __init__(self, peer):
        self.peer = peer

    def prepare(self, model, settings):
        node = model.graph.node[-1]
        schema = schema_of(node, model)
        if not (schema.has_function or schema.has_context_dependent_function):
            raise Unsupported("the operator has no function body")
        explicit = copy.deepcopy(model)
        for (
            tensor
        ) in model.graph.initializer:  # A body may depend on its inputs' types, which the inliner must be told.
            explicit.graph.value_info.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        given = {attribute.name for attribute in node.attribute}
        defaults = [formal.default_value for name, formal in schema.attributes.items() if name not in given]
        explicit.graph.node[-1].attribute.extend(default for default in defaults if default.name)
        inlined = inliner.inline_selected_functions(
            explicit, [(node.domain, node.op_type)], inline_schema_functions=True
        )
        if any(inner.op_type == node.op_type for inner in inlined.graph.node):
            raise Unsupported("onnx gives no function body for this node")
        return self.peer.prepare(inlined, settings)


class OtherOpset:
    """onnx's version converter translates the model."""

    def __init__(self, peer, opset):
        self.peer, self.opset = peer, opset

    def prepare(self, model, settings):
        return self.peer.prepare(_converted(model.SerializeToString(), self.opset), settings)


@functools.lru_cache(maxsize=32)
def _converted(serialized, opset):
    """The converter takes far longer than a peer does, and each peer needs the same models."""
    return version_converter.convert_version(ModelProto.FromString(serialized), opset)


class OtherType:
    """The first input, and all that must share its type, get another type that holds the same values exactly.

    Outputs that share that type are rounded or wrapped back to it.
    """

    def __init__(self, peer, dtype):
        self.peer, self.dtype = peer, dtype

    def prepare(self, original, settings):
        model = copy.deepcopy(original)
        graph, node = model.graph, model.graph.node[-1]
        schema = schema_of(node, model)
        variables = type_variables(node.input, schema.inputs) | type_variables(node.output, schema.outputs)
        shared = {name for name, variable in variables.items() if variable == schema.inputs[0].type_str}
        before = dtypes.from_code(graph.input[0].type.tensor_type.elem_type)
        if f"tensor({dtypes.schema_name(self.dtype)})" not in schema.inputs[0].types:
            raise Unsupported(f"the operator takes no {self.dtype}")
        if shared.intersection(node.output) and not self._computes_like(before):
            raise Unsupported(f"results in {self.dtype} do not stand for those in {before}")
        for value in (*graph.input, *graph.output):
            if value.name in shared:
                value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        for tensor in graph.initializer:
            if tensor.name in shared:
                tensor.CopyFrom(numpy_helper.from_array(self._held(numpy_helper.to_array(tensor)), tensor.name))
        run = self.peer.prepare(model, settings)

        def translated(feeds):
            outputs = run({name: self._held(x) if name in shared else x for name, x in feeds.items()})
            return [y.astype(before) if name in shared else y for name, y in zip(node.output, outputs, strict=True)]

        return translated

    def _computes_like(self, before):
        kind = dtypes.FLOATS if self.dtype in dtypes.FLOATS else dtypes.INTEGERS
        return before in kind and before.itemsize <= self.dtype.itemsize

    def _held(self, array):
        held = array.astype(self.dtype)
        if not np.all((held.astype(object) == array.astype(object)) | (held != held)):
            raise Unsupported(f"{self.dtype} does not hold these values")
        return held


def translations(model, peers):
    """Backends, from the quickest to the slowest."""
    own_type = model.graph.input[0].type.tensor_type.elem_type if model.graph.input else 0
    types = [dtype for dtype in _COMMON_TYPES if own_type not in (0, dtypes.to_code(dtype))]
    converting = [OtherOpset(peer, opset) for opset in _OPSETS for peer in peers if not model.graph.node[-1].domain]
    yield from itertools.starmap(OtherType, itertools.product(peers, types))
    yield from converting
    yield from itertools.starmap(OtherType, itertools.product(converting, types))
