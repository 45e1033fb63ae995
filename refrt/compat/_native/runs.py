"""`Run` and `RunAsync`: from an application's `OrtValue`s to the engine, and back."""

import threading
import weakref
from collections.abc import Callable, Mapping

from refrt.compat._buffers import run_into
from refrt.compat._native.defining import slot, slot_error
from refrt.compat._native.options import RunOptions
from refrt.compat._native.sessions import Session, require_host
from refrt.compat._value import OrtValue
from refrt.errors import RefrtError, quoted
from refrt.model.types import parse_type
from refrt_capi.abi import c, handles, native, slots, table
from refrt_capi.abi.handles import SlotError
from refrt_capi.api import containers, values
from refrt_capi.api.values import AnyValue, Value

_views: weakref.WeakKeyDictionary[AnyValue, OrtValue] = weakref.WeakKeyDictionary()
"""The tensors that NumPy reads where they lie. A decoder passes the same ones in each step."""


def _view(value: AnyValue) -> OrtValue:
    """The value as the Python API has it. That of strings, packed elements or a container is a copy."""
    if (view := _views.get(value)) is None:
        if isinstance(value, Value):
            require_host(value.info)
        view = OrtValue(containers.to_python(value))
        if isinstance(value, Value) and values.is_viewable(value.dtype):
            _views[value] = view
    return view


def run(
    session: Session, options: RunOptions | None, inputs: Mapping[str, AnyValue], outputs: Mapping[str, AnyValue | None]
) -> dict[str, AnyValue]:
    """Fill the outputs that have a tensor, and return new values for the others."""
    if not outputs:
        raise SlotError("at least one output must be asked for")
    buffers = {name: None if value is None else _view(value) for name, value in outputs.items()}
    copied = []
    for name, value in outputs.items():
        if (buffer := buffers[name]) is not None and value not in _views:
            if not isinstance(value, Value):
                raise SlotError(f"only a tensor can receive an output, so pass NULL for {quoted(name)}")
            copied.append((value, buffer))
    engine, feeds = session.engine, {name: _view(value) for name, value in inputs.items()}
    results = run_into(engine, feeds, buffers, None if options is None else options.settings)
    for value, buffer in copied:
        values.overwrite(value, buffer.numpy())
    return {name: containers.from_python(y, parse_type(engine.outputs[name].type)) for name, y in results.items()}


def _prepared(
    session: Session,
    options: RunOptions | None,
    input_names: c.Pointer,
    inputs: c.Pointer,
    input_count: int,
    output_names: c.Pointer,
    output_count: int,
    outputs: c.Pointer,
) -> Callable[[], None]:
    """Read the arguments of a run now. The function that is returned makes the run, and fills `outputs`."""

    def resolved(number: int) -> AnyValue:
        return handles.resolve(number, AnyValue, "OrtApi.Run")

    given = map(resolved, slots.read_addresses(inputs, input_count))
    fed = dict(zip(slots.read_texts(input_names, input_count), given, strict=True))
    names, numbers = slots.read_texts(output_names, output_count), slots.read_addresses(outputs, output_count)
    wanted = {name: resolved(number) if number else None for name, number in zip(names, numbers, strict=True)}
    if len(wanted) < len(names) and any(numbers):
        raise SlotError("an output is named twice, in a run that has buffers for outputs")

    def finish() -> None:
        results = run(session, options, fed, wanted)
        for position, name in enumerate(names):
            if name in results:
                outputs[position] = results[name].alias().give().handle

    return finish


@slot
def Run(
    session: Session,
    options: RunOptions | None,
    input_names: c.Pointer,
    inputs: c.Pointer,
    input_count: int,
    output_names: c.Pointer,
    output_count: int,
    outputs: c.Pointer,
) -> None:
    _prepared(session, options, input_names, inputs, input_count, output_names, output_count, outputs)()


@slot
def RunAsync(
    session: Session,
    options: RunOptions | None,
    input_names: c.Pointer,
    inputs: c.Pointer,
    input_count: int,
    output_names: c.Pointer,
    output_count: int,
    outputs: c.Pointer,
    callback: int,
    context: int,
) -> None:
    if not callback:
        raise SlotError("got NULL for the callback")
    finish = _prepared(session, options, input_names, inputs, input_count, output_names, output_count, outputs)

    def work() -> None:
        status = None
        try:
            finish()
        except Exception as error:  # The callback is the only way to tell the caller, who would wait for ever.
            status = slots.status_for("OrtApi.RunAsync", slot_error(error) if isinstance(error, RefrtError) else error)
        field = table.CALLBACKS["RunAsyncCallbackFn"]
        native.call(field.name, field, callback, context, outputs, 0 if status else output_count, status)

    threading.Thread(target=work, name="refrt-run-async").start()
