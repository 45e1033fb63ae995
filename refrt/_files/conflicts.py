"""Refuses, before any work, a job whose results would replace what it reads, or one another."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from refrt._files.targets import Folder, PathLike, check_writable, descriptor_of, identity, is_stream, real
from refrt.errors import InvalidInputError, quoted


def refuse_conflicts(read: Iterable[PathLike], written: Iterable[PathLike | Folder]) -> None:
    """Files are told apart by what they are, so no link or spelling gets past.

    `read` is iterated only if there is a file to lose, so a generator may take its time to list them.
    """
    targets = list(written)
    for target in targets:
        check_writable(target)
    folders = [target for target in targets if isinstance(target, Folder)]
    files = [target for target in targets if not isinstance(target, Folder)]
    _refuse_sharing(files, folders)
    earlier = [file for folder in folders for file in folder.files()]
    at_stake = {key: path for path in (*earlier, *files) if (key := identity(path))}
    for source in read if at_stake else ():
        if (key := identity(source)) in at_stake:
            raise InvalidInputError(
                f"writing {quoted(at_stake[key])} would replace a file that is read.\nChoose another name."
            )


def _refuse_sharing(files: Sequence[PathLike], folders: Sequence[Folder]) -> None:
    taken: set[object] = set()
    above = {parent for path in files for parent in real(path).parents}
    for path in files:
        if real(path) == real(os.devnull):
            continue
        descriptor = descriptor_of(path)
        place = (identity(path) or real(path)) if descriptor is None else descriptor
        if place in taken or real(path) in above or _is_claimed(path, folders):
            raise InvalidInputError(f"two results would go to {quoted(path)}.\nGive each a file of its own.")
        taken.add(place)


def _is_claimed(path: PathLike, folders: Sequence[Folder]) -> bool:
    names = () if is_stream(path) else {real(path), real(Path(path).parent) / Path(path).name}
    return any(folder.claims(name) for name in names for folder in folders)
