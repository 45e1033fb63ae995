"""Forests, and the probabilities of support vector machines."""

from refrt.compiler.ir.anchors import Coupled, Trees
from refrt.compiler.ir.formula import Sink
from refrt.providers.jit.anchors.launcher import Launcher
from refrt.providers.jit.kernels import tree_tables
from refrt.providers.jit.kernels.coupling import launch_coupling
from refrt.providers.jit.kernels.elementwise import launch_elementwise
from refrt.providers.jit.kernels.trees import launch_forest


def launch_trees(trees: Trees, launcher: Launcher, sink: Sink) -> None:
    features, (rows, targets) = launcher.operands.dense(trees.features, [0, 1]), trees.shape
    how = features.dtype, trees.reduction == "sum"
    tables = launcher.weights.made_once((trees.forest, how), lambda: tree_tables.pack(trees.forest, *how))
    sums = launcher.commands.allocate(trees.dtype, (rows, targets + 1), trees.order)
    launch_forest(launcher.commands, tables, features, sums, trees.reduction)
    launch_elementwise(launcher.commands, sink.reading(sums.sliced(1, 0, targets)))


def launch_coupled(coupled: Coupled, launcher: Launcher, sink: Sink) -> None:
    beats = launcher.operands.view(coupled.inputs[0])
    beats = beats if beats.is_contiguous else launcher.operands.copy(coupled.inputs[0], range(3))
    results = launcher.commands.allocate(coupled.dtype, coupled.shape)
    launch_coupling(launcher.commands, beats, results)
    launch_elementwise(launcher.commands, sink.reading(results))
