"""The generated suite: what it covers, that its cases are valid and repeatable, and that they can tell."""

import collections
import os
import pickle
import subprocess
import sys
import zlib

import numpy as np
import onnx
import pytest

import refrt
from refrt.ops.signature import HINT_ATTRIBUTES
from refrt_conformance import cells, randomness
from refrt_conformance.cells.evidence import read_record
from refrt_conformance.cells.fingerprint import Fingerprint
from refrt_conformance.cells.grid import all_cells
from refrt_conformance.cells.variants import all_variants, variants_for
from refrt_conformance.comparison import mismatch


@pytest.fixture(scope="module")
def suite():
    return cells.load()


@pytest.fixture(scope="module")
def calls():
    return {cell: variants_for(cell) for cell in all_cells()}


@pytest.fixture(scope="module")
def sample(suite, calls):
    """The content of each operator's newest float32 cases, and of one in 25 of all others."""
    newest = {cell.name for cell in calls if cell.schema.newest and cell.dtype == np.float32}
    return {
        case: case.load()
        for case in suite.cases
        if "_".join(case.name.split("_")[:3]) in newest or zlib.crc32(case.name.encode()) % 25 == 0
    }


def test_nearly_every_cell_has_a_case_and_the_rest_have_a_reason(suite, calls):
    assert {cell.name for cell, found in calls.items() if not found} == set(suite.omitted)
    assert len(calls) - len(suite.omitted) >= 5_690
    assert [name for name, reason in suite.omitted.items() if reason.startswith("No recipe")] == []
    assert len({case.name for case in suite.cases}) == len(suite.cases)


def test_every_attribute_and_input_of_every_version_is_set_in_some_case(calls):
    unset = {}
    for cell, found in calls.items():
        schema = cell.schema
        for call in found.values():
            everything = {*schema.attributes, *(formal.name for formal in schema.inputs)} - HINT_ATTRIBUTES
            given = {schema.input(position).name for position, source in enumerate(call.sources(schema)) if source}
            unset.setdefault((cell.operator, cell.version), everything).difference_update(given, call.keywords)
    assert {key: names for key, names in unset.items() if names} == {}


def test_every_variant_fits_some_cell(calls):
    """A misspelled attribute would leave a variant out without a word."""
    used = {
        key for cell, found in calls.items() for name, call in found.items() for key in (call, (cell.operator, name))
    }
    unused = {(operator, name) for operator, name, call in all_variants() if used.isdisjoint([call, (operator, name)])}
    assert unused == {("CastLike", "to_float6_e2m3fn"), ("CastLike", "to_float6_e3m2fn")}  # Only Cast has these.


def test_cases_build_and_pass_the_full_checker(sample):
    invalid = {}
    for case, content in sample.items():
        try:
            onnx.checker.check_model(content.model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            invalid[case.name] = str(error)
    assert invalid == {}


def test_cases_are_those_that_the_record_of_evidence_saw(sample):
    record = read_record()
    changed = [
        case.name
        for case, content in sample.items()
        if not record[case.name].fingerprint.matches(Fingerprint.of(content))
    ]
    assert changed == [], "Run tools/confirm_cells.py --changed, and look into every case that loses a witness."


def test_the_float64_run_agrees_within_each_cases_tolerance(sample):
    """So the tolerances leave room for rounding, and every kernel can serve as its own arbiter."""
    wrong = {}
    for case, content in sample.items():
        if case.dtype != "float32" or randomness.is_random(content.model, content.data_sets[0].feeds):
            continue
        (data_set,) = content.data_sets
        session = refrt.load(content.model, providers=["reference"], optimization="none", precision="float64")
        outputs = narrowed(list(session.run(data_set.feeds).values()), data_set.expected)
        if difference := mismatch(outputs, data_set.expected, content.tolerance):
            wrong[case.name] = difference
    assert wrong == {}


def narrowed(value, like):
    if isinstance(value, list):
        return [narrowed(*pair) for pair in zip(value, like, strict=True)]
    with np.errstate(over="ignore"):
        return value.astype(like.dtype) if isinstance(value, np.ndarray) and value.dtype == np.float64 else value


def test_cases_vary_what_is_constant_and_what_is_known(suite):
    kinds = collections.Counter()
    for case in suite.cases:
        if case.operator == "Conv":
            graph = case.load().model.graph
            kinds[bool(graph.initializer), graph.input[0].type.tensor_type.shape.dim[1].HasField("dim_param")] += 1
    assert len(kinds) == 4


_DIGEST = """
import hashlib
from refrt_conformance import cells
digest = hashlib.sha256()
for case in cells.load().cases[::307]:
    content = case.load()
    digest.update(case.name.encode() + content.model.SerializeToString() + repr(content.data_sets).encode())
print(digest.hexdigest())
"""


def test_cases_are_the_same_in_every_process(suite):
    def digest(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run([sys.executable, "-c", _DIGEST], env=environment, capture_output=True, check=True).stdout

    assert digest("1") == digest("2")
    case = suite.cases[0]
    assert pickle.loads(pickle.dumps(case)).load().model == case.load().model
