"""The functions of onnxruntime that concern the whole process. refrt keeps no log and sends no telemetry."""

import operator

import numpy as np

from refrt._version import __version__
from refrt.compat._errors import refusal

API_VERSION = "1.32.0"
"""The release of onnxruntime whose behaviour this package follows. Clients compare it with what they need."""

_seed: int | None = None


def get_version_string() -> str:
    """The release of onnxruntime whose behaviour this package follows."""
    return API_VERSION


def get_build_info() -> str:
    """One line with refrt's version, by which a program can tell that it runs on refrt."""
    return f"refrt {__version__}, with the Python API of onnxruntime {API_VERSION}"


def set_seed(seed: int) -> None:
    """Each session that is made from now on draws the same series of numbers in its nodes that have no seed."""
    global _seed
    _seed = operator.index(seed)


def seeded_stream() -> np.random.RandomState | None:
    """A new session's source of random numbers, if `set_seed` has been called."""
    return None if _seed is None else np.random.RandomState(np.random.MT19937(_seed % 2**64))


def set_default_logger_severity(severity: int) -> None:
    """There is no log to filter, so the level is only checked."""
    if severity not in range(5):
        raise ValueError(f"a logger's severity is from 0 (verbose) to 4 (fatal), not {severity!r}.")


def set_default_logger_verbosity(verbosity: int) -> None:
    """There is no log to filter."""


def disable_telemetry_events() -> None:
    """Telemetry is always off."""


def enable_telemetry_events() -> None:
    """Refused, since refrt sends no telemetry."""
    raise refusal("telemetry", "Leave the call out.")


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """CuPy finds its libraries when it is first used, so there is nothing to load ahead."""
