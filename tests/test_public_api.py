"""Pins the public names, signatures and command flags. After a deliberate change: python tests/test_public_api.py"""

import dataclasses
import difflib
import enum
import importlib
import inspect
from pathlib import Path

import typer.main

import refrt
from refrt.cli import build_app

SNAPSHOT = Path(__file__).parent / "data" / "public_api.txt"
# The functions of refrt.eager.ops are pinned by their stub file.
PACKAGES = [
    *("refrt", "refrt.limits", "refrt.eager", "refrt.serving", "refrt.webnn", "refrt.tflite", "refrt.compat"),
    *("refrt.webnn.layers", "refrt.backend", "refrt_capi"),
    *("refrt_conformance.compare", "refrt_conformance.cells", "refrt_conformance.bench"),
]
PROTOCOLS = {"call", "enter", "iter", "len", "getitem", "contains", "array", "dlpack", "dlpack_device"}


def literal(value):
    """A default as it is written, or "..." for one whose text would differ between processes."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))})"
    return repr(value) if isinstance(value, bool | int | float | str | None) else "..."


class Text(str):
    __repr__ = str.__str__


def signature(function):
    """Without annotations, whose spelling differs between Python versions."""
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else Text(literal(p.default)))
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def members(kind):
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("refrt")]
    found = {field.name: None for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    found |= {name: member for base in ours for name, member in vars(base).items()}
    # What a class has in order to cross the C boundary is the host's own business.
    crossing = [base for base in ours if base.__module__.startswith("refrt_capi.abi")]
    plumbing = {name for base in crossing for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(found.keys() - (plumbing - {"__init__", "__enter__"})):
        if name == "__init__" or not name.startswith("_") or (name.endswith("__") and name[2:-2] in PROTOCOLS):
            is_method = inspect.isfunction(found[name]) or isinstance(found[name], classmethod | staticmethod)
            yield name + (signature(getattr(kind, name)) if is_method else "")


def describe(name, item):
    if not inspect.isclass(item):
        return [name + (signature(item) if inspect.isroutine(item) else "")]
    if issubclass(item, enum.Enum):
        return [f"{name}.{key} = {member.value!r}" for key, member in item.__members__.items()]
    bases = f" < {', '.join(base.__name__ for base in item.__bases__)}" if issubclass(item, BaseException) else ""
    return [f"class {name}{bases}", *(f"    .{member}" for member in members(item))]


def python_names():
    seen = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in sorted(package.__all__):
            path, item = f"{package.__name__}.{name}", getattr(package, name)
            first = seen.setdefault(item, path) if inspect.isclass(item) else path
            yield from describe(path, item) if first == path else [f"{path} is {first}"]


def flags(path, command):
    yield f"$ {path}"
    for parameter in command.params:
        spelling = " ".join([*parameter.opts, *parameter.secondary_opts])
        notes = ["required"] if parameter.required else [f"default {literal(parameter.default)}"]
        notes += ["repeatable"] * (parameter.multiple or parameter.nargs == -1)
        yield f"    {spelling}: {', '.join(notes)}"
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from flags(f"{path} {name}", inner)


def surface():
    return [*python_names(), *flags("refrt", typer.main.get_command(build_app()))]


def test_the_public_surface_is_the_promised_one():
    promised = SNAPSHOT.read_text(encoding="utf-8").splitlines()
    changes = list(difflib.unified_diff(promised, surface(), "promised", "found", lineterm="", n=1))
    assert not changes, "\n".join([*changes, __doc__])


def test_the_public_packages_need_no_import_of_their_own():
    for name in ("backend", "compat", "eager", "serving", "tflite", "webnn"):
        assert refrt.__getattr__(name) is importlib.import_module(f"refrt.{name}")


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
