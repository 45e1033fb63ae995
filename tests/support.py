"""Helpers that tests in all folders share."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from refrt.ops.kernel import Kernel
from refrt.ops.registry import LATEST_OPSETS
from refrt_conformance import distance

ROOT = Path(__file__).resolve().parent.parent


def shared_data(name):
    """A folder of public test files, or a skip when it is absent."""
    folder = Path(os.environ.get("REFRT_TEST_DATA") or ROOT.parent / "shared") / name
    if not folder.exists():
        pytest.skip(f"no {name} in ../shared or REFRT_TEST_DATA", allow_module_level=True)
    return folder


def run_op(name, *inputs, opset=None, domain="", outputs=None, **attributes):
    """One operator's reference kernel: its output, or a list of them if `outputs` gives their number."""
    kernel = Kernel(domain, name, opset or LATEST_OPSETS.get(domain, 1), attributes, outputs or 1)
    with np.errstate(all="ignore"):
        results = kernel(*inputs)
    return results if outputs else results[0]


def parse_model(graph, *, opset=21, imports="", **initializers):
    """A model from a graph in ONNX's text syntax, with arrays as its initializers."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}{imports and ", "}{imports}]>\n{graph}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in initializers.items())
    return model


def node_model(name, inputs, *, opset=21, domain="", outputs=1, constant=(), **attributes):
    """A model of one node and its feeds. The inputs at the positions in `constant` become initializers."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feeds = {n: x for i, (n, x) in enumerate(zip(names, inputs, strict=True)) if n and i not in constant}
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        name,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(n) for n in results],
        [numpy_helper.from_array(inputs[i], names[i]) for i in constant if names[i]],
    )
    imports = [helper.make_opsetid(d, v) for d, v in ({"": 21} | {domain: opset}).items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def run_onnxruntime(model, feeds):
    """onnxruntime's outputs, with its optimizations off."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def relative_error(actual, expected):
    """For anything array-like, whose shapes must be equal."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    return distance.relative_error(actual.astype(np.float64), expected)
