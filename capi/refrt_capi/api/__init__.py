"""The host's side of the interface: `OrtApi`, `OrtEpApi` and `OrtModelEditorApi`, one family of objects a module.

A function in CamelCase is the slot of that name. Importing a module defines its slots.
"""

from refrt_capi.api import (  # noqa: F401
    allocators,
    attributes,
    basics,
    containers,
    devices,
    editor,
    graphs,
    kernel_calls,
    kernels,
    metadata,
    options,
    profiling,
    schemas,
    streams,
    types,
    values,
)
