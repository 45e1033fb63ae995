"""Tests the judge of `refrt diff`: plants faults in a wrapped onnxruntime, and counts what it finds and places.

    python tools/plant_faults.py EXPORTED [NAME ...] [--faults N] [--fused N] [--seed N]

EXPORTED is the folder of tools/export_models.py. Each model also goes through the sound backends, which must raise no
alarm. Exit 1: a false alarm, or a fault of over 1,000 units that was not found and placed.
"""

import argparse
import math
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import models
import numpy as np
import onnx
from planted import KINDS, Fault, Faulty, Site, Sound

from refrt.model import graphs
from refrt.values import dtypes
from refrt_conformance.arbiter.precision import limits, rounds, unit
from refrt_conformance.arbiter.program import read
from refrt_conformance.arbiter.trial import Arbiter, Trial
from refrt_conformance.comparison import widened
from refrt_conformance.diff import summary
from refrt_conformance.diff.examine import diagnose, hear
from refrt_conformance.diff.findings import Verdict
from refrt_conformance.diff.hearing import Hearing
from refrt_conformance.diff.pieces import pieces_of
from refrt_conformance.diff.witness import Witness
from refrt_conformance.distance import distances
from refrt_conformance.randomness import RANDOM_OPERATORS
from refrt_conformance.results import Status
from refrt_conformance.runner import judge_case

MUST_FIND = 1000
_SIZES = (3e-5, 2e-4, 5e-4, 1e-2, 1.0)
_SUMS = (
    "AveragePool",
    "Conv",
    "ConvTranspose",
    "CumSum",
    "Gemm",
    "GlobalAveragePool",
    "MatMul",
    "ReduceMean",
    "ReduceSum",
)
_TYPES = (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.UINT8, dtypes.INT8, dtypes.INT32)
_SHRINK_SECONDS = 60

MODELS = {
    "resnet50": lambda exported: (exported / "resnet50.onnx", [np.random.default_rng(0).random((1, 3, 224, 224), "f")]),
    "minilm": lambda _: (models.minilm(), models.minilm_feeds()),
    "minilm_float16": lambda _: (models.minilm_float16(), models.minilm_feeds()),
    "minilm_quantized": lambda _: (models.minilm_quantized(), models.minilm_feeds()),
    "piper": lambda _: (models.piper(), models.piper_feeds(20)),
    "silero_vad": lambda _: (models.silero_vad(), models.silero_vad_feeds()),
}


@dataclass
class Outcome:
    fault: Fault
    units: float
    found: bool
    placed: bool


class PastItsDraws(Witness):
    """OpenVINO's normal draws are truly skewed (conformance/peer-faults). That must not end its hearing."""

    def call(self, function, *arguments):
        return (Status.DECLINED, "") if function is judge_case else super().call(function, *arguments)


def choose_faults(arbiter: Arbiter, sound: Sound, count: int, only_fused: bool, seed: int) -> list[tuple[Fault, float]]:
    """Faults that change their node's result, each with the units by which it does. Kinds take turns."""
    rng, places = random.Random(f"{seed}/{only_fused}"), {}
    for pieces in pieces_of(arbiter):
        for node in pieces.members:
            source = node.inputs[0] and node.inputs[0].producer() if node.inputs else None
            if (site := _site(node, pieces.traces[0])) and (not only_fused or source in pieces.members):
                places[site] = pieces, node
    fitting = {name: sites for name, kind in KINDS.items() if (sites := list(filter(kind.fits, places)))}
    chosen = {}
    for attempt in range(10 * count):
        if len(chosen) == count:
            break
        kind = list(fitting)[attempt % len(fitting)]
        operator = rng.choice(sorted({site.operator for site in fitting[kind]}))
        site = rng.choice([site for site in fitting[kind] if site.operator == operator])
        size = rng.choice(_SIZES) if kind in ("edge element", "scaled result", "wrong constant") else 0.0
        if units := _units_moved(*places[site], sound, Fault(kind, site, size)):
            chosen[Fault(kind, site, size, only_fused)] = units
    return list(chosen.items())


def _site(node, values) -> Site | None:
    y = values[node.outputs[0]]
    is_plain = not graphs.subgraphs(node) and node.op_type not in RANDOM_OPERATORS
    if not (is_plain and isinstance(y, np.ndarray) and y.size and y.dtype in _TYPES):
        return None
    floats = tuple(at for at, v in enumerate(node.inputs) if v is not None and read(v, values).dtype == y.dtype)
    constants = tuple(at for at in floats if node.inputs[at].const_value is not None)
    return Site(node.outputs[0].name, node.op_type, dtypes.to_code(y.dtype), floats, constants)


def _units_moved(pieces, node, sound: Sound, fault: Fault) -> float:
    """By the plain definition of a unit, which owes nothing to the judge's table. A changed integer is endless."""
    alone = pieces.cut([node], as_written=True)
    answers = sound.observe(alone), Faulty(None, sound.witness.backend, sound=sound, fault=fault).observe(alone)
    if not all(answer.outputs for answer in answers) or pieces.results_of([node])[0] is not node.outputs[0]:
        return 0.0
    right, wrong = (answer.outputs[0][0] for answer in answers)
    if right.shape != wrong.shape or not rounds(right.dtype):
        return 0.0 if np.array_equal(right, wrong) else math.inf
    inputs, size = [read(value, pieces.traces[0]) for value in node.inputs], np.abs(widened(right))
    if node.op_type in _SUMS:
        size = pieces.program.kernel(node, True)(*(abs(x) if rounds(getattr(x, "dtype", None)) else x for x in inputs))[
            0
        ]
    elif node.op_type == "Softmax":
        size = size * (1 + inputs[0].max(-1, keepdims=True) - np.maximum(widened(inputs[0]), -1e4))
    with np.errstate(all="ignore"):
        one = np.maximum(unit(right.dtype) * np.nan_to_num(size, posinf=0), float(limits(right.dtype).smallest_normal))
        return float(np.max(distances(right, wrong) / one))


def try_model(trial: Trial, count: int, fused: int, seed: int, backends: list[str]) -> tuple[list[Outcome], list[str]]:
    """The outcome of each fault, and the false alarms."""
    arbiter, sound = Arbiter(trial), Sound("onnxruntime")
    faults = choose_faults(arbiter, sound, count, False, seed) + choose_faults(arbiter, sound, fused, True, seed)
    witnesses = [Faulty(None, "onnxruntime", sound=sound, fault=fault) for fault, _ in faults]
    witnesses += [(PastItsDraws if name == "openvino" else Witness)(None, name) for name in backends]
    hearings = [Hearing(witness, witness.observe(trial)) for witness in witnesses]
    hear(arbiter, [hearing for hearing in hearings if not hearing.observation.refused])
    outcomes, alarms = [], []
    for (fault, units), hearing in zip(faults, hearings, strict=False):
        is_alone = hearing.evidence and len(hearing.evidence.arbiter.program.graph) == 1
        finding = diagnose(arbiter, hearing, 0 if is_alone else _SHRINK_SECONDS).finding
        blamed = [node.outputs[0].name for node in finding.arbiter.program.graph] if finding else []
        placed = fault.site.output in blamed and len(blamed) <= 1 + fault.only_fused
        outcomes.append(Outcome(fault, units, finding is not None, placed))
    for hearing in hearings[len(faults) :]:
        if hearing.observation.refused:
            print(f"  {hearing.witness.backend} does not run this model")
        elif (diagnosis := diagnose(arbiter, hearing, _SHRINK_SECONDS)).verdict not in (Verdict.ROUNDING, Verdict.OPEN):
            alarms.append("\n  ".join(summary.explain(diagnosis)))
    return outcomes, alarms


def report(name: str, outcomes: list[Outcome]) -> None:
    for only_fused, title in (False, "in a node"), (True, "in a fusion"):
        if some := [outcome for outcome in outcomes if outcome.fault.only_fused == only_fused]:
            large = [outcome for outcome in some if outcome.units > MUST_FIND]
            missed = max((outcome.units for outcome in some if not outcome.found), default=0)
            print(
                f"{name:17} {title:12} {len(some):4} planted, {sum(o.found for o in some):4} found, "
                f"{sum(o.placed for o in some):4} placed; over {MUST_FIND:,} units: {len(large):4} planted, "
                f"{sum(o.placed for o in large):4} placed; the largest missed: {missed:,.0f} units",
                flush=True,
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("exported", type=Path, metavar="EXPORTED")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--faults", type=int, default=40, metavar="N", help="in a node, for each model")
    parser.add_argument("--fused", type=int, default=4, metavar="N", help="that show only in a fusion, for each model")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument("--sound", nargs="*", default=["onnxruntime", "openvino", "refrt:jit"], metavar="BACKEND")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in MODELS]:
        parser.error(f"no model is called {unknown[0]}; choose from {', '.join(MODELS)}")
    everything, alarms = [], []
    for name in given.names or MODELS:
        path, feeds = MODELS[name](given.exported)
        model = onnx.load(path)
        feeds = feeds if isinstance(feeds, dict) else {model.graph.input[0].name: feeds[0]}
        outcomes, own = try_model(Trial(model, [feeds]), given.faults, given.fused, given.seed, given.sound)
        report(name, outcomes)
        for outcome in outcomes:
            if outcome.units > MUST_FIND and not outcome.placed:
                print(f"  {'MISPLACED' if outcome.found else 'MISSED'}: {outcome.units:,.0f} units, {outcome.fault}")
        for alarm in own:
            print(f"  ALARM: {alarm}")
        everything, alarms = everything + outcomes, alarms + own
    report("all", everything)
    print(f"{len(alarms)} alarms for {', '.join(given.sound) or 'no sound backend'}")
    return int(bool(alarms) or any(o.units > MUST_FIND and not (o.placed or o.fault.only_fused) for o in everything))


if __name__ == "__main__":
    sys.exit(main())
