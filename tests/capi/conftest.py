from pathlib import Path

import pytest

from refrt_capi.abi import trace
from tests.capi.plugins import Builder


@pytest.fixture(scope="session")
def builder(tmp_path_factory):
    return Builder(tmp_path_factory.mktemp("plugins"))


@pytest.fixture(scope="session")
def library(builder):
    return builder.build("sample")


@pytest.fixture(scope="session")
def features(builder):
    return builder.build_alone(Path(__file__).with_name("feature_ep.c"), "call_log.o")


@pytest.fixture
def sample(library):
    """Makes the `providers` option for the sample plugin."""

    def providers(streams=1, **options):
        return [(f"plugin:{library}", {"refrt.streams": str(streams)} | {k: str(v) for k, v in options.items()})]

    return providers


@pytest.fixture
def events(tmp_path, monkeypatch):
    """Takes the lines that the sample plugin has traced since the last call."""
    path = tmp_path / "events.txt"
    monkeypatch.setenv("SAMPLE_EP_TRACE", str(path))

    def take():
        lines = path.read_text().splitlines()
        path.write_text("")
        return lines

    return take


@pytest.fixture(autouse=True)
def violations():
    """A test that expects a breach of the contract takes it out of this."""
    trace.violations.clear()
    yield trace.violations
    assert not trace.violations
