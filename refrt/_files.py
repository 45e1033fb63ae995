"""Files that appear whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from refrt.errors import InvalidInputError, quoted


@contextlib.contextmanager
def atomic_writer(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Write beside `path`, and move the result into place only when the block ends well."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidInputError(f"a file to write is given by its path, not by {type(path).__name__}.")
    target = Path(os.fsdecode(path))
    if "\0" in str(target):
        raise InvalidInputError(f"cannot write {quoted(path)}: a path cannot hold a null character.")
    try:
        if target.exists() and not target.is_file():  # A pipe or a device cannot be replaced.
            with target.open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(target))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{secrets.token_hex(8)}.part")
        try:
            with draft.open("xb") as file:
                if target.exists():  # Before the content, which may be private.
                    draft.chmod(target.stat().st_mode)
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInputError(f"cannot write {quoted(path)}: {error.strerror or error}.") from error


def write_atomically(path: str | os.PathLike[str], content: bytes | str) -> None:
    with atomic_writer(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
