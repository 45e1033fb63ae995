"""Finds the launch for a compiled region's inputs. It reads only their shapes and addresses, and needs no CuPy."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from refrt import _forks
from refrt._cache import LruCache
from refrt.compiler.region import Region
from refrt.compiler.tracer import Offer
from refrt.compiler.traces import Fallback, Launch, Traces
from refrt.providers.cuda.backend import CudaBackend
from refrt.providers.cuda.kernels.writer import PACK_BYTES
from refrt.providers.cuda.weights import DeviceWeights
from refrt.providers.protocol import Destination, ProviderSettings


class Compiler:
    """What the regions of one session share. `address` gives that of an array's first element."""

    def __init__(self, settings: ProviderSettings, tf32: bool, address: Callable[[Any], int]) -> None:
        self._fusions, self._tf32, self.address = settings.fusions, tf32, address
        self._weights = DeviceWeights()
        self.lock = _forks.Exclusive()
        self.launches: LruCache[Hashable, Launch | Fallback] = LruCache(settings.kernel_cache_size)

    def new_backend(self) -> CudaBackend:
        return CudaBackend(self._weights, self._fusions, self._tf32)


class CompiledRegion:
    def __init__(self, region: Region, compiler: Compiler) -> None:
        self.region, self._compiler = region, compiler
        self.by_value = region.inputs_read_as_sizes()
        """The positions of the inputs that must be NumPy arrays."""
        self._traces = Traces(region, compiler.new_backend, compiler.lock)
        self._identity = object()

    def prepare(self, inputs: Sequence[Any], out: Sequence[Destination | None]) -> tuple[Launch | Fallback, list[Any]]:
        """The launch, and its arrays but for the outputs that the run allocates."""
        arrays, offers = list(inputs), list[Offer | None]()
        for destination in out:
            if destination is None or not self._is_usable(destination, inputs):
                offers.append(None)
            else:
                offers.append(Offer(len(arrays), destination.aliases, destination.may_overwrite))
                arrays.append(destination.buffer)
        contents = [inputs[position].tobytes() for position in self.by_value]
        key = self._identity, *offers, *contents, *[(x.shape, x.strides, x.dtype) for x in arrays]
        return self._compiler.launches.get_or_build(key, lambda: self._traces.launch(arrays, offers)), arrays

    def _is_usable(self, destination: Destination, inputs: Sequence[Any]) -> bool:
        """It must be aligned, and start with the input that it holds, if any."""
        address, held = self._compiler.address, destination.aliases
        start = address(destination.buffer)
        if held is not None and inputs[held].size and (held in self.by_value or address(inputs[held]) != start):
            return False
        return start % PACK_BYTES == 0
