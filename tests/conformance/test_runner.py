import os
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest

from refrt.errors import InvalidInputError, ProviderError
from refrt_conformance import folders
from refrt_conformance.backends import open_backend
from refrt_conformance.backends.ort import OnnxRuntime
from refrt_conformance.case import Case, Content, DataSet
from refrt_conformance.results import Status, gist, without_sources
from refrt_conformance.runner import backend_versions, judge_case, run_case, run_cases
from refrt_conformance.workers import Worker
from tests.conformance import fakes
from tests.conformance.fakes import named, unary_content
from tests.support import node_model, parse_model


def unary(operator, function):
    return Case.of(operator, unary_content(operator, function))


def test_each_kind_of_failure_costs_only_its_own_case():
    functions = {"Neg": np.negative, "Sin": np.sin, "Abs": abs, "Floor": np.floor, "Ceil": np.ceil, "Cos": np.cos}
    results = {r.case: r for r in run_cases([named(fakes.Moody)], [unary(*pair) for pair in functions.items()], jobs=2)}
    assert {name: str(result.status) for name, result in results.items()} == {
        "Neg": "crash",
        "Sin": "pass",
        "Abs": "wrong",
        "Floor": "error",
        "Ceil": "unsupported",
        "Cos": "pass",
    }
    assert "signal 9" in results["Neg"].detail
    assert "last words" in results["Neg"].detail


def test_a_hang_is_a_timeout_and_the_worker_is_replaced():
    with Worker(60) as worker:
        first = worker.call(os.getpid)
        worker.timeout = 0.5
        assert run_case(worker, named(fakes.Moody), unary("Exp", np.exp)).status == Status.TIMEOUT
        worker.timeout = 60
        assert run_case(worker, named(fakes.Moody), unary("Sin", np.sin)).status == Status.PASS
        assert worker.call(os.getpid) not in (first, os.getpid())


def test_a_later_data_set_counts():
    content = unary_content("Abs", abs)
    wrong = DataSet(content.data_sets[0].feeds, [np.zeros(3, np.float32)])
    status, detail = judge_case("refrt:reference", Case.of("", Content(content.model, [*content.data_sets, wrong])))
    assert (status, detail[:10]) == (Status.WRONG, "data set 1")


def test_a_case_that_leaves_the_provider_is_declined():
    model = parse_model(
        "g (string[1] s, float[2] x) => (string[1] t, float[2] y) { t = StringConcat(s, s) y = Relu(x) }"
    )
    feeds = {"s": np.array(["a"], object), "x": np.float32([-1, 1])}
    case = Case.of("", Content(model, [DataSet(feeds, [np.array(["aa"], object), np.float32([0, 1])])]))
    status, detail = judge_case("refrt:jit", case)
    assert status == Status.DECLINED
    assert "runs on reference" in detail
    assert judge_case("refrt", case)[0] == Status.PASS


def test_a_case_that_is_folded_away_is_declined():
    model, _ = node_model("Relu", [np.float32([-1, 1])], constant=[0])
    assert judge_case("refrt:jit", Case.of("", Content(model, [DataSet({}, [np.float32([0, 1])])])))[0] == "declined"


@pytest.mark.parametrize("backend", ["onnxruntime", "onnx.reference", "refrt.backend:Backend", "refrt.backend:"])
def test_peers_pass_what_is_right_and_fail_what_is_wrong(backend):
    assert judge_case(backend, unary("Abs", abs))[0] == Status.PASS
    assert judge_case(backend, unary("Abs", np.negative))[0] == Status.WRONG


@pytest.mark.parametrize(
    ("dtype", "code"), [(ml_dtypes.bfloat16, 16), (ml_dtypes.float8_e5m2, 19), (ml_dtypes.int4, 22)]
)
def test_onnxruntime_is_given_types_that_its_python_api_lacks(dtype, code):
    x = np.float32([1, -2, 4])
    for source, target, to in ((x, x.astype(dtype), code), (x.astype(dtype), x, 1)):
        model, feeds = node_model("Cast", [source], to=to)
        assert judge_case("onnxruntime", Case.of("", Content(model, [DataSet(feeds, [target])]))) == (Status.PASS, "")


def test_without_onnxruntime_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ProviderError, match=r"refrt\[oracle\]"):
        OnnxRuntime("onnxruntime")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("onnxruntme", 'Did you mean "onnxruntime"'),
        ("no_such_module:B", "cannot be imported"),
        ("os:sep", "no `prepare`"),
    ],
)
def test_an_unknown_backend_is_refused(name, words):
    with pytest.raises(InvalidInputError, match=words):
        open_backend(name)


def test_a_plugin_that_does_not_load_stops_the_run(tmp_path):
    with pytest.raises(ProviderError, match=r"missing\.so"):
        backend_versions([f"plugin:{tmp_path / 'missing.so'}"])


def test_a_gist_drops_what_varies():
    one, other = (f"Load /data/{n}/model.onnx failed: node '{n}' has shape [{k}, 3]" for n, k in (("a", 1), ("b", 25)))
    assert gist(one) == gist(other) == "Load … failed: node … has shape …"


def test_a_native_message_keeps_its_reason():
    message = "Failed: /src/core/lrn.h:23 ort::LRN<T>::LRN(const ort::Info&) [with T = float] size % 2 == 1 was false."
    assert without_sources(message) == "Failed: size % 2 == 1 was false."


def test_a_slow_import_is_not_charged_to_the_first_case(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import time\nfrom refrt.backend import prepare\ntime.sleep(2.5)")
    monkeypatch.chdir(tmp_path)
    (result,) = run_cases(["slow:"], [Case("", fakes.unreadable)], jobs=1, timeout=2)
    assert result.detail == "the case cannot be read: nothing here"


@pytest.mark.parametrize("backend", ["refrt", "onnxruntime"])
def test_an_output_that_is_listed_twice(backend, tmp_path):
    model, x = parse_model("g (float[2] x) => (float[2] y, float[2] y, float[2] x) { y = Neg(x) }"), np.float32([1, 2])
    content = Content(model, [DataSet({"x": x}, [-x, -x, x])])
    folders.write_case(content, tmp_path / "not UTF-8: \udcff")
    for case in (Case.of("", content), *folders.load(tmp_path).cases):
        assert judge_case(backend, case) == (Status.PASS, "")


def test_a_fault_that_the_jit_covers_up_is_an_error(monkeypatch):
    monkeypatch.setattr("refrt.compiler.traces.Traces._trace", lambda *_: 1 / 0)
    with warnings.catch_warnings(action="ignore"):  # As in a worker.
        status, detail = judge_case("refrt", unary("Sin", np.sin))
    assert (status, "ZeroDivisionError" in detail) == (Status.ERROR, True)
