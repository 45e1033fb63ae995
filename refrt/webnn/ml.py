"""The entry point, which turns a caller's preferences for hardware into a context."""

from collections.abc import Mapping, Sequence
from typing import Any

from refrt.errors import InvalidInputError, quoted
from refrt.session.options import Options, ProviderChoice
from refrt.webnn.arguments import one_of
from refrt.webnn.capabilities import Capabilities
from refrt.webnn.context import MLContext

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
    ) -> MLContext:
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
