"""Reports each call across the boundary, and remembers where a plugin broke the contract."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Callable

from refrt import _forks

log = logging.getLogger("refrt.plugins")

listeners: list[Callable[[str], None]] = []
"""Each gets a line for every event: `>` a call into the plugin, `=` its return, `<` a host call, `!` a failure."""

violations: Counter[str] = Counter()
missing_slots: Counter[str] = Counter()

_MAX_VIOLATIONS = 1000
_lock = _forks.lock()


def emit(line: str) -> None:
    for listener in listeners:
        listener(line)


def violation(message: str) -> None:
    """Something that onnxruntime would not survive, or only by luck."""
    if message not in violations:
        log.warning("Native code breaks the contract: %s", message)
    if message in violations or len(violations) < _MAX_VIOLATIONS:
        violations[message] += 1
    emit(f"! {message}")


def _print_line(line: str) -> None:
    with _lock:
        print(line, file=sys.stderr, flush=True)


if os.environ.get("REFRT_PLUGIN_TRACE", "") not in ("", "0"):
    listeners.append(_print_line)
