"""The conformance suites as pytest tests: `pytest --refrt-backend NAME`. Without such an option it does nothing."""

import pytest

_OPTIONS = {
    "--refrt-backend": ("NAME", "Run conformance cases on this backend; refrt by default."),
    "--refrt-suite": ("NAME", "Take the cases from this suite: backend (the default) or cells."),
    "--refrt-cases": ("DIR", "Take the cases from folders in ONNX's test-data layout."),
    "--refrt-webnn": ("DIR", "Take the cases from WebNN conformance vectors."),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("refrt", "refrt conformance")
    for flag, (metavar, text) in _OPTIONS.items():
        group.addoption(flag, action="append", default=[], metavar=metavar, help=f"{text} Repeatable.")
    group.addoption("--refrt-expect", metavar="FILE", help="Known results, as TOML. They become expected failures.")
    group.addoption("--refrt-strict", action="store_true", help="Fail a known failure that passes.")
    group.addoption("--refrt-timeout", type=float, default=120, metavar="SECONDS", help="The time for one case.")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--refrt-strict") and not config.getoption("--refrt-expect"):
        raise pytest.UsageError("--refrt-strict needs a file of known results. Add --refrt-expect=FILE.toml.")
    if any(config.getoption(flag) for flag in (*_OPTIONS, "--refrt-expect")):
        from refrt_conformance.pytest_cases import Conformance

        config.pluginmanager.register(Conformance(config), "refrt-conformance-cases")
