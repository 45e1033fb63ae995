"""Compiles routines and links them into the process, once for all sessions."""

import ctypes
import functools
import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

import llvmlite.binding as llvm

from refrt import _forks
from refrt.compiler import disk_cache
from refrt.compiler.commands import Code
from refrt.compiler.ir import formula
from refrt.providers.jit.codegen import assembler
from refrt.providers.jit.codegen.builder import Function
from refrt.providers.jit.codegen.target import Target


class Routine(Code, ABC):
    """One native function, specified by a frozen dataclass whose `repr` says all that decides its code."""

    returns: ClassVar[str]
    parameters: ClassVar[tuple[str, ...]]

    @abstractmethod
    def emit(self, f: Function) -> None: ...


counts: Counter[str] = Counter()
"""How many routines this process has "compiled", and how many it has "loaded" as object code."""

LOCK = _forks.Exclusive()
"""Held while anything is traced or compiled. A fork waits for it, so that no child inherits LLVM at work."""
_linked: dict[str, tuple[int, bytes]] = {}


@functools.cache
def generator_version() -> str:
    """Changes with anything that could change the code for one specification."""
    digest = hashlib.sha256(repr(llvm.llvm_version_info).encode())
    package = Path(__file__).parent.parent
    for source in [
        *sorted(package.glob("codegen/*.py")),
        *sorted(package.glob("kernels/*.py")),
        Path(formula.__file__),
    ]:
        digest.update(source.read_bytes())
    return digest.hexdigest()


def key_of(routine: Routine, target: Target) -> str:
    return hashlib.sha256(f"{generator_version()}{target}{routine!r}".encode()).hexdigest()[:40]


def link(routine: Routine, target: Target) -> tuple[str, int]:
    """The routine's key and its address."""
    return link_all([routine], target, threads=1)[routine]


def link_all(routines: Iterable[Routine], target: Target, threads: int) -> dict[Routine, tuple[str, int]]:
    """Those that are not in the disk cache are compiled, up to `threads` at a time."""
    keys = {routine: key_of(routine, target) for routine in routines}
    with LOCK:
        codes = {key: disk_cache.read("jit", key) for key in keys.values() if key not in _linked}
        missing = [routine for routine, key in keys.items() if key in codes and codes[key] is None]
        counts.update(compiled=len(missing), loaded=len(codes) - len(missing))
        compiled = compile_objects(missing, target, threads)
        for key, code in compiled.items():
            disk_cache.write("jit", key, code)
        for key, cached in codes.items():
            install(key, cached or compiled[key])
        return {routine: (key, _linked[key][0]) for routine, key in keys.items()}


def install(key: str, code: bytes) -> None:
    """Link object code that was compiled for this very machine."""
    with LOCK:
        if key not in _linked:
            name = f"refrt_{key}"
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(name)
            library = builder.link(_linker(), name)
            _keep(library)
            _linked[key] = library[name], code


def object_code(key: str) -> bytes:
    return _linked[key][1]


def compile_objects(routines: Iterable[Routine], target: Target, threads: int = 1) -> dict[str, bytes]:
    """Object code for any target, this machine's or not, by the routines' keys."""
    texts = {}
    for routine in routines:
        key = key_of(routine, target)
        function = Function(target, f"refrt_{key}", routine.returns, routine.parameters)
        routine.emit(function)
        function.close()
        texts[key] = function.text()
    with LOCK:
        return assembler.assemble(texts, (target.triple, target.cpu, target.features), threads)


@functools.cache
def _linker() -> llvm.LLJIT:
    """JITLink keeps an object's code and constants in one mapping.

    LLVM's older linker maps them apart, and aborts if they lie over 2 GiB from each other, as beside large weights.
    """
    machine = assembler.llvm_target(llvm.get_process_triple()).create_target_machine()
    linker = llvm.create_lljit_compiler(machine, use_jit_link=True)
    _keep(linker)
    return linker


def _keep(owner: object) -> None:
    """Never free it, since workers may still run its code while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
