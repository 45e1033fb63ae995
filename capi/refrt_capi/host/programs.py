"""Runs a plugin's native code on a partition's values. This is common to compiled partitions and single kernels."""

import contextlib
import weakref
from abc import abstractmethod
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from refrt.errors import ProviderError, RefrtError, quoted
from refrt.model import graphs
from refrt.ops.failures import located
from refrt.providers.context import RunContext
from refrt.providers.protocol import Destination, Partition, Program
from refrt.values import arrays, dtypes
from refrt_capi.abi import c, native, table
from refrt_capi.abi.native import Native
from refrt_capi.api import values
from refrt_capi.api.allocators import HOST_POOL
from refrt_capi.api.graphs import ModelView, Node
from refrt_capi.api.kernel_calls import KernelContext, KernelInfo
from refrt_capi.api.kernels import DEFAULT_MEM_TYPE, KernelDef
from refrt_capi.api.values import Value
from refrt_capi.host.ep import Ep
from refrt_capi.host.memory import record_of


class Prepared:
    """What an `OrtEp` holds for one planned model. It outlives the programs, so it must not refer to them."""

    def __init__(self, ep: Ep, model: ModelView) -> None:
        self.ep, self.model = ep, model
        self.releases = contextlib.ExitStack()
        self.programs: weakref.WeakKeyDictionary[NativeProgram, None] = weakref.WeakKeyDictionary()
        self._uploaded: dict[ir.Value, Value] = {}

    def constant(self, value: ir.Value, on_host: bool) -> Value | None:
        """A constant where the plugin wants it. Each goes to the device once."""
        if self.ep.memory is None or on_host:
            return self.model.constant(value)
        if value not in self._uploaded and (array := graphs.constant(value)) is not None:
            self._uploaded[value] = self.ep.memory.upload(array)
        return self._uploaded.get(value)

    def release_later(self, struct: Native, name: str, *arguments: object, keeping: object = None) -> None:
        """`keeping` is what the plugin may use until then."""
        self.releases.callback(lambda kept: struct.call(name, *arguments), keeping)

    def close(self) -> None:
        with self.ep.lock:
            self.releases.close()


class NativeProgram(Program):
    def __init__(
        self,
        prepared: Prepared,
        partition: Partition,
        inputs: Sequence[ir.Value | None],
        outputs: Sequence[ir.Value],
        host_inputs: Collection[int] = (),
        host_outputs: Collection[int] = (),
    ) -> None:
        """`inputs` and `outputs` are those of the kernel context. The last two give positions among them."""
        ep = self.ep = prepared.ep
        self.prepared, self.partition = prepared, partition
        prepared.programs[self] = None
        first, count = graphs.describe_node(partition.nodes[0]), len(partition.nodes)
        self.place = f"{quoted(ep.name)} on {first}" + (f" and {count - 1} more" if count > 1 else "")
        position = {value: index for index, value in enumerate(partition.inputs)}
        self.constants = [
            prepared.constant(value, slot in host_inputs) if value else None for slot, value in enumerate(inputs)
        ]
        self._fed = [
            (slot, position[value], graphs.dtype_of(value), ep.memory is None or slot in host_inputs)
            for slot, value in enumerate(inputs)
            if value in position
        ]
        self._wanted = [
            (dtype, HOST_POOL if slot in host_outputs else ep.around.pool) if value.name and dtype is not None else None
            for slot, (value, dtype) in enumerate(zip(outputs, map(graphs.dtype_of, outputs), strict=True))
        ]
        self._kept = [outputs.index(value) for value in partition.outputs]
        if ep.memory is not None:
            self.host_inputs = frozenset(index for _, index, _, on_host in self._fed if on_host)
            self.host_outputs = frozenset(index for index, slot in enumerate(self._kept) if slot in host_outputs)

    @abstractmethod
    def compute(self, context: KernelContext) -> None: ...

    def run(
        self, inputs: Sequence[arrays.Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Sequence[arrays.Value]:
        try:
            arguments = self.constants.copy()
            for slot, index, dtype, on_host in self._fed:
                arguments[slot] = self._argument(inputs[index], dtype, on_host)
            call = KernelContext(arguments, self._wanted, record_of(context.stream), self.ep.around)
            with self.ep.lock:
                self.ep.check_open()
                self.compute(call)
            return [
                self._result(call, slot, value) for slot, value in zip(self._kept, self.partition.outputs, strict=True)
            ]
        except RefrtError as error:
            raise located(error, self.place, inputs)  # noqa: B904 (it sets the cause)

    def _argument(self, given: arrays.Value, dtype: dtypes.DType | None, on_host: bool) -> Value:
        """Native code trusts the types that it was shown, so a value of another must not reach it."""
        if not isinstance(given, np.ndarray | np.generic | Value) or (dtype is not None and given.dtype != dtype):
            declared = "a tensor" if dtype is None else dtypes.display_name(dtype)
            raise ProviderError(f"it was prepared for {declared}, but got {arrays.describe(given)}.")
        if isinstance(given, Value):
            return given
        if on_host or self.ep.memory is None:
            return values.from_array(np.asarray(given))
        return self.ep.memory.upload(np.asarray(given))  # The kernel reads one value both here and there.

    def _result(self, call: KernelContext, slot: int, value: ir.Value) -> arrays.Value:
        if slot not in call.outputs:
            raise ProviderError(f"the plugin reported success, but did not produce {quoted(value.name)}.")
        result = call.outputs[slot]
        return result if result.content is None else values.to_array(result)


class KernelProgram(NativeProgram):
    """One node, run by a kernel from the plugin's registry."""

    def __init__(self, prepared: Prepared, partition: Partition, node: Node, kernel: KernelDef) -> None:
        host_inputs, host_outputs = (
            [position for position, mem_type in memory.items() if mem_type != DEFAULT_MEM_TYPE]
            for memory in (kernel.definition.input_memory, kernel.definition.output_memory)
        )
        super().__init__(prepared, partition, node.node.inputs, node.node.outputs, host_inputs, host_outputs)
        info = KernelInfo(node, {slot: value for slot, value in enumerate(self.constants) if value}, self.ep.around)
        made, creator = c.addresses(1), table.CALLBACKS["OrtKernelCreateFunc"]
        try:
            native.call("OrtKernelCreateFunc", creator, kernel.create, kernel.state, info, made)
            self._kernel = Native("OrtKernelImpl", made[0])
        except RefrtError as error:
            raise located(error, self.place)  # noqa: B904 (it sets the cause)
        prepared.release_later(self._kernel, "Release", keeping=info)

    def compute(self, context: KernelContext) -> None:
        self._kernel.call("Compute", context)
