"""onnx's single-node cases, through `dispatch` and through `infer`."""

import functools
import tomllib

import numpy as np
import onnx

from refrt import eager
from refrt.model.structure import canonical_domain
from refrt.model.tensors import read_tensor
from refrt_conformance import backend_suite, comparison, randomness
from tests.support import ROOT


def attribute_value(attribute):
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return [item.decode() if isinstance(item, bytes) else item for item in value]
    if isinstance(value, onnx.TensorProto):
        return read_tensor(value)
    return value.decode() if isinstance(value, bytes) else value


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.numpy() if isinstance(value, eager.Tensor) else value


@functools.cache
def calls():
    """For each case its name and content, the arguments of the call, and where the graph's outputs are among its."""
    found = []
    for case in backend_suite.load().cases:
        content = case.load()
        graph = content.model.graph
        if len(graph.node) != 1 or any(attribute.HasField("g") for attribute in graph.node[0].attribute):
            continue
        (node,) = graph.node
        opsets = {canonical_domain(item.domain): item.version for item in content.model.opset_import}
        values = {tensor.name: read_tensor(tensor) for tensor in graph.initializer} | dict(content.data_sets[0].feeds)
        arguments = {
            "op": node.op_type,
            "inputs": [values[name] if name else None for name in node.input],
            "attributes": {attribute.name: attribute_value(attribute) for attribute in node.attribute},
            "domain": node.domain,
            "opset": opsets[canonical_domain(node.domain)],
            "outputs": len(node.output),
        }
        found.append((case.name, content, arguments, [list(node.output).index(y.name) for y in graph.output]))
    return found


def chosen(result, positions):
    return [(result if isinstance(result, tuple) else (result,))[at] for at in positions]


def test_every_single_node_case_passes_through_dispatch():
    context, failures = eager.EagerContext(), {}
    for name, content, arguments, positions in calls():
        actual, expected = plain(chosen(context.dispatch(**arguments), positions)), content.data_sets[0].expected
        problem = comparison.mismatch(actual, expected, content.tolerance)
        if problem and randomness.is_random(content.model, content.data_sets[0].feeds):
            problem = comparison.mismatch(
                [*map(np.zeros_like, actual)], [*map(np.zeros_like, expected)], content.tolerance
            )
        if problem:
            failures[name] = problem
    gate = tomllib.loads((ROOT / "conformance" / "expectations" / "refrt.toml").read_text(encoding="utf-8"))
    known = {name for group in gate["refrt"]["known"] for name in group["cases"]}
    assert set(failures) == known.intersection(name for name, *_ in calls()), failures
    assert len(calls()) > 1200


def test_inference_agrees_with_the_results():
    wrong, exact = {}, 0
    for name, content, arguments, positions in calls():
        expected = content.data_sets[0].expected
        if not all(isinstance(x, np.ndarray) for x in (*expected, *content.data_sets[0].feeds.values())):
            continue
        for spec, y in zip(chosen(eager.infer(**arguments), positions), expected, strict=True):
            sizes = y.shape if spec.shape is None else spec.shape
            fits = len(sizes) == y.ndim and all(size in (None, n) for size, n in zip(sizes, y.shape, strict=True))
            exact += spec.shape == y.shape
            if spec.dtype != y.dtype or not fits:
                wrong[name] = spec, y.dtype, y.shape
    assert not wrong
    assert exact > 1200
