"""`OrtNodeComputeInfo`: one partition of the host's graph, planned like a model and run on the host's tensors."""

import bisect
import functools
import itertools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt import _forks
from refrt.errors import ProviderError, quoted
from refrt.model.owned import OwnedModel
from refrt.providers.context import RunContext
from refrt.session.execution.executor import Executor
from refrt.session.planning.lowering import lower
from refrt.session.planning.planner import PlannedModel
from refrt.session.planning.resources import SessionResources
from refrt.values import dtypes
from refrt.values.dtypes import DType
from refrt_capi.abi.slots import Exported, slot_of
from refrt_capi.plugin.devices import EpTarget
from refrt_capi.plugin.tensors import Shape, form_of


class NodeComputeInfo(Exported):
    struct = "OrtNodeComputeInfo"

    def __init__(self, owned: OwnedModel, resources: SessionResources, target: EpTarget) -> None:
        super().__init__(target.host)
        provider, self.target = resources.providers[0], target
        self._memory, self._planned = provider.memory, PlannedModel(owned, resources)
        inputs, self.outputs = list(owned.model.graph.inputs), list(owned.model.graph.outputs)
        self.input_count, self.positions = len(inputs), {value: at for at, value in enumerate(self.outputs)}
        sides = dict.fromkeys(inputs, provider), dict.fromkeys(self.outputs, provider)
        plan = lower(self._planned.compiled, inputs, self.outputs, *sides)
        self._execute = Executor(plan, resources.streams).shortest_path(len(inputs))
        if self._planned.uses_numpy:
            self._execute = np.errstate(all="ignore")(self._execute)

    def compute(self, kernel_context: int, context: RunContext) -> None:
        operands = _Operands(self, kernel_context)
        context.memory_for = operands.memory_for
        results = self._execute(operands.inputs, context)
        late = [
            (operands.output(at, y.shape, y.dtype), y) for at, y in enumerate(results) if y is not operands.lent[at]
        ]
        if operands.overlap:  # A result may be a view of the input that another one is about to overwrite.
            late = [(output, y if y.base is None else y.copy()) for output, y in late]
        for output, y in late:
            self._memory.copy_into(output, y, context.stream)

    def on_release(self) -> None:
        self._planned.release()
        del self._execute


class _Operands:
    """The host's tensors for one `Compute`."""

    def __init__(self, node: NodeComputeInfo, kernel_context: int) -> None:
        self._node, self._host, self._context = node, node.target.host, kernel_context
        self._spans: list[tuple[int, int]] = []
        self.inputs = list(map(self._input, range(node.input_count)))
        self.lent: list[Any] = [None] * len(node.outputs)
        """The outputs that a program writes by itself."""
        self.overlap = False
        """Whether the caller has bound an output to the memory of an input."""

    def _input(self, position: int) -> Any:
        value = self._host.KernelContext_GetInput(self._context, position)
        address, (shape, dtype) = self._host.GetTensorData(value), form_of(self._host, value)
        self._spans.append((address, address + math.prod(shape) * dtype.itemsize))
        return self._node.target.tensor_at(address, shape, dtype)

    def output(self, position: int, shape: Shape, dtype: DType) -> Any:
        """Has the host allocate it, for good."""
        host = self._host
        value = host.KernelContext_GetOutput(self._context, position, list(shape), len(shape))
        if (wanted := form_of(host, value)[1]) != dtype:
            raise ProviderError(
                f"the host expects {quoted(self._node.outputs[position].name)} to be {dtypes.display_name(wanted)}, "
                f"but it is {dtypes.display_name(dtype)}."
            )
        address = host.GetTensorMutableData(value)
        self.overlap |= self._touches_an_input(address, address + math.prod(shape) * dtype.itemsize)
        return self._node.target.tensor_at(address, shape, dtype)

    def memory_for(self, value: ir.Value, shape: Shape, dtype: DType) -> Any:
        position = self._node.positions.get(value)
        if position is None:
            return None
        output = self.output(position, shape, dtype)
        self.lent[position] = None if self.overlap else output
        return self.lent[position]

    def _touches_an_input(self, start: int, end: int) -> bool:
        starts, reaches = self._extents
        before = bisect.bisect_left(starts, end)
        return before > 0 and reaches[before - 1] > start

    @_forks.cached_property
    def _extents(self) -> tuple[list[int], list[int]]:
        """Where the inputs start, in order, and how far those up to each one reach."""
        spans = sorted(self._spans)
        return [start for start, _ in spans], list(itertools.accumulate((end for _, end in spans), max))


@slot_of("OrtNodeComputeInfo")
def CreateState(node: NodeComputeInfo, context: int) -> None:
    return None


@slot_of("OrtNodeComputeInfo")
def Compute(node: NodeComputeInfo, state: int, kernel_context: int) -> None:
    node.target.run(kernel_context, functools.partial(node.compute, kernel_context))


@slot_of("OrtNodeComputeInfo")
def ReleaseState(node: NodeComputeInfo, state: int) -> None:
    return None
