"""What a command's arguments make it read, and the check that it writes over none of that."""

import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from refrt._files import Folder, PathLike, refuse_conflicts
from refrt.cli.options import is_spooled
from refrt.cli.output import STANDARD_OUTPUT


def refuse_overwriting(
    *written: PathLike | Folder | None,
    models: Iterable[PathLike] = (),
    arguments: Iterable[PathLike | None] | None = (),
    runtimes: Iterable[str | None] | None = (),
    others: Iterable[PathLike] = (),
) -> None:
    """Before any work: all that a command writes can be written, is not read, and is not written twice.

    Args:
        models: Each stands for its weights and context binaries too.
        arguments: Words that may name a file or a folder of test data, also after a "=".
        runtimes: Providers and backends, each of which stands for its library, its program or its module.
        others: Files that are read. A generator runs only if there is a file to lose.
    """
    read = itertools.chain(
        *map(_of_model, models),
        *map(_of_argument, filter(None, arguments or ())),
        *map(_of_runtime, filter(None, runtimes or ())),
        others,
    )
    targets = [STANDARD_OUTPUT if target == "-" else target for target in written if target is not None]
    refuse_conflicts(read, [target for target in targets if target != STANDARD_OUTPUT or os.path.exists(target)])


def _of_model(model: PathLike) -> Iterator[Path]:
    from refrt.model.files import files_of

    yield from files_of(model)
    if is_spooled(path := Path(model)):  # It is a copy, and `- < model.onnx` reads the original.
        yield Path("/dev/fd", "0" if path.name == "stdin" else path.name)


def _of_argument(argument: PathLike) -> Iterator[PathLike]:
    text = os.fspath(argument)
    for path in map(os.path.expanduser, [text, *(text[at + 1 :] for at, sign in enumerate(text) if sign == "=")]):
        yield path
        if os.path.isdir(path):
            from refrt._feeds.layout import files_of

            yield from files_of(Path(path))


def _of_runtime(name: str) -> Iterator[str]:
    kind, colon, rest = name.partition(":")
    if kind in ("plugin", "onnxruntime-plugin"):
        yield from map(os.path.expanduser, (rest, re.sub(r"(#[\d,]+)?(\?[^?]*=[^?]*)?$", "", rest)))
    elif kind == "command":
        from refrt_conformance.backends import command_words

        program, *arguments = command_words(name)
        yield from (shutil.which(program) or program, *arguments)
    elif colon:  # The module is found as its import would find it, but does not run.
        search = [*sys.path, os.getcwd()]
        for part in kind.split("."):
            if (spec := PathFinder.find_spec(part, search)) is None:
                return
            yield spec.origin or ""
            search = list(spec.submodule_search_locations or ())
