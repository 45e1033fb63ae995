"""Every operator as a function under its name in snake case, which takes inputs by position and attributes by name.

`help(ops.resize)` shows one's signature in each opset.

Functions are built on first use. ops.pyi, which tools/eager_stub.py writes, gives editors and mypy their signatures.
"""

from collections.abc import Callable
from typing import Any

from refrt.eager import _functions
from refrt.eager._control_flow import if_, loop, scan  # noqa: F401
from refrt.errors import suggestion as _suggestion


def __getattr__(name: str) -> Callable[..., Any] | list[str]:
    if name == "__all__":
        return __dir__()
    if name.startswith("_"):
        raise AttributeError(name)
    if name not in _functions.catalogue():
        raise AttributeError(f"eager.ops has no function {name!r}.{_suggestion(name, _functions.catalogue())}")
    function = globals()[name] = _functions.build(name)
    return function


def __dir__() -> list[str]:
    return list(_functions.catalogue())
