"""The library imports and runs where the names that only POSIX has are absent, as on Windows."""

import subprocess
import sys

SCRIPT = """
import asyncio, importlib, mmap, os, pkgutil, re, signal, sys

absent = {
    os: r"fork.*|register_at_fork|p(read|write)v?|sched_.*|sysconf.*|get(e?[ug]id|pg.*)|killpg|setsid|statvfs"
        r"|posix_.*|copy_file_range|sendfile|memfd_create|f?chown|fchmod|SEEK_(DATA|HOLE)"
        r"|O_(NOFOLLOW|CLOEXEC|TMPFILE|DIRECTORY|NONBLOCK|PATH)",
    mmap: r"PROT_.*|MAP_.*|MADV_.*",
    signal: r"SIG(HUP|KILL|USR.|QUIT|ALRM|CHLD|PIPE|STOP|CONT)|alarm|setitimer|pthread_.*",
}
import shutil  # It has another way on Windows, which is not to be had here.
shutil.disk_usage = lambda path, usage=shutil.disk_usage("."): usage
for module, names in absent.items():
    for name in [name for name in vars(module) if re.fullmatch(names, name)]:
        delattr(module, name)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))

import numpy as np, onnx, refrt, refrt_capi
from refrt.model import source
from refrt.serving import Runner

for package in refrt, refrt_capi:
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not re.search(r"cli|cuda\\.|__main__|startup", module.name):
            importlib.import_module(module.name)

source._MAX_BYTES_READ_WHOLE = 0
model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]> g (float[600] x) => (y) { y = MatMul(x, w) }')
model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((600, 600), np.float32), "w"))
feeds = {"x": np.ones(600, np.float32)}
onnx.save(model, "inline.onnx")
onnx.save(model, "external.onnx", save_as_external_data=True)
for path in "inline.onnx", "external.onnx":
    for provider in "jit", "reference":
        with Runner(path, providers=[provider], threads=2) as runner:
            assert runner.outputs[0].shape == (600,)
            assert (asyncio.run(runner.run_async(feeds))["y"] == 600).all()
refrt.load("external.onnx", optimized_model_path="saved.onnx", ep_context=refrt.EpContextDumpConfig())
print(refrt.load("external_ctx.onnx", allow_native_code=True).run(feeds)["y"][0])
"""


def test_the_library_needs_no_name_of_posix(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stderr, done.stdout) == ("", "600.0\n")
