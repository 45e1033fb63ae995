"""The steps of a program: each reads some of a run's values, and adds its own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import cupy
import numpy as np
import onnx_ir as ir

from refrt.model import graphs
from refrt.ops.checks import normalize_axis
from refrt.ops.data_checks import check_indices
from refrt.ops.failures import located
from refrt.ops.kernel import Kernel
from refrt.ops.shape import checked_shape, select, without
from refrt.providers.cuda import operations, sides
from refrt.providers.cuda.chains import Chain
from refrt.providers.cuda.fused import FusedKernel
from refrt.providers.cuda.scope import Scope
from refrt.providers.protocol import Destination
from refrt.values.arrays import Array, Value
from refrt.values.memory import corner, fits


class Values:
    """Those of one run. Each is on the host, on the GPU or on both, and crosses over when it is first needed there."""

    def __init__(self, scope: Scope, host: dict[ir.Value, Array], device: dict[ir.Value, Any]) -> None:
        self.scope, self.host, self.device = scope, host, device
        self.destinations: dict[ir.Value, tuple[Any, ir.Value | None]] = {}
        """For an output, the caller's buffer and the input that is already in it."""
        self.downloaded: ir.Value | None = None

    def offer(self, output: ir.Value, destination: Destination, inputs: Sequence[ir.Value]) -> None:
        self.destinations[output] = (
            destination.buffer,
            None if destination.aliases is None else inputs[destination.aliases],
        )

    def on_device(self, value: ir.Value) -> Any:
        if value not in self.device:
            self.device[value] = self.scope.upload(self.host[value])
        return self.device[value]

    def on_host(self, value: ir.Value) -> Array:
        if value not in self.host:
            self.host[value], self.downloaded = self.device[value].get(), value
        return self.host[value]

    def anywhere(self, value: ir.Value) -> Any:
        return self.host[value] if value in self.host else self.device[value]

    def put(self, value: ir.Value, result: Value) -> None:
        (self.host if isinstance(result, np.ndarray) else self.device)[value] = result

    def drop(self, value: ir.Value) -> None:
        self.host.pop(value, None)
        self.device.pop(value, None)


class Step(ABC):
    node: ir.Node
    """The node that names it in a profile."""
    host_reads: Sequence[ir.Value] = ()
    device_reads: Sequence[ir.Value] = ()
    other_reads: Sequence[ir.Value] = ()
    """Values that serve wherever they are."""
    writes: Sequence[ir.Value]

    @abstractmethod
    def run(self, values: Values) -> None: ...


class NodeStep(Step):
    """One node, by its function in `refrt.ops` or by a quicker one of the provider."""

    def __init__(self, node: ir.Node, kernel: Kernel, on_host: bool, literal: bool) -> None:
        self.node, self.writes, self._kernel = node, node.outputs, kernel
        self._operation = operations.bind(kernel, literal or on_host)
        self._inputs = list(node.inputs)
        self._fetchers = [
            Values.on_host if on_host or kernel.operator.on_host(position) else Values.on_device
            for position in range(len(node.inputs))
        ]
        if sides.reads_shape_only(kernel):
            self._fetchers = [Values.anywhere]
        self._list_reads()

    def _list_reads(self) -> None:
        pairs = list(zip(self._inputs, self._fetchers, strict=False))
        self.host_reads, self.device_reads, self.other_reads = (
            [value for value, fetch in pairs if value is not None and fetch is kind]
            for kind in (Values.on_host, Values.on_device, Values.anywhere)
        )

    def run(self, values: Values) -> None:
        inputs: list[Value] = []
        try:
            for value, fetch in zip(self._inputs, self._fetchers, strict=False):
                inputs.append(None if value is None else fetch(values, value))
            results = self._compute(values, inputs)
        except Exception as error:
            raise located(operations.blamed(error), graphs.describe_node(self.node), inputs)  # noqa: B904
        for value, result in zip(self.writes, results, strict=True):
            values.put(value, result)

    def _compute(self, values: Values, inputs: list[Value]) -> Sequence[Value]:
        return self._operation(values.scope, *inputs)


class UnbiasedStep(NodeStep):
    """A Conv or Gemm whose bias a fused kernel adds."""

    def __init__(self, node: ir.Node, kernel: Kernel, result: ir.Value) -> None:
        super().__init__(node, kernel, on_host=False, literal=False)
        self._operation = operations.bind(kernel, keep_wide=True)
        self._inputs, self.writes = self._inputs[:2], [result]
        self._list_reads()


class GatherStep(NodeStep):
    """A Gather whose indices are on the host, where checking them waits for nothing."""

    def __init__(self, node: ir.Node, kernel: Kernel) -> None:
        super().__init__(node, kernel, on_host=False, literal=False)
        self.host_reads = self.device_reads[1:]

    def _compute(self, values: Values, inputs: list[Value]) -> Sequence[Value]:
        x, indices = inputs
        known = values.on_host(self.host_reads[0])
        self._kernel.check_types([x.dtype, known.dtype])
        axis = normalize_axis(self._kernel.attributes["axis"], x.ndim)
        check_indices(known, x.shape[axis], axis)
        if known.size > x.shape[axis]:
            checked_shape(known.shape + without(x.shape, axis), x.dtype)
        return [select(x, *[slice(None)] * axis, indices if known.ndim else int(known))]


class ConcatStep(NodeStep):
    """A Concat that can write into the caller's buffer, and only appends if its first input is already there."""

    def _compute(self, values: Values, inputs: list[Value]) -> Sequence[Value]:
        buffer, resident = values.destinations.get(self.writes[0], (None, None))
        axis = self._kernel.attributes["axis"]
        if buffer is None or axis is None or resident not in (None, self._inputs[0]):
            return super()._compute(values, inputs)
        axis = normalize_axis(axis, buffer.ndim)
        others = without(inputs[0].shape, axis)
        if any((x.dtype, x.ndim, without(x.shape, axis)) != (buffer.dtype, buffer.ndim, others) for x in inputs):
            return super()._compute(values, inputs)
        shape = (*others[:axis], sum(x.shape[axis] for x in inputs), *others[axis:])
        if not fits(shape, buffer.shape):
            return super()._compute(values, inputs)
        y, start = corner(buffer, shape), 0
        for number, x in enumerate(inputs):
            if number or resident is None:
                cupy.copyto(select(y, *[slice(None)] * axis, slice(start, start + x.shape[axis])), x)
            start += x.shape[axis]
        return [y]


class FusedStep(Step):
    """A chain as one kernel. For shapes that the kernel does not serve, its nodes run one by one."""

    def __init__(self, chain: Chain, kernels: Mapping[ir.Node, Kernel]) -> None:
        self.node, self.writes = chain.nodes[-1], chain.nodes[-1].outputs[:1]
        self._kernel = FusedKernel(chain.result)
        self._sources = [term.source for term in self._kernel.leaves]
        self._apart = [NodeStep(node, kernels[node], on_host=False, literal=False) for node in chain.nodes]
        self._inner = {value for node in chain.nodes for value in node.outputs} - set(self.writes)
        reads = [value for step in self._apart for value in step.device_reads if value not in self._inner]
        self.device_reads = [*reads, *chain.products.values()]
        self.host_reads = [value for step in self._apart for value in step.host_reads]

    def run(self, values: Values) -> None:
        try:
            y = self._kernel([values.on_device(value) for value in self._sources])
        except Exception as error:
            raise located(operations.blamed(error), graphs.describe_node(self.node), [])  # noqa: B904
        if y is not None:
            values.put(self.writes[0], y)
            return
        for step in self._apart:
            step.run(values)
        for value in self._inner:
            values.drop(value)
