"""Real PyTorch modules against what both exporters make of them."""

import copy
import inspect
import io

import onnx
import pytest

from refrt.errors import InvalidInputError
from refrt_conformance.compare import compare_module

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")
both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exported(module, *args, dynamo=False, **options):
    if dynamo:
        pytest.importorskip("onnxscript")
        return torch.onnx.export(module, args, dynamo=True, verbose=False, **options)
    torch.onnx.export(module, args, file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


class Code(nn.Module):
    """A module whose forward is a function of it and its input."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(self, x)


def around(middle):
    """The middle's first element has the sign of the input's."""
    net = Code(lambda m, x: m.head(m.body(m.stem(x))), stem=nn.Tanh(), body=nn.Sequential(middle), head=nn.Linear(8, 8))
    return net.eval()


def example(sign=1):
    x = torch.randn(2, 8)
    x[0, 0] = sign
    return x


def repeated(m, x):
    for _ in range(3 if x[0, 0] > 0 else 2):
        x = m.a(x)
    return x


def in_place(m, x):
    y = x.clone()
    if x[0, 0] > 0:
        y[:, :4].mul_(2)
    return y.relu_()


BRANCHES = {
    "two formulas": lambda m, x: x * 2 if x[0, 0] > 0 else x - 1,
    "or nothing": lambda m, x: x * 2 if x[0, 0] > 0 else x,
    "two children": lambda m, x: m.a(x) if x[0, 0] > 0 else m.b(x),
    "a child or nothing": lambda m, x: m.a(x) if x[0, 0] > 0 else x,
    "after a child": lambda m, x: m.a(x) * 2 if x[0, 0] > 0 else m.a(x),
    "between children": lambda m, x: m.b(m.a(x) * (2 if x[0, 0] > 0 else 3)),
    "order of children": lambda m, x: m.a(m.b(x)) if x[0, 0] > 0 else m.b(m.a(x)),
    "beside a residual": lambda m, x: x + (m.a(x) if x[0, 0] > 0 else m.b(x)),
    "item": lambda m, x: m.a(x) * x[0, 0].item(),
    "numpy": lambda m, x: m.a(x) + torch.from_numpy(x.detach().numpy() * 2),
    "loop": repeated,
    "in place": in_place,
}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("branch", BRANCHES.values(), ids=BRANCHES)
def test_a_branch_that_tracing_bakes_in_is_traced_to_its_module(branch, sign):
    net, x = around(Code(branch, a=nn.Linear(8, 8), b=nn.Linear(8, 8))), example(sign)
    model = exported(net, x)
    lines, start = inspect.getsourcelines(branch)
    for is_stripped in (False, True):
        for node in model.graph.node if is_stripped else ():
            node.name = ""
        for given in (x, -x):
            result = compare_module(net, given, model)
            assert (result.agrees, bool(result), result.module) == (False, False, "body.0"), str(result)
            assert result.source in [
                f"{__file__}:{start + n}" for n, line in enumerate(lines) if "x[0, 0]" in line or "numpy" in line
            ]


def test_a_branch_that_no_input_turns_is_said():
    net, x = around(Code(lambda m, x: x * 2 if x.max() > 5 else x + 1)), example()
    result = compare_module(net, x, exported(net, x))
    assert (result.agrees, "looks at data" in result.notes[0]) == (True, True)


def test_a_branch_that_is_exported_whole_agrees():
    gate = Code(lambda m, x: torch.cond(x[0, 0] > 0, lambda x: m.a(x) * 2, lambda x: x - 1, (x,)), a=nn.Linear(8, 8))
    net, x = around(gate), example()
    model = exported(net, x, dynamo=True)
    assert compare_module(net, x, model)
    assert compare_module(net, -x, model)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)
        self.norm.running_mean.normal_()

    def forward(self, x):
        h = self.act(self.norm(self.conv(x)))
        h += x
        return self.act(h)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.drop, self.head = nn.Dropout(), nn.Linear(3, 5)

    def forward(self, x, shift, scale):
        for block in (*self.blocks, self.blocks[0]):
            x = block(x)
        pooled = self.drop(x.mean((2, 3)))
        logits = self.head(pooled)
        return {"logits": (logits - shift) / scale, "more": (pooled, None, logits.argmax(1))}


@both_exporters
def test_a_sound_export_agrees_and_a_changed_weight_is_traced(dynamo):
    net, x = Net().eval(), torch.randn(2, 3, 6, 6)
    kwargs = {"scale": torch.rand(5) + 1, "shift": torch.randn(5)}
    model = exported(net, x, kwargs=kwargs, dynamo=dynamo)
    result = compare_module(net, (x,), model, kwargs=kwargs)
    assert (result.agrees, result.notes, len(result.outputs)) == (True, [], 3), str(result)
    for path, name in [("blocks.1.conv", "weight"), ("blocks.1.norm", "running_mean"), ("head", "bias")]:
        other = copy.deepcopy(net)
        getattr(other.get_submodule(path), name).data.view(-1)[:3] += 0.1
        result = compare_module(other, (x,), model, kwargs=kwargs)
        assert (result.module, result.source.startswith(__file__)) == (path, True), str(result)


@both_exporters
@pytest.mark.parametrize(
    "fault",
    [
        lambda m, x: x * (1.001 if torch.onnx.is_in_onnx_export() else 1.0),
        lambda m, x: x * 2 if torch.onnx.is_in_onnx_export() else x,
        lambda m, x: m.a(x) if torch.onnx.is_in_onnx_export() else m.b(x),
    ],
    ids=["slightly", "more", "another child"],
)
def test_a_module_that_exports_other_code_is_named(dynamo, fault):
    net, x = around(Code(fault, a=nn.Linear(8, 8), b=nn.Linear(8, 8))), example()
    result = compare_module(net, x, exported(net, x, dynamo=dynamo))
    assert result.module == "body.0", str(result)
    assert not dynamo or f"{__file__}:{Code.forward.__code__.co_firstlineno + 1}" in str(result)


def test_the_call_of_a_module_that_runs_twice_is_told():
    gate = Code(lambda m, x: x * 2 if x[0, 0] > 0 else x * 3)
    net, x = Code(lambda m, x: m.gate(m.gate(x) - 1), gate=gate).eval(), example()
    result = compare_module(net, x / 10, exported(net, x))
    assert (result.module, "call 2 of 2" in str(result)) == ("gate", True)


def test_a_size_that_tracing_bakes_in_is_traced_to_its_module():
    net, x = around(Code(lambda m, x: x.reshape(int(x.shape[0]), 2, 4).softmax(-1).flatten(1))), example()
    result = compare_module(net, x, exported(net, x, input_names=["x"], dynamic_axes={"x": {0: "batch"}}))
    assert (result.module, '("batch")' in str(result)) == ("body.0", True), str(result)


def test_the_module_and_its_inputs_are_left_as_they_were():
    def counting(m, x):
        m.calls.append(1)
        m.total += 1
        return m.block(x.mul_(2))

    net, x = Code(counting, block=Block()), torch.randn(2, 3, 4, 4)
    net.calls = []
    net.register_buffer("total", torch.zeros(()))
    model = exported(net, x.clone())
    net.train().block.act.eval()
    before, given, random = copy.deepcopy(net), x.clone(), torch.get_rng_state()
    result = compare_module(net, x, model)
    assert (result.agrees, "training mode" in result.notes[0]) == (True, True), str(result)
    assert [m.training for m in net.modules()] == [m.training for m in before.modules()]
    assert all(torch.equal(value, before.state_dict()[name]) for name, value in net.state_dict().items())
    assert (net.calls, torch.equal(x, given), torch.equal(random, torch.get_rng_state())) == (before.calls, True, True)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in net.modules())


def test_dropout_that_was_exported_in_training_mode_is_named():
    net, x = around(nn.Dropout()).train(), example()
    model = exported(net, x, training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    assert compare_module(net, x, model).module == "body.0"


def test_an_argument_that_the_exporter_dropped_is_skipped():
    class Three(nn.Module):
        def forward(self, a, unused, b):
            return a - b

    args = example(), example(), example()
    assert compare_module(Three(), args, exported(Three(), *args))


def test_inputs_that_the_model_does_not_take_are_refused():
    net = around(nn.Tanh())
    with pytest.raises(InvalidInputError, match="do not fit"):
        compare_module(net, torch.randn(3, 8), exported(net, example()))
