"""The environment in which a program, and each that it starts, loads refrt's library in place of onnxruntime's."""

import os
from collections.abc import Mapping

from refrt._stub.building import library_path, redirect_path
from refrt.errors import UnsupportedError, quoted

# Where onnxruntime-genai and Rust's `ort` are told of a library, which may have any name.
_LIBRARY_VARIABLES = ("ORT_LIB_PATH", "ORT_DYLIB_PATH")
# With LD_AUDIT, glibc sizes thread-local storage before it has seen the program's libraries. jemalloc's would not fit.
_ROOM_FOR_THREAD_LOCALS = "glibc.rtld.optional_static_tls=8192"


def redirecting_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to change in `environment`."""
    redirect, library = str(redirect_path()), str(library_path())
    if ":" in redirect:
        raise UnsupportedError(
            f"LD_AUDIT cannot name {quoted(redirect)}.\nSet REFRT_CACHE_DIR to a path without a colon."
        )
    lists = {"LD_AUDIT": redirect, "GLIBC_TUNABLES": _ROOM_FOR_THREAD_LOCALS}
    changed = {name: ":".join(filter(None, [first, environment.get(name)])) for name, first in lists.items()}
    # A folder there is meant for a build, not for loading.
    named = [name for name in _LIBRARY_VARIABLES if environment.get(name) and not os.path.isdir(environment[name])]
    return changed | dict.fromkeys(named, library)
