"""All that the host has of `OrtModelEditorApi`: the EPContext nodes that a plugin makes, and lone value infos."""

from refrt_capi.abi import c, handles
from refrt_capi.abi.slots import releases, slot
from refrt_capi.api.attributes import OpAttr, with_defaults
from refrt_capi.api.schemas import MAX_OPSET, find_schema
from refrt_capi.api.types import TypeInfo
from refrt_capi.api.views import Node, ValueInfo


class NewNode(Node):
    """A node that the plugin has made, which it can only hand to the host or release."""

    def __init__(
        self, domain: str, operator: str, name: str, inputs: list[str], outputs: list[str], attributes: list[OpAttr]
    ) -> None:
        self.operator, self.name = f"{domain}::{operator}", name
        self.input_names, self.output_names = inputs, outputs
        self.by_name = with_defaults(attributes, find_schema(domain, operator, MAX_OPSET))


@slot
def CreateNode(
    operator: str,
    domain: str,
    name: str,
    inputs: c.Pointer,
    input_count: int,
    outputs: c.Pointer,
    output_count: int,
    attributes: c.Pointer,
    attribute_count: int,
) -> Node:
    """The header has the attributes copied. Plugins differ in whether they then release them, and both will do."""
    given = [handles.take(attributes[index], OpAttr, "CreateNode") for index in range(attribute_count)]
    for attribute in given:
        attribute.may_be_released = True
    read = [c.read_text(inputs[index]) for index in range(input_count)]
    written = [c.read_text(outputs[index]) for index in range(output_count)]
    return NewNode(domain, operator, name, read, written, given).give()


class LoneValueInfo(ValueInfo):
    """A name and a type that belong to no graph. The C++ API describes a session's inputs and outputs so."""

    def __init__(self, name: str, type_info: TypeInfo) -> None:
        self.name, self.type_info = name, type_info


@slot
def CreateValueInfo(name: str, type_info: TypeInfo) -> LoneValueInfo:
    return LoneValueInfo(name, type_info.copy()).give()


releases(ValueInfo)
