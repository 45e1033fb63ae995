"""Python's numbers and strings as inputs. They have no element type, so they take the one that the operator needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refrt.errors import InvalidInputError, printable, quoted
from refrt.ops.signature import Parameter, Signature
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType
from refrt.values.literals import MisfitError, as_type
from refrt.values.tensor import Tensor

_DEFAULTS = {"i": dtypes.INT64, "f": dtypes.FLOAT32, "c": np.dtype(np.complex64)}
_PREFERRED = (dtypes.INT64, dtypes.INT32, dtypes.FLOAT32, *dtypes.ALL)


def is_literal(x: object) -> bool:
    """Whether it is one of Python's numbers or strings, or a list of such."""
    if isinstance(x, (list, tuple)):
        return all(map(is_literal, x))
    return isinstance(x, (int, float, complex, str)) and not isinstance(x, np.generic)


def from_literal(x: Any, dtype: DType | None = None) -> Array:
    """Python's floats are float32 by default, and its integers int64."""
    return fitted(x, _default(Tensor(x).dtype) if dtype is None else dtype)


def fitted(literal: Any, dtype: DType) -> Array:
    """A literal, or an array that holds it exactly, as `dtype`. A float type rounds; any other must hold it."""
    if type(literal) is np.ndarray and literal.dtype == dtype:
        return literal
    try:
        return as_type(literal, dtype)
    except MisfitError as error:
        shown = printable(repr(literal.tolist() if isinstance(literal, np.ndarray) else literal))
        raise InvalidInputError(
            f"{shown} is no {dtypes.display_name(dtype)}.\nCast the tensor beside it, or pass a tensor."
        ) from error


def literal_dtypes(
    signature: Signature, given: Sequence[DType | None], literals: Sequence[int]
) -> list[tuple[int, DType]]:
    """The element type for the input at each of the positions `literals`: that of the tensors which it must match.

    Args:
        given: The type of each input, if it has one. A literal's is the one that NumPy gives it.
    """
    parameters = [signature.input(position) for position in range(len(given))]
    typed = set(range(len(given))).difference(literals)
    bound = {parameters[at].variable: given[at] for at in typed if given[at] is not None and not parameters[at].mixed}
    chosen = []
    # Floats go first, so that in Add(1, 2.5) the integer follows.
    for position in sorted(literals, key=lambda at: np.dtype(given[at]).kind != "f"):
        parameter = parameters[position]
        dtype = bound.get(parameter.variable) or suited_dtype(parameter, _default(np.dtype(given[position])))
        chosen.append((position, dtype))
        if not parameter.mixed:
            bound[parameter.variable] = dtype
    return chosen


def suited_dtype(parameter: Parameter, wanted: DType) -> DType:
    """`wanted` if the parameter takes tensors of that type, and else the most common type that it does take."""
    for dtype in (wanted, *_PREFERRED):
        if parameter.allowed is None or takes(parameter, f"tensor({dtypes.schema_name(dtype)})"):
            return dtype
    raise InvalidInputError(f"input {quoted(parameter.name)} takes no tensor.\nPass a list of tensors, or a dict.")


def takes(parameter: Parameter, kind: str) -> bool:
    """Whether one of the parameter's types begins with `kind`, such as "seq(", be it optional or not."""
    return any(name.removeprefix("optional(").startswith(kind) for name in parameter.allowed or ())


def _default(dtype: DType) -> DType:
    return _DEFAULTS.get(dtype.kind, dtype)
