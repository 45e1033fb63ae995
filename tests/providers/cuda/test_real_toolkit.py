"""What can be held against the real CuPy and the real NVRTC without a GPU."""

import ctypes
import importlib.util
import subprocess
import sys

import numpy as np
import pytest

import refrt
from tests.providers.cuda.networks import EVERY_FORMULA, ROWS, typed_model
from tests.providers.cuda.standin import kernels
from tests.support import ROOT, parse_model

needs_cupy = pytest.mark.skipif(importlib.util.find_spec("cupy") is None, reason="CuPy is not installed")


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=False)


@needs_cupy
def test_every_function_and_keyword_exists_in_cupy():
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
    flags = [flag.encode() for flag in (*options, "-arch=sm_80", "--device-as-default-execution-space")]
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


def test_nvrtc_compiles_every_kind_of_kernel(nvrtc, stand_in):
    from refrt.providers.cuda import source, terms, windows

    kernels.LAUNCHED.clear()
    sliding = []
    for element, dtype in ("float", "f4"), ("double", "f8"), ("float16", "f2"), ("bfloat16", "bfloat16"):
        for graph in (EVERY_FORMULA, ROWS):
            refrt.load(typed_model(graph, element), providers=["cuda"]).run({"x": np.ones((3, 4), dtype)})
        for rank in (1, 2, 3) if element == "float" else (2,):
            sliding.append(windows._patch_kernel(np.dtype(dtype), rank))
            sliding += [windows._sliding_kernel(kind, np.dtype(dtype), rank) for kind in ("max", "mean", "depthwise")]
    used = {node.op_type for graph in (EVERY_FORMULA, ROWS) for node in typed_model(graph, "float").graph.node}
    assert {*terms._FORMULAS, *terms._RULES} <= used
    assert compiled(nvrtc, "this is no C++")[0]
    sources = kernels.LAUNCHED | {(kernel.code, source.OPTIONS) for kernel in sliding}
    assert {compiled(nvrtc, *each)[0] for each in sources} == {""}


def test_a_fused_product_is_rounded_before_the_next_node_adds_to_it(nvrtc, stand_in):
    session = refrt.load(parse_model("g (float[] x) => (float[] y) { p = Mul(x, x) y = Add(p, x) }"), device="cuda")
    kernels.LAUNCHED.clear()
    session.run({"x": np.ones(3, "f4")})
    ((code, options),) = kernels.LAUNCHED
    assert "fma." in compiled(nvrtc, code)[1]
    assert "mul.rn." in compiled(nvrtc, code, options)[1]


@needs_cupy
def test_cupys_compiler_keeps_subnormals_in_our_kernels(nvrtc):
    """Only what needs a driver is replaced: the GPU's architecture, and the loading of the result."""
    program = """if True:
        from unittest import mock
        import cupy
        from refrt.providers.cuda import source
        cupy.cuda.compiler._get_arch_for_options_for_nvrtc = lambda arch: ("-arch=compute_80", "ptx")
        cupy.cuda.Device, cupy.cuda.Module = mock.Mock(), mock.Mock()
        source.make_kernel(["float* y"], "y[0] = y[1] * y[2]; y[3] = y[4] / y[5]; y[6] = sqrt(y[7]);")((1,), (32,), ())
        print(cupy.cuda.Module().load.call_args.args[0].decode())"""
    done = python("-c", program)
    assert "mul.rn.f32" in done.stdout and ".ftz" not in done.stdout, done.stderr
