"""What kernels need to know of a CPU."""

import functools
import os
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm

from refrt.errors import InvalidInputError, listed, quoted


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: str
    lanes: int
    """float32 elements in a vector register."""
    registers: int
    byte_dot: bool = False
    """Whether one instruction sums four products of unsigned and signed bytes (VNNI)."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


_AVX2 = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"


@functools.cache
def host_targets() -> dict[str, Target]:
    """The targets that this machine can run, best first. It is empty where the JIT cannot run at all."""
    triple, cpu, features = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    targets: list[Target] = []
    if os.name != "posix" or sys.implementation.name != "cpython":
        return {}
    if triple.startswith(("aarch64", "arm64")):
        targets.append(Target("neon", triple, cpu or "generic", "+neon", lanes=4, registers=32))
    elif triple.startswith("x86_64") and all(features.get(name[1:]) for name in _AVX2.split(",")):
        if all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl")):
            wide = f"{features.flatten()},-prefer-256-bit"
            targets.append(Target("avx512", triple, cpu, wide, 16, 32, bool(features.get("avx512vnni"))))
        if features.get("avxvnni"):
            targets.append(Target("avx2-vnni", triple, "x86-64-v3", f"{_AVX2},+avxvnni", 8, 16, byte_dot=True))
        targets.append(Target("avx2", triple, "x86-64-v3", _AVX2, lanes=8, registers=16))
    return {target.name: target for target in targets}


def choose_target(name: str | None) -> Target | None:
    targets = host_targets()
    if name is None:
        return next(iter(targets.values()), None)
    if name not in targets:
        raise InvalidInputError(f"this machine cannot run the JIT target {quoted(name)}; it runs {listed(targets)}.")
    return targets[name]
