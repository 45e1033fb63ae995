import contextlib
import math
import os
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

from refrt import ProviderError
from refrt._samples import digits
from refrt_conformance.bench import Engine, Timing, distances, measure
from refrt_conformance.bench.processes import EngineProcess
from tests.cli.calling import call, eventually, state_of
from tests.support import parse_model, shared_data

QUICKLY = ["--rounds", 2, "--runs", 3, "--threads", 1, "-p", "reference"]


def test_engines_are_timed_and_compared():
    result = call("bench", digits.MODEL, "--against", "onnxruntime", *QUICKLY, "--max-ratio", 0, "--json", "-")
    (ours, theirs), (comparison,) = result.report["engines"], result.report["comparisons"]
    assert (ours["name"], theirs["name"], ours["runs"], theirs["runs"]) == ("refrt", "onnxruntime", 6, 6)
    assert 0 < ours["min"] <= ours["p10"] <= ours["median"] <= ours["p90"] <= ours["p99"]
    assert comparison["ratio"] == ours["median"] / theirs["median"]
    assert (comparison["agrees"], comparison["fast_enough"], result.status) == (True, False, 1)


def test_different_answers_are_a_finding(tmp_path):
    onnx.save(parse_model("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }"), tmp_path / "m.onnx")
    result = call("bench", tmp_path / "m.onnx", "--against", "onnxruntime", *QUICKLY, "--rounds", 1)
    assert result.status == 1
    assert 'The outputs differ: "y"' in result.out


def test_a_pass_runs_every_feed():
    workload = [{"pixels": digits.held_out()["pixels"][:size]} for size in (1, 4, 2)]
    (timing,) = measure(digits.MODEL, workload, [Engine("onnxruntime", label="peer")], rounds=2, seconds=0)
    assert [len(outputs["probabilities"]) for outputs in timing.outputs] == [1, 4, 2]
    assert (timing.engine, [len(turn) for turn in timing.rounds]) == ("peer", [1, 1])


def test_a_waiting_engine_is_suspended_and_failures_are_reported():
    with contextlib.closing(EngineProcess(Engine("onnxruntime", label="peer"), 1, 60)) as process:
        with pytest.raises(ProviderError, match="peer failed: NoSuchFile"):
            process.prepare(Path("absent.onnx"), [{}], 0)
        assert eventually(lambda: state_of(process.worker.pid) == "T")
        os.kill(process.worker.pid, signal.SIGKILL)
        with pytest.raises(ProviderError, match="ended unexpectedly"):
            process.take_turn(0, 1)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (np.float32([3, 5]), np.float32([3, 4]), 0.2),
        (np.float32([np.nan, np.inf, 0]), np.float32([np.nan, np.inf, 0]), 0),
        (np.float32([np.nan, 1]), np.float32([1, 1]), math.inf),
        (np.float32([1]), np.float32([0]), math.inf),
        (np.float32([[1]]), np.float32([1]), math.inf),
        (np.array(["a"], object), np.array(["b"], object), math.inf),
        ([{1: np.float32(3)}], [{1: 2.0}], 0.5),
    ],
)
def test_distances(ours, theirs, expected):
    timings = [Timing("", "", 0, 0, 0, [{"y": value}]) for value in (ours, theirs)]
    assert distances(*timings) == {"y": pytest.approx(expected)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--against", "onnxruntim"], 'Did you mean "onnxruntime"'),
        (["--against", "litert"], "does not run ONNX"),
        (["--max-ratio", 1], "--max-ratio needs"),
        (["--tolerance", 1], "--tolerance needs"),
        (["--runs", 1, "--seconds", 2], "Leave one"),
        (["--max-memory-ratio", 1], "--max-memory-ratio needs"),
        (["--against", "refrt", "--time-limit", 1], "--time-limit needs a threshold"),
        (["--against", "refrt", "--max-ratio", "inf"], "finite"),
        (["--against", "refrt", "--confidence", 95], "Write 0.99"),
        (["-b", "onnxruntime", "-p", "jit"], 'for the engine "refrt"'),
        (["--against-python", "absent"], "is no Python"),
        (["-b", "command:absent"], "cannot be run"),
        (["-b", "absent:Backend"], "No module named 'absent'"),
        (["--cases", "."], "holds no case"),
    ],
)
def test_impossible_comparisons_are_refused(arguments, message):
    result = call("bench", digits.MODEL, *arguments)
    assert result.status == 2
    assert message in result.err


def test_a_quantized_tflite_model_agrees_with_litert():
    pytest.importorskip("ai_edge_litert")
    model = shared_data("tflite") / "mobilenet_v2_int8.tflite"
    result = call("bench", model, "--against", "litert", *QUICKLY, "--rounds", 1, "--json", "-")
    (comparison,) = result.report["comparisons"]
    assert (result.status, comparison["agrees"], comparison["decided"]) == (0, True, True)
    assert max(comparison["errors"].values()) > 1e-3
