"""Checks that modules import each other in no circle, and use none of each other's private names.

    python tools/check_structure.py [PACKAGE ...]

Every import counts: one under TYPE_CHECKING, one in a function, and one by a literal name through importlib.

A name is private if it begins with an underscore. These uses of one are allowed:

- by the module that defines it, and by a subclass through `self`, `cls` or `super()`;
- of a private module, by the package that holds it. Those directly in `refrt` are private only to users.

Types are not inferred. So where a module and one that it imports both define `_x`, `y._x` is refused as ambiguous,
unless the annotation of `y` names a class of the module itself.
"""

import ast
import functools
import importlib.util
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp

PACKAGES = ("refrt", "refrt_capi", "refrt_conformance")
DOCUMENTED = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_exit"}
"""Python's own public names that look private."""
FOREIGN = {
    "refrt._forks": {"_at_fork_reinit", "_is_owned"},  # A lock has no public way to be freed in a child.
    "refrt.model.wide_node": {"_add_usage", "_remove_usage"},  # pyproject.toml bounds onnx-ir for these.
    "refrt_conformance.compare.recording": {"_base", "_version"},  # torch tells of views and writes only so.
}
"""The private members of other libraries that a module cannot do without."""


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


class Module:
    def __init__(self, name):
        root, *parts = name.split(".")
        stem = Path(importlib.util.find_spec(root).origin).parent.joinpath(*parts)
        self.name, self.is_package = name, stem.is_dir()
        self.path = stem / "__init__.py" if self.is_package else stem.with_suffix(".py")
        self.tree = ast.parse(self.path.read_bytes())
        self.nodes = list(ast.walk(self.tree))
        self.classes = {node.name: node for node in self.nodes if isinstance(node, ast.ClassDef)}

    @functools.cached_property
    def members(self):
        """The names that its classes define, in their bodies or by assigning to `self`."""
        found = set()
        for statement in (statement for kind in self.classes.values() for statement in kind.body):
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                found |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and is_stored(node)}
            found.add(getattr(statement, "name", ""))
        attributes = (node for node in self.nodes if isinstance(node, ast.Attribute))
        return found | {node.attr for node in attributes if is_stored(node) and is_self(node.value)}

    def imports(self):
        """Each dotted name that it imports, with the line."""
        package = self.name if self.is_package else self.name.rpartition(".")[0]
        for node in self.nodes:
            if isinstance(node, ast.Import):
                yield from ((alias.name, node.lineno) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((f"{source}.{alias.name}", node.lineno) for alias in node.names)

    def late_imports(self):
        """The modules that it imports through a function, which grimp does not see."""
        for node in self.nodes:
            match node:
                case ast.Call(func, [ast.Constant(str(name)), *_]):
                    if ast.unparse(func).rpartition(".")[2] in ("imported", "import_module"):
                        yield name

    @functools.cached_property
    def on_own_objects(self):
        """The attributes of parameters whose annotations name one of its classes."""
        found = set()
        for function in (node for node in self.nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)):
            typed = (node for node in ast.walk(function.args) if isinstance(node, ast.arg) and node.annotation)
            own = {p.arg for p in typed if ast.unparse(p.annotation).strip("'").removesuffix(" | None") in self.classes}
            attributes = (node for node in ast.walk(function) if isinstance(node, ast.Attribute))
            found |= {node for node in attributes if ast.unparse(node.value) in own}
        return found


def is_stored(node):
    return isinstance(node.ctx, ast.Store)


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()", "type(self)")


def circles(imports):
    """One circle after another, until none is left."""
    imports = {name: set(imported) - {name} for name, imported in imports.items()}
    while True:
        try:
            return TopologicalSorter({name: sorted(imported) for name, imported in imports.items()}).prepare()
        except CycleError as error:
            circle = error.args[1][::-1]
            imports[circle[0]].remove(circle[1])
            yield f"import circle: {' -> '.join(circle)}"


def private_imports(module, modules) -> Iterator[tuple[int, str]]:
    for dotted, line in module.imports():
        parts = dotted.split(".")
        for position, part in enumerate(parts):
            owner, whole = ".".join(parts[:position]), ".".join(parts[: position + 1])
            is_within = owner == PACKAGES[0] or f"{module.name}.".startswith(f"{owner}.")
            if is_private(part) and not (whole in modules and is_within):
                yield line, f"imports {whole}, which is private to {owner or 'Python'}"
                break


def private_attributes(module, neighbours) -> Iterator[tuple[int, str]]:
    """`neighbours` are the modules that it imports."""
    imported = {(alias.asname or alias.name) for alias in module.nodes if isinstance(alias, ast.alias)}
    for node in module.nodes:
        match node:
            case ast.Attribute(receiver, name):
                pass
            case ast.Call(ast.Name("getattr" | "setattr" | "hasattr"), [receiver, ast.Constant(str(name)), *_]):
                pass
            case _:
                continue
        if not is_private(name) or is_self(receiver) or name in DOCUMENTED | FOREIGN.get(module.name, set()):
            continue
        rivals = [other.name for other in neighbours if name in other.members]
        if name not in module.members or ast.unparse(receiver) in imported:
            yield node.lineno, f"uses {ast.unparse(receiver)}.{name}, which is private to another module"
        elif rivals and node not in module.on_own_objects:
            yield node.lineno, f"uses {ast.unparse(receiver)}.{name}, which may be that of {rivals[0]}; rename one"


def faults(packages):
    graph = grimp.build_graph(*packages, cache_dir=None)
    modules = {name: Module(name) for name in sorted(graph.modules)}
    imports = {
        name: graph.find_modules_directly_imported_by(name) | (modules.keys() & set(module.late_imports()))
        for name, module in modules.items()
    }
    yield from circles(imports)
    for name, module in modules.items():
        neighbours = [modules[other] for other in sorted(imports[name] - {name})]
        for line, fault in sorted([*private_imports(module, modules), *private_attributes(module, neighbours)]):
            yield f"{module.path}:{line}: {fault}"


if __name__ == "__main__":
    found = list(faults(sys.argv[1:] or PACKAGES))
    print("\n".join(found) or "No import circle, and no use of another module's private name.")
    sys.exit(bool(found))
