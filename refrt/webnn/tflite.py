"""Splices a lowered TFLite model into a graph under construction."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from refrt.errors import InvalidInputError, UnsupportedError, listed, quoted, suggestion
from refrt.model import graphs, tensors
from refrt.model.source import open_model
from refrt.model.types import dimensions
from refrt.passes import pipeline
from refrt.passes.constants import fold_constants
from refrt.passes.inference import infer_shapes
from refrt.passes.nodes import Semantics
from refrt.session.loading import quantization_of
from refrt.session.meta import Quantization, meta_of
from refrt.tflite import lower
from refrt.values.arrays import Array
from refrt.webnn.call import BuilderCall
from refrt.webnn.descriptors import DATA_TYPES, MLOperandDescriptor
from refrt.webnn.recording import MLOperand, Recording

_STAND_INS = {"bool": "uint8", "int16": "int32", "uint16": "int32"}


@dataclass(frozen=True)
class TFLiteOperands:
    """The inputs and outputs of a TFLite model that `lower_tflite` has added to a graph, under the model's names."""

    inputs: Mapping[str, MLOperand]
    outputs: Mapping[str, MLOperand]
    quantization: Mapping[str, Quantization]
    """For the inputs and outputs that hold raw quantized values."""
    initial_state: Mapping[str, Array]
    """A graph has no memory, so a model's state is among `inputs`. These are its first values."""
    next_state: Mapping[str, MLOperand]
    """For each of those inputs, the value to feed it in the next run."""


def lower_into(
    recording: Recording,
    model: str | os.PathLike[str] | bytes,
    given: Mapping[str, MLOperand],
    signature: str | None,
    output_shapes: Mapping[str, Iterable[int]],
) -> TFLiteOperands:
    call = BuilderCall(recording, "lower_tflite")
    for name, mapping in (("inputs", given), ("output_shapes", output_shapes)):
        call.require(isinstance(mapping, Mapping), f"{name} is a dict by name, not {type(mapping).__name__}.")
    lowered = lower(model, signature)
    graph = lowered.model.graph
    sources, results = ({str(value.name): value for value in side} for side in (graph.inputs, graph.outputs))
    _check_known("input", given, sources)
    _check_known("output", output_shapes, results)
    initial = {name: _take_default(graph, sources[name]) for name in lowered.state}

    # All checks come first, so that a refused model leaves nothing in the builder.
    taken = {
        name: _input_descriptor(recording, value, given.get(name), initial.get(name)) for name, value in sources.items()
    }
    for name, descriptor in taken.items():
        sources[name].shape = ir.Shape(descriptor.shape)
    if not all(map(_is_static, results.values())):
        _settle_output_shapes(lowered.model)
    made = {name: _output_descriptor(value, output_shapes.get(name)) for name, value in results.items()}

    inputs = {name: given.get(name) or recording.add_input(name, descriptor) for name, descriptor in taken.items()}
    entries = {sources[name]: call.cast(operand, _type_name(sources[name])) for name, operand in inputs.items()}
    _move_nodes(graph, entries, recording)
    outputs = {}
    for name, descriptor in made.items():
        value = call.cast(entries.get(results[name], results[name]), descriptor.data_type)
        # The Reshape fails the run if a shape was promised wrongly, and gives inference a fixed point.
        outputs[name] = MLOperand(recording, call.node("Reshape", value, descriptor.shape), descriptor)
    return TFLiteOperands(
        inputs,
        {port.name: outputs[port.name] for port in lowered.outputs},
        quantization_of([*lowered.inputs, *lowered.outputs]),
        {name: array.astype(taken[name].data_type) for name, array in initial.items()},
        {name: outputs[following] for name, following in lowered.state.items()},
    )


def _check_known(kind: str, names: Iterable[str], known: Mapping[str, ir.Value]) -> None:
    for name in names:
        if name not in known:
            raise InvalidInputError(
                f"the model has no {kind} {quoted(name)}.{suggestion(name, known)}\nIts {kind}s are {listed(known)}."
            )


def _take_default(graph: ir.Graph, value: ir.Value) -> Array:
    tensor = graph.initializers.pop(str(value.name)).const_value
    assert tensor is not None
    value.const_value = None
    return tensors.to_array(tensor)


def _type_name(value: ir.Value) -> str:
    return str(graphs.dtype_of(value))


def _outer_type(value: ir.Value) -> str:
    name = _STAND_INS.get(_type_name(value), _type_name(value))
    if name not in DATA_TYPES:
        raise UnsupportedError(
            f"{quoted(value.name)} is {meta_of(value).description}, a type that WebNN lacks.\n"
            "Run the model with refrt.load."
        )
    return name


def _input_descriptor(
    recording: Recording, value: ir.Value, operand: MLOperand | None, initial: Array | None
) -> MLOperandDescriptor:
    declared = None if value.shape is None else dimensions(value.shape)
    if operand is None:
        recording.check_input_name(str(value.name))
        shape = (
            initial.shape if initial is not None else [size if isinstance(size, int) else 1 for size in declared or ()]
        )
        return MLOperandDescriptor(shape, _outer_type(value))
    what = f"the operand for input {quoted(value.name)}"
    shape = recording.own(what, operand).shape
    fits = declared is None or (
        len(declared) == len(shape)
        and all(size == own for size, own in zip(declared, shape, strict=True) if isinstance(size, int))
    )
    if not fits or operand.data_type != _outer_type(value):
        raise InvalidInputError(
            f"{what} is {operand.descriptor}, but the model wants {meta_of(value).description}.\n"
            f"Give it that shape, as {_outer_type(value)}."
        )
    return operand.descriptor


def _is_static(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and value.shape.is_static()


def _settle_output_shapes(model: ir.Model) -> None:
    """Follow the inputs' sizes through a copy of the model, computing its shape arithmetic as they become known."""
    copy, semantics = open_model(model).build(), Semantics()
    pipeline.normalize(copy, semantics)
    while True:
        fold_constants(copy.graph, semantics)
        infer_shapes(copy)
        known = [node for node in copy.graph if node.op_type == "Shape" and _is_static(node.inputs[0])]
        if not known:
            break
        for node in known:
            (measured,) = graphs.operands(node)
            sizes = np.array(meta_of(measured).shape, np.int64)
            part = sizes[node.attributes.get_int("start") : node.attributes.get_int("end")]
            graphs.make_constant(node.outputs[0], tensors.from_array(part), copy.graph)
        graphs.remove_nodes(copy.graph, known)
    for value, settled in zip(model.graph.outputs, copy.graph.outputs, strict=True):
        value.shape = settled.shape


def _output_descriptor(value: ir.Value, promised: Iterable[int] | None) -> MLOperandDescriptor:
    if value.shape is not None and value.shape.is_static():
        known = MLOperandDescriptor(value.shape.numpy(), _outer_type(value))
        if promised is not None and tuple(promised) != known.shape:
            raise InvalidInputError(f"output {quoted(value.name)} is {known}.\nLeave it out of output_shapes.")
        return known
    if promised is None:
        raise UnsupportedError(
            f"output {quoted(value.name)} is {meta_of(value).description}, and WebNN needs every size in advance.\n"
            "Give its shape in output_shapes."
        )
    return MLOperandDescriptor(promised, _outer_type(value))


def _move_nodes(graph: ir.Graph, entries: Mapping[ir.Value, ir.Value], recording: Recording) -> None:
    """Free the nodes and the constants from their graph, and make them read `entries` in the place of its inputs."""
    nodes = list(graph)
    graph.outputs.clear()
    graph.initializers.clear()
    graph.remove(nodes)
    for old, new in entries.items():
        graphs.redirect(old, new)
    recording.nodes.extend(nodes)
