"""Libraries serve where they give the CPU's answers. Whatever is wrong with one, the result stays right."""

import sys
from unittest import mock

import numpy as np
import pytest

from refrt.providers.cuda.anchors import launcher
from tests.providers.cuda.networks import FLOATS, normal, typed_model
from tests.providers.cuda.standin import cublaslt, cudnn, package
from tests.providers.cuda.standin.runtime import Counters
from tests.providers.cuda.twins import check, findings, load


@pytest.fixture(autouse=True)
def small_work_counts(monkeypatch):
    monkeypatch.setattr(launcher, "LEAST_WORK", 1)


@pytest.fixture
def new_gpu(stand_in):
    """One of which nothing is remembered but that its generated kernels work."""
    load(product("float")[0])
    disk = {key: content for key, content in package.DISK.items() if content == b"right"}
    with package.installed(disk):
        yield disk


def product(element, body="p = MatMul(x, w) q = Add(p, b) r = Add(x, q) y = Relu(r)"):
    dtype, graph = FLOATS[element], f"g (T[3, 5, 16] x) => (T[] y) {{ {body} }}"
    x = normal(3, 5, 16, dtype=dtype)
    x[1, 0, 0], x[2, 0, 0] = np.nan, np.inf
    return typed_model(graph, element, w=normal(16, 16, dtype=dtype), b=normal(16, dtype=dtype)), {"x": x}


def convolution(element):
    dtype, graph = (
        FLOATS[element],
        "g (T[2, 3, 7, 6] x) => (T[] y) { c = Conv<pads = [1, 0, 2, 1], strides = [2, 1]>(x, w, b) y = Relu(c) }",
    )
    x = normal(2, 3, 7, 6, dtype=dtype)
    x[0, 0, 0, 0], x[1, 0, 0, 0] = np.nan, np.inf
    return typed_model(graph, element, w=normal(8, 3, 3, 2, dtype=dtype), b=normal(8, dtype=dtype)), {"x": x}


def attention(element, body="y = Attention(q, k, k, mask)"):
    dtype, graph = FLOATS[element], "g (T[2, 4, 20, 16] q, T[2, 2, 72, 16] k, T[2, 1, 1, 72] mask) => (T[] y) { %s }"
    mask = normal(2, 1, 1, 72, dtype=dtype)
    mask[1] = -np.inf
    return typed_model(graph % body, element), {
        "q": normal(2, 4, 20, 16, dtype=dtype),
        "k": normal(2, 2, 72, 16, dtype=dtype),
        "mask": mask,
    }


def outcomes(case, **options):
    findings()
    check(*case, tolerance=1e-5, **options)
    return [f"{finding.family}: {finding.outcome}" for finding in findings()]


@pytest.mark.parametrize("element", FLOATS)
@pytest.mark.parametrize("case", [product, convolution, attention])
def test_no_generated_kernel_differs_from_the_plain_one(cupy, case, element):
    assert [o for o in outcomes(case(element)) if o.startswith("generated") and not o.endswith("chosen")] == []


@pytest.mark.parametrize(
    ("case", "chosen"),
    [
        (
            product("float", "h = Neg(x) p = MatMul(h, w) q = Add(p, b) r = Add(h, q) t = Relu(r) y = Softmax(t)"),
            "cuBLASLt",
        ),
        (convolution("float16"), "cuDNN"),
        (attention("float16", "h = Neg(q) t = Neg(k) y = Attention(h, t, t)"), "cuDNN"),
    ],
)
def test_a_sound_library_is_chosen_and_remembered(new_gpu, case, chosen):
    assert outcomes(case) == [f"{chosen}: chosen"]
    with package.installed(new_gpu):
        Counters.compute_types.clear()
        assert outcomes(case) == [] and Counters.compute_types.total() == 1
    with package.installed(new_gpu), mock.patch("cupy.cuda.runtime.driverGetVersion", lambda: 13010):
        assert outcomes(case)[-1:] == [f"{chosen}: chosen"]


def raising(*arguments, **options):
    raise RuntimeError("not supported")


def zero_if_masked(x, softmax=cudnn.softmax):
    return np.where((x == -np.inf).all(-1, keepdims=True), 0, softmax(x))


SPELLED_OUT = """twice = Concat<axis = 1>(k, k) t = Transpose<perm = [0, 1, 3, 2]>(twice) s = MatMul(q, t)
    m = Add(s, mask) w = Softmax(m) y = MatMul(w, twice)"""


def flushed(x):
    return np.where(abs(x) < np.finfo("f4").tiny, 0, x)


@pytest.mark.parametrize(
    ("case", "owner", "name", "fault", "told"),
    [
        (product("float"), cublaslt, "relu", lambda x: np.fmax(x, 0), "cuBLASLt: differs on NaN"),
        (
            product("float"),
            cublaslt,
            "product",
            lambda a, b: a @ b.astype("f2"),
            "cuBLASLt: differs on ordinary numbers",
        ),
        (product("float"), cublaslt, "product", lambda a, b: a @ flushed(b), "cuBLASLt: differs on subnormal numbers"),
        (convolution("float"), cudnn, "relu", lambda x: x.clip(0, np.finfo("f4").max), "cuDNN: differs on infinity"),
        (convolution("float16"), cudnn, "relu", lambda x: np.fmax(x, 0), "cuDNN: differs on NaN"),
        (convolution("float16"), cudnn.pygraph, "check_support", raising, "cuDNN: declines: not supported"),
        (convolution("float16"), cudnn.pygraph, "execute_plan_at_index", raising, "cuDNN: fails: not supported"),
        (
            attention("float16", SPELLED_OUT),
            cudnn,
            "softmax",
            zero_if_masked,
            "cuDNN: differs on a row masked with -inf",
        ),
    ],
)
def test_a_fault_in_a_library_is_found_and_does_no_harm(new_gpu, monkeypatch, case, owner, name, fault, told):
    monkeypatch.setattr(owner, name, fault)
    assert told in outcomes(case)


def test_a_relu_that_loses_nan_is_mended_within_cudnn(new_gpu, monkeypatch):
    monkeypatch.setattr(cudnn, "relu", lambda x: np.fmax(x, 0))
    assert outcomes(convolution("float16")) == ["cuDNN: differs on NaN", "cuDNN: chosen"]


def test_a_missing_library_is_named_once(new_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    with pytest.warns(RuntimeWarning, match=r"cuDNN cannot be loaded.*refrt\[cuda12\]") as caught:
        assert outcomes(convolution("float16")) == outcomes(convolution("bfloat16")) == ["generated: chosen"]
    assert len(caught) == 1


def test_candidates_are_timed_within_a_graph(new_gpu):
    with package.installed(new_gpu, timed=True):
        before = Counters.captures
        assert outcomes(convolution("float16")) == ["cuDNN: chosen"] and Counters.captures - before == 2


def test_tf32_is_off_unless_asked_for(new_gpu):
    for options, expected in ({}, {68, "float32"}), ({"use_tf32": "1"}, {77, "tensor cores"}):
        Counters.compute_types.clear()
        for model, feeds in product("float"), convolution("float"):
            load(model, providers=[("cuda", options)]).run(feeds)
        assert set(Counters.compute_types) == expected
