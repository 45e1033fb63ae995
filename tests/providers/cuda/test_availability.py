"""What users are told when a GPU cannot be used, and that the stand-in is as strict as it claims."""

import importlib.util
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import refrt
from refrt.providers.cuda import availability
from refrt.providers.cuda.kernels.writer import Kernel, Part
from tests.providers.cuda.standin import package
from tests.support import parse_model

MODEL = parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }")


def test_without_cupy(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(availability, "_working", set())
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "cupy" else find_spec(name))
    for options in ({"device": "cuda"}, {"providers": ["cuda"]}):
        with pytest.raises(refrt.ProviderError, match=r"CuPy is not installed; install refrt\[cuda12\]"):
            refrt.load(MODEL, **options)


def test_without_a_gpu(stand_in, monkeypatch):
    monkeypatch.setattr(availability, "device_count", lambda: 0)
    with pytest.raises(refrt.ProviderError, match="finds no GPU"):
        refrt.load(MODEL, device="cuda")
    assert "cuda" not in refrt.load(MODEL).providers


def test_a_gpu_is_present_even_if_its_driver_fails(monkeypatch):
    for driver, present in (None, False), (SimpleNamespace(cuInit=lambda flags: 803), True):
        monkeypatch.setattr(availability, "_driver", lambda driver=driver: driver)
        assert availability.is_present(0) == present
    monkeypatch.setattr(availability, "device_count", lambda: 1)
    assert [availability.is_present(index) for index in (0, 1)] == [True, False]


def failing(error):
    def function(*arguments, **options):
        raise error

    return function


def miscompiling(right, wrong):
    return lambda source, options, cache_in_memory: (source.replace(right, wrong).encode(), {})


@pytest.mark.parametrize(
    ("compiler", "told"),
    [
        (miscompiling("t0 = sums[j]", "t0 = -sums[j]"), r"wrong answer.*\(pooling\)"),
        (failing(ImportError('Failure finding "libnvrtc.so.13"')), r"library is missing.*\[ctk\]"),
        (failing(RuntimeError("cudaErrorInsufficientDriver: too old")), "driver is too old"),
    ],
)
def test_auto_falls_back_from_a_broken_gpu_and_says_so(stand_in, compiler, told):
    with package.installed(disk={}) as cupy:
        cupy.cuda.compiler.compile_using_nvrtc = compiler
        with pytest.warns(RuntimeWarning, match=told):
            session = refrt.load(MODEL)
        assert "cuda" not in session.providers and re.search(told, str(session.fallback_report))
        with pytest.raises(refrt.ProviderError, match=told):
            refrt.load(MODEL, device="cuda")


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("set(table + 64, 0LL);", "leaves its allocation"),
        ("fetch<2>(table + 1);", "not aligned"),
        ("if (threadIdx.x < 32) __syncthreads();", "part ways"),
    ],
)
def test_the_stand_in_finds_faults_in_kernels(stand_in, body, told):
    kernel, module = Kernel((Part("faulty", 0, body, False),), 64), stand_in.cuda.Module()
    module.load(kernel.source().encode())
    table = stand_in.zeros(64, "i8")
    module.get_function(kernel.name)((1,), (64,), (np.int64(table.data.ptr), np.int64(1)))
    with pytest.raises(AssertionError, match=told):
        table.get()


def test_the_stand_in_is_strict(stand_in):
    x = stand_in.ones(3, "f4")
    for misuse in (lambda: np.asarray(x), lambda: x + np.ones(3), lambda: np.ones(3) * x, lambda: np.concatenate([x])):
        with pytest.raises(TypeError):
            misuse()
    with pytest.raises(ValueError, match="Unsupported dtype"):
        x.astype(object)
    assert x.get().tolist() == [1, 1, 1]
    with stand_in.cuda.Stream(non_blocking=True) as stream:
        y = x + 1
    assert np.isnan(y.get()).all()
    stream.synchronize()
    assert y.get().tolist() == [2, 2, 2]
