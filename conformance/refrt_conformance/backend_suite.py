"""The backend suite of the installed onnx: its node, simple and real cases."""

import dataclasses
import functools
import json
import math
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from refrt.model.tensors import read_tensor
from refrt_conformance import folders
from refrt_conformance.case import Case, Content, DataSet, Suite, Tolerance
from refrt_conformance.comparison import as_tensor

_DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"


def load() -> Suite:
    return Suite("backend", [*_node_cases(), *folders.load(_DATA / "simple").cases, *_real_cases()])


def _node_cases() -> list[Case]:
    if (_DATA / "node").is_dir():  # Older wheels hold them as files.
        return list(folders.load(_DATA / "node").cases)
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    cases = {test.name: Case.of(test.name, _node_content(test)) for test in tests}
    return [_labeled_as_its_function(case, cases) for case in cases.values()]


def _node_content(test: Any) -> Content:
    names = [value.name for value in test.model.graph.input]
    data_sets = [
        DataSet(dict(zip(names, map(_value, inputs), strict=False)), list(map(_value, outputs)))
        for inputs, outputs in test.data_sets
    ]
    return Content(test.model, data_sets, Tolerance(test.rtol, test.atol))


def _value(item: Any) -> Any:
    if isinstance(item, list):
        return [_value(inner) for inner in item]
    if isinstance(item, onnx.TensorProto):
        return read_tensor(item)
    return None if item is None else as_tensor(item)


def _labeled_as_its_function(case: Case, cases: dict[str, Case]) -> Case:
    """onnx adds a twin of each function's case that holds the function's body. It belongs in the same row."""
    twin = cases.get(re.sub(r"_expanded(_ver\d+)?$", "", case.name), case)
    return dataclasses.replace(case, operator=twin.operator)


def _real_cases() -> list[Case]:
    return [
        Case(path.parent.name, functools.partial(_real_content, path), dtype="float32")
        for path in _DATA.glob("real/*/data.json")
    ]


def _real_content(description: Path) -> Content:
    """A well-known network with constant weights. Its input is a ramp from 0 to 1, by onnx's convention."""
    settings = json.loads(description.read_text())
    path = _DATA / "light" / Path(settings["url"]).name
    model = onnx.load(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for value in model.graph.input:
        if value.name not in weights:
            shape = [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]
            feeds[value.name] = (np.arange(math.prod(shape)) / math.prod(shape)).astype(np.float32).reshape(shape)
    files = [path.with_name(f"{path.stem}_output_{i}.pb") for i in range(len(model.graph.output))]
    expected = [read_tensor(onnx.load_tensor(file)) for file in files]
    return Content(model, [DataSet(feeds, expected)], Tolerance(settings["rtol"], settings["atol"]))
