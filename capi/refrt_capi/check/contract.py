"""Checks that a plugin keeps the contract of the interface. Each check wants a process to itself."""

import contextlib
import functools
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx

import refrt
from refrt.errors import RefrtError
from refrt.values import dtypes
from refrt_capi.abi import handles, trace
from refrt_capi.abi.native import ContractError
from refrt_capi.api.allocators import HOST_POOL
from refrt_capi.api.devices import MemoryInfo
from refrt_capi.check import streams
from refrt_capi.check.subject import Subject
from refrt_capi.host import registry
from refrt_capi.host.memory import PluginMemory
from refrt_capi.host.provider import PluginProvider

_PROBES = ("t = Add(x, w) y = Relu(t)", "y = Add(x, w)", "y = Relu(x)", "y = MatMul(x, w)", "y = Neg(x)")
_WARM_UPS, _ROUNDS = 2, 4


class _NotApplicable(Exception):
    """The plugin has nothing that this check could test."""


@dataclass
class Outcome:
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: str | None = None


def run_check(subject: Subject, name: str) -> Outcome:
    """Run one of `CHECKS`, release the library, and see what is left."""
    outcome = Outcome()
    try:
        load(subject)
        with contextlib.closing(subject.create()) as provider:
            outcome.findings.extend(CHECKS[name](subject, provider))
    except _NotApplicable as reason:
        outcome.skipped = str(reason)
    except RefrtError as error:
        outcome.findings.append(str(error))
    return audit(outcome)


_held_since_loading: set[int] = set()


@functools.cache
def load(subject: Subject) -> None:
    """What the plugin holds after loading it holds once a process, so keeping it for ever does little harm."""
    subject.create().close()
    _held_since_loading.update(handles.owned)


def check_loading(subject: Subject) -> Outcome:
    """Raises for a library that cannot be checked at all. A breach of the contract is a finding."""
    try:
        load(subject)
    except ContractError as error:
        return Outcome([str(error)])
    return audit(Outcome())


def audit(outcome: Outcome) -> Outcome:
    gc.collect()
    try:
        registry.close_all()
    except RefrtError as error:
        outcome.findings.append(str(error))
    outcome.findings += trace.violations
    for early, found in ((True, outcome.notes), (False, outcome.findings)):
        kinds = Counter(type(item).__name__ for n, item in handles.owned.items() if (n in _held_since_loading) == early)
        when = "made while loading" if early else "made after loading"
        found += [f"{count} Ort{kind} {when} and never released" for kind, count in kinds.items()]
    if HOST_POOL.blocks:
        outcome.findings.append(f"{len(HOST_POOL.blocks)} blocks of the host's allocator were never freed")
    outcome.notes += [f"it calls {place}, which refrt does not implement" for place in trace.missing_slots]
    return outcome


def _structs(subject: Subject, provider: PluginProvider) -> Iterator[str]:
    """Making the `OrtEp` has checked the versions and the required functions."""
    ep = provider.ep
    for native, name in ((ep.factory, "GetName"), (ep.factory, "GetVendor"), (ep.native, "GetName")):
        if not native.text(name):
            yield f"{native.struct}.{name} gives no text"
    for name in ("GetVendorId", "GetVersion", "CreateAllocator", "CreateDataTransfer", "IsStreamAware"):
        if not ep.factory.has(name):
            yield f"OrtEpFactory.{name} is NULL, but onnxruntime may call it"
    if ep.native.has("Compile") and not ep.native.has("ReleaseNodeComputeInfos"):
        yield "OrtEp.ReleaseNodeComputeInfos is NULL, though there is Compile"
    if not ep.native.has("Compile") and ep.registry is None:
        yield "the OrtEp has neither Compile nor a kernel registry, so it can run nothing"


def _device_memory(provider: PluginProvider) -> PluginMemory:
    if provider.ep.memory is None:
        raise _NotApplicable("it works in host memory")
    return provider.ep.memory


def _in_use(memory: PluginMemory | None) -> int:
    number = memory.pool.statistics().get("InUse", "") if memory else ""
    return int(number) if number.isdecimal() else 0


def _allocator(subject: Subject, provider: PluginProvider) -> Iterator[str]:
    memory = _device_memory(provider)
    pool, before = memory.pool, _in_use(memory)
    if handles.resolve(pool.native.call("Info"), MemoryInfo, "the caller of Info").device != pool.info.device:
        yield "OrtAllocator.Info describes another device than the one that the allocator was made for"
    blocks = [pool.allocate(size) for size in (4, 256, 256, 1 << 20)]
    if len(set(blocks)) < len(blocks):
        yield "OrtAllocator.Alloc gave out one block twice"
    for address in blocks:
        pool.free(address)
    if (grown := _in_use(memory) - before) > 0:
        yield f"the allocator has {grown:,} more bytes in use after all its blocks were freed"


def _transfer(subject: Subject, provider: PluginProvider) -> Iterator[str]:
    memory = _device_memory(provider)
    for dtype, count in ((dtypes.FLOAT32, 1), (dtypes.FLOAT32, 100_003), (dtypes.FLOAT16, 7), (dtypes.INT64, 33)):
        array = np.random.default_rng(count).uniform(1, 1000, count).astype(dtype)
        if not np.array_equal(memory.download(memory.upload(array)), array):
            yield f"{dtypes.display_name(dtype)}[{count}] comes back changed from a copy to the device and back"


def _streams(subject: Subject, provider: PluginProvider) -> Iterator[str]:
    if not provider.stream_count:
        raise _NotApplicable("it has no streams")
    return streams.check(provider, _device_memory(provider))


def _sessions(subject: Subject, provider: PluginProvider) -> Iterator[str]:
    """Neither a run nor a session may leave more behind than the one before it."""
    model, feeds = _claimed_probe(subject)
    memory = provider.ep.memory

    def cycle() -> None:
        with refrt.load(model, providers=[subject.provider]) as session:
            session.run(feeds)

    with refrt.load(model, providers=[subject.provider]) as session:
        yield from _growth("run", lambda: session.run(feeds), memory)
    yield from _growth("session", cycle, memory)


def _claimed_probe(subject: Subject) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    values = np.arange(16, dtype=np.float32).reshape(4, 4) - 8
    for body in _PROBES:
        text = f'<ir_version: 8, opset_import: ["": 17]> probe (float[4, 4] x) => (float[4, 4] y) {{ {body} }}'
        model = onnx.parser.parse_model(text)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.T, "w"))
        with refrt.load(model, providers=[subject.provider]) as session:
            if any(placement.provider.startswith("plugin:") for placement in session.placements):
                return model, {"x": values}
    raise _NotApplicable("it claims none of Add, Relu, MatMul and Neg")


def _growth(what: str, action: Callable[[], object], memory: PluginMemory | None) -> Iterator[str]:
    def holdings(rounds: int) -> Counter[str]:
        for _ in range(rounds):
            action()
        gc.collect()
        held = Counter(f"Ort{type(item).__name__}" for item in handles.owned.values())
        return held + Counter({"blocks of host memory": len(HOST_POOL.blocks), "bytes of its own": _in_use(memory)})

    before = holdings(_WARM_UPS)
    for kind, count in (holdings(_ROUNDS) - before).items():
        if count >= _ROUNDS:
            yield f"each {what} leaks {count // _ROUNDS:,} {kind}"


CHECKS: dict[str, Callable[[Subject, PluginProvider], Iterator[str]]] = {
    "structs": _structs,
    "allocator": _allocator,
    "data transfer": _transfer,
    "streams": _streams,
    "sessions": _sessions,
}
