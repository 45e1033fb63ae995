"""What all sessions on one GPU share: loaded kernels, and what is remembered of it on disk."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from refrt import _forks
from refrt._cache import LruCache
from refrt._version import __version__
from refrt.compiler import disk_cache
from refrt.compiler.commands import Command
from refrt.providers.cuda.commands import LibraryCall
from refrt.providers.cuda.kernels.prelude import OPTIONS, PRELUDE
from refrt.providers.cuda.kernels.writer import Kernel
from refrt.providers.cuda.schedule import Frame

_FOLDER = "cuda"


class Ready(NamedTuple):
    command: Command
    launcher: Any
    """CuPy's function for a kernel, or the plan for a call. A graph that records it must keep it alive."""


class Gpu:
    """It must be the current one."""

    def __init__(self, index: int) -> None:
        self.lock = _forks.lock()
        """Held while libraries are called and graphs are recorded. A replay does not need it."""
        self.kernels: LruCache[Kernel, Any] = LruCache(1024)
        self._recorder = cupy.cuda.Stream(non_blocking=True)
        runtime, card = cupy.cuda.runtime, cupy.cuda.runtime.getDeviceProperties(index)
        versions = runtime.driverGetVersion(), cupy.cuda.nvrtc.getVersion(), cupy.__version__, __version__
        self._identity = repr((card["name"], card["major"], card["minor"], versions, PRELUDE, OPTIONS))

    def recalled(self, what: str) -> bytes | None:
        """What was remembered on a GPU of this kind, with the same driver, compiler and refrt."""
        return disk_cache.read(_FOLDER, self._key(what))

    def remember(self, what: str, content: bytes) -> None:
        disk_cache.write(_FOLDER, self._key(what), content)

    def _key(self, what: str) -> str:
        return hashlib.sha256((self._identity + what).encode()).hexdigest()

    def ready(self, command: Command, plan: Any = None) -> Ready:
        kernel = command.kernel
        return Ready(
            command,
            self.kernels.get_or_build(kernel, lambda: self._load(kernel)) if isinstance(kernel, Kernel) else plan,
        )

    def _load(self, kernel: Kernel) -> Any:
        """`cupy.RawKernel` would add -ftz=true, which no option can undo."""
        source = kernel.source()
        if (binary := self.recalled(source)) is None:
            binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source, OPTIONS, cache_in_memory=True)
            self.remember(source, binary)
        module = cupy.cuda.Module()
        module.load(binary)
        return module.get_function(kernel.name)

    def issue(self, launches: Sequence[Ready], frame: Frame) -> None:
        """Queue them on the current stream. The frame's table is on the device by the time that they run."""
        stream = cupy.cuda.get_current_stream().ptr
        for command, launcher in launches:
            if isinstance(command.kernel, Kernel):
                parameters = tuple(map(np.int64, (frame.arena, *map(frame.parameter, command.arguments))))
                launcher((frame.grid(command.tasks),), (command.kernel.threads,), parameters)
            else:
                assert isinstance(command.kernel, LibraryCall)
                with self.lock:
                    launcher(
                        dict(zip(command.kernel.roles, map(frame.address, command.arguments), strict=True)), stream
                    )

    def record(self, launches: Sequence[Ready], frame: Frame) -> Any:
        """As a CUDA graph, which any stream may launch."""
        with self.lock, self._recorder:
            self._recorder.begin_capture()
            try:
                self.issue(launches, frame)
            finally:
                graph = self._recorder.end_capture()
        return graph


gpu_at = functools.cache(Gpu)
