"""`IOBinding`: inputs and outputs that stay attached to a session from run to run."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from refrt.compat._devices import OrtDevice
from refrt.compat._errors import MisuseError
from refrt.compat._value import OrtValue, at_address, check_device, on_device
from refrt.errors import listed, quoted
from refrt.session.calls.binding import DeviceIoBinding
from refrt.session.session import InferenceSession as Session
from refrt.values.arrays import Array, describe
from refrt.values.memory import has_views, location
from refrt.values.tensor import Tensor

if TYPE_CHECKING:
    from refrt.compat._session import InferenceSession


@dataclass
class _Output:
    value: OrtValue
    device: OrtDevice | None = None
    """Where each run allocates it anew; None for the caller's own buffer."""
    shared: tuple[OrtValue, DeviceIoBinding] | None = None
    """An input that is bound to the same buffer, and the session's binding of both."""


class IOBinding:
    """Inputs are read where they lie. An output with a buffer is written to it when the run has ended.

    A cache whose past and present are bound to one buffer is updated in place.
    """

    def __init__(self, session: "InferenceSession") -> None:
        self._input_names = [item.name for item in (*session.get_inputs(), *session.get_overridable_initializers())]
        self._output_names = [item.name for item in session.get_outputs()]
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, _Output] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[_known(name, self._input_names, "input")] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[_known(name, self._input_names, "input")] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(name, OrtValue(at_address(buffer_ptr, shape, element_type, device_type, device_id)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[_known(name, self._output_names, "output")] = _Output(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run allocates the output on the device."""
        if buffer_ptr is None:
            device = OrtDevice.make(device_type, device_id)
            check_device(device)
            self._outputs[_known(name, self._output_names, "output")] = _Output(OrtValue(None), device)
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound by address needs its element_type and its shape.")
        else:
            tensor = at_address(buffer_ptr, shape, element_type, device_type, device_id)
            self.bind_ortvalue_output(name, OrtValue(tensor))

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return [output.value for output in self._outputs.values()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() if value.is_tensor() else value._content for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Binding queues no copy, so there is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """A run is complete when it returns, so there is nothing to wait for."""

    def _shared(self, session: Session) -> list[DeviceIoBinding]:
        """A binding for each output whose buffer is also an input."""
        unpaired = {
            name: output
            for name, output in self._outputs.items()
            if output.shared is None or self._inputs.get(str(output.shared[1].input)) is not output.shared[0]
        }
        unpaired = {name: output for name, output in unpaired.items() if output.device is None}
        inputs = {_place(value): name for name, value in self._inputs.items()} if unpaired else {}
        for name, output in unpaired.items():
            output.shared = None
            if (place := _place(output.value)) and (past := inputs.pop(place, None)):
                output.shared = self._inputs[past], session.bind(past, name, buffer=output.value._content)
        return [output.shared[1] for output in self._outputs.values() if output.shared]

    def _deliver(self, results: Mapping[str, Any], shared: Sequence[DeviceIoBinding]) -> None:
        """No other buffer than the shared ones is written unless all of them fit."""
        results = dict(results)
        for binding in shared:
            if binding.shape != binding.capacity:
                results[str(binding.output)], binding.shape = binding.tensor, binding.capacity
        outputs = {name: output for name, output in self._outputs.items() if name in results}
        for name, output in outputs.items():
            if output.device is None and describe(results[name]) != describe(output.value._content):
                raise MisuseError(
                    f"output {quoted(name)} is {describe(results[name])}, but its buffer is "
                    f"{describe(output.value._content)}.\nBind a buffer that fits, or none."
                )
        for name, output in outputs.items():
            result = OrtValue(results[name])
            if output.device is None:
                output.value.update_inplace(result)
            elif isinstance(result._content, Tensor):
                output.value = OrtValue(on_device(result._content, output.device))
            else:
                output.value = result


def _place(value: object) -> Hashable:
    """Equal for two values that are the same memory. None for one that cannot be written in part."""
    if not (isinstance(value, OrtValue) and value.is_tensor() and has_views(data := value._content.data)):
        return None
    return location(data), data.shape, data.dtype


def _known(name: str, names: Collection[str], role: str) -> str:
    if name not in names:
        raise MisuseError(f"the model has no {role} {quoted(name)} to bind.\nIts {role}s are {listed(names)}.")
    return name
