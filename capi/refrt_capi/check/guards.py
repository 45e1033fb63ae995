"""Supervisors of a plugin's `Compute`: one finds what it touches that is not its own, and one makes its inputs late."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refrt.errors import ProviderError
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt_capi.abi import c
from refrt_capi.abi.handles import Handle
from refrt_capi.api import values
from refrt_capi.api.allocators import Pool
from refrt_capi.api.devices import MemoryInfo
from refrt_capi.api.kernel_calls import KernelContext
from refrt_capi.api.values import Value
from refrt_capi.check.holdings import in_use
from refrt_capi.host import programs
from refrt_capi.host.memory import PluginMemory
from refrt_capi.host.programs import NativeProgram

POISON = 0xFF
"""Fills outputs before they are written, and tensors after their use. It makes a NaN of every float."""

_INPUT_GUARD, _OUTPUT_GUARD = 0xFE, 0xA5  # They differ, so that a copy of one into the other shows.
_FRONT, _BACK = 256, 4096  # The first keeps the alignment that devices ask for.
_BYTE = np.dtype(np.uint8)
_QUARANTINE = 64
_PROBE_BYTES, _PROBE_BLOCKS = 1 << 16, 8
_HANDLE_GRANULE = 16
_BALLAST_BYTES, _BALLAST_COPIES = 2 << 20, 16


class Trespass(ProviderError):
    """The plugin wrote to memory that it may only read, or not even that."""


@contextlib.contextmanager
def supervised(supervisor: Callable[[NativeProgram, KernelContext, Any], None]) -> Iterator[None]:
    programs.supervisors.append(supervisor)
    try:
        yield
    finally:
        programs.supervisors.remove(supervisor)


def has_addresses(memory: PluginMemory) -> bool:
    """Whether the allocator gives addresses, and not handles of buffers. With handles, this may crash.

    Handles mostly lie closer together than the buffers' sizes, but not always. So it writes within a block, too.
    """
    blocks = [memory.allocate((_PROBE_BYTES,), _BYTE) for _ in range(_PROBE_BLOCKS)]
    if any(b - a < _PROBE_BYTES for a, b in itertools.pairwise(sorted(block.address for block in blocks))):
        return False
    place, content, whole = _Place(memory, None), np.arange(_FRONT, dtype=_BYTE), blocks[0]
    place.write(whole, np.zeros(_PROBE_BYTES, _BYTE))
    place.write(Value(content.shape, _BYTE, whole.info, whole.address + _FRONT), content)
    return np.array_equal(place.read(whole)[_FRONT : 2 * _FRONT], content)


_granules: dict[str, int] = {}


def _granule_in(memory: PluginMemory) -> int:
    """To which the allocator pads a block. Kernels may use that padding."""
    if (name := memory.pool.info.name) not in _granules:
        before, block = in_use(memory), memory.allocate((1,), _BYTE)
        _granules[name] = min(max(in_use(memory) - before, block.nbytes), _FRONT)
    return _granules[name]


@dataclass(frozen=True)
class _Place:
    """Where a tensor is: on a device, or without `memory` on the host.

    All goes through the run's stream, on which an allocator may have queued the clearing of a block.
    """

    memory: PluginMemory | None
    stream: Any
    offsets: bool = False

    @property
    def margins(self) -> tuple[int, int]:
        """The guard before a tensor, and the granule to which the tensor is padded."""
        if self.memory is None:
            return _FRONT, 1
        granule = _granule_in(self.memory)
        return (_FRONT, granule) if self.offsets else (0, max(granule, _HANDLE_GRANULE))

    def of(self, info: MemoryInfo) -> "_Place":
        return _Place(None, None) if info.device.on_host else self

    def allocate(self, size: int) -> Value:
        if self.memory is None:
            return values.allocate((size,), _BYTE)
        return self.memory.allocate((size,), _BYTE, self.stream)

    def read(self, value: Value) -> Array:
        if self.memory is None:
            return np.frombuffer(c.read_bytes(value.address, value.nbytes), _BYTE)
        return self.memory.download(_as_bytes(value), self.stream)

    def queue(self, value: Value, content: Array) -> None:
        """`content` must live until the stream has come this far."""
        if self.memory is None:
            c.write_bytes(value.address, content.tobytes())
        else:
            self.memory.copy_into(_as_bytes(value), values.from_array(content), self.stream)

    def write(self, value: Value, content: Array) -> None:
        self.queue(value, content)
        self.wait()

    def wait(self) -> None:
        if self.stream is not None:
            self.stream.flush()


def _as_bytes(value: Value) -> Value:
    return Value((value.nbytes,), _BYTE, value.info, value.address)


def _plain_inputs(call: KernelContext) -> Iterator[tuple[int, Value]]:
    for position, value in enumerate(call.inputs):
        if isinstance(value, Value) and value.nbytes and value.dtype != dtypes.STRING:
            yield position, value


class _Block:
    """The bytes of one tensor between two guards."""

    def __init__(self, content: Array, guard: int, place: _Place) -> None:
        self._place, self._guard, self._size = place, guard, content.size
        self._front, granule = place.margins
        self._end = self._front + self._size + -self._size % granule
        whole = np.full(self._end + _BACK, guard, _BYTE)
        whole[self._front : self._front + self._size] = content
        self._whole = place.allocate(whole.size)
        place.write(self._whole, whole)
        self.address = self._whole.address + self._front

    def take(self, what: str) -> Array:
        """The content, after which the block is spoiled."""
        whole = self._place.read(self._whole)
        self._place.write(self._whole, np.full_like(whole, POISON))
        if (hit := np.flatnonzero(whole[: self._front] != self._guard)).size:
            raise Trespass(f"buffer underrun: it writes up to {self._front - hit[0]} bytes before the start of {what}")
        if (hit := np.flatnonzero(whole[self._end :] != self._guard)).size:
            reach = self._end - self._front - self._size + hit[-1] + 1
            raise Trespass(f"buffer overrun: it writes up to {reach:,} bytes past the end of {what}")
        return whole[self._front : self._front + self._size]


class _GuardedPool(Pool):
    """Stands in for the pool of one output."""

    block: _Block | None = None

    def __init__(self, pool: Pool, place: _Place, fill: int) -> None:
        self.info, self.pool, self.place, self._fill = pool.info, pool, place, fill

    def allocate(self, size: int, stream: Handle | None = None) -> int:
        self.block = _Block(np.full(size, self._fill, _BYTE), _OUTPUT_GUARD, self.place)
        return self.block.address

    def free(self, address: int) -> bool:
        return True


class Guards:
    """Gives each `Compute` copies of its tensors between guard bytes, waits for it, and looks at what has changed.

    The copies are then spoiled and held back, so that a pointer which the plugin has kept leads to no valid data.
    """

    def __init__(self, fill: int, offsets: bool) -> None:
        """`offsets` is what `has_addresses` has said of the device's memory."""
        self._fill, self._offsets = fill, offsets
        self._spoiled: collections.deque[_Block] = collections.deque(maxlen=_QUARANTINE)
        self.left_unwritten = False
        """Whether an element of an output still held the filling afterwards."""

    def __call__(self, program: NativeProgram, call: KernelContext, stream: Any) -> None:
        device = _Place(program.ep.memory, stream, self._offsets)
        device.wait()
        inputs = {at: (x, device.of(x.info).read(x)) for at, x in _plain_inputs(call)}
        copies = self._replace_inputs(program, call, inputs, device)
        pools = self._replace_pools(call, device)
        try:
            program.compute(call)
        finally:
            device.wait()
        for position, (value, before) in inputs.items():
            block, what = copies.get(position), f"its input {position}"
            after = device.of(value.info).read(value) if block is None else block.take(what)
            if not np.array_equal(before, after):
                kind = ", which is an initializer" if program.constants[position] else ""
                raise Trespass(f"it modifies {what}{kind}: {np.count_nonzero(before != after):,} bytes have changed")
        for position, pool in pools.items():
            if position in call.outputs:
                call.outputs[position] = self._unguarded(call.outputs[position], pool, position, call)
        self._spoiled += [*copies.values(), *(pool.block for pool in pools.values() if pool.block)]

    def _replace_inputs(
        self, program: NativeProgram, call: KernelContext, inputs: dict[int, tuple[Value, Array]], device: _Place
    ) -> dict[int, _Block]:
        """Initializers stay where they are, since a plugin may keep pointers to them."""
        arguments, copies = list(call.inputs), {}
        for position, (value, content) in inputs.items():
            if program.constants[position] is None:
                copies[position] = _Block(content, _INPUT_GUARD, device.of(value.info))
                arguments[position] = Value(value.shape, value.dtype, value.info, copies[position].address)
        call.inputs = arguments
        return copies

    def _replace_pools(self, call: KernelContext, device: _Place) -> dict[int, _GuardedPool]:
        wanted, pools = list(call.wanted), {}
        for position, (dtype, pool) in ((at, pair) for at, pair in enumerate(call.wanted) if pair is not None):
            if dtype != dtypes.STRING:
                pools[position] = _GuardedPool(pool, device.of(pool.info), self._fill)
                wanted[position] = dtype, pools[position]
        call.wanted = wanted
        return pools

    def _unguarded(self, guarded: Value, pool: _GuardedPool, position: int, call: KernelContext) -> Value:
        result = values.allocate(guarded.shape, guarded.dtype, pool.pool, call.stream)
        if pool.block is not None:
            content, width = pool.block.take(f"its output {position}"), guarded.dtype.itemsize
            self.left_unwritten |= width > 1 and bool((content.reshape(-1, width) == self._fill).all(1).any())
            pool.place.write(result, content)
        return result


class Lag:
    """Queues each input behind slow work, so that whatever does not wait its turn on the stream reads poison."""

    def __init__(self) -> None:
        self._ballast = np.zeros(_BALLAST_BYTES, _BYTE)
        self._still_read: list[object] = []

    def __call__(self, program: NativeProgram, call: KernelContext, stream: Any) -> None:
        memory = program.ep.memory
        if stream is not None and memory is not None:
            device, arguments, queued = _Place(memory, stream), list(call.inputs), []
            device.wait()
            for position, value in _plain_inputs(call):
                if program.constants[position] is None and not value.info.device.on_host:
                    arguments[position] = late = memory.allocate(value.shape, value.dtype, stream)
                    device.write(late, np.full(late.nbytes, POISON, _BYTE))
                    queued.append((late, device.read(value)))
            sink = device.allocate(self._ballast.size)
            self._still_read = [sink, *(content for _, content in queued)]
            for target, content in [(sink, self._ballast)] * _BALLAST_COPIES + queued:
                device.queue(target, content)
            call.inputs = arguments
        program.compute(call)
