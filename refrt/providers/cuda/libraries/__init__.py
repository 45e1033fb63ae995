"""The thin layer that calls cuBLASLt and cuDNN. Either may be missing, decline a call, or fail.

Each module has `version()`, which loads its library, and `candidates(call, layouts)`.
"""

from collections.abc import Callable, Mapping

Plan = Callable[[Mapping[str, int], int], None]
"""Queues a call on a stream, given the address of each of its roles. One thread at a time may use any plan."""
Candidate = Callable[[], Plan]
"""Builds a plan, or raises. The same versions on the same GPU list the same candidates."""
