import asyncio
import inspect
import operator
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refrt
from refrt import eager
from refrt.eager import TensorSpec, ops
from refrt.ops.registry import LAYOUT_DOMAINS, all_operators
from tests.support import ROOT

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 10


def test_one_output_is_a_tensor_and_several_are_a_tuple():
    assert isinstance(ops.relu(X), eager.Tensor)
    values, indices = ops.top_k([3.0, 1.0, 2.0], [2])
    assert (values.tolist(), indices.tolist()) == ([3, 2], [0, 2])
    assert [y.shape for y in ops.layer_normalization(X, np.ones(4, "f"), outputs=3)] == [
        (2, 3, 4),
        (2, 3, 1),
        (2, 3, 1),
    ]
    assert ops.clip(X, None, 0.5).numpy().max() == 0.5


@pytest.mark.parametrize("opset", [11, 18])
def test_a_keyword_is_an_input_or_an_attribute_as_the_opset_has_it(opset):
    assert ops.reduce_sum(X, axes=[1], keepdims=0, opset=opset).shape == (2, 4)
    assert [y.shape[2] for y in ops.split(X, split=[1, 3], axis=2, opset=opset)] == [1, 3]
    assert len(ops.split(X, split=[1, 1, 2], axis=2, opset=opset)) == 3


def test_split_counts_its_parts():
    assert [len(ops.split(X, eager.tensor(sizes), axis=2)) for sizes in ([2, 2], [1, 1, 2])] == [2, 3]
    assert len(ops.split(X, num_outputs=4, axis=2)) == 4


def test_the_opset_changes_the_meaning():
    with eager.opset(11):
        assert np.allclose(ops.softmax(X, axis=1).numpy().sum((1, 2)), 1)
    assert np.allclose(ops.softmax(X, axis=1).numpy().sum(1), 1)


def test_the_order_in_which_an_opset_is_chosen():
    context = eager.EagerContext()
    assert context.resolve_opset() == eager.LATEST_ONNX_OPSET == context.domains["ai.onnx"].latest_opset
    assert context.domains.register("ai.onnx", 15) == eager.DomainInfo("", eager.LATEST_ONNX_OPSET, 15)
    assert context.resolve_opset() == 15
    with eager.opset(12), eager.opset(2, "ai.onnx.ml"):
        with eager.opset(9):
            assert (context.resolve_opset(), context.resolve_opset("", 7)) == (9, 7)
        assert (context.resolve_opset(), context.resolve_opset("ai.onnx.ml")) == (12, 2)
    assert context.resolve_opset("com.microsoft") == 1
    for bad in (0, "11", True, 10**6):
        with pytest.raises(refrt.RefrtError), eager.opset(bad):
            pass


def test_threads_and_tasks_have_scopes_of_their_own():
    barrier = threading.Barrier(4)

    def in_thread(version):
        with eager.opset(version):
            barrier.wait()
            return eager.resolve_opset(), eager.global_context()

    async def in_task(version):
        with eager.opset(version):
            await asyncio.sleep(0)
            return eager.resolve_opset()

    async def tasks():
        return await asyncio.gather(*map(in_task, (7, 9, 11)))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(in_thread, range(7, 11))) == [(v, eager.global_context()) for v in range(7, 11)]
    assert asyncio.run(tasks()) == [7, 9, 11]


@pytest.mark.parametrize(
    ("call", "cause", "signature"),
    [
        (lambda: ops.sqrt(np.ones(2, "i4")), "cannot be int32", "Sqrt-13(X: T) -> Y: T"),
        (lambda: ops.add(X, X.astype("f8")), "one type", "Add-14(A: T, B: T)"),
        (lambda: ops.add(X), "takes 2 inputs", "Add-14(A: T, B: T)"),
        (lambda: ops.add(X, X[..., :3]), "do not broadcast", "Add-14("),
        (lambda: ops.add(np.ones(2, "u1"), 2.5), "is no uint8", "Add-14("),
        (lambda: ops.softmax(X, axs=1), 'Did you mean "axis"', "Softmax-13(input: T, *, axis: int = -1)"),
        (lambda: [ops.softmax(X, axis=1), ops.softmax(X, axis=1.0)], "must be of type int", "Softmax-13("),
        (lambda: ops.reshape(X, [24], allowzero=1, opset=13), 'no attribute "allowzero"', "Reshape-13(data: T"),
        (lambda: ops.concat(X, X), '"axis" is missing', "Concat-13(inputs...: T, *, axis: int)"),
        (lambda: ops.relu(X, outputs=2), "gives 1 output", "Relu-14("),
        (lambda: ops.relu(X, x=X), "given twice", "Relu-14("),
        (lambda: ops.relu(object()), "only numbers or only strings", "Relu-14("),
        (lambda: ops.concat([X, X], axis=0), "as with *tensors", "Concat-13("),
        (lambda: ops.relu([eager.tensor(X)]), "cannot be a list of tensors", "Relu-14("),
        (lambda: ops.sequence_length(1), "takes no tensor", "SequenceLength-11("),
        (lambda: ops.split(X), "number of parts", "Split-"),
    ],
)
def test_a_bad_call_shows_the_signature(call, cause, signature):
    with eager.opset(21), pytest.raises(refrt.InvalidInputError) as caught:
        call()
    assert cause in str(caught.value)
    assert f"The signature is {signature}" in str(caught.value)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: eager.dispatch("Sofmax", [X]), 'Did you mean "Softmax"'),
        (lambda: eager.dispatch("Relu", X), "must be a list"),
        (lambda: eager.dispatch("Relu", [X], [1]), "must be a dict"),
        (lambda: eager.dispatch("Relu", [X], outputs=0), "from 1 on"),
        (lambda: eager.dispatch("Relu", [X], domain=None), "a domain is named by a string"),
        (lambda: ops.split(X, num_outputs=10**9), "at most 100,000"),
        (lambda: ops.loop(1, None, 0, body=print, outputs=10**9), "at most 100,000"),
        (lambda: eager.EagerContext(operators={}), "OperatorRegistry"),
        (lambda: eager.EagerContext(strict="no"), "True or False"),
        (lambda: TensorSpec("f4", "batch"), "list of sizes"),
        (lambda: TensorSpec("f4", [-1]), "list of sizes"),
        (lambda: eager.tensor(1j, "f4"), "real part"),
        (lambda: eager.tensor([1]) / eager.tensor([1.0], "f8"), "one type"),
        (lambda: eager.tensor(X, device="tpu"), "device cannot be"),
        (lambda: eager.tensor(X)[5], "cannot be indexed"),
    ],
)
def test_other_bad_calls(call, text):
    with pytest.raises(refrt.RefrtError, match=text):
        call()


def test_the_cache_is_bounded_and_counts():
    context = eager.EagerContext(cache_size=2)
    for size in (1, 1, 2, 3, 1):
        context.dispatch("Elu", [np.ones(size, "f")], {"alpha": 0.5}, opset=22)
    assert context.cache_stats == eager.CacheStats(entries=2, hits=1, misses=4, evictions=2)
    key = context.cache.keys()[-1]
    assert (key.operator, key.opset, key.inputs, str(key.device)) == ("Elu", 22, ((np.float32, (1,)),), "cpu")
    assert eager.KernelCache().capacity == 4096


def test_the_cache_tells_attributes_apart_and_keeps_its_own_copy():
    assert [np.signbit(ops.constant(value_float=zero).item()) for zero in (0.0, -0.0)] == [False, True]
    value = np.array([7])
    ops.constant_of_shape([2], value=value)
    value[0] = 8
    assert [ops.constant_of_shape([2], value=v).tolist() for v in (value, np.array([7]))] == [[8, 8], [7, 7]]


def test_the_cache_goes_by_the_content_of_a_foreign_tensor():
    content = np.array([7])

    class Foreign:
        __dlpack__ = content.__dlpack__

    value = Foreign()
    ops.constant_of_shape([1], value=value)
    content[0] = 8
    assert ops.constant_of_shape([1], value=value).tolist() == [8]


def test_cached_calls_with_literals_take_the_short_way_and_still_check_them(monkeypatch):
    monkeypatch.setattr(eager.EagerContext, "_dispatch_any", lambda *_: pytest.fail("it took the long way"))
    with eager.EagerContext().activate() as context:
        for shape in ([4, 6], (6, 4)):
            assert ops.reshape(X, shape).shape == tuple(shape)
        for sizes in ([1, 3], [2, 2]):
            assert [y.shape[2] for y in ops.split(X, sizes, axis=2)] == sizes
        assert ops.clip(X, None, 1).numpy().max() == 1
        assert ops.add(np.uint8([1]), [254]).tolist() == [255]
        with pytest.raises(refrt.InvalidInputError, match=r"\[256\] is no uint8"):
            ops.add(np.uint8([1]), [256])
    assert (context.cache_stats.hits, context.cache_stats.misses) == (3, 4)


@pytest.mark.filterwarnings("error")
def test_numbers_too_large_for_a_float_type_become_infinite():
    large = [eager.tensor(1e300), eager.tensor(1e300, "f2"), ops.add(X[0, 0, 0], 1e300), ops.sqrt([[1e300]])]
    assert [y.item() for y in large] == [np.inf] * 4


def test_python_numbers_follow_the_tensors_beside_them():
    assert [eager.tensor(x).dtype for x in (1.5, [1], [[True]], ["a"])] == [np.float32, np.int64, bool, object]
    assert ops.add(X.astype("f8"), 0.1).numpy()[0, 0, 0] == 0.1
    assert ops.where([True, False], np.ones(2, "f2"), 0).dtype == np.float16
    assert (ops.add(1, 2.5).item(), ops.sqrt(4).item()) == (3.5, 2.0)
    assert ops.cast(X, to=np.int8).dtype == ops.cast(X, to="int8").dtype == eager.tensor(X, "int8").dtype == np.int8
    assert ops.resize(X, scales=[1, 1, 2]).shape == ops.resize(X, scales=[1, 1, 2], opset=10).shape == (2, 3, 8)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
)
def test_python_operators_mean_what_they_do_in_numpy(name, dtype):
    apply, a, b = getattr(operator, name), np.array([-7, 7, 6, -6, 0], dtype), np.array([2, -2, 6, 4, 3], dtype)
    x, y = eager.tensor(a), eager.tensor(b)
    with eager.opset(6):
        for ours, theirs in ((x, y), (a, b)), ((x, -3), (a, -3)), ((5, y), (5, b)), ((a, y), (a, b)):
            np.testing.assert_allclose(apply(*ours).numpy(), apply(*theirs), rtol=1e-6)


def test_the_remaining_python_operators():
    a, bits = eager.tensor(X), eager.tensor([12, 10], "uint8")
    np.testing.assert_allclose((-(abs(a) ** 2) @ a[0][..., None][0]).numpy(), -(X**2) @ X[0, 0, :, None], rtol=1e-6)
    assert (2 ** eager.tensor([0.5], "f8")).item() == 2**0.5
    assert (eager.tensor([1.0], "f8") // 0.1).item() == 1.0 // 0.1
    assert [y.tolist() for y in (bits & 6, bits | 1, bits << 1, ~bits)] == [[4, 2], [13, 11], [24, 20], [243, 245]]
    assert (~(bits > 10) ^ True).tolist() == [True, False]
    assert a[a > 2.15].shape == (2,) and a[1, 2, 3].shape == ()
    with pytest.raises(TypeError):
        a + object()


def test_a_power_of_integers_is_whole_only_for_whole_exponents():
    x = eager.tensor([2, 4])
    assert ((x**2).dtype, (x**-1).tolist()) == (np.int64, [0.5, 0.25])
    assert (x**0.5).tolist() == pytest.approx([2**0.5, 2])
    assert (x ** eager.tensor([0.5], "f8")).tolist() == [2**0.5, 2]


def test_numpy_and_dlpack_share_memory_both_ways():
    for tensor in (eager.tensor(X), eager.from_dlpack(X), ops.transpose(X)):
        assert np.shares_memory(tensor.numpy(), X) and np.shares_memory(np.from_dlpack(tensor), X)


def test_sequences_optionals_and_maps():
    sequence = ops.sequence_insert(ops.sequence_empty(), X)
    assert ops.concat_from_sequence([*sequence, X], axis=0).shape == (4, 3, 4)
    assert ops.sequence_length([1.0, 2.0]).item() == 2
    assert ops.optional_has_element(None).item() is False
    assert ops.zip_map([[0.25, 0.75]], classlabels_strings=["a", "b"]) == [{"a": 0.25, "b": 0.75}]
    assert [y.tolist() for y in ops.sequence_map([X[0, 0, :1], X[0, 0, :2]], body=lambda x: x * 0)] == [[0], [0, 0]]


def test_control_flow_calls_each_body_once_a_step():
    assert ops.if_(True, lambda: 1, lambda: 1 / 0).item() == 1
    assert [y.item() for y in ops.if_(False, lambda: 1 / 0, lambda: (2, 3))] == [2, 3]
    seen = []

    def body(i, cond, total):
        seen.append(int(i))
        return i < 2, total + i, total

    total, steps = ops.loop(10, True, 5, body=body)
    assert (total.item(), steps.tolist(), seen) == (8, [5, 5, 6], [0, 1, 2])
    assert ops.loop(0, True, 5, body=body, outputs=2)[1].shape == (0,)
    last, sums = ops.scan(np.zeros(4, "f"), X[0], body=lambda s, x: (s + x, s + x), scan_input_directions=[1])
    np.testing.assert_allclose(sums.numpy(), X[0][::-1].cumsum(0), rtol=1e-6)
    assert last.tolist() == sums[-1].tolist()


def test_failures_of_bodies():
    with pytest.raises(ZeroDivisionError):
        ops.if_(True, lambda: 1 / 0, lambda: 1)
    with pytest.raises(refrt.InvalidInputError, match="must give 2 results"):
        ops.loop(3, None, 0, body=lambda i, cond, x: (cond, x) if i == 0 else cond)
    with pytest.raises(refrt.InvalidInputError, match="to carry its state"):
        ops.loop(3, None, 0, 0, body=lambda i, cond, x, y: cond)
    with pytest.raises(refrt.InvalidInputError, match="Python function"):
        ops.if_(True, 1, 2)


def test_shapes_without_running():
    image = TensorSpec("float16", ["batch", 3, 9, None])
    weights = TensorSpec("float16", [8, 3, 3, 3])
    assert eager.infer("Conv", [image, weights], {"strides": [2, 2]}) == TensorSpec("float16", ["batch", 8, 4, None])
    assert eager.infer("Reshape", [TensorSpec("f4", [2, 6]), [3, -1]]).shape == (3, 4)
    with pytest.raises(refrt.InvalidInputError, match="The signature is MatMul"):
        eager.infer("MatMul", [TensorSpec("f4", [2, 3]), TensorSpec("f4", [4, 5])])
    with pytest.raises(refrt.InvalidInputError, match="no content"):
        ops.relu(image)


def test_shapes_follow_from_inputs_of_unknown_type():
    assert eager.infer("Relu", [TensorSpec(None, [np.int64(2)])]) == TensorSpec(None, [2])
    assert eager.infer("Add", [TensorSpec(None, [2, 1]), TensorSpec("i4", [3])]) == TensorSpec("i4", [2, 3])
    assert eager.infer("Constant", [], {"sparse_value": X}) == TensorSpec("f4", X.shape)


def test_a_call_that_exhausts_onnxs_inference_leaves_the_process_alone():
    with pytest.raises(refrt.InvalidInputError, match="The signature is Expand"):  # It would make 2**31 axes.
        eager.infer("Expand", [TensorSpec("f4", [2]), TensorSpec("i8", [2**31])], opset=8)
    assert eager.infer("Relu", [X]).shape == X.shape


ROW, SCALE, ZERO = np.ones(4, "f"), np.array(0.1, "f"), np.array(0, "u1")
QUANTIZED = [X.astype("u1"), SCALE, ZERO, SCALE, ZERO]
RULED = {
    "BiasGelu": ([X, ROW], {}),
    "FastGelu": ([X], {}),
    "Gelu": ([X], {}),
    "QuickGelu": ([X], {}),
    "MatMulNBits": (
        [np.ones((2, 16), "f"), np.ones((5, 1, 8), "u1"), np.ones(5, "f")],
        {"K": 16, "N": 5, "block_size": 16},
    ),
    "QLinearLeakyRelu": (QUANTIZED, {}),
    "QLinearSigmoid": (QUANTIZED, {}),
    "QLinearSoftmax": (QUANTIZED, {"opset": 13}),
    "RotaryEmbedding": ([X, np.array([0]), np.ones((8, 2), "f"), np.ones((8, 2), "f")], {}),
    "SimplifiedLayerNormalization": ([X.astype("f2"), np.ones((3, 4), "f2")], {"axis": 1}),
    "SkipLayerNormalization": ([X, X, ROW], {}),
    "SkipSimplifiedLayerNormalization": ([X, X, ROW], {}),
}


@pytest.mark.parametrize("name", RULED)
def test_the_rules_of_operators_without_a_schema_match_their_results(name):
    (found,) = [o for o in all_operators() if o.name == name and o.shapes]
    (inputs, attributes), options = RULED[name], {"domain": found.domain, "outputs": len(found.types)}
    results, specs, unknown = (
        result if isinstance(result, tuple) else (result,)
        for result in (
            eager.dispatch(name, inputs, attributes, **options),
            eager.infer(name, inputs, attributes, **options),
            eager.infer(name, [TensorSpec(x.dtype) for x in inputs], attributes, **options),
        )
    )
    assert specs == tuple(TensorSpec(y.dtype, y.shape) for y in results)
    assert unknown == tuple(TensorSpec(y.dtype) for y in results)


def test_a_custom_operator_with_rules_can_be_defined_anew():
    operators = refrt.OperatorRegistry()
    context = eager.EagerContext(operators=operators)
    for factor in (2, 3):

        @operators.op("Scale", domain="mine", since=2, types=["x", np.int64], shapes=lambda shape, **_: [shape, ()])
        def scale(x, *, by=factor):
            return x * by, np.array(x.size)

        assert [y.tolist() for y in context.dispatch("Scale", [ROW], domain="mine")] == [[factor] * 4, 4]
    assert context.resolve_opset("mine") == context.domains["mine"].latest_opset == 2
    assert context.infer("Scale", [ROW], domain="mine") == (TensorSpec("f4", [4]), TensorSpec("i8", []))


def test_every_operator_has_a_function_and_the_stub_is_current():
    builtin = {(o.domain, o.name) for o in all_operators() if o.function.__module__.startswith("refrt.ops")}
    builtin = {(domain, name) for domain, name in builtin if domain not in LAYOUT_DOMAINS}
    assert len([inspect.signature(getattr(ops, name)) for name in dir(ops)]) >= len(builtin) > 250
    assert str(inspect.signature(ops.softmax)) == "(input, *, axis=-1, opset=None)"
    tool = runpy.run_path(str(ROOT / "tools" / "eager_stub.py"))
    assert tool["STUB"].read_text() == tool["generate"](), "run tools/eager_stub.py"
