"""Graphs that several test files run, and the tools that build small versions of the timed networks."""

import importlib
import sys
from unittest import mock

import ml_dtypes
import numpy as np
import onnx

from tests.support import ROOT, parse_model

with mock.patch.object(sys, "path", [str(ROOT / "tools"), *sys.path]):
    gpu_models, gpu_launches = map(importlib.import_module, ("gpu_models", "gpu_launches"))

FLOATS = {"float": np.dtype("f4"), "float16": np.dtype("f2"), "bfloat16": np.dtype(ml_dtypes.bfloat16)}

EVERY_TERM = """g (T[6, 40] x, int64[6] i) => (T[] y, T[] z, int64[] n, T[] r, T[] t)
    <int64[1] last = {-1}, int64 one = {1}> {
    a = Tanh(x) a1 = Atan(a) a2 = Sin(a1) a3 = Cos(a2) a4 = Sqrt(a3) a5 = Log(a4) a6 = Expm1(a5) a7 = Log1p(a6)
    a8 = Erf(a7) a9 = Exp(a8) b = Pow(a9, a) b1 = Gelu(b) b2 = Sigmoid(b1) y = Div(b2, a9)
    e = Ceil(x) e1 = Floor(x) e2 = Round(x) e3 = Equal(e, e2) e4 = LessOrEqual(e1, a) e5 = IsNaN(x) e6 = Xor(e3, e4)
    e7 = Or(e5, e6) e8 = Not(e7) f = Neg(x) f1 = Abs(f) f2 = Max(f1, a) f3 = Min(f2, e) z = Where(e8, f3, f)
    c = Cast<to = 3>(e) c1 = Cast<to = 7>(c) c2 = Gather(c1, i) c3 = Abs(c2) c4 = Add(c3, one) c5 = Div(c2, c4)
    c6 = CumSum(c5, one) n = ScatterElements<axis = 1>(c6, c3, c3)
    s = Softmax(x) r = LayerNormalization(s, x, x)
    p = ReduceMax(x, last) d = Sub(x, p) t = Softmax<axis = 0>(d)
}"""


def normal(*shape, dtype="f4", scale=1.0):
    return (np.random.default_rng(shape).standard_normal(shape) * scale).astype(dtype)


def typed_model(graph, element, opset=29, **weights):
    code = getattr(onnx.TensorProto, element.upper())
    return parse_model(graph.replace("T[", f"{element}[").replace("to = T", f"to = {code}"), opset=opset, **weights)


def small_networks(dtype):
    """With the nodes of those that tools/gpu_check.py times."""
    return {
        "resnet": gpu_models.resnet50(dtype, 1, size=16, stages=((8, 2), (16, 1))),
        "bert": gpu_models.bert(dtype, 2, length=24, layers=2, width=32, heads=2, words=50),
        "llama": gpu_models.llama(dtype, past=9, layers=2, width=64, heads=4, shared=2, inner=96, words=50),
    }
