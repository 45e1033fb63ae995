"""What the spec refuses is refused at the call, with a message that says why."""

import inspect
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refrt
from refrt import webnn
from refrt.webnn.samples import leading_operand, sample_call
from refrt.webnn.signatures import SIGNATURES, allowed_types
from tests.webnn.calling import apply, new_builder


def f(*shape):
    return np.zeros(shape, np.float32)


def i(*shape):
    return np.zeros(shape, np.int32)


def refusal(message, name, *arguments, **options):
    return pytest.param(message, name, arguments, options, id=f"{name}-{message}")


IMAGE, FILTER = f(1, 4, 5, 5), f(4, 4, 3, 3)
GRU = (f(3, 1, 4), f(1, 6, 4), f(1, 6, 2))
REFUSALS = [
    refusal("do not broadcast", "add", f(2, 3), f(2)),
    refusal("but a is float32", "add", f(2), i(2)),
    refusal("must be an MLOperand", "add", f(2), 1.0),
    refusal("must be float32 or float16", "exp", i(2)),
    refusal("must be uint8", "where", i(2), f(2), f(2)),
    refusal("no data type", "cast", f(2), "float64"),
    refusal("above max_value", "clamp", f(2), min_value=1, max_value=0),
    refusal("must be finite", "elu", f(2), alpha=math.nan),
    refusal("must be a number", "linear", f(2), beta="1"),
    refusal("from 0 to 1", "softmax", f(2, 2), -1),
    refusal("rank 2 or more", "matmul", f(2), f(2, 2)),
    refusal("3 columns", "matmul", f(2, 3), f(2, 3)),
    refusal("does not stretch", "gemm", f(1, 3), f(3, 2), c=f(2, 2)),
    refusal("holds 5", "reshape", f(2, 3), [5]),
    refusal("from 1 to", "reshape", f(2, 3), [-1]),
    refusal("whole numbers", "reshape", f(2, 3), [6.0]),
    refusal("does not stretch", "expand", f(2, 3), [2, 1]),
    refusal("axis twice", "transpose", f(2, 3), permutation=[0, 0]),
    refusal("all 2 axes", "transpose", f(2, 3), permutation=[0]),
    refusal("one or more", "concat", [], 0),
    refusal("must have shape", "concat", [f(2, 3), f(2, 4)], 0),
    refusal("must have rank 2", "concat", [f(2, 3), f(2)], 1),
    refusal("inputs is 8193", "concat", [f(1)] * 8193, 0),
    refusal("splits is 8193", "split", f(8193), 8193),
    refusal("number of splits is 8193", "split", f(8193), [1] * 8193),
    refusal("no 2 equal parts", "split", f(3), 2),
    refusal("add up to 2", "split", f(3), [1, 1]),
    refusal("leaves input", "slice", f(3), [2], [2]),
    refusal("shorter than its axis", "pad", f(3), [3], [0], mode="reflection"),
    refusal("must be one of", "pad", f(3), [1], [0], mode="symmetric"),
    refusal("cannot exist", "tile", f(4), [2**30]),
    refusal("axis twice", "reduce_sum", f(2, 2), axes=[1, 1]),
    refusal("output_data_type", "arg_max", f(2), 0, output_data_type="uint8"),
    refusal("must be int32 or uint32 or int64", "gather", f(2), f(1)),
    refusal("must have shape", "gather_elements", f(2, 3), i(1, 2)),
    refusal("3 coordinates", "gather_nd", f(2, 3), i(3)),
    refusal("updates is", "scatter_nd", f(2, 3), i(1, 1), f(1, 2)),
    refusal("4 channels", "conv2d", IMAGE, FILTER, groups=2),
    refusal("equal groups", "conv2d", IMAGE, f(3, 2, 1, 1), groups=2),
    refusal("bias is", "conv2d", IMAGE, FILTER, bias=f(3)),
    refusal("hold 4 numbers", "conv2d", IMAGE, FILTER, padding=[1, 1]),
    refusal("window spans", "conv2d", IMAGE, FILTER, dilations=[3, 1]),
    refusal('Did you mean "nhwc"', "conv2d", IMAGE, FILTER, input_layout="nhwd"),
    refusal("3 equal groups", "conv_transpose2d", IMAGE, FILTER, groups=3),
    refusal("below the strides", "conv_transpose2d", IMAGE, FILTER, output_padding=[1, 0]),
    refusal("output_sizes", "conv_transpose2d", IMAGE, FILTER, output_sizes=[6, 7]),
    refusal("the windows give", "max_pool2d", IMAGE, window_dimensions=[2, 2], strides=[2, 2], output_sizes=[2, 3]),
    refusal("positive", "resample2d", IMAGE, scales=[0, 1]),
    refusal("from 1 to", "resample2d", IMAGE, scales=[0.1, 1]),
    refusal("mean is", "batch_normalization", IMAGE, f(5), f(4)),
    refusal("scale is", "layer_normalization", f(2, 3), scale=f(2), axes=[1]),
    refusal("same rank", "quantize_linear", f(2, 2), f(1), i(1)),
    refusal("divide", "dequantize_linear", i(3), f(2), i(2)),
    refusal("steps is 2", "gru", *GRU, 2, 2),
    refusal("weight is", "gru", *GRU, 3, 2, direction="both"),
    refusal("2 names", "gru", *GRU, 3, 2, activations=["relu"]),
    refusal('add "sum": ', "add", f(2), f(3), label="sum"),
]


@pytest.mark.parametrize(("message", "name", "arguments", "options"), REFUSALS)
def test_a_call_is_refused(message, name, arguments, options, monkeypatch):
    monkeypatch.delattr(webnn.MLGraphBuilder, "build")
    with pytest.raises(refrt.InvalidInputError) as caught:
        apply(name, *arguments, **options)
    assert message in str(caught.value)


def make_with(builder, made):
    def make(shape, data_type, _):
        made.append(builder.input(f"x{id(made)}_{len(made)}", shape, data_type))
        return made[-1]

    return make


@pytest.mark.parametrize("name", SIGNATURES)
def test_each_operator_refuses_another_builders_operands_and_a_finished_builder(name):
    builder, data_type = new_builder(), allowed_types(SIGNATURES[name], leading_operand(name))[0]
    with pytest.raises(refrt.InvalidInputError, match="another builder"):
        sample_call(builder, name, data_type, make_with(new_builder(), []))
    made = []
    builder.build(sample_call(builder, name, data_type, make_with(builder, made))[0])
    with pytest.raises(refrt.InvalidInputError, match="has built"):
        sample_call(builder, name, data_type, lambda *_: made[0])


class Spoiler:
    """Passes calls on to a builder, with one argument or option replaced."""

    def __init__(self, builder, choice, junk):
        self.builder, self.choice, self.junk = builder, choice, junk

    def __getattr__(self, name):
        method = getattr(self.builder, name)
        signature = inspect.signature(method)

        def call(*arguments, **options):
            given = dict(zip(signature.parameters, arguments, strict=False)) | options
            names = [key for key in signature.parameters if key != "options"] + list(options)
            return method(**given | {names[self.choice % len(names)]: self.junk})

        return call


JUNK = [None, -1, 0, 1, 2**70, 0.5, math.nan, "", "nhwc", [], [0], [1, 1], [2, 0], [[1]], ["a", "b"], {}, 1j]


@settings(max_examples=400)
@given(st.sampled_from(list(SIGNATURES)), st.integers(0, 15), st.integers(0, len(JUNK) - 1))
def test_any_argument_gives_an_operand_or_a_refrt_error(name, choice, junk):
    builder, data_type = new_builder(), allowed_types(SIGNATURES[name], leading_operand(name))[0]
    try:
        results = sample_call(Spoiler(builder, choice, JUNK[junk]), name, data_type, make_with(builder, []))
    except refrt.RefrtError:
        return
    graph = builder.build(results[0])
    feeds = {key: np.ones(descriptor.shape, descriptor.data_type) for key, descriptor in graph.inputs.items()}
    assert builder.context.compute(graph, feeds)["output"].shape == results[0].shape


def test_names():
    builder = new_builder()
    x = builder.input("x", [1])
    y = builder.relu(x)
    for refused, message in [
        (lambda: builder.input("x", [1]), "already has"),
        (lambda: builder.input("", [1]), "not empty"),
        (lambda: builder.input("\ud800", [1]), "Unicode"),
        (lambda: builder.build({"": y}), "not empty"),
        (lambda: builder.build({}), "at least one"),
        (lambda: builder.build({"y": x}), "identity"),
        (lambda: builder.build({"y": builder.constant(1)}), "identity"),
        (lambda: new_builder().build({"y": y}), "another builder"),
    ]:
        with pytest.raises(refrt.InvalidInputError, match=message):
            refused()
    builder.build(y)
    with pytest.raises(refrt.InvalidInputError, match="has built"):
        builder.build(y)


@pytest.mark.parametrize(
    ("shape", "data_type"),
    [([0], "float32"), ([-1], "int8"), (["n"], "int8"), (3, "int8"), ([1] * 17, "int8"), ([1], "bool"), ([1], float)],
)
def test_a_bad_descriptor(shape, data_type):
    with pytest.raises(refrt.InvalidInputError):
        new_builder().input("x", shape, data_type)


def test_a_size_beyond_memory(monkeypatch):
    monkeypatch.setattr(refrt.limits, "MAX_TENSOR_BYTES", 2**20)
    with pytest.raises(refrt.LimitError):
        new_builder().input("x", [2**10, 2**10])


def test_an_operand_has_no_more_elements_than_an_axis_may_have(monkeypatch):
    monkeypatch.setattr(refrt.limits, "MAX_TENSOR_BYTES", 2**40)
    b = new_builder()
    assert b.input("most", [2**31 - 1], "uint8").shape == (2**31 - 1,)
    for make in (lambda: b.input("x", [2**16, 2**15]), lambda: b.add(b.input("a", [2**16, 1]), b.input("b", [2**15]))):
        with pytest.raises(refrt.InvalidInputError, match="2,147,483,648 elements"):
            make()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(2),), "astype"),
        (([1.5], None, "int32"), "it has 1.5 at"),
        (([300], None, "uint8"), "cannot be read"),
        (([[1], [1, 2]],), "cannot be read"),
        ((f(2, 3), [3, 2]), "must fill"),
        ((b"123", [1]), "cannot be read"),
        (({"shape": [2], "dataType": "float32"}, i(2).data), "is int32, but must be float32"),
        (("float32", "one"), "must be a number"),
        ((None,), "cannot be read"),
    ],
)
def test_a_bad_constant(arguments, message):
    with pytest.raises(refrt.InvalidInputError, match=message):
        new_builder().constant(*arguments)
