"""The networks that the CUDA provider is timed on, with seeded weights: as ONNX models, and as PyTorch functions."""

import math
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

_POOL = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
"""Weights repeat it, since drawing a billion numbers would take longer than all else."""


class Network(NamedTuple):
    model: Any
    feeds: dict
    caches: tuple = ()
    """The input, the output and the capacity of each. The feeds hold their first content."""


class Graph:
    """Collects nodes and weights. An input that is an array becomes a weight."""

    def __init__(self, dtype):
        self.dtype, self.nodes, self.weights, self._draws = np.dtype(dtype), [], [], 0

    def normal(self, *shape, scale=1.0, mean=0.0):
        self._draws += 1
        values = np.roll(_POOL, 7919 * self._draws)[: math.prod(shape)] * np.float32(scale) + np.float32(mean)
        return np.resize(values.astype(self.dtype), shape)

    def weight(self, array):
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def nodes_of(self, op, inputs, outputs, **attributes):
        names = [x if isinstance(x, str) else self.weight(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs

    def node(self, op, *inputs, **attributes):
        return self.nodes_of(op, inputs, [f"v{len(self.nodes)}"], **attributes)[0]

    def linear(self, x, before, after, bias=True):
        y = self.node("MatMul", x, self.normal(before, after, scale=before**-0.5))
        return self.node("Add", y, self.normal(after, scale=0.1)) if bias else y

    def network(self, feeds, output, caches=(), shapes=None):
        def described(name, dtype, shape):
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

        inputs = [described(name, x.dtype, (shapes or {}).get(name, x.shape)) for name, x in feeds.items()]
        outputs = [described(name, self.dtype, None) for name in (output, *(cache[1] for cache in caches))]
        graph = helper.make_graph(self.nodes, "network", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return Network(helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds, tuple(caches))


def resnet50(dtype="float32", batch=1, size=224, stages=((64, 3), (128, 4), (256, 6), (512, 3))):
    """With its batch normalization folded away, as exporters do."""
    g, channels = Graph(dtype), stages[0][0]

    def conv(x, before, after, kernel, stride=1):
        w = g.normal(after, before, kernel, kernel, scale=1 / math.sqrt(before * kernel**2))
        return g.node("Conv", x, w, g.normal(after, scale=0.1), pads=[kernel // 2] * 4, strides=[stride] * 2)

    x = g.node(
        "MaxPool", g.node("Relu", conv("x", 3, channels, 7, 2)), kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]
    )
    for stage, (width, blocks) in enumerate(stages):
        for block in range(blocks):
            stride = 2 if block == 0 and stage else 1
            y = g.node("Relu", conv(x, channels, width, 1))
            y = conv(g.node("Relu", conv(y, width, width, 3, stride)), width, 4 * width, 1)
            x = g.node("Relu", g.node("Add", y, x if block else conv(x, channels, 4 * width, 1, stride)))
            channels = 4 * width
    x = g.node("Flatten", g.node("GlobalAveragePool", x))
    y = g.node("Gemm", x, g.normal(channels, 1000, scale=0.02), g.normal(1000))
    return g.network({"x": g.normal(batch, 3, size, size)}, y)


def bert(dtype="float32", batch=1, length=128, layers=12, width=768, heads=12, words=30522):
    """Attention is spelled out in products and a softmax, as exporters write it."""
    g = Graph(dtype)

    def split(x, perm):
        return g.node("Transpose", g.node("Reshape", x, np.array([batch, length, heads, -1])), perm=perm)

    def residual(x, y):
        return g.node(
            "LayerNormalization", g.node("Add", x, y), g.normal(width, scale=0.1, mean=1), g.normal(width, scale=0.1)
        )

    x = residual(g.node("Gather", g.normal(words, width), "ids"), g.normal(length, width))
    for _ in range(layers):
        q, k, v = (split(g.linear(x, width, width), perm) for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
        scores = g.node("Mul", g.node("MatMul", q, k), np.array((width / heads) ** -0.5, dtype))
        mixed = g.node("Transpose", g.node("MatMul", g.node("Softmax", scores), v), perm=[0, 2, 1, 3])
        x = residual(x, g.linear(g.node("Reshape", mixed, np.array([batch, length, width])), width, width))
        x = residual(x, g.linear(g.node("Gelu", g.linear(x, width, 4 * width)), 4 * width, width))
    return g.network({"ids": np.random.default_rng(0).integers(words, size=(batch, length))}, x)


def llama(dtype="float16", past=512, layers=12, width=2048, heads=32, shared=8, inner=8192, words=32000):
    """One step of decoding, with the layers of Llama 3.2 1B, of which fewer keep the file below protobuf's 2 GB."""
    g, size = Graph(dtype), width // heads
    capacity = 1, shared, 2 * past, size
    angles = np.outer(np.arange(capacity[2]), 10000.0 ** -np.linspace(0, 1, size // 2, endpoint=False))
    tables = [g.weight(function(angles).astype(dtype)) for function in (np.cos, np.sin)]
    feeds = {"ids": np.array([[7]]), "last": np.int32([past]), "total": np.array(past + 1, np.int32)}
    options = {"domain": "com.microsoft", "num_heads": heads, "kv_num_heads": shared, "do_rotary": 1}

    def norm(x):
        return g.node("RMSNormalization", x, g.normal(width, scale=0.1, mean=1))

    x, caches = g.node("Gather", g.normal(words, width), "ids"), []
    for layer in range(layers):
        pasts, presents = ([f"{when}_{what}{layer}" for what in "kv"] for when in ("past", "present"))
        caches += [(*pair, capacity) for pair in zip(pasts, presents, strict=True)]
        feeds |= {name: g.normal(1, shared, past, size) for name in pasts}
        h = norm(x)
        inputs = [
            *(g.linear(h, width, n * size, False) for n in (heads, shared, shared)),
            *pasts,
            "last",
            "total",
            *tables,
        ]
        mixed, *_ = g.nodes_of("GroupQueryAttention", inputs, [f"mixed{layer}", *presents], **options)
        x = g.node("Add", x, g.linear(mixed, width, width, False))
        h = norm(x)
        gate, up = (g.linear(h, width, inner, False) for _ in range(2))
        gated = g.node("Mul", g.node("Mul", gate, g.node("Sigmoid", gate)), up)
        x = g.node("Add", x, g.linear(gated, inner, width, False))
    shapes = {name: (1, shared, "past", size) for name, *_ in caches}
    return g.network(feeds, g.linear(norm(x), width, words, False), caches, shapes)


NETWORKS = {
    "ResNet-50, float32, batch 1": lambda: resnet50(),
    "ResNet-50, float16, batch 32": lambda: resnet50("float16", 32),
    "BERT-base, float32, batch 1": lambda: bert(),
    "BERT-base, float16, batch 32": lambda: bert("float16", 32),
    "Llama, float16, one step": lambda: llama(),
}


def bound(session, network):
    """The bindings of the network's caches, filled, and the other feeds."""
    feeds, bindings = dict(network.feeds), []
    for past, present, capacity in network.caches:
        bindings.append(session.bind(past, present, capacity=capacity, shape=feeds[past].shape))
        bindings[-1].write(feeds.pop(past))
    return bindings, feeds


def as_torch(network, device):
    """A function without arguments that gives the first output, written as a user of PyTorch would for speed."""
    import torch
    from torch.nn import functional

    def placed(array):
        x = torch.tensor(array, device=device)
        return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 and x.dtype == torch.float16 else x

    def decode(q, k, v, keys, values, last, total, cos, sin, num_heads, kv_num_heads, do_rotary):
        def turned(x):
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos[last] - b * sin[last], b * cos[last] + a * sin[last]], -1)

        q, k, v = (x.reshape(1, -1, 1, keys.shape[-1]) for x in (q, k, v))
        keys[:, :, last:total], values[:, :, last:total] = turned(k), v
        mixed = functional.scaled_dot_product_attention(
            turned(q), keys[:, :, :total], values[:, :, :total], enable_gqa=True
        )
        return mixed.reshape(1, 1, -1)

    calls = {
        "Add": torch.add,
        "Attention": lambda q, k, v: functional.scaled_dot_product_attention(q, k.mT, v),
        "Conv": lambda x, w, b, pads, strides: functional.conv2d(x, w, b, strides, pads[:2]),
        "Flatten": lambda x: x.flatten(1),
        "Gather": lambda table, ids: functional.embedding(ids, table),
        "Gelu": functional.gelu,
        "Gemm": lambda x, w, b: torch.addmm(b, x, w),
        "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
        "GroupQueryAttention": decode,
        "LayerNormalization": lambda x, scale, bias: functional.layer_norm(x, scale.shape, scale, bias),
        "Linear": functional.linear,
        "MaxPool": lambda x, kernel_shape, pads, strides: functional.max_pool2d(x, kernel_shape, strides, pads[:2]),
        "Mul": torch.mul,
        "RMSNormalization": lambda x, scale: functional.rms_norm(x, scale.shape, scale, 1e-5),
        "Relu": torch.relu,
        "Reshape": torch.reshape,
        "Sigmoid": torch.sigmoid,
        "Transpose": lambda x, perm: x.permute(perm),
    }
    graph = network.model.graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    steps = _fused_for_torch(graph.node, arrays)
    known = {name: a.tolist() if a.dtype == np.int64 else placed(a) for name, a in arrays.items()}
    known |= {name: x.item() if x.dtype == np.int32 else placed(x) for name, x in network.feeds.items()}
    for past, _, capacity in network.caches:
        room = torch.zeros(capacity, dtype=known[past].dtype, device=device)
        room[:, :, : known[past].shape[2]] = known[past]
        known[past] = room
    steps, result = [(calls[op], *rest) for op, *rest in steps], graph.output[0].name

    def run():
        values = dict(known)
        for call, inputs, output, attributes in steps:
            values[output] = call(*[values[name] for name in inputs], **attributes)
        return values[result]

    return run


def _fused_for_torch(nodes, arrays):
    """Steps in which a product takes its bias along, and attention is one call. It transposes those weights."""
    steps, nodes = [], list(nodes)
    while nodes:
        node = nodes.pop(0)
        op, inputs, attributes = (
            node.op_type,
            list(node.input),
            {a.name: helper.get_attribute_value(a) for a in node.attribute},
        )
        if op == "MatMul" and inputs[1] in arrays:
            op, arrays[inputs[1]] = "Linear", np.ascontiguousarray(arrays[inputs[1]].T)
            if nodes and nodes[0].op_type == "Add" and nodes[0].input[1] in arrays:
                node = nodes.pop(0)
                inputs.append(node.input[1])
        elif op == "MatMul":
            *_, node = (nodes.pop(0) for _ in ("Mul", "Softmax", "MatMul"))
            op, inputs = "Attention", [*inputs, node.input[1]]
        steps.append((op, inputs, node.output[0], attributes))
    return steps
