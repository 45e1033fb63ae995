"""What all plans of one session share: providers, streams, settings and counters."""

import threading
from dataclasses import dataclass, field
from pathlib import Path

from refrt import _forks
from refrt.providers.protocol import Provider, ProviderSettings
from refrt.session.execution.streams import StreamPool
from refrt.session.options import Options
from refrt.session.profile import Profile


@dataclass(frozen=True)
class ControlFlowStats:
    """How often the bodies of If, Loop and Scan nodes were planned, and how often they ran."""

    builds: int = 0
    runs: int = 0


@dataclass
class SessionResources:
    options: Options
    settings: ProviderSettings
    path: Path | None
    profile: Profile | None
    providers: list[Provider] = field(default_factory=list)
    streams: StreamPool = field(default_factory=StreamPool)
    plans_built: int = 0
    body_builds: int = 0
    body_runs: int = 0
    counter_lock: threading.RLock = field(default_factory=_forks.lock)

    def release(self) -> None:
        try:
            self.streams.release()
        finally:
            for provider in reversed(self.providers):
                provider.close()
