"""Turns whatever a kernel raises into a RefrtError that says where it happened."""

from collections.abc import Iterable

from refrt.errors import InvalidInputError, InvalidModelError, LimitError, RefrtError
from refrt.values.arrays import Value, describe

_MAX_LINE = 600
"""A kernel may quote an attribute or a shape, and a damaged model can make those endless."""
_MAX_INPUTS_SHOWN = 12


def located(error: Exception, place: str, inputs: Iterable[Value] | None = None) -> RefrtError:
    """The error to raise in place of a kernel's. Without `inputs` the node has not run, so the model is at fault."""
    if isinstance(error, RefrtError) and getattr(error, "is_located", False):
        return error
    kind, cause = _kind_and_cause(error, InvalidModelError if inputs is None else InvalidInputError)
    message = f"{place}: {cause}"
    if inputs is not None and (shown := [describe(x) for x in inputs]):
        rest = ", ..." if len(shown) > _MAX_INPUTS_SHOWN else ""
        message += f"\nIts inputs are {', '.join(shown[:_MAX_INPUTS_SHOWN])}{rest}."
    result = kind(message)
    result.is_located = True  # type: ignore[attr-defined]
    result.__cause__ = error
    return result


def _kind_and_cause(error: Exception, otherwise: type[RefrtError]) -> tuple[type[RefrtError], str]:
    if isinstance(error, RefrtError):
        return type(error), "\n".join(map(_shortened, str(error).split("\n")))
    first_line = _shortened(str(error).strip().partition("\n")[0]) or type(error).__name__
    return (LimitError, f"out of memory: {first_line}") if isinstance(error, MemoryError) else (otherwise, first_line)


def _shortened(line: str) -> str:
    return line if len(line) <= _MAX_LINE else f"{line[: _MAX_LINE // 2]} ... {line[-_MAX_LINE // 4 :]}"
