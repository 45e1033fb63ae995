"""`OrtSession`: its making, and what it says about its model."""

from collections.abc import Callable, Sequence

from refrt import IoMeta
from refrt.compat._engine import Engine
from refrt.compat._errors import refusal
from refrt.compat._native.defining import read_pairs, releases, slot
from refrt.compat._native.environment import Env, PrepackedWeightsContainer
from refrt.compat._native.options import SessionOptions
from refrt.compat._options import SessionOptions as Settings
from refrt.compat._options import cloned, providers_of
from refrt.compat._providers import choose
from refrt.errors import quoted
from refrt.model.types import parse_type
from refrt_capi.abi import c, slots
from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.api.allocators import HOST_POOL, Allocator, allocate_text
from refrt_capi.api.devices import HOST_MEMORY, MemoryInfo
from refrt_capi.api.metadata import ModelMetadata
from refrt_capi.api.types import TypeInfo


class Session(Handle):
    def __init__(self, env: Env, model: str | bytes, options: SessionOptions | None) -> None:
        settings = Settings() if options is None else cloned(options.settings)
        if not settings.use_per_session_threads:
            if env.threads is None:
                raise SlotError("a session without threads of its own needs CreateEnvWithGlobalThreadPools", "ORT_FAIL")
            settings.intra_op_num_threads = env.threads
        self.engine = Engine(model, settings, choose(None, None, providers_of(settings)))

    def on_release(self) -> None:
        try:
            self.engine.profiler.end()
        finally:
            self.engine.session.close()


def require_host(info: MemoryInfo) -> None:
    if not info.device.on_host:
        raise refusal(f"an application's tensors in {quoted(info.name)} memory", "Keep them on the CPU.")


@slot
def CreateSession(env: Env, path: str, options: SessionOptions | None) -> Session:
    return Session(env, path, options).give()


@slot
def CreateSessionFromArray(env: Env, address: int, size: int, options: SessionOptions | None) -> Session:
    if not address:
        raise SlotError("got NULL for the model's bytes")
    return Session(env, c.read_bytes(address, size), options).give()


@slot
def CreateSessionWithPrepackedWeightsContainer(
    env: Env, path: str, options: SessionOptions | None, container: PrepackedWeightsContainer | None
) -> Session:
    return CreateSession(env, path, options)


@slot
def CreateSessionFromArrayWithPrepackedWeightsContainer(
    env: Env, address: int, size: int, options: SessionOptions | None, container: PrepackedWeightsContainer | None
) -> Session:
    return CreateSessionFromArray(env, address, size, options)


def _describing(role: str, metas_of: Callable[[Session], Sequence[IoMeta]]) -> None:
    """The slots that count, name and type one list of a session's values."""

    def meta_at(session: Session, index: int) -> IoMeta:
        if index >= len(metas := metas_of(session)):
            raise SlotError(f"got the index {index} for a list of {len(metas)}", "ORT_FAIL")
        return metas[index]

    def count(session: Session) -> int:
        return len(metas_of(session))

    def name(session: Session, index: int, allocator: int) -> int:
        return allocate_text(allocator, meta_at(session, index).name)

    def type_info(session: Session, index: int) -> TypeInfo:
        meta = meta_at(session, index)
        return TypeInfo(parse_type(meta.type), None if meta.shape is None else session.engine.sizes(meta)).give()

    slot(count, f"SessionGet{role}Count")
    slot(name, f"SessionGet{role}Name")
    slot(type_info, f"SessionGet{role}TypeInfo")


_describing("Input", lambda session: session.engine.session.inputs)
_describing("Output", lambda session: session.engine.session.outputs)
_describing("OverridableInitializer", lambda session: session.engine.session.overridable_initializers)


@slot
def SessionGetMemoryInfoForInputs(session: Session, target: c.Pointer, room: int) -> None:
    slots.fill(target, room, [HOST_MEMORY.handle] * len(session.engine.session.inputs))


@slot
def SessionGetMemoryInfoForOutputs(session: Session, target: c.Pointer, room: int) -> None:
    slots.fill(target, room, [HOST_MEMORY.handle] * len(session.engine.session.outputs))


@slot
def SessionGetModelMetadata(session: Session) -> ModelMetadata:
    return ModelMetadata(session.engine.session.metadata).give()


@slot
def SessionEndProfiling(session: Session, allocator: int) -> int:
    return allocate_text(allocator, session.engine.profiler.end())


@slot
def SessionGetProfilingStartTimeNs(session: Session) -> int:
    return session.engine.profiler.start_ns


@slot
def SetEpDynamicOptions(session: Session, keys: c.Pointer, values: c.Pointer, count: int) -> None:
    session.engine.set_dynamic_options(read_pairs(keys, values, count))


@slot
def CreateAllocator(session: Session, info: MemoryInfo) -> Allocator:
    require_host(info)
    return Allocator(HOST_POOL).give()


releases(Session)
