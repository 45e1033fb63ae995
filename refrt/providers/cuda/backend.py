"""The compiler's back end for NVIDIA GPUs. It only describes launches, and so needs neither CuPy nor a GPU."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from refrt.compiler.backend import Backend, Built, Operands
from refrt.compiler.ir import anchors
from refrt.compiler.ir.formula import Sink
from refrt.compiler.ir.tensors import Anchor, Apply, Constant, Tensor, need
from refrt.compiler.ir.views import View
from refrt.providers.cuda import merging
from refrt.providers.cuda.anchors import attention, images, products, sequential
from refrt.providers.cuda.anchors.epilogues import end_of_epilogue
from refrt.providers.cuda.anchors.launcher import Launcher, unwidened
from refrt.providers.cuda.commands import CudaCommands
from refrt.providers.cuda.kernels.elementwise import launch_copy, launch_elementwise
from refrt.providers.cuda.kernels.prelude import C_TYPES
from refrt.providers.cuda.kernels.rows import launch_rows
from refrt.providers.cuda.schedule import Schedule
from refrt.providers.cuda.weights import DeviceWeights


def _expand_blocks(anchor: anchors.BlockProduct) -> Tensor:
    narrow = copy.copy(anchor)
    narrow.left = unwidened(anchor.left) if anchor.scales.narrow else anchor.left
    narrow.inputs = (narrow.left,)
    return narrow


_EXPANSIONS: dict[type[Anchor], Callable[[Any], Tensor]] = {
    anchors.WeightProduct: products.expand_with_weights,
    anchors.BlockProduct: _expand_blocks,
    anchors.ValueProduct: attention.ScaledProduct,
    anchors.Convolution: images.expand_convolution,
    anchors.PerChannel: images.expand_per_channel,
}
_LAUNCHES: dict[type[Anchor], Callable[[Any, Launcher, Sink], None]] = {
    anchors.WeightProduct: products.launch_with_weights,
    anchors.BlockProduct: products.launch_with_blocks,
    attention.ScaledProduct: attention.launch_with_values,
    anchors.Convolution: images.launch_convolution,
    anchors.PerChannel: images.launch_per_channel,
    anchors.Running: sequential.launch_running,
    anchors.Scattered: sequential.launch_scattered,
}


class CudaBackend(Backend):
    types = frozenset(np.dtype(name) for name in C_TYPES)
    stores_halves = has_own_memory = True
    commands: CudaCommands

    def __init__(self, weights: DeviceWeights, fusions: Collection[str], tf32: bool) -> None:
        super().__init__(CudaCommands(), fusions)
        self._weights, self._tf32 = weights, tf32

    def expand(self, anchor: Anchor) -> Tensor:
        return _EXPANSIONS[type(anchor)](anchor) if type(anchor) in _EXPANSIONS else anchor

    def expand_scaled(self, product: anchors.ValueProduct, factors: Sequence[Constant]) -> Tensor:
        return attention.ScaledProduct(product, math.prod(float(factor.load().item()) for factor in factors))

    def epilogue_end(self, anchor: Anchor, chain: Sequence[Apply]) -> Tensor | None:
        if not isinstance(anchor, anchors.WeightProduct | anchors.BlockProduct | anchors.Convolution):
            return None
        if not anchor.is_float or products.has_few_rows(anchor):
            return None
        axis = 1 if isinstance(anchor, anchors.Convolution) else -1
        return end_of_epilogue(anchor, chain, anchor.inputs[0].dtype, axis)

    def multiplies_bytes(self, weights: Constant) -> bool:
        return False

    def constant(self, constant: Constant) -> View:
        return self._weights.view(constant)

    def launch_anchor(self, anchor: Anchor, operands: Operands, sink: Sink) -> None:
        need(type(anchor) in _LAUNCHES, f"a GPU has no kernel for {type(anchor).__name__}")
        _LAUNCHES[type(anchor)](anchor, Launcher(self.commands, operands, self._weights, self._tf32), sink)

    def launch_formula(self, sink: Sink, axis: int | None) -> None:
        if axis is None:
            launch_elementwise(self.commands, sink)
        else:
            launch_rows(self.commands, sink, axis)

    def launch_copy(self, source: View, target: View) -> None:
        launch_copy(self.commands, source, target)

    def build(self) -> Built:
        commands, twins = merging.without_waste(self.commands.commands)
        return Schedule(
            merging.side_by_side(commands) if "fuse_elementwise" in self.fusions else commands, twins
        ).built()
