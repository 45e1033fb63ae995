"""Prepared executions, programs, their cache, and saved graphs."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import refrt
from refrt import webnn
from refrt.webnn.samples import leading_operand, sample_call
from refrt.webnn.signatures import SIGNATURES, allowed_types
from tests.support import run_onnxruntime
from tests.webnn.calling import assert_close, floats, new_builder

X, W = floats(2, 64), floats(64, 64)


def product(weights=W, rows=2):
    builder = new_builder()
    return builder.build(builder.matmul(builder.input("x", [rows, 64]), builder.constant(weights)))


def sum_and_difference():
    builder = new_builder()
    a, b = builder.input("a", [2]), builder.input("b", [2])
    return builder.build({"sum": builder.add(a, b), "difference": builder.sub(a, b)})


@pytest.mark.parametrize("compile", [webnn.MLGraph.compile_prepared, lambda graph: graph.compile_program(2)])
def test_single_and_named_io_from_many_threads(compile):
    with compile(product()) as single, ThreadPoolExecutor(4) as threads:
        for factor, result in enumerate(threads.map(lambda factor: single.run(X * factor), range(40))):
            assert_close(result, (X * factor) @ W, 1e-3)
    with pytest.raises(refrt.InvalidInputError, match="closed"):
        single.run(X)
    named = compile(sum_and_difference())
    results = named.run({"b": [1, 2], "a": [5, 5]})
    assert [(name, y.tolist()) for name, y in results.items()] == [("sum", [6, 7]), ("difference", [4, 3])]
    with pytest.raises(refrt.InvalidInputError, match="by name"):
        named.run([1, 2])


def test_a_prepared_input_keeps_its_value_even_through_a_refused_run():
    graph = sum_and_difference()
    prepared = graph.compile_prepared()
    prepared.run({"a": [5, 5], "b": [0, 0]})
    with pytest.raises(refrt.InvalidInputError, match='input "b"'):
        prepared.run({"a": [9, 9], "b": [1]})
    graph.context.write_tensor(prepared.inputs["b"], [1, 2])
    prepared.dispatch()
    assert graph.context.read_tensor(prepared.outputs["sum"]).tolist() == [6, 7]


def test_a_program_runs_async_within_its_pool():
    async def scenario(program):
        results = await asyncio.gather(*(program.run_async(X) for _ in range(12)))
        await program.close_async()
        return results

    program = product().compile_program(pool_size=2)
    assert_close(np.array(asyncio.run(scenario(program))), [X @ W] * 12, 1e-4)
    assert 1 <= program.peak_concurrency <= program.pool_size == 2


def test_the_compile_of_build_serves_the_first_form_that_runs_and_no_other(monkeypatch):
    graph, compiles, create = product(), [], refrt.InferenceSession
    monkeypatch.setattr("refrt.webnn.context.InferenceSession", lambda *given: compiles.append(given) or create(*given))
    with pytest.raises(refrt.InvalidInputError, match="pool_size"):
        graph.compile_program(0)
    with graph.compile_program() as program:
        assert_close(program.run(X), X @ W, 1e-4)
    assert not compiles
    assert_close(graph.context.compute(graph, X), X @ W, 1e-4)
    assert len(compiles) == 1


def test_the_key_follows_structure_weights_shapes_and_pool_size():
    other_weights = W.copy()
    other_weights[-1, -1] += 1
    assert webnn.ProgramKey.of(product()) == webnn.ProgramKey(product().digest, "reference", {"x": [2, 64]})
    graphs = product(), product(other_weights), product(rows=3), sum_and_difference()
    assert len({graph.digest for graph in graphs}) == 4
    assert len({str(webnn.ProgramKey.of(graph, size)) for graph in graphs for size in (1, 2)}) == 8
    key = webnn.ProgramKey("v1", "cpu", {"b": [1], "a": (2, 3)}, 4)
    assert str(key) == 'program-v1["v1","cpu",{"a":[2,3],"b":[1]},4]'


def test_the_compiler_is_called_only_on_a_miss():
    calls = []

    def compiler():
        calls.append(product())
        return calls[-1]

    one, two = (webnn.ProgramKey("product", "cpu", {"x": X.shape}, size) for size in (1, 2))
    with webnn.ProgramCache(max_entries=1) as cache:
        runs = [cache.run_or_compile(key, compiler, X) for key in (one, one, two)]
        calls[-1].close()
        runs.append(asyncio.run(cache.run_or_compile_async(two, compiler, X)))
        assert [run.hit for run in runs] == [False, True, False, True]
        assert_close(np.array([run.outputs for run in runs]), [X @ W] * 4, 1e-4)
        assert (len(calls), cache.metrics().evictions, cache.metrics().resident_bytes) == (2, 1, W.nbytes)
        with pytest.raises(refrt.InvalidInputError, match="the key's inputs"):
            cache.run_or_compile(one, lambda: product(rows=3), X)
        assert cache.clear() == 1


def all_samples(types_of):
    builder, outputs, feeds, seeds = new_builder(), {}, {}, itertools.count()

    def make(shape, data_type, constant):
        array = (abs(floats(*shape, seed=next(seeds))) + 1).astype(data_type)
        if constant:
            return builder.constant(array)
        feeds[name := f"x{len(feeds)}"] = array
        return builder.input(name, shape, data_type)

    for name in SIGNATURES:
        for data_type in types_of(allowed_types(SIGNATURES[name], leading_operand(name))):
            made = sample_call(builder, name, data_type, make)
            outputs |= {f"{name}/{data_type}/{index}": operand for index, operand in enumerate(made)}
    return builder.build(outputs), feeds


def test_every_operator_in_every_type_is_standard_onnx_and_runs():
    graph, feeds = all_samples(lambda types: types)
    onnx.checker.check_model(graph.to_onnx(), full_check=True)
    results = graph.context.compute(graph, feeds)
    assert {name: webnn.MLOperandDescriptor(y.shape, y.dtype) for name, y in results.items()} == graph.outputs


def test_onnxruntime_agrees_on_a_saved_graph_of_all_operators(tmp_path):
    pytest.importorskip("onnxruntime")
    graph, feeds = all_samples(lambda types: types[:1])
    graph.save(tmp_path / "all.onnx")
    results = graph.context.compute(graph, feeds)
    for (name, actual), expected in zip(results.items(), run_onnxruntime(tmp_path / "all.onnx", feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, err_msg=name)
