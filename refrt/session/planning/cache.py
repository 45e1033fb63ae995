"""A session's plans: the main one, and bounded caches of those for other outputs, inputs and bindings."""

import contextlib
from collections.abc import Callable, Iterator

import onnx_ir as ir

from refrt import _forks
from refrt._cache import LruCache
from refrt.model.owned import OwnedModel
from refrt.model.source import ModelSource
from refrt.providers.protocol import Provider
from refrt.session.planning.bound_plan import BoundPlan, IoLayout
from refrt.session.planning.planner import PlannedModel, rewrite
from refrt.session.planning.resources import SessionResources
from refrt.session.planning.selection import settle_inputs
from refrt.values.device import HOST, Device

_MAX_PLANS = 16


class PlanCache:
    def __init__(self, source: ModelSource, built: OwnedModel, resources: SessionResources) -> None:
        self.resources, self._source = resources, source
        self.main = PlannedModel(built, resources)
        self.on_eviction: Callable[[], None] = lambda: None
        """Tells whoever keeps references to plans to drop them."""
        self._main_outputs = frozenset(self.main.output_names)
        self._lock = _forks.lock()
        self._others: LruCache[tuple[frozenset[str] | None, frozenset[str]], PlannedModel] = LruCache(_MAX_PLANS)
        self._bound: LruCache[tuple[PlannedModel, IoLayout], BoundPlan] = LruCache(_MAX_PLANS)
        self._devices = {p.memory.device: p for p in reversed(resources.providers) if p.memory is not HOST}

    def get(self, names: tuple[str, ...], overridden: frozenset[str]) -> PlannedModel:
        """The plan that computes the values `names`, with the `overridden` initializers as inputs."""
        selected = None if self._main_outputs.issuperset(names) else frozenset(names)
        if selected is None and not overridden:
            return self.main
        with self._lock:
            planned = self._others.get((selected, overridden))
            if planned is None:
                outputs = None if selected is None else tuple(dict.fromkeys(names))
                planned = PlannedModel(OwnedModel(self._source.build()), self.resources, outputs, overridden)
                evicts = self._others.stats.entries == _MAX_PLANS
                self._others.put((selected, overridden), planned)
                if evicts:  # Nothing may keep the evicted plan, and its weights, alive.
                    self._bound.clear()
                    self.on_eviction()
            return planned

    @contextlib.contextmanager
    def standard_model(self) -> Iterator[ir.Model]:
        """The main plan's model as the passes left it, before any provider rewrote it."""
        if not any(provider.rewrites for provider in self.resources.providers):
            yield self.main.model
            return
        with OwnedModel(self._source.build()) as model:
            settle_inputs(model.graph, ())
            rewrite(model, self.resources)
            yield model

    def bound(self, planned: PlannedModel, layout: IoLayout) -> BoundPlan:
        def build() -> BoundPlan:
            self.resources.plans_built += 1
            return BoundPlan(planned, layout, self.resources.settings.semantics)

        return self._bound.get_or_build((planned, layout), build)

    def release(self) -> None:
        """For a closed session. Of its plans, only the main one's placements stay."""
        for planned in (self.main, *self._others.values()):
            planned.release()
        self._others.clear()
        self._bound.clear()
        self._source.close()

    def provider_on(self, device: Device) -> Provider | None:
        """The first provider whose memory is on `device`; None for the host."""
        return self._devices.get(device)
