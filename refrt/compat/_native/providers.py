"""An application's choice of providers: by name, by the options of CUDA, or among the devices of plugins."""

import functools

from refrt.compat import _providers
from refrt.compat._errors import Fail, failure, refusal
from refrt.compat._native.defining import read_pairs, releases, slot
from refrt.compat._native.environment import Env
from refrt.compat._native.options import SessionOptions
from refrt.compat._providers import CPU, CUDA, GPU_MEMORY, OrtEpDevice, get_available_providers, get_ep_devices
from refrt.errors import listed, quoted
from refrt_capi.abi import c, handles, slots
from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.abi.table import CONSTANTS
from refrt_capi.api.allocators import HOST_POOL, GetAllocatorWithDefaultOptions, allocate_texts
from refrt_capi.api.devices import EpDevice, HardwareDevice, HardwareType

_SUFFIX = "ExecutionProvider"
_CPU_POLICIES = [CONSTANTS[f"OrtExecutionProviderDevicePolicy_{name}"] for name in ("DEFAULT", "PREFER_CPU")]
_NO_LIMIT = 2**64 - 1
c.ffi.cdef("""
    struct OrtCUDAProviderOptions {
        int device_id, cudnn_conv_algo_search; size_t gpu_mem_limit;
        int arena_extend_strategy, do_copy_in_default_stream, has_user_compute_stream;
    };
""")  # Only its first fields.


class CUDAProviderOptions(Handle):
    def __init__(self) -> None:
        self.entries: dict[str, str] = {}


def append(options: SessionOptions, name: str, own: dict[str, str]) -> None:
    """Unlike the Python API, the C API fails for a provider that is not there. Clients then choose another."""
    wanted = name.removesuffix(_SUFFIX).lower()
    available = [CPU] if wanted == "cpu" else get_available_providers()  # Listing them all would start CUDA.
    found = next((known for known in available if known.removesuffix(_SUFFIX).lower() == wanted), None)
    if found is None:
        raise failure(Fail, f"the provider {quoted(name)} is not available.\nThere are {listed(available)}.")
    options.settings.add_provider(found, own)


@slot
def GetAvailableProviders() -> tuple[int, int]:
    names = get_available_providers()
    return allocate_texts(GetAllocatorWithDefaultOptions().handle, names), len(names)


@slot
def ReleaseAvailableProviders(names: c.Pointer, count: int) -> None:
    if names:
        if not HOST_POOL.holds(c.address_of(names)):
            raise SlotError("got a list that was released before, or was never made")
        for address in (*c.ffi.unpack(names, count), c.address_of(names)):
            HOST_POOL.free(address)


@slot
def SessionOptionsAppendExecutionProvider(
    options: SessionOptions, name: str, keys: c.Pointer, values: c.Pointer, count: int
) -> None:
    append(options, name, read_pairs(keys, values, count))


@slot
def SessionOptionsAppendExecutionProvider_CUDA(options: SessionOptions, address: int) -> None:
    if not address:
        raise SlotError("got NULL for an OrtCUDAProviderOptions")
    cuda = c.ffi.cast("struct OrtCUDAProviderOptions*", address)
    if cuda.has_user_compute_stream:
        raise refusal(f"a stream of the caller's for {CUDA}", "Leave it out.")
    limit = {} if cuda.gpu_mem_limit in (0, _NO_LIMIT) else {GPU_MEMORY: str(cuda.gpu_mem_limit)}
    append(options, CUDA, {"device_id": str(cuda.device_id), **limit})


@slot
def CreateCUDAProviderOptions() -> CUDAProviderOptions:
    return CUDAProviderOptions().give()


@slot
def UpdateCUDAProviderOptions(cuda: CUDAProviderOptions, keys: c.Pointer, values: c.Pointer, count: int) -> None:
    cuda.entries |= read_pairs(keys, values, count)


@slot
def SessionOptionsAppendExecutionProvider_CUDA_V2(options: SessionOptions, cuda: CUDAProviderOptions) -> None:
    append(options, CUDA, cuda.entries)


@slot
def SessionOptionsSetEpSelectionPolicy(options: SessionOptions, policy: int) -> None:
    """A policy is only a preference, and where there is nothing but the CPU, each chooses that."""
    if policy not in _CPU_POLICIES and get_available_providers() != [CPU]:
        raise refusal("provider selection policies", "Choose among the devices of GetEpDevices.")


@slot
def RegisterExecutionProviderLibrary(env: Env, name: str, path: str) -> None:
    _providers.register_execution_provider_library(name, path)


@slot
def UnregisterExecutionProviderLibrary(env: Env, name: str) -> None:
    _providers.unregister_execution_provider_library(name)


@functools.cache
def _built_in_devices() -> list[EpDevice]:
    """The CPU and the GPUs, which come before all plugins."""
    devices = []
    for own in get_ep_devices():
        if _providers.plugin_device_of(own) is None:
            at = own.device
            hardware = HardwareDevice(HardwareType(at.type), at.vendor_id, at.device_id, at.vendor, at.metadata)
            devices.append(device := EpDevice(hardware, own.ep_metadata, own.ep_options))
            device.ep_name, device.ep_vendor = own.ep_name, own.ep_vendor
    return devices


def _devices() -> dict[EpDevice, OrtEpDevice]:
    """Each device as the C API shows it, and as the Python API does."""
    return {_providers.plugin_device_of(own) or _built_in_devices()[at]: own for at, own in enumerate(get_ep_devices())}


@slot
def GetEpDevices(env: Env) -> tuple[int, int]:
    devices = _devices()
    return env.array("uintptr_t", (device.handle for device in devices)), len(devices)


@slot
def SessionOptionsAppendExecutionProvider_V2(
    options: SessionOptions, env: Env, devices: c.Pointer, count: int, keys: c.Pointer, values: c.Pointer, pairs: int
) -> None:
    known, place = _devices(), "OrtApi.SessionOptionsAppendExecutionProvider_V2"
    chosen = [known.get(handles.resolve(number, EpDevice, place)) for number in slots.read_addresses(devices, count)]
    if None in chosen:
        raise SlotError("got a device whose library is unregistered")
    options.settings.add_provider_for_devices([*filter(None, chosen)], read_pairs(keys, values, pairs))


releases(CUDAProviderOptions)
