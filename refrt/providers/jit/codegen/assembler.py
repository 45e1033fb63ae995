"""Turns LLVM IR into object code, on several cores where that pays.

llvmlite lets one thread at a time into LLVM, so other cores take part through helper processes. Each runs this file,
which therefore imports nothing of refrt.
"""

import contextlib
import functools
import marshal
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

Cpu = tuple[str, str, str]
"""LLVM's triple, name and features."""

_START_COST = 25_000  # The characters of IR that take as long to compile as a helper takes to start.
_MAX_PROCESSES = 4  # Each takes 100 MB.
_GREETING = f"{llvm.llvm_version_info} {os.stat(__file__).st_mtime_ns}\n".encode()
"""A helper's answer must start with it, since the packages on the disk may have changed while this process ran."""


def assemble(texts: Mapping[str, str], cpu: Cpu, processes: int = 1) -> dict[str, bytes]:
    """Object code for each text, under the same key. What a helper fails to deliver is compiled here."""
    own, *others = _shares(texts, processes)
    with contextlib.ExitStack() as stack:
        helpers = [stack.enter_context(_helper(share, cpu)) for share in others]
        codes = {key: _object_code(text, cpu) for key, text in own.items()}
        for helper in filter(None, helpers):
            answer, _ = helper.communicate()
            if answer.startswith(_GREETING):
                with contextlib.suppress(EOFError):
                    codes |= marshal.loads(answer.removeprefix(_GREETING))
    return {key: codes.get(key) or _object_code(text, cpu) for key, text in texts.items()}


def _shares(texts: Mapping[str, str], processes: int) -> list[dict[str, str]]:
    """This process's share, and then each helper's, so that all end at about the same time."""
    worthwhile = sum(map(len, texts.values())) // (2 * _START_COST)
    loads = [0] + [_START_COST] * (min(processes, worthwhile, _MAX_PROCESSES) - 1)
    shares: list[dict[str, str]] = [{} for _ in loads]
    for key, text in sorted(texts.items(), key=lambda item: -len(item[1])):
        idlest = loads.index(min(loads))
        shares[idlest][key] = text
        loads[idlest] += len(text)
    return [shares[0], *filter(None, shares[1:])]


@contextlib.contextmanager
def _helper(texts: dict[str, str], cpu: Cpu) -> Iterator[subprocess.Popen[bytes] | None]:
    """A process at work on the texts, or None where none can be started, as in a frozen or embedded Python."""
    process = None
    if Path(sys.executable or "").name.startswith("python") and not getattr(sys, "frozen", False):
        with contextlib.suppress(OSError), tempfile.TemporaryFile(prefix="refrt-") as job:
            marshal.dump((texts, cpu), job)
            job.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-S", "-B", __file__],
                env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parent.parent)},
                stdin=job,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
    with process or contextlib.nullcontext():
        try:
            yield process
        finally:
            if process is not None:
                process.kill()


def _object_code(text: str, cpu: Cpu) -> bytes:
    machine = _machine(cpu)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = cpu[0], str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    # The kernels unroll and vectorize by themselves.
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    code: bytes = machine.emit_object(module)
    return code


@functools.cache
def _machine(cpu: Cpu) -> llvm.TargetMachine:
    triple, name, features = cpu
    return llvm_target(triple).create_target_machine(name, features, opt=2, reloc="pic", codemodel="small")


def llvm_target(triple: str) -> llvm.Target:
    """Setting up other machines' targets too would take 10 MB."""
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


if __name__ == "__main__":
    sys.stdout.buffer.write(_GREETING + marshal.dumps(assemble(*marshal.loads(sys.stdin.buffer.read()))))
