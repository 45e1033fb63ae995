"""Where a tensor finds Python's operators.

Operators run kernels, which lie far above this package. So `refrt/__init__.py` fills this in.
"""

from collections.abc import Callable
from typing import Any

implementation: Callable[[], Callable[..., Any]]
"""Gives a function of a name in Python's `operator` module, such as "add", and then of the operands in order."""
