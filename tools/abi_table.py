"""Makes the table of the C ABI from onnxruntime's headers, and checks it against them with a C compiler.

CONDA_OVERRIDE_CUDA=12.9 micromamba create -p ort -c conda-forge --no-deps onnxruntime-cpp=1.26.0
python tools/abi_table.py write ort/include/onnxruntime/core/session
python tools/abi_table.py check ort/include/onnxruntime/core/session

No package of later headers is at hand, so what later versions have appended is listed in `LATER`.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from pycparser import CParser, c_ast, c_generator

TABLE = Path(__file__).resolve().parent.parent / "capi/refrt_capi/abi/table.txt"
HEADER = "onnxruntime_c_api.h"
COMPILER = os.environ.get("CC", "cc")
STRUCTS = (
    *("OrtApiBase", "OrtApi", "OrtEpApi", "OrtModelEditorApi"),
    *("OrtEpFactory", "OrtEp", "OrtAllocator", "OrtDataTransferImpl", "OrtSyncStreamImpl", "OrtSyncNotificationImpl"),
    *("OrtNodeComputeInfo", "OrtNodeFusionOptions", "OrtKernelImpl", "OrtEpProfilerImpl"),
)
CALLBACKS = ("CreateEpApiFactoriesFn", "ReleaseEpApiFactoryFn", "OrtKernelCreateFunc")
STANDARD_TYPES = ("size_t", "bool", *(f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)))

COMPLETE_API = 29
"""Up to this version, `LATER` has every field. A plugin that declared a later one would have too short an OrtEp."""
LATER = {
    "OrtApi": (
        "slot GetMemPatternEnabled; 27; OrtStatus*; const OrtSessionOptions*; int*",
        "slot GetSessionExecutionMode; 27; OrtStatus*; const OrtSessionOptions*; ExecutionMode*",
        "slot SessionReleaseCapturedGraph; 27; OrtStatus*; OrtSession*; int",
        "slot GetExperimentalFunction; 28; void*; const char*",
        "slot KernelContext_GetSyncStream; 28; OrtStatus*; const OrtKernelContext*; OrtSyncStream**",
        "slot SessionOptionsSetWeightlessSourceModelBuffer; 29; OrtStatus*; OrtSessionOptions*; const void*; size_t",
        "slot KernelContext_GetPreallocatedOutput; 30; OrtStatus*; const OrtKernelContext*; size_t; OrtValue**",
    ),
    "OrtEpApi": (
        "slot SessionOptionsGetWeightlessSourceModelBuffer; 29; OrtStatus*; const OrtSessionOptions*; const void**; "
        "size_t*",
        "slot SessionOptionsGetEpContextConfig; 31; OrtStatus*; const OrtSessionOptions*; OrtEpContextConfig**",
        "slot ReleaseEpContextConfig; 31; void; OrtEpContextConfig*",
        "slot EpContextConfigGetEpContextDataReadFunc; 31; OrtStatus*; const OrtEpContextConfig*; void**; void**",
        "slot EpContextConfigGetEpContextDataWriteFunc; 31; OrtStatus*; const OrtEpContextConfig*; void**; void**",
    ),
    "OrtEpFactory": ("data SelectBestModelCandidate; 28; void*",),
    "OrtEp": (
        "slot OnSessionInitializationEnd; 27; OrtStatus*; OrtEp*",
        "slot GetDefaultMemoryDevice; 27; OrtStatus*; const OrtEp*; const OrtMemoryDevice**",
        "slot ReleaseCapturedGraph; 27; OrtStatus*; OrtEp*; int",
        "slot GetWeightlessSupport; 29; OrtStatus*; const OrtEp*; int*",
    ),
}
LATER_CONSTANTS = {
    "ONNXTensorElementDataType": {"ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E8M0": 26},
    "OrtErrorCode": {"ORT_DEVICE_RESET": 15},
}


def parse(headers: Path) -> c_ast.FileAST:
    with tempfile.TemporaryDirectory() as empty:
        for name in ("stdbool", "stddef", "stdint", "stdlib", "string"):
            Path(empty, f"{name}.h").touch()
        command = [COMPILER, "-E", "-P", "-w", "-nostdinc", f"-I{empty}", "-D__attribute__(x)=", headers / HEADER]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return CParser().parse("".join(f"typedef int {name};" for name in STANDARD_TYPES) + text)


def spell(node: c_ast.Node) -> str:
    """A type without names of parameters, and without the keywords that a typedef makes needless."""
    if isinstance(node, c_ast.PtrDecl) and isinstance(node.type, c_ast.FuncDecl):
        result, *parameters = signature(node.type)
        return f"{result} (*)({', '.join(parameters)})"
    if isinstance(node, c_ast.PtrDecl | c_ast.ArrayDecl):
        return spell(node.type) + "*" + " const" * ("const" in getattr(node, "quals", ()))
    name = " ".join(node.type.names) if isinstance(node.type, c_ast.IdentifierType) else node.type.name
    return "const " * ("const" in node.quals) + ("OrtStatus*" if name == "OrtStatusPtr" else name)


def signature(function: c_ast.FuncDecl) -> list[str]:
    parameters = [spell(p.type).removesuffix(" const") for p in function.args.params] if function.args else []
    return [spell(function.type), *(p for p in parameters if p != "void")]


def enumerators(enum: c_ast.Enum) -> dict[str, int]:
    values: dict[str, int] = {}
    value = -1
    for item in enum.values.enumerators:
        text = c_generator.CGenerator().visit(item.value) if item.value else str(value + 1)
        value = values[item.name] = values[text] if text in values else int(text, 0)
    return values


def field_lines(struct: c_ast.Struct, source: str) -> list[str]:
    """A field is as old as its comment says, and never older than the one before it."""
    position, since, lines = source.index(f"struct {struct.name} {{"), 1, []
    for field in struct.decls:
        name = rf"(?:\b{field.name}\b|ORT_CLASS_RELEASE\({field.name.removeprefix('Release')}\))"
        found = re.compile(rf"^(?!\s*(/\*|\*|//)).*{name}", re.MULTILINE).search(source, position)
        stated = re.findall(r"\\since (?:[Vv]ersion )?1\.(\d+)", source[position : found.start()])
        since, position = max([since, *map(int, stated[-1:])]), found.end()
        function = isinstance(field.type, c_ast.PtrDecl) and isinstance(field.type.type, c_ast.FuncDecl)
        types = signature(field.type.type) if function else [spell(field.type)]
        lines.append(f"{'slot' if function else 'data'} {field.name}; {since}; {'; '.join(types)}")
    return lines


def make_table(headers: Path) -> str:
    source = "".join((headers / name).read_text() for name in (HEADER, "onnxruntime_ep_c_api.h"))
    structs, enums, callbacks = {}, {}, {}
    for item in parse(headers).ext:
        inner = item.type.type if isinstance(item.type, c_ast.TypeDecl | c_ast.PtrDecl) else item.type
        if isinstance(inner, c_ast.Struct) and inner.decls:
            structs[inner.name] = inner
        elif isinstance(inner, c_ast.Enum):
            enums[inner.name] = inner
        elif isinstance(inner, c_ast.FuncDecl) and isinstance(item, c_ast.Typedef):
            callbacks[item.name] = inner
    body = []
    for name in STRUCTS:
        body += [f"struct {name}", *field_lines(structs[name], source), *LATER.get(name, ())]
    used = {*re.findall(r"\w+", " ".join(body)), *CALLBACKS}
    lines = [
        "# The interface between ONNX Runtime and its plugin execution providers, written by tools/abi_table.py.",
        "# A field has a name, the first API version that has it, and its type, or its result and parameters.",
        "format 1",
        f"api {COMPLETE_API}",
    ]
    for name in filter(used.__contains__, enums):
        values = enumerators(enums[name]) | LATER_CONSTANTS.get(name, {})
        lines.append(f"enum {name}; " + "; ".join(f"{key}={value}" for key, value in values.items()))
    lines += [f"callback {name}; {'; '.join(signature(f))}" for name, f in callbacks.items() if name in used]
    return "\n".join([*lines, *body]) + "\n"


def assertions() -> list[str]:
    """What refrt_capi takes for granted, as C expressions."""
    from refrt_capi.abi import c, table

    appended = {name for values in LATER_CONSTANTS.values() for name in values}
    facts = [f"{name} == {value}" for name, value in table.CONSTANTS.items() if name not in appended]
    for name in table.ENUMS:
        facts.append(f"sizeof({'enum ' * (name == 'OrtSparseIndicesFormat')}{name}) == sizeof(int)")
    for name, fields in table.STRUCTS.items():
        struct = c.struct_type(name).item
        later = len(LATER.get(name, ()))
        facts.append(f"sizeof({name}) + {later} * sizeof(void*) == {c.ffi.sizeof(struct)}")
        for field in list(fields.values())[: len(fields) - later]:
            kind = field.declaration("").replace("OrtSparseIndicesFormat", "enum OrtSparseIndicesFormat")
            facts.append(f"offsetof({name}, {field.name}) == {c.ffi.offsetof(struct, field.name)}")
            facts.append(f"__builtin_types_compatible_p(__typeof__((({name}*)0)->{field.name}), {kind})")
    return facts


def check(headers: Path) -> int:
    if TABLE.read_text() != make_table(headers):
        print("The table differs from what these headers give.")
        return 1
    facts = assertions()
    program = f'#include <stddef.h>\n#include "{HEADER}"\n' + "".join(f'_Static_assert({f}, "{f}");\n' for f in facts)
    status = subprocess.run([COMPILER, "-fsyntax-only", f"-I{headers}", "-xc", "-"], input=program, text=True)
    if status.returncode == 0:
        print(f"{len(facts)} sizes, offsets, types and constants agree with the headers.")
    return status.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["write", "check"])
    parser.add_argument("headers", type=Path, help=f"the folder that holds {HEADER}")
    arguments = parser.parse_args()
    if arguments.action == "check":
        return check(arguments.headers)
    TABLE.write_text(make_table(arguments.headers))
    return 0


if __name__ == "__main__":
    sys.exit(main())
