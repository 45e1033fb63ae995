"""Cuts operators out of a TFLite file, as a file of their own that LiteRT runs.

The file is not written anew: its main subgraph gets other lists of operators, inputs and outputs. All weights stay.
"""

import functools
import struct
from collections.abc import Iterable, Sequence

from refrt._feeds import interface
from refrt.errors import UnsupportedError
from refrt.tflite.reader import Subgraph, read_model
from refrt.values.arrays import Value
from refrt_conformance.arbiter.program import Program, literally
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.backends.base import as_bytes
from refrt_conformance.diff.labels import Label, tflite_label

# Slots in the schema's tables Model and SubGraph.
_SUBGRAPHS, _SIGNATURES = 2, 7
_INPUTS, _OUTPUTS, _OPERATORS = 1, 2, 3
_WORD = 4
_UNPACKING = ("DENSIFY", "DEQUANTIZE")


class TflitePieces:
    """A node is an operator's position in the main subgraph, and a tensor goes by its index."""

    def __init__(self, trial: Trial) -> None:
        self._data, self._feeds = as_bytes(trial.model), trial.feeds
        self._main = read_model(self._data).subgraphs[0]
        self._unpackers: list[int] = []
        """The operators that only unpack weights. They go with their readers, for which weights must stay constant."""
        self.nodes: list[int] = []
        weights = {index for index, tensor in enumerate(self._main.tensors) if tensor.raw is not None}
        for position, operator in enumerate(self._main.operators):
            if operator.name in _UNPACKING and weights.issuperset(operator.inputs):
                weights.update(operator.outputs)
                self._unpackers.append(position)
            else:
                self.nodes.append(position)
        self._inputs, self._outputs = (list(dict.fromkeys(side)) for side in (self._main.inputs, self._main.outputs))

    def _read_by(self, nodes: Iterable[int]) -> list[int]:
        read = (index for node in nodes for index in self._main.operators[node].inputs if index is not None)
        return list(dict.fromkeys(read))

    def _written_by(self, nodes: Iterable[int]) -> list[int]:
        return list(dict.fromkeys(index for node in nodes for index in self._main.operators[node].outputs))

    def _file_of(self, nodes: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]) -> bytes:
        operators, needed = list(nodes), {*self._read_by(nodes), *outputs}
        for unpacker in reversed(self._unpackers):
            if not needed.isdisjoint(self._written_by([unpacker])):
                needed.update(self._read_by([unpacker]))
                operators.append(unpacker)
        return _rewritten(self._data, sorted(operators), inputs, outputs)

    @functools.cached_property
    def _traces(self) -> list[dict[int, Value]]:
        """For each data set, the inputs and every result that could be an input."""
        results = [index for index in self._written_by(self.nodes) if _can_be_fed(self._main, index)]
        exposed = self._file_of(self.nodes, self._inputs, results)
        program, names, traces = Program(exposed), _input_names(self._data), []
        for feeds in self._feeds:
            values = {index: feeds[name] for index, name in zip(self._inputs, names, strict=True)}
            outputs = program.run(_named(exposed, values.values()), literally)
            traces.append(values | dict(zip(results, outputs, strict=True)))
        return traces

    def ancestors(self, outputs: Sequence[str]) -> list[int]:
        names = [meta.name for meta in interface(self._data)[1]]
        needed = {index for index, name in zip(self._outputs, names, strict=True) if name in outputs}
        found = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(self._written_by([node])):
                needed.update(self._read_by([node]))
                found.append(node)
        return found[::-1]

    @property
    def members(self) -> list[int]:
        return self.nodes

    def stretch(self, nodes: Sequence[int]) -> Trial:
        return self.cut(nodes)

    def name_of(self, node: int) -> Label:
        return tflite_label(self._main, node)

    def cut(self, nodes: Sequence[int]) -> Trial:
        """A handle or a complex value cannot cross the cut. refrt then refuses the part, so it is not tried."""
        written, read = self._written_by(nodes), self._read_by(nodes)
        leaving = {*self._outputs, *self._read_by(set(self.nodes).difference(nodes))}
        inputs = [index for index in read if index in self._traces[0] and index not in written]
        outputs = [index for index in written if index in self._traces[0] and (index in leaving or index not in read)]
        if not outputs:
            raise UnsupportedError("these operators give no tensor.")
        part = self._file_of(nodes, inputs, outputs)
        return Trial(part, [_named(part, (values[index] for index in inputs)) for values in self._traces])


def _can_be_fed(main: Subgraph, index: int) -> bool:
    tensor = main.tensors[index]
    return tensor.element.dtype is not None and tensor.element.dtype.kind != "c" and not tensor.is_variable


def _input_names(data: bytes) -> list[str]:
    return [meta.name for meta in interface(data)[0]]


def _named(data: bytes, values: Iterable[Value]) -> dict[str, Value]:
    return dict(zip(_input_names(data), values, strict=True))


def _rewritten(original: bytes, operators: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]) -> bytes:
    """A FlatBuffer's offsets point only forward. So the operators are listed in place, and the tensors at its end."""
    data = bytearray(original) + bytes(-len(original) % _WORD)
    root = _follow(data, 0)
    main = _follow(data, _follow(data, _field(data, root, _SUBGRAPHS)) + _WORD)
    listing = _follow(data, _field(data, main, _OPERATORS))
    tables = [_follow(data, listing + _WORD * (1 + position)) for position in operators]
    offsets = [table - (listing + _WORD * (1 + position)) for position, table in enumerate(tables)]
    struct.pack_into(f"<{1 + len(offsets)}I", data, listing, len(offsets), *offsets)
    for slot, indices in ((_INPUTS, inputs), (_OUTPUTS, outputs)):
        if not (field := _field(data, main, slot)):
            raise UnsupportedError("the file has no place for a list of inputs or outputs.")
        struct.pack_into("<I", data, field, len(data) - field)
        data += struct.pack(f"<{1 + len(indices)}i", len(indices), *indices)
    if signatures := _field(data, root, _SIGNATURES):  # They name the old inputs and outputs.
        struct.pack_into("<I", data, _follow(data, signatures), 0)
    return bytes(data)


def _follow(data: bytearray, position: int) -> int:
    return position + int(struct.unpack_from("<I", data, position)[0])


def _field(data: bytearray, table: int, slot: int) -> int:
    """The position of a table's field, or 0 if it is absent."""
    vtable = table - struct.unpack_from("<i", data, table)[0]
    entry = _WORD + 2 * slot
    is_listed = entry < struct.unpack_from("<H", data, vtable)[0]
    offset = struct.unpack_from("<H", data, vtable + entry)[0] if is_listed else 0
    return table + offset if offset else 0
