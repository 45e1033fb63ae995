"""A GPU as the host sees it: an allocator, streams, and copies between the host's memory and the GPU's."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from refrt import _forks
from refrt.errors import ProviderError, RefrtError
from refrt.providers.context import RunContext
from refrt.providers.cuda import availability
from refrt.providers.protocol import Provider, ProviderSettings
from refrt.providers.registry import create_provider
from refrt.providers.streams import Stream
from refrt.values import dtypes
from refrt.values.dtypes import DType
from refrt_capi.abi import c, handles, trace
from refrt_capi.abi.handles import Handle
from refrt_capi.abi.host_api import HostApi
from refrt_capi.abi.slots import Exported, callback, slot, slot_of
from refrt_capi.abi.table import CONSTANTS
from refrt_capi.api.allocators import Allocator, Pool
from refrt_capi.api.devices import HardwareType, MemoryDevice, MemoryInfo
from refrt_capi.api.streams import ExportedStream
from refrt_capi.plugin.devices import EpTarget
from refrt_capi.plugin.tensors import Shape, array_at, form_of

_NVIDIA, _GPU = 0x10DE, CONSTANTS["OrtMemoryInfoDeviceType_GPU"]
_MAX_HELD_BYTES = 256 << 20
_COPIES = {"MemcpyFromHost": ("Input", "OrtMemTypeCPUInput"), "MemcpyToHost": ("Output", "OrtMemTypeCPUOutput")}
"""The nodes that onnxruntime puts on a device's borders, each with its operand that is on the host."""


def gpu_count() -> int:
    """Whether they work shows only in a session, so that registering the library stays quick."""
    try:
        return availability.device_count() if importlib.util.find_spec("cupy") else 0
    except ProviderError:
        return 0


def gpu_with(memory_device: int, gpus: Sequence["Gpu"]) -> "Gpu | None":
    """The one whose memory this `OrtMemoryDevice` is."""
    return next((gpu for gpu in gpus if gpu.host.MemoryDevice_AreEqual(memory_device, gpu.memory_device)), None)


class Gpu(EpTarget, Pool):
    """All of a host's sessions on this GPU share it."""

    options = ("use_tf32",)

    def __init__(self, host: HostApi, index: int) -> None:
        self.provider, self.index = f"cuda:{index}", index
        self.info = MemoryInfo("Cuda", device := MemoryDevice(_GPU, vendor_id=_NVIDIA, device_id=index))
        with c.strings("NVIDIA", self.info.name) as (vendor, name):
            super().__init__(host, host.CreateHardwareDevice(HardwareType.GPU, _NVIDIA, 0, vendor, 0))
            kind = device.type, device.vendor_id, index, device.memory_type
            self.host_info: int = host.CreateMemoryInfo_V2(name, *kind, 0, self.info.allocator_type)
        self.memory_device: int = host.MemoryInfo_GetMemoryDevice(self.host_info)
        self.blocks: dict[int, Any] = {}
        self.streams: dict[int, _HostStream] = {}
        """Those that the host has, by their native handles."""

    @_forks.cached_property
    def _own(self) -> Provider:
        """It runs nothing, but has the memory and makes the streams, which a host also uses outside its sessions."""
        return create_provider(self.provider, ProviderSettings())

    def new_ep_device(self, factory: int) -> int:
        host, metadata = self.host, self.host.new_pairs({"cuda_device_id": str(self.index)})
        device: int = host.CreateEpDevice(factory, self.hardware, metadata, 0)
        host.ReleaseKeyValuePairs(metadata)
        host.EpDevice_AddAllocatorInfo(device, self.host_info)
        return device

    def release(self) -> None:
        if "_own" in vars(self):
            self._own.close()
        self.host.ReleaseMemoryInfo(self.host_info)
        self.host.ReleaseHardwareDevice(self.hardware)

    # Memory

    def new_allocator(self) -> Allocator:
        return _GpuAllocator(self).give()

    def allocate(self, size: int, stream: Handle | None = None) -> int:
        """NULL is the only way to tell the host of a failure."""
        try:
            block = self._own.memory.allocate((size,), dtypes.UINT8)
        except RefrtError as error:
            trace.log.warning("%s", error)
            return 0
        address: int = block.__cuda_array_interface__["data"][0]
        self.blocks[address] = block
        return address

    def free(self, address: int) -> bool:
        """A host frees a tensor as soon as its last reader is queued, and does not say on which stream."""
        if (block := self.blocks.pop(address, None)) is None:
            return False
        for stream in list(self.streams.values()):
            stream.hold(block)
        return True

    def tensor_at(self, address: int, shape: Shape, dtype: DType) -> Any:
        return self._own.memory.tensor_at(address, shape, dtype)

    def copy(self, source: int, target: int, stream: Stream) -> None:
        """From one `OrtValue` to another. One of them may be on the host, and is not used after this returns."""
        host, memory = self.host, self._own.memory
        if not (size := host.GetTensorSizeInBytes(source)):
            return
        reads_here, writes_here = (gpu_with(host.Value_GetMemoryDevice(value), [self]) for value in (source, target))
        content = (self.tensor_at if reads_here else array_at)(host.GetTensorData(source), (size,), dtypes.UINT8)
        address = host.GetTensorMutableData(target)
        if writes_here:
            content = content if reads_here else memory.upload(content, stream)
            memory.copy_into(self.tensor_at(address, (size,), dtypes.UINT8), content, stream)
        else:
            array_at(address, (size,), dtypes.UINT8)[:] = memory.download(content, stream)

    # Streams

    def new_stream(self) -> ExportedStream:
        stream = _HostStream(self._own.create_stream(), self)
        self.streams[stream.native_handle] = stream
        return stream.give()

    @contextlib.contextmanager
    def queueing(self, handle: int) -> Iterator[Stream]:
        """The stream with this native handle. Without one, or after a failure, the work is done when the block ends."""
        if not handle:
            with _HostStream(self._own.create_stream(), self).give() as own:
                yield own.stream
                own.flush()
            return
        if handle not in self.streams:
            raise ProviderError("the session's stream is another provider's.\nGive a session one provider for GPUs.")
        stream = self.streams[handle]
        stream.is_busy = True
        try:
            yield stream.stream
        except BaseException:
            stream.flush()  # The host does not.
            raise

    def run(self, kernel_context: int, work: Callable[[RunContext], None]) -> None:
        context = RunContext()
        with self.queueing(self.host.KernelContext_GetGPUComputeStream(kernel_context)) as context.stream:
            work(context)

    def new_kernel_registry(self, provider_name: str) -> int:
        host, registry = self.host, self.host.CreateKernelRegistry()
        for operator, (side, mem_type) in _COPIES.items():
            builder = host.CreateKernelDefBuilder()
            with c.strings(operator, "", provider_name) as (name, domain, provider):
                host.KernelDefBuilder_SetOperatorType(builder, name)
                host.KernelDefBuilder_SetDomain(builder, domain)
                host.KernelDefBuilder_SetExecutionProvider(builder, provider)
            host.KernelDefBuilder_SetSinceVersion(builder, 1, 1)
            getattr(host, f"KernelDefBuilder_Set{side}MemType")(builder, 0, CONSTANTS[mem_type])
            definition = host.KernelDefBuilder_Build(builder)
            host.KernelRegistry_AddKernel(registry, definition, callback("OrtKernelCreateFunc"), self._copier.handle)
            host.ReleaseKernelDef(definition)
            host.ReleaseKernelDefBuilder(builder)
        return int(registry)

    @_forks.cached_property
    def _copier(self) -> "_CopyKernel":
        return _CopyKernel(self)


class _HostStream(ExportedStream):
    """It keeps the blocks that were freed while it had work queued, until that is done."""

    def __init__(self, stream: Stream, gpu: Gpu) -> None:
        super().__init__(stream, owned=True, host=gpu.host)
        self._gpu, self.native_handle = gpu, stream.handle
        self.is_busy = False
        self._held: list[Any] = []

    def hold(self, block: Any) -> None:
        """Any thread may call. A caller who has told the host not to wait would otherwise fill the memory."""
        if self.is_busy:
            self._held.append(block)
            if sum(held.size for held in self._held) > _MAX_HELD_BYTES:
                held, self._held = self._held, []
                self.stream.flush()
                held.clear()

    def flush(self) -> None:
        self.stream.flush()
        self.is_busy, self._held = False, []

    def on_release(self) -> None:
        self.flush()
        self._gpu.streams.pop(self.native_handle, None)
        super().on_release()


class _GpuAllocator(Allocator):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu, gpu.host)
        self._gpu = gpu

    def info(self) -> int:
        return self._gpu.host_info

    def new_statistics(self) -> int:
        return self._gpu.host.new_pairs({"InUse": str(sum(block.size for block in list(self._gpu.blocks.values())))})


class DataTransfer(Exported):
    struct = "OrtDataTransferImpl"
    host: HostApi

    def __init__(self, host: HostApi, gpus: Sequence[Gpu]) -> None:
        super().__init__(host)
        self._gpus = gpus

    def gpu_for(self, *sides: int) -> Gpu | None:
        """The GPU that copies between two `OrtMemoryDevice`s: each must be its own memory or the host's."""
        host = self.host
        kinds = {side: (host.MemoryDevice_GetDeviceType(side), host.MemoryDevice_GetMemoryType(side)) for side in sides}
        involved = {gpu_with(side, self._gpus) for side, kind in kinds.items() if not MemoryDevice(*kind).on_host}
        return involved.pop() if len(involved) == 1 else None


@slot_of("OrtDataTransferImpl")
def CanCopy(transfer: DataTransfer, source: int, target: int) -> bool:
    return transfer.gpu_for(source, target) is not None


@slot_of("OrtDataTransferImpl")
def CopyTensors(transfer: DataTransfer, sources: c.Pointer, targets: c.Pointer, streams: c.Pointer, count: int) -> None:
    host = transfer.host
    for index in range(count):
        gpu = transfer.gpu_for(*map(host.Value_GetMemoryDevice, (sources[index], targets[index])))
        if gpu is None:
            raise ProviderError("tensors are copied only within one GPU, and between it and the host.")
        with gpu.queueing(host.SyncStream_GetHandle(streams[index]) if streams and streams[index] else 0) as stream:
            gpu.copy(sources[index], targets[index], stream)


class _CopyKernel(Exported):
    """MemcpyFromHost or MemcpyToHost."""

    struct = "OrtKernelImpl"

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu.host)
        self.gpu = gpu


@slot_of("callback")
def OrtKernelCreateFunc(pattern: _CopyKernel, info: int) -> _CopyKernel:
    return _CopyKernel(pattern.gpu).give()


@slot_of("OrtKernelImpl")
def Compute(kernel: _CopyKernel, kernel_context: int) -> None:
    gpu, host = kernel.gpu, kernel.gpu.host
    source = host.KernelContext_GetInput(kernel_context, 0)
    shape, _ = form_of(host, source)
    target = host.KernelContext_GetOutput(kernel_context, 0, list(shape), len(shape))
    with gpu.queueing(host.KernelContext_GetGPUComputeStream(kernel_context)) as stream:
        gpu.copy(source, target, stream)


def _release_transfer(address: int) -> None:
    handles.release(address, DataTransfer, "OrtDataTransferImpl.Release")


def _release_kernel(address: int) -> None:
    handles.release(address, _CopyKernel, "OrtKernelImpl.Release")


slot(_release_transfer, "OrtDataTransferImpl.Release")
slot(_release_kernel, "OrtKernelImpl.Release")
