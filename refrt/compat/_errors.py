"""onnxruntime's exception classes, each also a `RefrtError`, and which of them stands for which failure."""

import contextlib
from collections.abc import Iterator

from refrt.errors import InvalidInputError, InvalidModelError, ProviderError, RefrtError, UnsupportedError


class Fail(RefrtError):
    """Any failure without a class of its own."""


class InvalidArgument(InvalidInputError):
    """A feed, name or option does not fit."""


class NoSuchFile(InvalidModelError):
    """The model's file does not exist."""


class RuntimeException(RefrtError):
    """A node has failed."""


class InvalidProtobuf(InvalidModelError):
    """The bytes are not a model."""


class NotImplemented(UnsupportedError):
    """refrt does not implement what was asked for."""


class InvalidGraph(InvalidModelError):
    """The model breaks a rule of ONNX."""


class EPFail(Fail, ProviderError):
    """A provider is missing or has failed."""


class NoModel(EPFail):
    """A plugin reports that it has no model."""


class EngineError(EPFail):
    """A plugin reports a failure of its engine."""


class ModelLoaded(EPFail):
    """A plugin reports that it has a model already."""


class ModelLoadCanceled(EPFail):
    """A plugin reports that loading was cancelled."""


class ModelRequiresCompilation(EPFail):
    """A plugin takes only compiled models."""


class NotFound(EPFail):
    """A plugin misses something that it needs."""


class DeviceReset(EPFail):
    """A plugin's device was reset."""


class NodeFailure(InvalidArgument, Fail, RuntimeException):
    """A node refused its inputs. In onnxruntime the class depends on the kernel, so this is all three."""


class UnsupportedModel(NotImplemented, Fail, InvalidGraph):
    """No provider takes a node. In onnxruntime the class depends on the reason, so this is all three."""


class MissingInput(InvalidInputError, ValueError):
    """A feed is missing."""


class MisuseError(InvalidInputError, RuntimeError):
    """Bindings, values or options are used wrongly, in a way for which onnxruntime raises `RuntimeError`."""


_STATUSES: dict[type[RefrtError], str] = {
    InvalidArgument: "2 : INVALID_ARGUMENT",
    NoSuchFile: "3 : NO_SUCHFILE",
    InvalidProtobuf: "7 : INVALID_PROTOBUF",
    NotImplemented: "9 : NOT_IMPLEMENTED",
    InvalidGraph: "10 : INVALID_GRAPH",
    NoModel: "4 : NO_MODEL",
    EngineError: "5 : ENGINE_ERROR",
    ModelLoaded: "8 : MODEL_LOADED",
    ModelLoadCanceled: "12 : MODEL_LOAD_CANCELED",
    ModelRequiresCompilation: "13 : MODEL_REQUIRES_COMPILATION",
    NotFound: "14 : NOT_FOUND",
    DeviceReset: "15 : DEVICE_RESET",
}
_OF_PLUGINS = {int(text.split()[0]): kind for kind, text in _STATUSES.items() if issubclass(kind, EPFail)}
_COUNTERPARTS: dict[type[RefrtError], type[RefrtError]] = {
    InvalidInputError: InvalidArgument,
    InvalidModelError: InvalidGraph,
    UnsupportedError: UnsupportedModel,
    ProviderError: EPFail,
}


def failure(kind: type[RefrtError], message: object) -> RefrtError:
    """An error whose message starts as onnxruntime's do, since some clients read that."""
    return kind(f"{_prefix(kind)}{message}")


def _prefix(kind: type[RefrtError]) -> str:
    status = next((text for known, text in _STATUSES.items() if issubclass(kind, known)), "1 : FAIL")
    return f"[ONNXRuntimeError] : {status} : "


def status_of(error: RefrtError) -> tuple[int, str]:
    """The `OrtErrorCode` and the message that the C API gives for an error."""
    if not str(error).startswith(_prefix(type(error))):
        error = translated(error)
    _, code, _, message = str(error).split(" : ", 3)
    return int(code), message


def refusal(what: str, remedy: str) -> RefrtError:
    return failure(NotImplemented, f"refrt does not support {what}.\n{remedy}")


def translated(error: RefrtError) -> RefrtError:
    cause: BaseException | None = error
    while cause is not None:
        if (kind := _OF_PLUGINS.get(getattr(cause, "status_code", 0))) is not None:
            return failure(kind, error)
        cause = cause.__cause__
    return failure(next((kind for own, kind in _COUNTERPARTS.items() if isinstance(error, own)), Fail), error)


@contextlib.contextmanager
def as_translated() -> Iterator[None]:
    try:
        yield
    except RefrtError as error:
        raise translated(error) from error


@contextlib.contextmanager
def as_failure(kind: type[RefrtError]) -> Iterator[None]:
    try:
        yield
    except RefrtError as error:
        raise failure(kind, error) from error
