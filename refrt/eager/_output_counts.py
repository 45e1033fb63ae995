"""How many outputs a call gives. A node in a graph shows that by its names, but a call may leave it open."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from refrt.errors import InvalidInputError, LimitError
from refrt.ops.signature import Signature

_MAX_OUTPUTS = 100_000
_OPTIMIZERS = {"Adagrad": 3, "Momentum": 3, "Adam": 4}
"""How many inputs each takes for one tensor. It gives all of them anew but the gradient."""


def output_count(signature: Signature, inputs: Sequence[Any], attributes: Mapping[str, Any], asked: int | None) -> int:
    count = _own_count(signature, inputs, attributes) if asked is None else asked
    if count > _MAX_OUTPUTS:
        raise LimitError(f"it would give {count:,} outputs, and a call gives at most {_MAX_OUTPUTS:,}.")
    return count


def split_count(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> int | None:
    """The number of parts of a Split, if the call settles it."""
    sizes = inputs[1] if len(inputs) > 1 and inputs[1] is not None else attributes.get("split")
    if sizes is None:
        count = attributes.get("num_outputs")
    else:
        count = len(sizes) if isinstance(sizes, list | tuple) else next(iter(getattr(sizes, "shape", None) or ()), None)
    return int(count) if isinstance(count, numbers.Integral) else None


def _own_count(signature: Signature, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> int:
    name, least = signature.name, max(signature.output_counts[0], 1)
    if not signature.standard:  # A custom operator gives all that it declares; onnxruntime's have optional ones.
        return least if signature.domain in ("", "com.microsoft") else len(signature.outputs)
    if name == "Split":
        if (count := split_count(inputs, attributes)) is None:
            raise InvalidInputError('the number of parts is open.\nGive "split", "num_outputs" or outputs=.')
        return count
    if name in _OPTIMIZERS:
        tensors = (len(inputs) - 2) // _OPTIMIZERS[name]  # The rate and the step come first.
        return max(tensors * (_OPTIMIZERS[name] - 1), 1)
    if name == "Loop":
        return max(len(inputs) - 2, 1)  # The trip count and the condition come first.
    if name == "Scan" and isinstance(scanned := attributes.get("num_scan_inputs"), int):
        return max(len(inputs) - scanned - (signature.version == 8), 1)  # Scan-8 takes the lengths first.
    return least
