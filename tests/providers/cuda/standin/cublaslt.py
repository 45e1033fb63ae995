"""The stand-in's `nvmath.bindings.cublasLt`: a product of column-major matrices, as NVIDIA documents it."""

import ctypes
import enum
import itertools
import math

import numpy as np

from tests.providers.cuda.standin.arrays import BFLOAT16
from tests.providers.cuda.standin.runtime import STREAMS, Counters, memory_at

__all__ = [
    *("Epilogue", "MatmulDescAttribute", "MatmulPreferenceAttribute", "MatrixLayoutAttribute", "ReductionScheme"),
    *("create", "get_version", "matmul", "matmul_algo_get_heuristic", "matmul_heuristic_result_dtype"),
    *("matmul_desc_create", "matmul_desc_destroy", "matmul_desc_set_attribute"),
    *("matmul_preference_create", "matmul_preference_destroy", "matmul_preference_set_attribute"),
    *("matrix_layout_create", "matrix_layout_destroy", "matrix_layout_set_attribute"),
]

Epilogue = enum.IntEnum("Epilogue", {"DEFAULT": 1, "RELU": 2, "BIAS": 4, "RELU_BIAS": 6})
MatmulDescAttribute = enum.IntEnum("MatmulDescAttribute", {"TRANSA": 3, "TRANSB": 4, "EPILOGUE": 7, "BIAS_POINTER": 8})
MatmulPreferenceAttribute = enum.IntEnum(
    "MatmulPreferenceAttribute",
    {"MAX_WORKSPACE_BYTES": 1, "REDUCTION_SCHEME_MASK": 3}
    | {f"MIN_ALIGNMENT_{name}_BYTES": number for number, name in enumerate("ABCD", 5)},
)
MatrixLayoutAttribute = enum.IntEnum("MatrixLayoutAttribute", {"BATCH_COUNT": 5, "STRIDED_BATCH_OFFSET": 6})
ReductionScheme = enum.IntEnum("ReductionScheme", {"COMPUTE_TYPE": 2})
matmul_heuristic_result_dtype = np.dtype(
    [
        ("algo", [("data_", "u8", 8)]),
        ("workspace_size", "u8"),
        ("state", "i4"),
        ("waves_count", "f4"),
        ("reserved", "i4", 4),
    ]
)
WIDE_ATTRIBUTES = {"BIAS_POINTER", "MAX_WORKSPACE_BYTES", "STRIDED_BATCH_OFFSET"}
"""These have 8 bytes, and the others 4."""
_TYPES = {0: np.dtype("f4"), 2: np.dtype("f2"), 14: BFLOAT16}
_descriptors, _numbers = {}, itertools.count(1)


def relu(x):
    """Tests plant faults here, and in `product`."""
    return np.maximum(x, 0)


def product(a, b):
    return a @ b


def _new(**settings):
    _descriptors[number := next(_numbers)] = settings
    return number


def _set(descriptor, attribute, address, size):
    assert size == (8 if attribute.name in WIDE_ATTRIBUTES else 4)
    _descriptors[descriptor][attribute.name] = int.from_bytes(ctypes.string_at(address, size), "little")


def _destroy(descriptor):
    del _descriptors[descriptor]


matmul_desc_set_attribute = matmul_preference_set_attribute = matrix_layout_set_attribute = _set
matmul_desc_destroy = matmul_preference_destroy = matrix_layout_destroy = _destroy


def create():
    return _new()


matmul_preference_create = create


def get_version():
    return 130000


def matmul_desc_create(compute_type, scale_type):
    assert compute_type in (68, 77) and scale_type == 0
    return _new(compute=compute_type)


def matrix_layout_create(type, rows, cols, ld):
    assert ld >= rows
    return _new(dtype=_TYPES[type], rows=rows, columns=cols, leading=ld)


def matmul_algo_get_heuristic(handle, operation, a, b, c, d, preference, requested, results, count):
    """The one algorithm relies on all that the preference has promised."""
    ctypes.c_uint64.from_address(results).value, ctypes.c_int32.from_address(count).value = preference, 1


def _matrices(address, descriptor, alignment):
    layout = _descriptors[descriptor]
    strides = layout["STRIDED_BATCH_OFFSET"], 1, layout["leading"]
    assert math.gcd(address, *(layout["dtype"].itemsize * stride for stride in strides[::2])) % alignment == 0
    shape = layout["BATCH_COUNT"], layout["rows"], layout["columns"]
    return memory_at(address, layout["dtype"], shape, strides)


def matmul(handle, operation, alpha, a, adesc, b, bdesc, beta, c, cdesc, d, ddesc, algo, workspace, size, stream):
    settings, promised = dict(_descriptors[operation]), _descriptors[ctypes.c_uint64.from_address(algo).value]
    alpha, beta = (ctypes.c_float.from_address(address).value for address in (alpha, beta))
    pairs = zip(((a, adesc), (b, bdesc), (c, cdesc), (d, ddesc)), "ABCD", strict=True)
    a, b, c, d = (_matrices(*pair, promised[f"MIN_ALIGNMENT_{name}_BYTES"]) for pair, name in pairs)
    a, b = (x.mT if settings[flag] else x for x, flag in ((a, "TRANSA"), (b, "TRANSB")))
    assert a.dtype == b.dtype and c.dtype == d.dtype in (a.dtype, np.float32) and len(a) == len(b) == len(d)
    assert c.shape == d.shape and workspace % 256 == 0 and size >= promised["MAX_WORKSPACE_BYTES"]
    scratch, epilogue = memory_at(workspace, np.uint8, [size], [1]), settings["EPILOGUE"]
    bias = (
        memory_at(settings["BIAS_POINTER"], d.dtype, [d.shape[1], 1], [1, 0])
        if epilogue & Epilogue.BIAS
        else np.float32(0)
    )

    def work():
        scratch[:] = 0xFF
        y = alpha * product(a.astype("f4"), b.astype("f4")) + (beta and beta * c.astype("f4")) + bias.astype("f4")
        d[...] = relu(y) if epilogue & Epilogue.RELU else y

    Counters.compute_types[settings["compute"]] += 1
    Counters.launches += 1
    STREAMS[stream]._put(work)
