"""A context, which holds the providers, and the graphs that are built for it. Each refers to the other."""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from refrt import _forks
from refrt.errors import InvalidInputError, UnsupportedError, quoted
from refrt.model import write
from refrt.model.owned import OwnedModel
from refrt.serving.slots import require_count
from refrt.session.devices import check_providers
from refrt.session.options import Options
from refrt.session.session import InferenceSession
from refrt.values.arrays import Array
from refrt.webnn.arguments import one_of
from refrt.webnn.capabilities import Capabilities, Support, open_providers, probe
from refrt.webnn.descriptors import Data, DescriptorLike, ShapeOrDescriptor, describe, fill
from refrt.webnn.ports import Descriptors, Inputs, Outputs, Ports, check_names
from refrt.webnn.program import Program
from refrt.webnn.resources import Resource, require_open
from refrt.webnn.tensor import MLTensor, content_of, own_tensor, replace_content


class MLContext(Resource):
    """The hardware on which graphs run. `ML().create_context` makes one.

    Closing it closes its graphs, tensors and programs.
    """

    _kind = "context"

    def __init__(self, options: Options, power_preference: str, device_type: str | None) -> None:
        super().__init__()
        self.power_preference = power_preference
        self.device_type = device_type
        chosen = tuple(options.provider_list())
        self._options = dataclasses.replace(options, providers=chosen)
        with open_providers(self._options) as providers:
            check_providers(options.device, providers)
            self.providers = tuple(provider.name for provider in providers)
            self.accelerated = any(provider.accelerator for provider in providers)
            if device_type == "npu" and not any(p.accelerator and not p.name.startswith("cuda") for p in providers):
                raise UnsupportedError(
                    'an NPU needs a plugin.\nAdd providers=["plugin:PATH"], or leave device_type out.'
                )
        self.device = "+".join(name + (f"{sorted(own.items())}" if own else "") for name, own in chosen)
        """Names the hardware in a `ProgramKey`: the providers, with their options."""

    def compute(self, graph: "MLGraph", inputs: Inputs) -> Outputs:
        """The outputs by name, from the inputs by name. One bare array in gives one bare array out."""
        return self._own(graph)._compute(inputs)

    async def compute_async(self, graph: "MLGraph", inputs: Inputs) -> Outputs:
        """`compute`, for asyncio."""
        return await asyncio.to_thread(self.compute, graph, inputs)

    def create_tensor(
        self,
        shape: ShapeOrDescriptor,
        data_type: DTypeLike | None = None,
        *,
        readable: bool = False,
        writable: bool = False,
    ) -> MLTensor:
        """Zeros, float32 by default. The flags allow `read_tensor` and `write_tensor`; `dispatch` needs neither.

        As in the spec, a descriptor that is a dict may hold the flags too.
        """
        if isinstance(shape, Mapping):
            fields = dict(shape)
            readable, writable = fields.pop("readable", readable), fields.pop("writable", writable)
            shape = fields
        descriptor = describe(shape, data_type)
        return MLTensor(self, np.zeros(descriptor.shape, descriptor.data_type), readable=readable, writable=writable)

    def create_constant_tensor(self, descriptor: DescriptorLike, data: Data) -> MLTensor:
        """Weights that the `constant` of any number of builders can share."""
        return MLTensor(self, fill("the data", data, describe(descriptor, None)), constant=True)

    def write_tensor(self, tensor: MLTensor, data: Data) -> None:
        """Copy in an array of the tensor's type, with its shape or flat, or its raw bytes."""
        if not own_tensor(self, "the tensor", tensor).writable:
            raise InvalidInputError("the tensor is not writable.\nCreate it with writable=True.")
        replace_content(tensor, fill("the data", data, tensor.descriptor))

    def read_tensor(self, tensor: MLTensor, out: Array | None = None) -> Array:
        """A copy of the content, in `out` if that is given."""
        if not own_tensor(self, "the tensor", tensor).readable:
            raise InvalidInputError("the tensor is not readable.\nCreate it with readable=True.")
        content = content_of(tensor)
        if out is None:
            return content.copy()
        usable = isinstance(out, np.ndarray) and out.flags.writeable and out.dtype == content.dtype
        if not usable or out.shape not in (content.shape, (content.size,)):
            raise InvalidInputError(f"out must be a writable array of {tensor.descriptor}, in that shape or flat.")
        out[...] = content.reshape(out.shape)
        return out

    def dispatch(self, graph: "MLGraph", inputs: Mapping[str, MLTensor], outputs: Mapping[str, MLTensor]) -> None:
        """Compute the tensors in `outputs` from those in `inputs`. They hold their results when this returns."""
        self._own(graph)
        self._check_tensors("input", inputs, graph.inputs)
        self._check_tensors("output", outputs, graph.outputs)
        tensors = [*inputs.values(), *outputs.values()]
        if len(set(tensors)) < len(tensors):
            raise InvalidInputError("one tensor is bound twice.\nGive each input and each output a tensor of its own.")
        results = graph._compute({name: content_of(tensor) for name, tensor in inputs.items()})
        for name, tensor in outputs.items():
            replace_content(tensor, results[name])

    def _check_tensors(self, kind: str, tensors: Mapping[str, MLTensor], wanted: Descriptors) -> None:
        if not isinstance(tensors, Mapping):
            raise InvalidInputError(f"the {kind}s are a dict from names to tensors, not {type(tensors).__name__}.")
        check_names(kind, tensors, wanted)
        for name, tensor in tensors.items():
            what = f"{kind} {quoted(name)}"
            if own_tensor(self, what, tensor).constant:
                raise InvalidInputError(f"{what} is a constant tensor.\nPass that to a builder's constant() instead.")
            if tensor.descriptor != wanted[name]:
                raise InvalidInputError(f"{what} is {tensor.descriptor}, but the graph has {wanted[name]}.")

    def _own(self, graph: "MLGraph") -> "MLGraph":
        self._require_open()
        if require_graph("the graph", graph).context is not self:
            raise InvalidInputError("the graph belongs to another context.\nRun it on the one that it was built for.")
        require_open(graph)
        return graph

    @_forks.cached_property
    def _support(self) -> Support:
        return probe(self._options)

    def op_support_limits(self) -> dict[str, Any]:
        """The spec's dictionary, in snake_case: for each operator and operand, `data_types` and `rank_range`."""
        self._require_open()
        return self._support.limits()

    def backend_operators(self, provider: str | None = None) -> tuple[str, ...]:
        """The operators that this context runs, or that one of its `providers` runs wholly by itself."""
        self._require_open()
        if provider is not None:
            one_of("provider", provider, self.providers)
        return self._support.operators(provider)

    def capabilities(self) -> Capabilities:
        """What this context supports."""
        return Capabilities(
            context_contract="accelerated" if self.device_type is None else "device_type",
            accelerated=self.accelerated,
            providers=self.providers,
            preferred_input_layout=self._support.preferred_layout,
            has_op_support_limits=bool(self.backend_operators()),
            has_tensor_io=self._support.tensor_io,
            operators=self.backend_operators(),
            operators_by_provider={name: self.backend_operators(name) for name in self.providers},
        )

    def __repr__(self) -> str:
        return f"MLContext(providers={list(self.providers)})"


class MLGraph(Resource):
    """A finished graph, which a builder's `build` makes. Run it with its context, or compile it into another form."""

    _kind = "graph"

    def __init__(self, context: MLContext, model: ir.Model, ports: Ports, compile: bool) -> None:
        self.context = context
        self._ports = ports
        self._owned: OwnedModel | None = OwnedModel(model)
        self._session: InferenceSession | None = None
        self._unused_session: InferenceSession | None = None
        """Compiled by `build`. It goes to whichever form of running asks first."""
        super().__init__(context)
        if compile:
            with self._lock:
                self._unused_session = self.compile_session()

    @property
    def inputs(self) -> Descriptors:
        """The shape and data type of each input, by name."""
        return MappingProxyType(self._ports.inputs)

    @property
    def outputs(self) -> Descriptors:
        """The shape and data type of each output, by name."""
        return MappingProxyType(self._ports.outputs)

    @_forks.cached_property
    def digest(self) -> str:
        """SHA-256 of the structure, the names and the weights. Graphs that are built alike have the same one."""
        with self._open_model() as model:
            message, weights = write.hold_weights(model)
        digest = hashlib.sha256(json.dumps(list(self.outputs)).encode())
        digest.update(message.graph.SerializeToString(deterministic=True))
        for tensor in weights:
            digest.update(tensor.tobytes())
        return digest.hexdigest()

    def to_onnx(self) -> onnx.ModelProto:
        """The graph as a standard ONNX model."""
        with self._open_model() as model:
            return write.to_proto(model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph as standard ONNX."""
        with self._open_model() as model:
            write.save_model(model, path)

    def compile_session(self) -> InferenceSession:
        """An ordinary session on the context's providers. It is the caller's, and outlives the graph."""
        with self._open_model() as model:
            with self._lock:
                session, self._unused_session = self._unused_session, None
            return InferenceSession(model, self.context._options) if session is None else session

    def compile_prepared(self) -> "PreparedExecution":
        """The graph together with a tensor for each input and output, to dispatch again and again."""
        return PreparedExecution(self)

    def compile_program(self, pool_size: int = 1) -> "Program":
        """A program that computes up to `pool_size` runs at a time. It outlives the graph, but not the context."""
        require_count("pool_size", pool_size)
        return Program(self.compile_session(), self._ports, pool_size, self.context)

    @contextlib.contextmanager
    def _open_model(self) -> Iterator[ir.Model]:
        """Within the block the model keeps its weights, even if another thread closes the graph."""
        owned = self._owned
        self._require_open()
        assert owned is not None
        yield owned.model

    def _compiled(self) -> InferenceSession:
        with self._lock:
            self._require_open()
            if self._session is None:
                self._session = self.compile_session()
            return self._session

    def _compute(self, inputs: Inputs) -> Outputs:
        return self._ports.results(inputs, self._compiled().run(self._ports.feeds(inputs)))

    def _release(self) -> None:
        sessions = self._session, self._unused_session
        self._session = self._unused_session = self._owned = None
        for session in sessions:
            if session is not None:
                session.close()

    def __repr__(self) -> str:
        inputs, outputs = ({name: str(d) for name, d in side.items()} for side in (self.inputs, self.outputs))
        return f"MLGraph({inputs} -> {outputs})"


def require_graph(what: str, graph: object) -> MLGraph:
    if not isinstance(graph, MLGraph):
        raise InvalidInputError(f"{what} is {type(graph).__name__}, but must be the MLGraph from a builder's build().")
    return graph


def program_for_cache(graph: MLGraph, pool_size: int) -> tuple[Program, int]:
    """A program that outlives its context too, and the size of its constants."""
    with graph._open_model() as model:
        constants = [value.const_value for value in model.graph.initializers.values()]
    size = sum(tensor.nbytes for tensor in constants if tensor is not None)
    return Program(graph.compile_session(), graph._ports, pool_size, None), size


class PreparedExecution(Resource):
    """A compiled graph with a tensor for each input and output. An input keeps its value until it is written again."""

    _kind = "prepared execution"

    def __init__(self, graph: MLGraph) -> None:
        graph._compiled()
        self._graph, self._ports = graph, graph._ports
        create = graph.context.create_tensor
        self.inputs: Mapping[str, MLTensor] = {n: create(d, writable=True) for n, d in graph.inputs.items()}
        self.outputs: Mapping[str, MLTensor] = {n: create(d, readable=True) for n, d in graph.outputs.items()}
        super().__init__(graph)

    def dispatch(self) -> None:
        """Compute `outputs` from what `inputs` hold."""
        with self._lock:
            self._require_open()
            self._graph.context.dispatch(self._graph, self.inputs, self.outputs)

    def run(self, inputs: Inputs) -> Outputs:
        """Write all inputs, dispatch and read all outputs, as one step that no other thread's run can enter."""
        context, ports = self._graph.context, self._ports
        with self._lock:
            self._require_open()
            feeds = ports.feeds(inputs)
            arrays = {name: fill(f"input {quoted(name)}", data, ports.inputs[name]) for name, data in feeds.items()}
            for name, array in arrays.items():
                replace_content(self.inputs[name], array)
            self.dispatch()
            return ports.results(inputs, {name: context.read_tensor(tensor) for name, tensor in self.outputs.items()})

    def _release(self) -> None:
        for tensor in (*self.inputs.values(), *self.outputs.values()):
            tensor.close()
