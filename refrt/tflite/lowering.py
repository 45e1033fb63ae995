"""Lowers a whole TFLite model: chooses the entry point, names its inputs and outputs, and exposes its state."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from refrt import limits
from refrt._version import __version__
from refrt.errors import InvalidInputError, InvalidModelError, UnsupportedError, listed, quoted, suggestion
from refrt.model.source import read_file
from refrt.tflite import interface
from refrt.tflite.export import to_graph
from refrt.tflite.graph import Term
from refrt.tflite.inference import IR_VERSION, Shape
from refrt.tflite.interface import LoweredModel, Port
from refrt.tflite.operand import Operand, expect
from refrt.tflite.program import Program
from refrt.tflite.reader import Model, Signature, Subgraph, Tensor, read_model
from refrt.tflite.walker import Walker
from refrt.values.dtypes import DType


def lower(
    model: str | os.PathLike[str] | bytes | bytearray | memoryview,
    signature: str | None = None,
    *,
    reference_rounding: bool = False,
) -> LoweredModel:
    """A TFLite model in standard ONNX.

    Args:
        model: A path, or the file's bytes.
        signature: The key of the signature to lower. By default, it is the main subgraph, under its tensors' names.
        reference_rounding: Let quantized convolutions, products, sums and means round exactly as LiteRT's reference
            kernels do. It is slower, since it takes int64 arithmetic in place of QLinearConv and its like.
    """
    with limits.exhaustion_reported(), np.errstate(all="ignore"):
        parsed = _read(model)
        entry = _main_entry(parsed.subgraphs[0]) if signature is None else _signature_entry(parsed, signature)
        # A variable that leaves a call with another shape than it entered must be lowered again, with a looser one.
        shapes: dict[str, Shape | None] = {}
        while True:
            program = Walker(parsed, shapes, reference_rounding)
            inputs, outputs = _trace(program, parsed.subgraphs[entry.subgraph], entry)
            if not (loosened := program.loosened_shapes()):
                return _assemble(parsed, entry, program, inputs, outputs)
            shapes |= loosened


def _read(model: object) -> Model:
    if isinstance(model, bytes | bytearray | memoryview):
        return read_model(bytes(model))
    if isinstance(model, str | os.PathLike):
        return read_model(read_file(model), quoted(os.fspath(model)))
    raise InvalidInputError(f"a TFLite model is a path or bytes, not {type(model).__name__}.")


def _main_entry(subgraph: Subgraph) -> Signature:
    ports = dict.fromkeys([*subgraph.inputs, *subgraph.outputs])
    names = _distinct({index: subgraph.tensors[index].name for index in ports})
    inputs, outputs = ([(names[i], i) for i in dict.fromkeys(side)] for side in (subgraph.inputs, subgraph.outputs))
    return Signature(0, inputs, outputs)


def _distinct(names: Mapping[int, str]) -> dict[int, str]:
    counts = Counter(names.values())
    kept = {index: name for index, name in names.items() if name and counts[name] == 1}
    return {index: kept.get(index) or _unused(f"tensor_{index}", kept.values()) for index in names}


def _unused(name: str, taken: Iterable[str]) -> str:
    others = set(taken)
    while name in others:
        name += "_"
    return name


def _signature_entry(model: Model, key: str) -> Signature:
    if not isinstance(key, str) or key not in model.signatures:
        raise InvalidInputError(
            f"the model has no signature {quoted(key)}.{suggestion(key, model.signatures)}\n"
            f"Its signatures are {listed(model.signatures)}."
        )
    signature = model.signatures[key]
    for side in (signature.inputs, signature.outputs):
        expect(all(dict(side)) and len(dict(side)) == len(side), f"signature {quoted(key)} lacks or repeats a name.")
    # ONNX has one name space for both sides, and a signature has two.
    taken = [name for name, _ in (*signature.inputs, *signature.outputs)]
    outputs = [
        (_unused(f"{name}_output", taken) if dict(signature.inputs).get(name, index) != index else name, index)
        for name, index in signature.outputs
    ]
    return Signature(signature.subgraph, signature.inputs, outputs)


def _trace(program: Walker, subgraph: Subgraph, entry: Signature) -> tuple[dict[str, Term], dict[str, Term]]:
    terms = {index: _input(program, subgraph.tensors[index]) for index in subgraph.inputs}
    inputs_match = sorted(index for _, index in entry.inputs) == sorted(terms)
    if not inputs_match or not {index for _, index in entry.outputs} <= {*subgraph.outputs, *terms}:
        raise InvalidModelError("the signature does not match its subgraph's inputs and outputs.\nConvert it again.")
    values = {index: Operand(term) for index, term in terms.items()}
    values |= program.run_main(entry.subgraph, [values[index] for index in subgraph.inputs])
    for name, index in entry.outputs:
        _check_port(subgraph.tensors[index])
        if index in terms and values[index].stored is not terms[index]:
            raise InvalidModelError(f"an operator overwrites the input {quoted(name)}.\nConvert the model again.")
    return {name: terms[i] for name, i in entry.inputs}, {name: values[i].term for name, i in entry.outputs}


def _check_port(tensor: Tensor) -> DType:
    dtype = tensor.element.dtype
    if dtype is None or dtype.kind == "c":
        raise UnsupportedError(
            f"{quoted(tensor.name)} is a {tensor.element.name} input or output, which ONNX's operators cannot serve.\n"
            "Convert the model with real tensors at its ends."
        )
    return dtype


def _input(program: Program, tensor: Tensor) -> Term:
    return Term(program.graph, _check_port(tensor), tensor.signature or tensor.shape)


def _assemble(
    model: Model, entry: Signature, program: Program, inputs: dict[str, Term], outputs: dict[str, Term]
) -> LoweredModel:
    state, defaults = {}, {}
    for variable, term in program.state.items():
        name = _unused(f"state/{variable}", [*inputs, *outputs])
        inputs[name], defaults[name] = term, program.initial[variable]
        state[name] = _unused(f"next_state/{variable}", [*inputs, *outputs])
        outputs[state[name]] = program.read(variable)
    subgraph = model.subgraphs[entry.subgraph]
    graph = to_graph(program.graph.main, subgraph.name or "main", inputs, outputs, defaults)
    lowered = ir.Model(
        graph,
        ir_version=IR_VERSION,
        producer_name="refrt.tflite",
        producer_version=__version__,
        doc_string=model.description,
    )
    input_ports, output_ports = _ports(entry.inputs, subgraph.tensors), _ports(entry.outputs, subgraph.tensors)
    result = LoweredModel(lowered, input_ports, output_ports, state, tuple(model.signatures))
    lowered.metadata_props[interface.KEY] = interface.entry(result)
    return result


def _ports(side: Sequence[tuple[str, int]], tensors: Sequence[Tensor]) -> tuple[Port, ...]:
    def port(name: str, tensor: Tensor) -> Port:
        if (found := tensor.quantization) is None:
            return Port(name)
        return Port(name, tuple(found.scale.ravel().tolist()), tuple(found.zero_point.ravel().tolist()), found.axis)

    return tuple(port(name, tensors[index]) for name, index in side)
