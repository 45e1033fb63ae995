"""The `op` decorator, and the registries in which operators are looked up."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from onnx import defs

from refrt import _forks
from refrt.errors import InvalidInputError, listed, quoted
from refrt.model.structure import canonical_domain
from refrt.ops import families
from refrt.ops.subgraphs import Subgraph
from refrt.values import dtypes

F = TypeVar("F", bound=Callable[..., Any])
_TypeRule = DTypeLike | tuple[str, DTypeLike]

LATEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
"""The newest opset of each standard domain that the kernels were written for."""

CHANNEL_BLOCKS_DOMAIN, CHANNELS_LAST_DOMAIN = LAYOUT_DOMAINS = "com.microsoft.nchwc", "com.ms.internal.nhwc"
"""Where onnxruntime's optimizer puts operators of standard names whose images it has laid out in another way."""

_FAMILIES_WITHOUT_PRODUCTS = frozenset(
    f"refrt.ops.{name}"
    for name in (
        *("activations", "cast", "control_flow", "elementwise", "indexing", "logic", "sequences", "shape", "strings"),
        *("tfidf", "contrib.tokenizer", "ml.categories", "ml.trees"),
    )
)

EXPERIMENTAL = 0
"""The version of a standard operator that had another form before its first opset."""


def qualified_name(domain: str, name: str) -> str:
    return f"{domain}::{name}" if domain else name


@dataclass(frozen=True)
class Operator:
    """One implementation of an operator, for a range of its versions. `OperatorRegistry.op` explains the fields."""

    domain: str
    name: str
    since: int
    until: int | None
    function: Callable[..., Any]
    host: tuple[str, ...]
    widen: bool
    pure: bool
    device: bool
    types: tuple[_TypeRule, ...] | None
    shapes: Callable[..., Any] | None

    def covers(self, version: int) -> bool:
        return self.since <= version and (self.until is None or version <= self.until)

    @_forks.cached_property
    def inputs(self) -> tuple[inspect.Parameter, ...]:
        """The parameters that take inputs."""
        return tuple(p for p in self._call_parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD))

    @_forks.cached_property
    def _call_parameters(self) -> list[inspect.Parameter]:
        if inspect.isclass(self.function):
            return list(inspect.signature(self.function.__call__).parameters.values())[1:]
        return list(inspect.signature(self.function).parameters.values())

    @_forks.cached_property
    def keywords(self) -> dict[str, inspect.Parameter]:
        """The parameters that can take attributes. A class gets its subgraphs with each call."""
        subgraphs = {p.name: p for p in self._call_parameters if p.annotation in (Subgraph, Subgraph | None)}
        parameters = {**inspect.signature(self.function).parameters, **subgraphs}
        return {name: p for name, p in parameters.items() if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}

    @_forks.cached_property
    def _takes_any_keyword(self) -> bool:
        return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(self.function).parameters.values())

    def takes(self, attribute: str) -> bool:
        return attribute in self.keywords or self._takes_any_keyword

    def on_host(self, position: int) -> bool:
        """Whether the input at `position` stays on the host when the operator runs on a device."""
        return bool(self.host) and self.inputs[min(position, len(self.inputs) - 1)].name in self.host


class OperatorRegistry:
    """A set of operators. One of your own, passed to `refrt.load(operators=...)`, serves that session alone.

    It is searched before the global registry, so it may also replace a standard operator.
    """

    def __init__(self) -> None:
        self._operators: dict[tuple[str, str], list[Operator]] = {}

    def op(
        self,
        name: str,
        *,
        domain: str = "",
        since: int = 1,
        until: int | None = None,
        host: Sequence[str] = (),
        widen: bool = True,
        pure: bool = True,
        device: bool = True,
        types: Sequence[_TypeRule] | None = None,
        shapes: Callable[..., Any] | None = None,
    ) -> Callable[[F], F]:
        """Register a function as an operator, for the versions from `since` to `until`, both included.

        The function takes inputs by position (None for an omitted one) and attributes by keyword, and returns an
        array or a tuple of them. It never writes to an input. It may also ask, by keyword, for `version` (of the schema
        in use), `output_count` (how many outputs the node has) and `double` (whether the session computes in float64).
        A class may stand for the function when attributes need preparing: its constructor takes the keywords, and its
        instance is called with the inputs.

        Args:
            host: The inputs that are read as Python numbers, and so stay on the host on a device.
            widen: Pass floats narrower than 32 bits as float32, and round each result once to its type.
            pure: Equal inputs give equal results, so that the node may be folded or shared.
            device: The function works on CuPy arrays too.
            types: For an operator without an ONNX schema, each output's type: an input's name, a dtype, or a pair of
                an optional input's name and what holds when the node omits it.
            shapes: For an operator without an ONNX schema, a function from the inputs' shapes (by position) and the
                attributes (by keyword) to a list of the outputs' shapes.
        """

        def register(function: F) -> F:
            rules = None if types is None else tuple(types)
            new = Operator(
                canonical_domain(domain), name, since, until, function, tuple(host), widen, pure, device, rules, shapes
            )
            self._add(new)
            return function

        return register

    def _add(self, new: Operator) -> None:
        label = quoted(qualified_name(new.domain, new.name))
        _check_options(new, label)
        if self is GLOBAL and not is_builtin(new):
            families.import_all(__package__)
        versions = self._operators.setdefault((new.domain, new.name), [])
        # A notebook cell that is run again replaces its own operator.
        versions[:] = [old for old in versions if _identity(old) != _identity(new)]
        if not is_builtin(new):  # A program's own operator stays in force when refrt learns one of that name.
            versions[:] = [old for old in versions if not (is_builtin(old) and _lacks_schema(old))]
        if any(old.covers(new.since) or new.covers(old.since) for old in versions):
            raise InvalidInputError(
                f"the operator {label} is already registered for one of these versions.\n"
                "Give it another domain or version range, or register it in an OperatorRegistry of its own."
            )
        versions.append(new)

    def _versions(self, domain: str, name: str) -> list[Operator]:
        """The implementations of one operator, this registry's before the global ones."""
        families.import_for(__package__, domain, name)
        if (domain, name) not in GLOBAL._operators:  # A newer onnx may have adopted one of the others.
            families.import_all(__package__)
        own = self._operators.get((domain, name), [])
        return own if self is GLOBAL else [*own, *GLOBAL._versions(domain, name)]


def _check_options(operator: Operator, label: str) -> None:
    names = {parameter.name for parameter in operator.inputs}
    if strangers := set(operator.host) - names:
        raise InvalidInputError(f"the operator {label} has no input {quoted(min(strangers))} to keep on the host.")
    if not operator.covers(operator.since):
        raise InvalidInputError(f"the operator {label} serves no version: until is below since.")
    if operator.types == ():
        raise InvalidInputError(f"the operator {label} needs an entry in types for each output, or no types at all.")
    for rule in operator.types or ():
        if not _is_type_rule(rule, names):
            raise InvalidInputError(
                f"the operator {label} has {quoted(rule)} among its types.\n"
                f"Give a dtype of ONNX, or the name of an input: {listed(sorted(names))}."
            )


def _is_type_rule(rule: Any, inputs: set[str]) -> bool:
    if isinstance(rule, tuple):
        return len(rule) == 2 and rule[0] in inputs and _is_type_rule(rule[1], inputs)
    if isinstance(rule, str) and rule in inputs:
        return True
    try:
        return rule is not None and np.dtype(rule) in dtypes.ALL
    except (TypeError, ValueError):
        return False


def _lacks_schema(operator: Operator) -> bool:
    return not defs.has(operator.name, operator.domain)


def _identity(operator: Operator) -> tuple[object, ...]:
    function = operator.function
    return operator.since, getattr(function, "__module__", None), getattr(function, "__qualname__", function)


GLOBAL = OperatorRegistry()
op = GLOBAL.op
"""A decorator that adds an operator to every session of the process. Its arguments are `OperatorRegistry.op`'s."""


def versions_of(domain: str, name: str, registry: OperatorRegistry = GLOBAL) -> list[Operator]:
    return registry._versions(domain, name)


def all_operators(registry: OperatorRegistry = GLOBAL) -> Iterator[Operator]:
    """Every operator that a registry finds: its own, then the global ones."""
    families.import_all(__package__)
    for versions in list(registry._operators.values()):
        yield from versions
    if registry is not GLOBAL:
        yield from all_operators()


def is_builtin(operator: Operator) -> bool:
    """Whether refrt itself gives the operator its meaning. Passes and compilers keep away from all others."""
    return str(getattr(operator.function, "__module__", "")).startswith(f"{__package__}.")


def may_use_blas(operator: Operator) -> bool:
    return getattr(operator.function, "__module__", None) not in _FAMILIES_WITHOUT_PRODUCTS
