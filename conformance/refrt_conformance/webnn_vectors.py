"""The WebNN conformance vectors of web-platform-tests, in their JSON export, as cases: each is lowered to ONNX."""

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from refrt import webnn
from refrt.errors import InvalidInputError, quoted
from refrt.values.arrays import Array
from refrt.webnn.signatures import SIGNATURES
from refrt_conformance.case import Case, Content, DataSet, Suite, Tolerance

_Vector = Mapping[str, Any]
_SPECIAL_NUMBERS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def load(folder: Path) -> Suite:
    """Vectors that are tagged as outside the current spec are listed as omitted."""
    cases, omitted = [], {}
    for name, vector in read_vectors(folder).items():
        if tags := vector.get("notInCurrentSpec"):
            omitted[name] = f"not in the current WebNN spec: {', '.join(map(str, tags))}"
        else:
            cases.append(Case(name, functools.partial(_content, vector), name.split("/")[1], _first_type(vector)))
    return Suite("webnn", cases, omitted)


def files_of(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.json"))


def read_vectors(folder: Path) -> dict[str, _Vector]:
    """Every vector, under a name such as "webnn/abs/abs_float32_1D_tensor"."""
    if not folder.is_dir():
        raise InvalidInputError(
            f"there is no folder {quoted(folder)}.\nGive the one that holds the vectors' JSON files."
        )
    vectors, seen = {}, Counter[str]()
    for path in files_of(folder):
        try:
            for vector in json.loads(path.read_bytes())["tests"]:
                name = f"webnn/{_slug(path.stem)}/{_slug(vector['name'])}"
                seen[name] += 1
                vectors[name if seen[name] == 1 else f"{name}~{seen[name]}"] = vector
                _first_type(vector)  # Finds a vector that is not one while its file is known.
        except (OSError, ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError) as error:
            raise InvalidInputError(
                f"{quoted(path)} is not a file of WebNN vectors: {quoted(repr(error))}.\nMove it out of the folder."
            ) from error
    return vectors


def _first_type(vector: _Vector) -> str:
    return str(next(iter(vector["graph"]["inputs"].values()))["descriptor"]["dataType"])


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9.=+-]+", "_", text).strip("_.")[:160] or "unnamed"


def _snake_case(name: str) -> str:
    """The Python name for one of the spec's: "gatherND" is "gather_nd", and "isNaN" is "is_nan"."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name.replace("NaN", "Nan")).lower()


def build(vector: _Vector, context: webnn.MLContext) -> tuple[webnn.MLGraph, DataSet]:
    """The vector's graph, its feeds, and the outputs that it expects."""
    builder, graph = webnn.MLGraphBuilder(context), vector["graph"]
    arrays = {name: _array(tensor) for name, tensor in graph["inputs"].items()}
    operands = {
        name: builder.constant(array)
        if graph["inputs"][name].get("constant")
        else builder.input(name, array.shape, array.dtype)
        for name, array in arrays.items()
    }
    for step in graph["operators"]:
        operands |= _apply(builder, step, operands)
    built = builder.build({name: operands[name] for name in graph["expectedOutputs"]}, compile=False)
    return built, DataSet(
        {name: arrays[name] for name in built.inputs}, list(map(_array, graph["expectedOutputs"].values()))
    )


def tolerance(vector: _Vector) -> Tolerance:
    metric, value = vector["tolerance"]["metric"], vector["tolerance"]["value"]
    if metric not in ("ULP", "ATOL"):
        raise InvalidInputError(f'the tolerance is in {quoted(metric)}, but must be in "ULP" or "ATOL".')
    return Tolerance(0, 0, int(value)) if metric == "ULP" else Tolerance(0, float(value))


def _content(vector: _Vector) -> Content:
    with webnn.ML().create_context(providers=["reference"]) as context:
        graph, data = build(vector, context)
        return Content(graph.to_onnx(), [data], tolerance(vector))


def _apply(
    builder: webnn.MLGraphBuilder, step: _Vector, operands: Mapping[str, webnn.MLOperand]
) -> dict[str, webnn.MLOperand]:
    name = _snake_case(step["name"])
    if name not in SIGNATURES:  # The file must not choose any other method.
        raise InvalidInputError(f"WebNN has no operator {quoted(step['name'])}.")
    positional, options = [], {}
    for key, value in (item for argument in step["arguments"] for item in argument.items()):
        if key == "options":
            options = {_snake_case(option): _resolved(given, operands) for option, given in value.items()}
        else:
            positional.append(_resolved(value, operands))
    results = getattr(builder, name)(*positional, **options)
    if isinstance(step["outputs"], str):
        return {step["outputs"]: results}
    return dict(zip(step["outputs"], results, strict=True))


def _resolved(value: Any, operands: Mapping[str, webnn.MLOperand]) -> Any:
    if isinstance(value, list):
        return [_resolved(item, operands) for item in value]
    return operands.get(value, _SPECIAL_NUMBERS.get(value, value)) if isinstance(value, str) else value


def _array(tensor: _Vector) -> Array:
    """A bare number fills the whole shape. Integers never pass through a float."""
    descriptor = webnn.MLOperandDescriptor(tensor["descriptor"]["shape"], tensor["descriptor"]["dataType"])
    with np.errstate(over="ignore"):
        array = np.array(_resolved(tensor["data"], {}), descriptor.data_type)
    return array.reshape(descriptor.shape) if array.ndim else np.full(descriptor.shape, array)
