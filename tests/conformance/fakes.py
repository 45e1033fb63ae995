"""Backends with known faults, and small cases to try them on. Workers import this module by name."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
from onnx import helper

import refrt
from refrt_conformance import folders
from refrt_conformance.case import Content, DataSet
from tests.support import ROOT, node_model

REPORTED = ROOT / "tests" / "data" / "reported-cases"


def named(backend):
    return f"tests.conformance.fakes:{backend.__name__}"


class Sound:
    """An onnx.backend on the reference kernels. Subclasses spoil the model or the results."""

    def __init__(self, model):
        self.model = onnx.ModelProto.FromString(model.SerializeToString())
        self.operators = {node.op_type for node in model.graph.node}
        self.spoil(self.model.graph)
        self.session = refrt.load(self.model, providers=["reference"], optimization="none")

    @classmethod
    def prepare(cls, model, device):
        return cls(model)

    def spoil(self, graph):
        pass

    def run(self, inputs):
        return list(self.session.run(dict(zip((m.name for m in self.session.inputs), inputs, strict=True))).values())


class Moody(Sound):
    """Each operator fails in its own way."""

    def run(self, inputs):
        if "Neg" in self.operators:
            print("last words", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if "Exp" in self.operators:
            time.sleep(1000)
        if "Floor" in self.operators:
            raise ValueError("no floor today")
        if "Ceil" in self.operators:
            raise NotImplementedError("no ceiling")
        if "Abs" in self.operators:
            return [inputs[0]]
        return super().run(inputs)


class Hostile(Sound):
    MESSAGE = "</script><img src=x onerror=\"document.title='owned'\"> | [a](http://x) `b` [red] \x1b[2J\x00 ]]> $data"

    def run(self, inputs):
        raise ValueError(self.MESSAGE)


class WrongTanh(Sound):
    def spoil(self, graph):
        for node in graph.node:
            if node.op_type == "Tanh":
                node.op_type = "Softsign"


class WrongWhenFused(Sound):
    """Its Tanh is wrong only after a Sqrt."""

    def spoil(self, graph):
        roots = {node.output[0] for node in graph.node if node.op_type == "Sqrt"}
        for node in graph.node:
            if node.op_type == "Tanh" and node.input[0] in roots:
                node.op_type = "Softsign"


class SlightlyOff(Sound):
    """Its matrix products are too large by one part in a thousand."""

    def spoil(self, graph):
        for node in graph.node:
            if node.op_type == "Gemm":
                node.attribute.append(helper.make_attribute("alpha", 1.001))


class ForgetsZeroPoint(Sound):
    def spoil(self, graph):
        for node in graph.node:
            if node.name == "product5":
                del node.input[2:]


class CrashesOnSqrt(Sound):
    def run(self, inputs):
        if "Sqrt" in self.operators:
            os._exit(7)
        return super().run(inputs)


class NanBlind(Sound):
    """Its Max prefers a number to NaN, which the spec allows."""

    def run(self, inputs):
        return [np.fmax(*inputs)] if self.operators == {"Max"} else super().run([np.nan_to_num(x) for x in inputs])


class Biased(Sound):
    """Its draws are too often low."""

    def spoil(self, graph):
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.name in ("high", "scale"):
                    attribute.f *= 0.8

    def run(self, inputs):
        return super().run([x * np.float32(0.8) for x in inputs] if "Bernoulli" in self.operators else inputs)


class WrongPastTheFirstVector(Sound):
    """Its Relu does nothing after the first eight elements of a row."""

    def run(self, inputs):
        (y,) = super().run(inputs)
        return [np.concatenate([y[..., :8], inputs[0][..., 8:]], -1) if self.operators == {"Relu"} else y]


class OwnTensors(Sound):
    """It returns objects that NumPy can read, and that cannot be pickled."""

    def run(self, inputs):
        return [type("Tensor", (), {"__array__": lambda *_, y=y, **__: y})() for y in super().run(inputs)]


def unreadable():
    raise ValueError("nothing here")


def unary_content(operator, function):
    x = np.array([-1.5, 0.25, 2], np.float32)
    model, feeds = node_model(operator, [x])
    return Content(model, [DataSet(feeds, [function(x)])])


def write_unary_cases(root, **functions):
    """A case folder for each operator, under the operator's name in lower case."""
    for operator, function in functions.items():
        folders.write_case(unary_content(operator, function), root / operator.lower())
    return root


def run_script(folder, *hidden):
    """Runs repro.py as if the `hidden` packages were not installed."""
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({hidden})); runpy.run_path(sys.argv[1], None, '__main__')"
    )
    return subprocess.run([sys.executable, "-c", code, folder / "repro.py"], cwd=ROOT, capture_output=True, text=True)


class InHalves(Sound):
    """A float16 device: it rounds the operands and the result of each Gemm."""

    def spoil(self, graph):
        nodes = []
        for node in graph.node:
            if node.op_type != "Gemm":
                nodes.append(node)
                continue
            (y,), halves = node.output, [f"{node.output[0]}/{at}" for at in range(len(node.input))]
            nodes += [helper.make_node("Cast", [x], [half], to=10) for x, half in zip(node.input, halves, strict=True)]
            nodes += [helper.make_node("Gemm", halves, [f"{y}/"]), helper.make_node("Cast", [f"{y}/"], [y], to=1)]
        graph.CopyFrom(helper.make_graph(nodes, "half", graph.input, graph.output, graph.initializer))


class LoopsInSixteenBits(Sound):
    """Its ReduceSum adds one term after another in the input's type."""

    def run(self, inputs):
        if self.operators == {"ReduceSum"}:
            return [np.add.accumulate(inputs[0], -1)[..., -1:]]
        return super().run(inputs)


class WholeModelsOnly(Sound):
    def __init__(self, model):
        if model.graph.name == "part":
            raise NotImplementedError("only whole models")
        super().__init__(model)


class OneOutputOnly(WrongTanh):
    def __init__(self, model):
        if len(model.graph.output) > 1:
            raise ValueError("one output, please")
        super().__init__(model)


class QuietInBodies(Sound):
    """Its Gemm is too large by one part in 5,000, in any graph."""

    def spoil(self, graph):
        for node in graph.node:
            if node.op_type == "Gemm":
                node.attribute.append(helper.make_attribute("alpha", 1.0002))
            for attribute in node.attribute:
                self.spoil(attribute.g)


class CastsWildly(Sound):
    """It rounds a float to the nearest integer, which the spec allows, and loses the last one, which it does not."""

    def run(self, inputs):
        return [np.append(np.rint(inputs[0][:-1]), 0).astype(np.int32)]


class CountsWrongly(Sound):
    """Its Ceil is a Floor, which makes a later node fail."""

    def spoil(self, graph):
        for node in graph.node:
            if node.op_type == "Ceil":
                node.op_type = "Floor"
