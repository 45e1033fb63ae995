"""Limits of size, nesting and expansion. They lie well above real models.

Raise one by assigning to it before loading: `refrt.limits.MAX_NODES = 10_000_000`.
"""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

from refrt.errors import LimitError

__all__ = [
    "CHANNEL_BLOCK",
    "CONFINE_ONNX",
    "MAX_COPIED_BYTES",
    "MAX_EXPANDED_BYTES",
    "MAX_FOLDED_BYTES",
    "MAX_FOLDED_TOTAL_BYTES",
    "MAX_FOLDING_STEPS",
    "MAX_NESTING",
    "MAX_NODES",
    "MAX_PACKED_BYTES",
    "MAX_TENSOR_BYTES",
]


def _memory_size() -> int:
    """The machine's memory, or a container's share of it."""
    sizes = [1 << 44]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            sizes.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(sizes)


MAX_TENSOR_BYTES: int = _memory_size()
"""The size of one tensor."""

MAX_FOLDED_BYTES: int = 64 << 20
"""How far constant folding may grow one value. A larger value is computed in each run instead."""

MAX_FOLDED_TOTAL_BYTES: int = min(2 << 30, MAX_TENSOR_BYTES // 4)
"""How much the folded values of one model may take together. Further ones are computed in each run instead."""

MAX_FOLDING_STEPS: int = 1 << 31
"""The work of constant folding, in bytes moved and multiplications, beyond a share for each byte of the weights."""

MAX_PACKED_BYTES: int = 2 << 30
"""The weights of one session that the JIT keeps in memory, in its own layout. The rest go to temporary files."""

MAX_COPIED_BYTES: int = 1 << 62
"""The size of a file of weights that a session copies for itself. A larger one must not change while it is in use."""

MAX_NODES: int = 1_000_000
"""The nodes in a model once its functions are expanded."""

MAX_EXPANDED_BYTES: int = 1 << 30
"""The size of a model's functions, each counted once for each call, without their large weights."""

MAX_NESTING: int = 64
"""The depth of subgraphs and function calls within one another."""

CONFINE_ONNX: bool = True
"""Whether onnx's shape inference, checker and text parser run in a helper process. A malformed model can crash them."""

CHANNEL_BLOCK: int | None = None
"""The channels in a block, 8 or 16, of the models that onnxruntime has saved at ORT_ENABLE_ALL. None refuses them."""

MAX_AXES = 64  # NumPy's own limit, which cannot be raised.

_cap: ContextVar[float] = ContextVar("tensor_size_cap", default=math.inf)


@contextlib.contextmanager
def tensor_size_cap(size: int) -> Iterator[None]:
    """Lower the limit on one tensor's size within a block, for this thread alone."""
    token = _cap.set(min(size, _cap.get()))
    try:
        yield
    finally:
        _cap.reset(token)


def check_tensor_size(shape: Iterable[int], itemsize: int) -> None:
    """Refuse a tensor before it is allocated. Call it wherever data, not an input's size, decides a shape."""
    sizes = [int(size) for size in shape]
    if len(sizes) > MAX_AXES:
        raise LimitError(f"a tensor cannot have {len(sizes):,} axes; the most is {MAX_AXES}.")
    needed, limit = math.prod(sizes) * itemsize, min(MAX_TENSOR_BYTES, _cap.get())
    if needed > limit:
        setting = "refrt.limits.MAX_TENSOR_BYTES" if limit == MAX_TENSOR_BYTES else "the session's memory_limit"
        raise LimitError(
            f"a tensor of shape {sizes[:16]} needs {needed:,} bytes, above the limit of {limit:,}.\n"
            f"Check the sizes that produce it, or raise {setting}."
        )


@contextlib.contextmanager
def exhaustion_reported() -> Iterator[None]:
    """Report a want of memory or stack as a `LimitError`."""
    try:
        yield
    except MemoryError as error:
        raise LimitError(f"the model does not fit in memory. {error}".strip()) from error
    except RecursionError as error:
        raise LimitError("the model nests too deeply for Python.\nRaise sys.setrecursionlimit().") from error
