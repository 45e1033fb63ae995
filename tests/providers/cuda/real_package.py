"""Holds what refrt asks of CuPy, nvmath-python and cuDNN's front end against those, and prints each misfit.

Run it as a module. It has a process of its own, so that no other test meets the real CuPy.
"""

import ast
import enum
import functools
import importlib
import inspect
import re
import sys

import numpy as np

from tests.providers.cuda.standin import arrays, package
from tests.providers.cuda.standin import cublaslt as standin_cublaslt
from tests.providers.cuda.standin import cudnn as standin_cudnn
from tests.support import ROOT

_UFUNC_KEYWORDS = {"out", "dtype"}


def real(path):
    package_name, *names = path.split(".")
    importlib.import_module("cupyx.scipy.special")
    return functools.reduce(getattr, names, importlib.import_module(package_name))


def parameters(function):
    """The names of those that go by position, and all names. Compiled functions give them in their documentation."""
    if type(function).__name__ in ("ufunc", "_GUFunc"):
        return None, _UFUNC_KEYWORDS
    try:
        found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
        if not any(p.kind is p.VAR_KEYWORD for p in found):
            return [p.name for p in found if p.kind is not p.KEYWORD_ONLY], {p.name for p in found}
    except (TypeError, ValueError):
        pass
    heading = re.match(r"[\w.]+\((.*)\)", function.__doc__ or "")
    if heading is None or "**" in heading[1]:
        return None, None
    names = [item.partition("=")[0].split()[-1].lstrip("*") for item in heading[1].split(",") if item.strip()]
    return [name for name in names if name != "self"], set(names)


def stand_in_misfits():
    """Whatever the provider calls on the stand-in must exist, with the same parameters."""
    for module, members in package.contents().items():
        for name, member in members.items():
            pairs = [(f"{module}.{name}", member)]
            if inspect.isclass(member):
                own = [(key, value) for key, value in vars(member).items() if not re.match(r"_[^_]|__init|__del", key)]
                pairs += [(f"{module}.{name}.{key}", v) for key, v in own if callable(v) or isinstance(v, property)]
            for path, ours in pairs:
                yield from _compare(path, ours)


def _compare(path, ours):
    try:
        theirs = real(path)
    except AttributeError:
        yield f"{path} does not exist"
        return
    if isinstance(ours, arrays.ufunc):
        if type(theirs).__name__ != "ufunc":
            yield f"{path} is no ufunc"
    elif callable(ours) and ("__" not in path or path.endswith("__dlpack__")):
        (order, names), (their_order, their_names) = parameters(ours), parameters(theirs)
        if order is None or their_names is None:
            return
        keywords = names - set(order) if their_order is None else names
        if not keywords <= their_names or (their_order is not None and their_order[: len(order)] != order):
            yield f"{path} takes {their_order}, not {sorted(names)}"


def _path(node):
    """The CuPy name that an expression spells, or None."""
    if isinstance(node, ast.Attribute):
        return (parent := _path(node.value)) and f"{parent}.{node.attr}"
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return {"namespace": "cupy", "special": "cupyx.scipy.special"}.get(node.func.id)
    return "cupy" if isinstance(node, ast.Name) and node.id in ("xp", "cupy") else None


def source_misfits():
    """Names and keywords in the source, whether a test reaches them or not."""
    files = [*(ROOT / "refrt" / "ops").rglob("*.py"), *(ROOT / "refrt" / "providers" / "cuda").rglob("*.py")]
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
            if path := _path(node.func if is_call else node):
                try:
                    target = real(path)
                except AttributeError:
                    yield f"{file.name}:{node.lineno}: {path} does not exist"
                    continue
                known = parameters(target)[1] if is_call else None
                if known is not None and (unknown := {keyword.arg for keyword in node.keywords} - known - {None}):
                    yield f"{file.name}:{node.lineno}: {path} has no {unknown}"


def type_misfits():
    """CuPy has loops for bfloat16 in what Clip calls without widening it. Where goes through float32."""
    for name in ("maximum", "minimum"):
        if not any(types.endswith(f"->{arrays.BFLOAT16.char}") for types in real(f"cupy.{name}").types):
            yield f"cupy.{name} has no loop for bfloat16"


def library_misfits():
    """The stand-ins have the real names and numbers."""
    import cudnn
    from nvmath import CudaDataType
    from nvmath.bindings import cublas, cublasLt

    from refrt.providers.cuda.libraries import blas

    for ours, theirs in (standin_cublaslt, cublasLt), (standin_cudnn, cudnn):
        for name in ours.__all__:
            member, real_member = getattr(ours, name), getattr(theirs, name)
            if inspect.isclass(member):
                missing = [key for key in _public(member) if not hasattr(real_member, key)]
                yield from (f"{name}.{key} does not exist" for key in missing)
            if inspect.isclass(member) and issubclass(member, enum.IntEnum):
                yield from (f"{item!r} has another number" for item in member if real_member[item.name] != item)
            if inspect.isfunction(member) and theirs is cublasLt:
                counts = {len(inspect.signature(function).parameters) for function in (member, real_member)}
                yield from [f"{name} takes other parameters"] * (len(counts) > 1)
    for name, method in vars(standin_cudnn.pygraph).items():
        found = getattr(cudnn.pygraph, name, None) if inspect.isfunction(method) else None
        text = str(inspect.signature(found)) if inspect.isfunction(found) else found and found.__doc__
        if text and "arg0" not in text:
            listed = list(inspect.signature(method).parameters)[1:]
            yield from (f"pygraph.{name} has no {key}" for key in listed if not re.search(rf"\b{key}[:,=)]", text))
    sizes = {
        "MatmulDescAttribute": "matmul_desc",
        "MatmulPreferenceAttribute": "matmul_preference",
        "MatrixLayoutAttribute": "matrix_layout",
    }
    for name, prefix in sizes.items():
        for item in getattr(standin_cublaslt, name):
            size = np.dtype(getattr(cublasLt, f"get_{prefix}_attribute_dtype")(item)).itemsize
            if size != (8 if item.name in standin_cublaslt.WIDE_ATTRIBUTES else 4):
                yield f"{item!r} has {size} bytes"
    numbers = [*blas.DATA_TYPES.values(), blas.COMPUTE_32F, blas.COMPUTE_32F_FAST_TF32]
    types = [CudaDataType.CUDA_R_32F, CudaDataType.CUDA_R_16F, CudaDataType.CUDA_R_16BF]
    if numbers != [*types, cublas.ComputeType.COMPUTE_32F, cublas.ComputeType.COMPUTE_32F_FAST_TF32]:
        yield "a type has another number"
    if cublasLt.matmul_heuristic_result_dtype != standin_cublaslt.matmul_heuristic_result_dtype:
        yield "the heuristic's results lie otherwise"


def _public(kind):
    names = kind.__members__ if issubclass(kind, enum.Enum) else vars(kind)
    return [name for name in names if not name.startswith("_")]


if __name__ == "__main__":
    sys.exit("\n".join([*stand_in_misfits(), *source_misfits(), *type_misfits(), *library_misfits()]) or None)
