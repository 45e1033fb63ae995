"""Convolutions and attention on cuDNN."""

import functools
import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import cupy
from cuda import pathfinder

from refrt.providers.cuda.commands import LibraryCall
from refrt.providers.cuda.libraries import Candidate, Plan
from refrt.providers.cuda.schedule import Layout
from refrt.values.dtypes import BFLOAT16, FLOAT16, FLOAT32

MOST_PLANS = 4
"""Some take a second to compile."""
_DATA_TYPES = {FLOAT32: "FLOAT", FLOAT16: "HALF", BFLOAT16: "BFLOAT16"}
_INEXACT = ("REDUCED_PRECISION_REDUCTION", "NONDETERMINISTIC", "FFT", "WINOGRAD")
_TF32 = ("TENSOR_CORE", "DOWN_CONVERT_INPUTS")
_ALIGNMENT = 16
"""What the front end promises cuDNN of every address."""


@functools.cache
def _cudnn() -> Any:
    """cuDNN ends the process if it misses one of these libraries, and its front end looks for it in few places."""
    for name in ("cudart", "nvrtc", "cublasLt", "cudnn"):
        pathfinder.load_nvidia_dynamic_lib(name)
    return importlib.import_module("cudnn")


def version() -> str:
    return f"{_cudnn().backend_version()} through {_cudnn().__version__}"


@functools.cache
def _handle(index: int) -> int:
    handle: int = _cudnn().create_handle()
    return handle


def _convolution(graph: Any, options: Mapping[str, Any], left: Any, right: Any, **added: Any) -> Any:
    geometry = [(0, 0, 1, 1)] * (len(options["geometry"]) == 1) + list(options["geometry"])
    begins, ends, strides, dilations = map(list, zip(*geometry, strict=True))
    y = graph.conv_fprop(left, right, pre_padding=begins, post_padding=ends, stride=strides, dilation=dilations)
    y = graph.add(a=y, b=added["residual"]) if "residual" in added else y  # Precompiled engines want this order.
    y = graph.bias(input=y, bias=added["bias"]) if "bias" in added else y
    if options["relu"] is None:
        return y
    clipped = graph.relu(input=y)
    if options["relu"] == "plain":
        return clipped
    is_negative = graph.cmp_lt(input=y, comparison=clipped).set_data_type(_cudnn().data_type.BOOLEAN)
    return graph.binary_select(input0=clipped, input1=y, mask=is_negative)


def _attention(graph: Any, options: Mapping[str, Any], left: Any, right: Any, values: Any, bias: Any = None) -> Any:
    return graph.sdpa(q=left, k=right, v=values, bias=bias, attn_scale=options["scale"], generate_stats=False)[0]


def _channels_second(layout: Layout, rank: int) -> tuple[list[int], list[int]]:
    """The sizes and strides of a contiguous channels-last array, in cuDNN's order of axes. A line becomes an image."""
    shape = [*[1] * (rank - len(layout.shape)), *layout.shape]
    shape[1:1] = [1] * (rank == 3)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [shape[0], shape[-1], *shape[1:-1]], [strides[0], 1, *strides[1:-1]]


def _by_head(layout: Layout) -> tuple[list[int], list[int]]:
    """An axis of one element gets the stride that it would have outermost."""
    beyond = max(size * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    strides = [stride if size > 1 else beyond for size, stride in zip(layout.shape[:3], layout.strides, strict=False)]
    if any(stride <= 0 or stride * layout.dtype.itemsize % _ALIGNMENT for stride in strides):
        raise ValueError("its rows are not aligned")
    return list(layout.shape), [*strides, 1]


def described(call: LibraryCall, layouts: Mapping[str, Layout], handle: int) -> Any:
    """The call as a graph. A tensor's uid is its place among the roles, counted from 1."""
    cudnn = _cudnn()
    wide, rank = cudnn.data_type.FLOAT, len(layouts["out"].shape)

    def data_type(role: str) -> Any:
        return getattr(cudnn.data_type, _DATA_TYPES[layouts[role].dtype])

    def axes(role: str) -> tuple[list[int], list[int]]:
        if layouts[role].alignment % _ALIGNMENT:
            raise ValueError("an address is not aligned")
        return _by_head(layouts[role]) if call.kind == "attention" else _channels_second(layouts[role], rank)

    graph = cudnn.pygraph(
        io_data_type=data_type("left"), intermediate_data_type=wide, compute_data_type=wide, handle=handle
    )
    uids = {role: uid for uid, role in enumerate(call.roles, 1) if role != "workspace"}
    inputs = {role: graph.tensor(*axes(role), data_type(role), uid=uid) for role, uid in uids.items() if role != "out"}
    out = (_attention if call.kind == "attention" else _convolution)(graph, dict(call.options), **inputs)
    sizes, strides = axes("out")
    out.set_output(True).set_dim(sizes).set_stride(strides).set_data_type(data_type("out")).set_uid(uids["out"])
    return graph


def candidates(call: LibraryCall, layouts: Mapping[str, Layout]) -> Sequence[Candidate]:
    cudnn, handle = _cudnn(), _handle(cupy.cuda.Device().id)
    graph = described(call, layouts, handle)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    is_exact = layouts["left"].dtype == FLOAT32 and not dict(call.options)["tf32"]
    graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in _INEXACT + _TF32 * is_exact])
    graph.deselect_workspace_greater_than(layouts["workspace"].shape[0])
    graph.check_support()

    def plan(number: int) -> Plan:
        graph.build_plan_at_index(number)
        if graph.get_workspace_size_plan_at_index(number) > layouts["workspace"].shape[0]:
            raise ValueError("the plan needs more memory")

        def launch(at: Mapping[str, int], stream: int) -> None:
            cudnn.set_stream(handle=handle, stream=stream)
            tensors = {uid: at[role] for uid, role in enumerate(call.roles, 1) if role != "workspace"}
            graph.execute_plan_at_index(tensors, at["workspace"], number, handle=handle)

        return launch

    return [functools.partial(plan, number) for number in range(graph.get_execution_plan_count())]
