"""Truncated, corrupt and unsupported files give a RefrtError that says what is wrong."""

import contextlib
import struct
import tracemalloc

import numpy as np
import pytest

import refrt
from refrt import limits
from refrt.tflite import lower
from tests.tflite import test_elementwise, test_layers, test_movement
from tests.tflite.building import (
    Chain,
    Operator,
    Subgraph,
    Tensor,
    build,
    constant,
    options,
    pack,
    result,
    schema,
    setting,
    unpack,
)
from tests.tflite.test_programs import accumulator, blocked_sparse

X = np.float32([1, -2])


def addition():
    return build(Subgraph([Operator("ADD", [Tensor(X), constant(X, name="w")], [result(name="sum")], options("Add"))]))


def test_every_truncation_is_named(tmp_path):
    data, path = addition(), tmp_path / "cut.tflite"
    for length in range(8, len(data)):
        with pytest.raises(refrt.InvalidModelError, match="the model is truncated or corrupt"):
            lower(data[:length])
    path.write_bytes(data[:100])
    with pytest.raises(refrt.InvalidModelError, match=r'cut\.tflite" is truncated'):
        refrt.load(path)


def test_bad_offset_is_named():
    data = bytearray(addition())
    tensor = schema.Model.GetRootAs(data).Subgraphs(0).Tensors(1)._tab
    struct.pack_into("<I", data, tensor.Pos + tensor.Offset(4), 1 << 30)
    with pytest.raises(refrt.InvalidModelError, match="the offset of the shape of tensor 1 is bad"):
        refrt.load(bytes(data))


@pytest.mark.parametrize(
    ("part", "field", "value", "words"),
    [
        ("model", "version", 2, "schema version is 2"),
        ("model", "subgraphs", [], "no subgraph"),
        ("tensor", "buffer", 9, "tensor 1 names buffer 9, but there are 2"),
        ("tensor", "buffer", 0, 'tensor 1 "w" is corrupt: it has no data'),
        ("tensor", "shape", [3], "its buffer holds 8 bytes, but 3 float32 need 12"),
        ("tensor", "shape", [-7], r"impossible shape \[-7\]"),
        ("tensor", "type", 99, "element type 99"),
        ("tensor", "type", 2, r'operator 0 \(ADD\) of subgraph 0, which writes "sum": its operands do not fit'),
        ("tensor", "externalBuffer", 1, "keeps its data in another file"),
        ("operator", "inputs", [0, 7], "operator 0 names tensor 7"),
        ("operator", "inputs", [0], "it has 1 inputs, but takes 2"),
        ("operator", "opcodeIndex", 3, "names operator code 3"),
        ("code", "builtinCode", 15, r"\(LSH_PROJECTION\).*does not implement"),
        ("code", "builtinCode", 999, "number 999"),
    ],
)
def test_fault_is_named(part, field, value, words):
    model = unpack(addition())
    subgraph = model.subgraphs[0]
    parts = {
        "model": model,
        "tensor": subgraph.tensors[1],
        "operator": subgraph.operators[0],
        "code": model.operatorCodes[0],
    }
    setattr(parts[part], field, value)
    with pytest.raises(refrt.RefrtError, match=words):
        refrt.load(pack(model))


@pytest.mark.parametrize(
    ("name", "words"), [("edgetpu-custom-op", "no such custom operator"), ("FlexErf", "TensorFlow")]
)
def test_custom_operator_is_named(name, words):
    with pytest.raises(refrt.UnsupportedError, match=f'"{name}".*{words}'):
        refrt.load(build(Subgraph([Operator(name, [Tensor(X)], [result()])])))


def composite(index, times=1):
    values = [Tensor(X), *(result() for _ in range(times))]
    settings = options("StableHLOComposite", decompositionSubgraphIndex=index)
    return Subgraph([Operator("STABLEHLO_COMPOSITE", [values[i]], [values[i + 1]], settings) for i in range(times)])


def test_subgraphs_cannot_recurse_or_expand_without_end(monkeypatch):
    last = Subgraph([Operator("NEG", [Tensor(X)], [result()])])
    with pytest.raises(refrt.InvalidModelError, match="subgraph 0 runs itself"):
        lower(build(composite(1), composite(0)))
    with pytest.raises(refrt.LimitError, match="nest more than"):
        lower(build(*(composite(i + 1) for i in range(99)), last))
    monkeypatch.setattr(limits, "MAX_NODES", 500)
    with pytest.raises(refrt.LimitError, match="more than 500 nodes"):
        lower(build(*(composite(i + 1, times=2) for i in range(40)), last))


def test_a_variable_that_outgrows_its_declared_rank_does_not_lower_for_ever():
    main = Chain()
    main("CALL_ONCE", settings=options("CallOnce", initSubgraphIndex=1), count=0)
    handle = main.handle("v")
    grown = main("EXPAND_DIMS", main("READ_VARIABLE", handle, shape=(2,)), 0, name="y")
    main("ASSIGN_VARIABLE", handle, grown, count=0)
    assert refrt.load(build(main.giving(grown), setting("v", X))).run({})["y"].tolist() == [[1, -2]]


@pytest.mark.parametrize("as_first_value", [False, True])
def test_a_small_file_cannot_fold_into_all_memory(monkeypatch, as_first_value):
    monkeypatch.setattr(limits, "MAX_FOLDED_TOTAL_BYTES", 4 << 20)
    chain, main = Chain(), Chain()
    y = chain("TILE", [1.0], [1 << 18])
    for _ in range(50):
        y = chain("NEG", y)
    chain("ASSIGN_VARIABLE", chain.handle("v"), y, count=0)
    main("CALL_ONCE", settings=options("CallOnce", initSubgraphIndex=1), count=0)
    data = build(main.giving(), chain.giving()) if as_first_value else build(chain.giving(y))
    tracemalloc.start()
    try:
        with contextlib.suppress(refrt.UnsupportedError):
            lower(data)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_aliased_offsets_cannot_multiply_the_work():
    data = bytearray(build(Subgraph([Operator("NEG", [Tensor(X, name="n" * 20_000)], [result()])])))
    subgraph, count = schema.Model.GetRootAs(data).Subgraphs(0), 5000
    slot, target = subgraph._tab.Pos + subgraph._tab.Offset(4), subgraph.Tensors(0)._tab.Pos
    # Offsets point forward, so a second copy of the file follows the new list of tensors.
    copy = len(data) + 4 + 4 * count
    offsets = copy + target - (len(data) + 4 + 4 * np.arange(count))
    struct.pack_into("<I", data, slot, len(data) - slot)
    with pytest.raises(refrt.InvalidModelError, match="far more often"):
        lower(bytes(data) + np.array([count, *offsets], "<u4").tobytes() + bytes(data))


def samples():
    tabled = (p.values[0] for module in (test_elementwise, test_layers, test_movement) for p in module.cases.all)
    return [accumulator(), blocked_sparse(), *(build(Subgraph([case.operator])) for case in tabled)]


def mutated(data, rng):
    changed = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        position = int(rng.integers(8, len(data) - 4))
        if rng.random() < 0.5:
            changed[position] = rng.integers(256 if rng.random() < 0.5 else 8)
        else:
            struct.pack_into(
                "<i", changed, position & ~3, rng.choice([0, 1, 2, 3, -1, -2, 2**31 - 1, -(2**31), 70_000])
            )
    return bytes(changed)


def test_mutations_raise_only_refrt_errors():
    rng, loaded, tries = np.random.default_rng(0), 0, 0
    for data in samples():
        for _ in range(10):
            tries += 1
            with contextlib.suppress(refrt.RefrtError), limits.tensor_size_cap(1 << 24):
                refrt.load(mutated(data, rng), providers=["reference"])
                loaded += 1
    assert 0.1 < loaded / tries < 0.9
