"""The anchors whose steps follow one another: scans, scatters, rankings and recurrent cells."""

from dataclasses import replace

from refrt.compiler.ir.anchors import History, Ranking, Running, Scattered
from refrt.compiler.ir.formula import Sink
from refrt.compiler.ir.views import constant_view
from refrt.providers.jit.anchors.launcher import Launcher
from refrt.providers.jit.kernels import ranking
from refrt.providers.jit.kernels.elementwise import launch_copy, launch_elementwise
from refrt.providers.jit.kernels.micro import Arithmetic, Micro
from refrt.providers.jit.kernels.recurrence import launch_recurrence
from refrt.providers.jit.kernels.scan import launch_scan
from refrt.providers.jit.kernels.scatter import launch_scatter


def launch_running(scan: Running, launcher: Launcher, sink: Sink) -> None:
    source, dtype = launcher.operands.view(scan.inputs[0]), scan.dtype.name
    launch_scan(
        launcher.commands,
        source,
        sink,
        scan.axis,
        op=scan.op,
        dtype=dtype,
        exclusive=scan.exclusive,
        reverse=scan.reverse,
    )


def launch_scattered(scatter: Scattered, launcher: Launcher, sink: Sink) -> None:
    commands, (x, updates, *indices) = launcher.commands, map(launcher.operands.view, scatter.inputs)
    is_plain = len(sink.formula) == 1
    whole = sink.out if is_plain else commands.allocate(scatter.dtype, scatter.shape, scatter.order)
    if x.buffer is not whole.buffer:
        launch_copy(commands, x, whole)
    strides = tuple(0 if axis is None else whole.strides[axis] for axis in scatter.kept)
    axes = [(whole.shape[axis], whole.strides[axis]) for axis in scatter.axes]
    target = replace(whole, shape=updates.shape, strides=strides)
    launch_scatter(commands, [view.broadcast(updates.shape) for view in indices], axes, updates, target, scatter.op)
    if not is_plain:  # Values are final only once all updates are in.
        launch_elementwise(commands, sink.reading(whole))


def launch_ranking(anchor: Ranking, launcher: Launcher, sink: Sink) -> None:
    rows = launcher.operands.dense(anchor.inputs[0], range(anchor.rank))
    positions = launcher.commands.allocate(anchor.dtype, anchor.shape)
    ranking.launch_ranking(launcher.commands, rows, positions, anchor.largest)
    launch_elementwise(launcher.commands, sink.reading(positions))


def launch_history(history: History, launcher: Launcher, sink: Sink) -> None:
    projected, *first_states, bias, lengths = history.inputs
    (directions, _, hidden), (_, steps, batch, _) = history.weights.sizes, projected.shape
    commands, operands, states = launcher.commands, launcher.operands, sink.out.sliced(1, steps, 2)
    for slot, state in enumerate(first_states):
        target = states.sliced(1, slot, 1)
        launch_copy(commands, operands.view(state).broadcast(target.shape), target)
    micro = Micro.choose(commands.target, Arithmetic.FLOAT, hidden)
    packed = launcher.weights.prepared(
        history.weights,
        ("by gate", micro),
        lambda r: micro.pack(r.reshape(-1, 1, hidden, hidden).swapaxes(2, 3)).reshape(directions, -1),
    )
    views = [
        operands.dense(projected, range(4)),
        sink.out.sliced(1, 0, steps),
        states,
        operands.dense(bias, range(4)).broadcast((directions, 1, batch, hidden)),
        operands.view(lengths).broadcast((directions, 1, batch, 1)),
    ]
    launch_recurrence(commands, history.cell, micro, constant_view(packed), views, history.first_backward)
