"""Worker processes, so that a crash or a hang costs one call. What a worker starts ends with it.

They are forked from a server that has imported the runtime and run nothing. The caller's own process is no safe
parent: it may hold native threads or a device. This module imports nothing heavy, so that the server starts early.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
import types
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, Self, TypeAlias, TypeVar

from refrt.errors import InvalidInputError, RefrtError
from refrt_conformance import keeper
from refrt_conformance.environment import available_cores, describe_ending

T = TypeVar("T")
R = TypeVar("R")
Setup: TypeAlias = Callable[[], object]

_CAN_FORK = keeper.CAN_KEEP and "forkserver" in multiprocessing.get_all_start_methods()
_CONTEXT: Any = multiprocessing.get_context("forkserver" if _CAN_FORK else "spawn")
_MAX_LOG_LENGTH = 1500
_MAX_TIMEOUT = 1e6
_START_SECONDS, _DYING_SECONDS = 300, 5
_starting = threading.Lock()


class Crashed(Exception):
    """The worker died. The message says how, and ends with what it last wrote."""


class TimedOut(Exception):
    """The worker took too long, and was killed."""


def warm_up() -> None:
    """Start the server, which then imports the runtime while the caller does other things."""
    if _CAN_FORK:
        from multiprocessing import forkserver

        _CONTEXT.set_forkserver_preload([f"{__package__}.preload"])
        forkserver.ensure_running()


class Worker:
    """One process at a time: it starts on the first call, and again after it has died."""

    def __init__(self, timeout: float, threads: int | None = None, setup: Setup | None = None) -> None:
        """`threads` caps those of NumPy's linear algebra. Each process calls `setup` first, outside the timeout."""
        if not 0 < timeout < _MAX_TIMEOUT:
            raise InvalidInputError(f"a timeout is a positive number of seconds below a million, not {timeout}.")
        self.timeout, self._threads, self._setup = timeout, threads, setup
        self.second_tries = 0
        """How often a call crashed a used process, and was made again in a new one."""
        self._process: Any = None
        self._closed = False

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        """`function(*arguments)` in the worker. Raises Crashed, TimedOut, or what the function raises."""
        used = self._process is not None
        try:
            result: R = self._call(function, arguments)
        except Crashed:
            if not used:
                raise
            self.second_tries += 1
            result = self._call(function, arguments)  # An earlier call may have done the damage.
        return result

    def _call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if self._closed:
            raise RefrtError("the worker is closed.")
        if self._process is None:
            self._start()
        return self._ask(function, arguments, self.timeout)

    def _ask(self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float) -> Any:
        os.truncate(self._log, 0)
        with contextlib.suppress(OSError):  # If the worker is dead, waiting for its answer says how it died.
            self._pipe.send((function, arguments))
        succeeded, value = self._receive(timeout)
        if not succeeded:
            raise value
        return value

    def _receive(self, timeout: float) -> Any:
        ready = wait([self._pipe, self._process.sentinel], timeout)
        if not ready:
            self._stop()
            raise TimedOut(f"no answer within {timeout:g} s")
        if self._pipe in ready:
            with contextlib.suppress(EOFError, OSError):
                return self._pipe.recv()
        self._process.join(_DYING_SECONDS)
        with open(self._log, "rb") as file:
            words = file.read().decode(errors="replace").partition("\nExtension modules:")[0].strip()
        ending = describe_ending(self._process.exitcode)
        self._stop()
        raise Crashed(f"{ending}\n{words[:_MAX_LOG_LENGTH]}".strip())

    def _start(self) -> None:
        handle, self._log = tempfile.mkstemp(prefix="refrt-worker-")
        os.close(handle)
        self._pipe, theirs = _CONTEXT.Pipe()
        process = _CONTEXT.Process(
            target=_serve, args=(theirs, self._log, dict(os.environ), self._threads), daemon=True
        )
        with _starting, _without_main_module():
            warm_up()
            process.start()
        self._process = process
        theirs.close()
        self._receive(_START_SECONDS)
        if self._setup is not None:
            self._ask(self._setup, (), _START_SECONDS)

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            _end(process)
            process.join()
            self._pipe.close()
            os.unlink(self._log)

    def interrupt(self) -> None:
        """End the call in progress and refuse further ones. Another thread may call this."""
        self._closed = True
        if (process := self._process) is not None:
            _end(process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()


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


def _serve(pipe: Connection, log: str, environment: dict[str, str], threads: int | None) -> None:
    from threadpoolctl import threadpool_limits

    keeper.go_on_under_a_keeper(_wait_for_parent)
    threadpool_limits(threads)
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(output, all_threads=False)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    multiprocessing.current_process().daemon = False  # A backend may start processes of its own.
    pipe.send(None)
    while True:
        request = pipe.recv_bytes()
        pipe.send(_answer(request))


def _answer(request: bytes) -> tuple[bool, Any]:
    try:
        function, arguments = multiprocessing.reduction.ForkingPickler.loads(request)
        return True, function(*arguments)
    except RefrtError as error:
        return False, error
    except Exception as error:  # Other kinds may not survive pickling.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        return False, RefrtError(f"a worker failed at {place} with {type(error).__name__}: {error}")


def _wait_for_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
