"""Writes refrt/eager/ops.pyi from the operators' signatures. With --check it only says whether the file is current."""

import argparse
import inspect
import sys
from pathlib import Path

from refrt.eager import _functions
from refrt.eager._literals import takes
from refrt.eager._operands import TYPE_ATTRIBUTES

STUB = Path(__file__).resolve().parent.parent / "refrt" / "eager" / "ops.pyi"
WIDTH = 120
BY_HAND = ("if_", "loop", "scan")
HEADER = """\
# Written by tools/eager_stub.py from the operators' signatures. Run it again in place of editing this file.
# fmt: off
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

from numpy.typing import DTypeLike

from refrt.eager._control_flow import if_ as if_
from refrt.eager._control_flow import loop as loop
from refrt.eager._control_flow import scan as scan
from refrt.eager._operands import Operand, TensorLike
from refrt.values.tensor import Tensor

_In: TypeAlias = TensorLike
_Opt: TypeAlias = TensorLike | None
_Any: TypeAlias = Operand | None
_Int: TypeAlias = int | None
_Ints: TypeAlias = Sequence[int]
_Type: TypeAlias = int | DTypeLike
"""
KINDS = {
    "int": "int",
    "ints": "_Ints",
    "float": "float",
    "floats": "Sequence[float]",
    "string": "str",
    "strings": "Sequence[str]",
    "tensor": "_In",
    "sparse_tensor": "_In",
    "graph": "Callable[..., Any]",
}


def is_tensor(parameter):
    return parameter.allowed is None or all(name.startswith("tensor(") for name in parameter.allowed)


def annotation(parameter, signatures):
    for formal in signatures[0].inputs:
        if _functions.python_name(formal.name) == parameter.name:
            return "_Any" if not is_tensor(formal) else "_Opt" if parameter.default is None else "_In"
    kind = next((s.attributes[parameter.name].kind for s in signatures if parameter.name in s.attributes), "int")
    return "_Type" if parameter.name in TYPE_ATTRIBUTES and kind == "int" else KINDS.get(kind, "Any")


def arguments(signatures):
    written = []
    for parameter in _functions.parameters(signatures):
        text = f"{parameter.name}: {annotation(parameter, signatures)}"
        if parameter.kind is parameter.VAR_POSITIONAL:
            text = f"*{text}"
        elif parameter.kind is parameter.KEYWORD_ONLY and not any(item.startswith("*") for item in written):
            written.append("*")
        if parameter.name == "opset":
            text = "opset: _Int"
        if parameter.name != "outputs":
            written.append(text + (" = ..." if parameter.default is not inspect.Parameter.empty else ""))
    return written


def result(signature):
    """What a call gives when it does not ask for a number of outputs."""
    if signature.standard and signature.outputs[-1].variadic:
        return "tuple[Tensor, ...]" if is_tensor(signature.outputs[-1]) else "Any"
    kinds = [
        "Tensor" if is_tensor(p) else "list[Tensor]" if not takes(p, "tensor(") and takes(p, "seq(tensor") else "Any"
        for p in signature.outputs[: max(signature.output_counts[0], 1)]
    ]
    kinds = ["Any" if signature.name.startswith("Optional") and kind != "Tensor" else kind for kind in kinds]
    return kinds[0] if len(kinds) == 1 else f"tuple[{', '.join(kinds)}]"


def definition(name, items, returned):
    pieces = [f"{item}," for item in items[:-1]] + [f"{items[-1]}) -> {returned}: ..."]
    lines = [f"def {name}({pieces[0]}"]
    for piece in pieces[1:]:
        if len(lines[-1]) + 1 + len(piece) > WIDTH:
            lines.append("   ")
        lines[-1] += f" {piece}"
    return lines


def generate():
    lines = []
    for name, operator in _functions.catalogue().items():
        if name in BY_HAND:
            continue
        signatures = _functions.history(*operator)
        items, returned = arguments(signatures), result(signatures[0])
        if all(len(signature.output_counts) == 1 for signature in signatures):
            lines += definition(name, items, returned)
        else:
            lines += ["@overload", *definition(name, items, returned)]
            lines += ["@overload", *definition(name, [*items, "outputs: int"], "Any")]
    return HEADER + "\n" + "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    text = generate()
    if not parser.parse_args().check:
        STUB.write_text(text)
    elif STUB.read_text() != text:
        sys.exit(f"{STUB.name} is out of date. Run tools/eager_stub.py.")


if __name__ == "__main__":
    main()
