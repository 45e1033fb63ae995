"""Compiles routines and links them into the process, once for all sessions."""

import ctypes
import functools
import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path
from typing import ClassVar

import llvmlite.binding as llvm

from refrt import _forks
from refrt.compiler import disk_cache
from refrt.compiler.commands import Code
from refrt.compiler.ir import formula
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
    key = key_of(routine, target)
    with LOCK:
        if key not in _linked:
            code = disk_cache.read("jit", key)
            counts["compiled" if code is None else "loaded"] += 1
            if code is None:
                code = compile_object(routine, target)
                disk_cache.write("jit", key, code)
            install(key, code)
        return key, _linked[key][0]


def install(key: str, code: bytes) -> None:
    """Link object code that was compiled for this very machine."""
    with LOCK:
        if key not in _linked:
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _linked[key] = engine.get_function_address(f"refrt_{key}"), code


def object_code(key: str) -> bytes:
    return _linked[key][1]


def compile_object(routine: Routine, target: Target) -> bytes:
    """Object code for any target, this machine's or not."""
    function = Function(target, f"refrt_{key_of(routine, target)}", routine.returns, routine.parameters)
    routine.emit(function)
    function.close()
    with LOCK:
        machine = _machine(target)
        module = llvm.parse_assembly(function.text(), llvm.create_context())
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        # The kernels unroll and vectorize by themselves.
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        code: bytes = machine.emit_object(module)
        return code


def _llvm_target(triple: str) -> llvm.Target:
    """Setting up other machines' targets too would take 10 MB."""
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    return _llvm_target(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    machine = _llvm_target(llvm.get_process_triple()).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # Workers may still run its code while Python shuts down.
    return engine
