"""The JIT as the compiler's back end for CPUs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refrt.compiler.backend import Backend, Built, Operands
from refrt.compiler.ir import anchors
from refrt.compiler.ir.formula import Sink
from refrt.compiler.ir.tensors import Anchor, Constant, Tensor
from refrt.compiler.ir.views import View, constant_view
from refrt.providers.jit.anchors import attention, blocks, classical, images, products, sequential
from refrt.providers.jit.anchors.launcher import Launcher
from refrt.providers.jit.commands import CpuCommands
from refrt.providers.jit.kernels.elementwise import launch_copy, launch_elementwise, launch_rowwise
from refrt.providers.jit.kernels.frame import KINDS
from refrt.providers.jit.machine import Machine

_LAUNCHES: dict[type[Anchor], Callable[[Any, Launcher, Sink], None]] = {
    anchors.WeightProduct: products.launch_with_weights,
    attention.DirectProduct: attention.launch_with_values,
    anchors.BlockProduct: blocks.launch_in_floats,
    blocks.ByteProduct: blocks.launch_in_bytes,
    blocks.QuantizedRows: blocks.launch_rows,
    anchors.Convolution: images.launch_convolution,
    images.WinogradConvolution: images.launch_winograd,
    anchors.PerChannel: images.launch_per_channel,
    anchors.Running: sequential.launch_running,
    anchors.Scattered: sequential.launch_scattered,
    anchors.Ranking: sequential.launch_ranking,
    anchors.History: sequential.launch_history,
    anchors.Trees: classical.launch_trees,
    anchors.Coupled: classical.launch_coupled,
}


class JitBackend(Backend):
    types = frozenset(np.dtype(name) for name in KINDS)
    commands: CpuCommands

    def __init__(self, machine: Machine) -> None:
        super().__init__(CpuCommands(machine.target, machine.runner.threads), machine.fusions)
        self._machine, self._target, self._weights = machine, machine.target, machine.weights
        self._bytes = blocks.ByteExpansion(machine.target, machine.weights)
        self._margins: dict[Tensor, Tensor] = {}

    def expand(self, anchor: Anchor) -> Tensor:
        if isinstance(anchor, anchors.WeightProduct):
            return products.expand(anchor, self._target, self._weights)
        if isinstance(anchor, anchors.BlockProduct):
            return self._bytes.expand(anchor)
        if isinstance(anchor, anchors.Convolution):
            return images.expand(anchor, self._target, self._weights, self.fusions, self._margins)
        return attention.DirectProduct(anchor) if isinstance(anchor, anchors.ValueProduct) else anchor

    def expand_scaled(self, product: anchors.ValueProduct, factors: Sequence[Constant]) -> Tensor:
        return attention.DirectProduct(product, math.prod(factor.load().item() for factor in factors))

    def multiplies_bytes(self, weights: Constant) -> bool:
        return self._target.is_x86

    def constant(self, constant: Constant) -> View:
        return constant_view(self._weights.plain(constant))

    def launch_anchor(self, anchor: Anchor, operands: Operands, sink: Sink) -> None:
        _LAUNCHES[type(anchor)](anchor, Launcher(self.commands, operands, self._weights), sink)

    def launch_formula(self, sink: Sink, axis: int | None) -> None:
        if axis is None:
            launch_elementwise(self.commands, sink)
        else:
            launch_rowwise(self.commands, sink, axis)

    def launch_copy(self, source: View, target: View) -> None:
        launch_copy(self.commands, source, target)

    def build(self) -> Built:
        return self.commands.build(self._machine.link)
