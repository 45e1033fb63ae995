"""Imports the modules that define operators, or their lowerings, when a model first needs them."""

import functools
import importlib
import pkgutil

from onnx import defs

from refrt import _forks

_ONCE_EXPERIMENTAL = ("MeanVarianceNormalization",)  # Its early form is in `contrib`.


def import_for(package: str, domain: str, name: str) -> None:
    """Standard operators are in the package's own modules, classical ones in `ml`, and all others anywhere."""
    if domain == "ai.onnx.ml":
        _import_modules(f"{package}.ml", nested=True)
    else:
        _import_modules(package, nested=bool(domain) or not _is_standard(name))


def import_all(package: str) -> None:
    _import_modules(package, nested=True)


@functools.lru_cache(maxsize=1024)
def _is_standard(name: str) -> bool:
    return isinstance(name, str) and name.isascii() and defs.has(name) and name not in _ONCE_EXPERIMENTAL


@functools.cache
def _import_modules(package: str, nested: bool) -> None:
    with _forks.importing():
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
            if not module.ispkg:
                importlib.import_module(module.name)
            elif nested:
                _import_modules(module.name, nested)
