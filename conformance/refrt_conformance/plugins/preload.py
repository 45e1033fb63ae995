"""Imported by the server that a check's children are forked from, so that none repeats this work."""

import importlib

from refrt_capi.abi import c, table

for _module in ("refrt.session.builder", "refrt_conformance.plugins.course"):
    importlib.import_module(_module)
for _fields in table.STRUCTS.values():
    for _field in _fields.values():
        if _field.parameters is not None:
            c.function_type(_field)
