"""The cases of the JIT's tests, on this provider. `conftest.py` takes a sample of them."""

import importlib
import inspect

import pytest

from tests.providers.cuda import twins

_CHECKS = {"check", "check_node"}
_ABOUT_THE_JIT = {"load", "machine_of", "kernels_run", "traces_of", "refrt", "_runner", "arithmetics_of"}
_TOPICS = """activations attention bfloat16 blockwise caches contrib convolution einsum elementwise movement
normalization odd_forms products quantized reductions resize sampling scans scatter"""


def _suits(test):
    """Whether it only checks results, and needs no fixture."""
    used, marks = set(test.__code__.co_names), getattr(test, "pytestmark", ())
    given = " ".join(str(mark.args[0]) for mark in marks if mark.name == "parametrize")
    is_plain = all(name in given for name in inspect.signature(test).parameters)
    return is_plain and used & _CHECKS and not used & _ABOUT_THE_JIT and all(m.name != "usefixtures" for m in marks)


for _topic in _TOPICS.split():
    for _name, _test in vars(importlib.import_module(f"tests.providers.jit.test_{_topic}")).items():
        if _name.startswith("test_") and _suits(_test):
            globals()[_name.replace("test", f"test_{_topic}", 1)] = _test


@pytest.fixture(autouse=True)
def on_this_provider(cupy, monkeypatch, request):
    for name in _CHECKS:
        monkeypatch.setitem(request.function.__globals__, name, getattr(twins, name))
    twins.findings()
    yield
    assert [f for f in twins.findings() if f.family.startswith("generated") and f.outcome != "chosen"] == []
