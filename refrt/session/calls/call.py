"""One run's feeds and bindings, checked and matched to a plan, and the way back from that plan's results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refrt.errors import InvalidInputError, quoted
from refrt.providers.protocol import Provider
from refrt.session.calls.binding import DeviceIoBinding, commit, overlap
from refrt.session.calls.feeds import Symbols, hand_over
from refrt.session.planning.cache import PlanCache
from refrt.session.planning.destinations import Layout
from refrt.values.arrays import Value, read_only
from refrt.values.device import HOST
from refrt.values.memory import byte_size, has_views
from refrt.values.sequence import TensorSequence
from refrt.values.tensor import Tensor


class Call:
    def __init__(
        self,
        plans: PlanCache,
        feeds: Mapping[str, Any],
        names: Sequence[str],
        bindings: Sequence[DeviceIoBinding] = (),
        as_tensors: bool = False,
    ) -> None:
        """`names` are the values to return, and those that `bindings` receive are left out of them."""
        self._plans, self._as_tensors = plans, as_tensors
        self.bound_inputs, self.bound_outputs = _by_name(bindings, feeds)
        self.names = tuple(name for name in names if name not in self.bound_outputs)
        plans.interface.check_names([*feeds, *self.bound_inputs])
        overridden = plans.interface.defaulted.intersection([*feeds, *self.bound_inputs])
        self.planned = plans.get((*self.names, *self.bound_outputs), overridden)
        self._device_inputs: dict[str, Provider] = {}
        self._device_outputs = self._place_outputs()
        symbols: Symbols | None = None if plans.resources.options.independent_dimensions else {}
        self.inputs = [self._admit(name, feeds.get(name), symbols) for name in self.planned.input_names]
        self.executor, self._bound = self.planned.executor, None
        if bindings or self._device_inputs or self._device_outputs:
            targets = tuple((name, binding.input) for name, binding in self.bound_outputs.items())
            layout = Layout(tuple(self._device_inputs.items()), tuple(self._device_outputs.items()), targets)
            self._bound = plans.bound(self.planned, layout)
            self.executor = self._bound.executor
            self.inputs += [self._destination(binding) for binding in self.bound_outputs.values()]

    def _admit(self, name: str, feed: Any, symbols: Symbols | None) -> Value:
        checker = self._plans.interface.checkers[name]
        if name in self.bound_inputs:
            tensor, provider = self.bound_inputs[name].tensor, self._provider_of(self.bound_inputs[name])
        elif not isinstance(feed, np.ndarray) and (isinstance(feed, Tensor) or hasattr(feed, "__dlpack__")):
            tensor = checker.as_tensor(feed)
            provider = self._plans.provider_on(tensor.device)
            if provider is None or not checker.takes_unchanged(tensor.dtype):
                return checker.admit(tensor.numpy(), symbols)
        else:
            return checker.admit(feed, symbols)
        checker.check_resident(tensor, symbols)
        if provider is None:
            return read_only(tensor.data)
        self._device_inputs[name] = provider
        return tensor.data

    def _provider_of(self, binding: DeviceIoBinding) -> Provider | None:
        provider = self._plans.provider_on(binding.device)
        if provider is None and binding.device != HOST.device:
            raise InvalidInputError(
                f"the binding of {quoted(binding.input or binding.output)} is on {binding.device}, where no provider "
                "of this session runs.\nBind a buffer on the host, or load the model for that device."
            )
        return provider

    def _place_outputs(self) -> dict[str, Provider]:
        if self.bound_outputs and (
            inner := [v.name for v in self.planned.inner_values if v.name in self.bound_outputs]
        ):
            raise InvalidInputError(f"{quoted(inner[0])} lies within a body, so it cannot be bound.\nFetch it instead.")
        places = {name: self._plans.producer(self.planned, name) for name in self.names} if self._as_tensors else {}
        places |= {name: self._provider_of(binding) for name, binding in self.bound_outputs.items()}
        return {name: provider for name, provider in places.items() if provider is not None}

    def _destination(self, binding: DeviceIoBinding) -> Any:
        """The binding's buffer, unless writing to it during the run could change an input."""
        if not has_views(binding._buffer):
            return None
        if binding.input is None and any(overlap(binding._buffer, value) for value in self.inputs):
            return None
        return binding._buffer

    def finish(self, results: Sequence[Value], fetched: Mapping[str, list[Value]]) -> dict[str, Any]:
        """Fill the bindings, and return the other values as the caller's own."""
        values = dict(zip(self.planned.output_names, results, strict=True))
        for inner in self.planned.inner_values:
            found = fetched.get(inner.name, [])
            values[inner.name] = TensorSequence(found) if inner.repeated else next(reversed(found), None)
        wanted = [values[name] for name in self.names]
        if self._plans.resources.settings.semantics.double:
            wanted = [self._plans.interface.widened(value) for value in wanted]
        buffers = [binding._buffer for binding in self.bound_outputs.values()]
        owned = dict(zip(self.names, hand_over(wanted, [*self.inputs, *buffers]), strict=True))
        if self._as_tensors:
            owned = {name: self._tensor(name, value) for name, value in owned.items()}
        if self._bound is not None:
            moves = [(b, self._bound.input_transfers[name], b._valid) for name, b in self.bound_inputs.items()]
            moves += [(b, self._bound.output_transfers[name], values[name]) for name, b in self.bound_outputs.items()]
            commit(list(self.bound_outputs.values()), [values[name] for name in self.bound_outputs])
            for binding, kinds, value in moves:
                for kind in kinds:
                    binding._count(kind, byte_size(value))
        return owned

    def _tensor(self, name: str, value: Any) -> Any:
        if name in self._device_outputs:
            shared = has_views(value) and any(overlap(value, other) for other in self.inputs)
            return Tensor(value.copy() if shared else value, self._device_outputs[name].memory)
        if isinstance(value, list):
            return [self._tensor(name, item) for item in value]
        return Tensor(value, HOST) if isinstance(value, np.ndarray) else value


def _by_name(
    bindings: Sequence[DeviceIoBinding], feeds: Mapping[str, Any]
) -> tuple[dict[str, DeviceIoBinding], dict[str, DeviceIoBinding]]:
    inputs: dict[str, DeviceIoBinding] = {}
    outputs: dict[str, DeviceIoBinding] = {}
    for binding in bindings:
        if binding.input in feeds:
            raise InvalidInputError(f"input {quoted(binding.input)} is both fed and bound.\nDrop the feed.")
        for name, known in ((binding.input, inputs), (binding.output, outputs)):
            if name in known:
                raise InvalidInputError(f"{quoted(name)} has two bindings.\nPass only one of them.")
            if name is not None:
                known[name] = binding
    return inputs, outputs
