"""What the stub calls. Every argument and result is a number or an address."""

import atexit
import sys

from refrt import _forks
from refrt.compat._exec import journal
from refrt.compat._native import binding, environment, options, providers, runs, sessions  # noqa: F401
from refrt.compat._native.defining import DEFINITIONS, slot_error
from refrt.errors import RefrtError
from refrt_capi.abi import c, handles, slots, table
from refrt_capi.api import basics

_filled: set[int] = set()
_lock = _forks.lock()


def serve(version: int, api: int, retire: int) -> int:
    """Fill the stub's table, and say whether it has this version.

    `retire` empties the table again. It is there if the interpreter may end before the program's last call.
    """
    if not 1 <= version <= table.NEWEST_API:
        print(f"refrt has onnxruntime's C API in the versions 1 to {table.NEWEST_API}, not {version}.", file=sys.stderr)
        return False
    with _lock:
        if api not in _filled:
            c.write_bytes(api, c.address_bytes(slots.application_slots(DEFINITIONS)))
            _filled.add(api)
            if retire:
                atexit.register(c.ffi.cast("void(*)(void)", retire))
            journal.note("import")
    return True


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
