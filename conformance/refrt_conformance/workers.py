"""Worker processes, so that a crash or a hang costs one call. What a worker starts ends with it.

    with Worker(timeout=60) as worker:
        result = worker.call(function, argument)  # Raises Crashed, TimedOut, or the function's RefrtError.

The function, its arguments and its result are pickled. What it keeps in its module stays there for the next call.
`spread` shares many items among several workers.

By default a worker is forked from a server that has imported the runtime and run nothing. The caller's own process is
no safe parent: it may hold native threads or a device.

`Worker(..., python=PATH)` is a new interpreter instead, of this environment or another one (Python 3.11 or later). It
holds only what its calls import, so its memory is their own. It takes `refrt_conformance` from this installation and
all else from its own, where refrt may be another version or missing. So the module of a function that is sent there
imports only what that environment has, and values travel as plain types or as classes that both sides know.
For timing, `call_once` never repeats a call in a new process, and `suspend` stops a worker until its next call.

This module imports nothing heavy, so that the server starts early.
"""

import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeAlias, TypeVar

from refrt.errors import InvalidInputError, RefrtError, quoted
from refrt_conformance import keeper, worker_loop
from refrt_conformance.environment import available_cores, describe_ending

T = TypeVar("T")
R = TypeVar("R")
Setup: TypeAlias = Callable[[], object]

_CAN_FORK = keeper.CAN_KEEP and "forkserver" in multiprocessing.get_all_start_methods()
_CONTEXT: Any = multiprocessing.get_context("forkserver" if _CAN_FORK else "spawn")
_MAX_LOG_LENGTH = 1500
_MAX_TIMEOUT = 1e6
_START_SECONDS, _DYING_SECONDS = 300, 5
_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_starting = threading.Lock()


class Crashed(Exception):
    """A process died. The message says how, and ends with what it last wrote."""


class TimedOut(Exception):
    """The worker took too long, and was killed."""


def warm_up(*modules: str) -> None:
    """Start the server, which then imports the runtime and `modules` while the caller does other things."""
    if _CAN_FORK:
        from multiprocessing import forkserver

        _CONTEXT.set_forkserver_preload([f"{__package__}.preload", *modules])
        forkserver.ensure_running()


class Worker:
    """One process at a time: it starts on the first call, and again after it has died."""

    def __init__(
        self, timeout: float, threads: int | None = None, setup: Setup | None = None, python: str | None = None
    ) -> None:
        """`threads` caps those of NumPy's linear algebra. Each process calls `setup` first, outside the timeout."""
        if not 0 < timeout < _MAX_TIMEOUT:
            raise InvalidInputError(f"a timeout is a positive number of seconds below a million, not {timeout}.")
        self.timeout, self._threads, self._setup, self._python = timeout, threads, setup, python
        self.second_tries = 0
        """How often a call crashed a used process, and was made again in a new one."""
        self.pid: int | None = None
        """That of the process which makes the calls, while there is one. It leads a process group."""
        self._process: Any = None
        self._closed = self._suspended = False

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        """`function(*arguments)` in the worker. Raises Crashed, TimedOut, or what the function raises."""
        used = self._process is not None
        try:
            return self.call_once(function, *arguments)
        except Crashed:
            if not used:
                raise
        self.second_tries += 1
        return self.call_once(function, *arguments)  # An earlier call may have done the damage.

    def call_once(self, function: Callable[..., R], *arguments: Any) -> R:
        """Like `call`, for a function that needs what earlier calls have left in the process."""
        if self._closed:
            raise RefrtError("the worker is closed.")
        if self._process is None:
            self._start()
        if self._suspended:
            self._signal("SIGCONT")
            self._suspended = False
        result: R = self._ask(function, arguments, self.timeout)
        return result

    def suspend(self) -> None:
        """Stop the worker and its children until the next call, since idle thread pools spin. It needs job control."""
        self._signal("SIGSTOP")
        self._suspended = True

    def _signal(self, name: str) -> None:
        if self.pid is not None and keeper.CAN_KEEP and hasattr(signal, name):
            with contextlib.suppress(ProcessLookupError):
                os.kill(-self.pid, getattr(signal, name))

    def _ask(self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float) -> Any:
        os.truncate(self._log, 0)
        with contextlib.suppress(OSError):  # If the worker is dead, waiting for its answer says how it died.
            self._pipe.send((function, arguments))
        succeeded, value = self._receive(timeout)
        if not succeeded:
            raise RefrtError(value) if isinstance(value, str) else value
        return value

    def _receive(self, timeout: float) -> Any:
        ready = wait({self._pipe, self._process.sentinel}, timeout)
        if not ready:
            self._stop()
            raise TimedOut(f"no answer within {timeout:g} s")
        if self._pipe in ready:
            with contextlib.suppress(EOFError, OSError):
                return self._pipe.recv()
        self._process.join(_DYING_SECONDS)
        words = self._log.read_bytes().decode(errors="replace").partition("\nExtension modules:")[0].strip()
        ending = describe_ending(self._process.exitcode)
        self._stop()
        raise Crashed(f"{ending}\n{words[:_MAX_LOG_LENGTH]}".strip())

    def _start(self) -> None:
        self._log = Path(tempfile.mkdtemp(prefix="refrt-worker-"), worker_loop.LOG)
        self._log.touch()
        self._pipe, theirs = _CONTEXT.Pipe()
        try:
            with theirs:
                self._process = self._launch(theirs)
        except BaseException:
            self._clear_up()
            raise
        self.pid = self._receive(_START_SECONDS)
        if self._setup is not None:
            self._ask(self._setup, (), _START_SECONDS)

    def _launch(self, theirs: Connection) -> Any:
        if self._python is not None:
            return _Interpreter(self._python, self._pipe, theirs, self._log, self._threads)
        arguments = theirs, str(self._log.parent), dict(os.environ), self._threads
        process = _CONTEXT.Process(target=worker_loop.serve_as_child, args=arguments, daemon=True)
        with _starting, _without_main_module():
            warm_up()
            process.start()
        return process

    def _stop(self) -> None:
        process, self._process, self.pid = self._process, None, None
        if process is not None:
            _end(process)
            process.join()
            self._clear_up()

    def _clear_up(self) -> None:
        self._pipe.close()
        shutil.rmtree(self._log.parent, ignore_errors=True)

    def interrupt(self) -> None:
        """End the call in progress and refuse further ones. Another thread may call this."""
        self._closed = True
        if (process := self._process) is not None:
            _end(process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()


class _Interpreter:
    """A new Python process, with the members of `multiprocessing.Process` that a worker uses."""

    def __init__(self, python: str, ours: Connection, theirs: Connection, log: Path, threads: int | None) -> None:
        command = [python, "-P", worker_loop.__file__, str(theirs.fileno()), str(log.parent)]
        pools = {} if threads is None else dict.fromkeys(_THREAD_POOLS, str(threads))
        try:
            with log.open("ab") as output:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env=os.environ | pools | {"REFRT_EXEC": ""},  # Under `refrt exec`, onnxruntime stays the real one.
                    pass_fds=[theirs.fileno()],
                )
        except OSError as error:
            raise InvalidInputError(
                f"cannot start {quoted(python)}: {error.strerror}.\nGive an interpreter, such as .venv/bin/python."
            ) from error
        self.sentinel = ours  # It ends when the process does.
        self.terminate, self.kill = self._process.terminate, self._process.kill

    @property
    def exitcode(self) -> int | None:
        return self._process.poll()

    def join(self, timeout: float | None = None) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
            self._process.stdin.close()


def _end(process: Any) -> None:
    """A keeper takes SIGTERM as the order to kill. A worker without one is not asked."""
    (process.terminate if keeper.CAN_KEEP else process.kill)()


def spread(
    work: Callable[[Worker, T], R], items: Iterable[T], jobs: int, timeout: float, setup: Setup | None = None
) -> Generator[R, None, None]:
    """`work(worker, item)` for each item, `jobs` at a time, in the order in which they finish."""
    if jobs < 1:
        raise InvalidInputError(f"at least one job is needed, not {jobs}.")
    idle: SimpleQueue[Worker] = SimpleQueue()

    def run(item: T) -> R:
        worker = idle.get()
        try:
            return work(worker, item)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        share = max(available_cores() // jobs, 1) if jobs > 1 else None
        workers = [stack.enter_context(Worker(timeout, share, setup)) for _ in range(jobs)]
        threads = ThreadPoolExecutor(jobs)
        stack.callback(threads.shutdown, cancel_futures=True)
        for worker in workers:
            idle.put(worker)
            stack.callback(worker.interrupt)
        for future in as_completed(threads.submit(run, item) for item in items):  # It lets go of what it has given.
            yield future.result()


@contextlib.contextmanager
def _without_main_module() -> Iterator[None]:
    """multiprocessing would run the caller's script again in each worker."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
