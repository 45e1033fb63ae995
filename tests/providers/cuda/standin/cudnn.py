"""The stand-in's `cudnn`: what the graphs compute, with NumPy. It has one engine, which takes every graph."""

import enum
import itertools

import numpy as np

from tests.providers.cuda.standin.arrays import BFLOAT16
from tests.providers.cuda.standin.runtime import STREAMS, Counters, memory_at

__all__ = [
    *("__version__", "backend_version", "create_handle", "set_stream"),
    *("data_type", "heur_mode", "numerical_note", "pygraph", "tensor"),
]
__version__ = "1.18.0"

data_type = enum.Enum(
    "data_type", {"FLOAT": np.dtype("f4"), "HALF": np.dtype("f2"), "BFLOAT16": BFLOAT16, "BOOLEAN": np.dtype("?")}
)
heur_mode = enum.Enum("heur_mode", "A FALLBACK")
numerical_note = enum.Enum(
    "numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT NONDETERMINISTIC WINOGRAD"
)
_streams = {}


def relu(x):
    """Tests plant faults here, and in `softmax`."""
    return np.maximum(x, 0)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def backend_version():
    return 91800


def create_handle():
    return object()


def set_stream(handle, stream):
    _streams[handle] = stream


def _convolved(x, w, before, after, strides, dilations):
    x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)])
    sizes = zip(x.shape[2:], w.shape[2:], strides, dilations, strict=True)
    counts, groups = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in sizes], x.shape[1] // w.shape[1]
    y = 0
    for tap in itertools.product(*map(range, w.shape[2:])):
        picks = (slice(t * d, t * d + n * s, s) for t, d, n, s in zip(tap, dilations, counts, strides, strict=True))
        pixels = x[(..., *picks)].reshape(len(x), groups, w.shape[1], -1)
        y = y + w[(..., *tap)].reshape(groups, -1, w.shape[1]) @ pixels
    return y.reshape(len(x), len(w), *counts)


class tensor:
    def __init__(self, graph, function, *inputs):
        self._graph, self._function, self._inputs = graph, function, inputs

    def set_output(self, is_output):
        self._graph._output = self
        return self

    def set_dim(self, dim):
        self._dim = dim
        return self

    def set_stride(self, stride):
        self._stride = stride
        return self

    def set_data_type(self, data_type):
        self._dtype = data_type.value
        return self

    def set_uid(self, uid):
        self._uid = uid
        return self

    def _memory(self, addresses):
        assert addresses[self._uid] % 16 == 0 and len(self._dim) in (4, 5)
        return memory_at(addresses[self._uid], self._dtype, self._dim, self._stride)

    def _value(self, addresses):
        if self._function is None:
            return self._memory(addresses).astype("f4")
        return self._function(*(x._value(addresses) for x in self._inputs))


class pygraph:
    def __init__(self, *, io_data_type, intermediate_data_type, compute_data_type, handle):
        assert intermediate_data_type is compute_data_type is data_type.FLOAT
        self._steps = []

    def tensor(self, dim, stride, data_type, *, uid):
        return tensor(self, None).set_dim(dim).set_stride(stride).set_data_type(data_type).set_uid(uid)

    def conv_fprop(self, image, weight, *, pre_padding, post_padding, stride, dilation):
        assert image._stride[1] == weight._stride[1] == 1
        return tensor(self, lambda x, w: _convolved(x, w, pre_padding, post_padding, stride, dilation), image, weight)

    def add(self, a, b):
        return tensor(self, np.add, a, b)

    def bias(self, input, bias):
        return tensor(self, np.add, input, bias)

    def relu(self, input):
        return tensor(self, lambda x: relu(x), input)

    def cmp_lt(self, input, comparison):
        return tensor(self, np.less, input, comparison)

    def binary_select(self, input0, input1, mask):
        return tensor(self, np.where, mask, input0, input1)

    def sdpa(self, q, k, v, *, attn_scale, bias, generate_stats):
        def attend(q, k, v, bias=0):
            k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
            return softmax(q @ k.mT * np.float32(attn_scale) + bias) @ v

        assert bias is None or bias._dim[2:] == [q._dim[2], k._dim[2]]
        return tensor(self, attend, q, k, v, *filter(None, [bias])), None

    def validate(self):
        self._steps.append("validate")

    def build_operation_graph(self):
        self._steps.append("build")

    def create_execution_plans(self, modes):
        self._steps.append("plan")

    def deselect_numeric_notes(self, notes):
        self._has_tensor_cores = numerical_note.TENSOR_CORE not in notes

    def deselect_workspace_greater_than(self, size):
        self._workspace = size

    def check_support(self):
        assert self._steps == ["validate", "build", "plan"]

    def get_execution_plan_count(self):
        return 1

    def build_plan_at_index(self, index):
        self._built = index

    def get_workspace_size_plan_at_index(self, index):
        return self._workspace

    def execute_plan_at_index(self, tensor_to_device_buffer, workspace, index, handle):
        assert index == self._built

        def work():
            memory_at(workspace, np.uint8, [self._workspace], [1])[:] = 0xFF
            out, y = self._output._memory(tensor_to_device_buffer), self._output._value(tensor_to_device_buffer)
            assert out.shape == y.shape
            out[...] = y

        Counters.compute_types["tensor cores" if self._has_tensor_cores else "float32"] += 1
        Counters.launches += 1
        STREAMS[_streams[handle]]._put(work)
