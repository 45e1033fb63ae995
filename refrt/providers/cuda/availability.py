"""Finds out whether a GPU can be used, and if not, what is missing. The cheapest questions come first."""

import ctypes
import importlib
import importlib.util
import sys

from refrt.errors import ProviderError

_NO_DEVICE = 100
_working: set[int] = set()


def probe(index: int) -> str | None:
    """Why the GPU cannot be used, or None if it gives the right answer with each kind of generated kernel."""
    if index in _working:
        return None
    if "cupy" not in sys.modules and importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed; install refrt[cuda12] or refrt[cuda13], to match the driver"
    try:
        count = device_count()
    except ProviderError as error:
        return str(error)
    if index >= count:
        return f"there are only GPUs 0 to {count - 1}" if count else "the driver finds no GPU; see nvidia-smi"
    obstacle = _failure(index)
    if obstacle is None:
        _working.add(index)
    return obstacle


def is_present(index: int) -> bool:
    """Whether the machine seems to have this GPU, usable or not. Then its owner would not expect the CPU."""
    try:
        return index < device_count()
    except ProviderError:
        return _driver() is not None


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def device_count() -> int:
    """Asks the driver itself, so that a machine without a GPU never pays for importing CuPy."""
    if (driver := _driver()) is None:
        raise ProviderError("no NVIDIA driver is installed; install one, or give the container its GPU")
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        raise ProviderError(f"the NVIDIA driver fails with error {status}; see nvidia-smi")
    return count.value


def _failure(index: int) -> str | None:
    try:
        wrong = importlib.import_module("refrt.providers.cuda.trust").wrong_kinds(index)
    except Exception as error:
        cause = error.__cause__ or error
        text = (str(cause).strip() or type(cause).__name__).splitlines()[0][:200].rstrip(".")
        if "InsufficientDriver" in text:
            return "the NVIDIA driver is too old for this CuPy; update it, or install refrt[cuda12]"
        if isinstance(cause, ImportError | OSError) or "Failure finding" in text or "header" in text:
            return f"a CUDA library is missing ({text}); install cupy-cuda13x[ctk] or cupy-cuda12x[ctk]"
        return f"a first small computation fails ({text})"
    return f"it gives a wrong answer to a first small computation ({', '.join(wrong)})" if wrong else None
