"""The entry point, and the context that chooses providers and runs graphs on them."""

import asyncio
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refrt import _forks
from refrt.errors import InvalidInputError, UnsupportedError, quoted
from refrt.session.devices import check_providers
from refrt.session.options import Options, ProviderChoice
from refrt.values.arrays import Array
from refrt.webnn.arguments import one_of
from refrt.webnn.capabilities import Capabilities, Support, open_providers, probe
from refrt.webnn.descriptors import Data, DescriptorLike, ShapeOrDescriptor, describe, fill
from refrt.webnn.graph import MLGraph, require_graph
from refrt.webnn.ports import Descriptors, Inputs, Outputs, check_names
from refrt.webnn.resources import Resource
from refrt.webnn.tensor import MLTensor, own_tensor

_POWER_PREFERENCES = ("default", "high-performance", "low-power")
_DEVICE_TYPES = ("cpu", "gpu", "npu")


class ML:
    """What a browser offers as `navigator.ml`."""

    def create_context(
        self,
        *,
        accelerated: bool | None = None,
        power_preference: str = "default",
        device_type: str | None = None,
        providers: Sequence[ProviderChoice] | None = None,
        **options: Any,
    ) -> "MLContext":
        """Choose the hardware.

        Args:
            accelerated: False keeps to the CPU. True, the default, takes a GPU if one works.
            power_preference: "low-power" leaves the GPU alone, unless `device_type` or `providers` name it.
            device_type: The older contract, which insists: "cpu", "gpu", or "npu" with a plugin in `providers`.
            providers: refrt's providers, by name. They and `options` are as for `refrt.load`.
        """
        device = _device(accelerated, power_preference, device_type, providers is not None)
        if "device" in options:
            raise InvalidInputError("a context has no option device.\nUse device_type, accelerated or providers.")
        for name, own in (("powerPreference", "power_preference"), ("deviceType", "device_type")):
            if name in options:
                raise InvalidInputError(f"a context has no option {name}.\nOptions are in snake_case: write {own}.")
        chosen = Options.of({**options, "device": device, "providers": providers})
        return MLContext(chosen, power_preference, device_type)


def _device(accelerated: bool | None, power_preference: str, device_type: str | None, explicit: bool) -> str:
    one_of("power_preference", power_preference, _POWER_PREFERENCES)
    if not isinstance(accelerated, bool | None):
        raise InvalidInputError(f"accelerated is {quoted(accelerated)}, but must be True or False.")
    if device_type is None:
        return "cpu" if accelerated is False or (power_preference == "low-power" and not explicit) else "auto"
    one_of("device_type", device_type, _DEVICE_TYPES)
    if accelerated is False and device_type != "cpu":
        raise InvalidInputError(f"accelerated=False contradicts device_type={quoted(device_type)}.\nGive one of them.")
    return "auto" if device_type == "npu" else device_type


class MLContext(Resource):
    """Made by `ML().create_context`. Closing it closes its graphs, tensors and programs."""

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

    def compute(self, graph: MLGraph, inputs: Inputs) -> Outputs:
        """The outputs by name, from the inputs by name. One bare array in gives one bare array out."""
        return self._own(graph)._compute(inputs)

    async def compute_async(self, graph: MLGraph, inputs: Inputs) -> Outputs:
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
        tensor._replace(fill("the data", data, tensor.descriptor))

    def read_tensor(self, tensor: MLTensor, out: Array | None = None) -> Array:
        """A copy of the content, in `out` if that is given."""
        if not own_tensor(self, "the tensor", tensor).readable:
            raise InvalidInputError("the tensor is not readable.\nCreate it with readable=True.")
        content = tensor._content()
        if out is None:
            return content.copy()
        usable = isinstance(out, np.ndarray) and out.flags.writeable and out.dtype == content.dtype
        if not usable or out.shape not in (content.shape, (content.size,)):
            raise InvalidInputError(f"out must be a writable array of {tensor.descriptor}, in that shape or flat.")
        out[...] = content.reshape(out.shape)
        return out

    def dispatch(self, graph: MLGraph, inputs: Mapping[str, MLTensor], outputs: Mapping[str, MLTensor]) -> None:
        """Compute the tensors in `outputs` from those in `inputs`. They hold their results when this returns."""
        self._own(graph)
        self._check_tensors("input", inputs, graph.inputs)
        self._check_tensors("output", outputs, graph.outputs)
        tensors = [*inputs.values(), *outputs.values()]
        if len(set(tensors)) < len(tensors):
            raise InvalidInputError("one tensor is bound twice.\nGive each input and each output a tensor of its own.")
        results = graph._compute({name: tensor._content() for name, tensor in inputs.items()})
        for name, tensor in outputs.items():
            tensor._replace(results[name])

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

    def _own(self, graph: MLGraph) -> MLGraph:
        self._require_open()
        if require_graph("the graph", graph).context is not self:
            raise InvalidInputError("the graph belongs to another context.\nRun it on the one that it was built for.")
        graph._require_open()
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


def _context_for(preference: str | None, options: Mapping[str, Any]) -> MLContext:
    if preference is None:
        return ML().create_context(**options)
    one_of("the preference", preference, (*_POWER_PREFERENCES, *_DEVICE_TYPES))
    keyword = "device_type" if preference in _DEVICE_TYPES else "power_preference"
    return ML().create_context(**{**options, keyword: preference})


def probe_capabilities(preference: str | None = None, **options: Any) -> Capabilities:
    """What a context offers for a power preference or a device type, and any other options of `create_context`."""
    with _context_for(preference, options) as context:
        return context.capabilities()


def backend_operators(preference: str | None = None, **options: Any) -> tuple[str, ...]:
    """The names of the builder's operators that such a context runs."""
    return probe_capabilities(preference, **options).operators
