"""Runs a plugin's native code on a partition's values. This is common to compiled partitions and single kernels."""

import contextlib
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.errors import ProviderError, RefrtError, quoted
from refrt.model import graphs
from refrt.model.types import type_string
from refrt.ops.failures import located
from refrt.providers.context import RunContext
from refrt.providers.protocol import Destination, Partition, Program
from refrt.values import arrays
from refrt.values.dtypes import DType
from refrt.values.sequence import TensorSequence
from refrt_capi.abi import c, native, table
from refrt_capi.abi.native import Native
from refrt_capi.api import containers, values
from refrt_capi.api.allocators import HOST_POOL, Allocator, Pool
from refrt_capi.api.devices import DEFAULT_MEM_TYPE
from refrt_capi.api.kernel_calls import KernelContext, KernelInfo, SharedPrePackedWeightCache
from refrt_capi.api.kernels import KernelDef
from refrt_capi.api.values import AnyValue, Value
from refrt_capi.api.views import ModelView, Node
from refrt_capi.host.ep import Ep
from refrt_capi.host.memory import record_of

_UNPROFILED = contextlib.nullcontext()
_NO_PACKING = "session.disable_prepacking"

supervisors: list[Callable[["NativeProgram", KernelContext, Any], None]] = []
"""The last one gets each program, its context and its stream, and calls `compute` itself. Only checks add any."""


class Prepared:
    """What an `OrtEp` holds for one planned model. It outlives the programs, so it keeps none that is started."""

    def __init__(self, ep: Ep, model: ModelView) -> None:
        self.ep, self.model = ep, model
        self.releases = contextlib.ExitStack()
        self.programs: weakref.WeakKeyDictionary[NativeProgram, None] = weakref.WeakKeyDictionary()
        self.unstarted: list[NativeProgram] = []
        self._uploaded: weakref.WeakValueDictionary[ir.Value, Value] = weakref.WeakValueDictionary()

    def constant(self, value: ir.Value, on_host: bool) -> Value | None:
        """A constant where the plugin wants it. It is on the device once, for as long as a program keeps it."""
        if self.ep.constant_memory is None or on_host:
            return self.model.constant(value)
        uploaded = self._uploaded.get(value)
        if uploaded is None and (array := graphs.constant(value)) is not None:
            uploaded = self._uploaded[value] = self.ep.constant_memory.upload(array)
        return uploaded

    def start(self) -> None:
        """Once all partitions are compiled, finish their programs, in onnxruntime's order."""
        programs, self.unstarted = self.unstarted, []
        programs.sort(key=lambda program: not isinstance(program, KernelProgram))
        for stage in ("place_constants", "start", "pack"):
            for program in programs:
                try:
                    with self.ep.lock:
                        getattr(program, stage)()
                except RefrtError as error:
                    raise located(error, program.place)  # noqa: B904 (it sets the cause)

    def release_later(self, struct: Native, name: str, *arguments: object, keeping: object = None) -> None:
        """`keeping` is what the plugin may use until then."""
        self.releases.callback(lambda kept: struct.call(name, *arguments), keeping)

    def close(self) -> None:
        self.unstarted = []
        with self.ep.lock:
            self.releases.close()


class _Fed:
    """An input of the kernel context that comes with each run. `source` is its position among the partition's."""

    def __init__(self, position: int, source: int, value: ir.Value, on_host: bool) -> None:
        kind: Any = value.type
        self.is_feed = value.is_graph_input()
        self.position, self.source, self.type, self.on_host = position, source, kind, on_host
        self.dtype = containers.content_dtype(kind)
        self._is_sequence = isinstance(kind.elem_type if isinstance(kind, ir.OptionalType) else kind, ir.SequenceType)

    def takes_tensor(self, dtype: DType) -> bool:
        return self.type is None or (dtype == self.dtype and not self._is_sequence)

    def takes_sequence(self, tensors: TensorSequence) -> bool:
        return self._is_sequence and (not len(tensors) or tensors.dtype == self.dtype)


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
        prepared.unstarted.append(self)
        first, count = graphs.describe_node(partition.nodes[0]), len(partition.nodes)
        self.place = f"{quoted(ep.name)} on {first}" + (f" and {count - 1} more" if count > 1 else "")
        self.constants: list[AnyValue | None] = []
        self._operands = [(value, position in host_inputs) for position, value in enumerate(inputs)]
        index_of = {value: index for index, value in enumerate(partition.inputs)}
        self._fed = [
            _Fed(position, index_of[value], value, ep.memory is None or position in host_inputs)
            for position, value in enumerate(inputs)
            if value is not None and value in index_of
        ]
        self._wanted = [
            _wanted(value, HOST_POOL if position in host_outputs else ep.around.pool)
            for position, value in enumerate(outputs)
        ]
        self._kept = {value: outputs.index(value) for value in partition.outputs}
        if ep.memory is not None:
            self.host_inputs = frozenset(fed.source for fed in self._fed if fed.on_host)
            positions = self._kept.values()
            self.host_outputs = frozenset(index for index, position in enumerate(positions) if position in host_outputs)

    def place_constants(self) -> None:
        self.constants = [self.prepared.constant(v, on_host) if v else None for v, on_host in self._operands]

    @abstractmethod
    def start(self) -> None:
        """Have the plugin make what it computes with."""

    def pack(self) -> None:
        """Let it lay its constants out anew."""
        return

    @abstractmethod
    def compute(self, context: KernelContext) -> None: ...

    def run(
        self, inputs: Sequence[arrays.Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Sequence[arrays.Value]:
        try:
            arguments: list[AnyValue | None] = list(self.constants)
            for fed in self._fed:
                arguments[fed.position] = self._argument(inputs[fed.source], fed)
            call = KernelContext(arguments, self._wanted, record_of(context.stream), self.ep.around)
            if context.recording is not None:
                context.recording.kept.append(call)
            profiler = self.ep.profilers.get(context)
            with self.ep.lock, profiler.event(*self._event()) if profiler else _UNPROFILED:
                self.ep.check_open()
                if supervisors:
                    supervisors[-1](self, call, context.stream)
                else:
                    self.compute(call)
            return [_result(call, position, value) for value, position in self._kept.items()]
        except RefrtError as error:
            raise located(error, self.place, inputs)  # noqa: B904 (it sets the cause)

    def _event(self) -> tuple[str, dict[str, str]]:
        """The name and the details that onnxruntime gives a node's event."""
        first = self.partition.nodes[0]
        return f"{graphs.node_name(first)}_kernel_time", {"op_name": first.op_type, "provider": self.ep.name}

    def _argument(self, given: arrays.Value, fed: _Fed) -> AnyValue:
        """Native code trusts the types that it was shown, so a value of another must not reach it."""
        if isinstance(given, np.ndarray | np.generic | Value) and fed.takes_tensor(given.dtype):
            if isinstance(given, Value):
                return given
            if fed.on_host or self.ep.memory is None:
                return values.from_array(np.asarray(given), borrowed=fed.is_feed)
            return self.ep.memory.upload(np.asarray(given))  # The kernel reads one value both here and there.
        if given is None and isinstance(fed.type, ir.OptionalType):
            return containers.EmptyOptional()
        if isinstance(given, TensorSequence) and fed.dtype is not None and fed.takes_sequence(given):
            return containers.SequenceValue(given, values.tensor_type(fed.dtype))
        declared = "a tensor" if fed.type is None else type_string(fed.type)
        raise ProviderError(f"it was prepared for {declared}, but got {arrays.describe(given)}.")


def _wanted(value: ir.Value, pool: Pool) -> tuple[DType, Pool] | None:
    dtype = graphs.dtype_of(value)
    return (dtype, pool) if value.name and dtype is not None else None


def _result(call: KernelContext, position: int, value: ir.Value) -> arrays.Value:
    if position not in call.outputs:
        raise ProviderError(f"the plugin reported success, but did not produce {quoted(value.name)}.")
    result = call.outputs[position]
    return result if result.content is None else values.to_array(result)


class _PackedWeight(containers.EmptyOptional):
    """What is left of a weight that its kernel has packed: as in onnxruntime, a value with nothing in it."""


class KernelProgram(NativeProgram):
    """One node, run by a kernel from the plugin's registry."""

    def __init__(self, prepared: Prepared, partition: Partition, node: Node, kernel: KernelDef) -> None:
        host_inputs, host_outputs = (
            [position for position, mem_type in memory.items() if mem_type != DEFAULT_MEM_TYPE]
            for memory in (kernel.definition.input_memory, kernel.definition.output_memory)
        )
        super().__init__(prepared, partition, node.node.inputs, node.node.outputs, host_inputs, host_outputs)
        self._definition, self._info = kernel, KernelInfo(node, {}, self.ep.around)
        self._caches = contextlib.ExitStack()
        memory = self.ep.constant_memory
        self._allocator = Allocator(memory.pool if memory else HOST_POOL)

    def start(self) -> None:
        self._info.constants.update((at, value) for at, value in enumerate(self.constants) if isinstance(value, Value))
        made, creator, definition = c.addresses(1), table.CALLBACKS["OrtKernelCreateFunc"], self._definition
        native.call("OrtKernelCreateFunc", creator, definition.create, definition.state, self._info, made)
        self._kernel = Native("OrtKernelImpl", made[0])
        self.prepared.releases.push(self._caches)
        self.prepared.release_later(self._kernel, "Release", keeping=(self._info, self._allocator))

    def pack(self) -> None:
        if self._kernel.has("PrePackWeight") and self.ep.around.config.get(_NO_PACKING) != "1":
            for position, weight in list(self._info.constants.items()):
                if self._packs(position, weight):
                    self.constants[position] = _PackedWeight()
                    del self._info.constants[position]

    def _packs(self, position: int, weight: Value) -> bool:
        """In host memory, the kernel may hand the packed weight to the host to keep."""
        cache = SharedPrePackedWeightCache(self._allocator.pool)
        self._caches.callback(cache.clear)
        offered = cache if cache.pool.info.device.on_host else None
        packed = bool(self._kernel.get("PrePackWeight", weight, position, self._allocator, offered))
        if cache.addresses:
            if not packed:
                raise ProviderError("the plugin's PrePackWeight stored a packed weight, but says that it packed none.")
            sizes = c.ffi.new("size_t[]", cache.sizes)
            self._kernel.call("SetSharedPrePackedWeight", c.addresses(cache.addresses), sizes, len(sizes), position)
        return packed

    def compute(self, context: KernelContext) -> None:
        self._kernel.call("Compute", context)
