"""Saves what a plugin has compiled, and restores it in another process and another folder."""

import contextlib
import functools
import mmap
import tempfile
from pathlib import Path

import onnx

import refrt
from refrt.errors import RefrtError, UnsupportedError, quoted
from refrt.providers import ep_context
from refrt_capi.check.subject import Subject
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.backends.base import Declined
from refrt_conformance.plugins.hosting import Failure, Judge, Rules, require_no_leak, run, session_of
from refrt_conformance.plugins.scenarios import with_other_weights
from refrt_conformance.randomness import with_inner_nodes
from refrt_conformance.results import Status

_FILE = "model_ctx.onnx"
_MODES = {"embedded": 1, "beside": 0}
_SESSIONS = 4
_FOREIGN_SOURCE = "SomeOtherExecutionProvider"
_HOLES, _HOLE_BYTES = 2048, 16 << 10


def _versions(trial: Trial) -> dict[str, Trial]:
    """Two models with the same names, so that a context which is looked up by name shows."""
    return {"embedded": trial, "beside": with_other_weights(trial)}


def save(subject: Subject, rules: Rules, trial: Trial, folder: Path) -> None:
    for name, version in _versions(trial).items():
        path = folder / "saving" / _FILE
        path.parent.mkdir()
        config = refrt.EpContextDumpConfig(file_path=path, embed_mode=_MODES[name])
        with session_of(subject, version.model, ep_context=config) as session:
            outputs = [run(session, feeds) for feeds in version.feeds]
        Judge(subject, rules, version).require(outputs)
        if all(node.op_type != ep_context.OPERATOR for node in with_inner_nodes(onnx.load(path).graph.node)):
            raise Declined("the plugin saves no context")
        path.parent.rename(folder / name)


def save_often(subject: Subject, rules: Rules, trial: Trial, folder: Path) -> None:
    def once() -> None:
        with tempfile.TemporaryDirectory(dir=folder) as place:
            config = refrt.EpContextDumpConfig(file_path=Path(place, _FILE), embed_mode=_MODES["beside"])
            with session_of(subject, trial.model, ep_context=config):
                pass

    require_no_leak("saving session", once, None, _SESSIONS)


def _restored(subject: Subject, folder: Path) -> contextlib.AbstractContextManager[refrt.InferenceSession]:
    _take_the_usual_addresses()
    return session_of(subject, folder / _FILE, allow_native_code=True)


def restore(subject: Subject, rules: Rules, trial: Trial, folder: Path) -> None:
    for name, version in _versions(trial).items():
        try:
            with _restored(subject, folder / name) as session:
                outputs = [run(session, feeds) for feeds in version.feeds]
        except (Declined, UnsupportedError) as error:
            raise Failure(f"it does not claim a context that it has saved: {error}", Status.ERROR) from error
        Judge(subject, rules, version).require(outputs)


def restore_foreign(subject: Subject, rules: Rules, trial: Trial, folder: Path) -> None:
    """A context's `source` says whose it is. The payload stays valid, so that nothing else gives it away."""
    model = onnx.load(folder / "embedded" / _FILE)
    for node in with_inner_nodes(model.graph.node):
        for attribute in node.attribute if node.op_type == ep_context.OPERATOR else ():
            if attribute.name == "source":
                attribute.s = _FOREIGN_SOURCE.encode()
    with contextlib.suppress(Declined, RefrtError), session_of(subject, model, allow_native_code=True):
        raise Failure(f"it claims an EPContext node whose source is {quoted(_FOREIGN_SOURCE)}")


def restore_often(subject: Subject, rules: Rules, trial: Trial, folder: Path) -> None:
    def both() -> None:
        with _restored(subject, folder / "embedded"), _restored(subject, folder / "beside"):
            pass

    require_no_leak("pair of restored sessions", both, None, _SESSIONS)


def restore_damaged(subject: Subject, rules: Rules, trial: Trial, folder: Path) -> None:
    """A file that was cut short must end in an error, unless the plugin does without the rest."""
    for file in (folder / "beside").iterdir():
        if file.name != _FILE:
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 16])
    version = _versions(trial)["beside"]
    with contextlib.suppress(RefrtError), _restored(subject, folder / "beside") as session:
        outputs = [run(session, feeds) for feeds in version.feeds]
        Judge(subject, rules, version).require(outputs, "it reports no error: ")


@functools.cache
def _take_the_usual_addresses() -> list[object]:
    """Children are forks of one process, so without this a pointer in a context would be valid in the next."""
    return [*(mmap.mmap(-1, _HOLE_BYTES) for _ in range(_HOLES)), *(bytearray(600 + n) for n in range(_HOLES))]
