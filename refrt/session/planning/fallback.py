"""The report on nodes that run outside the providers that were asked for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from refrt.errors import quoted
from refrt.providers.protocol import Provider
from refrt.session.planning.placement import ExecutionProviderDecline, NodePlacement

_CPU_PROVIDERS = ("jit", "reference")
_MAX_SHOWN = 5


@dataclass(frozen=True)
class ExecutionProviderFallbackReport:
    """The nodes that run outside the providers that were asked for, with the reason of each of those providers."""

    requested: tuple[str, ...]
    declines: tuple[ExecutionProviderDecline, ...]
    node_count: int
    """How many nodes run elsewhere."""
    total_node_count: int

    def __str__(self) -> str:
        groups = Counter((decline.operator, decline.provider, decline.reason) for decline in self.declines)
        examples = {(d.operator, d.provider, d.reason): d.node for d in reversed(self.declines)}
        lines = [f"{self.node_count} of {self.total_node_count} nodes run outside {', '.join(self.requested)}."]
        for key, count in groups.most_common(_MAX_SHOWN):
            operator, provider, reason = key
            nodes = quoted(examples[key]) + (f" and {count - 1} more" if count > 1 else "")
            lines.append(f"  {quoted(operator)[1:-1]} {nodes}, declined by {provider}: {reason.splitlines()[0]}")
        if len(groups) > _MAX_SHOWN:
            lines.append(f"  and {len(groups) - _MAX_SHOWN} more kinds.")
        return "\n".join(lines)


def requested_providers(providers: Sequence[Provider], strict: bool | str) -> tuple[str, ...]:
    """The providers that nodes are meant to run on: accelerators and plugins, or in strict mode at least the first."""
    wanted = [p.name for p in providers if p.accelerator or p.name not in _CPU_PROVIDERS]
    return (providers[0].name,) if strict == "first_provider" or (strict and not wanted) else tuple(wanted)


def fallback_report(
    placements: Sequence[NodePlacement], requested: tuple[str, ...]
) -> ExecutionProviderFallbackReport | None:
    elsewhere = [placement for placement in placements if placement.provider not in requested]
    if not requested or not elsewhere:
        return None
    declines = []
    for placement in elsewhere:
        own = [decline for decline in placement.declines if decline.provider in requested]
        too_late = f"{placement.provider} comes earlier in the list of providers"
        declines += own or [ExecutionProviderDecline(placement.node, placement.operator, requested[0], too_late)]
    return ExecutionProviderFallbackReport(requested, tuple(declines), len(elsewhere), len(placements))
