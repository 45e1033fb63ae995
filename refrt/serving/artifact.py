"""A model's bytes, with the digest that names them."""

import asyncio
import hashlib
import os
from dataclasses import dataclass, field
from typing import TypeAlias

from refrt.errors import InvalidInputError
from refrt.model.source import read_file

Bytes: TypeAlias = bytes | bytearray | memoryview


@dataclass(frozen=True, init=False)
class ModelArtifact:
    """The bytes of an ONNX or TFLite model. They are hashed once, and never change."""

    data: bytes = field(repr=False, compare=False)
    size: int
    digest: str
    """SHA-256, in hexadecimal."""

    def __init__(self, data: Bytes) -> None:
        if not isinstance(data, Bytes):
            raise InvalidInputError(
                f"an artifact holds a model's bytes, not {type(data).__name__}.\n"
                "Use ModelArtifact.from_file for a path, and SerializeToString() for a ModelProto."
            )
        own = bytes(data)
        object.__setattr__(self, "data", own)
        object.__setattr__(self, "size", len(own))
        object.__setattr__(self, "digest", hashlib.sha256(own).hexdigest())

    def __len__(self) -> int:
        return self.size

    @classmethod
    async def create_async(cls, data: Bytes) -> "ModelArtifact":
        """Make an artifact on another thread, so that hashing does not block the event loop."""
        return await asyncio.to_thread(cls, data)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "ModelArtifact":
        """Read one file. An ONNX model's external data is not part of it."""
        if not isinstance(path, str | os.PathLike):
            raise InvalidInputError(f"from_file takes a path, not {type(path).__name__}.")
        return cls(read_file(path))

    @classmethod
    async def from_file_async(cls, path: str | os.PathLike[str]) -> "ModelArtifact":
        """`from_file`, for asyncio."""
        return await asyncio.to_thread(cls.from_file, path)


def as_artifact(model: ModelArtifact | Bytes) -> ModelArtifact:
    return model if isinstance(model, ModelArtifact) else ModelArtifact(model)


async def as_artifact_async(model: ModelArtifact | Bytes) -> ModelArtifact:
    return model if isinstance(model, ModelArtifact) else await ModelArtifact.create_async(model)
