import numpy as np
import onnx
import pytest

import refrt
from refrt import InvalidModelError
from tests.support import parse_model


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("y = Relu(b)", r'node "y" \(Relu, opset 21\): input "X" cannot be bool'),
        ("c = Less(x, x) y = Relu(c)", "cannot be bool"),
        ("i = Cast <to = 7> (x) y = Add(x, i)", "float.. and int64"),
        ("k = Constant <value_int = 1> () y = Mul(k, x)", "int64 and float"),
        ("y = If <then_branch = t () => (r) { r = Sqrt(b) }, else_branch = e () => (x) {}> (b)", 'within "y"'),
    ],
)
@pytest.mark.parametrize("options", [{}, {"optimization": "none"}, {"precision": "float64"}])
def test_types_that_break_a_schema_are_refused_at_load(nodes, words, options):
    with pytest.raises(InvalidModelError, match=words):
        refrt.load(parse_model(f"g (float[2] x, bool b) => (y) {{ {nodes} }}"), **options)


@pytest.mark.parametrize("providers", [None, ["reference"]])
@pytest.mark.parametrize(
    "nodes",
    [
        "a = Neg(x)",
        "o = Optional(x) e = OptionalGetElement(o) a = Neg(e)",
        """a = Loop <body = b (int64 i, bool c, bool[2] v) => (bool c, bool[2] w) { w = Neg(v) }> (n, "", x)""",
    ],
)
def test_a_type_that_is_only_declared_refuses_nothing(nodes, providers):
    model = parse_model(f"g (float[2] x) => (y) <bool[2] a, bool[2] e> {{ {nodes} y = Relu(a) }}", n=np.int64(1))
    assert refrt.load(model, providers=providers).run({"x": np.float32([-1, 2])})["y"].tolist() == [1, 0]


def test_attributes_get_the_types_of_their_schema(tmp_path):
    nodes = "a = Transpose(x) b = Transpose(a) y = LeakyRelu <alpha = 2> (b)"
    model = parse_model(f"g (float x) => (float y) {{ {nodes} }}")
    model.graph.node[1].attribute.add(name="perm", type=onnx.AttributeProto.FLOATS)
    session = refrt.load(model, optimized_model_path=tmp_path / "saved.onnx")
    assert session.run({"x": np.float32(-1)})["y"] == -2
    onnx.checker.check_model(tmp_path / "saved.onnx")
