"""Native programs that were built for the real onnxruntime, under `refrt exec`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from refrt_capi.abi.header import c_header
from tests.capi.plugins import model_of
from tests.cli.calling import call

SERVED, REAL = "refrt 4 4", "ORT B 4 4"

# A library whose destructor frees memory, after Python has ended.
LATE = """
#include <stdlib.h>
#include "onnxruntime_c_api.h"
const OrtApiBase* OrtGetApiBase(void);
static const OrtApi* api;
static OrtAllocator* allocator;
static void *first, *second;
void start(void) {
  api = OrtGetApiBase()->GetApi(17);
  api->GetAllocatorWithDefaultOptions(&allocator);
  first = allocator->Alloc(allocator, 1 << 20), second = allocator->Alloc(allocator, 1);
}
__attribute__((destructor)) void end(void) {
  *(char*)first = 1;
  allocator->Free(allocator, first);
  if (api->AllocatorFree(allocator, second) || !api->CreateSessionOptions(NULL)) abort();
}
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory, real_library):
    """A folder with the real library, a model, and the client in three forms."""
    folder = tmp_path_factory.mktemp("clients")
    (folder / "libonnxruntime.so.1").symlink_to(real_library)
    (folder / "renamed.so").symlink_to(real_library)
    (folder / "onnxruntime_c_api.h").write_text(c_header())
    onnx.save(model_of("y = Add(x, w)"), folder / "mödel.onnx")
    (folder / "locals.c").write_text(
        '__thread char room[4000] __attribute__((tls_model("initial-exec"))); char* f() { return room; }'
    )
    subprocess.run(["cc", "-shared", "-fPIC", "locals.c", "-o", "liblocals.so"], cwd=folder, check=True)
    linked = ["-DLINKED", "-L.", "-l:libonnxruntime.so.1", "-Wl,--no-as-needed", "-llocals", f"-Wl,-rpath,{folder}"]
    forms = {"rpath": [*linked, "-Wl,--disable-new-dtags"], "runpath": [*linked, "-Wl,--enable-new-dtags"], "loads": []}
    headers = os.environ.get("REFRT_ORT_HEADERS", ".")
    for name, flags in forms.items():
        command = ["cc", Path(__file__).with_name("client.c"), f"-I{headers}", *flags, "-pthread", "-ldl", "-o", name]
        subprocess.run(command, cwd=folder, check=True)
    return folder


@pytest.fixture
def execute(built, tmp_path, monkeypatch, capfd):
    """Runs a shell's line in that folder, for its lines of output, refrt's remarks and the report."""
    monkeypatch.chdir(built)

    def execute(line, *options):
        result = call("exec", "--json", tmp_path / "report.json", *options, "--", "sh", "-c", line)
        out, err = capfd.readouterr()
        assert (result.status, err) == (0, "")
        return out.splitlines(), result.err, json.loads((tmp_path / "report.json").read_text())

    return execute


def test_linked_programs_are_served_and_their_cases_pass(execute, tmp_path):
    assert subprocess.run(["./rpath", "mödel.onnx"], capture_output=True, text=True).stdout.strip() == REAL
    lines, _, report = execute(
        "./rpath mödel.onnx && LC_ALL=C PYTHONPATH= ./runpath mödel.onnx", "--record", tmp_path / "cases"
    )
    assert lines == [SERVED] * 2
    assert (report["processes"], report["sessions"], report["bypassed"]) == (2, ["mödel.onnx"] * 2, [])
    assert list(report["recorded"].values()) == [4]
    assert call("conformance", "-b", "onnxruntime", "--cases", tmp_path / "cases").status == 0


def test_programs_that_load_the_library_are_served(execute, monkeypatch):
    monkeypatch.setenv("ORT_DYLIB_PATH", "./renamed.so")
    lines, _, report = execute(
        "./loads mödel.onnx; for name in libonnxruntime.so $PWD/libonnxruntime.so.1; do ./loads mödel.onnx $name; done"
    )
    assert (lines, report["bypassed"]) == ([SERVED] * 3, [])


def test_a_python_program_lends_its_interpreter_and_may_call_after_its_end(execute, built):
    (built / "late.c").write_text(LATE)
    flags = ["-shared", "-fPIC", "-L.", "-l:libonnxruntime.so.1"]
    subprocess.run(["cc", "late.c", *flags, "-o", "late.so"], check=True)
    program = "import ctypes, sys; ctypes.CDLL('./late.so').start(); print('refrt.compat' in sys.modules)"
    lines, _, report = execute(f'{os.path.realpath(sys.executable)} -c "{program}"')  # Its environment lacks refrt.
    assert (lines, report["processes"]) == (["True"], 1)


@pytest.mark.parametrize("line", ["./loads mödel.onnx ./renamed.so", "LD_AUDIT= ./rpath mödel.onnx"])
def test_a_process_on_the_real_library_is_reported(execute, line):
    """It lingers, since a process that ends between two looks is missed."""
    lines, remarks, report = execute(f"LINGER=1 {line}")
    assert (lines, report["processes"]) == ([REAL], 0)
    assert "loaded the real onnxruntime" in remarks and "refrt ran nothing" in remarks


def test_without_a_compiler_only_native_code_goes_unserved(execute, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "absent")
    monkeypatch.setenv("REFRT_CACHE_DIR", str(tmp_path))
    lines, remarks, _ = execute("./rpath mödel.onnx")
    assert lines == [REAL]
    assert "needs a C compiler" in remarks
