"""Calls the native command loop, with a pool of threads that all sessions share."""

import ctypes
import math
import os
from pathlib import Path

from refrt import _forks
from refrt.providers.context import ParallelFor
from refrt.providers.jit.codegen import compiler
from refrt.providers.jit.codegen.command_loop import CommandLoop, Guest, check_object_layout, run_as_guest, start_pool
from refrt.providers.jit.codegen.target import Target
from refrt.values.arrays import Array

_ZERO = ctypes.c_int64()
_NEVER = ctypes.addressof(_ZERO)


class LoopRunner:
    """The loop, and a pool of `threads` threads with the caller's among them. Sessions share runners."""

    def __init__(self, target: Target, threads: int) -> None:
        check_object_layout()
        self._target, self.threads = target, threads
        word, pointer = ctypes.c_int64, ctypes.c_void_p
        prototype = ctypes.CFUNCTYPE(word, pointer, word, ctypes.py_object, pointer, pointer)
        self._loop_address = compiler.link(CommandLoop(), target)[1]
        self._loop = prototype(self._loop_address)
        self._pool = 0
        _forks.renewed(self)

    def run(
        self, commands: int, count: int, arrays: tuple[Array, ...], lent: ParallelFor | None = None, stop: int = _NEVER
    ) -> int:
        """Run `count` commands from that address, without the GIL. Threads that are `lent` stand in for the pool.

        The run ends early, with a status, if another thread sets the word at `stop`.
        """
        if lent is not None:
            return run_as_guest(
                lent, self._guest, self.threads, (self._loop_address, commands, count, id(arrays), stop)
            )
        status: int = self._loop(commands, count, arrays, stop, self._pool or self._start())
        return status

    @_forks.cached_property
    def _guest(self) -> int:
        return compiler.link(Guest(), self._target)[1]

    def _after_fork(self) -> None:
        """A child has none of its parent's workers, so it starts its own on first use."""
        self._pool = 0

    def _start(self) -> int:
        with compiler.LOCK:
            self._pool = self._pool or start_pool(self._target, self.threads)
            return self._pool


_runners: dict[tuple[Target, int], LoopRunner] = {}


def runner_for(target: Target, threads: int) -> LoopRunner:
    with compiler.LOCK:
        if (target, threads) not in _runners:
            _runners[target, threads] = LoopRunner(target, threads)
        return _runners[target, threads]


def default_threads() -> int:
    """One for each physical core that the process may use, within its container's quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = len({_read_text(f"/sys/devices/system/cpu/cpu{cpu}/topology/core_cpus_list") or cpu for cpu in allowed})
    quota, _, period = _read_text("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() and period.isdigit() else cores


def _read_text(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
