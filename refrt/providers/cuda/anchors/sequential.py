"""Scans and scatters."""

from refrt.compiler.ir.anchors import Running, Scattered
from refrt.compiler.ir.formula import Sink
from refrt.compiler.ir.views import View
from refrt.providers.cuda.anchors.launcher import Launcher
from refrt.providers.cuda.kernels.elementwise import launch_copy, launch_elementwise
from refrt.providers.cuda.kernels.sequential import Scatter, launch_scan, launch_scatter


def launch_running(scan: Running, launcher: Launcher, sink: Sink) -> None:
    length = scan.shape[scan.axis]

    def along_rows(view: View) -> View:
        view = view.sliced(scan.axis, length - 1, length, -1) if scan.reverse else view
        return view.permuted([*(axis for axis in scan.order if axis != scan.axis), scan.axis])

    x, sink = along_rows(launcher.operands.view(scan.inputs[0])), sink.mapped(along_rows)
    launch_scan(launcher.commands, x, sink, op=scan.op, dtype=scan.dtype.name, exclusive=scan.exclusive)


def launch_scattered(anchor: Scattered, launcher: Launcher, sink: Sink) -> None:
    commands, (x, updates, *indices) = launcher.commands, map(launcher.operands.view, anchor.inputs)
    is_plain = len(sink.formula) == 1
    whole = sink.out if is_plain else commands.allocate(anchor.dtype, anchor.shape, anchor.order)
    if x.buffer is not whole.buffer:
        launch_copy(commands, x, whole)
    scatter = Scatter(updates, [view.broadcast(updates.shape) for view in indices], anchor.axes, anchor.kept)
    launch_scatter(commands, scatter, whole, anchor.op)
    if not is_plain:  # Values are final only once all updates are in.
        launch_elementwise(commands, sink.reading(whole))
