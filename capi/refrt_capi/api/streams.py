"""Streams in both directions: a native `OrtSyncStreamImpl` as a `Stream`, and any `Stream` as such a struct."""

from typing import Self

from refrt import _forks
from refrt.errors import InvalidInputError, ProviderError
from refrt.providers.streams import Notification, Stream
from refrt_capi.abi import handles
from refrt_capi.abi.handles import Handle
from refrt_capi.abi.host_api import HostApi
from refrt_capi.abi.native import Native
from refrt_capi.abi.slots import Exported, getters, slot, slot_of


class SyncStream(Handle):
    """The host's own record of a stream. Stream-aware allocators ask it which reuse of memory is safe."""

    def __init__(self, implementation: int, native_handle: int) -> None:
        self.implementation, self.native_handle = implementation, native_handle
        self.sync_id = 0
        """How many of its notifications were activated."""
        self.waited: dict[int, int] = {}
        """For other streams, by handle, the sync id up to which this one has waited for them."""


class _Releasable:
    """Guards a native struct against calls after its release."""

    def __init__(self, struct: str, address: int) -> None:
        self._native: Native | None = Native(struct, address)

    @property
    def native(self) -> Native:
        if self._native is None:
            raise ProviderError("the plugin's stream or notification is released already.")
        return self._native

    def release(self) -> None:
        native, self._native = self._native, None
        if native is not None:
            native.call("Release")


class NativeStream(_Releasable, Stream):
    def __init__(self, address: int) -> None:
        super().__init__("OrtSyncStreamImpl", address)
        self.record = SyncStream(address, int(self.native.call("GetHandle")))

    @property
    def handle(self) -> int:
        return self.record.native_handle

    def create_notification(self) -> Notification:
        return _NativeNotification(self.native.get("CreateNotification"), self.record)

    def flush(self) -> None:
        self.native.call("Flush")

    def on_run_end(self) -> None:
        self.native.call("OnSessionRunEnd")


class _NativeNotification(_Releasable, Notification):
    def __init__(self, address: int, producer: SyncStream) -> None:
        super().__init__("OrtSyncNotificationImpl", address)
        self._producer = producer
        self._reached: dict[int, int] = {}

    def activate(self) -> None:
        self.native.call("Activate")
        self._producer.sync_id += 1
        self._reached = self._producer.waited | {self._producer.handle: self._producer.sync_id}

    def wait_on_device(self, stream: Stream) -> None:
        if not isinstance(stream, NativeStream):  # Native code would take it for one of its own.
            self.wait_on_host()
            return
        self.native.call("WaitOnDevice", stream.record)
        for producer, sync_id in self._reached.items():
            stream.record.waited[producer] = max(sync_id, stream.record.waited.get(producer, 0))

    def wait_on_host(self) -> None:
        self.native.call("WaitOnHost")


def import_stream(address: int) -> Stream:
    """Drive the `OrtSyncStreamImpl` at `address` as a refrt stream, whose `release` calls its `Release`."""
    if type(address) is not int or address <= 0:
        raise InvalidInputError(f"a stream's address is a positive whole number, not {address!r:.80}.")
    return NativeStream(address)


class ExportedStream(Exported):
    """A refrt stream as an `OrtSyncStreamImpl`. It lives until it is released, by native code or from Python."""

    struct = "OrtSyncStreamImpl"

    def __init__(self, stream: Stream, owned: bool, host: HostApi | None = None) -> None:
        super().__init__(host)
        self.stream, self._owned = stream, owned

    @property
    def address(self) -> int:
        """The `OrtSyncStreamImpl*`."""
        return self.handle

    @_forks.cached_property
    def _record(self) -> SyncStream:
        return SyncStream(self.address, self.stream.handle)

    @property
    def sync_stream(self) -> int:
        """The opaque `OrtSyncStream*`, which a notification's `WaitOnDevice` takes."""
        return self._record.handle

    def flush(self) -> None:
        """Flush the refrt stream behind it."""
        self.stream.flush()

    def on_release(self) -> None:
        super().on_release()
        if self._owned:
            self.stream.release()

    def release(self) -> None:
        """Release it from Python. Nothing happens if native code has done so already."""
        if handles.owned.get(self.handle) is self:
            _release_stream(self.handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class ExportedNotification(Exported):
    struct = "OrtSyncNotificationImpl"

    def __init__(self, stream: Stream, host: HostApi | None) -> None:
        super().__init__(host)
        self.stream, self.notification = stream, stream.create_notification()

    def on_release(self) -> None:
        super().on_release()
        self.notification.release()


def export_stream(stream: Stream, *, owned: bool = True) -> ExportedStream:
    """Hand a stream to native code. Releasing the result releases the stream too, unless `owned` is False."""
    if not isinstance(stream, Stream):
        raise InvalidInputError(f"only a provider's stream can be exported, not {type(stream).__name__}.")
    return ExportedStream(stream, owned).give()


def _release_stream(address: int) -> None:
    handles.release(address, ExportedStream, "OrtSyncStreamImpl.Release")


def _release_notification(address: int) -> None:
    handles.release(address, ExportedNotification, "OrtSyncNotificationImpl.Release")


slot(_release_stream, "OrtSyncStreamImpl.Release")
slot(_release_notification, "OrtSyncNotificationImpl.Release")


@slot_of("OrtSyncStreamImpl")
def GetHandle(exported: ExportedStream) -> int:
    return exported.stream.handle


@slot_of("OrtSyncStreamImpl")
def CreateNotification(exported: ExportedStream) -> ExportedNotification:
    return ExportedNotification(exported.stream, exported.host).give()


@slot_of("OrtSyncStreamImpl")
def Flush(exported: ExportedStream) -> None:
    exported.flush()


@slot_of("OrtSyncStreamImpl")
def OnSessionRunEnd(exported: ExportedStream) -> None:
    exported.stream.on_run_end()


@slot_of("OrtSyncNotificationImpl")
def Activate(exported: ExportedNotification) -> None:
    exported.notification.activate()


@slot_of("OrtSyncNotificationImpl")
def WaitOnDevice(exported: ExportedNotification, consumer: int) -> None:
    """Only a stream of the same kind can wait on the device. For any other, the host waits."""
    behind = handles.peek(_implementation(consumer, exported.host)) if consumer else None
    if isinstance(behind, ExportedStream) and type(behind.stream) is type(exported.stream):
        exported.notification.wait_on_device(behind.stream)
    else:
        exported.notification.wait_on_host()


def _implementation(stream: int, host: HostApi | None) -> int:
    if host is None:
        return handles.resolve(stream, SyncStream, "OrtSyncNotificationImpl.WaitOnDevice").implementation
    return int(host.SyncStream_GetImpl(stream))


@slot_of("OrtSyncNotificationImpl")
def WaitOnHost(exported: ExportedNotification) -> None:
    exported.notification.wait_on_host()


@slot
def GetSyncIdForLastWaitOnSyncStream(producer: SyncStream, consumer: SyncStream) -> int:
    return consumer.waited.get(producer.handle, 0)


getters(
    SyncStream,
    SyncStream_GetImpl="implementation",
    SyncStream_GetSyncId="sync_id",
    SyncStream_GetHandle="native_handle",
)
