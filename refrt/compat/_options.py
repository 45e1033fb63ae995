"""`SessionOptions` and `RunOptions`, as onnxruntime's clients fill them in."""

import copy
import enum
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

import refrt
from refrt.compat._errors import InvalidArgument, MisuseError, failure, refusal
from refrt.compat._providers import AddedProviders, OrtEpDevice
from refrt.compat._value import OrtValue
from refrt.errors import quoted
from refrt.values.arrays import Array


class GraphOptimizationLevel(enum.IntEnum):
    """How far a session rewrites its graph before it runs."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Whether onnxruntime would run nodes side by side. refrt keeps the setting, which changes no result."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """In which order onnxruntime would run nodes. refrt keeps the setting, which changes no result."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Settings:
    """The class's attributes are the settings and their defaults. A setting keeps its type, and there are no others."""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            default = getattr(self, name)
            try:
                value = value if callable(default) else _converted(value, default)
            except (TypeError, ValueError):
                raise TypeError(f"{name} must be of type {type(default).__name__}, not {quoted(value)}.") from None
        super().__setattr__(name, value)

    def _add_entry(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f'the key and the value of a config entry are strings, as in "1", not {value!r}.')
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise MisuseError(f"these {type(self).__name__} have no config entry {quoted(key)}.")
        return self._entries[key]


def _converted(value: Any, default: object) -> Any:
    if isinstance(default, str) != isinstance(value, str):
        raise TypeError
    if isinstance(default, bool | str):
        return type(default)(value)
    return type(default)(operator.index(value))  # type: ignore[call-arg]  # It is int, or an enumeration.


@dataclass
class SuppliedWeights:
    shared: dict[str, Array] = field(default_factory=dict)
    """These may be meant for other models too."""
    external: dict[str, Array] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.shared or self.external or self.files)


def _add_once(table: dict[str, Any], names: Sequence[str], items: Sequence[Any]) -> None:
    if len(names) != len(items):
        raise failure(InvalidArgument, f"there are {len(names)} names for {len(items)} items.\nGive one for each.")
    for name, item in zip(names, items, strict=True):
        if name in table:
            raise failure(InvalidArgument, f"{quoted(name)} has already been added.\nAdd it once.")
        table[name] = item


def _tensor_in(value: OrtValue) -> Array:
    if not isinstance(value, OrtValue) or not value.is_tensor():
        raise failure(InvalidArgument, "an initializer is an OrtValue that holds a tensor.\nMake one from an array.")
    return np.asarray(value.numpy())


class SessionOptions(_Settings):
    """The settings of a session, under onnxruntime's names. Those that only tune its own machinery change nothing."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"

    # These tune machinery that refrt does not have. They are kept and read back, and change no result.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def __init__(self) -> None:
        super().__init__()
        self._dimensions: dict[str, int] = {}
        self._added = AddedProviders()
        self._weights = SuppliedWeights()

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set one of onnxruntime's config entries, or one of a plugin."""
        self._add_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        """The value that has been set for a config entry."""
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix the size of the symbolic dimension of this name."""
        self._dimensions[name] = operator.index(size)

    def add_provider_for_devices(self, ep_devices: Sequence[OrtEpDevice], ep_options: Mapping[str, str]) -> None:
        """Add the provider of these devices from `get_ep_devices`, with its options."""
        if len({device.ep_name for device in ep_devices}) != 1:
            raise failure(InvalidArgument, "give one or more devices of one provider, from get_ep_devices().")
        self._added.devices.append((tuple(ep_devices), dict(ep_options)))

    def add_provider(self, provider_name: str, provider_options: Mapping[str, str]) -> None:
        """Add a provider by its name, with its options."""
        self._added.named.append((provider_name, dict(provider_options)))

    def has_providers(self) -> bool:
        """Whether any provider has been added."""
        return bool(self._added)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> NoReturn:
        """Refused. Use `add_free_dimension_override_by_name`."""
        raise refusal("fixing a dimension by its denotation", "Use add_free_dimension_override_by_name.")

    def register_custom_ops_library(self, path: str) -> NoReturn:
        """Refused. Write the operator with `refrt.op`, or as a plugin."""
        raise refusal("libraries of custom operators", "Write the operator with @refrt.op, or as a plugin provider.")

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replace the initializer of this name, in each model that has one."""
        _add_once(self._weights.shared, [name], [_tensor_in(value)])

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Supply initializers whose data is not in the model."""
        _add_once(self._weights.external, names, [*map(_tensor_in, values)])

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Supply the content of the files that the model names for its external data."""
        views = [memoryview(buffer).cast("B") for buffer in buffers]
        if len(lengths) != len(views) or any(not 0 <= n <= len(view) for n, view in zip(lengths, views, strict=True)):
            raise failure(InvalidArgument, "the lengths do not fit the buffers.\nGive each one's size in bytes.")
        _add_once(self._weights.files, names, [bytes(view[:n]) for n, view in zip(lengths, views, strict=True)])

    def set_provider_selection_policy(self, policy: object) -> NoReturn:
        """Refused. Choose the devices with `add_provider_for_devices`."""
        raise refusal("provider selection policies", "Choose among get_ep_devices() with add_provider_for_devices.")


class RunOptions(_Settings):
    """The settings of one run, and a way to end it from another thread."""

    # Only plugins read these three. refrt computes only what was asked for when it can.
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    def __init__(self) -> None:
        super().__init__()
        self._token = refrt.CancellationToken()

    @property
    def terminate(self) -> bool:
        """Set it, from any thread, to end the runs that use these options."""
        return self._token.cancelled

    @terminate.setter
    def terminate(self, wanted: bool) -> None:
        if wanted:
            self._token.cancel()
        else:
            self._token.reset()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Set a config entry for the runs that use these options."""
        self._add_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        """The value that has been set for a config entry."""
        return self._entry(key)


# onnxruntime's classes have no members for the following, so neither have ours.


def entries_of(options: SessionOptions | RunOptions) -> dict[str, str]:
    return options._entries


def dimensions_of(options: SessionOptions) -> dict[str, int]:
    return options._dimensions


def providers_of(options: SessionOptions) -> AddedProviders:
    return options._added


def weights_of(options: SessionOptions) -> SuppliedWeights:
    return options._weights


def token_of(options: RunOptions) -> refrt.CancellationToken:
    return options._token


def cloned(options: SessionOptions) -> SessionOptions:
    clone = copy.copy(options)
    clone._entries, clone._dimensions = dict(options._entries), dict(options._dimensions)
    clone._added = AddedProviders(list(options._added.devices), list(options._added.named))
    clone._weights = SuppliedWeights(*map(dict, vars(options._weights).values()))
    return clone
