"""An engine is a backend, in some environment, with the options under which it is timed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from refrt.errors import InvalidInputError, listed, quoted, suggestion
from refrt_conformance.backends import runs_on_refrt
from refrt_conformance.backends.base import is_tflite
from refrt_conformance.backends.ort_plugin import Registration
from refrt_conformance.backends.plugin_names import IN_ONNXRUNTIME, split_options

_BOTH = ("ONNX", "TFLite")


@dataclass(frozen=True)
class Recipe:
    """How an engine's process imports it and loads a model."""

    module: str
    loader: str
    """A function of `stopwatch.loaders`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    formats: tuple[str, ...] = ("ONNX",)
    package: str | None = None
    """The name to install it by."""


_RECIPES = {
    "refrt": Recipe("refrt", "refrt", {}, _BOTH, "refrt"),
    "refrt:reference": Recipe("refrt", "refrt", {"providers": ["reference"], "optimization": "none"}, _BOTH, "refrt"),
    "onnxruntime": Recipe("onnxruntime", "onnxruntime", package="onnxruntime"),
    "onnxruntime:cuda": Recipe(
        "onnxruntime",
        "onnxruntime",
        {"providers": ("CUDAExecutionProvider", "CPUExecutionProvider")},
        package="onnxruntime-gpu",
    ),
    "onnx.reference": Recipe("onnx.reference", "onnx_reference", package="onnx"),
    "openvino": Recipe("openvino", "openvino", {}, _BOTH, "openvino"),
    "litert": Recipe("ai_edge_litert.interpreter", "litert", {}, ("TFLite",), "ai-edge-litert"),
}
PEERS = ("onnxruntime", "openvino", "litert")


@dataclass(frozen=True)
class Engine:
    """A runtime for `measure` to time, with its options."""

    kind: str
    """The name of a backend, as `refrt conformance` takes it."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `refrt.load`, or of the peer's loader."""
    label: str = ""
    """Tells two engines of one kind apart."""
    python: str | None = None
    """The interpreter of another environment."""

    @property
    def name(self) -> str:
        """What reports call it: its label, or else its kind."""
        return self.label or self.kind

    @property
    def is_program(self) -> bool:
        """Whether it is a `command:` backend, which is started anew for each run."""
        return self.kind.startswith("command:")

    def recipe(self) -> Recipe:
        """How an engine that is no program loads a model, and which formats it reads."""
        kind = self.kind
        if kind in _RECIPES:
            return _RECIPES[kind]
        if runs_on_refrt(kind):
            provider, options = split_options(kind.removeprefix("refrt:"))
            return Recipe("refrt", "refrt", {"providers": [(provider, options)], "must_use": kind}, _BOTH, "refrt")
        if kind.startswith(IN_ONNXRUNTIME):
            return Recipe("onnxruntime", "onnxruntime_plugin", vars(Registration.of(kind)), package="onnxruntime")
        module, colon, attribute = kind.partition(":")
        if colon and module != "onnxruntime":
            return Recipe(module, "standard", {"module": module, "attribute": attribute})
        raise InvalidInputError(
            f"there is no engine {quoted(kind)}.{suggestion(kind, _RECIPES)}\nGive one of {listed(_RECIPES)}, "
            "refrt:PROVIDER, plugin:PATH, onnxruntime-plugin:PATH, command:PROGRAM, or module:attribute."
        )

    def check_format(self, model: Path) -> None:
        """Raise `InvalidInputError` unless it reads models of this file's format."""
        form = "TFLite" if is_tflite(model) else "ONNX"
        if form not in (("ONNX",) if self.is_program else self.recipe().formats):
            able = [name for name in PEERS if form in _RECIPES[name].formats]
            raise InvalidInputError(f"{self.kind} does not run {form} models.\nCompare with one of {listed(able)}.")
