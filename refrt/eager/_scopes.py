"""What `with` blocks set: the opset, the device and the context. Each thread and asyncio task has its own."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import TypeVar

from refrt.eager._devices import memory_for
from refrt.eager._domains import checked_domain, checked_opset
from refrt.values.device import HOST, Device, Memory

_T = TypeVar("_T")

OPSETS: ContextVar[Mapping[str, int]] = ContextVar("refrt.eager.opsets", default=MappingProxyType({}))
MEMORY: ContextVar[Memory] = ContextVar("refrt.eager.memory", default=HOST)


@contextlib.contextmanager
def scoped(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def opset(version: int, domain: str = "") -> Iterator[None]:
    """Within the block, operators of `domain` mean what they do in a model that imports this opset."""
    domain = checked_domain(domain)
    with scoped(OPSETS, {**OPSETS.get(), domain: checked_opset(version, domain)}):
        yield


@contextlib.contextmanager
def device(name: Device | str) -> Iterator[None]:
    """Within the block, new tensors go to this device: "cpu", "cuda" or "cuda:1"."""
    with scoped(MEMORY, memory_for(name)):
        yield
