"""Contexts, constants, tensors, capabilities, and the end of their lives."""

import asyncio

import numpy as np
import pytest

import refrt
from refrt import webnn
from refrt.providers.protocol import Claim
from refrt.providers.reference import ReferenceProvider
from refrt.providers.registry import register_provider
from tests.webnn.calling import assert_close, floats, new_builder

X = floats(2, 3)


@pytest.fixture
def context():
    with webnn.ML().create_context() as context:
        yield context


def doubling(context, input_name="x", output_name="y"):
    builder = webnn.MLGraphBuilder(context)
    return builder.build({output_name: builder.mul(builder.input(input_name, X.shape), builder.constant(2))})


class Convolver(ReferenceProvider):
    """An accelerator that takes float32 convolutions, Relu and Cast."""

    name, accelerator, preferred_layout = "convolver", True, "nhwc"

    def claim(self, nodes, context):
        taken = [node for node in nodes if node.op_type in ("Conv", "Relu", "Cast") and node.inputs[0].dtype == 1]
        return Claim([[node] for node in taken], {node: "no" for node in nodes if node not in taken})


@pytest.fixture
def convolver():
    register_provider("convolver", lambda _, settings: Convolver(settings.semantics))
    yield ["convolver"]
    register_provider("convolver", None)


def test_compute_takes_names_or_one_bare_array(context):
    graph = doubling(context)
    assert graph.inputs == {"x": webnn.MLOperandDescriptor([2, 3], "float32")}
    assert_close(context.compute(graph, {"x": X})["y"], 2 * X)
    assert_close(asyncio.run(context.compute_async(graph, X)), 2 * X)
    for feeds, message in [({}, "missing"), ({"z": X}, "no input"), ({"x": X.T}, "shape"), (X.astype(int), "int64")]:
        with pytest.raises(refrt.InvalidInputError, match=message):
            context.compute(graph, feeds)


def test_outputs_may_repeat_or_share_a_name_with_an_input_and_unused_inputs_go():
    builder = new_builder()
    builder.input("unused", [1])
    y = builder.neg(builder.input("x", X.shape), label="again")
    graph = builder.build({"x": y, "x_output": builder.abs(y), "again": y})
    assert list(graph.inputs) == ["x"]
    results = builder.context.compute(graph, {"x": X})
    assert list(results) == ["x", "x_output", "again"]
    for actual, expected in zip(results.values(), (-X, abs(X), -X), strict=True):
        assert_close(actual, expected)


def test_the_forms_of_a_constant_and_that_it_is_a_copy():
    builder, source = new_builder(), np.int8([[1, 2], [3, 4]])
    descriptor = webnn.MLOperandDescriptor([2, 2], np.int8)
    tensor = builder.context.create_constant_tensor(descriptor, source)
    forms = [(source,), (source.ravel(), [2, 2]), (source.tolist(), None, "int8"), (descriptor, source.data), (tensor,)]
    operands = [builder.constant(*form) for form in forms]
    total = builder.add(builder.concat(operands, 0), builder.cast(builder.constant("uint8", -7), "int8"))
    graph = builder.build(total)
    source[:] = 0
    tensor.destroy()
    assert builder.context.compute(graph, {})["output"].tolist() == [[1, 2], [3, 4]] * 5


def test_tensors_carry_values_from_one_dispatch_to_the_next(context):
    graph = doubling(context)
    a = context.create_tensor([2, 3], "float32", writable=True, readable=True)
    b = context.create_tensor(graph.outputs["y"])
    assert not context.read_tensor(a).any()
    context.write_tensor(a, X.tobytes())
    context.read_tensor(a)[:] = 0
    context.dispatch(graph, {"x": a}, {"y": b})
    context.dispatch(graph, {"x": b}, {"y": a})
    out = np.empty(6, np.float32)
    assert context.read_tensor(a, out) is out
    assert_close(out, 4 * X.ravel())


def test_misused_tensors(context):
    graph, other = doubling(context), webnn.ML().create_context()
    a, b = (context.create_tensor([2, 3]) for _ in range(2))
    open_tensor = context.create_tensor([2, 3], readable=True, writable=True)
    constant = context.create_constant_tensor(a.descriptor, X)
    for refused, message in [
        (lambda: context.read_tensor(a), "readable=True"),
        (lambda: context.write_tensor(a, X), "writable=True"),
        (lambda: context.write_tensor(open_tensor, X.T), "must fill"),
        (lambda: context.read_tensor(open_tensor, np.empty((2, 3))), "out must"),
        (lambda: context.dispatch(graph, {"x": a}, {"y": a}), "twice"),
        (lambda: context.dispatch(graph, {"x": a}, {}), "missing"),
        (lambda: context.dispatch(graph, {"x": X}, {"y": b}), "must be an MLTensor"),
        (lambda: context.dispatch(graph, {"x": constant}, {"y": b}), "constant"),
        (lambda: context.dispatch(graph, {"x": a}, {"y": context.create_tensor([6])}), r"graph has float32\[2, 3\]"),
        (lambda: context.dispatch(graph, {"x": other.create_tensor([2, 3])}, {"y": b}), "another context"),
        (lambda: other.compute(graph, X), "another context"),
        (lambda: webnn.MLGraphBuilder(context).constant(a), "create_constant_tensor"),
    ]:
        with pytest.raises(refrt.InvalidInputError, match=message):
            refused()


def test_use_after_close(context):
    graph, builder = doubling(context), webnn.MLGraphBuilder(context)
    tensor, x = context.create_tensor([1], readable=True), builder.input("x", [1])
    prepared, program, session = graph.compile_prepared(), graph.compile_program(), graph.compile_session()

    def all_refused(message, *calls):
        for call in calls:
            with pytest.raises(refrt.InvalidInputError, match=message):
                call()

    tensor.destroy()
    all_refused("tensor is closed", lambda: context.read_tensor(tensor))
    graph.close()
    all_refused("graph is closed", lambda: context.compute(graph, X), graph.to_onnx, lambda: prepared.run(X))
    assert_close(program.run(X), 2 * X)
    context.destroy()
    all_refused(
        "context is closed",
        lambda: builder.relu(x),
        lambda: program.run(X),
        lambda: webnn.MLGraphBuilder(context),
        lambda: context.create_tensor([1]),
        context.op_support_limits,
    )
    assert_close(session.run({"x": X})["y"], 2 * X)


@pytest.mark.parametrize("options", [{"accelerated": False}, {"device_type": "cpu"}, {"power_preference": "low-power"}])
def test_the_cpu_can_be_asked_for_in_three_ways(options, monkeypatch):
    monkeypatch.setattr("refrt.session.devices._probe", lambda index: pytest.fail("it looked for a GPU"))
    context = webnn.ML().create_context(**options)
    assert (context.providers, context.accelerated) == (("jit", "reference"), False)


def test_a_preference_falls_back_but_a_device_type_insists(monkeypatch):
    monkeypatch.setattr("refrt.session.devices._probe", lambda index: "there is none")
    assert not webnn.ML().create_context(accelerated=True, power_preference="high-performance").accelerated
    with pytest.raises(refrt.ProviderError, match="there is none"):
        webnn.ML().create_context(device_type="gpu")
    with pytest.raises(refrt.UnsupportedError, match="plugin"):
        webnn.ML().create_context(device_type="npu")


def test_bad_context_options(convolver):
    for options in [
        {"power_preference": "max"},
        {"device_type": "tpu"},
        {"accelerated": "yes"},
        {"accelerated": False, "device_type": "gpu"},
        {"accelerated": False, "providers": convolver},
        {"providers": ["absent"]},
        {"device": "cpu"},
        {"powerPreference": "default"},
    ]:
        with pytest.raises(refrt.InvalidInputError):
            webnn.ML().create_context(**options)


def test_build_reports_a_refusal_unless_it_is_told_not_to_compile(convolver):
    context = webnn.ML().create_context(providers=convolver, strict=True)
    with pytest.raises(refrt.UnsupportedError, match="Mul"):
        doubling(context)
    builder = webnn.MLGraphBuilder(context)
    graph = builder.build(builder.neg(builder.input("x", X.shape)), compile=False)
    assert [node.op_type for node in graph.to_onnx().graph.node] == ["Neg"]
    with pytest.raises(refrt.UnsupportedError, match="Neg"):
        context.compute(graph, X)


def test_capabilities_come_from_the_providers(convolver):
    found = webnn.probe_capabilities("npu", providers=convolver)
    assert (found.context_contract, found.accelerated, found.preferred_input_layout) == ("device_type", True, "nhwc")
    assert found.has_op_support_limits
    assert found.has_tensor_io
    assert found.operators_by_provider == {"convolver": ("cast", "conv2d", "relu"), "reference": found.operators}


def test_the_default_providers_run_all_95_operators():
    names = webnn.backend_operators("low-power")
    methods = {name for name in dir(webnn.MLGraphBuilder) if not name.startswith("_")}
    assert len(names) == 95
    assert methods - set(names) == {"build", "constant", "input", "lower_tflite"}


def test_limits_drop_what_no_provider_takes(monkeypatch):
    claim = ReferenceProvider.claim

    def picky(self, nodes, context):
        return claim(self, [n for n in nodes if n.op_type != "Erf" and n.inputs[0].dtype != 10], context)

    monkeypatch.setattr(ReferenceProvider, "claim", picky)
    context = webnn.ML().create_context(providers=["reference"])
    limits = context.op_support_limits()
    assert "erf" not in limits
    assert "erf" not in context.backend_operators()
    assert limits["conv2d"]["filter"] == {"data_types": ["float32"], "rank_range": {"min": 4, "max": 4}}
    assert limits["gather"]["indices"]["data_types"] == ["int32", "uint32", "int64"]
    assert (limits["preferred_input_layout"], context.capabilities().context_contract) == ("nchw", "accelerated")
