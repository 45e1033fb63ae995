"""Matrix products on cuBLASLt. It counts by columns, so it is asked for the transpose: `out.T = right @ left.T`."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cublasLt as lt

from refrt.providers.cuda.commands import LibraryCall
from refrt.providers.cuda.libraries import Candidate, Plan
from refrt.providers.cuda.schedule import Layout
from refrt.values.dtypes import BFLOAT16, FLOAT16, FLOAT32

MOST_PLANS = 8
DATA_TYPES = {FLOAT32: 0, FLOAT16: 2, BFLOAT16: 14}
COMPUTE_32F, COMPUTE_32F_FAST_TF32 = 68, 77


def version() -> str:
    return str(lt.get_version())


@functools.cache
def _handle(index: int) -> int:
    """It is never destroyed: that waits for the whole GPU, which would break a recording that is under way."""
    handle: int = lt.create()
    return handle


class _Product:
    """The descriptors of one call. "left" is [batch, rows, inner], and "right" is [batch, columns, inner]."""

    def __init__(self, options: Mapping[str, Any], layouts: Mapping[str, Layout]) -> None:
        self._handle, self._workspace = _handle(cupy.cuda.Device().id), layouts["workspace"].shape[0]
        compute = COMPUTE_32F_FAST_TF32 if options["tf32"] and layouts["left"].dtype == FLOAT32 else COMPUTE_32F
        self._operation = self._owned(lt.matmul_desc_create(compute, DATA_TYPES[FLOAT32]), lt.matmul_desc_destroy)
        self._preference = self._owned(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        self._added = "residual" if "residual" in layouts else "out"
        self._scales = np.array([1, "residual" in layouts], np.float32)
        self._matrices = [
            self._matrix(layouts[role], name)
            for role, name in zip(("right", "left", self._added, "out"), "ABCD", strict=True)
        ]
        self._describe("TRANSA", np.int32(_has_dense_rows(layouts["right"])))
        self._describe("TRANSB", np.int32(not _has_dense_rows(layouts["left"])))
        epilogue = "_".join(["RELU"] * options["relu"] + ["BIAS"] * ("bias" in layouts)) or "DEFAULT"
        self._describe("EPILOGUE", np.uint32(lt.Epilogue[epilogue]))
        if "bias" in layouts:  # The heuristic only looks at how it is aligned.
            self._describe("BIAS_POINTER", np.uint64((1 << 40) + layouts["bias"].alignment))
        self._prefer("MAX_WORKSPACE_BYTES", np.uint64(self._workspace))
        self._prefer("REDUCTION_SCHEME_MASK", np.uint32(lt.ReductionScheme.COMPUTE_TYPE))  # No partial sums in 16 bits.

    def _owned(self, pointer: int, destroy: Callable[[int], None]) -> int:
        weakref.finalize(self, destroy, pointer)
        return pointer

    def _describe(self, name: str, value: np.generic) -> None:
        _set(lt.matmul_desc_set_attribute, self._operation, lt.MatmulDescAttribute[name], value)

    def _prefer(self, name: str, value: np.generic) -> None:
        _set(lt.matmul_preference_set_attribute, self._preference, lt.MatmulPreferenceAttribute[name], value)

    def _matrix(self, layout: Layout, name: str) -> int:
        (count, *sizes), (step, *strides) = layout.shape, layout.strides
        (lines, length), leading = (sizes, strides[0]) if _has_dense_rows(layout) else (sizes[::-1], strides[1])
        leading, step = leading if lines > 1 else length, step if count > 1 else 0
        if leading < length or step < 0:
            raise ValueError("its rows overlap or run backwards")
        created = lt.matrix_layout_create(DATA_TYPES[layout.dtype], length, lines, leading)
        matrix, attributes = self._owned(created, lt.matrix_layout_destroy), lt.MatrixLayoutAttribute
        _set(lt.matrix_layout_set_attribute, matrix, attributes.BATCH_COUNT, np.int32(count))
        _set(lt.matrix_layout_set_attribute, matrix, attributes.STRIDED_BATCH_OFFSET, np.int64(step))
        alignment = math.gcd(layout.alignment, leading * layout.dtype.itemsize, step * layout.dtype.itemsize)
        self._prefer(f"MIN_ALIGNMENT_{name}_BYTES", np.uint32(alignment))
        return matrix

    def algorithms(self) -> Any:
        found, count = np.zeros(MOST_PLANS, lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        arguments = self._handle, self._operation, *self._matrices, self._preference
        lt.matmul_algo_get_heuristic(*arguments, len(found), found.ctypes.data, count.ctypes.data)
        return found[: count[0]][found["state"][: count[0]] == 0]

    def plan(self, algorithm: Any) -> Plan:
        """`algorithm` is an array of one of `algorithms`, whose records start with what `matmul` wants."""
        (a, b, c, d), alpha = self._matrices, self._scales.ctypes.data

        def launch(at: Mapping[str, int], stream: int) -> None:
            if "bias" in at:
                self._describe("BIAS_POINTER", np.uint64(at["bias"]))
            operands = alpha, at["right"], a, at["left"], b, alpha + 4, at[self._added], c, at["out"], d
            lt.matmul(
                self._handle,
                self._operation,
                *operands,
                algorithm.ctypes.data,
                at["workspace"],
                self._workspace,
                stream,
            )

        return launch


def _has_dense_rows(layout: Layout) -> bool:
    return layout.strides[2] == 1 or layout.shape[2] == 1


def _set(setter: Callable[[int, int, int, int], None], descriptor: int, attribute: int, value: np.generic) -> None:
    cell = np.array(value)
    setter(descriptor, attribute, cell.ctypes.data, cell.itemsize)


def candidates(call: LibraryCall, layouts: Mapping[str, Layout]) -> Sequence[Candidate]:
    product = _Product(dict(call.options), layouts)
    found = product.algorithms()
    return [functools.partial(product.plan, found[number : number + 1].copy()) for number in range(len(found))]
