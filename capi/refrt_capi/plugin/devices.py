"""A device on which refrt runs a host's partitions. The plain one is the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from refrt.providers.context import RunContext
from refrt.values.dtypes import DType
from refrt_capi.abi.host_api import HostApi
from refrt_capi.plugin.tensors import Shape, array_at


class EpTarget:
    provider = "jit"
    """refrt's provider for it."""
    options: Sequence[str] = ("target",)
    """That provider's own."""

    def __init__(self, host: HostApi, hardware: int) -> None:
        self.host, self.hardware = host, hardware

    def new_ep_device(self, factory: int) -> int:
        return int(self.host.CreateEpDevice(factory, self.hardware, 0, 0))

    def tensor_at(self, address: int, shape: Shape, dtype: DType) -> Any:
        return array_at(address, shape, dtype)

    def run(self, kernel_context: int, work: Callable[[RunContext], None]) -> None:
        """Do the work of one `Compute` on what the host has for it.

        Here that is the session's threads. Threads of refrt's own would fight with them, as both spin while they wait.
        """
        context = RunContext()
        context.parallel_for = functools.partial(self._parallel_for, kernel_context)
        work(context)

    def _parallel_for(self, kernel_context: int, function: int, count: int, data: int) -> None:
        self.host.KernelContext_ParallelFor(kernel_context, function, count, 0, data)

    def new_kernel_registry(self, provider_name: str) -> int:
        """The kernels that the host needs beside fused nodes, or NULL."""
        return 0

    def release(self) -> None:
        return
