"""`IOBinding`: inputs and outputs that stay attached to a session from run to run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from refrt.compat._buffers import run_into
from refrt.compat._devices import OrtDevice
from refrt.compat._engine import Engine
from refrt.compat._errors import MisuseError
from refrt.compat._options import RunOptions
from refrt.compat._value import OrtValue, at_address, check_device, content_of, on_device
from refrt.errors import RefrtError, listed, quoted
from refrt.values.arrays import Array
from refrt.values.tensor import Tensor


@dataclass
class _Output:
    value: OrtValue
    device: OrtDevice | None = None
    """Where each run allocates it anew; None for the caller's own buffer."""


class IOBinding:
    """The inputs and outputs of `InferenceSession.run_with_iobinding`.

    Inputs are read where they lie. An output with a buffer is written to it when the run has ended. A cache whose past
    and present are bound to one buffer is updated in place.
    """

    def __init__(self, session: Any) -> None:
        self._input_names = [item.name for item in (*session.get_inputs(), *session.get_overridable_initializers())]
        self._output_names = [item.name for item in session.get_outputs()]
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, _Output] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Feed an input from a NumPy array."""
        self._inputs[known_name(name, self._input_names, "input")] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Feed an input from an `OrtValue`, on whichever device that lies."""
        self._inputs[known_name(name, self._input_names, "input")] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Feed an input from the memory at the address `buffer_ptr`."""
        self.bind_ortvalue_input(name, OrtValue(at_address(buffer_ptr, shape, element_type, device_type, device_id)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have each run write an output into this `OrtValue`."""
        self._outputs[known_name(name, self._output_names, "output")] = _Output(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Have each run write an output to `buffer_ptr` or, without that, allocate it on the device."""
        if buffer_ptr is None:
            device = OrtDevice.make(device_type, device_id)
            check_device(device)
            self._outputs[known_name(name, self._output_names, "output")] = _Output(OrtValue(None), device)
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound by address needs its element_type and its shape.")
        else:
            tensor = at_address(buffer_ptr, shape, element_type, device_type, device_id)
            self.bind_ortvalue_output(name, OrtValue(tensor))

    def get_outputs(self) -> list[OrtValue]:
        """The outputs of the latest run, in the order in which they were bound."""
        return [output.value for output in self._outputs.values()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        """`get_outputs`, with each tensor copied to a NumPy array."""
        return [value.numpy().copy() if value.is_tensor() else content_of(value) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        """Unbind all inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Unbind all outputs."""
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Binding queues no copy, so there is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """A run is complete when it returns, so there is nothing to wait for."""


def run_bound(engine: Engine, binding: IOBinding, options: RunOptions | None) -> None:
    outputs = binding._outputs
    if not outputs:
        raise MisuseError("no output is bound.\nCall bind_output for each one that you need.")
    buffers = {name: output.value if output.device is None else None for name, output in outputs.items()}
    try:
        results = run_into(engine, binding._inputs, buffers, options, as_tensors=True)
    except RefrtError as error:
        raise MisuseError(str(error)) from error
    for name, output in outputs.items():
        if output.device is not None:
            result = results[name]
            output.value = OrtValue(on_device(result, output.device) if isinstance(result, Tensor) else result)


def known_name(name: str, names: Collection[str], role: str) -> str:
    if name not in names:
        raise MisuseError(f"the model has no {role} {quoted(name)} to bind.\nIts {role}s are {listed(names)}.")
    return name
