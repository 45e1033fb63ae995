"""Runs a model on the provider, and holds it to the judge and the reference kernels, as the JIT's twins do."""

import refrt
from refrt_conformance.arbiter.trial import Arbiter, Trial
from tests.providers.jit.twins import assert_same
from tests.support import node_model


def load(model, **options):
    return refrt.load(model, **({"providers": ["cuda"]} | options))


def machine_of(session):
    return session._runner.plans.resources.providers[0].machine


def findings():
    """What trials have learnt since this was last called."""
    from refrt.providers.cuda.trials import FINDINGS

    return [FINDINGS.popleft() for _ in range(len(FINDINGS))]


def check(model, *feeds, tolerance=2e-6, targets=None, **options):
    """For each set of feeds, no compiled region may hand its run to the CPU. `targets` concerns only the JIT."""
    arbiter, session = Arbiter(Trial(model, feeds)), load(model, **options)
    twin = refrt.load(model, providers=["reference"], optimization="none")
    for number, feed in enumerate(feeds):
        outputs, wanted = session.run(feed), twin.run(feed)
        assert list(machine_of(session).fallback_reasons) == []
        assert arbiter.rule(number, [outputs[name] for name in arbiter.program.output_names]).deviations == []
        for name, value in outputs.items():
            assert_same(value, wanted[name], tolerance)
    return session


def check_node(name, *inputs, tolerance=2e-6, targets=None, **options):
    return check(*node_model(name, inputs, **options), tolerance=tolerance)
