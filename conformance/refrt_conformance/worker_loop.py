"""What a worker process does: it calls each function that comes over its connection, and sends the result back.

It needs only the standard library, since it is also the program of a worker in another Python environment.
"""

import faulthandler
import importlib.util
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

LOG = "log"
_folder: str | None = None


def scratch_folder() -> str | None:
    """A folder that is removed when this worker ends, even if it is killed. None outside a worker."""
    return _folder


def serve_as_child(pipe: Connection, folder: str, environment: dict[str, str], threads: int | None) -> None:
    """In a process that `multiprocessing` has started."""
    from threadpoolctl import threadpool_limits

    parent = multiprocessing.parent_process()
    assert parent is not None
    threadpool_limits(threads)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.current_process().daemon = False  # A backend may start processes of its own.
    serve(pipe, folder, parent.join)


def serve(pipe: Connection, folder: str, wait_for_caller: Callable[[], object]) -> None:
    """The first message is the worker's process id. An answer is True and a result, or False and a failure."""
    from refrt_conformance import keeper

    global _folder
    keeper.go_on_under_a_keeper(wait_for_caller)
    _folder = folder
    output = os.open(os.path.join(folder, LOG), os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(output, all_threads=False)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGINT, lambda *_: None)  # Programs that it starts would inherit SIG_IGN.
    pipe.send(os.getpid())
    while True:
        request = pipe.recv_bytes()
        pipe.send(_answer(request))


def _answer(request: bytes) -> tuple[bool, Any]:
    """A failure is a RefrtError, or else a text: other kinds may not survive pickling."""
    try:
        function, arguments = pickle.loads(request)
        return True, function(*arguments)
    except Exception as error:
        if isinstance(error, getattr(sys.modules.get("refrt.errors"), "RefrtError", ())):
            return False, error
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        return False, f"a worker failed at {place} with {type(error).__name__}: {error}"


def _serve_as_program(descriptor: int, folder: str) -> None:
    """This package comes from the caller's installation, whatever this environment has under its name."""
    start = os.path.join(os.path.dirname(__file__), "__init__.py")
    spec = importlib.util.spec_from_file_location("refrt_conformance", start)
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    os.set_inheritable(descriptor, False)
    lifeline = os.dup(0)  # Nothing comes over it but its end.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    loop = importlib.import_module("refrt_conformance.worker_loop")
    loop.serve(Connection(descriptor), folder, lambda: os.read(lifeline, 1))


if __name__ == "__main__":
    _serve_as_program(int(sys.argv[1]), sys.argv[2])
