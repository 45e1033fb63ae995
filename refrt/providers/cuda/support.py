"""Which nodes a GPU runs. This needs no CuPy, so that the table of operators can be written without it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.model import graphs
from refrt.ops.kernel import Kernel
from refrt.ops.registry import is_builtin
from refrt.passes.nodes import Semantics
from refrt.values import dtypes
from refrt.values.dtypes import DType

HELD_TYPES = frozenset(dtype for dtype in dtypes.ALL if dtype.isbuiltin == 1 and dtype != dtypes.STRING) | {
    dtypes.BFLOAT16
}
"""The element types that CuPy's arrays can have: NumPy's own numbers, and bfloat16."""

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_ATOMIC_TYPES = frozenset(map(np.dtype, ("int32", "int64", "uint32", "uint64", "float32", "float64")))
_SEQUENCE_MAKERS = frozenset({"Optional", "SequenceConstruct", "SequenceEmpty", "SplitToSequence"})


def is_standard(kernel: Kernel) -> bool:
    return not kernel.signature.domain and is_builtin(kernel.operator)


def offer(nodes: Iterable[ir.Node], semantics: Semantics) -> tuple[dict[ir.Node, Kernel], dict[ir.Node, str]]:
    """The nodes that a GPU runs, with their kernels, and the others with the reason why not."""
    taken, declined = {}, {}
    for node in nodes:
        try:
            kernel = semantics.kernel(node)
        except RefrtError as error:
            declined[node] = str(error)
            continue
        inputs = [graphs.dtype_of(value) for value in node.inputs if value is not None]
        if reason := refusal(kernel, inputs, map(graphs.dtype_of, node.outputs)):
            declined[node] = reason
        else:
            taken[node] = kernel
    return taken, declined


def refusal(kernel: Kernel, inputs: Iterable[DType | None], outputs: Iterable[DType | None] = ()) -> str | None:
    """Why the GPU cannot run a kernel on values of these element types. None is the type of what is no tensor."""
    name, attributes, types = kernel.signature.name, kernel.attributes, [*inputs, *outputs]
    if not kernel.operator.device:
        return "it has no kernel for a GPU"
    if any(attribute.kind == "graph" and attributes[key] for key, attribute in kernel.signature.attributes.items()):
        return "its subgraphs are run from the host"
    if name in _SEQUENCE_MAKERS or any(dtype is None for dtype in types):
        return "only tensors of a known element type go to a GPU"
    for key in _TYPE_ATTRIBUTES:
        if kernel.signature.standard and attributes.get(key) in range(1, len(dtypes.ALL) + 1):
            types.append(dtypes.from_code(attributes[key]))
    for dtype in types:
        if dtype is not None and dtype not in HELD_TYPES:
            return f"CuPy has no {dtypes.display_name(dtype)} arrays"
    return _lacking(name, attributes, types[0]) if is_builtin(kernel.operator) and types and types[0] else None


def _lacking(name: str, attributes: Mapping[str, Any], dtype: DType) -> str | None:
    if name in ("ScatterElements", "ScatterND") and (reduction := attributes.get("reduction", "none")) != "none":
        if reduction == "mul" or (dtype not in _ATOMIC_TYPES and dtype not in dtypes.NARROW_FLOATS):
            return f'CuPy has no atomic "{reduction}" for {dtypes.display_name(dtype)}'
        if reduction in ("max", "min") and dtype in dtypes.FLOATS:
            return f'CuPy\'s atomic "{reduction}" does not pass NaN on'
    if name == "Mod" and attributes["fmod"] and dtype in dtypes.INTEGERS and dtype.itemsize == 8:
        return "CuPy's fmod takes 64-bit integers through a float"
    if name == "Mod" and not attributes["fmod"] and dtype in dtypes.FLOATS:
        return "CuPy's remainder of floats is not exact"
    if name == "Shrink" and dtype in dtypes.INTEGERS:
        return "it compares integers with a threshold that their type may not hold"
    if name == "Gemm" and dtype in dtypes.INTEGERS and (attributes["alpha"] % 1 or attributes["beta"] % 1):
        return "exact fractions of integers need more than 64 bits"
    if name == "ReduceL2" and dtype in dtypes.INTEGERS:
        return "exact norms of integers need more than 64 bits"
    return None
