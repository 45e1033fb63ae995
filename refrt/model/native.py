"""onnx's shape inference, checker and text parser, run in a helper process, since a malformed model can crash them.

The helper starts on first use and serves the whole process. They run in this one only if the user says so.
"""

import atexit
import contextlib
import subprocess
import sys

import onnx
from onnx import onnx_cpp2py_export

from refrt import _forks, limits
from refrt.errors import UnsupportedError, quoted
from refrt.model import _native_server as server


class NativeError(Exception):
    """onnx refused the model, or crashed on it."""


def infer_shapes(model: onnx.ModelProto, *, strict: bool = False) -> onnx.ModelProto:
    """The model with the types and shapes that onnx finds.

    Args:
        strict: Raise for a node whose inputs do not fit. Otherwise it is passed over, and shape arithmetic is followed.
    """
    job = server.STRICT_SHAPES if strict else server.SHAPES
    return onnx.ModelProto.FromString(_ask(job, model.SerializeToString()))


def checker_complaint(model: onnx.ModelProto) -> str | None:
    """The first flaw that onnx's checker finds in a model, without shape inference."""
    return _ask(server.CHECK, model.SerializeToString()).decode(errors="replace") or None


def parse_text(text: str) -> bytes:
    """The serialized model that a text in ONNX's own syntax describes."""
    return _ask(server.PARSE, text.encode())


class _Helper:
    def __init__(self) -> None:
        self._lock = _forks.Exclusive()  # A child would keep a new pipe open, or send half a request again.
        self._process: subprocess.Popen[bytes] | None = None
        _forks.renewed(self)

    def _after_fork(self) -> None:
        """The process is the parent's, so a child only lets go of it."""
        process, self._process = self._process, None
        if process is not None:
            with process:  # It closes the pipes, and finds no child of its own to wait for.
                pass

    def ask(self, job: bytes, payload: bytes) -> tuple[bytes, bytes]:
        with self._lock:
            if not limits.CONFINE_ONNX:
                return server.answer(onnx_cpp2py_export, job, payload)
            if self._process is None or self._process.poll() is not None:
                self._start()
            try:
                return self._exchange((job, payload))
            except (OSError, EOFError):
                return server.FAILED, b"onnx crashed on it, or ran out of memory or time."

    def _start(self) -> None:
        self.stop()
        if not sys.executable or getattr(sys, "frozen", False):
            raise _no_helper("this program has no Python interpreter of its own")
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", server.__file__, onnx_cpp2py_export.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the caller.
            )
            self._exchange(None)
        except (OSError, EOFError) as error:
            raise _no_helper(str(error) or f"{quoted(sys.executable)} ended at once") from error

    def _exchange(self, request: tuple[bytes, bytes] | None) -> tuple[bytes, bytes]:
        process = self._process
        assert process is not None and process.stdin is not None and process.stdout is not None
        try:
            if request is not None:
                server.send(process.stdin, *request)
            return server.receive(process.stdout)
        except BaseException:  # After an interruption too, or its answer would be taken for the next request's.
            self.stop()
            raise

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:
                process.terminate()


def _no_helper(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"onnx's C++ code must run in a helper process, and none can be started: {reason}.\n"
        "If you trust your models, set refrt.limits.CONFINE_ONNX = False to run it in this process."
    )


_helper = _Helper()
atexit.register(_helper.stop)


def _ask(job: bytes, payload: bytes) -> bytes:
    mark, result = _helper.ask(job, payload)
    if mark != server.DONE:
        raise NativeError(result.decode(errors="replace"))
    return result
