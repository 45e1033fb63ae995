"""refrt as a backend: with its default providers, literally, or on one provider alone."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import onnx

import refrt
from refrt._feeds import interface
from refrt.errors import UnsupportedError, quoted
from refrt.passes.pipeline import PASSES
from refrt.providers.protocol import ProviderSettings
from refrt.providers.registry import create_provider
from refrt_conformance.backends.base import Backend, Declined, Model, Prepared, Settings, Unsupported
from refrt_conformance.backends.plugin_names import split_options
from refrt_conformance.case import Feeds

JIT_FAILED = "refrt's JIT failed"
"""Starts the warning of a fault that the JIT has covered up with the reference kernels. Here it is an error."""


class Refrt(Backend):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.version = "" if name.startswith("plugin:") else refrt.__version__
        bare, self._provider_options = split_options(name)
        self._provider = None if name == "refrt" else bare.removeprefix("refrt:")
        self._literal = self._provider == "reference"
        if self._provider is not None:  # A missing one fails once, not in each case.
            create_provider(self._provider, ProviderSettings(options=self._provider_options)).close()

    def prepare(self, model: Model, settings: Settings) -> Prepared:
        options: dict[str, Any] = {
            "providers": None if self._provider is None else [(self._provider, self._provider_options)],
            "optimization": "all" if settings.optimize and not self._literal else "none",
            "disabled_passes": sorted(settings.disabled),
        }
        with _refusals():
            session = refrt.load(model, **(options | dict(settings.options)))
        on_trial = self._provider is not None and not self._literal
        if on_trial:
            _check_placement(session, settings.fallback)

        names = _output_names(model)

        def run(feeds: Feeds) -> list[Any]:
            before = session.counters.reference_fallbacks
            with _refusals(), warnings.catch_warnings():
                warnings.filterwarnings("error", JIT_FAILED)
                outputs = session.run(feeds)
            fell_back = session.counters.reference_fallbacks > before
            self.fallbacks += fell_back
            if fell_back and on_trial and not settings.fallback:
                raise Declined(f"{session.providers[0]} handed these inputs to the reference kernels")
            return [outputs[name] for name in names]

        return run

    def optimizers(self, model: Model) -> list[str]:
        return [] if self._literal else [item.name for item in PASSES]


def _output_names(model: Model) -> list[str]:
    """A graph may list one value twice, which a session's results do not show."""
    outputs = model.graph.output if isinstance(model, onnx.ModelProto) else interface(model)[1]
    return [output.name for output in outputs]


def _check_placement(session: refrt.InferenceSession, fallback: bool) -> None:
    wanted = session.providers[0]
    elsewhere = [placement for placement in session.placements if placement.provider != wanted]
    if not session.placements:
        raise Declined("no node is left to run once constants are folded")
    if elsewhere and (not fallback or len(elsewhere) == len(session.placements)):
        first = elsewhere[0]
        reason = next((decline.reason for decline in first.declines if decline.provider == wanted), "not claimed")
        raise Declined(f"node {quoted(first.node)} ({first.operator}) runs on {first.provider}: {reason}")


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise Unsupported(str(error)) from error
