"""What the stub calls. Every argument and result is a number or an address."""

import atexit
import ctypes
import re
import sys

from refrt import _forks
from refrt.compat._exec import journal
from refrt.compat._native import binding, environment, options, providers, runs, sessions  # noqa: F401
from refrt.compat._native.defining import DEFINITIONS, slot_error
from refrt.errors import RefrtError
from refrt_capi.abi import c, handles, slots, table
from refrt_capi.api import basics
from refrt_capi.api.allocators import HOST_POOL, Allocator, GetAllocatorWithDefaultOptions

_CLEANING_UP = re.compile("^Release|^Unregister|^Synchronize|Free$|SetTerminate$")
_filled: set[int] = set()
_lock = _forks.lock()


def serve(version: int, api: int, refuse_all: int, succeed: int) -> int:
    """Fill the stub's table, and say whether it has this version.

    The stub gives its function `refuse_all` only if the interpreter may end before the program's last call.
    """
    if not 1 <= version <= table.NEWEST_API:
        print(f"refrt has onnxruntime's C API in the versions 1 to {table.NEWEST_API}, not {version}.", file=sys.stderr)
        return False
    with _lock:
        if api not in _filled:
            c.write_bytes(api, c.address_bytes(slots.application_slots(DEFINITIONS)))
            _filled.add(api)
            if refuse_all:
                atexit.register(_retire, api, refuse_all, succeed)
            journal.note("import")
    return True


def _retire(api: int, refuse_all: int, succeed: int) -> None:
    """Take Python out of the table before it is torn down. Destructors come later, and C++ aborts if one fails."""
    c.ffi.cast("void(*)(void)", refuse_all)()
    for position, name in enumerate(table.STRUCTS["OrtApi"]):
        if _CLEANING_UP.search(name):
            c.ffi.cast("uintptr_t*", api)[position] = succeed
    for allocator in (GetAllocatorWithDefaultOptions(), *handles.owned.values()):
        if isinstance(allocator, Allocator):
            allocator.pointer.Free = succeed
    # The memory that the program still points to must stay.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((handles.owned, HOST_POOL, GetAllocatorWithDefaultOptions())))


def version_string() -> int:
    return basics.GetVersionString()


def append_provider(number: int, name: int, argument: int) -> int:
    """`OrtSessionOptionsAppendExecutionProvider_<name>`. Its argument chooses a device, or else switches an arena."""
    provider = c.read_text(name)
    try:
        try:
            own = handles.resolve(number, options.SessionOptions, "OrtSessionOptionsAppendExecutionProvider")
            providers.append(own, provider, {"device_id": str(argument)} if provider == "CUDA" else {})
        except RefrtError as error:
            raise slot_error(error) from error
    except handles.SlotError as error:
        return handles.Status(error.code, str(error)).give().handle
    return 0
