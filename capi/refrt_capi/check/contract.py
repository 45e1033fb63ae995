"""Checks that a plugin keeps the contract of the interface. Each check wants a process to itself."""

import contextlib
import functools
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from refrt.errors import RefrtError
from refrt.values import dtypes
from refrt.values.arrays import Array, describe
from refrt_capi.abi import c, handles, trace
from refrt_capi.abi.native import ContractError
from refrt_capi.api import values
from refrt_capi.api.allocators import HOST_POOL
from refrt_capi.api.devices import MemoryInfo
from refrt_capi.check import streams
from refrt_capi.check.guards import has_addresses
from refrt_capi.check.holdings import in_use
from refrt_capi.check.subject import Subject
from refrt_capi.host import registry
from refrt_capi.host.memory import PluginMemory
from refrt_capi.host.provider import PluginProvider

_BLOCK_SIZES = (1, 4, 100, 256, 256, 4097, 65_540, 1 << 20)
_BYTE = np.dtype(np.uint8)
_COPIED = {
    dtypes.FLOAT32: (1, 4, 1023, 1024, 1025, 100_003, 2_100_001),
    dtypes.FLOAT16: (7,),
    dtypes.INT64: (33,),
    _BYTE: (1, 3, 65_537),
}


class _NotApplicable(Exception):
    """The plugin has nothing that this check could test."""


@dataclass
class Outcome:
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: str | None = None


def run_check(subject: Subject, name: str) -> Outcome:
    """Run one of `CHECKS`, release the library, and see what is left."""
    outcome = Outcome()
    try:
        load(subject)
        with contextlib.closing(subject.create()) as provider:
            outcome.findings.extend(CHECKS[name](subject, provider))
    except _NotApplicable as reason:
        outcome.skipped = str(reason)
    except RefrtError as error:
        outcome.findings.append(str(error))
    return audit(outcome)


_held_since_loading: set[int] = set()


@functools.cache
def load(subject: Subject) -> str:
    """Gives the provider's name. What the plugin holds by then it holds once a process, which does little harm."""
    with contextlib.closing(subject.create()) as provider:
        name = provider.name
    _held_since_loading.update(handles.owned)
    gc.freeze()  # Collections, which each count of leaks needs, are then quick.
    return name


def check_loading(subject: Subject) -> Outcome:
    """Raises for a library that cannot be checked at all. A breach of the contract is a finding."""
    try:
        load(subject)
    except ContractError as error:
        return Outcome([str(error)])
    return audit(Outcome())


def start_session(subject: Subject) -> str:
    """Raises if the plugin makes no `OrtEp`. Gives its name as a provider."""
    name = load(subject)
    with contextlib.closing(subject.create()) as provider:
        provider.ep.check_open()
    return name


def takes_offsets(subject: Subject) -> bool:
    """Whether a tensor may start within a block of the device's memory. If not, the process may die of the attempt."""
    with contextlib.closing(subject.create()) as provider:
        return provider.ep.memory is not None and has_addresses(provider.ep.memory)


def audit_process(subject: Subject) -> Outcome:
    return audit(Outcome())


def audit(outcome: Outcome) -> Outcome:
    gc.collect()
    try:
        registry.close_all()
    except RefrtError as error:
        outcome.findings.append(str(error))
    outcome.findings += trace.violations
    for early, found in ((True, outcome.notes), (False, outcome.findings)):
        kinds = Counter(type(item).__name__ for n, item in handles.owned.items() if (n in _held_since_loading) == early)
        when = "made while loading" if early else "made after loading"
        if count := kinds.pop("Status", 0):
            outcome.notes.append(f"{count} OrtStatus {when} and not given to ReleaseStatus: leaked, or freed directly")
        found += [f"{count} Ort{kind} {when} and never released" for kind, count in kinds.items()]
    if HOST_POOL.blocks:
        outcome.findings.append(f"{len(HOST_POOL.blocks)} blocks of the host's allocator were never freed")
    outcome.notes += [f"it calls {place}, which refrt does not implement" for place in trace.missing_slots]
    return outcome


def _structs(subject: Subject, provider: PluginProvider) -> Iterator[str]:
    """Making the `OrtEp` has checked the versions and the required functions."""
    ep = provider.ep
    for native, name in ((ep.factory, "GetName"), (ep.factory, "GetVendor"), (ep.native, "GetName")):
        if not native.text(name):
            yield f"{native.struct}.{name} gives no text"
    for name in ("GetVendorId", "GetVersion", "CreateDataTransfer", "IsStreamAware"):
        if not ep.factory.has(name):
            yield f"OrtEpFactory.{name} is NULL, but onnxruntime may call it"
    if ep.native.has("Compile") and not ep.native.has("ReleaseNodeComputeInfos"):
        yield "OrtEp.ReleaseNodeComputeInfos is NULL, though there is Compile"
    if not ep.native.has("Compile") and ep.registry is None:
        yield "the OrtEp has neither Compile nor a kernel registry, so it can run nothing"


def _device_memory(provider: PluginProvider) -> PluginMemory:
    if provider.ep.memory is None:
        raise _NotApplicable("it works in host memory")
    return provider.ep.memory


def _allocator(subject: Subject, provider: PluginProvider) -> Iterator[str]:
    memory = _device_memory(provider)
    pool, before = memory.pool, in_use(memory)
    if handles.resolve(pool.native.call("Info"), MemoryInfo, "the caller of Info").device != pool.info.device:
        yield "OrtAllocator.Info describes another device than the one that the allocator was made for"
    blocks = [pool.allocate(size) for size in _BLOCK_SIZES]
    if len(set(blocks)) < len(blocks):
        yield "OrtAllocator.Alloc gave out one block twice"
    if 0 < (counted := in_use(memory) - before) < sum(_BLOCK_SIZES):
        yield f"OrtAllocator.Alloc was asked for {sum(_BLOCK_SIZES):,} bytes, but has only {counted:,} more in use"
    for address in blocks:
        pool.free(address)
    if (grown := in_use(memory) - before) > 0:
        yield f"the allocator has {grown:,} more bytes in use after all its blocks were freed"


def _transfer(subject: Subject, provider: PluginProvider) -> Iterator[str]:
    memory = _device_memory(provider)
    random = np.random.default_rng(0)
    arrays = [random.integers(1, 120, n * t.itemsize, _BYTE).view(t) for t, sizes in _COPIED.items() for n in sizes]
    tensors = [memory.upload(array) for array in arrays]  # All at once, so that blocks which overlap show.
    for array, tensor in zip(arrays, tensors, strict=True):
        if not np.array_equal(memory.download(tensor), array):
            yield f"{describe(array)} comes back changed from a copy to the device and back"
            return
    if memory.transfer.call("CanCopy", memory.pool.info.device, memory.pool.info.device):
        for array, tensor in zip(arrays, tensors, strict=True):
            memory.copy_into(twin := memory.upload(np.zeros_like(array)), tensor)
            if not np.array_equal(memory.download(twin), array):
                yield f"{describe(array)} is changed by a copy within the device, which CanCopy offers"
                return
    yield from _batched_transfer(memory, [array for array in arrays if array.dtype == dtypes.FLOAT32][:3])


def _batched_transfer(memory: PluginMemory, arrays: list[Array]) -> Iterator[str]:
    """onnxruntime copies all of a run's feeds in one call."""
    sources = [values.from_array(array) for array in arrays]
    targets = [memory.upload(np.zeros_like(array)) for array in arrays]
    sides = (c.addresses(value.handle for value in side) for side in (sources, targets))
    memory.transfer.call("CopyTensors", *sides, c.ffi.NULL, len(arrays))
    if not all(map(np.array_equal, map(memory.download, targets), arrays)):
        yield f"OrtDataTransferImpl.CopyTensors does not copy each tensor when it is given {len(arrays)} at once"


def _streams(subject: Subject, provider: PluginProvider) -> Iterator[str]:
    if not provider.stream_count:
        raise _NotApplicable("it has no streams")
    return streams.check(provider, _device_memory(provider))


CHECKS: dict[str, Callable[[Subject, PluginProvider], Iterator[str]]] = {
    "structs": _structs,
    "allocator": _allocator,
    "data transfer": _transfer,
    "streams": _streams,
}
