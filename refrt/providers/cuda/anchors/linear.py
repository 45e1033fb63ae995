"""The ways to compute a product or a convolution, from a library that does it all down to a plain generated kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from refrt.compiler.ir.formula import FormulaTerm, Sink
from refrt.compiler.ir.sizes import Dim, Size, product
from refrt.compiler.ir.views import View
from refrt.providers.cuda.anchors import launcher as launching
from refrt.providers.cuda.anchors.epilogues import Epilogue, epilogue_of
from refrt.providers.cuda.anchors.launcher import Launcher, fills_its_buffer
from refrt.providers.cuda.commands import CUDNN, Choice
from refrt.providers.cuda.kernels.elementwise import launch_copy, launch_elementwise
from refrt.providers.cuda.kernels.product import Matrices, launch_in_parts, launch_product, useful_parts
from refrt.values.dtypes import FLOAT32

MOST_TERMS = 16_384
"""How many products of float32 operands a library may add up in float32. Of 16-bit ones, it may add four times that."""

Caller = Callable[[Mapping[str, View | None], View, str | None], None]
"""Calls a library, given the contiguous "bias" and "residual", the contiguous result, and how to spell a ReLU."""


@dataclass(frozen=True)
class Linear:
    """The last axis of its sink's views is that of the columns, or of the filters."""

    kind: str
    left: View
    right: View
    matrices: Matrices
    callers: Mapping[str, Caller]
    """By library."""
    arranged: Callable[[View], View] = lambda view: view
    """From a view of the sink to one of `matrices`."""


def is_heavy(rows: Dim, columns: Dim, depth: Dim) -> bool:
    """It records no guard, since a network has many sizes at which one layer or another would cross the line."""
    each, least = columns * depth, launching.LEAST_WORK
    if isinstance(each, Size):
        return True
    return each * 2048 >= least if isinstance(rows, Size) else each * rows >= least


def launch_linear(launcher: Launcher, linear: Linear, sink: Sink) -> None:
    commands, matrices, dtype = launcher.commands, linear.matrices, linear.left.dtype
    if dtype.kind in "iu" or not is_heavy(product([*matrices.batch, *matrices.rows]), matrices.columns, matrices.depth):
        launch_product(commands, matrices, sink.mapped(linear.arranged))
        return
    if (epilogue := epilogue_of(sink, dtype)) is None:
        sums = commands.allocate(FLOAT32, sink.out.shape)
        launch_linear(launcher, linear, Sink.plain(sums))
        launch_elementwise(commands, sink.reading(sums))
        return
    added = {role: view for role, view in (("bias", epilogue.bias), ("residual", epilogue.residual)) if view}
    choice = Choice(
        linear.kind, {"left": linear.left, "right": linear.right, **added}, sink.out, launcher.tolerance(dtype)
    )
    if dtype == linear.right.dtype and matrices.depth <= MOST_TERMS * (1 if dtype == FLOAT32 else 4):
        for library, caller in linear.callers.items():
            _offer_library(launcher, choice, library, caller, epilogue, sink)
    if dtype == FLOAT32 and (parts := useful_parts(matrices)) > 1:
        with commands.way(choice, "generated in parts"):
            launch_in_parts(commands, matrices, sink.mapped(linear.arranged), parts)
    with commands.way(choice):
        launch_product(commands, matrices, sink.mapped(linear.arranged))
    commands.choose(choice)


def _offer_library(
    launcher: Launcher, choice: Choice, library: str, caller: Caller, epilogue: Epilogue, sink: Sink
) -> None:
    """A library's own ReLU may lose NaN or infinity. cuDNN's is then mended by a selection, or we apply ours."""
    commands, out = launcher.commands, sink.out
    spellings = ["plain", *["selecting"] * (library == CUDNN and out.dtype != FLOAT32)] if epilogue.relu else []
    for relu in [*spellings, None]:
        with commands.way(choice, library):
            result = out if fills_its_buffer(out) and out.is_contiguous else commands.allocate(out.dtype, out.shape)
            added = {"bias": epilogue.bias, "residual": epilogue.residual}
            caller({role: view and launcher.for_library(view) for role, view in added.items()}, result, relu)
            if epilogue.relu and relu is None:
                name = out.dtype.name
                formula = (
                    FormulaTerm("load", name),
                    FormulaTerm("number", name, detail="0"),
                    FormulaTerm("at_least", name, (0, 1)),
                )
                launch_elementwise(commands, Sink(formula, (result,), out))
            elif result is not out:
                launch_copy(commands, result, out)
    if epilogue.bias or epilogue.residual:
        # Without tensor cores, few of cuDNN's engines take an epilogue, so the others are always worth a trial.
        with commands.way(choice, f"{library} alone" if out.dtype == FLOAT32 and library == CUDNN else library):
            sums = commands.allocate(FLOAT32, out.shape)
            caller({}, sums, None)
            launch_elementwise(commands, sink.reading(sums))
