"""From what a caller passes, to the inputs and attributes that kernels take, and from their results back."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from refrt.eager._cache import LITERAL
from refrt.eager._literals import fitted, from_literal, is_literal, literal_dtypes, takes
from refrt.eager._specs import TensorSpec
from refrt.errors import InvalidInputError, InvalidModelError, RefrtError, quoted
from refrt.ops.failures import located
from refrt.ops.signature import Parameter, Signature
from refrt.values import dtypes
from refrt.values.arrays import Value, read_only
from refrt.values.device import HOST, Memory, memory_of
from refrt.values.dtypes import checked_dtype
from refrt.values.literals import may_be_rounded
from refrt.values.sequence import TensorSequence
from refrt.values.tensor import Tensor

TensorLike: TypeAlias = Tensor | ArrayLike
Operand: TypeAlias = TensorLike | Sequence[TensorLike] | Mapping[Any, Any]
"""A tensor, a sequence or a map."""

TYPE_ATTRIBUTES = frozenset(
    {"to", "dtype", "output_dtype", "output_datatype", "stash_type", "precision", "softmax_precision"}
)
"""The integer attributes that name an element type."""

_NUMERIC = frozenset(dtypes.ALL) - {dtypes.STRING}
_NUMBERS = frozenset({bool, int, float})
_LISTS = frozenset({list, tuple})


def host_arrays(inputs: Sequence[Any]) -> tuple[list[Any], tuple[Hashable, ...]] | None:
    """The short way for the commonest inputs: tensors on the host, None, numbers and flat lists of numbers.

    It gives their arrays, with the literals yet to be fitted, and what `KernelCacheKey.inputs` holds for them.
    For any other input it gives None.
    """
    arrays: list[Any] = []
    described: list[Hashable] = []
    for x in inputs:
        kind = type(x)
        if kind is Tensor and x.memory is HOST:
            x = x.data
            described.append((x.dtype, x.shape))
        elif kind in _NUMBERS or (kind in _LISTS and x and _NUMBERS.issuperset(map(type, x))):
            x = np.array(x)
            if x.dtype.hasobject or (x.ndim and may_be_rounded(x)):  # No one type of NumPy's holds these integers.
                return None
            described.append((x.dtype, x.shape, LITERAL))
        elif kind is np.ndarray and x.dtype in _NUMERIC:
            described.append((x.dtype, x.shape))
        elif x is None:
            described.append(None)
        else:
            return None
        arrays.append(x)
    return arrays, tuple(described)


@np.errstate(all="ignore")
def to_operands(signature: Signature, inputs: Sequence[Any]) -> list[Any]:
    """Tensors, sequences, maps and None."""
    if not signature.inputs:
        return list(inputs)  # Their number is refused later.
    operands = [_operand(signature.input(position), x) for position, x in enumerate(inputs)]
    literals = [at for at, x in enumerate(inputs) if is_literal(x) and isinstance(operands[at], Tensor)]
    given = [x.dtype if isinstance(x, Tensor | TensorSpec) else None for x in operands]
    for position, dtype in literal_dtypes(signature, given, literals):
        operands[position] = Tensor(fitted(inputs[position], dtype), HOST)
    return operands


def _operand(parameter: Parameter, x: Any) -> Any:
    if x is None or isinstance(x, Tensor | TensorSpec | TensorSequence | dict):
        return x
    if not isinstance(x, list | tuple):
        return Tensor(x)
    if _is_sequence(parameter, x):
        return to_sequence(x)
    if any(getattr(item, "shape", ()) for item in x):  # NumPy would stack them, which is seldom what was meant.
        remedy = "Pass each as an input of its own, as with *tensors." if parameter.variadic else "Join them first."
        raise InvalidInputError(f"input {quoted(parameter.name)} cannot be a list of tensors.\n{remedy}")
    return Tensor(x)


def _is_sequence(parameter: Parameter, items: Sequence[Any]) -> bool:
    """Where the parameter takes tensors and sequences alike, the list's content decides."""
    if parameter.allowed is not None and not (takes(parameter, "seq(") and takes(parameter, "tensor(")):
        return takes(parameter, "seq(")
    if not items:
        return takes(parameter, "seq(")
    return any(isinstance(item, Tensor | np.ndarray | dict) for item in items)


def to_sequence(items: Sequence[Any]) -> TensorSequence:
    """Sequences live on the host."""
    arrays = [x if isinstance(x, dict) else from_literal(x) if is_literal(x) else Tensor(x).numpy() for x in items]
    if len({getattr(x, "dtype", None) for x in arrays}) > 1:
        raise InvalidInputError("the tensors of a sequence must have one element type.")
    return TensorSequence(arrays)


def to_attributes(signature: Signature, given: Mapping[str, Any]) -> dict[str, Any]:
    """Beside ONNX's own forms, an element type may be a dtype, and a tensor may be a `Tensor` or Python's numbers."""
    attributes = {}
    for name, value in given.items():
        kind = signature.attributes[name].kind if name in signature.attributes else None
        if value is None:
            continue
        if kind in ("tensor", "sparse_tensor") or isinstance(value, Tensor):
            value = read_only(from_literal(value) if is_literal(value) else Tensor(value).numpy().copy())
        elif kind == "int" and name in TYPE_ATTRIBUTES and isinstance(value, type | np.dtype | str):
            value = dtypes.to_code(checked_dtype(value))
        elif kind == "graph" and not callable(value):
            raise InvalidInputError(f"its attribute {quoted(name)} must be a Python function of tensors.")
        attributes[name] = tuple(value) if isinstance(value, list) else value
    return attributes


def to_result(y: Value, memory: Memory | None = None) -> Any:
    """A `Tensor`, a list for a sequence, a dict for a map, or None for an empty optional."""
    if type(y) is np.ndarray:
        return Tensor(y, HOST)
    if isinstance(y, TensorSequence):
        return [to_result(item) for item in y]
    return y if y is None or isinstance(y, dict) else Tensor(y, memory or memory_of(y))


def explained(error: Exception, signature: Signature, inputs: Sequence[Any]) -> RefrtError:
    """The error to raise for a failed call. A malformed call is the caller's input, as there is no model."""
    shown = [None if isinstance(x, TensorSpec) else x for x in inputs]
    found = located(error, signature.label, shown if any(x is not None for x in shown) else [])
    kind = InvalidInputError if isinstance(found, InvalidModelError) else type(found)
    result = kind(f"{found}\nThe signature is {signature}")
    result.__cause__ = error
    return result
