"""Times engines side by side, and gates CI on their ratios of time and memory.

`turns` lets `engines` take turns, each in one of `processes`, whose other half is the package `stopwatch`. `checks`
draws verdicts from the `intervals` of the ratios, and `referee` judges the outputs. `gate` does all this for each of
the `subjects` until it is decided. `report` and `ci` present the outcome.
"""

from refrt_conformance.bench.agreement import distances
from refrt_conformance.bench.engines import Engine
from refrt_conformance.bench.timing import Timing
from refrt_conformance.bench.turns import measure

__all__ = ["Engine", "Timing", "distances", "measure"]
