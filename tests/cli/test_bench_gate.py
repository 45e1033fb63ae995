"""`refrt bench` as a gate, on engines with planted faults. No test here depends on how fast the machine is."""

import json
import sys
import sysconfig
import venv
from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import onnx
import pytest

from refrt._feeds import write_data_set
from refrt_conformance.arbiter import program
from refrt_conformance.bench import ci, referee
from refrt_conformance.bench.checks import Measure, Thresholds, decide
from refrt_conformance.bench.engines import Engine
from refrt_conformance.bench.gate import Outcome, Rules
from refrt_conformance.bench.report import Report
from refrt_conformance.stopwatch.values import packed, unpacked
from tests.cli.calling import call
from tests.conformance.browser import open_page
from tests.support import parse_model

ONCE = ["--rounds", 1, "--runs", 2, "--warmup", 0]
ENGINE = """
import os, time
import numpy as np

class Sound:
    runs = 0
    @classmethod
    def prepare(cls, model, device):
        return cls()
    def run(self, inputs):
        self.runs += 1
        return [self.compute(inputs[0])]
    def compute(self, x):
        return np.exp(x)

class Rounded(Sound):
    def compute(self, x):
        return np.nextafter(np.exp(x), np.float32(9e9))

class Wrong(Sound):
    def compute(self, x):
        return np.exp(x) * np.float32(1.01)

class WrongLater(Sound):
    def compute(self, x):
        return np.exp(x) * (self.runs < 5)

class Crashing(Sound):
    def compute(self, x):
        return os.abort() if self.runs > 3 and x.size == 3 else np.exp(x)

class Hanging(Sound):
    def compute(self, x):
        time.sleep(600)

class Hungry(Sound):
    def compute(self, x):
        return np.ones(100 << 20, np.uint8).all() * np.exp(x)
"""


@pytest.fixture(autouse=True)
def engines(in_a_scratch_folder):
    Path("engine.py").write_text(ENGINE)


def case(folder, size=4, data_sets=1, scale=1):
    Path(folder).mkdir(parents=True)
    onnx.save(parse_model(f"g (float[{size}] x) => (float[{size}] y) {{ y = Exp(x) }}"), f"{folder}/model.onnx")
    for number in range(data_sets):
        x = np.arange(size, dtype=np.float32) / 3 + number
        write_data_set(f"{folder}/test_data_set_{number}", "input", {"x": x})
        write_data_set(f"{folder}/test_data_set_{number}", "output", {"y": np.exp(x) * np.float32(scale)})
    return f"{folder}/model.onnx"


def bench(*arguments):
    result = call("bench", *arguments, *ONCE, "--json", "-")
    found = {(check["model"], check["measure"]): check for check in result.report["checks"]}
    return result, found


@pytest.mark.parametrize(("backend", "words"), [("Wrong", "is off by more"), ("WrongLater", "does not repeat")])
def test_a_wrong_engine_fails_however_fast_it_is(backend, words):
    model = case("a")
    result, found = bench(model, "-b", f"engine:{backend}", "--against", "engine:Sound")
    assert (result.status, result.report["verdict"]) == (1, "fail")
    assert f"engine:{backend} {words}" in found[model, "outputs"]["detail"]


def test_engines_that_are_wrong_alike_fail_on_a_case():
    case("a")
    result, found = bench("a", "-b", "engine:Wrong", "--against", "engine:Wrong")
    assert (result.status, found["a", "outputs"]["verdict"]) == (1, "fail")


def test_random_values_are_not_blamed_on_an_engine():
    onnx.save(parse_model("g (float[4] x) => (float[4] y) { y = RandomNormalLike(x) }"), case("a"))
    result, found = bench("a", "-b", "onnxruntime")
    assert (result.status, "draws random values" in found["a", "outputs"]["detail"]) == (2, True)


def test_a_crash_costs_one_case_and_is_no_pass():
    case("cases/a", size=3), case("cases/b")
    result, found = bench("cases", "-b", "engine:Crashing", "--junit", "r.xml")
    assert (result.status, [model["verdict"] for model in result.report["models"]]) == (2, ["error", "not gated"])
    assert "signal 6" in found["cases/a", "run"]["detail"]
    assert found["cases/b", "outputs"]["verdict"] == "pass"
    assert [suite.get("errors") for suite in ElementTree.parse("r.xml").getroot()] == ["1", "0"]


def test_a_hang_is_an_error():
    result = call("bench", case("a"), "-b", "engine:Hanging", "--timeout", 1)
    assert (result.status, "no answer within 1 s" in result.err) == (2, True)


def test_one_float64_program_serves_all_peers_and_data_sets(monkeypatch):
    built = []
    monkeypatch.setattr(referee, "Program", lambda *arguments: built.append(1) or program.Program(*arguments))
    case("a", data_sets=3)
    result, _ = bench("a", "-b", "engine:Rounded", "--against", "engine:Sound", "--against", "onnx.reference")
    assert (result.status, len(result.report["comparisons"]), len(built)) == (0, 2, 1)


def test_more_memory_fails_the_gate():
    model = case("a")
    result, found = bench(model, "-b", "engine:Hungry", "--against", "engine:Sound", "--max-memory-ratio", 1.1)
    assert (result.status, found[model, "memory"]["verdict"], found[model, "time"]["verdict"]) == (
        1,
        "fail",
        "not gated",
    )


def test_undecided_is_said_and_can_be_refused():
    """With two rounds and this confidence, no interval is narrow enough."""
    same = ["-b", "engine:Sound", "--against", "engine:Sound", "--max-ratio", 1, "--confidence", 1 - 1e-9]
    result, _ = bench(case("a"), *same, "--time-limit", 0, "--require-decision")
    assert (result.status, result.report["verdict"]) == (2, "undecided")
    assert result.report["comparisons"][0]["fast_enough"] is None
    assert "Undecided is not a pass" in result.err


def test_another_environment_needs_no_refrt():
    venv.create("old", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": "old"}))
    (site / "shared.pth").write_text(str(Path(np.__file__).parents[1]))
    for name in ("refrt", "refrt_conformance"):
        (site / f"{name}.py").write_text("raise ImportError('not here')")
    (site / "engine.py").write_text(ENGINE + "__version__ = '0.9'")
    result, _ = bench(case("a"), "-b", "engine:Sound", "--against-python", "old")
    found = [(engine["name"], engine["version"]) for engine in result.report["engines"]]
    assert (result.status, found) == (0, [("engine:Sound", ""), ("engine:Sound (baseline)", "0.9")])
    assert result.report["notes"] == []

    (site / "engine.py").unlink()
    result, _ = bench("a", "-b", "engine:Sound", "--against-python", "old")
    assert "both imported from" in result.report["notes"][0]


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ('cp a/test_data_set_0/output_0.pb "$3"', 0, "The outputs agree"),
        ('cp "$2"/input_0.pb "$3"/output_0.pb', 1, "The outputs differ"),
        ('test -e ran && exit; touch ran; cp a/test_data_set_0/output_0.pb "$3"', 2, "did not write"),
        ("echo no kernel >&2; exit 3", 2, "no kernel"),
    ],
)
def test_a_program_is_an_engine(script, status, words):
    case("a")
    Path("run.sh").write_text(script)
    result, _ = bench("a", "-b", "command:sh run.sh")
    assert (result.status, words in result.err) == (status, True), result.err


@pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc")
def test_the_memory_of_a_program_is_its_own():
    case("a")
    copy = "import shutil, sys; shutil.copy('a/test_data_set_0/output_0.pb', sys.argv[3])"
    Path("big.py").write_text(f"{copy}; held = b'x' * 80_000_000")
    Path("small.sh").write_text('cp a/test_data_set_0/output_0.pb "$3"')
    result, _ = bench("a", "-b", f"command:{sys.executable} -S big.py", "--against", "command:sh small.sh")
    big, small = (engine["peak_memory"] for engine in result.report["engines"])
    assert (80e6 < big < 120e6, small) == (True, None)


@pytest.mark.parametrize(
    "value",
    [
        np.float32([[1, 2], [3, 4]]).T,
        np.array(True),
        np.zeros((0, 2), np.int64),
        np.array([1, -2], ml_dtypes.int4),
        np.array([1.5], ml_dtypes.bfloat16),
        np.array([["é", ""]], object),
    ],
)
def test_values_travel_as_built_in_types(value):
    (got,) = unpacked(packed([{"v": [value, None, {np.int64(1): 0.5}]}]))
    assert (got["v"][0].dtype, got["v"][0].tolist(), got["v"][1:]) == (value.dtype, value.tolist(), [None, {1: 0.5}])


HOSTILE = "</script><b>|`@x"


def report_of_three():
    rng, outcomes = np.random.default_rng(0), []
    for name, ratio in ((HOSTILE, 1.2), ("same", 1), ("near", 1.05)):
        ratios = list(ratio * rng.lognormal(0, 0.01, 8))
        outcomes.append(Outcome(name, checks=[decide(Measure.TIME, "old", ratios, 1.05, 0.01, 5)]))
    return Report([Engine("refrt"), Engine("refrt", label="old")], 1, Rules(Thresholds(1.05)), outcomes, 1)


def test_only_a_pass_reads_as_one_in_junit_and_markdown():
    report = report_of_three()
    tests = ElementTree.fromstring(ci.junit(report)).iter("testcase")
    found = [(test.get("classname"), test[0].tag) for test in tests]
    assert found == [(HOSTILE, "failure"), ("same", "system-out"), ("near", "skipped")]
    rows = [line.split(" | ")[:2] for line in ci.markdown(report).splitlines()[-3:]]
    assert rows == [["| **fail**", "`` </script><b>\\|`@x ``"], ["| **undecided**", "` near `"], ["| pass", "` same `"]]
    assert json.loads(json.dumps(report.as_json()))["model"] is None


def test_the_page_plots_each_interval_beside_the_threshold(tmp_path):
    (tmp_path / "r.html").write_text(ci.page(report_of_three()), encoding="utf-8")
    with open_page(tmp_path / "r.html", tmp_path / "profile") as evaluate:
        rows = evaluate("""[...document.querySelectorAll("tr:has(.interval)")].map((row) => {
            const [bar, line] = [".interval", ".threshold"].map((kind) => row.querySelector(kind).getBBox());
            return [row.firstChild.textContent, bar.x > line.x, bar.x + bar.width > line.x];
        })""")
    assert rows == [[HOSTILE, True, True], ["same", False, False], ["near", False, True]]
