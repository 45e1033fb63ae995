"""Collects a kernel's parameters while its text is written, and wraps that text up as a source file."""

from collections.abc import Sequence
from dataclasses import dataclass

from refrt.compiler.commands import Argument, Code, CommandList
from refrt.compiler.ir.sizes import Dim, Size, hint, same
from refrt.compiler.ir.views import View
from refrt.providers.cuda.kernels.prelude import C_TYPES, PRELUDE

THREADS = 128
"""Those of an ordinary block."""
PACK_BYTES = 16
"""The widest access to memory. Every buffer starts at a multiple of it."""
FEW_ROWS = 4
"""So many rows, or queries, count as a step of decoding."""
_WIDEST = 8
_NARROW_INDICES = 1 << 31


@dataclass(frozen=True, eq=False)
class Target(View):
    """Among a command's arguments, a view that it writes to."""

    @classmethod
    def of(cls, view: View) -> "Target":
        return cls(view.buffer, view.dtype, view.shape, view.strides, view.offset)


@dataclass(frozen=True)
class Part:
    """The text of a task, as a function of the table, the task's number and `parameters` more words."""

    kind: str
    parameters: int
    text: str
    checks: bool
    """Whether it may set the status word."""


@dataclass(frozen=True)
class Kernel(Code):
    """Parts that do not depend on one another. The arguments are each one's number of tasks and its parameters."""

    parts: tuple[Part, ...]
    threads: int

    @property
    def name(self) -> str:
        return "refrt_" + "_".join(dict.fromkeys(part.kind.replace(" ", "_") for part in self.parts))

    def source(self) -> str:
        functions, parameters, ends, calls = [], [], ["const long long end0 = 0;"], []
        for number, part in enumerate(self.parts):
            listed = "".join(f", long long a{position}" for position in range(part.parameters))
            functions.append(f"INLINE void part{number}(long long* table, long long given{listed}) {{\n{part.text}\n}}")
            names = [f"a{number}_{position}" for position in range(part.parameters)]
            parameters += [f"long long {name}" for name in (f"tasks{number}", *names)]
            ends.append(f"const long long end{number + 1} = end{number} + word(table, tasks{number});")
            arguments = ", ".join(["table", f"task - end{number}", *names])
            calls.append(f"if (task < end{number + 1}) part{number}({arguments});")
        heading = f"__launch_bounds__({self.threads}) {self.name}(long long* table, {', '.join(parameters)})"
        loop = f"for (long long task = blockIdx.x; task < end{len(self.parts)}; task += gridDim.x)"
        body = [*ends, f"{loop} {{", "\nelse ".join(calls), "}"]
        return "\n".join([PRELUDE, *functions, f'extern "C" __global__ void {heading} {{', *body, "}\n"])


class Writer:
    """`largest` bounds every coordinate, and so decides whether the type `Index` has 32 bits. Offsets have 64."""

    def __init__(self, largest: Dim) -> None:
        self.checks = False
        self._arguments: list[Argument] = []
        self._names: dict[object, str] = {}
        index = "unsigned" if largest < _NARROW_INDICES else "long long"
        self._head = [f"typedef {index} Index;", "const Index task = given;"]

    def _parameter(self, key: object, argument: Argument, kind: str) -> str:
        if key not in self._names:
            position = len(self._arguments)
            self._names[key] = f"w{position}"
            self._head.append(f"const auto w{position} = ({kind})word(table, a{position});")
            self._arguments.append(argument)
        return self._names[key]

    def number(self, dim: Dim) -> str:
        if isinstance(dim, Size):
            return self._parameter(repr(dim), dim, "long long")
        return f"{dim}LL" if dim >= 0 else f"~{~dim}LL"  # The least integer is no negated literal.

    def count(self, dim: Dim) -> str:
        return f"Index({self.number(dim)})"

    def offset(self, view: View, coordinates: Sequence[str]) -> str:
        """From the view's first element."""
        axes = zip(coordinates, view.shape, view.strides, strict=True)
        steps = [f"({at}) * {self.number(step)}" for at, size, step in axes if not same(step, 0) and not same(size, 1)]
        return " + ".join(steps) or "0LL"

    def source(self, view: View, coordinates: Sequence[str]) -> str:
        """The address of an element to read."""
        return f"{self._parameter(view, view, f'const {c_type(view)}*')} + ({self.offset(view, coordinates)})"

    def target(self, view: View, coordinates: Sequence[str]) -> str:
        pointer = self._parameter(("target", view), Target.of(view), f"{c_type(view)}*")
        return f"{pointer} + ({self.offset(view, coordinates)})"

    def element(self, view: View, coordinates: Sequence[str]) -> str:
        if view.buffer is None:
            return f"({c_type(view)})({self.number(view.offset)} + {self.offset(view, coordinates)})"
        return f"get({self.source(view, coordinates)})"

    def elements(self, name: str, view: View, coordinates: Sequence[str], axis: int, width: int) -> str:
        """Declares the `Pack` of `width` elements along `axis`, from a multiple of `width` on."""
        if packs(view, axis, width):
            return f"const auto {name} = fetch<{width}>({self.source(view, coordinates)});"
        each = self.element(view, moved(coordinates, axis, "j"))
        return f"Pack<{c_type(view)}, {width}> {name};\n{unrolled('j', width)} {name}.at[j] = {each};"

    def unravel(self, index: str, sizes: Sequence[Dim], prefix: str) -> tuple[str, list[str]]:
        """Declarations of the coordinates of an element within `sizes`, and their names."""
        names = [f"{prefix}{axis}" for axis in range(len(sizes))]
        lines = [f"Index {prefix}_rest = {index};"] if sizes else []
        for name, size in zip(names[:0:-1], sizes[:0:-1], strict=True):
            lines.append(
                f"const Index {name} = {prefix}_rest % {self.count(size)}; {prefix}_rest /= {self.count(size)};"
            )
        return "\n".join([*lines, *(f"const Index {name} = {prefix}_rest;" for name in names[:1])]), names

    def launch(self, commands: CommandList, kind: str, tasks: Dim, body: str, threads: int = THREADS) -> None:
        """`body` does the task numbered `task`. All threads of the block run it."""
        text = "\n".join([*self._head, *filter(None, map(str.strip, body.splitlines()))])
        part = Part(kind, len(self._arguments), text, self.checks)
        commands.launch(Kernel((part,), threads), tasks, [tasks, *self._arguments])


def c_type(view: View) -> str:
    return C_TYPES[view.dtype.name]


def unrolled(name: str, count: Dim) -> str:
    return f"\n#pragma unroll\nfor (int {name} = 0; {name} < {count}; ++{name})"


def moved(coordinates: Sequence[str], axis: int, distance: str) -> list[str]:
    result = list(coordinates)
    if result:
        result[axis] = f"{result[axis]} + {distance}"
    return result


def is_multiple(dim: Dim, unit: int) -> bool:
    """It records a guard only for yes."""
    return hint(dim) % unit == 0 and dim % unit == 0


def packs(view: View, axis: int, width: int) -> bool:
    """Whether `width` elements along the axis, from any multiple of `width` on, can be accessed at once."""
    if view.buffer is None or width == 1 or not same(view.strides[axis], 1):
        return False
    others = [view.strides[a] for a in range(view.rank) if a != axis % view.rank and not same(view.shape[a], 1)]
    return all(is_multiple(step, min(width, PACK_BYTES // view.dtype.itemsize)) for step in (view.offset, *others))


def width_along(views: Sequence[View], axis: int) -> int:
    """How many elements a thread takes. A length that only happens to divide gets no trace of its own."""
    sizes = [view.dtype.itemsize for view in views if view.buffer is not None and same(view.strides[axis], 1)]
    width = min(PACK_BYTES // min(sizes, default=PACK_BYTES), _WIDEST)
    while not same(views[0].shape[axis] % width, 0):
        width //= 2
    return width


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
