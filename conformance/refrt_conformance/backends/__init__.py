"""The runtimes under test, by name. Open them only in worker processes: any of them may crash or hang."""

import functools
import importlib
import os
import shlex

from refrt.errors import InvalidInputError, listed, quoted, suggestion
from refrt_conformance.backends.base import Backend
from refrt_conformance.workers import Setup

# The module and class of each backend, which takes the whole name. Some take a suffix: a path, a device or options.
_KNOWN = {
    "refrt": ("own", "Refrt"),
    "refrt:reference": ("own", "Refrt"),
    "refrt:jit": ("own", "Refrt"),
    "refrt:cuda": ("own", "Refrt"),
    "onnxruntime": ("ort", "OnnxRuntime"),
    "onnxruntime:cuda": ("ort", "OnnxRuntime"),
    "onnx.reference": ("peers", "OnnxReference"),
    "openvino": ("peers", "OpenVino"),
    "litert": ("peers", "LiteRt"),
}


@functools.cache
def open_backend(name: str) -> Backend:
    """Raises a RefrtError if there is no such backend, or it cannot start here."""
    if name in _KNOWN:
        module, kind = _KNOWN[name]
    elif name.startswith(("plugin:", "refrt:cuda:", "refrt:jit?")):
        module, kind = _KNOWN["refrt"]
    elif name.startswith("onnxruntime-plugin:"):
        module, kind = "ort_plugin", "PluginInOnnxRuntime"
    elif name.startswith("command:"):
        module, kind = "command", "Command"
    elif ":" in name and not name.startswith(("refrt:", "onnxruntime:")):
        module, kind = "peers", "StandardBackend"
    else:
        raise InvalidInputError(
            f"there is no backend {quoted(name)}.{suggestion(name, _KNOWN)}\n"
            f"Give one of {listed(_KNOWN, 16)}, plugin:PATH, onnxruntime-plugin:PATH, "
            "command:PROGRAM, or module:attribute for an onnx.backend."
        )
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), kind)(name)
    return backend


def opener(*names: str) -> Setup:
    """Opens backends as a worker starts, since importing one may take longer than a case is allowed."""
    return functools.partial(_open_all, names)


def _open_all(names: tuple[str, ...]) -> None:
    for name in names:
        open_backend(name)


def command_words(name: str) -> list[str]:
    """The program and the arguments of `command:PROGRAM ARGS`. Quotes keep words together, and nothing is expanded."""
    remedy = """Write command:PROGRAM ARGS, with a word that has spaces in quotes: "command:'my dir/run' --fast"."""
    try:
        program, *arguments = shlex.split(name.removeprefix("command:")) or [""]
    except ValueError as error:
        raise InvalidInputError(f"the backend {quoted(name)} cannot be split into words: {error}.\n{remedy}") from error
    if not program:
        raise InvalidInputError(f"the backend {quoted(name)} names no program.\n{remedy}")
    return [os.path.expanduser(program), *arguments]


def version_of(name: str) -> str:
    return open_backend(name).version


def is_own(name: str) -> bool:
    """Whether refrt alone computes this backend's answers, so that it is bound by refrt's choices."""
    return name == "refrt" or name.startswith("refrt:")


def runs_on_refrt(name: str) -> bool:
    return is_own(name) or name.startswith("plugin:")


def reads_tflite(name: str) -> bool:
    return runs_on_refrt(name) or name == "litert"
