"""`refrt ep` and `refrt compile`, on the sample plugin and on broken variants of it."""

import numpy as np
import onnx
import pytest

from refrt_capi.abi.header import c_header
from refrt_capi.check import contract
from tests.capi.plugins import W, X, model_of
from tests.cli.calling import call

COMPUTING = '  trace("Compute");\n  OrtStatus* status = queue'


@pytest.fixture
def cases(tmp_path):
    """A folder of three cases, of which the sample claims two."""
    for name, body, result in (("add", "Add(x, w)", X + W), ("sub", "Sub(x, w)", X - W), ("sin", "Sin(x)", np.sin(X))):
        data = tmp_path / "cases" / name / "test_data_set_0"
        data.mkdir(parents=True)
        onnx.save(model_of(f"y = {body}"), data.parent / "model.onnx")
        onnx.save_tensor(onnx.numpy_helper.from_array(X, "x"), data / "input_0.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(result, "y"), data / "output_0.pb")
    return tmp_path / "cases"


def statuses(result):
    return [case["status"] for case in result.report["cases"]]


def test_info(library):
    result = call("ep", "info", library, "--json", "-", "--trace", "--hardware", "cpu:0x8086")
    (device,) = result.report["devices"]
    assert (result.status, device["provider"], device["hardware"]) == (0, "SampleEp", "cpu:0x8086:0x0000")
    assert (device["streams"], device["compiles"], device["kernels"][-1]) == (True, True, "Neg")
    assert "> CreateEpFactories\n< OrtApiBase.GetApi(" in result.err
    assert "SampleMemory" in result.err


def test_what_is_no_plugin_cannot_be_checked(tmp_path):
    for command in (["info"], ["check", "--contract-only"]):
        result = call("ep", *command, tmp_path / "absent.so")
        assert (result.status, result.out) == (2, "")
        assert "there is no plugin library" in result.err


def test_a_report_never_replaces_the_plugin(library):
    content = library.read_bytes()
    for command in (["info"], ["check", "--contract-only"]):
        assert call("ep", *command, library, "--json", library).status == 2
    assert library.read_bytes() == content


def test_the_sample_passes(library, cases):
    result = call("ep", "check", library, "--cases", cases, "--json", "-")
    assert {check["status"] for check in result.report["checks"]} == {"passed"}
    assert (result.status, statuses(result)) == (0, ["pass", "declined", "pass"])


def test_cases_go_on_after_a_crash_and_catch_wrong_numbers(builder, cases, monkeypatch):
    monkeypatch.setattr(contract, "CHECKS", [])
    library = builder.build(
        "bad_math", "device.c", "{a + b, a - b,", "{work->op == OP_ADD ? *(volatile float*)0 : 0, b - a,"
    )
    result = call("ep", "check", library, "--cases", cases, "--json", "-", "--option", "refrt.streams=0")
    assert (result.status, statuses(result)) == (1, ["crash", "declined", "wrong"])
    assert result.report["cases"][0]["plugin_call"] == "OrtNodeComputeInfo.Compute"


def test_a_crash_that_needs_an_earlier_case_is_a_finding(builder, cases, monkeypatch):
    monkeypatch.setattr(contract, "CHECKS", [])
    library = builder.build("tiring", "program.c", COMPUTING, "static int runs; if (runs++ > 2) abort();" + COMPUTING)
    result = call("ep", "check", library, "--cases", cases, "--json", "-")
    assert (result.status, statuses(result)) == (1, ["pass", "declined", "crash"])


def test_header(tmp_path):
    assert call("ep", "header", tmp_path / "api.h", "--json", "-").report["output"] == str(tmp_path / "api.h")
    assert call("ep", "header", tmp_path / "api.h", "--json", tmp_path / "api.h").status == 2
    assert (tmp_path / "api.h").read_text() == c_header()


def test_compile_and_run(library, tmp_path):
    onnx.save(model_of("a = Add(x, w) y = Sin(a)"), tmp_path / "m.onnx")
    provider = "--provider", f"plugin:{library}"
    assert "Sin" in call("compile", tmp_path / "m.onnx", *provider, "--strict").err
    result = call("compile", tmp_path / "m.onnx", *provider, "--no-embed", "--json", "-")
    assert (result.status, result.report["other_nodes"], len(result.report["files"])) == (0, 1, 2)
    assert result.report["output"] == str(tmp_path / "m_ctx.onnx")
    refused = call("run", tmp_path / "m_ctx.onnx", *provider)
    assert (refused.status, "allow_native_code" in refused.err) == (2, True)
    ran = call("run", tmp_path / "m_ctx.onnx", *provider, "--allow-native-code", "--json", "-")
    assert (ran.status, ran.report["providers"][0]) == (0, "plugin:SampleEp")
