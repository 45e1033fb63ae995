"""refrt as a plugin execution provider: what the library of `refrt_capi.library_path()` hands its two entry points to.

The *host* is whoever has loaded it: onnxruntime or refrt. It keeps the session, and the nodes that refrt leaves.

| Module | Holds |
|---|---|
| `factory` | `OrtEpFactory`: the devices on offer |
| `ep` | `OrtEp`: one session's options and providers |
| `reading`, `tensors` | The host's graphs and tensors, as refrt's |
| `claims` | Which nodes to take |
| `fused` | `OrtNodeComputeInfo`: runs one partition on the host's tensors |
| `devices`, `gpus` | The CPU; and GPUs, with their memory, streams and copies |
"""

import atexit
import ctypes

from refrt.errors import ProviderError
from refrt_capi.abi import c, handles, table
from refrt_capi.abi.host_api import OLDEST_HOST, HostApi
from refrt_capi.abi.slots import Exported
from refrt_capi.plugin import gpus
from refrt_capi.plugin.factory import CpuFactory, Factory, GpuFactory


def create_factories(name: int, base: int, logger: int, factories: int, room: int, count: int) -> int:
    """`CreateEpFactories`. Each argument is a word, and the result is the host's status."""
    host, made = HostApi(base), c.ffi.cast("size_t*", count)
    made[0] = 0
    try:
        if not host.is_supported:
            version = c.read_text(host.GetVersionString())
            raise ProviderError(f"the plugin needs onnxruntime 1.{OLDEST_HOST} or later, not {version}.\nUpgrade it.")
        kinds = [CpuFactory, GpuFactory] if gpus.gpu_count() else [CpuFactory]
        for kind in kinds[:room]:
            c.ffi.cast("uintptr_t*", factories)[made[0]] = kind(host).give().handle
            made[0] += 1
    except Exception as error:
        return host.status_of(error)
    return 0


def release_factory(factory: int) -> int:
    """`ReleaseEpFactory`."""
    handles.release(factory, Factory, "ReleaseEpFactory")
    return 0


@atexit.register
def _outlive_python() -> None:
    """A host releases what it still has while Python shuts down, or after that. Such calls must not reach Python."""
    harmless = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value
    for exported in list(handles.owned.values()):
        if isinstance(exported, Exported) and exported.host is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(exported))
            for field in table.STRUCTS[exported.struct].values():
                if field.result == "void":
                    setattr(exported.pointer, field.name, harmless)
