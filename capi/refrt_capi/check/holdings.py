"""What a process holds that a plugin might leak, and glibc's own checks of the heap."""

import contextlib
import ctypes
import functools
import gc
import itertools
import mmap
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from refrt_capi.abi import handles
from refrt_capi.api.allocators import HOST_POOL
from refrt_capi.host.memory import PluginMemory

_DEBUG_MALLOC = "libc_malloc_debug.so.0"
_FREED_BYTE = 0x99  # New blocks get its complement, which is a large number in every type.
_PROCESS = Path("/proc/self")
_HEAP, _MAPPED = "bytes of the process's heap", "bytes of mapped memory"
_NOISE = {_HEAP: 16, _MAPPED: mmap.PAGESIZE // 2}
"""The growth in a round up to which nothing is said. The smallest block or mapping is twice that."""
_JITTER = 64
_CLEAN_WINDOWS, _GROWING_WINDOWS, _SETTLING_WINDOWS = 2, 4, 5


@contextlib.contextmanager
def checked_heap() -> Iterator[None]:
    """Programs that start within this block spoil memory as it is freed, and abort if a block was overrun."""
    settings = {"MALLOC_PERTURB_": str(_FREED_BYTE), "MALLOC_CHECK_": "3"}
    if _glibc() >= (2, 34):  # It moved its checks to a library of their own.
        settings["LD_PRELOAD"] = _DEBUG_MALLOC
    added = settings.keys() - os.environ.keys()
    os.environ.update({name: settings[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _glibc() -> tuple[int, ...]:
    has_it = "CS_GNU_LIBC_VERSION" in getattr(os, "confstr_names", ())
    version = os.confstr("CS_GNU_LIBC_VERSION") if has_it else None
    return tuple(map(int, version.split()[1].split(".")[:2])) if version else ()


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


@functools.cache
def _malloc_info() -> Callable[[], Any] | None:
    """It is asked for by version, since a plain lookup passes over the one that knows the checked heap."""
    if _glibc() < (2, 33):
        return None
    lookup = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
    address = lookup(("dlvsym", ctypes.CDLL(None)))(None, b"mallinfo2", b"GLIBC_2.33")
    return ctypes.CFUNCTYPE(_MallocInfo)(address) if address else None


def in_use(memory: PluginMemory | None) -> int:
    """The bytes that a device's allocator says it has given out."""
    number = memory.pool.statistics().get("InUse", "") if memory else ""
    return int(number) if number.isdecimal() else 0


def _holdings(memory: PluginMemory | None) -> Counter[str]:
    gc.collect()
    handles.Status.free_retired()
    # A plugin may free a status itself, unseen. One that it loses counts as heap.
    held = Counter(f"Ort{type(item).__name__}" for item in handles.owned.values() if type(item) is not handles.Status)
    held.update({"bytes of device memory": in_use(memory), "blocks of the host's allocator": len(HOST_POOL.blocks)})
    if (malloc_info := _malloc_info()) is not None and _PROCESS.exists():
        held.update({"open files": len(os.listdir(_PROCESS / "fd")), "threads": len(os.listdir(_PROCESS / "task"))})
        mapped, heap = int((_PROCESS / "statm").read_text().split()[0]) * mmap.PAGESIZE, malloc_info()
        held.update({_HEAP: heap.uordblks + heap.hblkhd, _MAPPED: mapped - heap.arena - heap.hblkhd})
    return held


def leaks(what: str, action: Callable[[], object], memory: PluginMemory | None, rounds: int) -> list[str]:
    """What grows in window after window of `rounds` actions. A cache fills up and stops, and a leak does not."""
    seen: list[Counter[str]] = []
    for window in _windows(action, memory, rounds):
        seen.append(Counter({kind: n for kind, n in window.items() if n > _NOISE.get(kind, 0) * rounds}))
        growing = Counter(kind for grown in seen for kind in grown)
        suspects = [kind for kind, count in growing.items() if len(seen) - count < _CLEAN_WINDOWS]
        if len(seen) >= _CLEAN_WINDOWS and all(growing[kind] >= _GROWING_WINDOWS for kind in suspects):
            break
    least = {kind: min(grown[kind] for grown in seen if kind in grown) / rounds for kind in suspects}
    return [f"each {what} leaks {n:,.{0 if n >= 1 else 2}f} {kind}" for kind, n in least.items()]


def _windows(action: Callable[[], object], memory: PluginMemory | None, rounds: int) -> Iterator[Counter[str]]:
    """The growth in each. Early ones in which Python gives memory back are left out, since that could hide a leak."""
    action()
    before = earlier = _holdings(memory)
    for number in itertools.count():
        for _ in range(rounds):
            action()
        after = _holdings(memory)
        if number >= _SETTLING_WINDOWS or after[_HEAP] >= before[_HEAP] - _JITTER:
            grown = after - before
            if abs(after[_HEAP] - earlier[_HEAP]) <= _JITTER:  # A table that is rebuilt in two sizes by turns.
                del grown[_HEAP]
            yield grown
        earlier, before = before, after
