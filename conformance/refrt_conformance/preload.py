"""Imported by the server that workers are forked from, so that they start warm. It must start no thread."""

import importlib

import onnx

from refrt.ops.registry import all_operators

for _module in (
    "scipy.special",
    "refrt.providers.jit",
    "refrt_conformance.backends.own",
    "refrt_conformance.diff.examine",
):
    importlib.import_module(_module)
list(all_operators())
onnx.defs.has("Add")  # The first question makes onnx build all its schemas.
