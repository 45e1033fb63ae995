"""One run's feeds and bindings, checked and matched to a plan, and the way back from that plan's results."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refrt.errors import InvalidInputError, quoted
from refrt.providers.protocol import Provider
from refrt.session.calls.bound_buffer import BoundBuffer, commit
from refrt.session.calls.feeds import Interface, Symbols
from refrt.session.calls.overlap import Footprint
from refrt.session.calls.results import hand_over
from refrt.session.cancellation import Check
from refrt.session.planning.bound_plan import BoundPlan, IoLayout
from refrt.session.planning.cache import PlanCache
from refrt.session.profile import Profile
from refrt.values.arrays import Value, read_only
from refrt.values.device import HOST
from refrt.values.memory import byte_size, has_views
from refrt.values.sequence import TensorSequence
from refrt.values.tensor import Tensor


@dataclass(frozen=True)
class Request:
    """The arguments of one run, as far as they can be checked without a plan."""

    feeds: Mapping[str, Any]
    names: tuple[str, ...]
    by_default: bool = False
    """Whether `names` are the model's outputs because the caller named none."""
    bindings: tuple[BoundBuffer, ...] = ()
    check: Check | None = None
    profile: Profile | None = None
    as_tensors: bool = False
    options: Mapping[str, str] = field(default_factory=dict)


class PlannedCall:
    """A request, matched to a plan: `executor` runs on `inputs`, and `finish` takes its results."""

    def __init__(self, request: Request, interface: Interface, plans: PlanCache) -> None:
        self.request, self._interface, self._plans = request, interface, plans
        self.bound_inputs, self.bound_outputs = _by_name(request.bindings, request.feeds)
        self.names = tuple(name for name in request.names if name not in self.bound_outputs)
        """The values to return."""
        given = {**request.feeds, **self.bound_inputs}
        interface.check_names(given)
        self.planned = plans.get((*self.names, *self.bound_outputs), interface.defaulted.intersection(given))
        self._device_inputs: dict[str, Provider] = {}
        self._checked: set[Hashable] = set()  # The many tensors of a cache have one form.
        self._device_outputs = self._place_outputs()
        symbols: Symbols | None = None if plans.resources.options.independent_dimensions else {}
        self.inputs = [self._admit(name, request.feeds.get(name), symbols) for name in self.planned.input_names]
        self.executor, self._bound = self.planned.executor, None
        if request.bindings or self._device_inputs or self._device_outputs:
            targets = tuple((name, binding.input) for name, binding in self.bound_outputs.items())
            layout = IoLayout(tuple(self._device_inputs.items()), tuple(self._device_outputs.items()), targets)
            self._bound = plans.bound(self.planned, layout)
            self.executor = self._bound.executor
            self.inputs += self._destinations()

    def _admit(self, name: str, feed: Any, symbols: Symbols | None) -> Value:
        checker = self._interface.checkers[name]
        if name in self.bound_inputs:
            binding = self.bound_inputs[name]
            if binding.memory is HOST:
                form = checker.computed.dtype, checker.meta.shape, binding.dtype, binding.valid.shape
                if form not in self._checked:
                    checker.check_resident(binding.tensor, symbols)
                    self._checked.add(form)
                return read_only(binding.valid)
            tensor, provider = binding.tensor, self._provider_of(binding)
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

    def _provider_of(self, binding: BoundBuffer) -> Provider | None:
        if binding.memory is HOST:
            return None
        device = binding.memory.device
        provider = self._plans.provider_on(device)
        if provider is None and device != HOST.device:
            raise InvalidInputError(
                f"the binding of {quoted(binding.input or binding.output)} is on {device}, where no provider "
                "of this session runs.\nBind a buffer on the host, or load the model for that device."
            )
        return provider

    def _place_outputs(self) -> dict[str, Provider]:
        """The outputs that stay on a device, each with the provider whose memory that is."""
        for inner in self.planned.inner_values:
            if inner.name in self.bound_outputs:
                raise InvalidInputError(
                    f"{quoted(inner.name)} lies within a body, so it cannot be bound.\nFetch it instead."
                )
        places = {name: self.planned.device_writers.get(name) for name in self.names} if self.request.as_tensors else {}
        places |= {name: self._provider_of(binding) for name, binding in self.bound_outputs.items()}
        return {name: provider for name, provider in places.items() if provider is not None}

    def _destinations(self) -> list[Any]:
        """Each bound output's buffer, or None where writing to it during the run could change another input."""
        bindings = self.bound_outputs.values()
        inputs = Footprint(self.inputs if any(binding.input is None for binding in bindings) else ())
        return [
            b.buffer if has_views(b.buffer) and (b.input is not None or not inputs.overlaps(b.buffer)) else None
            for b in bindings
        ]

    def finish(self, results: Sequence[Value], fetched: Mapping[str, list[Value]]) -> dict[str, Any]:
        """Fill the bindings, and return the other values as the caller's own."""
        values = dict(zip(self.planned.output_names, results, strict=True))
        for inner in self.planned.inner_values:
            found = fetched.get(inner.name, [])
            values[inner.name] = TensorSequence(found) if inner.repeated else next(reversed(found), None)
        wanted = [values[name] for name in self.names]
        if self._plans.resources.settings.semantics.double:
            wanted = [self._interface.widened(value) for value in wanted]
        buffers = [binding.buffer for binding in self.bound_outputs.values()]
        owned = dict(zip(self.names, hand_over(wanted, [*self.inputs, *buffers]), strict=True))
        if self.request.as_tensors:
            inputs = Footprint(self.inputs if self._device_outputs else ())
            owned = {name: self._as_tensor(name, value, inputs) for name, value in owned.items()}
        if self._bound is not None:
            self._fill_bindings(self._bound, values)
        return owned

    def _fill_bindings(self, plan: BoundPlan, values: Mapping[str, Value]) -> None:
        moves = [(b, plan.input_transfers[name], b.valid) for name, b in self.bound_inputs.items()]
        moves += [(b, plan.output_transfers[name], values[name]) for name, b in self.bound_outputs.items()]
        commit(list(self.bound_outputs.values()), [values[name] for name in self.bound_outputs])
        for binding, directions, value in moves:
            for direction in directions:
                binding.count(direction, byte_size(value))

    def _as_tensor(self, name: str, value: Any, inputs: Footprint) -> Any:
        if name in self._device_outputs:
            shared = has_views(value) and inputs.overlaps(value)
            return Tensor(value.copy() if shared else value, self._device_outputs[name].memory)
        if isinstance(value, list):
            return [self._as_tensor(name, item, inputs) for item in value]
        return Tensor(value, HOST) if isinstance(value, np.ndarray) else value


def _by_name(
    bindings: Sequence[BoundBuffer], feeds: Mapping[str, Any]
) -> tuple[dict[str, BoundBuffer], dict[str, BoundBuffer]]:
    inputs: dict[str, BoundBuffer] = {}
    outputs: dict[str, BoundBuffer] = {}
    for binding in bindings:
        if binding.input in feeds:
            raise InvalidInputError(f"input {quoted(binding.input)} is both fed and bound.\nDrop the feed.")
        for name, known in ((binding.input, inputs), (binding.output, outputs)):
            if name in known:
                raise InvalidInputError(f"{quoted(name)} has two bindings.\nPass only one of them.")
            if name is not None:
                known[name] = binding
    return inputs, outputs
