"""What the judge makes of some outputs."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Deviation:
    """An output that rounding does not explain."""

    output: str
    structural: bool
    detail: str
    share: float = field(default=math.inf, compare=False)
    """How many times its bound the worst element of a single node is off."""


@dataclass
class Ruling:
    deviations: list[Deviation] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    """Outputs that differ visibly where rounding allows that. A fault could hide there."""
    share: float = 0.0
    """The largest part of its bound that an element of a single node has used."""
