"""The operator domains that a context knows, and the opset that each uses by default."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from refrt.errors import InvalidInputError, UnsupportedError, listed, printable, quoted, suggestion
from refrt.model.structure import canonical_domain
from refrt.ops.registry import GLOBAL, LATEST_OPSETS, OperatorRegistry, all_operators

LATEST_ONNX_OPSET = LATEST_OPSETS[""]
"""The newest opset of ai.onnx that refrt implements."""


@dataclass(frozen=True)
class DomainInfo:
    """A domain of operators, such as ai.onnx.ml, and the opsets that eager calls use in it."""

    name: str
    """The empty string for ai.onnx."""
    latest_opset: int
    default_opset: int | None = None
    """What calls use outside any `eager.opset` block. None means the latest."""


class DomainRegistry:
    """The standard domains, those of registered operators, and the defaults that you set for them."""

    def __init__(self, operators: OperatorRegistry = GLOBAL) -> None:
        self._operators = operators
        self._defaults: dict[str, int] = {}

    def register(self, name: str, default_opset: int | None) -> DomainInfo:
        """Set the default opset of a domain, or with None go back to its latest."""
        name = checked_domain(name)
        if default_opset is None:
            self._defaults.pop(name, None)
        else:
            self._defaults[name] = checked_opset(default_opset, name)
        return self[name]

    def default_opset(self, name: str) -> int | None:
        """The default that `register` has set for a domain, or None."""
        return self._defaults.get(name)

    def __getitem__(self, name: str) -> DomainInfo:
        known = {info.name: info for info in self}
        if (info := known.get(checked_domain(name))) is None:
            raise UnsupportedError(
                f"there is no domain {quoted(name)}; there are {listed(known)}.{suggestion(name, known)}"
            )
        return info

    def __contains__(self, name: str) -> bool:
        return any(info.name == checked_domain(name) for info in self)

    def __iter__(self) -> Iterator[DomainInfo]:
        latest = dict(self._defaults)
        for operator in all_operators(self._operators):
            latest[operator.domain] = max(latest.get(operator.domain, 1), operator.since)
        for name, version in sorted((latest | LATEST_OPSETS).items()):
            yield DomainInfo(name, version, self._defaults.get(name))


def checked_domain(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidInputError(f'a domain is named by a string such as "ai.onnx.ml", not by a {type(name).__name__}.')
    return canonical_domain(name)


def checked_opset(version: object, domain: str) -> int:
    if isinstance(version, bool) or not isinstance(version, int | np.integer) or int(version) < 1:
        raise InvalidInputError(f"an opset is a whole number from 1 on, not {printable(repr(version))}.")
    if domain in LATEST_OPSETS and int(version) > LATEST_OPSETS[domain]:
        raise UnsupportedError(
            f"opset {version} of {quoted(domain or 'ai.onnx')} is newer than {LATEST_OPSETS[domain]}, the last that "
            "refrt knows.\nUpgrade refrt, or use an older opset."
        )
    return int(version)
