"""Compiled code on disk. The cache is only ever a shortcut: whatever is wrong with it costs a compilation."""

import contextlib
import hashlib
import os
from pathlib import Path

from refrt._files import write_atomically
from refrt.errors import RefrtError

_MAGIC = b"refrt-object-1\n"
_DIGEST = hashlib.sha256().digest_size


def folder_path(folder: str) -> Path | None:
    """`REFRT_CACHE_DIR` moves the cache, and an empty one switches it off."""
    chosen = os.environ.get("REFRT_CACHE_DIR")
    if chosen is None:
        base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        chosen = str(base / "refrt") if base.is_absolute() else ""
    return Path(chosen, folder) if chosen else None


def _path(folder: str, key: str) -> Path | None:
    path = folder_path(folder)
    return path and path / f"{key}.o"


def _user() -> int:
    """Where the system has no user ids, every file has the owner 0."""
    return os.getuid() if hasattr(os, "getuid") else 0


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(folder: str, key: str) -> bytes | None:
    path = _path(folder, key)
    try:
        if path is None or path.stat().st_uid not in (_user(), 0):  # Another user's file could hold any code.
            return None
        content = path.read_bytes()
    except OSError:
        return None
    code = content[len(_MAGIC) + _DIGEST :]
    return code if content.startswith(_MAGIC + _checksum(key, code)) else None


def write(folder: str, key: str, code: bytes) -> None:
    if (path := _path(folder, key)) is not None:
        with contextlib.suppress(RefrtError):
            write_atomically(path, _MAGIC + _checksum(key, code) + code)
