"""From what a caller passes, to the inputs and attributes that kernels take, and from their results back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from refrt.errors import InvalidInputError, InvalidModelError, RefrtError, quoted
from refrt.ops.failures import located
from refrt.ops.signature import Parameter, Signature
from refrt.values import dtypes
from refrt.values.allocator import checked_dtype
from refrt.values.arrays import Array, Value, read_only
from refrt.values.device import HOST, Memory, memory_of
from refrt.values.dtypes import DType
from refrt.values.sequence import TensorSequence
from refrt.values.tensor import Tensor

TensorLike: TypeAlias = Tensor | ArrayLike
Operand: TypeAlias = TensorLike | Sequence[TensorLike] | Mapping[Any, Any]
"""A tensor, a sequence or a map."""

_NATURAL = {"b": dtypes.BOOL, "i": dtypes.INT64, "f": dtypes.FLOAT32, "c": np.dtype(np.complex64)}
TYPE_ATTRIBUTES = frozenset(
    {"to", "dtype", "output_dtype", "output_datatype", "stash_type", "precision", "softmax_precision"}
)
_NUMERIC = frozenset(dtypes.ALL) - {dtypes.STRING}
_OF_ONE_TYPE = frozenset(
    {
        "Add",
        "Clip",
        "Div",
        "Equal",
        "Greater",
        "GreaterOrEqual",
        "Less",
        "LessOrEqual",
        "Max",
        "Min",
        "Mod",
        "Mul",
        "Sub",
    }
)


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A tensor without its content. None stands for what is not known, and a string names a size."""

    dtype: DType | None
    shape: tuple[int | str | None, ...] | None

    def __init__(self, dtype: DTypeLike | None, shape: Sequence[int | str | None] | None = None) -> None:
        object.__setattr__(self, "dtype", None if dtype is None else checked_dtype(dtype))
        object.__setattr__(self, "shape", None if shape is None else tuple(shape))

    def __repr__(self) -> str:
        element = "?" if self.dtype is None else dtypes.display_name(self.dtype)
        sizes = "..." if self.shape is None else ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"TensorSpec({element}[{sizes}])"


def is_literal(x: object) -> bool:
    """Whether it is made of Python's numbers or strings, which have no element type of their own."""
    if isinstance(x, list | tuple):
        return all(map(is_literal, x))
    return isinstance(x, int | float | complex | str) and not isinstance(x, np.generic)


def from_literal(x: Any, dtype: DType | None = None) -> Array:
    """Python's floats are float32 by default, and its integers int64. A number that does not fit is refused."""
    given: Array = Tensor(x).data
    if dtype is None:
        return given.astype(_NATURAL.get(given.dtype.kind, given.dtype))
    if given.size and not _can_hold(dtype, given):
        raise InvalidInputError(
            f"{quoted(repr(x))[1:-1]} is no {dtypes.display_name(dtype)}.\nCast the tensor beside it, or pass a tensor."
        )
    with np.errstate(over="ignore"):
        return given.astype(dtype)


def _can_hold(dtype: DType, given: Array) -> bool:
    if dtypes.STRING in (dtype, given.dtype):
        return bool(dtype == given.dtype)
    if dtype.kind == "c" or given.dtype.kind == "c":
        return dtype.kind == "c"
    with np.errstate(invalid="ignore"):
        return dtype in dtypes.FLOATS or given.astype(dtype).tolist() == given.tolist()


def plain_array(x: object, op: str, inputs: Sequence[Any]) -> Array | None:
    """A short cut through `to_operands` for a NumPy array, or a small number beside a tensor. None for all else."""
    if type(x) is np.ndarray:
        return x if x.dtype in _NUMERIC else None
    if (type(x) is int or type(x) is float) and op in _OF_ONE_TYPE and len(inputs) > 1:
        other = inputs[1] if inputs[0] is x else inputs[0]
        if type(other) is Tensor:
            dtype = other.data.dtype
            if (dtype.kind == "f" and abs(x) < 2**15) or (dtype.kind in "iu" and type(x) is int and 0 <= x < 2**7):
                return np.array(x, dtype)
    return None


def to_operands(signature: Signature, inputs: Sequence[Any]) -> list[Any]:
    """Tensors, sequences, maps and None. A Python number takes the type of the tensors that it must match."""
    if not signature.inputs:
        return list(inputs)
    pairs = [(signature.input(position), x) for position, x in enumerate(inputs)]
    operands = [None if _is_loose(parameter, x) else _typed(parameter, x) for parameter, x in pairs]
    bound = {
        parameter.variable: x.dtype
        for (parameter, _), x in zip(pairs, operands, strict=True)
        if isinstance(x, Tensor | TensorSpec) and x.dtype is not None and not parameter.mixed
    }
    loose = [position for position, (parameter, x) in enumerate(pairs) if _is_loose(parameter, x)]
    # Floats go first, so that in Add(1, 2.5) the integer follows.
    for position in sorted(loose, key=lambda at: Tensor(inputs[at]).dtype.kind != "f"):
        parameter, x = pairs[position]
        array = from_literal(x, bound.get(parameter.variable) or _suited(parameter, x))
        operands[position] = Tensor(array, HOST)
        if not parameter.mixed:
            bound[parameter.variable] = array.dtype
    return operands


def _is_loose(parameter: Parameter, x: object) -> bool:
    return is_literal(x) and not _is_sequence(parameter, x)


def _is_sequence(parameter: Parameter, x: object) -> bool:
    if not isinstance(x, list | tuple) or (parameter.allowed is not None and not takes(parameter, "seq(")):
        return False
    if parameter.allowed is not None and not takes(parameter, "tensor("):
        return True
    return any(isinstance(item, Tensor | np.ndarray | dict) for item in x) or (not x and takes(parameter, "seq("))


def takes(parameter: Parameter, kind: str) -> bool:
    """Whether one of the parameter's types begins with `kind`, such as "seq(", be it optional or not."""
    return any(name.removeprefix("optional(").startswith(kind) for name in parameter.allowed or ())


def _suited(parameter: Parameter, x: Any) -> DType | None:
    """The type for a literal that no tensor settles: its natural one if the parameter takes that."""
    natural = from_literal(x).dtype
    if parameter.allowed is None or takes(parameter, f"tensor({dtypes.schema_name(natural)})"):
        return None
    choices = (dtypes.INT64, dtypes.INT32, dtypes.FLOAT32, *dtypes.ALL)
    return next((dtype for dtype in choices if takes(parameter, f"tensor({dtypes.schema_name(dtype)})")), None)


def _typed(parameter: Parameter, x: Any) -> Any:
    if x is None or isinstance(x, Tensor | TensorSpec | TensorSequence | dict):
        return x
    return to_sequence(x) if _is_sequence(parameter, x) else Tensor(x)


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
