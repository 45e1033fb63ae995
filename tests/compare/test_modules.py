"""All of the comparison with a module that needs no torch. A module is played by NumPy, and writes its own trace."""

import contextlib
import sys

import numpy as np
import pytest

from refrt.errors import UnsupportedError
from refrt_conformance.arbiter.precision import STRICT
from refrt_conformance.compare import compare_module
from refrt_conformance.compare.modules import compare_source
from refrt_conformance.compare.scopes import described_program, scopes_of, source_line
from refrt_conformance.compare.trace import ModuleCall, Read, Result, Trace
from tests.convert.models import model, normal, weight

W, X = weight(1), np.abs(normal(2, 16))


class Played:
    """A stem, a gate with two children, and a head. `gate` is the forward of the second."""

    def __init__(self, gate, x=X):
        self.gate, self.is_training = gate, False
        self.inputs = self.tensors = {"x": x}
        self.paths = {path: path for path in ("", "stem", "gate", "gate.a", "gate.b", "head")}

    def __call__(self, changed):
        self.trace, self.active = Trace(), None
        with self.module("") as whole:
            x = self.compute("input", changed.get("x", self.tensors["x"]))
            h = self.child("stem", np.tanh, x)
            with self.module("gate") as gate:
                gate.results = [self.gate(self, h)]
            whole.results = [self.child("head", lambda x: x @ W, gate.results[0])]
        self.trace.outputs = {"0": whole.results[0]}
        return self.trace

    @contextlib.contextmanager
    def module(self, path):
        self.active = call = ModuleCall(path, "Module", self.active)
        yield call
        self.trace.calls.append(call)
        self.active = call.parent

    def compute(self, operation, array, *sources):
        self.trace.results.append(Result(array, self.active, operation, list(sources)))
        return self.trace.results[-1]

    def child(self, path, function, x):
        with self.module(path) as call:
            call.results = [self.compute("operation", function(x.array), x)]
        return call.results[0]

    def ask(self, answer):
        self.trace.reads.append(Read(self.active, "net.py:7", str(answer), len(self.trace.results)))
        return answer


def export(middle="g = Sin(h)", scope="/gate/a", form="torchscript", rows="2"):
    made = model(
        f"h = Tanh(x) {middle} y = MatMul(g, w)", f"(float[{rows}, 16] x) => (float[?, 16] y)", w=W, two=[2, 16]
    )
    for node in made.graph.node:
        place = {"h": "/stem", "y": "/head"}.get(node.name, scope)
        if form == "torchscript":
            node.name = f"{place}/{node.op_type}"
        elif form == "dynamo":
            atoms = place.split("/")[1:]
            scopes = [".".join(atoms[:end]) for end in range(len(atoms) + 1)]
            node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str([*scopes, "operator"]))
            node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value='File "net.py", line 9, in forward')
    return described_program(made)


def compared(gate, program, x=X, tolerance=None):
    return compare_source(Played(gate, x), program, tolerance, STRICT)


def first(m, h):
    return m.child("gate.a", np.sin, h)


@pytest.mark.parametrize("form", ["torchscript", "dynamo", "bare"])
@pytest.mark.parametrize(
    "otherwise",
    [lambda m, h: m.child("gate.b", np.cos, h), lambda m, h: h, lambda m, h: m.compute("neg", -h.array, h)],
    ids=["another child", "nothing", "own code"],
)
def test_a_baked_branch_is_found_even_on_the_example_that_was_traced(form, otherwise):
    def gate(m, h):
        return first(m, h) if m.ask(h.array.sum() > 0) else otherwise(m, h)

    for x, words in ((-X, "(Module)."), (X, 'with "x" negated.')):
        result = compared(gate, export(form=form), x)
        assert (bool(result), result.module, result.source) == (False, "gate", "net.py:7"), str(result)
        assert result.findings[0].endswith(words)


def test_branches_that_meet_on_one_input_are_told_apart_on_another():
    def gate(m, h):
        return first(m, h) if m.ask(h.array.sum() > 0) else m.compute("full_like", np.sin(np.tanh(-X)), h)

    assert compared(gate, export()).module == "gate"


def test_a_sound_export_agrees_and_a_branch_that_never_turned_is_said():
    assert str(compared(first, export(rows="N"))) == "The model agrees with the module to within rounding."
    result = compared(lambda m, h: first(m, h) if m.ask(h.array.max() < 2) else h, export())
    assert (result.agrees, "net.py:7" in result.notes[0]) == (True, True)


def test_a_child_that_is_slightly_wrong_is_named_with_the_exporters_line():
    def gate(m, h):
        return m.child("gate.a", lambda x: np.sin(x) * np.float32(1.001), h)

    result = compared(gate, export(form="dynamo"))
    assert (result.module, result.source, result.node) == ("gate.a", "net.py:9", "g")
    assert compared(gate, export(), tolerance=0.01)


def test_a_result_that_the_exporter_folded_away_is_not_blamed():
    def gate(m, h):
        doubled = m.child("gate.b", lambda x: x * 2, h)
        right = m.child("gate.a", lambda x: np.sin(x / 2), doubled)
        return m.compute("add", right.array + doubled.array, right, doubled)

    assert compared(gate, export()).module == "gate"


def test_a_transposition_that_the_exporter_merged_is_not_blamed():
    def gate(m, h):
        moved = m.compute("transpose", h.array.T, h)
        wrong = m.child("gate.a", np.cos, h)
        return m.compute("add", wrong.array + moved.array.T, wrong, moved)

    assert compared(gate, export("s = Sin(h) g = Add(s, h)")).module == "gate.a"


def test_a_baked_size_is_traced_although_the_model_stops():
    result = compared(
        lambda m, h: m.compute("reshape", h.array * 1, h), export("g = Reshape(h, two)", "/gate", rows="N")
    )
    assert (result.module, "has size 4" in result.findings[0], "does not run" in str(result)) == ("gate", True, True)


def test_an_output_that_the_module_lacks_is_no_agreement():
    both = model("h = Tanh(x) g = Sin(h) y = MatMul(g, w)", "(float[2, 16] x) => (float[2, 16] h, float[2, 16] y)", w=W)
    result = compared(first, described_program(both))
    assert (result.agrees, result.module, '"h"' in str(result)) == (False, None, True)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("/Add", ""),
        ("/l.0/fc_1/Add", "l.0.fc_1"),
        ("/l.0/fc_1_1/Add", "l.0.fc_1"),
        ("/l.0_1/Mul", "l.0"),
        ("/l.0/k_2/Tanh", "l.0.d.k"),
        ("/l.1/l.1.0/l.1.0.0/Sigmoid", "l.1.0.0"),
        ("/wrapper/l.0/fc/Add", "l.0.fc"),
    ],
)
def test_the_names_that_torchscript_gives_lead_to_modules(name, path):
    made = model("y = Tanh(x)")
    made.graph.node[0].name = name
    made.graph.node[0].doc_string = "/lib/torch/nn/modules/linear.py(134): forward\nnet.py(8): forward\nrun.py(3): main"
    graph = described_program(made).graph
    assert scopes_of(graph, ["l.0.fc", "l.0.fc_1", "l.0.d.k", "l.1.0.0"]) == {graph[0]: path}
    assert source_line(graph[0]) == "net.py:8"


def test_torch_is_asked_for_only_when_it_is_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "refrt_conformance.compare.recording", raising=False)
    with pytest.raises(UnsupportedError, match="Install torch"):
        compare_module(object(), (), model("y = Tanh(x)"))
