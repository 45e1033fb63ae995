"""A built graph, and the three forms in which it runs: a session, a prepared execution and a program."""

import asyncio
import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Self

import onnx
import onnx_ir as ir

from refrt import _forks
from refrt.errors import InvalidInputError, quoted
from refrt.model import write
from refrt.model.owned import OwnedModel
from refrt.serving.runner import Runner
from refrt.serving.slots import require_count
from refrt.session.session import InferenceSession
from refrt.webnn.descriptors import fill
from refrt.webnn.ports import Descriptors, Inputs, Outputs, Ports
from refrt.webnn.resources import Resource
from refrt.webnn.tensor import MLTensor

if TYPE_CHECKING:
    from refrt.webnn.context import MLContext


class MLGraph(Resource):
    """Made by a builder's `build`."""

    _kind = "graph"

    def __init__(self, context: "MLContext", model: ir.Model, ports: Ports) -> None:
        self.context = context
        self._ports = ports
        self._owned: OwnedModel | None = OwnedModel(model)
        self._session: InferenceSession | None = None
        self._unused_session: InferenceSession | None = None
        """Compiled by `build`. It goes to whichever form of running asks first."""
        super().__init__(context)

    @property
    def inputs(self) -> Descriptors:
        return MappingProxyType(self._ports.inputs)

    @property
    def outputs(self) -> Descriptors:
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
        return PreparedExecution(self)

    def compile_program(self, pool_size: int = 1) -> "Program":
        """It outlives the graph, and closes with the context."""
        return Program(self, pool_size, self.context)

    @contextlib.contextmanager
    def _open_model(self) -> Iterator[ir.Model]:
        """Within the block the model keeps its weights, even if another thread closes the graph."""
        owned = self._owned
        self._require_open()
        assert owned is not None
        yield owned.model

    def _compile_ahead(self) -> None:
        with self._lock:
            self._unused_session = self.compile_session()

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


class PreparedExecution(Resource):
    """A compiled graph with a tensor for each input and output. An input keeps its value until it is written again."""

    _kind = "prepared execution"

    def __init__(self, graph: MLGraph) -> None:
        graph._compiled()
        self._graph = graph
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
        context, ports = self._graph.context, self._graph._ports
        with self._lock:
            self._require_open()
            feeds = ports.feeds(inputs)
            arrays = {name: fill(f"input {quoted(name)}", data, ports.inputs[name]) for name, data in feeds.items()}
            for name, array in arrays.items():
                self.inputs[name]._replace(array)
            self.dispatch()
            return ports.results(inputs, {name: context.read_tensor(tensor) for name, tensor in self.outputs.items()})

    def _release(self) -> None:
        for tensor in (*self.inputs.values(), *self.outputs.values()):
            tensor.close()


class Program(Resource):
    """A compiled graph behind a pool of slots, with the queue of a `refrt.serving.Runner`."""

    _kind = "program"

    def __init__(self, graph: MLGraph, pool_size: int, owner: Resource | None) -> None:
        require_count("pool_size", pool_size)
        self._ports = graph._ports
        self._runner = Runner(graph.compile_session(), pool_size)
        super().__init__(owner)

    @property
    def pool_size(self) -> int:
        return self._runner.pool_size

    @property
    def peak_concurrency(self) -> int:
        return self._runner.peak_concurrency

    def run(self, inputs: Inputs) -> Outputs:
        self._require_open()
        return self._ports.results(inputs, self._runner.run(self._ports.feeds(inputs)))

    async def run_async(self, inputs: Inputs) -> Outputs:
        self._require_open()
        return self._ports.results(inputs, await self._runner.run_async(self._ports.feeds(inputs)))

    async def close_async(self) -> None:
        await asyncio.to_thread(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close_async()

    def _release(self) -> None:
        self._runner.close()
