"""Times engines side by side: each in a process of its own, taking turns, so that noise falls on all alike.

An engine is refrt or a peer, with the options under which it is timed.
"""

from refrt_conformance.bench.agreement import distances
from refrt_conformance.bench.engines import PEERS, Engine
from refrt_conformance.bench.timing import Timing
from refrt_conformance.bench.turns import measure
from refrt_conformance.environment import available_cores

__all__ = ["PEERS", "Engine", "Timing", "available_cores", "distances", "measure"]
