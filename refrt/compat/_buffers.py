"""Runs whose outputs go into the caller's buffers.

A buffer that is also an input, as a cache's past and present are, is updated in place. Any other is written when the
run has ended, and only if all of them fit.
"""

from collections.abc import Mapping
from typing import Any

from refrt.compat._engine import Engine
from refrt.compat._errors import MisuseError
from refrt.compat._options import RunOptions
from refrt.compat._value import OrtValue, content_of, place_of
from refrt.errors import quoted
from refrt.session.calls.binding import DeviceIoBinding
from refrt.values.arrays import describe


def run_into(
    engine: Engine,
    inputs: Mapping[str, Any],
    buffers: Mapping[str, OrtValue | None],
    options: RunOptions | None,
    as_tensors: bool = False,
) -> dict[str, Any]:
    """Compute the outputs that `buffers` names, and return those that have None for a buffer."""
    # A recorded case holds the inputs as they were before the run.
    shared = [] if engine.is_recording else _shared(engine, inputs, buffers)
    bound = {binding.input for binding in shared}
    feeds = {name: feed for name, feed in inputs.items() if name not in bound}
    results = engine.run(list(buffers), feeds, options, as_tensors, shared)
    for binding in shared:
        if binding.shape != binding.capacity:
            results[str(binding.output)], binding.shape = binding.tensor, binding.capacity
    copies = [(name, buffer) for name in results if (buffer := buffers.get(name)) is not None]
    for name, buffer in copies:
        if describe(results[name]) != describe(content_of(buffer)):
            raise MisuseError(
                f"output {quoted(name)} is {describe(results[name])}, but its buffer is "
                f"{describe(content_of(buffer))}.\nGive a buffer that fits, or none."
            )
    for name, buffer in copies:
        buffer.update_inplace(OrtValue(results[name]))
    return {name: results[name] for name, buffer in buffers.items() if buffer is None}


def _shared(engine: Engine, inputs: Mapping[str, Any], buffers: Mapping[str, OrtValue | None]) -> list[DeviceIoBinding]:
    """A binding for each output whose buffer is also an input."""
    places = {place_of(feed): name for name, feed in inputs.items() if isinstance(feed, OrtValue)}
    bindings = []
    for name, buffer in buffers.items():
        if buffer is not None and (place := place_of(buffer)) and (past := places.pop(place, None)):
            binding = engine.shared_buffers.get(buffer)
            if binding is None or binding.input != past or binding.output != name:
                binding = engine.shared_buffers[buffer] = engine.session.bind(past, name, buffer=content_of(buffer))
            bindings.append(binding)
    return bindings
