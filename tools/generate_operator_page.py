"""Writes docs/operators.md by offering each provider the generated suite's nodes. With --check it only compares."""

import argparse
import collections
import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

import refrt
from refrt._files import write_atomically
from refrt.ops.registry import LATEST_OPSETS, all_operators
from refrt.providers.cuda import support
from refrt.providers.protocol import Claim, GraphContext
from refrt.providers.reference import ReferenceProvider
from refrt.providers.registry import register_provider
from refrt.values import dtypes
from refrt.values.dtypes import DType
from refrt_conformance.cells.builder import build_model
from refrt_conformance.cells.grid import Cell, all_cells
from refrt_conformance.cells.variants import variants_for

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
PROVIDERS = ("jit", "cuda")
"""Those beside `reference`, which runs every cell."""

HANDLED_WITHOUT_KERNEL = ("EPContext", "Gradient")
"""Providers load the first, and a pass expands the second."""

GROUPS = {
    "floats": ("float16", "float32", "float64"),
    "ints": ("int8", "int16", "int32", "int64"),
    "uints": ("uint8", "uint16", "uint32", "uint64"),
    "complex": ("complex64", "complex128"),
    "float8": ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    "float6": ("float6_e2m3fn", "float6_e3m2fn"),
    "4-bit ints": ("int4", "uint4"),
    "2-bit ints": ("int2", "uint2"),
}
INTRODUCTION = """\
# Operators

<!-- Written by tools/generate_operator_page.py. Run it again in place of editing this page. -->

This page shows which [provider](sessions.md#providers-and-fallback) can run which operator. `reference` runs every
version and type in the standard, so every standard model runs. The other providers take the nodes that they can run
faster.

Each row is for one or more versions of an operator. A version is named after the opset in which it came, and lasts
until the next version. The cells give the element types of the operator's first input, or of its output if it has no
input.

A provider is listed for a type if it accepts at least one such node of the [generated suite](generated-suite.md),
when that node is offered alone and unoptimized. It may still decline your node for its attributes or operands.
`reference` then runs the node, and `session.placements` tells why. The [`cuda` provider](cuda.md) has not run on a
GPU. [Semantics](semantics.md) has refrt's choices where the spec is silent.

| Short name | Types |
|---|---|
"""


class CudaWithoutGpu(ReferenceProvider):
    """Claims what the `cuda` provider would, on any machine."""

    name = "cuda"

    def claim(self, nodes: Sequence[ir.Node], context: GraphContext) -> Claim:
        taken, declined = support.offer(nodes, self._semantics)
        return Claim([[node] for node in taken], declined)


@contextlib.contextmanager
def cuda_without_gpu() -> Iterator[None]:
    register_provider("cuda", lambda argument, settings: CudaWithoutGpu(settings.semantics))
    try:
        yield
    finally:
        register_provider("cuda", None)


def claims(provider: str, cell: Cell) -> bool:
    for variant in variants_for(cell):
        placements = refrt.load(build_model(cell, variant)[0], providers=[provider], optimization="none").placements
        if placements and all(placement.provider.partition(":")[0] == provider for placement in placements):
            return True
    return False


def type_list(types: Iterable[DType]) -> str:
    names, groups = [dtypes.display_name(dtype) for dtype in types], []
    for group, members in GROUPS.items():
        if set(members) <= set(names):
            names = [name for name in names if name not in members]
            groups.append(group)
    return ", ".join(groups + names) or "–"


def operator_rows(cells: Sequence[Cell]) -> list[str]:
    """The rows for the cells of one operator. Neighbouring versions that are alike share one."""
    columns = {}
    for version, group in itertools.groupby(cells, lambda cell: cell.version):
        offered = list(group)
        taken = [[cell for cell in offered if claims(provider, cell)] for provider in PROVIDERS]
        columns[version] = [type_list(cell.dtype for cell in chosen) for chosen in (offered, *taken)]
    return [
        row([cells[0].operator, ", ".join(map(str, versions)), *alike])
        for alike, versions in itertools.groupby(columns, columns.__getitem__)
    ]


def row(entries: Sequence[str]) -> str:
    return f"| {' | '.join(entries)} |"


def standard_sections() -> list[str]:
    lines = []
    header = ["Operator", "Versions", *(f"`{name}`" for name in ("reference", *PROVIDERS))]
    for domain, cells in itertools.groupby(all_cells(), lambda cell: cell.domain):
        lines += ["", f"## {domain or 'ai.onnx'}, to opset {LATEST_OPSETS[domain]}", ""]
        lines += [row(header), "|---" * len(header) + "|"]
        for _, group in itertools.groupby(cells, lambda cell: cell.operator):
            lines += operator_rows(list(group))
    return lines


def contrib_section() -> list[str]:
    standard, names = {(cell.domain, cell.operator) for cell in all_cells()}, collections.defaultdict(set)
    for operator in all_operators():
        if (operator.domain, operator.name) not in standard:
            names[operator.domain or "ai.onnx"].add(operator.name)
    return [
        *("", "## Beyond the standard", ""),
        *("`reference` also runs these operators of onnxruntime, which have no ONNX schema.", ""),
        *("| Domain | Operators |", "|---|---|"),
        *(row([domain, ", ".join(sorted(names[domain]))]) for domain in sorted(names)),
    ]


def missing_section() -> list[str]:
    """onnxruntime's schemas that no kernel of refrt serves."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime.capi import _pybind_state as native

    ours = {(operator.domain, operator.name) for operator in all_operators()}
    on_cpu = {(k.domain, k.op_name) for k in native.get_all_opkernel_def() if k.provider == "CPUExecutionProvider"}
    names = collections.defaultdict(set)
    for schema in native.get_all_operator_schema():
        key = schema.domain, schema.name
        if key not in ours and schema.name not in HANDLED_WITHOUT_KERNEL:
            names[schema.domain or "ai.onnx", "yes" if key in on_cpu else "no"].add(schema.name)
    release = ".".join(onnxruntime.__version__.split(".")[:2])
    return [
        *("", "## What refrt lacks", ""),
        f"onnxruntime {release} also defines these operators. refrt refuses a model that has one, unless a plugin",
        "claims it or you [register a kernel](custom-operators.md).",
        "[Semantics](semantics.md#onnxruntimes-own-operators) lists the options that refrt refuses in the others.",
        "",
        *("| Domain | onnxruntime has a CPU kernel | Operators |", "|---|---|---|"),
        *(row([*key, ", ".join(sorted(names[key]))]) for key in sorted(names)),
    ]


def page() -> str:
    legend = [row([group, ", ".join(members)]) for group, members in GROUPS.items()]
    return INTRODUCTION + "\n".join([*legend, *standard_sections(), *contrib_section(), *missing_section()]) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit with 1 if the page is out of date")
    check = parser.parse_args().check
    with cuda_without_gpu():
        text = page()
    if not check:
        write_atomically(PAGE, text)
    elif PAGE.read_text(encoding="utf-8") != text:
        print(f"{PAGE.name} is out of date. Run tools/{Path(__file__).name}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
