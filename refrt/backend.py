"""refrt behind the standard `onnx.backend` interface. The module itself serves as a backend, as does `Backend`.

    outputs = refrt.backend.prepare(model).run([x])

Keyword arguments are those of `refrt.load`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from refrt.errors import InvalidInputError, ProviderError, RefrtError, UnsupportedError, listed, quoted
from refrt.model.source import ModelLike
from refrt.model.structure import canonical_domain
from refrt.model.tensors import read_tensor
from refrt.ops.registry import LATEST_OPSETS
from refrt.session.builder import load
from refrt.session.devices import DevicePreference, find_gpu
from refrt.session.session import InferenceSession, runner_of
from refrt.values import dtypes
from refrt.values.tensor import Tensor

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_RUNNER_KEYWORDS = ("rtol", "atol")  # onnx's test runner passes its own settings on to `prepare`.


class BackendRep(base.BackendRep):
    """A prepared model. Its `session` is the `InferenceSession` that runs it."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in graph order, a dict by name, or one array. Index the result by position or by name."""
        results = self.session.run(_by_name(inputs, [meta.name for meta in self.session.inputs]), **kwargs)
        # A graph may list one value twice, and callers count on the positions.
        names = (
            list(results)
            if kwargs.get("outputs")
            else [n for n in runner_of(self.session).output_names if n in results]
        )
        return base.namedtupledict("Outputs", names)(*(results[name] for name in names))


class Backend(base.Backend):
    """refrt as an `onnx.backend.base.Backend`, for onnx's test runner and other tools that take one."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether "CPU", "CUDA" or "CUDA:N" can be used on this machine."""
        try:
            find_gpu(_preference(device))
        except RefrtError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: ModelLike, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether refrt has every operator of the model, and the device. An invalid model raises."""
        try:
            cls.prepare(model, device, **{"optimization": "none", **kwargs}).session.close()
        except (UnsupportedError, ProviderError):
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelLike, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Load a model. Keywords are those of `refrt.load`."""
        options = {name: value for name, value in kwargs.items() if name not in _RUNNER_KEYWORDS}
        preference = _preference(device)
        if preference == DevicePreference.CPU and options.get("providers") is not None:
            preference = DevicePreference.EXPLICIT  # "CPU" is the interface's default, so it says less than the list.
        return BackendRep(load(model, device=preference, **options))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node, at `opset_version` or else the newest. Omitted inputs may be left out, or given as None.

        `outputs_info` is the interface's hint of the results' types and shapes, for backends that cannot infer them.
        """
        if not isinstance(node, onnx.NodeProto):
            raise InvalidInputError(f"run_node takes an onnx.NodeProto, not a {type(node).__name__}.")
        names = [name for name in node.input if name]
        if isinstance(inputs, list | tuple) and len(inputs) == len(node.input):
            inputs = [value for name, value in zip(node.input, inputs, strict=True) if name]
        feeds = _by_name(inputs, names)
        domain = canonical_domain(node.domain)
        opset = kwargs.pop("opset_version", LATEST_OPSETS.get(domain, 1))
        if not isinstance(opset, int | np.integer) or not 0 < opset < 2**31:
            raise InvalidInputError(f"opset_version is a whole number from 1 on, not {quoted(opset)}.")
        opsets = {"": LATEST_OPSETS[""], domain: int(opset)}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_value_info(name, _type_of(value)) for name, value in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()])
        return cls.run_model(model, feeds, device, **kwargs)


def _preference(device: str) -> DevicePreference:
    if not isinstance(device, str) or not re.fullmatch(r"CPU(:0)?|CUDA(:[0-9]{1,6})?", device.upper()):
        raise UnsupportedError(f"there is no device {quoted(device)}.\nGive CPU, CUDA or CUDA:N.")
    return DevicePreference.parse(device.lower().removesuffix(":0"))


def _by_name(inputs: Any, names: Sequence[str]) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        values = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(values) != len(names):
            raise InvalidInputError(f"{len(values)} inputs were given, but {len(names)} are needed: {listed(names)}.")
        inputs = dict(zip(names, values, strict=True))
    return {name: read_tensor(x) if isinstance(x, onnx.TensorProto) else x for name, x in inputs.items()}


def _type_of(value: Any) -> onnx.TypeProto:
    """A list of arrays is a sequence. What holds nothing to tell its type by is taken to hold floats."""
    if value is None:
        return helper.make_optional_type_proto(_type_of(np.float32(0)))
    if isinstance(value, list) and all(isinstance(item, np.ndarray | Mapping) for item in value):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else np.float32(0)))
    if isinstance(value, Mapping):
        key, item = next(iter(value.items()), (0, 0.0))
        item_type = _type_of(np.float32(item) if type(item) is float else item)
        return helper.make_map_type_proto(_type_of(key).tensor_type.elem_type, item_type)
    dtype = (np.asarray(value) if isinstance(value, np.ndarray | bytes) else Tensor(value)).dtype
    return helper.make_tensor_type_proto(dtypes.to_code(dtypes.STRING if dtype.kind in "UST" else dtype), None)


is_compatible = Backend.is_compatible
"""Whether refrt has every operator of the model, and the device."""
prepare = Backend.prepare
"""Load a model, and return a `BackendRep` that runs it."""
run_model = Backend.run_model
"""Load a model and run it once."""
run_node = Backend.run_node
"""Run one node, as `Backend.run_node` does."""
supports_device = Backend.supports_device
"""Whether "CPU", "CUDA" or "CUDA:N" can be used on this machine."""
