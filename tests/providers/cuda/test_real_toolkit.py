"""What can be held against the real CuPy, the libraries' real bindings and the real NVRTC without a GPU."""

import ctypes
import importlib.util
import re
import subprocess
import sys

import numpy as np
import pytest

from refrt.providers.cuda.anchors import launcher
from refrt.providers.cuda.commands import leaves
from refrt.providers.cuda.kernels.prelude import OPTIONS
from refrt.providers.cuda.kernels.writer import Kernel
from tests.providers.cuda.networks import EVERY_TERM, gpu_launches, gpu_models, small_networks, typed_model
from tests.support import ROOT, node_model, parse_model

needs_cupy = pytest.mark.skipif(importlib.util.find_spec("cupy") is None, reason="CuPy is not installed")


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=False)


@needs_cupy
def test_every_function_and_keyword_exists():
    done = python("-m", "tests.providers.cuda.real_package")
    assert done.returncode == 0, done.stderr


@needs_cupy
def test_without_a_driver_loading_is_silent_and_leaves_cupy_alone():
    program = """if True:
        import sys, refrt
        from refrt.providers.cuda import probe
        refrt.load("refrt/_samples/digits.onnx")
        print(probe(0), "cupy" in sys.modules)"""
    done = python("-c", program)
    if done.returncode == 0 and "no NVIDIA driver" not in done.stdout:
        pytest.skip("this machine has an NVIDIA driver")
    assert done.stdout.endswith(" False\n") and not done.stderr


@pytest.fixture
def nvrtc():
    finder = pytest.importorskip("cuda.pathfinder", reason="cuda-pathfinder is not installed")
    try:
        return ctypes.CDLL(finder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except finder.DynamicLibNotFoundError:
        pytest.skip("NVRTC is not installed")


def compiled(nvrtc, code, options=()):
    """The log and the PTX of a compilation down to machine code, with CuPy's options. No log means no fault."""
    program = ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), b"kernel.cu", 0, None, None) == 0
    flags = [flag.encode() for flag in (*options, "-arch=sm_90", "-w", "--device-as-default-execution-space")]
    status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))

    def text(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.value.decode()

    log, ptx = text("ProgramLog"), text("PTX")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return log or ("it fails without a word" if status else ""), ptx


def sources_of(*networks):
    schedules = [schedule for network in networks for schedule in gpu_launches.listing_of(network).schedules]
    return {c.kernel for schedule in schedules for c in leaves(schedule.commands) if isinstance(c.kernel, Kernel)}


def test_nvrtc_compiles_every_kind_of_kernel(nvrtc, monkeypatch):
    monkeypatch.setattr(launcher, "LEAST_WORK", 1)
    feeds = {"x": np.ones((6, 40), "bfloat16"), "i": np.zeros(6, "i8")}
    terms = sources_of(gpu_models.Network(typed_model(EVERY_TERM, "bfloat16"), feeds))
    attributes = {"domain": "com.microsoft", "opset": 1, "K": 32, "N": 8, "bits": 4, "block_size": 32}
    weights = np.ones((8, 1, 16), "u1"), np.ones(8, "f2")
    blocks = [
        node_model("MatMulNBits", [np.ones((n, 32), "f2"), *weights], constant=[1, 2], **attributes) for n in (1, 9)
    ]
    others = sources_of(*small_networks("float16").values(), *(gpu_models.Network(*pair) for pair in blocks))
    by_kind = {part.kind: kernel for kernel in sorted(others, key=Kernel.source) for part in kernel.parts}
    assert {"convolution", "product", "window", "attention", "attention in tiles", "dequantize"} <= by_kind.keys()
    assert compiled(nvrtc, "this is no C++")[0]
    for kernel in {*terms, *by_kind.values()}:
        log, ptx = compiled(nvrtc, kernel.source(), OPTIONS)
        assert not log, kernel.source()
        assert ("mma.sync" in ptx) == ("attention_in_tiles" in kernel.name)


def test_a_fused_product_is_rounded_before_the_next_node_adds_to_it(nvrtc):
    model = parse_model("g (float[64] x) => (float[] y) { p = Mul(x, x) y = Add(p, x) }")
    (kernel,) = sources_of(gpu_models.Network(model, {"x": np.ones(64, "f4")}))
    assert "fma." in compiled(nvrtc, kernel.source())[1]
    ptx = compiled(nvrtc, kernel.source(), OPTIONS)[1]
    assert "mul.rn." in ptx and re.search(r"ld\.global\.v(4\..32|2\..64)", ptx) and re.search(r"st\.global\.v", ptx)


@needs_cupy
def test_cupys_compiler_keeps_subnormals_in_our_kernels(nvrtc):
    """Only what needs a driver is replaced: the GPU's properties, and the loading of the result."""
    program = """if True:
        from unittest import mock
        import cupy
        from refrt.providers.cuda import gpu
        from refrt.providers.cuda.kernels.writer import Kernel, Part
        cupy.cuda.compiler._get_arch_for_options_for_nvrtc = lambda arch: ("-arch=compute_80", "ptx")
        cupy.cuda.Module = mock.Mock()
        part = Part("test", 0, "float* y = (float*)table; y[0] = y[1] * y[2]; y[3] = sqrt(y[4] / y[5]);", False)
        gpu.Gpu._load(mock.Mock(recalled=lambda what: None), Kernel((part,), 32))
        print(cupy.cuda.Module().load.call_args.args[0].decode())"""
    done = python("-c", program)
    assert "mul.rn.f32" in done.stdout and ".ftz" not in done.stdout, done.stderr
