"""What `refrt exec` asked of this process, and the file through which all of the program's processes answer."""

import contextlib
import json
import os
import sys
from typing import Any


def import_hooks() -> list[Any]:
    """The finders that startup/sitecustomize.py has installed. Their class is in no module that we could import."""
    return [finder for finder in sys.meta_path if hasattr(finder, "refrt_exec")]


def settings() -> dict[str, Any]:
    """Empty outside `refrt exec`. The import hook keeps them, so a program may clear its environment.

    A native process may have no hook, since it needs no PYTHONPATH in order to be served.
    """
    hooks = import_hooks()
    return dict(hooks[0].settings if hooks else json.loads(os.environ.get("REFRT_EXEC") or "{}"))


def note(event: str, **details: object) -> None:
    """Append one line. A process that outlives `refrt exec` finds the file gone, and has nobody to tell."""
    if path := settings().get("journal"):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
            with open(descriptor, "wb", buffering=0) as file:
                file.write(json.dumps({"event": event, "process": os.getpid(), **details}).encode() + b"\n")
