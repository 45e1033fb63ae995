"""What a kernel sees: `OrtKernelInfo` while it is made, and `OrtKernelContext` while it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from refrt.values.dtypes import DType
from refrt_capi.abi import c
from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.abi.slots import fill, fill_text, getters, releases, slot
from refrt_capi.api import types, values
from refrt_capi.api.allocators import HOST_POOL, Allocator, Pool, allocate_texts, require_host_allocator
from refrt_capi.api.attributes import OpAttr
from refrt_capi.api.basics import KeyValuePairs, Logger
from refrt_capi.api.devices import DEFAULT_MEM_TYPE, MemoryInfo
from refrt_capi.api.streams import SyncStream
from refrt_capi.api.values import AnyValue, Value
from refrt_capi.api.views import Node


@dataclass(frozen=True)
class Surroundings:
    """What all the kernels of one `OrtEp` share."""

    ep: int
    logger: Logger
    config: Mapping[str, str]
    pool: Pool
    """Where tensors are, unless a kernel wants them on the host."""
    pools: Sequence[Pool]

    def pool_for(self, info: MemoryInfo) -> Pool:
        found = next((pool for pool in self.pools if pool.info.device == info.device), None)
        if found is None and not info.device.on_host:
            raise SlotError(f"the session has no allocator for {info.name!r}")
        return found or HOST_POOL


class NodeComputeContext(Handle):
    def __init__(self, name: str) -> None:
        self.name = name


@dataclass(eq=False)
class KernelInfo(Handle):
    node: Node
    constants: dict[int, Value]
    around: Surroundings

    def attribute(self, name: str) -> OpAttr:
        if name not in self.node.by_name:
            raise SlotError(f"the node has no attribute {name!r}", "ORT_FAIL")
        return self.node.by_name[name]


class SharedPrePackedWeightCache(Handle):
    """It takes over the blocks of one packed weight."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.addresses: list[int] = []
        self.sizes: list[int] = []

    def clear(self) -> None:
        while self.addresses:
            self.pool.free(self.addresses.pop())


class KernelContext(Handle):
    def __init__(
        self,
        inputs: Sequence[AnyValue | None],
        wanted: Sequence[tuple[DType, Pool] | None],
        stream: SyncStream | None,
        around: Surroundings,
    ) -> None:
        self.inputs, self.wanted, self.stream, self.around = inputs, wanted, stream, around
        self.outputs: dict[int, Value] = {}
        self.input_count, self.output_count = len(inputs), len(wanted)


@slot
def KernelContext_GetInput(context: KernelContext, position: int) -> AnyValue | None:
    return context.inputs[position] if position < context.input_count else None


@slot
def KernelContext_GetOutput(context: KernelContext, position: int, sizes: c.Pointer, rank: int) -> Value | None:
    wanted = context.wanted[position] if position < context.output_count else None
    if wanted is None:
        return None
    shape = values.read_shape(sizes, rank)
    if position not in context.outputs:
        context.outputs[position] = values.allocate(shape, *wanted, context.stream)
    if list(context.outputs[position].shape) != shape:
        raise SlotError(f"output {position} has the shape {list(context.outputs[position].shape)} already")
    return context.outputs[position]


@slot
def KernelContext_GetPreallocatedOutput(context: KernelContext, position: int) -> Value | None:
    """The host allocates no output before the kernel has told its shape."""
    if position >= context.output_count:
        raise SlotError(f"got the index {position}, but there are only {context.output_count} outputs")
    return context.outputs.get(position)


@slot
def KernelContext_GetGPUComputeStream(context: KernelContext) -> int:
    return context.stream.native_handle if context.stream else 0


@slot
def KernelContext_GetAllocator(context: KernelContext, info: MemoryInfo) -> Allocator:
    return Allocator(context.around.pool_for(info)).give()


@slot
def KernelContext_GetScratchBuffer(context: KernelContext, info: MemoryInfo, size: int) -> int:
    return context.around.pool_for(info).lend(size, context.stream)


@slot
def KernelContext_ParallelFor(context: KernelContext, function: int, total: int, batches: int, data: int) -> None:
    """The host has no pool of threads to lend, so the calling one does it all."""
    body = c.ffi.cast("void(*)(uintptr_t, size_t)", function)
    for index in range(total):
        body(data, index)


@slot
def KernelInfoGetAttribute_float(info: KernelInfo, name: str) -> float:
    return float(info.attribute(name).expect("FLOAT"))


@slot
def KernelInfoGetAttribute_int64(info: KernelInfo, name: str) -> int:
    return int(info.attribute(name).expect("INT"))


@slot
def KernelInfoGetAttribute_string(info: KernelInfo, name: str, target: int, size: c.Pointer) -> None:
    fill_text(target, size, info.attribute(name).expect("STRING"))


@slot
def KernelInfoGetAttribute_tensor(info: KernelInfo, name: str, allocator: int) -> Value:
    require_host_allocator(allocator)
    return info.attribute(name).new_tensor()


def _fill_numbers(target: c.Pointer, size: c.Pointer, numbers: Sequence[float]) -> None:
    room, size[0] = size[0], len(numbers)
    if target:
        fill(target, room, numbers)


@slot
def KernelInfoGetAttributeArray_float(info: KernelInfo, name: str, target: c.Pointer, size: c.Pointer) -> None:
    _fill_numbers(target, size, info.attribute(name).expect("FLOATS"))


@slot
def KernelInfoGetAttributeArray_int64(info: KernelInfo, name: str, target: c.Pointer, size: c.Pointer) -> None:
    _fill_numbers(target, size, info.attribute(name).expect("INTS"))


@slot
def KernelInfoGetAttributeArray_string(info: KernelInfo, name: str, allocator: int, target: c.Pointer) -> int:
    texts = list(info.attribute(name).expect("STRINGS"))
    if target:
        target[0] = allocate_texts(allocator, texts)
    return len(texts)


@slot
def KernelInfoGetConstantInput_tensor(info: KernelInfo, position: int) -> tuple[int, Value | None]:
    return position in info.constants, info.constants.get(position)


@slot
def KernelInfoGetAllocator(info: KernelInfo, mem_type: int) -> Allocator:
    return Allocator(info.around.pool if mem_type == DEFAULT_MEM_TYPE else HOST_POOL).give()


@slot
def KernelInfo_GetInputCount(info: KernelInfo) -> int:
    return len(info.node.inputs)


@slot
def KernelInfo_GetOutputCount(info: KernelInfo) -> int:
    return len(info.node.outputs)


@slot
def KernelInfo_GetInputName(info: KernelInfo, position: int, target: int, size: c.Pointer) -> None:
    fill_text(target, size, getattr(info.node.inputs[position], "name", ""))


@slot
def KernelInfo_GetOutputName(info: KernelInfo, position: int, target: int, size: c.Pointer) -> None:
    fill_text(target, size, getattr(info.node.outputs[position], "name", ""))


def _new_type_info(value: ir.Value | None) -> types.TypeInfo:
    if value is None:
        raise SlotError("the operand is omitted", "ORT_INVALID_GRAPH")
    return types.type_info(value).give()


@slot
def KernelInfo_GetInputTypeInfo(info: KernelInfo, position: int) -> types.TypeInfo:
    return _new_type_info(info.node.node.inputs[position])


@slot
def KernelInfo_GetOutputTypeInfo(info: KernelInfo, position: int) -> types.TypeInfo:
    return _new_type_info(info.node.node.outputs[position])


@slot
def KernelInfo_GetNodeName(info: KernelInfo, target: int, size: c.Pointer) -> None:
    fill_text(target, size, info.node.name)


@slot
def KernelInfo_GetOperatorDomain(info: KernelInfo, target: int, size: c.Pointer) -> None:
    fill_text(target, size, info.node.node.domain)


@slot
def KernelInfo_GetOperatorType(info: KernelInfo, target: int, size: c.Pointer) -> None:
    fill_text(target, size, info.node.node.op_type)


@slot
def KernelInfo_GetConfigEntries(info: KernelInfo) -> KeyValuePairs:
    return KeyValuePairs(info.around.config).give()


@slot
def SharedPrePackedWeightCache_StoreWeightData(
    cache: SharedPrePackedWeightCache, addresses: c.Pointer, sizes: c.Pointer, count: int
) -> None:
    if not (count and addresses and sizes):
        raise SlotError("needs at least one buffer")
    cache.clear()
    cache.addresses, cache.sizes = list(addresses[0:count]), list(sizes[0:count])


@slot
def CopyKernelInfo(info: KernelInfo) -> KernelInfo:
    return KernelInfo(info.node, info.constants, info.around).give()


getters(NodeComputeContext, NodeComputeContext_NodeName="name")
getters(
    KernelInfo,
    KernelInfo_GetOperatorSinceVersion="node.since_version",
    KernelInfo_GetLogger="around.logger",
    KernelInfo_GetEp="around.ep",
)
getters(
    KernelContext,
    KernelContext_GetInputCount="input_count",
    KernelContext_GetOutputCount="output_count",
    KernelContext_GetLogger="around.logger",
    KernelContext_GetSyncStream="stream",
)
releases(KernelInfo)
