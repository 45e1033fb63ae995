"""How a plugin says what it runs: the definitions in its kernel registry, and its answer to `GetCapability`."""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from refrt.model import graphs
from refrt_capi.abi import c, handles
from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.abi.slots import getters, releases, slot
from refrt_capi.api import types
from refrt_capi.api.devices import DEFAULT_MEM_TYPE
from refrt_capi.api.schemas import MAX_OPSET, normalize_domain
from refrt_capi.api.views import Node, nodes_at


class DataType(Handle):
    def __init__(self, code: int) -> None:
        self.code = code


@dataclass
class Definition:
    operator: str = ""
    domain: str = ""
    provider: str = ""
    versions: tuple[int, int] = (1, MAX_OPSET)
    constraints: dict[str, frozenset[int]] = field(default_factory=dict)
    """The element types allowed for a type variable, or for a parameter by its name."""
    input_memory: dict[int, int] = field(default_factory=dict)
    output_memory: dict[int, int] = field(default_factory=dict)

    def covers(self, node: Node) -> bool:
        """An open range means its first version alone: the plugin cannot know what later ones changed."""
        first, last = self.versions
        if not (node.since_version == first or first <= node.since_version <= last < MAX_OPSET):
            return False
        return all(code in self.constraints[name] for name, code in _typed_names(node) if name in self.constraints)


def _typed_names(node: Node) -> Iterator[tuple[str, int]]:
    """The element types of a node's operands, under each name by which a constraint may refer to them."""
    if node.schema is None:  # For an operator of the plugin's own, only custom tells what a name refers to.
        first = node.node.inputs[0] if node.node.inputs else None
        yield from ((name, _code(first)) for name in ("T", "T1") if first is not None)
        return
    for formals, operands in ((node.schema.inputs, node.node.inputs), (node.schema.outputs, node.node.outputs)):
        for position, value in enumerate(operands):
            if value is not None and value.name and formals:
                formal = formals[min(position, len(formals) - 1)]
                yield from ((name, _code(value)) for name in (formal.type_str, formal.name))


def _code(value: ir.Value) -> int:
    return types.element_code(value.type.dtype) if isinstance(value.type, ir.TensorType) else 0


class KernelDefBuilder(Handle):
    def __init__(self) -> None:
        self.definition = Definition()


class KernelDef(Handle):
    def __init__(self, definition: Definition, create: int = 0, state: int = 0) -> None:
        """In a registry it also has the function that makes the kernel, and that function's first argument."""
        self.definition, self.create, self.state = definition, create, state


class KernelRegistry(Handle):
    def __init__(self) -> None:
        self.kernels: dict[tuple[str, str], list[KernelDef]] = defaultdict(list)

    def find(self, node: Node, provider: str) -> KernelDef | None:
        candidates = self.kernels.get((node.node.domain, node.node.op_type), ())
        return next((k for k in candidates if k.definition.provider == provider and k.definition.covers(node)), None)


@dataclass(frozen=True)
class Fusion:
    nodes: list[Node]
    drop_constants: bool


class EpGraphSupportInfo(Handle):
    def __init__(self, registry: KernelRegistry | None, provider: str) -> None:
        self.registry, self._provider = registry, provider
        self.fusions: list[Fusion] = []
        self.singles: list[Node] = []

    def kernel_for(self, node: Node) -> KernelDef | None:
        """Control flow stays with the host, which then offers the bodies to the plugin."""
        return None if not self.registry or graphs.subgraphs(node.node) else self.registry.find(node, self._provider)


@slot
def EpGraphSupportInfo_AddNodesToFuse(support: EpGraphSupportInfo, array: c.Pointer, count: int, options: int) -> None:
    if not count or not array:
        raise SlotError("needs at least one node")
    drop = options and c.ffi.cast(c.struct_type("OrtNodeFusionOptions"), options).drop_constant_initializers
    support.fusions.append(Fusion(nodes_at(array, count, "EpGraphSupportInfo_AddNodesToFuse"), bool(drop)))


@slot
def EpGraphSupportInfo_AddSingleNode(support: EpGraphSupportInfo, node: Node) -> None:
    support.singles.append(node)


@slot
def EpGraphSupportInfo_LookUpKernel(support: EpGraphSupportInfo, node: Node) -> KernelDef | None:
    return support.kernel_for(node)


@functools.cache
def _data_type(code: int) -> DataType:
    return DataType(code)


@slot
def GetTensorDataType(code: int) -> DataType:
    return _data_type(code)


@slot
def CreateKernelRegistry() -> KernelRegistry:
    return KernelRegistry().give()


@slot
def KernelRegistry_AddKernel(registry: KernelRegistry, kernel: KernelDef, create: int, state: int) -> None:
    if not create:
        raise SlotError("got NULL for the function that creates the kernel")
    definition = kernel.definition
    registry.kernels[definition.domain, definition.operator].append(KernelDef(definition, create, state))


@slot
def CreateKernelDefBuilder() -> KernelDefBuilder:
    return KernelDefBuilder().give()


@slot
def KernelDefBuilder_SetOperatorType(builder: KernelDefBuilder, operator: str) -> None:
    builder.definition.operator = operator


@slot
def KernelDefBuilder_SetDomain(builder: KernelDefBuilder, domain: str) -> None:
    builder.definition.domain = normalize_domain(domain)


@slot
def KernelDefBuilder_SetSinceVersion(builder: KernelDefBuilder, first: int, last: int) -> None:
    builder.definition.versions = first, last


@slot
def KernelDefBuilder_SetExecutionProvider(builder: KernelDefBuilder, provider: str) -> None:
    builder.definition.provider = provider


@slot
def KernelDefBuilder_SetInputMemType(builder: KernelDefBuilder, position: int, mem_type: int) -> None:
    builder.definition.input_memory[position] = mem_type


@slot
def KernelDefBuilder_SetOutputMemType(builder: KernelDefBuilder, position: int, mem_type: int) -> None:
    builder.definition.output_memory[position] = mem_type


@slot
def KernelDefBuilder_AddTypeConstraint(builder: KernelDefBuilder, name: str, array: c.Pointer, count: int) -> None:
    allowed = (handles.resolve(array[i], DataType, "KernelDefBuilder_AddTypeConstraint") for i in range(count))
    builder.definition.constraints[name] = frozenset(kind.code for kind in allowed)


@slot
def KernelDefBuilder_AddInputOutputAliases(
    builder: KernelDefBuilder, inputs: c.Pointer, outputs: c.Pointer, count: int
) -> None:
    """An alias permits the host to reuse an input's buffer. This host never does, since feeds must stay unchanged."""


slot(KernelDefBuilder_AddInputOutputAliases, "KernelDefBuilder_AddInputOutputMutableAliases")


@slot
def KernelDefBuilder_Build(builder: KernelDefBuilder) -> KernelDef:
    return KernelDef(copy.deepcopy(builder.definition)).give()


@slot
def KernelDef_GetInputMemType(kernel: KernelDef, position: int) -> int:
    return kernel.definition.input_memory.get(position, DEFAULT_MEM_TYPE)


@slot
def KernelDef_GetOutputMemType(kernel: KernelDef, position: int) -> int:
    return kernel.definition.output_memory.get(position, DEFAULT_MEM_TYPE)


getters(
    KernelDef,
    KernelDef_GetOperatorType="definition.operator",
    KernelDef_GetDomain="definition.domain",
    KernelDef_GetSinceVersion="definition.versions",
    KernelDef_GetExecutionProvider="definition.provider",
)
releases(KernelRegistry, KernelDefBuilder, KernelDef)
