"""The faults of other runtimes that the judge has found on real models."""

import pytest

from refrt_conformance import folders
from refrt_conformance.runner import judge_case
from tests.support import ROOT


@pytest.mark.parametrize("case", folders.load(ROOT / "conformance" / "peer-faults").cases, ids=lambda case: case.name)
def test_refrt_and_another_peer_bear_the_case_out(case):
    second = "onnxruntime" if case.name.startswith("openvino") else "onnx.reference"
    assert [judge_case(backend, case)[0] for backend in ("refrt", second)] == ["pass", "pass"]
