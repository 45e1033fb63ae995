"""`OrtOpAttr`: a node's attributes as a plugin reads them, and as it makes them for an EPContext node."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from refrt.model import tensors
from refrt_capi.abi import c
from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.abi.slots import fill_bytes, getters, releases, slot
from refrt_capi.abi.table import CONSTANTS, ENUMS
from refrt_capi.api import values
from refrt_capi.api.schemas import Schema

_KIND_NAMES = {code: name.removeprefix("ORT_OP_ATTR_") for name, code in ENUMS["OrtOpAttrType"].items()}
_NUMBERS = {"INT": np.int64, "INTS": np.int64, "FLOAT": np.float32, "FLOATS": np.float32}


class OpAttr(Handle):
    def __init__(self, name: str, kind: str, value: Any) -> None:
        """`kind` is the name of an `ir.AttributeType`."""
        self.name, self.kind, self.value = name, kind, value
        self.code = CONSTANTS.get(f"ORT_OP_ATTR_{kind}", 0)

    def expect(self, kind: str) -> Any:
        if kind != self.kind:
            raise SlotError(f"the attribute {self.name!r} is {self.kind}, not {kind}")
        return self.value

    def new_tensor(self) -> values.Value:
        """A copy, which the plugin owns."""
        return values.from_array(tensors.to_array(self.expect("TENSOR")).copy()).give()

    def content(self) -> bytes:
        if self.kind in _NUMBERS:
            return np.array(self.value, _NUMBERS[self.kind]).tobytes()
        if self.kind == "STRING":
            return c.encode(self.value)
        if self.kind == "STRINGS":
            return b"".join(c.encode(text) + b"\0" for text in self.value)
        raise SlotError(f"the attribute {self.name!r} is {self.kind}, which has no plain bytes")


def with_defaults(given: Iterable[OpAttr], schema: Schema | None) -> dict[str, OpAttr]:
    """A node's attributes and, as in onnxruntime, its schema's defaults for the others."""
    found = {attribute.name: attribute for attribute in given}
    for name, default in schema.attributes.items() if schema else ():
        if name not in found and default is not None:
            found[name] = OpAttr(name, default.type.name, default.value)
    return found


@slot
def ReadOpAttr(attribute: OpAttr, code: int, target: int, room: int, size: c.Pointer) -> None:
    """A string has no NUL here. Too small a buffer is how a plugin asks for the size."""
    size[0] = 0
    attribute.expect(_KIND_NAMES.get(code, str(code)))
    content = attribute.content()
    size[0] = len(content)
    fill_bytes(target, room, content)


@slot
def OpAttr_GetTensorAttributeAsOrtValue(attribute: OpAttr) -> values.Value:
    return attribute.new_tensor()


@slot
def CreateOpAttr(name: str, data: int, length: int, code: int) -> OpAttr:
    kind = _KIND_NAMES.get(code, str(code))
    value: Any
    if length < 0 or (length and not data):
        raise SlotError(f"got no data for the attribute {name!r}")
    if kind in _NUMBERS:
        dtype, count = np.dtype(_NUMBERS[kind]), length if kind.endswith("S") else 1
        numbers = np.frombuffer(c.read_bytes(data, count * dtype.itemsize), dtype).tolist()
        value = numbers if kind.endswith("S") else numbers[0]
    elif kind == "STRING":
        value = c.read_bytes(data, length).decode(errors="surrogateescape")
    elif kind == "STRINGS":
        value = [c.read_text(c.ffi.cast("uintptr_t*", data)[index]) for index in range(length)]
    else:
        raise SlotError(f"cannot make an attribute of the type {kind}")
    return OpAttr(name, kind, value).give()


getters(OpAttr, OpAttr_GetName="name", OpAttr_GetType="code")
releases(OpAttr)
