"""The report on nodes that run outside the providers that were asked for."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from refrt.errors import listed, printable, quoted
from refrt.providers.protocol import Provider
from refrt.session.options import Options, Strictness
from refrt.session.planning.placement import ExecutionProviderDecline, NodePlacement

_CPU_PROVIDERS = ("jit", "reference")
_MAX_SHOWN = 5


@dataclass(frozen=True)
class ExecutionProviderFallbackReport:
    """The nodes that run outside the providers that were asked for, with the reason of each of those providers."""

    requested: tuple[str, ...]
    """The names of the providers that were asked for."""
    declines: tuple[ExecutionProviderDecline, ...]
    node_count: int
    """How many nodes run elsewhere."""
    total_node_count: int

    def __str__(self) -> str:
        groups: dict[tuple[str, str], list[ExecutionProviderDecline]] = defaultdict(list)
        for decline in self.declines:
            groups[decline.provider, decline.reason].append(decline)
        lines = [f"{self.node_count} of {self.total_node_count} nodes run outside {', '.join(self.requested)}."]
        for first, *others in sorted(groups.values(), key=len, reverse=True)[:_MAX_SHOWN]:
            nodes = f"{printable(first.operator)} {quoted(first.node)}"
            if others:
                nodes += f" and {len(others)} more ({listed(dict.fromkeys(other.operator for other in others))})"
            reason, _, _ = first.reason.partition("\n")
            lines.append(f"  {nodes}, declined by {first.provider}: {reason}")
        if len(groups) > _MAX_SHOWN:
            lines.append(f"  and {len(groups) - _MAX_SHOWN} more kinds.")
        return "\n".join(lines)


def fallback_report(
    placements: Sequence[NodePlacement], providers: Sequence[Provider], options: Options
) -> ExecutionProviderFallbackReport | None:
    """None if every node runs where it is meant to."""
    fault = options.gpu.fault
    requested = ("cuda",) if fault else _requested(providers, options.strict)
    elsewhere = [placement for placement in placements if placement.provider not in requested]
    if not requested or not elsewhere:
        return None
    declines = []
    for placement in elsewhere:
        own = [decline for decline in placement.declines if decline.provider in requested]
        why_not_asked = fault or f"{placement.provider} comes earlier in the list of providers"
        declines += own or [ExecutionProviderDecline(placement.node, placement.operator, requested[0], why_not_asked)]
    return ExecutionProviderFallbackReport(requested, tuple(declines), len(elsewhere), len(placements))


def _requested(providers: Sequence[Provider], strict: Strictness) -> tuple[str, ...]:
    """The providers that nodes are meant to run on: accelerators and plugins, or in strict mode at least the first."""
    wanted = [p.name for p in providers if p.accelerator or p.name not in _CPU_PROVIDERS]
    return (providers[0].name,) if strict == "first_provider" or (strict and not wanted) else tuple(wanted)
