import sys

import pytest

import refrt
from refrt import DevicePreference, InvalidInputError, ProviderError, UnsupportedError
from refrt.session import devices
from tests.session.fakes import OpaqueTensor, fake_provider
from tests.session.models import chain, floats
from tests.support import parse_model


def test_preferences_are_parsed():
    assert DevicePreference.parse("cuda:2") == DevicePreference.parse("gpu:2") == DevicePreference.gpu(2)
    assert DevicePreference.parse("cpu") == DevicePreference.CPU


def test_without_cupy_auto_imports_nothing_and_gpu_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setitem(sys.modules, "refrt.providers.cuda", None)
    assert refrt.load(chain()).providers == ("jit", "reference")
    with pytest.raises(ProviderError, match="GPU 1 cannot be used: CuPy is not installed"):
        refrt.load(chain(), device="gpu:1")


def test_auto_takes_a_gpu_that_passes_its_probe(monkeypatch):
    with fake_provider("Relu", name="cuda"):
        monkeypatch.setattr(devices, "_probe", lambda index: None)
        assert refrt.load(chain()).providers[0] == refrt.load(chain(), device="gpu").providers[0] == "fake"
        assert "fake" not in refrt.load(chain(), device="cpu").providers
        monkeypatch.setattr(devices, "_probe", lambda index: "it gave a wrong answer")
        assert "fake" not in refrt.load(chain()).providers


def test_auto_reports_a_broken_gpu_but_not_a_missing_one(monkeypatch):
    monkeypatch.setattr(devices, "_probe", lambda index: "it gives a wrong answer")
    monkeypatch.setattr(devices, "_is_present", lambda index: False)
    assert refrt.load(chain()).fallback_report is None
    monkeypatch.setattr(devices, "_is_present", lambda index: True)
    with pytest.warns(RuntimeWarning, match="GPU 0 is not used"):
        session = refrt.load(chain())
    assert [decline.node for decline in session.fallback_report.declines] == ["a", "b", "y"]
    assert str(session.fallback_report).splitlines() == [
        "3 of 3 nodes run outside cuda.",
        '  Relu "a" and 2 more ("Neg", "Add"), declined by cuda: GPU 0 is not used: it gives a wrong answer',
    ]
    assert session.run({"x": floats(-1, 2)})["y"].tolist() == [-1, 0]
    with pytest.warns(RuntimeWarning), pytest.raises(UnsupportedError, match="wrong answer"):
        refrt.load(chain(), strict=True)
    for options in ({"device": "cpu"}, {"providers": ["jit"]}, {"precision": "float64"}):
        assert refrt.load(chain(), **options).fallback_report is None


def test_a_device_and_providers_must_agree():
    with fake_provider("Relu"), pytest.raises(InvalidInputError, match="is an accelerator"):
        refrt.load(chain(), device="cpu", providers=["fake"])
    with pytest.raises(InvalidInputError, match="no provider in the list runs there"):
        refrt.load(chain(), device="gpu", providers=["jit"])


def test_the_fallback_report_lists_each_decline():
    with fake_provider("Relu", "Add", tensor_type=OpaqueTensor) as counts:
        session = refrt.load(chain(), providers=["fake"])
    report = session.fallback_report
    assert report.declines == (refrt.ExecutionProviderDecline("b", "Neg", "fake", "it has no Neg"),)
    assert str(report) == '1 of 3 nodes run outside fake.\n  Neg "b", declined by fake: it has no Neg'
    assert session.run({"x": floats(-1, 2)})["y"].tolist() == [-1, 0]
    assert (counts["uploads"], counts["downloads"]) == (2, 2)
    assert refrt.load(chain(), device="cpu").fallback_report is None


def test_strict_mode_refuses_a_fallback_and_closes_the_providers():
    with fake_provider("Relu", "Add") as counts, pytest.raises(UnsupportedError, match="it has no Neg"):
        refrt.load(chain(), providers=["fake"], strict=True)
    assert counts["closes"] == 1
    with fake_provider("Relu", "Add", "Neg"):
        assert refrt.load(chain(), providers=["fake"], strict=True).fallback_report is None


def test_strict_may_insist_on_the_first_provider():
    with fake_provider("Relu", "Add", "Neg"):
        assert refrt.load(chain(), providers=["jit", "fake"], strict="first_provider").fallback_report is None
        with pytest.raises(UnsupportedError, match="jit comes earlier"):
            refrt.load(chain(), providers=["jit", "fake"], strict=True)
    strings = parse_model("g (string[1] x) => (string[1] y) { y = StringConcat(x, x) }")
    with pytest.raises(UnsupportedError, match="1 of 1 nodes run outside jit"):
        refrt.load(strings, providers=["jit"], strict="first_provider")


def test_a_claim_is_cut_where_it_would_form_a_cycle():
    model = parse_model(
        "g (float[2] x) => (float[2] y) { a = Relu(x) b = Neg(a) c = Relu(x) d = Add(a, b) y = Add(c, d) }"
    )
    with fake_provider("Relu", "Add"):
        session = refrt.load(model, providers=["fake"], optimization="none")
    assert [(p.node, p.partition) for p in session.placements] == [("a", 0), ("c", 0), ("b", 1), ("d", 2), ("y", 2)]
    assert session.run({"x": floats(-1, 2)})["y"].tolist() == [0, 2]


def test_an_unsupported_operator_names_domain_opset_providers_and_remedy():
    model = parse_model("g (float[1] x) => (float[1] y) { y = acme.Warp(x) }", imports='"acme": 3')
    with pytest.raises(UnsupportedError) as caught:
        refrt.load(model, device="cpu")
    for part in ('"Warp"', 'domain "acme", opset 3', "Providers tried: jit, reference", "@refrt.op"):
        assert part in str(caught.value)


def test_tensors_stay_on_their_device_between_runs():
    with fake_provider("Relu", "Add", "Neg", tensor_type=OpaqueTensor) as counts:
        session = refrt.load(chain(), providers=["fake"])
    first = session.run({"x": floats(-1, 2)}, as_tensors=True)["y"]
    second = session.run({"x": first}, as_tensors=True)["y"]
    assert (str(second.device), counts["uploads"], counts["downloads"]) == ("fake:0", 1, 0)
    assert refrt.load(chain(), device="cpu").run({"x": second})["y"].tolist() == [-1, 0]
