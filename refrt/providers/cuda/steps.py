"""The steps of a program: each reads some of a run's values, and adds its own."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
import onnx_ir as ir

from refrt.compiler.region import Region
from refrt.compiler.traces import UNUSUAL, Fallback
from refrt.model import graphs
from refrt.ops.failures import located
from refrt.ops.kernel import Kernel
from refrt.providers.cuda import operations, sides
from refrt.providers.cuda.kernels.writer import PACK_BYTES
from refrt.providers.cuda.regions import CompiledRegion, Compiler
from refrt.providers.cuda.scope import Scope
from refrt.providers.protocol import Destination
from refrt.values.arrays import Array, Value
from refrt.values.memory import corner


class Values:
    """Those of one run. Each is on the host, on the GPU or on both, and crosses over when it is first needed there."""

    def __init__(self, scope: Scope, host: dict[ir.Value, Array], device: dict[ir.Value, Any]) -> None:
        self.scope, self.host, self.device = scope, host, device
        self.destinations: dict[ir.Value, tuple[Destination, ir.Value | None]] = {}
        """For an output, the caller's buffer and the input that is already in it."""
        self.downloaded: ir.Value | None = None

    def offer(self, output: ir.Value, destination: Destination, inputs: Sequence[ir.Value]) -> None:
        self.destinations[output] = destination, None if destination.aliases is None else inputs[destination.aliases]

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
    host_reads: Sequence[ir.Value] = ()
    device_reads: Sequence[ir.Value] = ()
    other_reads: Sequence[ir.Value] = ()
    """Values that serve wherever they are."""
    writes: Sequence[ir.Value]

    @abstractmethod
    def run(self, values: Values) -> None: ...


class NodeStep(Step):
    """One node, by its function in `refrt.ops`, on CuPy or, for the arithmetic on shapes, on NumPy."""

    def __init__(self, node: ir.Node, kernel: Kernel, on_host: bool) -> None:
        self.node, self.writes = node, node.outputs
        self._operation = kernel if on_host else operations.bind(kernel)
        self._inputs = list(node.inputs)
        self._fetchers = [
            Values.on_host if on_host or kernel.operator.on_host(position) else Values.on_device
            for position in range(len(node.inputs))
        ]
        if sides.reads_shape_only(kernel):
            self._fetchers = [Values.anywhere]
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
            results = self._operation(*inputs)
        except Exception as error:
            raise located(operations.blamed(error), graphs.describe_node(self.node), inputs)  # noqa: B904
        for value, result in zip(self.writes, results, strict=True):
            values.put(value, result)


class RegionStep(Step):
    """Compiled nodes. Inputs that their kernels do not serve go to the CPU, which gives the result or the error."""

    def __init__(self, region: Region, compiler: Compiler) -> None:
        self._compiled, self.writes = CompiledRegion(region, compiler), region.outputs
        self._inputs = [(value, position in self._compiled.by_value) for position, value in enumerate(region.inputs)]
        self.host_reads = [value for value, on_host in self._inputs if on_host]
        self.device_reads = [value for value, on_host in self._inputs if not on_host]
        self._positions = {value: position for position, value in enumerate(region.inputs)}

    def run(self, values: Values) -> None:
        inputs = [values.on_host(v) if on_host else _aligned(values.on_device(v)) for v, on_host in self._inputs]
        launch, arrays = self._compiled.prepare(inputs, [self._destination(values, value) for value in self.writes])
        if isinstance(launch, Fallback):
            self._fall_back(values, launch)
            return
        results = []
        for position, (output, (shape, dtype)) in enumerate(zip(launch.trace.outputs, launch.outputs, strict=True)):
            if position in launch.contents:
                results.append(launch.contents[position].copy())
            elif output.offer is not None:
                results.append(corner(arrays[output.offer.position], shape))
            else:
                results.append(_new_result(values.scope, self.writes[position], shape, dtype))
                arrays.append(results[-1])
        addresses = [0 if type(x) is np.ndarray else x.data.ptr for x in arrays]
        if launch.trace.code.commands and not values.scope.launch(launch, addresses):
            self._fall_back(values, UNUSUAL)
            return
        for value, result in zip(self.writes, results, strict=True):
            values.put(value, result)

    def _destination(self, values: Values, output: ir.Value) -> Destination | None:
        """A buffer that holds an input of the partition serves only the region that reads this input."""
        destination, held = values.destinations.get(output, (None, None))
        if destination is None or held is None:
            return destination
        position = self._positions.get(held)
        return None if position is None else Destination(destination.buffer, position, destination.may_overwrite)

    def _fall_back(self, values: Values, fallback: Fallback) -> None:
        values.scope.falling_back(fallback.reason)
        region = self._compiled.region
        inputs = [values.host[value] if value in values.host else values.device[value].get() for value in region.inputs]
        for value, result in zip(self.writes, region.interpret(inputs, values.scope.context.check), strict=True):
            values.put(value, result)
        if not fallback.foreseen:  # The reference kernels found no fault in the inputs, so it is the compiler's.
            message = f"refrt's CUDA compiler failed on valid inputs, which ran on the CPU: {fallback.reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _new_result(scope: Scope, value: ir.Value, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    lent = None if scope.context.memory_for is None else scope.context.memory_for(value, shape, dtype)
    return cupy.empty(shape, dtype) if lent is None or lent.data.ptr % PACK_BYTES else lent


def _aligned(x: Any) -> Any:
    """Kernels read whole packs, and a caller's slice may start anywhere."""
    return x.copy() if x.data.ptr % PACK_BYTES else x
