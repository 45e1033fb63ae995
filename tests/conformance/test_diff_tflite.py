"""`refrt diff` on TFLite files, whose faults against LiteRT are narrowed to TFLite's own operators."""

import dataclasses

import numpy as np

from refrt_conformance.arbiter.trial import Arbiter, Trial, observe_here
from refrt_conformance.diff.examine import diagnose, hear
from refrt_conformance.diff.hearing import Hearing
from refrt_conformance.diff.labels import node_labels
from refrt_conformance.diff.repro import write_repro
from refrt_conformance.diff.summary import diagnosis_as_json
from refrt_conformance.diff.tflite_pieces import TflitePieces
from refrt_conformance.diff.witness import Witness
from tests.cli.calling import call
from tests.conformance.fakes import run_script
from tests.support import shared_data
from tests.tflite.building import Operator, Subgraph, Tensor, build, constant, result

X = np.float32([[-1, 0.5, 2]])


def chain():
    """Its signature has other names than its tensors, as a converter's has."""
    x, (a, b, c, y) = Tensor(X, name="x"), (result(shape=X.shape, name=name) for name in "abcy")
    steps = [("ABS", [x], [a]), ("SIN", [a], [b]), ("NEG", [b], [c]), ("ADD", [c, a], [y])]
    model = build(Subgraph([Operator(*step) for step in steps]), signatures=[("serving_default", 0, ["in"], ["out"])])
    return Trial(model, [{"x": X}])


class WrongSine(Witness):
    """LiteRT in this process, off by one wherever a model has a sine."""

    def observe(self, trial):
        seen = observe_here(self.backend, trial)
        has_sine = any(label.operator == "SIN" for label in node_labels(Arbiter(trial)))
        return dataclasses.replace(seen, outputs=[[y + has_sine for y in outputs] for outputs in seen.outputs])

    def optimizers(self, model):
        return []


def examine_wrong_sine(shrink_seconds):
    witness, arbiter = WrongSine(None, "litert"), Arbiter(chain())
    hearing = Hearing(witness, witness.observe(arbiter.trial))
    hear(arbiter, [hearing])
    return diagnose(arbiter, hearing, shrink_seconds)


def test_a_part_computes_what_it_does_in_the_whole():
    part = TflitePieces(chain()).cut([1, 3])
    assert list(part.feeds[0]) == ["a", "c"]
    (outputs,) = observe_here("litert", part).outputs
    np.testing.assert_allclose(outputs, [np.sin(abs(X)), abs(X) - np.sin(abs(X))], 1e-5)


def test_weights_are_unpacked_in_each_part_that_reads_them():
    x, weights, a, y = Tensor(X, name="x"), *(result(shape=X.shape, name=name) for name in "way")
    steps = [("DEQUANTIZE", [constant(X, np.float16)], [weights]), ("ABS", [x], [a]), ("ADD", [a, weights], [y])]
    pieces = TflitePieces(Trial(build(Subgraph([Operator(*step) for step in steps])), [{"x": X}]))
    parts = [[label.operator for label in node_labels(Arbiter(pieces.cut([node])))] for node in pieces.nodes]
    assert parts == [["ABS"], ["DEQUANTIZE", "ADD"]]


def test_a_fault_is_narrowed_to_its_operator():
    diagnosis = examine_wrong_sine(60)
    assert diagnosis_as_json(diagnosis)["nodes"] == [{"name": "b", "operator": "SIN"}]


def test_the_script_passes_once_the_fault_is_gone(tmp_path):
    diagnosis = examine_wrong_sine(0)
    write_repro(tmp_path, "litert", diagnosis.finding, timeout=300)
    script = run_script(tmp_path, "refrt")
    assert (script.returncode, "litert: passes" in script.stdout) == (0, True), script.stdout + script.stderr


def test_a_real_model():
    result = call("diff", shared_data("tflite") / "kws_dscnn_int8.tflite", "-b", "refrt:reference")
    assert (result.status, "litert is right" in result.out) == (0, True)
