"""What a command can be beside a generated kernel: a library's call, or a choice among ways to the same result."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from refrt.compiler.commands import Code, Command, CommandList
from refrt.compiler.ir.sizes import product, typical
from refrt.compiler.ir.views import View
from refrt.providers.cuda.kernels.writer import Target
from refrt.values.dtypes import UINT8

CUBLAS, CUDNN, GENERATED = "cuBLASLt", "cuDNN", "generated"
_WORKSPACE_BYTES = 32 << 20
"""What cuBLASLt's documentation recommends for an H100."""


@dataclass(frozen=True)
class LibraryCall(Code):
    """Its arguments are views, one for each of `roles`. Among them are "out" and "workspace"."""

    library: str
    kind: str
    roles: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Way:
    """Once one of a `family` has passed its trial, the later ones are not tried. It has at most one `LibraryCall`."""

    family: str
    commands: Sequence[Command]


@dataclass(frozen=True, eq=False)
class Choice(Code):
    """A trial on the GPU settles which way runs. The last is a plain generated kernel, which judges the others."""

    kind: str
    inputs: Mapping[str, View]
    """By role, which tells a trial how to fill each."""
    out: View
    tolerance: float
    """Of the largest result."""
    ways: list[Way] = field(default_factory=list)


class CudaCommands(CommandList):
    @contextlib.contextmanager
    def way(self, choice: Choice, family: str = GENERATED) -> Iterator[None]:
        """The commands of the block become one of the choice's ways."""
        outer, self.commands = self.commands, []
        yield
        choice.ways.append(Way(family, self.commands))
        self.commands = outer

    def choose(self, choice: Choice) -> None:
        if len(choice.ways) == 1:
            self.commands += choice.ways[0].commands
        else:
            self.launch(choice, 1, [a for way in choice.ways for command in way.commands for a in command.arguments])

    def call(self, library: str, kind: str, inputs: Mapping[str, View | None], out: View, **options: Any) -> None:
        """All views are weights, or lie in the arena."""
        views = {role: view for role, view in inputs.items() if view is not None} | {"out": Target.of(out)}
        needed = 16 * sum(typical(product(view.shape)) for view in views.values())
        views["workspace"] = Target.of(self.allocate(UINT8, (min(1 << needed.bit_length(), _WORKSPACE_BYTES),)))
        for view in views.values():
            assert view.buffer is not None and view.buffer.external is None
            view.buffer.is_fixed = True
        self.launch(LibraryCall(library, kind, tuple(views), tuple(options.items())), 1, list(views.values()))


def leaves(commands: Sequence[Command]) -> Iterator[Command]:
    """The commands, with each choice replaced by those of all its ways."""
    for command in commands:
        if isinstance(command.kernel, Choice):
            yield from (inner for way in command.kernel.ways for inner in way.commands)
        else:
            yield command
