"""How refrt writes: files appear whole or not at all, streams are added to, and what is read is never replaced."""

from refrt._files.conflicts import refuse_conflicts
from refrt._files.drafts import Drafts, atomic_writer, write_atomically
from refrt._files.targets import Folder, PathLike, descriptor_of, is_stream

__all__ = [
    "Drafts",
    "Folder",
    "PathLike",
    "atomic_writer",
    "descriptor_of",
    "is_stream",
    "refuse_conflicts",
    "write_atomically",
]
