"""Saves a program's calls as case folders: `<model>-<hash>/model.onnx` and `test_data_set_N`."""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from refrt import _feeds
from refrt._files import signals, write_atomically
from refrt.compat._exec import journal
from refrt.errors import RefrtError
from refrt.model.source import read_file, stands_alone
from refrt.model.write import save_model
from refrt.session.loading import load_model

if TYPE_CHECKING:
    from refrt import InferenceSession


def observe(model: str | bytes, whole: str | bytes | ir.Model, session: "InferenceSession") -> "Recorder | None":
    """Tell `refrt exec` of a new session, and give its recorder if calls are being recorded.

    `whole` is the model with the weights that the program has supplied apart from it.
    """
    path = model if isinstance(model, str) else None
    journal.note("session", model=path, file=path and os.path.abspath(path))
    settings = journal.settings()
    if not settings.get("record"):
        return None
    return Recorder(whole, session, Path(settings["record"]), settings["record_limit"])


class Recorder:
    """Folders are filled under a hidden name and then renamed, so threads and processes can share one case."""

    def __init__(self, model: str | bytes | ir.Model, session: "InferenceSession", root: Path, limit: int) -> None:
        self._inputs, self._outputs = session.inputs, session.outputs
        self._root, self._limit = root, limit
        self._next = 0
        with self._sparing_the_program():
            self._case = self._save_model(model)  # Now, since programs load models from temporary files.
            while (self._case / f"test_data_set_{self._next}").exists():
                self._next += 1

    @property
    def wants_more(self) -> bool:
        return self._next < self._limit

    def record(self, feeds: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        with self._sparing_the_program(), self._draft() as draft:
            omitted = dict.fromkeys(meta.name for meta in self._inputs)
            _feeds.write_data_set(draft, "input", omitted | _on_host(feeds), self._inputs)
            _feeds.write_data_set(draft, "output", _on_host(results), self._outputs)
            for number in range(self._next, self._limit):
                self._next = max(self._next, number + 1)
                if _publish(draft, self._case / f"test_data_set_{number}"):
                    journal.note("recorded", case=str(self._case))
                    break

    def _save_model(self, model: str | bytes | ir.Model) -> Path:
        content = read_file(model) if isinstance(model, str) else model
        stem = re.sub(r"[^\w-]+", "_", Path(model).stem)[:60] if isinstance(model, str) else "model"
        with self._draft() as draft:
            if isinstance(content, bytes) and stands_alone(content):
                write_atomically(draft / "model.onnx", content)
            else:
                save_model(load_model(model, None).source.build(), draft / "model.onnx")
            digest = hashlib.sha256()
            for path in sorted(draft.iterdir()):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            case = self._root / f"{stem}-{digest.hexdigest()[:12]}"
            _publish(draft, case)
        return case

    @contextlib.contextmanager
    def _draft(self) -> Iterator[Path]:
        """Its name lets `refrt exec` remove it, should this process be killed."""
        draft = self._root / f"{journal.settings().get('drafts', '')}.{secrets.token_hex(8)}.part"
        with signals.unwinding():
            try:
                draft.mkdir(parents=True)
                yield draft
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    @contextlib.contextmanager
    def _sparing_the_program(self) -> Iterator[None]:
        """A full disk ends the recording, not the program. `refrt exec` reports it afterwards."""
        try:
            yield
        except (OSError, RefrtError) as error:
            self._next = self._limit
            journal.note("failure", message=str(error))


def _publish(draft: Path, target: Path) -> bool:
    """Whether the name was still free."""
    try:
        os.rename(draft, target)
    except OSError:
        if not target.exists():
            raise
        return False
    return True


def _on_host(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value) if hasattr(value, "__array__") else value for name, value in values.items()}
