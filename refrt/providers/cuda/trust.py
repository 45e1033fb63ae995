"""Has a GPU answer known questions with each kind of generated kernel, before anything else is run there.

Those kernels then judge the libraries, in `trials`.
"""

import numpy as np
import onnx
import onnx_ir as ir

from refrt.compiler.region import Region
from refrt.ops.kernel import Kernel
from refrt.passes import pipeline
from refrt.providers.context import RunContext
from refrt.providers.cuda.provider import CudaProvider
from refrt.providers.cuda.samples import agrees
from refrt.providers.cuda.single import single_operators
from refrt.providers.protocol import GraphContext, Partition, ProviderSettings

_QUESTIONS = """<ir_version: 11, opset_import: ["": 23]>
g (float[1, 8, 20, 20] x) => (elementwise, rows, product, few_rows, convolution, pooling, attention, scan)
    <int64 last = {-1}, int64[2] two_rows = {2, -1}, int64[1] columns = {3}> {
    half = Cast<to = 10>(x) turned = Transpose<perm = [0, 1, 3, 2]>(half) wide = Cast<to = 1>(turned)
    elementwise = Mul(wide, x)
    rows = LogSoftmax(x)
    product = MatMul(x, wide)
    flat = Reshape(x, two_rows) few_rows = MatMul(flat, matrix)
    convolution = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, filters)
    pooling = MaxPool<kernel_shape = [2, 2]>(x)
    short = ReduceMax(turned, columns) query = Transpose<perm = [0, 1, 3, 2]>(short) queries = Cast<to = 1>(query)
    attention = Attention(queries, x, x)
    scan = CumSum(x, last)
}"""
_TOLERANCE = 1e-5


def wrong_kinds(index: int) -> list[str]:
    """A good verdict is remembered. Copies and CuPy's own compiler are tried anew in each process."""
    single, x = single_operators(index), np.array([-1, 2], np.float32)
    (y,) = single.bind(Kernel("", "Relu", 22, {}))(single.memory.upload(x))
    if single.memory.download(y).tolist() != [0, 2]:
        return ["CuPy's own kernels"]
    settings = ProviderSettings(fusions=pipeline.enabled_passes(pipeline.OptimizationLevel.ALL))
    provider = CudaProvider(index, settings, tf32=False)
    if provider.machine.gpu.recalled(_QUESTIONS) is not None:
        return []
    wrong = _wrong_answers(provider, settings)
    provider.close()
    if not wrong:
        provider.machine.gpu.remember(_QUESTIONS, b"right")
    return wrong


def _wrong_answers(provider: CudaProvider, settings: ProviderSettings) -> list[str]:
    """The second run replays a graph, on other inputs."""
    random, proto = np.random.default_rng(0), onnx.parser.parse_model(_QUESTIONS)
    for name, shape in ("matrix", (1600, 5)), ("filters", (6, 8, 3, 3)):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    model = ir.from_proto(proto)
    pipeline.normalize(model, settings.semantics)
    pipeline.optimize(model, settings.semantics, ())
    nodes, inputs, outputs = tuple(model.graph), tuple(model.graph.inputs), tuple(model.graph.outputs)
    context = GraphContext(model, model.graph, None, NotImplemented)
    provider.claim(nodes, context)
    program = provider.compile(Partition(nodes, inputs, outputs, context))
    reference = Region([(node, settings.semantics.kernel(node)) for node in nodes], inputs, outputs)
    wrong: dict[str, None] = {}
    for x in random.standard_normal((2, 1, 8, 20, 20), np.float32):
        found = program.run([provider.memory.upload(x)], RunContext())
        for value, y, expected in zip(outputs, found, reference.interpret([x], None), strict=True):
            if not agrees(provider.memory.download(y), expected, _TOLERANCE):
                wrong[str(value.name).replace("_", " ")] = None
    return [*wrong, *provider.machine.fallback_reasons]
