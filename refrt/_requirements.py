"""Finds the packages that are older than refrt needs. It imports none of them, since that is what would crash."""

import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

# Every session needs these, by the names of their modules. Other packages serve only some operators, or plugins.
_ESSENTIAL = {
    "llvmlite": "llvmlite",
    "ml-dtypes": "ml_dtypes",
    "numpy": "numpy",
    "onnx": "onnx",
    "onnx-ir": "onnx_ir",
    "protobuf": "google.protobuf",
}
_FOR_COMMANDS_ONLY = ("filelock", "rich", "tomlkit", "typer")
_MINIMUM = re.compile(r"([\w.-]+)[^;]*?>=\s*([\d.]+)[^;]*")  # One with a marker may not apply, and does not match.


@dataclass(frozen=True)
class Outdated:
    name: str
    version: str
    minimum: str

    @property
    def is_essential(self) -> bool:
        return self.name in _ESSENTIAL


def outdated_packages() -> list[Outdated]:
    """Those that this process would import, by the requirements of refrt and of its essential packages."""
    minimums: dict[str, str] = {}
    for name, minimum in (need for package in ("refrt", *_ESSENTIAL) for need in _needs(package)):
        minimums[name] = max(minimum, minimums.get(name, "0"), key=_numbers)
    versions = {name: _version(name) for name in sorted(minimums) if name not in _FOR_COMMANDS_ONLY}
    return [
        Outdated(name, version, minimums[name])
        for name, version in versions.items()
        if version and _numbers(version) < _numbers(minimums[name])
    ]


def explanation(packages: list[Outdated]) -> str:
    found = "; ".join(f"{item.name} {item.version} is too old, since refrt needs {item.minimum}" for item in packages)
    wanted = " ".join(f'"{item.name}>={item.minimum}"' for item in packages)
    return f"{found}.\nRun `{sys.executable} -m pip install {wanted}`."


def _needs(package: str) -> Iterator[tuple[str, str]]:
    for distribution in importlib.metadata.distributions(name=package):
        for found in filter(None, map(_MINIMUM.fullmatch, distribution.requires or ())):
            yield found[1].lower().replace("_", "-"), found[2]
        return


def _version(name: str) -> str | None:
    """A module that is loaded speaks for itself. Otherwise only metadata that lies beside the module counts."""
    module = _ESSENTIAL.get(name)
    if module in sys.modules:
        return str(getattr(sys.modules[module], "__version__", ""))
    search = sys.path if module is None else _search_folder(module)
    return next((item.version for item in importlib.metadata.distributions(name=name, path=search)), None)


def _search_folder(module: str) -> list[str]:
    try:
        spec = importlib.util.find_spec(module)
    except ImportError:
        return []
    if spec is None or spec.origin is None:
        return []
    return [os.path.normpath(os.path.join(spec.origin, *[os.pardir] * (module.count(".") + 2)))]


def _numbers(version: str) -> tuple[int, ...]:
    """The first three, so that 2.2 equals 2.2.0."""
    return (*map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])), 0, 0, 0)[:3]
