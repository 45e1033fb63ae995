"""A session's options, checked once, and the providers that follow from them."""

import dataclasses
import enum
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from refrt import _forks
from refrt.errors import InvalidInputError, listed, printable, quoted, suggestion
from refrt.ops.registry import GLOBAL, OperatorRegistry
from refrt.passes import pipeline
from refrt.passes.nodes import Semantics
from refrt.passes.pipeline import OptimizationLevel
from refrt.passes.precision import DoubleSemantics
from refrt.providers.context import MemoryBudget
from refrt.providers.protocol import ProviderSettings
from refrt.session.devices import DevicePreference, GpuSearch, find_gpu
from refrt.session.ep_context.writer import EpContextDumpConfig
from refrt.session.warmup import WarmupShape, as_warmup_shape
from refrt.values import dtypes
from refrt.values.dtypes import DType

ProviderChoice: TypeAlias = str | tuple[str, Mapping[str, Any]]
Strictness: TypeAlias = bool | Literal["first_provider"]
_Check: TypeAlias = Callable[[str, Any], Any]

_MAX_THREADS = 1024


class DecodePrecision(enum.StrEnum):
    """The values of the session option `decode_precision`: in which types a graph is held."""

    MODEL = "model"
    """The types that the model declares."""
    FP16 = "fp16"
    """Weights, activations and the key-value cache in float16; sums and normalization in float32."""


@dataclass(frozen=True)
class PassInfo:
    """A rewrite or fusion of the graph, as `list_passes` describes it."""

    name: str
    """What the option `disabled_passes` calls it."""
    level: OptimizationLevel
    """The lowest level of optimization at which it runs."""
    description: str


def list_passes() -> tuple[PassInfo, ...]:
    """Every pass and fusion, with the lowest level at which it runs. `disabled_passes` takes their names."""
    return tuple(PassInfo(item.name, item.level, item.description) for item in pipeline.PASSES)


@dataclass(frozen=True)
class Options:
    """`refrt.load` documents the fields. Each is checked, and brought into the one form given here."""

    device: DevicePreference = DevicePreference.AUTO
    providers: tuple[tuple[str, Mapping[str, str]], ...] | None = None
    strict: Strictness = False
    optimization: OptimizationLevel = OptimizationLevel.ALL
    disabled_passes: frozenset[str] = frozenset()
    threads: int | None = None
    precision: str = "model"
    decode_precision: DecodePrecision = DecodePrecision.MODEL
    operators: OperatorRegistry = field(default=GLOBAL)
    signature: str | None = None
    allow_native_code: bool = False
    independent_dimensions: bool = True
    memory_limit: int | None = None
    kernel_cache_size: int = 256
    warmup: tuple[WarmupShape, ...] = ()
    optimized_model_path: Path | None = None
    ep_context: EpContextDumpConfig | None = None
    profiling: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        options = cls(**{name: checked_option(name, value) for name, value in given.items()})
        if options.precision == "float64" and options.decode_precision == DecodePrecision.FP16:
            raise InvalidInputError('precision="float64" contradicts decode_precision="fp16".\nChoose one of them.')
        if options.device == DevicePreference.EXPLICIT and options.providers is None:
            raise InvalidInputError('device="explicit" needs a list of providers.\nGive one, or use device="auto".')
        return options

    @property
    def conversions(self) -> Mapping[DType, DType]:
        """The element types that this session computes in another."""
        if self.precision == "float64":
            return dict.fromkeys((dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32), dtypes.FLOAT64)
        return {dtypes.FLOAT32: dtypes.FLOAT16} if self.decode_precision == DecodePrecision.FP16 else {}

    def settings(self) -> ProviderSettings:
        double = self.precision == "float64"
        return ProviderSettings(
            semantics=DoubleSemantics(self.operators) if double else Semantics(self.operators),
            threads=self.threads,
            fusions=pipeline.enabled_passes(self.optimization, self.disabled_passes),
            budget=MemoryBudget(self.memory_limit),
            kernel_cache_size=self.kernel_cache_size,
            allow_native_code=self.allow_native_code,
            strict=bool(self.strict),
        )

    @_forks.cached_property
    def gpu(self) -> GpuSearch:
        """A GPU is looked for only where the providers are left to refrt."""
        chosen_otherwise = self.providers is not None or (self.precision == "float64" and self.device.kind != "gpu")
        return GpuSearch() if chosen_otherwise else find_gpu(self.device)

    def provider_list(self) -> list[tuple[str, Mapping[str, str]]]:
        if self.providers is not None:
            chosen = list(self.providers)
        elif self.gpu.found:
            chosen = [(f"cuda:{self.device.index}", {}), ("jit", {})]
        elif self.precision == "float64":
            chosen = []  # An arbiter computes by the definitions alone.
        else:
            chosen = [("jit", {})]
        return chosen if chosen and chosen[-1][0] == "reference" else [*chosen, ("reference", {})]


def checked_option(name: str, value: Any) -> Any:
    if not isinstance(name, str) or name not in _CHECKS:
        raise InvalidInputError(
            f"there is no option {quoted(name)}.{suggestion(name, _CHECKS)}\nThere are {listed(_CHECKS, len(_CHECKS))}."
        )
    return _CHECKS[name](name, value)


def parse_option(name: str, text: str) -> Any:
    """An option's value from text, as a configuration file or a command line gives it."""
    default = next((item.default for item in dataclasses.fields(Options) if item.name == name), None)
    if name in ("providers", "disabled_passes"):
        return [item.strip() for item in text.split(",") if item.strip()]
    if isinstance(default, bool):
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    if name in ("threads", "memory_limit", "kernel_cache_size") and re.fullmatch("[0-9]{1,19}", text):
        return int(text)
    return text


def _refusal(name: str, value: object, wanted: str) -> InvalidInputError:
    return InvalidInputError(f"the option {name} cannot be {printable(repr(value))}.\nGive {wanted}.")


def _one_of(*choices: Any) -> _Check:
    def check(name: str, value: Any) -> Any:
        for choice in choices:
            if isinstance(value, str if isinstance(choice, str) else bool | np.bool_) and value == choice:
                return choice
        names = [quoted(choice) if isinstance(choice, str) else repr(choice) for choice in choices]
        raise _refusal(name, value, f"{', '.join(names[:-1])} or {names[-1]}")

    return check


def _count(maximum: int | None = None) -> _Check:
    def check(name: str, value: Any) -> int:
        whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
        if not whole or value < 1 or (maximum is not None and value > maximum):
            raise _refusal(name, value, "a whole number from 1" + (f" to {maximum}" if maximum else ""))
        return int(value)

    return check


def _instance(kind: type) -> _Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise _refusal(name, value, f"a value of the type {kind.__name__}")
        return value

    return check


def _optional(check: _Check) -> _Check:
    return lambda name, value: None if value is None else check(name, value)


def _items(name: str, value: Any, example: str) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise _refusal(name, value, f"a list, such as {example}")
    return list(value)


def checked_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InvalidInputError(f"{name} is a path, not a {type(value).__name__}.")
    return Path(value)


def _passes(name: str, value: Any) -> frozenset[str]:
    known, items = [item.name for item in list_passes()], _items(name, value, '["fold_constants"]')
    for item in items:
        if item not in known:
            raise InvalidInputError(
                f"there is no pass {quoted(item)}.{suggestion(item, known)}\nThere are {listed(known, len(known))}."
            )
    return frozenset(items)


def _providers(name: str, value: Any) -> tuple[tuple[str, Mapping[str, str]], ...]:
    chosen = tuple(_provider(name, item) for item in _items(name, value, '["jit"]'))
    if not chosen:
        raise _refusal(name, value, "at least one provider, or None to let refrt choose")
    if any(provider == "reference" for provider, _ in chosen[:-1]):
        raise InvalidInputError('"reference" runs every operator, so it must be the last provider.\nMove it there.')
    for position, (provider, _) in enumerate(chosen):
        if chosen[position] in chosen[:position]:
            raise InvalidInputError(f"the provider {quoted(provider)} is listed twice.\nName it once.")
    return chosen


def provider_options(given: Mapping[str, Any]) -> dict[str, str]:
    """Providers take all options as text."""
    if not isinstance(given, Mapping):
        raise InvalidInputError(f"options are a dict from names to values, not {type(given).__name__}.")
    return {str(key): str(int(value) if isinstance(value, bool) else value) for key, value in given.items()}


def _provider(name: str, item: Any) -> tuple[str, Mapping[str, str]]:
    pair: Any = (item, {}) if isinstance(item, str) else item
    if isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], str) and isinstance(pair[1], Mapping):
        return pair[0], provider_options(pair[1])
    raise _refusal(name, item, 'names such as "jit", "cuda:1" and "plugin:PATH", or (name, options) pairs')


def _warmup(name: str, value: Any) -> tuple[WarmupShape, ...]:
    items = [value] if isinstance(value, WarmupShape | Mapping) else _items(name, value, "[WarmupShape(batch=1)]")
    return tuple(map(as_warmup_shape, items))


_CHECKS: dict[str, _Check] = {
    "device": lambda _, value: DevicePreference.parse(value),
    "providers": _optional(_providers),
    "strict": _one_of(False, True, "first_provider"),
    "optimization": _one_of(*OptimizationLevel),
    "disabled_passes": _passes,
    "threads": _optional(_count(_MAX_THREADS)),
    "precision": _one_of("model", "float64"),
    "decode_precision": _one_of(*DecodePrecision),
    "operators": _instance(OperatorRegistry),
    "signature": _optional(_instance(str)),
    "allow_native_code": _one_of(False, True),
    "independent_dimensions": _one_of(False, True),
    "memory_limit": _optional(_count()),
    "kernel_cache_size": _count(),
    "warmup": _warmup,
    "optimized_model_path": _optional(checked_path),
    "ep_context": _optional(_instance(EpContextDumpConfig)),
    "profiling": _one_of(False, True),
}
