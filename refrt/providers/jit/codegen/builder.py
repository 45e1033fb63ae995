"""A small builder of LLVM IR: typed values with Python's operators, loops, branches, masks and memory.

Types go by LLVM's names ("float", "i64", "ptr"). Where a scalar or a Python number meets a vector, it is spread over
the lanes. Integer operators are signed.
"""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from refrt.providers.jit.codegen.target import Target

Operand: TypeAlias = "Val | int | float"

FLOAT_KINDS = {"half": "f16", "float": "f32", "double": "f64"}
KIND_BYTES = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "half": 2, "float": 4, "double": 8, "ptr": 8}


class Val:
    """A scalar if `lanes` is 0, else a vector."""

    __slots__ = ("f", "kind", "lanes", "ref")

    def __init__(self, f: "Function", kind: str, lanes: int, ref: str) -> None:
        self.f, self.kind, self.lanes, self.ref = f, kind, lanes, ref

    @property
    def type(self) -> str:
        return type_name(self.kind, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __add__(self, other: Operand) -> "Val":
        return self.f.binary("fadd" if self.kind in FLOAT_KINDS else "add", self, other)

    def __sub__(self, other: Operand) -> "Val":
        return self.f.binary("fsub" if self.kind in FLOAT_KINDS else "sub", self, other)

    def __rsub__(self, other: Operand) -> "Val":
        return self.f.binary("fsub" if self.kind in FLOAT_KINDS else "sub", other, self)

    def __mul__(self, other: Operand) -> "Val":
        return self.f.binary("fmul" if self.kind in FLOAT_KINDS else "mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Operand) -> "Val":
        return self.f.binary("fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> "Val":
        return self.f.binary("fdiv", other, self)

    def __floordiv__(self, other: Operand) -> "Val":
        """For sizes, which are never negative."""
        return self.f.binary("udiv", self, other)

    def __mod__(self, other: Operand) -> "Val":
        return self.f.binary("urem", self, other)

    def __and__(self, other: Operand) -> "Val":
        return self.f.binary("and", self, other)

    def __or__(self, other: Operand) -> "Val":
        return self.f.binary("or", self, other)

    def __xor__(self, other: Operand) -> "Val":
        return self.f.binary("xor", self, other)

    def __lshift__(self, other: Operand) -> "Val":
        return self.f.binary("shl", self, other)

    def __rshift__(self, other: Operand) -> "Val":
        return self.f.binary("ashr", self, other)

    def __invert__(self) -> "Val":
        return self ^ -1

    def __neg__(self) -> "Val":
        return self.f.value(self.kind, self.lanes, f"fneg {self}") if self.kind in FLOAT_KINDS else 0 - self

    def __abs__(self) -> "Val":
        return self.f.math("fabs", self) if self.kind in FLOAT_KINDS else self.f.select(self < 0, -self, self)

    def __lt__(self, other: Operand) -> "Val":
        return self.f.compare("olt" if self.kind in FLOAT_KINDS else "slt", self, other)

    def __le__(self, other: Operand) -> "Val":
        return self.f.compare("ole" if self.kind in FLOAT_KINDS else "sle", self, other)

    def __gt__(self, other: Operand) -> "Val":
        return self.f.compare("ogt" if self.kind in FLOAT_KINDS else "sgt", self, other)

    def __ge__(self, other: Operand) -> "Val":
        return self.f.compare("oge" if self.kind in FLOAT_KINDS else "sge", self, other)

    def equals(self, other: Operand) -> "Val":
        return self.f.compare("oeq" if self.kind in FLOAT_KINDS else "eq", self, other)

    def is_within(self, size: Operand) -> "Val":
        """0 <= self < size."""
        return self.f.compare("ult", self, size)

    def is_nan(self) -> "Val":
        return self.f.compare("uno", self, self)

    def convert(self, instruction: str, kind: str) -> "Val":
        return self.f.value(kind, self.lanes, f"{instruction} {self} to {type_name(kind, self.lanes)}")

    def reinterpret(self, kind: str, lanes: int) -> "Val":
        return self.f.value(kind, lanes, f"bitcast {self} to {type_name(kind, lanes)}")

    def at(self, offset: Operand, kind: str = "i8") -> "Val":
        """This pointer, moved by `offset` elements of `kind`. A vector of offsets gives a vector of pointers."""
        index = self.f.lift(offset, "i64")
        return self.f.value("ptr", index.lanes, f"getelementptr {kind}, {self}, {index}")


class Variable:
    """A value that a loop or a branch may change. LLVM keeps it in a register."""

    def __init__(self, first: Val) -> None:
        self._f, self._kind, self._lanes = first.f, first.kind, first.lanes
        self._place = first.f.stack(first.type, 1)
        self.set(first)

    def get(self) -> Val:
        return self._f.value(self._kind, self._lanes, f"load {type_name(self._kind, self._lanes)}, {self._place}")

    def set(self, value: Operand) -> None:
        self._f.line(f"store {self._f.spread(self._f.lift(value, self._kind), self._lanes)}, {self._place}")


def type_name(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


def _suffix(kind: str, lanes: int) -> str:
    """How the names of intrinsics spell a type."""
    return (f"v{lanes}" if lanes else "") + FLOAT_KINDS.get(kind, "p0" if kind == "ptr" else kind)


def _literal(number: float, kind: str) -> str:
    if kind == "half":
        return f"0xH{np.float16(number).view(np.uint16):04X}"
    if kind in FLOAT_KINDS:
        exact = float(np.float32(number)) if kind == "float" else float(number)
        return "0x" + struct.pack(">d", exact).hex()
    return ("true" if number else "false") if kind == "i1" else str(int(number))


class Function:
    """One function under construction. Instructions are appended where the Python code stands."""

    def __init__(self, target: Target, name: str, returns: str, parameters: Sequence[str]) -> None:
        self.target, self.name, self._returns = target, name, returns
        self.parameters = [Val(self, kind, 0, f"%p{i}") for i, kind in enumerate(parameters)]
        self.declarations: set[str] = set()
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def text(self) -> str:
        width = 32 * self.target.lanes
        attributes = f'nounwind "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}" "no-builtins"'
        head = f"define {self._returns} @{self.name}({', '.join(map(str, self.parameters))}) {attributes} {{"
        return "\n".join([*sorted(self.declarations), head, *self._stack, *self._lines, "}"])

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def line(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, kind: str, lanes: int, instruction: str) -> Val:
        result = Val(self, kind, lanes, f"%{self._fresh()}")
        self._lines.append(f"{result.ref} = {instruction}")
        return result

    @contextlib.contextmanager
    def vectors_of(self, lanes: int) -> Iterator[None]:
        """Meanwhile, code that goes by the target's lanes takes so many. LLVM splits such vectors into registers."""
        target, self.target = self.target, replace(self.target, lanes=lanes)
        yield
        self.target = target

    # Values

    def constant(self, number: float, kind: str = "i64", lanes: int = 0) -> Val:
        text = _literal(number, kind)
        return Val(self, kind, lanes, f"splat ({kind} {text})" if lanes else text)

    def series(self, numbers: Sequence[int], kind: str) -> Val:
        return Val(self, kind, len(numbers), f"<{', '.join(f'{kind} {number}' for number in numbers)}>")

    def lift(self, operand: Operand, kind: str) -> Val:
        return operand if isinstance(operand, Val) else self.constant(operand, kind)

    def spread(self, value: Val, lanes: int) -> Val:
        if value.lanes or not lanes:
            return value
        if not value.ref.startswith("%"):
            return Val(self, value.kind, lanes, f"splat ({value})")
        first = self.value(value.kind, lanes, f"insertelement {type_name(value.kind, lanes)} poison, {value}, i32 0")
        return self.shuffle(first, [0] * lanes)

    def shuffle(self, vector: Val, picks: Sequence[int], second: Val | None = None) -> Val:
        other = second or f"{vector.type} poison"
        return self.value(vector.kind, len(picks), f"shufflevector {vector}, {other}, {self.series(picks, 'i32')}")

    def matched(self, *operands: Operand, lanes: int = 0) -> list[Val]:
        values = [operand for operand in operands if isinstance(operand, Val)]
        kind, lanes = values[0].kind if values else "i64", max([lanes, *(value.lanes for value in values)])
        return [self.spread(self.lift(operand, kind), lanes) for operand in operands]

    def binary(self, instruction: str, left: Operand, right: Operand) -> Val:
        a, b = self.matched(left, right)
        return self.value(a.kind, a.lanes, f"{instruction} {a}, {b.ref}")

    def compare(self, predicate: str, left: Operand, right: Operand) -> Val:
        a, b = self.matched(left, right)
        return self.value("i1", a.lanes, f"{'fcmp' if a.kind in FLOAT_KINDS else 'icmp'} {predicate} {a}, {b.ref}")

    def select(self, condition: Val, yes: Operand, no: Operand) -> Val:
        a, b = self.matched(yes, no, lanes=condition.lanes)
        return self.value(a.kind, a.lanes, f"select {condition}, {a}, {b}")

    def at_least(self, value: Val, bound: Operand) -> Val:
        """One instruction. A NaN `value` stays; a NaN `bound` does nothing."""
        return self.select(value < bound, bound, value)

    def at_most(self, value: Val, bound: Operand) -> Val:
        return self.select(value > bound, bound, value)

    def call(self, callee: str | Val, kind: str, lanes: int, *arguments: Val) -> Val:
        returns = type_name(kind, lanes)
        if isinstance(callee, str):
            self.declarations.add(f"declare {returns} @{callee}({', '.join(a.type for a in arguments)})")
        name = f"@{callee}" if isinstance(callee, str) else callee.ref
        instruction = f"call {returns} {name}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.value(kind, lanes, instruction)
        self.line(instruction)
        return Val(self, kind, 0, "")

    def math(self, intrinsic: str, *operands: Operand) -> Val:
        """An LLVM intrinsic whose operands and result have one type, such as "sqrt" or "fma"."""
        first, *rest = self.matched(*operands)
        return self.call(f"llvm.{intrinsic}.{_suffix(first.kind, first.lanes)}", first.kind, first.lanes, first, *rest)

    def any(self, mask: Val) -> Val:
        return self.call(f"llvm.vector.reduce.or.v{mask.lanes}i1", "i1", 0, mask) if mask.lanes else mask

    def first_lanes(self, count: Val, lanes: int) -> Val:
        """A mask of the first `count` lanes."""
        return self.series(range(lanes), "i32") < self.at_most(count, lanes).convert("trunc", "i32")

    # Memory

    def stack(self, kind: str, count: int) -> Val:
        place = Val(self, "ptr", 0, f"%{self._fresh()}")
        self._stack.append(f"{place.ref} = alloca {kind}, i32 {count}, align 64")
        return place

    def load(self, pointer: Val, kind: str, lanes: int = 0, mask: Val | None = None) -> Val:
        """Lanes outside `mask` are not read, and are zero. A vector of pointers gathers."""
        if mask is None and not pointer.lanes:
            return self.value(kind, lanes, f"load {type_name(kind, lanes)}, {pointer}, align 1")
        types = f"{_suffix(kind, lanes)}.{_suffix('ptr', pointer.lanes)}"
        name = f"llvm.masked.{'gather' if pointer.lanes else 'load'}.{types}"
        mask = mask or self.constant(1, "i1", lanes)
        return self.call(name, kind, lanes, pointer, mask, self.constant(0, kind, lanes))

    def store(self, pointer: Val, value: Val, mask: Val | None = None) -> None:
        if mask is None and not pointer.lanes:
            self.line(f"store {value}, {pointer}, align 1")
            return
        types = f"{_suffix(value.kind, value.lanes)}.{_suffix('ptr', pointer.lanes)}"
        name = f"llvm.masked.{'scatter' if pointer.lanes else 'store'}.{types}"
        self.call(name, "void", 0, value, pointer, mask or self.constant(1, "i1", value.lanes))

    def prefetch(self, pointer: Val, level: int) -> None:
        """Ask for a line in the first or second level of cache. The address need not be valid."""
        self.call("llvm.prefetch.p0", "void", 0, pointer, *(self.constant(n, "i32") for n in (0, 4 - level, 1)))

    # Control

    @contextlib.contextmanager
    def forever(self) -> Iterator[str]:
        """A loop that ends only through `leave`, which takes what this yields."""
        top, end = self._fresh(), self._fresh()
        self._lines += [f"br label %{top}", f"{top}:"]
        yield end
        self._lines += [f"br label %{top}", f"{end}:"]

    def leave(self, end: str, condition: Val) -> None:
        rest = self._fresh()
        self._lines += [f"br {condition}, label %{end}, label %{rest}", f"{rest}:"]

    @contextlib.contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Val]:
        counter = Variable(self.lift(start, "i64"))
        with self.forever() as end:
            index = counter.get()
            self.leave(end, index >= stop)
            yield index
            counter.set(index + step)

    @contextlib.contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        end = self._fresh()
        self.leave(end, ~condition)
        yield
        self._lines += [f"br label %{end}", f"{end}:"]

    def finish(self, result: Val | None = None) -> None:
        """Return. What follows in the same branch is never reached."""
        self._lines += [f"ret {result or 'void'}", f"{self._fresh()}:"]

    def close(self) -> None:
        self.line("unreachable")
