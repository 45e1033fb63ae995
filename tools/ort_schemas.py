"""Writes the schemas of onnxruntime's own operators, which the host shows to plugins, from the installed onnxruntime.

python tools/ort_schemas.py
"""

import json
import os
from pathlib import Path
from typing import Any

import onnx

TABLE = Path(__file__).resolve().parent.parent / "capi/refrt_capi/api/schemas.jsonl"


def default(attribute: Any) -> Any:
    proto = onnx.AttributeProto.FromString(attribute._default_value)
    value = onnx.helper.get_attribute_value(proto) if proto.type else None
    if isinstance(value, list):
        return [item.decode() if isinstance(item, bytes) else item for item in value]
    return value.decode() if isinstance(value, bytes) else value


def is_own(schema: Any) -> bool:
    """Beside its own domains, onnxruntime has operators in ONNX's that the standard lacks, or got only later."""
    if schema.domain in ("com.microsoft", "com.ms.internal.nhwc"):
        return True
    return not schema.domain and not schema.deprecated and not onnx.defs.has(schema.name, schema.since_version, "")


def make_table() -> str:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    schemas = filter(is_own, onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema())
    rows = [
        {
            "domain": schema.domain,
            "name": schema.name,
            "since": schema.since_version,
            "inputs": [(formal.name, formal.typeStr) for formal in schema.inputs],
            "outputs": [(formal.name, formal.typeStr) for formal in schema.outputs],
            "types": {item.type_param_str: item.allowed_type_strs for item in schema.type_constraints},
            "attributes": {name: (item.type.name, default(item)) for name, item in sorted(schema.attributes.items())},
        }
        for schema in sorted(schemas, key=lambda schema: (schema.domain, schema.name, schema.since_version))
    ]
    heading = {"format": 1, "onnxruntime": onnxruntime.__version__}
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in (heading, *rows))


if __name__ == "__main__":
    TABLE.write_text(make_table())
