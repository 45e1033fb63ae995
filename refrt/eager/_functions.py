"""Builds the functions of `eager.ops` from the operators' signatures. The generator of ops.pyi reads the same."""

import functools
import inspect
import keyword
import re
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from refrt.eager._context import current_context
from refrt.eager._operands import explained
from refrt.errors import InvalidInputError, RefrtError, quoted
from refrt.ops.registry import LATEST_OPSETS, LAYOUT_DOMAINS, all_operators, is_builtin
from refrt.ops.signature import HINT_ATTRIBUTES, Signature, resolve

_WORDS = {
    "MatMul": "Matmul",
    "NaN": "Nan",
    "PRelu": "Prelu",
    "QLinear": "Qlinear",
    "QGemm": "Qgemm",
    "NBits": "Nbits",
    "GeGLU": "Geglu",
    "SwiGLU": "Swiglu",
    "Col2Im": "Col2im",
    "TfIdf": "Tfidf",
    "QMoE": "Qmoe",
    "MoE": "Moe",
    "CDist": "Cdist",
    "QAttention": "Qattention",
    "QEmbed": "Qembed",
    "QLoRA": "Qlora",
    "QOrdered": "Qordered",
    "MRotary": "Mrotary",
}
"""Where the capitals of a name do not mark its words."""

_PREFIXES = {"com.microsoft": "ms_"}
"""That domain has operators of the same names as standard ones."""


def _snake_case(name: str) -> str:
    for written, word in _WORDS.items():
        name = name.replace(written, word)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def python_name(name: str) -> str:
    return _snake_case(name) + "_" * keyword.iskeyword(_snake_case(name))


@functools.cache
def catalogue() -> dict[str, tuple[str, str]]:
    """The domain and name of the operator behind each function. Those that only an optimizer writes have none."""
    found = {(o.domain, o.name) for o in all_operators() if is_builtin(o) and o.domain not in LAYOUT_DOMAINS}
    return dict(sorted((_PREFIXES.get(domain, "") + python_name(name), (domain, name)) for domain, name in found))


def history(domain: str, name: str) -> list[Signature]:
    """The operator's signatures, newest first."""
    signatures = []
    opset = LATEST_OPSETS.get(domain, 1)
    while opset > 0:
        try:
            signature = resolve(domain, name, opset)[1]
        except RefrtError:
            break
        if signature not in signatures:
            signatures.append(signature)
        opset = min(opset, signature.version) - 1
    return signatures


def parameters(signatures: Sequence[Signature]) -> list[Parameter]:
    """The newest version's inputs, and every version's attributes. Only what all of them need is required."""
    newest = signatures[0]
    fewest = min(signature.input_counts[0] for signature in signatures)
    found: dict[str, Parameter] = {}
    required = True
    for position, parameter in enumerate(newest.inputs):
        name = python_name(parameter.name)
        required = required and position < fewest and not parameter.optional
        if parameter.variadic:
            found[name] = Parameter(name, Parameter.VAR_POSITIONAL)
        else:
            default = Parameter.empty if required else None
            found[name] = Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)
    for name in sorted({name for signature in signatures for name in signature.attributes} - HINT_ATTRIBUTES):
        found.setdefault(name, Parameter(name, Parameter.KEYWORD_ONLY, default=_attribute_default(name, signatures)))
    found.setdefault("opset", Parameter("opset", Parameter.KEYWORD_ONLY, default=None))
    if any(len(signature.output_counts) > 1 for signature in signatures):
        found["outputs"] = Parameter("outputs", Parameter.KEYWORD_ONLY, default=None)
    return list(found.values())


def _attribute_default(name: str, signatures: Sequence[Signature]) -> Any:
    if all(name in signature.attributes and signature.attributes[name].required for signature in signatures):
        return Parameter.empty
    return signatures[0].attributes[name].default if name in signatures[0].attributes else None


def build(function_name: str) -> Callable[..., Any]:
    domain, name = catalogue()[function_name]
    signatures = history(domain, name)
    input_names = frozenset(python_name(p.name) for signature in signatures for p in signature.inputs)
    has_own_opset = "opset" in signatures[0].attributes

    def function(*inputs: Any, opset: int | None = None, outputs: int | None = None, **keywords: Any) -> Any:
        context = current_context()
        if has_own_opset:
            keywords["opset"], opset = opset, None
        if keywords and not input_names.isdisjoint(keywords):
            inputs = _with_named(context.signature(name, domain=domain, opset=opset), inputs, keywords)
        return context.dispatch(name, inputs, keywords, domain=domain, opset=opset, outputs=outputs)

    function.__name__ = function.__qualname__ = function_name
    function.__module__ = "refrt.eager.ops"
    function.__doc__ = "\n".join(map(str, signatures))
    function.__signature__ = inspect.Signature(parameters(signatures))  # type: ignore[attr-defined]
    return function


def _with_named(signature: Signature, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """Move the keywords that name inputs at this opset into their places. So `axes=` serves before and after 13."""
    placed = list(inputs)
    for position, parameter in enumerate(signature.inputs):
        name = python_name(parameter.name)
        if name not in keywords or name in signature.attributes or parameter.variadic:
            continue
        if position < len(inputs):
            error = InvalidInputError(f"input {quoted(name)} is given twice, by position and by name.")
            raise explained(error, signature, inputs)
        placed += [None] * (position - len(placed))
        placed.append(keywords.pop(name))
    return tuple(placed)
