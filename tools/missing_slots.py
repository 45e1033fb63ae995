"""Writes docs/plugin-slots.md: the slots of the C API that the host lacks. A test keeps it current.

python tools/missing_slots.py
"""

import importlib
import re
from pathlib import Path

from refrt_capi.abi import slots, table

PAGE = Path(__file__).resolve().parent.parent / "docs/plugin-slots.md"
TABLES = ("OrtApi", "OrtEpApi", "OrtModelEditorApi")
# A slot goes into the first group whose pattern it matches, as `Table.Name`.
GROUPS = {
    "Kernels for control flow, which the host runs itself": r"Create(If|Loop|Scan)Kernel|ReleaseKernelImpl",
    "Building and editing models": r"^OrtModelEditorApi|Release(ValueInfo|Model)$|CreateExternalInitializerInfo",
    "Custom operators, and calling the host's kernels": r"CustomOp|ShapeInfer|\.(Create|Invoke|Release)Op$|GetResource",
    "Sparse tensors": r"Sparse|Use\w+Indices",
    "Making sequences, maps, opaque values and strings in place": r"CreateValue|Opaque|(Map|Sequence)TypeInfo|Resized",
    "onnxruntime's built-in providers": r"ProviderOptions|AppendExecutionProvider(?!_V2$)|GpuDeviceId|ProviderApi",
    "An application's choice of plugins and devices": r"Provider|EpDevice|Hardware|Incompatib|Compatib|EpSelection",
    "An application's allocators, streams and copies": r"Allocator|ArenaCfg|SyncStream|CopyTensors|Prepacked|Interop",
    "An application's environment and threads": r"Env|Thread|Global|Telemetry|Language",
    "An application's sessions, options and runs": r"",
}


def make_page() -> str:
    importlib.import_module("refrt_capi.api")  # It defines the slots.
    found: dict[str, list[str]] = {group: [] for group in GROUPS}
    for struct in TABLES:
        for name in slots.missing(struct):
            group = next(group for group, pattern in GROUPS.items() if re.search(pattern, f"{struct}.{name}"))
            found[group].append(f"`{name}`")
    counts = [(struct, len(table.STRUCTS[struct]), len(slots.missing(struct))) for struct in TABLES]
    lines = [
        "# Slots that the plugin host lacks",
        "",
        "A slot is a function in one of the tables that a host gives to a [plugin](plugins.md). Each of those below",
        "returns `ORT_NOT_IMPLEMENTED` with its own name, or NULL if it returns no status. So does any slot beyond",
        "the end of a table. `tools/missing_slots.py` writes this page.",
        "",
        "| Table | Slots | Missing |",
        "|---|---|---|",
        *(f"| `{struct}` | {total} | {missing} |" for struct, total, missing in counts),
        "",
        "| Purpose | Missing slots |",
        "|---|---|",
        *(f"| {group} | {', '.join(names)} |" for group, names in found.items() if names),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(make_page(), encoding="utf-8")
