"""The program that `refrt.model.native` starts. It loads onnx's extension alone, without NumPy, and so starts quickly.

A request is a job's letter, a length and a payload; an answer is "+" or "-", a length, and the result or the error.
"""

import contextlib
import importlib.util
import signal
import struct
import sys
from typing import IO, Any

SHAPES, STRICT_SHAPES, CHECK, PARSE = b"s", b"S", b"c", b"p"
DONE, FAILED = b"+", b"-"
_HEADER = struct.Struct("<cQ")
_BASE_SECONDS, _BYTES_A_SECOND = 5, 100_000
_BASE_MEMORY, _MEMORY_A_BYTE = 512 << 20, 200


def send(stream: IO[bytes], mark: bytes, payload: bytes) -> None:
    stream.write(_HEADER.pack(mark, len(payload)))
    stream.write(payload)
    stream.flush()


def receive(stream: IO[bytes]) -> tuple[bytes, bytes]:
    header = stream.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise EOFError
    mark, length = _HEADER.unpack(header)
    payload = stream.read(length)
    if len(payload) < length:
        raise EOFError
    return mark, payload


def answer(extension: Any, job: bytes, payload: bytes) -> tuple[bytes, bytes]:
    try:
        if job in (SHAPES, STRICT_SHAPES):
            check_types, strict, propagate_data = False, job == STRICT_SHAPES, job == SHAPES
            return DONE, extension.shape_inference.infer_shapes(payload, check_types, strict, propagate_data)
        if job == CHECK:
            return DONE, _complaint(extension.checker, payload)
        parsed, reason, model = extension.parser.parse_model(payload.decode())
    except Exception as error:  # Each C++ exception arrives as its own kind.
        return FAILED, str(error).encode(errors="replace")
    return (DONE, model) if parsed else (FAILED, reason)


def _complaint(checker: Any, model: bytes) -> bytes:
    try:
        checker.check_model(model)
    except checker.ValidationError as error:
        return str(error).encode(errors="replace")
    return b""


def _ration(size: int) -> None:
    """Give one job memory and processor time in proportion to its size. Beyond them, the process ends."""
    with contextlib.suppress(ImportError, AttributeError, OSError, ValueError):  # Not every system has these.
        import resource

        signal.setitimer(signal.ITIMER_PROF, _BASE_SECONDS + size / _BYTES_A_SECOND)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (_BASE_MEMORY + _MEMORY_A_BYTE * size, ceiling))


def _serve(path: str) -> None:
    spec = importlib.util.spec_from_file_location("onnx_cpp2py_export", path)
    assert spec is not None and spec.loader is not None
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    send(sys.stdout.buffer, DONE, b"")
    with contextlib.suppress(EOFError):
        while True:
            job, payload = receive(sys.stdin.buffer)
            _ration(len(payload))
            send(sys.stdout.buffer, *answer(extension, job, payload))


if __name__ == "__main__":
    _serve(sys.argv[1])
