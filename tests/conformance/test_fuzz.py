import numpy as np
import onnx
import pytest

from refrt.compiler.ir.tensors import UntraceableError
from refrt_conformance import folders
from refrt_conformance.arbiter.trial import Arbiter, Trial, observe_here
from refrt_conformance.fuzz.builder import Builder
from refrt_conformance.fuzz.generate import RECIPES, generate
from refrt_conformance.runner import judge_case
from tests.cli.calling import call
from tests.conformance import fakes
from tests.support import node_model


def test_a_seed_and_a_number_fix_the_graph_and_its_feeds():
    one, again, other = generate(5, 9), generate(5, 9), generate(6, 9)
    assert one.model == again.model != other.model
    np.testing.assert_equal(one.feeds, again.feeds)


def test_every_recipe_makes_valid_nodes():
    for recipe in RECIPES:
        builders = [Builder(str(seed)) for seed in range(12)]
        for builder in builders:
            with builder.attempt():
                recipe(builder)
        grown = [builder.finish() for builder in builders if len(builder)]
        assert grown, recipe.__name__
        for trial in grown:
            onnx.checker.check_model(trial.model, full_check=True)


@pytest.fixture(scope="module")
def trials():
    return [generate(0, number, 12) for number in range(100)]


def test_graphs_are_varied_and_onnxruntimes_rounding_is_seldom_a_finding(trials):
    arrays = [array for trial in trials for feeds in trial.feeds for array in feeds.values()]
    assert len({node.op_type for trial in trials for node in trial.model.graph.node}) > 60
    assert any(len({feeds[name].shape for feeds in trial.feeds}) > 1 for trial in trials for name in trial.feeds[0])
    assert any(array.size == 0 for array in arrays)
    assert any(np.isnan(array).any() for array in arrays)
    assert len({array.dtype for array in arrays}) >= 6
    # onnxruntime has real faults among these, so some findings are due.
    faults = [Arbiter(trial).fault(observe_here("onnxruntime", trial)) for trial in trials]
    assert sum(fault is not None and fault.kind == "wrong values" for fault in faults) <= 4


def test_the_default_providers_agree_with_literal_execution(tmp_path):
    result = call("fuzz", "--graphs", 25, "--nodes", 15, "-j", 1, "--out", tmp_path / "found", "--json", "-")
    assert (result.status, result.report["counts"]["agreed"]) == (0, 25), result.err
    assert not (tmp_path / "found").exists()


def test_graphs_hold_control_flow_sequences_and_strings(trials):
    nodes = [node for trial in trials for node in trial.model.graph.node]
    assert {"If", "Loop", "Scan", "SequenceInsert"} <= {node.op_type for node in nodes}
    assert any(tensor.data_type == onnx.TensorProto.STRING for t in trials for tensor in t.model.graph.initializer)


def test_a_run_that_the_jit_leaves_to_the_reference_kernels_is_noted(monkeypatch):
    model, feeds = node_model("Sin", [np.float32([1, 2])])
    assert not observe_here("refrt", Trial(model, [feeds])).fell_back
    monkeypatch.setattr("refrt.compiler.traces.Traces._trace", untraceable)
    assert observe_here("refrt", Trial(model, [feeds])).fell_back


def untraceable(*_):
    raise UntraceableError("not today")


def test_a_planted_fault_is_shrunk_grouped_and_saved(tmp_path):
    backend = fakes.named(fakes.CrashesOnSqrt)
    with_root = (n for n in range(200) if any(node.op_type == "Sqrt" for node in generate(0, n, 10).model.graph.node))
    due = [next(with_root), next(with_root)]
    result = call(
        "fuzz", "-b", backend, "--graphs", due[1] + 1, "--nodes", 10, "-j", 2, "--out", tmp_path, "--json", "-"
    )
    (finding,) = result.report["findings"]
    assert (result.status, finding["name"], finding["fault"]) == (1, backend, "crash")
    assert finding["graphs"] == due
    (case,) = folders.load(tmp_path).cases
    assert case.operator == "Sqrt"
    assert judge_case("refrt:reference", case)[0] == "pass"


def test_a_run_that_tried_nothing_is_exit_2(tmp_path):
    result = call("fuzz", "--seconds", "1e-9", "--out", tmp_path)
    assert (result.status, "no graph ran" in result.err) == (2, True)
