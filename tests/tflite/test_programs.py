"""Models of several operators or subgraphs: control flow, state, complex numbers, weights and layouts."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import refrt
from refrt.tflite import lower
from refrt.tflite.operators.registry import lowerings
from tests.tflite import test_elementwise, test_layers, test_movement
from tests.tflite.building import Chain, Subgraph, Tensor, build, constant, options, record, setting
from tests.tflite.cases import Cases, agree, assert_close, run

cases = Cases()
floats, weights = cases.floats, cases.weights
TESTED_HERE = {
    *("IF", "WHILE", "STABLEHLO_COMPOSITE", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "DENSIFY"),
    *("RFFT2D", "REAL", "IMAG", "COMPLEX_ABS", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"),
}


def test_every_operator_has_a_test():
    tabled = (module.cases.operators for module in (test_elementwise, test_layers, test_movement))
    assert TESTED_HERE.union(*tabled) == set(lowerings())
    assert len(lowerings()) >= 110


def single(name, *operands, **details):
    """A subgraph that applies one operator to its input."""
    chain = Chain(floats(3))
    return chain.giving(chain(name, chain.inputs[0], *operands, **details))


@pytest.mark.parametrize("known", [None, False, True])
def test_if(known):
    flag, x = Tensor(np.array([True])), floats(3)
    main = Chain(flag, x)
    chosen = flag if known is None else constant([known])
    y = main("IF", chosen, x, settings=options("If", thenSubgraphIndex=1, elseSubgraphIndex=2))
    data = build(main.giving(y), single("NEG"), single("TILE", [2]))
    agree(data, [[np.array([value]), x.value] for value in (True, False)])


def test_while_whose_value_grows():
    x, condition = floats(3), Chain(floats(3))
    total = condition("SUM", condition("ABS", condition.inputs[0]), [0], settings=options("Reducer"))
    main = Chain(x)
    y = main("WHILE", x, settings=options("While", condSubgraphIndex=1, bodySubgraphIndex=2), shape=(3,))
    data = build(main.giving(y), condition.giving(condition("LESS", total, 20.0, dtype=bool)), single("TILE", [2]))
    agree(data, [[x.value * factor] for factor in (1, 0.1, 100)])


def test_composite_runs_its_decomposition():
    main = Chain(x := floats(3))
    y = main(
        "STABLEHLO_COMPOSITE",
        x,
        settings=options(
            "StableHLOComposite",
            name="a.b",
            decompositionSubgraphIndex=1,
            compositeAttributes=list(flexbuffers.Dumps({})),
        ),
    )
    agree(build(main.giving(y), single("EXP", shape=(3,))), [[x.value]])


def accumulator(update="ADD", settings=None):
    main = Chain(x := floats(3))
    main("CALL_ONCE", settings=options("CallOnce", initSubgraphIndex=1), count=0)
    handle = main.handle("total")
    total = main(update, main("READ_VARIABLE", handle, shape=(3,)), x, settings=settings)
    main("ASSIGN_VARIABLE", handle, total, count=0)
    return build(main.giving(total), setting("total", [1.0, 2.0, 3.0]))


def test_variable_keeps_its_value_until_it_is_reset():
    ones, session = np.ones(3, np.float32), refrt.load(accumulator())
    agree(accumulator(), [[ones], [2 * ones], [-ones]])
    assert [meta.name for meta in session.inputs] == ["t0"]
    assert len(session.outputs) == 1
    firsts = [next(iter(session.run({"t0": ones}).values()))[0] for _ in range(3)]
    session.reset_state()
    assert [*firsts, next(iter(session.run({"t0": ones}).values()))[0]] == [2, 3, 4, 2]


def test_a_large_first_value_may_be_computed():
    main, first = Chain(), Chain()
    ones = first("DEQUANTIZE", constant(np.full(100, 2, np.int8), scale=0.5))
    first("ASSIGN_VARIABLE", first.handle("v"), first("MUL", first("FILL", [100, 100], -2.0), ones), count=0)
    main("CALL_ONCE", settings=options("CallOnce", initSubgraphIndex=1), count=0)
    ((y,),) = run(build(main.giving(main("READ_VARIABLE", main.handle("v"))), first.giving()), [[]])
    assert_close(y, np.full((100, 100), -2, np.float32))


def test_variable_may_change_its_shape():
    results = run(accumulator("CONCATENATION", options("Concatenation")), [[np.full(3, i, np.float32)] for i in (7, 8)])
    assert results[1][0].tolist() == [1, 2, 3, 7, 7, 7, 8, 8, 8]


def doubling():
    """A subgraph that doubles a variable and counts its input down."""
    body = Chain(Tensor(np.array(0, np.int32)))
    handle = body.handle("v")
    body("ASSIGN_VARIABLE", handle, body("MUL", body("READ_VARIABLE", handle), 2.0), count=0)
    return body.giving(body("SUB", body.inputs[0], 1, dtype=np.int32))


@pytest.mark.parametrize("kind", ["WHILE", "IF"])
def test_subgraph_assigns_a_variable(kind):
    main, other = Chain(count := Tensor(np.array(0, np.int32))), Chain(Tensor(np.array(0, np.int32)))
    main("CALL_ONCE", settings=options("CallOnce", initSubgraphIndex=1), count=0)
    if kind == "WHILE":
        second = other("GREATER", other.inputs[0], 0, dtype=bool)
        left = main(kind, count, settings=options("While", condSubgraphIndex=2, bodySubgraphIndex=3), dtype=np.int32)
    else:
        second, flag = other("NEG", other.inputs[0], dtype=np.int32), main("GREATER", count, 0, dtype=bool)
        left = main(kind, flag, count, settings=options("If", thenSubgraphIndex=3, elseSubgraphIndex=2), dtype=np.int32)
    y = main("READ_VARIABLE", main.handle("v"))
    data = build(main.giving(y, left), setting("v", 1.0), other.giving(second), doubling())
    agree(data, [[np.array(n, np.int32)] for n in (3, 0, 2)])


@pytest.mark.parametrize("lengths", [[4, 8], [1, 16], [2, 4]])
def test_spectrum(lengths):
    main, pair = Chain(x := floats(2, 3, 7)), {"dtype": np.complex64}
    z = main("TRANSPOSE", main("RFFT2D", x, lengths, **pair), [2, 0, 1], **pair)
    z = main("MUL", z, main("CAST", [-0.5], **pair), **pair)
    agree(build(main.giving(*(main(name, z) for name in ("REAL", "IMAG", "COMPLEX_ABS")))), [[x.value]])


@pytest.mark.parametrize(("name", "mean", "deviation"), [("UNIFORM", 0.5, 12**-0.5), ("STANDARD_NORMAL", 0, 1)])
def test_random(name, mean, deviation):
    main = Chain()
    draws = [main(f"RANDOM_{name}", [100, 50], settings=options("Random", seed=seed)) for seed in (1, 2)]
    first, second = run(build(main.giving(*draws)), [[]])[0]
    assert first.shape == (100, 50)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.05)
    assert not np.array_equal(first, second)


def blocked_sparse():
    """Blocks of 2 x 2 in a 4 x 6 matrix, of which three hold values."""

    def dense(size):
        return record("DimensionMetadata", denseSize=size)

    compressed = record("DimensionMetadata", format=1, arraySegmentsType=1, arrayIndicesType=3)
    compressed.arraySegments = record("Int32Vector", values=[0, 2, 3])
    compressed.arrayIndices = record("Uint8Vector", values=[0, 2, 1])
    levels = [dense(2), compressed, dense(2), dense(2)]
    sparsity = record("SparsityParameters", traversalOrder=[0, 1, 2, 3], blockMap=[0, 1], dimMetadata=levels)
    stored = constant(np.zeros((4, 6)), sparsity=sparsity, raw=np.arange(1, 13, dtype=np.float32).tobytes())
    main = Chain(x := floats(4, 6))
    return build(main.giving(main("MUL", x, main("DENSIFY", stored, shape=(4, 6)))))


def test_blocked_sparse_weights():
    agree(blocked_sparse(), [[floats(4, 6).value]])


def multi_axis(axes, block=0, role="constant"):
    """A model that dequantizes a table and gathers from it, its input, and the table's real numbers."""
    levels = cases.rng.integers(-99, 99, (2, 3, 4)).astype(np.int8)
    scales = cases.rng.uniform(0.01, 0.1, [n if axis in axes else 1 for axis, n in enumerate(levels.shape)])
    table = Tensor(levels, role, blocks=(constant(scales.squeeze(), np.float32), block), axes=axes)
    main = Chain(rows := Tensor(np.int32([1, 0])))
    whole, looked_up = main("DEQUANTIZE", table), main("EMBEDDING_LOOKUP", rows, table)
    return build(main.giving(whole, looked_up)), rows.value, levels * scales.astype(np.float32)


@pytest.mark.parametrize("axes", [(0,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
def test_multi_axis_quantization_has_a_scale_for_each_combination_of_indices(axes):
    data, rows, real = multi_axis(axes)
    ((whole, looked_up),) = run(data, [[rows]])
    assert np.array_equal(whole, real) and np.array_equal(looked_up, real[rows])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (((0, 1), 2), refrt.UnsupportedError, "multi-axis quantization with blocks of 2"),
        (((1, 0),), refrt.UnsupportedError, "multi-axis quantization with the unsorted axes"),
        (((0, 1), 0, "variable"), refrt.UnsupportedError, "multi-axis quantization, but is no constant"),
        (((1, 1),), refrt.InvalidModelError, r"axes \[1, 1\]"),
        (((0, 3),), refrt.InvalidModelError, r"axes \[0, 3\]"),
    ],
)
def test_other_multi_axis_quantization_is_refused_by_name(arguments, error, message):
    with pytest.raises(error, match=message):
        lower(multi_axis(*arguments)[0])


def test_strings():
    offsets = np.array([2, 16, 19, 23], "<i4").tobytes()
    labels = constant([0, 0], type="string", raw=offsets + "catdög".encode())
    main = Chain(indices := Tensor(np.array([1, 0, 1], np.int32)))
    data = build(main.giving(main("GATHER", labels, indices, type="string")))
    assert run(data, [[indices.value]])[0][0].tolist() == ["dög", "cat", "dög"]


def operators_of(data):
    return [node.op_type for node in lower(data).model.graph]


def test_transposes_cancel_across_a_network():
    main, window = Chain(x := floats(1, 8, 8, 3)), options("Conv2D", strideW=1, strideH=1)
    y = main("CONV_2D", x, weights(4, 3, 3, 3), weights(4), settings=window)
    gate = main("LOGISTIC", main("MEAN", y, [1, 2], settings=options("Reducer", keepDims=True)))
    y = main("PAD", main("ADD", main("MUL", y, gate), weights(4)), [[0, 0], [1, 1], [0, 0], [0, 2]])
    halves = main("SPLIT", 3, y, settings=options("Split", numSplits=2), count=2)
    y = main("CONCATENATION", *halves[::-1], settings=options("Concatenation", axis=3))
    y = main("CONV_2D", main("RESIZE_BILINEAR", y, [5, 5]), weights(2, 1, 1, 6), weights(2), settings=window)
    data = build(main.giving(y))
    agree(data, [[x.value]])
    assert operators_of(data).count("Transpose") == 2


def test_channels_first_model_needs_no_transpose():
    main = Chain(x := floats(1, 3, 8, 8))
    y = main("TRANSPOSE", x, [0, 2, 3, 1])
    y = main("CONV_2D", y, weights(4, 3, 3, 3), weights(4), settings=options("Conv2D", strideW=1, strideH=1))
    assert operators_of(build(main.giving(main("TRANSPOSE", y, [0, 3, 1, 2])))) == ["Conv"]


def test_quantized_convolution_stays_in_integers():
    case = next(p.values[0] for p in test_layers.cases.all if p.id.startswith("CONV_2D-int8"))
    assert operators_of(build(Subgraph([case.operator]))) == ["Transpose", "QLinearConv", "Clip", "Transpose"]
