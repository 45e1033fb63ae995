"""Cuts large weights out of a serialized model, so that protobuf neither parses nor copies them."""

from collections.abc import Collection, Iterator
from typing import TypeAlias

import onnx

from refrt.model.storage import OpenFile

LARGE = 16 << 10
"""The size in bytes from which a weight is kept outside the protobuf message."""

HELD_KEY = "refrt:held"
"""The `external_data` key that says where a weight went: its value indexes a table beside the message."""

Buffer: TypeAlias = bytes | OpenFile

# The fields, by number, through which one message leads to the next on the way to a tensor.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_RAW_DATA, _EXTERNAL_DATA = 9, 13
_LISTS = frozenset({7, 8, 9})  # An attribute's floats, ints and strings.
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_DEPTH = 100  # Protobuf's own; it refuses a deeper message.


class WireError(ValueError):
    """The bytes are no protobuf message."""


class TruncatedError(WireError):
    """A field reaches past the end of its message."""


def split_weights(data: Buffer) -> tuple[bytes, list[range]]:
    """The model without its large `raw_data` fields, and the byte ranges where those lie in `data`."""
    spans: list[range] = []
    return _rewrite(data, range(len(data)), "model", spans, 0), spans


def _rewrite(data: Buffer, span: range, message: str, spans: list[range], depth: int) -> bytes:
    pieces, copied = [], span.start
    for number, start, payload in _large_fields(data, span, _LISTS if message == "attribute" else ()):
        if message == "tensor" and number == _RAW_DATA:
            entry = onnx.StringStringEntryProto(key=HELD_KEY, value=str(len(spans)))
            spans.append(payload)
            replacement = _field(_EXTERNAL_DATA, entry.SerializeToString())
        elif number in _ROUTES[message] and depth < _MAX_DEPTH:
            replacement = _field(number, _rewrite(data, payload, _ROUTES[message][number], spans, depth + 1))
        else:
            continue
        pieces += [data[copied:start], replacement]
        copied = payload.stop
    return b"".join([*pieces, data[copied : span.stop]])


def _large_fields(data: Buffer, span: range, last: Collection[int]) -> Iterator[tuple[int, int, range]]:
    """The number, start and payload of each large length-delimited field.

    It stops at a field with a number among `last`. Each item of a list is a field, and a forest's lists have millions.
    """
    position = span.start
    while position < span.stop:
        start = position
        tag, position = _read_varint(data, position, span.stop)
        if tag >> 3 in last:
            return
        kind = tag & 7
        if tag >> 3 == 0 or kind not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise WireError(f"byte {start} starts no protobuf field")
        length = 8 if kind == _FIXED64 else 4
        if kind in (_VARINT, _DELIMITED):
            value, position = _read_varint(data, position, span.stop)
            length = value if kind == _DELIMITED else 0
        if position + length > span.stop:
            raise TruncatedError(f"a field at byte {start:,} needs {position + length - span.stop:,} more bytes")
        if length >= LARGE:
            yield tag >> 3, start, range(position, position + length)
        position += length


def _read_varint(data: Buffer, position: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise TruncatedError(f"it ends within a number, at byte {position:,}")
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise WireError(f"the number before byte {position:,} never ends")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _field(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(len(payload)) + payload
