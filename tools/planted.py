"""The faults that `plant_faults.py` plants, and a backend that has one.

A fault is a rewrite of one node, which the backend applies to every model that holds that node. The judge knows
nothing of it, and sees only the backend's outputs.
"""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from refrt.model.structure import bodies
from refrt_conformance.arbiter.trial import Observation, Trial
from refrt_conformance.backends.base import as_proto
from refrt_conformance.diff.witness import Witness

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


@dataclass(frozen=True)
class Site:
    """What a rewrite may know of its node."""

    output: str
    operator: str
    element_type: int
    float_inputs: tuple[int, ...]
    constant_inputs: tuple[int, ...]
    """Those of the float inputs that are weights."""


@dataclass(frozen=True)
class Fault:
    kind: str
    site: Site
    size: float
    """The relative error, for the kinds that have one."""
    only_fused: bool = False
    """Whether it shows only beside the node before it, as a fusion's fault does."""


class _Rewrite:
    """Writes the nodes that replace one. Its arithmetic is in float32, whatever the node's type."""

    def __init__(self, node: onnx.NodeProto, fault: Fault) -> None:
        self.node, self.site, self.size, self.nodes = node, fault.site, fault.size, []
        self._numbers = itertools.count()

    def __call__(self, operator: str, *inputs, **attributes) -> str:
        names = [x if isinstance(x, str) else self("Constant", value=_tensor(x)) for x in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"planted/{next(self._numbers)}"], **attributes))
        return self.nodes[-1].output[0]

    def widened(self, name: str) -> str:
        return self("Cast", name, to=TensorProto.FLOAT)

    def x(self) -> str:
        return self.widened(self.node.input[0])

    def original(self, inputs=None, changed: dict[int, Callable[[str], str]] | None = None) -> str:
        """The node's first result, perhaps from other inputs."""
        inputs = list(inputs or self.node.input)
        for at, change in (changed or {}).items():
            inputs[at] = self("Cast", change(self.widened(inputs[at])), to=self.site.element_type)
        self.nodes.append(onnx.NodeProto(op_type=self.node.op_type, domain=self.node.domain, input=inputs))
        self.nodes[-1].attribute.extend(self.node.attribute)
        self.nodes[-1].output.extend([f"planted/{next(self._numbers)}", *self.node.output[1:]])
        return self.widened(self.nodes[-1].output[0])

    def rounded(self, x: str) -> str:
        """To float16's 11 bits, or for a float16 node to bfloat16's 8, by Veltkamp's splitting."""
        spread = self("Mul", x, 2.0 ** (13 if self.site.element_type == TensorProto.FLOAT else 16) + 1)
        return self("Sub", spread, self("Sub", spread, x))

    def with_last(self, count: int, y: str, other) -> str:
        size = self("Size", y)
        places = self("Reshape", self("Range", 0, size, 1), self("Shape", y))
        return self("Where", self("Less", places, self("Sub", size, count)), y, other)


def _tensor(number) -> TensorProto:
    return numpy_helper.from_array(np.array(number, np.int64 if isinstance(number, int) else np.float32))


def _edge(r: _Rewrite) -> str:
    y = r.original()
    return r.with_last(1, y, r("Add", r("Mul", y, 1 + r.size), r.size if r.site.element_type in _FLOATS else 1.0))


def _swapped(r: _Rewrite) -> str:
    *first, a, b = r.node.input
    return r.original([*first, b, a])


def _tanh_by_pade(r: _Rewrite) -> str:
    x = r("Max", r("Min", r.x(), 3.0), -3.0)
    square = r("Mul", x, x)
    return r("Div", r("Mul", x, r("Add", square, 27.0)), r("Add", r("Mul", square, 9.0), 27.0))


def _erf_by_tanh(r: _Rewrite) -> str:
    x = r.x()
    return r("Tanh", r("Mul", x, r("Add", r("Mul", r("Mul", x, x), 0.100910), 1.128379)))


_APPROXIMATIONS = {
    "Div": lambda r: r("Mul", r.x(), r.rounded(r("Reciprocal", r.widened(r.node.input[1])))),
    "Erf": _erf_by_tanh,
    "Exp": lambda r: r("Pow", r("Add", r("Div", r.x(), 1024.0), 1.0), 1024.0),
    "Relu": lambda r: r("LeakyRelu", r.x(), alpha=1e-4),
    "Sigmoid": lambda r: r("HardSigmoid", r.x()),
    "Sqrt": lambda r: r("Reciprocal", r.rounded(r("Reciprocal", r.original()))),
    "Tanh": _tanh_by_pade,
}


@dataclass(frozen=True)
class _Kind:
    fits: Callable[[Site], object]
    rewrite: Callable[[_Rewrite], str]


def _is_float(site: Site) -> bool:
    return site.element_type in _FLOATS


KINDS = {
    "result in lower precision": _Kind(_is_float, lambda r: r.rounded(r.original())),
    "operands in lower precision": _Kind(
        lambda site: site.operator in ("Conv", "ConvTranspose", "Gemm", "MatMul") and _is_float(site),
        lambda r: r.original(changed=dict.fromkeys(r.site.float_inputs[:2], r.rounded)),
    ),
    "scaled result": _Kind(_is_float, lambda r: r("Mul", r.original(), 1 + r.size)),
    "wrong constant": _Kind(
        lambda site: site.constant_inputs and _is_float(site),
        lambda r: r.original(changed={r.site.constant_inputs[-1]: lambda x: r("Mul", x, 1 + r.size)}),
    ),
    "edge element": _Kind(lambda site: True, _edge),
    "lost tail": _Kind(lambda site: True, lambda r: r.with_last(7, r.original(), 0.0)),
    "swapped operands": _Kind(lambda site: site.operator in ("Div", "Sub", "Where") and _is_float(site), _swapped),
    "approximation": _Kind(
        lambda site: site.operator in _APPROXIMATIONS and _is_float(site),
        lambda r: _APPROXIMATIONS[r.site.operator](r),
    ),
}


def _find(graph: onnx.GraphProto, fault: Fault) -> tuple[onnx.GraphProto, int] | None:
    for position, node in enumerate(graph.node):
        if node.output[:1] == [fault.site.output]:
            is_fused = any(name in other.output for other in graph.node[:position] for name in node.input[:1])
            return (graph, position) if is_fused or not fault.only_fused else None
        for body in bodies(node):
            if found := _find(body, fault):
                return found
    return None


def plant(model: onnx.ModelProto, fault: Fault) -> onnx.ModelProto | None:
    """A copy of the model with the fault, if it holds the node."""
    if _find(model.graph, fault) is None:
        return None
    spoiled = onnx.ModelProto()
    spoiled.CopyFrom(model)
    graph, position = _find(spoiled.graph, fault)
    rewrite = _Rewrite(graph.node[position], fault)
    result = KINDS[fault.kind].rewrite(rewrite)
    last = helper.make_node("Cast", [result], [fault.site.output], to=fault.site.element_type)
    del graph.node[position]
    for offset, node in enumerate([*rewrite.nodes, last]):
        graph.node.insert(position + offset, node)
    return spoiled


class Sound:
    """A backend's answers to the latest models, which all of its faulty twins share."""

    def __init__(self, backend: str) -> None:
        self.witness, self._answers = Witness(None, backend), []

    def observe(self, trial: Trial) -> Observation:
        known = next((answer for asked, answer in self._answers if asked is trial), None)
        if known is None:
            known = self.witness.observe(trial)
            self._answers = [*self._answers[-7:], (trial, known)]
        return known


@dataclass(frozen=True)
class Faulty(Witness):
    sound: Sound | None = None
    fault: Fault | None = None

    def observe(self, trial: Trial) -> Observation:
        spoiled = plant(as_proto(trial.model), self.fault)
        if spoiled is None and self.settings == self.sound.witness.settings:
            return self.sound.observe(trial)
        return super().observe(dataclasses.replace(trial, model=spoiled or trial.model))

    def optimizers(self, model) -> list[str]:
        """None is to blame, so the search among them is saved."""
        return []
