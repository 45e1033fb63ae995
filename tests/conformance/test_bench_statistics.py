"""The gate's decisions on seeded, simulated timings."""

import collections
import itertools
import math
from pathlib import Path

import numpy as np
import pytest

from refrt._samples import digits
from refrt_conformance.bench import Engine, Timing, gate, turns
from refrt_conformance.bench.checks import Measure, Thresholds, Verdict, decide
from refrt_conformance.bench.intervals import looks
from refrt_conformance.bench.subjects import Subject

RISK = 0.05


def wandering(rng, count, correlation=0.5):
    steps = rng.standard_normal(count)
    return np.array(list(itertools.accumulate(steps, lambda last, step: correlation * last + step)))


NOISES = {
    "normal": lambda rng, count: rng.standard_normal(count),
    "heavy tails": lambda rng, count: rng.standard_t(2, count),
    "two layouts": lambda rng, count: np.subtract(*4 * rng.integers(0, 2, (2, count))) + rng.normal(0, 0.2, count),
    "long spells": wandering,
}


def verdicts(noise, ratio, trials, rounds=40):
    rng = np.random.default_rng(0)
    samples = (ratio * np.exp(0.02 * NOISES[noise](rng, rounds)) for _ in range(trials))
    return collections.Counter(decide(Measure.TIME, "", list(each), 1.05, RISK, 5).verdict for each in samples)


def test_one_interval_by_hand():
    """The first look spends a sixth of the risk. The assumed correlation of 1/3 doubles the variance."""
    (interval,) = looks(np.exp([0.1, -0.1, 0.1, -0.1, 0]), risk=0.3, first=5)
    assert (interval.ratio, math.log(interval.high)) == pytest.approx((1, 2.7764 * 0.1 * math.sqrt(2 / 5)), rel=1e-4)


@pytest.mark.parametrize("noise", NOISES)
def test_looking_after_every_round_keeps_the_risk(noise):
    """At the threshold itself, each decision is a mistake."""
    found = verdicts(noise, 1.05, 400)
    assert found[Verdict.FAIL] + found[Verdict.PASS] <= 400 * RISK


@pytest.mark.parametrize("noise", NOISES)
def test_a_slowdown_is_caught_and_an_equal_engine_is_not_failed(noise):
    assert verdicts(noise, 1.15, 100)[Verdict.FAIL] >= 95
    assert verdicts(noise, 1, 100)[Verdict.FAIL] == 0


def test_too_little_data_is_no_pass():
    assert decide(Measure.TIME, "", [0.5], 1.05, RISK, 1).verdict == Verdict.ERROR
    assert decide(Measure.MEMORY, "", [], 1.05, RISK, 5).verdict == Verdict.ERROR


class Machine:
    """Stands in for the engines' processes and the clock. An engine's options say how it behaves."""

    def __init__(self, monkeypatch, drift=0.0, luck=0.0, first_pick=1.0, preemption=0.0):
        self.rng, self.now, self.started = np.random.default_rng(0), 0.0, 0
        self.drift, self.luck, self.first_pick, self.preemption = drift, luck, first_pick, preemption
        monkeypatch.setattr(turns, "EngineProcess", lambda engine, *_: Process(self, engine))
        monkeypatch.setattr(turns, "random", type("Seeded", (), {"SystemRandom": lambda: self}))
        for module, clock in ((turns, "perf_counter"), (gate, "monotonic")):
            monkeypatch.setattr(module, clock, lambda: self.now)

    def sample(self, items, count):
        return self.rng.permutation(items).tolist()

    def gate(self, models=1, memory=None, time_limit=60, **behaviour):
        sources = {str(n): lambda: Subject(Path(digits.MODEL), [{}]) for n in range(models)}
        rules = gate.Rules(Thresholds(1.05, memory), time_limit=time_limit)
        return gate.run_gate(sources, [Engine("refrt", behaviour), Engine("onnxruntime")], turns.Schedule(1), rules)


class Process:
    def __init__(self, machine, engine):
        self.machine, self.name, self.behaviour, self.runs = machine, engine.name, engine.options, 0

    def prepare(self, *_):
        machine = self.machine
        machine.started += 1
        self.time = 0.01 * self.behaviour.get("time", 1) * math.exp(machine.rng.normal(0, machine.luck))
        self.time *= machine.first_pick if machine.started % 2 else 1

    def take_turn(self, seconds, passes):
        machine, times = self.machine, []
        while sum(times) < seconds:
            self.runs += 1
            time = self.time * (1 + machine.drift * machine.now) * (1 + 0.002 * machine.rng.random())
            time *= self.behaviour.get("every_fourth", 1) if self.runs % 4 == 0 else 1
            times.append(time + 0.008 * (machine.rng.random() < machine.preemption))
            machine.now += times[-1]
        return times

    def finish(self):
        peak = int(1e8 * self.behaviour.get("peak", 1) + self.machine.rng.integers(1e6))
        return Timing(self.name, "", 0, 0, 0, [{}], peaks=[peak]), [{}]

    def close(self):
        pass


@pytest.mark.parametrize("trouble", [{"drift": 0.3}, {"luck": 0.02}, {"first_pick": 1.08}, {"preemption": 0.5}])
def test_the_machine_decides_nothing(monkeypatch, trouble):
    machine = Machine(monkeypatch, **trouble)
    assert [machine.gate(time_limit=200, time=time)[0].verdict for time in (1, 1.15)] == [Verdict.PASS, Verdict.FAIL]


def test_a_slowdown_of_only_some_runs_is_caught(monkeypatch):
    (outcome,) = Machine(monkeypatch).gate(every_fourth=2)
    assert [check.measure for check in outcome.checks if check.verdict == Verdict.FAIL] == [Measure.MEAN_TIME]


def test_memory_is_gated_by_itself(monkeypatch):
    machine = Machine(monkeypatch)
    assert machine.gate(memory=1.05)[0].verdict == Verdict.PASS
    (outcome,) = machine.gate(memory=1.05, peak=1.1)
    assert [check.measure for check in outcome.checks if check.verdict == Verdict.FAIL] == [Measure.MEMORY]


def test_undecided_models_share_the_time_limit(monkeypatch):
    machine = Machine(monkeypatch, luck=0.05)
    outcomes = machine.gate(models=3, time_limit=30, time=1.05)
    rounds = [len(outcome.timings[0].rounds) for outcome in outcomes]
    assert {outcome.verdict for outcome in outcomes} == {Verdict.UNDECIDED}
    assert min(rounds) >= max(rounds) - 1 > 10
    assert machine.now < 15 * 1.2 + 30 + 1.2


def test_more_models_widen_each_interval(monkeypatch):
    alone, among_many = (Machine(monkeypatch, luck=0.05).gate(count, time_limit=0)[0].checks[0] for count in (1, 10))
    assert alone.ratios == among_many.ratios
    assert math.log(among_many.interval.high / alone.interval.ratio) > 1.5 * math.log(
        alone.interval.high / alone.interval.ratio
    )
