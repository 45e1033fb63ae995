"""What a model says about itself, and where its external data lies."""

from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from refrt.model import wire
from refrt.model.storage import OpenFile
from refrt.session import meta
from refrt_capi.abi.handles import Handle
from refrt_capi.abi.slots import getters, releases, slot
from refrt_capi.api.allocators import allocate_text, allocate_texts


class ModelMetadata(Handle):
    def __init__(self, model: meta.ModelMetadata) -> None:
        self.model = model


@dataclass(eq=False)
class ExternalInitializerInfo(Handle):
    location: str
    offset: int
    size: int


def external_tensors(path: Path | None) -> dict[str, tuple[str, int]]:
    """The file and offset of each initializer with external data. A built graph has only their contents."""
    if path is None:
        return {}
    try:
        proto = onnx.ModelProto.FromString(wire.split_weights(OpenFile(path))[0])
    except (OSError, ValueError, wire.WireError, DecodeError):  # It is text, or TFLite, or has gone.
        return {}
    entries = {t.name: {entry.key: entry.value for entry in t.external_data} for t in proto.graph.initializer}
    return {name: (e["location"], int(e.get("offset") or 0)) for name, e in entries.items() if "location" in e}


@slot
def ModelMetadataGetProducerName(metadata: ModelMetadata, allocator: int) -> int:
    return allocate_text(allocator, metadata.model.producer_name)


@slot
def ModelMetadataGetGraphName(metadata: ModelMetadata, allocator: int) -> int:
    return allocate_text(allocator, metadata.model.graph_name)


@slot
def ModelMetadataGetDomain(metadata: ModelMetadata, allocator: int) -> int:
    return allocate_text(allocator, metadata.model.domain)


@slot
def ModelMetadataGetDescription(metadata: ModelMetadata, allocator: int) -> int:
    return allocate_text(allocator, metadata.model.description)


@slot
def ModelMetadataGetGraphDescription(metadata: ModelMetadata, allocator: int) -> int:
    return allocate_text(allocator, metadata.model.graph_description)


@slot
def ModelMetadataLookupCustomMetadataMap(metadata: ModelMetadata, allocator: int, key: str) -> int:
    entries = metadata.model.properties
    return allocate_text(allocator, entries[key]) if key in entries else 0


@slot
def ModelMetadataGetCustomMetadataMapKeys(metadata: ModelMetadata, allocator: int) -> tuple[int, int]:
    keys = list(metadata.model.properties)
    return allocate_texts(allocator, keys), len(keys)


@slot
def ExternalInitializerInfo_GetFilePath(info: ExternalInitializerInfo) -> int:
    return info.path_text(info.location)


getters(ModelMetadata, ModelMetadataGetVersion="model.version")
getters(
    ExternalInitializerInfo,
    ExternalInitializerInfo_GetFileOffset="offset",
    ExternalInitializerInfo_GetByteSize="size",
)
releases(ModelMetadata, ExternalInitializerInfo)
