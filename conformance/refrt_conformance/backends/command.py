"""Any program as a backend: `command:PROGRAM ARGS` runs `PROGRAM ARGS MODEL INPUTS OUTPUTS` for each data set.

The program stays in its worker's process group, so the worker's timeout ends it and all that it has started.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import onnx

from refrt._feeds import layout
from refrt.errors import InvalidInputError, ProviderError, listed, quoted
from refrt.session.meta import IoMeta
from refrt_conformance import folders
from refrt_conformance.backends import command_words
from refrt_conformance.backends.base import Backend, Model, Prepared, Settings, Unsupported, as_proto, is_binary_file
from refrt_conformance.case import Feeds
from refrt_conformance.environment import describe_ending, refuse_telemetry
from refrt_conformance.worker_loop import scratch_folder
from refrt_conformance.workers import Crashed

_UNSUPPORTED = 3
_LAST_BYTES, _LAST_LINES = 1000, 10
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Command(Backend):
    version = ""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        program, *arguments = command_words(name)
        if (found := shutil.which(program)) is None:
            raise InvalidInputError(f"the program {quoted(program)} cannot be run.\n{_remedy(program)}")
        self.words = [os.path.abspath(found), *arguments]
        refuse_telemetry()

    def prepare(self, model: Model, settings: Settings) -> Prepared:
        # A file is passed where it lies, so that the program finds its external data.
        path = model.absolute() if is_binary_file(model) and model.suffix == ".onnx" else None
        proto = as_proto(model) if path is None else onnx.load(path, load_external_data=False)
        inputs, outputs = folders.interface(proto)

        def run(feeds: Feeds) -> list[Any]:
            with tempfile.TemporaryDirectory(dir=scratch_folder(), ignore_cleanup_errors=True) as scratch:
                copy, given, answered = (Path(scratch, name) for name in ("model.onnx", "inputs", "outputs"))
                if path is None:
                    copy.write_bytes(proto.SerializeToString())
                write_inputs(given, feeds, inputs)
                answered.mkdir()
                self._execute(path or copy, given, answered)
                return read_outputs(answered, outputs)

        return run

    def _execute(self, *paths: Path) -> None:
        # Files, since a pipe would stay open for as long as a child of the program lives.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            try:
                status = subprocess.call([*self.words, *paths], stdin=subprocess.DEVNULL, stdout=out, stderr=err)
            except OSError as error:
                raise ProviderError(
                    f"the program does not start: {error.strerror}.\nIf it is a script, check its #! line."
                ) from error
            if status == 0:
                return
            words = _last_words(err) or _last_words(out)
        for path, name in zip(paths, ("MODEL", "INPUTS", "OUTPUTS"), strict=True):  # They differ in every run.
            words = words.replace(str(path), name)
        if status == _UNSUPPORTED:
            raise Unsupported(words or describe_ending(status))
        raise (Crashed if status < 0 else ProviderError)(describe_ending(status) + (f": {words}" if words else ""))


def _remedy(program: str) -> str:
    if not os.path.isfile(program):
        return "It is neither a file nor on the PATH. If its path has spaces, put that in quotes of its own."
    if os.access(program, os.X_OK):
        return f"Write ./{program} for a program in the current folder."
    return "Make it executable, or name its interpreter first."


def _last_words(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _LAST_BYTES, 0))
    text = _COLOURS.sub("", file.read(_LAST_BYTES).decode(errors="replace"))
    return "\n".join(text.strip().splitlines()[-_LAST_LINES:])


def write_inputs(folder: Path, feeds: Feeds, inputs: Sequence[IoMeta]) -> None:
    omitted = dict.fromkeys(meta.name for meta in inputs if meta.type.startswith("optional"))
    folder.mkdir()
    for name, message in layout.value_files("input", omitted | dict(feeds), inputs).items():
        (folder / name).write_bytes(message)


def read_outputs(folder: Path, outputs: Sequence[IoMeta]) -> list[Any]:
    """Files go by their numbers, whatever names they hold. Others, such as logs, are left alone."""
    due = {f"output_{number}.pb": meta for number, meta in enumerate(outputs)}
    written = sorted(path.name for path in folder.glob("output_*.pb"))
    if missing := [name for name in due if name not in written]:
        raise ProviderError(f"the program exited with 0, but did not write {listed(missing)}.")
    if extra := [name for name in written if name not in due]:
        raise ProviderError(f"the program wrote {listed(extra)}, for which the model has no output.")
    values = []
    for name, meta in due.items():
        try:
            values.append(layout.read_value(folder / name, meta.type))
        except InvalidInputError as error:
            raise ProviderError(f"the program's {name} does not hold {meta.type}: {error.__cause__}") from error
    return values
