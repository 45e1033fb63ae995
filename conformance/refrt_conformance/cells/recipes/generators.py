"""Operators that make tensors: constants, ranges, windows, spectra and random draws."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from refrt.values import dtypes
from refrt_conformance.cells.grid import Cell
from refrt_conformance.cells.sources import FLOATS, LONG, SIGNED, among, anything, small, some, typed
from refrt_conformance.cells.variants import Call, computes, moves


def element_type(cell: Cell) -> int:
    return dtypes.to_code(cell.dtype)


def _sparse(cell: Cell) -> onnx.SparseTensorProto:
    values, places = typed([1, 2, 3], cell.dtype), np.array([0, 4, 5], np.int64)
    return helper.make_sparse_tensor(numpy_helper.from_array(values, "values"), numpy_helper.from_array(places), [2, 3])


_FLOAT32, _INT64, _STRING = [dtypes.FLOAT32], [dtypes.INT64], [dtypes.STRING]
moves(
    "Constant",
    plain=Call(value=anything(3, 5)),
    scalar=Call(value=anything()),
    empty=Call(value=anything(0, 2)),
    sparse=Call(sparse_value=_sparse).only(_FLOAT32 + _INT64),
    float=Call(value_float=1.25).only(_FLOAT32),
    floats=Call(value_floats=[0.1, -2]).only(_FLOAT32),
    int=Call(value_int=2**55 + 1).only(_INT64),
    ints=Call(value_ints=[-1, 2**62]).only(_INT64),
    string=Call(value_string="größe").only(_STRING),
    strings=Call(value_strings=["", "two words"]).only(_STRING),
)
moves("ConstantOfShape", plain=Call([2, 3]), scalar=Call([]), empty=Call([2, 0]))
for _dtype in dtypes.ALL:
    if _dtype.kind not in "cO" and not _dtype.name.startswith("float6"):
        moves("ConstantOfShape", **{f"of_{_dtype.name}": Call([3, 5], value=anything(1).of(_dtype)).giving(_dtype)})
moves(
    "EyeLike",
    plain=Call(anything(3, 5)),
    above=Call(anything(3, 5), k=2, dtype=dtypes.to_code(dtypes.INT64)),
    below=Call(anything(4, 3), k=-1, dtype=1),
    beyond=Call(anything(2, 2), k=5),
)
computes(
    "Range",
    plain=Call(1, 20, 3),
    downward=Call(10, -4, -2).only(SIGNED),
    fractional=Call(-1, 1.1, 0.25).only(FLOATS),
    empty=Call(5, 1, 1),
    stash_type=Call(0, 3, 0.25, stash_type=dtypes.to_code(dtypes.FLOAT64)).only(FLOATS),
    huge=Call(2**55 + 1, 2**55 + 8, 2).only(LONG),
)

computes(
    "BlackmanWindow HammingWindow HannWindow",
    plain=Call(12),
    symmetric=Call(9, periodic=0),
    double=Call(7, output_datatype=dtypes.to_code(dtypes.FLOAT64)),
)
computes("HammingWindow", coefficients=Call(8, alpha=0.6, beta=0.4))
computes(
    "MelWeightMatrix",
    plain=Call(6, 64, 8000, 100, 3900),
    double=Call(4, 32, 16000, 0, 7000, output_datatype=dtypes.to_code(dtypes.FLOAT64)),
)
computes(
    "DFT",
    plain=Call(small(2, 8, 1)),
    complex_odd=Call(small(2, 7, 2)),
    default_axis=Call(small(2, 3, 4, 2)),
    inverse=Call(small(1, 6, 2), inverse=1),
    onesided=Call(small(2, 9, 1), onesided=1),
    onesided_inverse=Call(small(2, 5, 2), onesided=1, inverse=1),
    padded=Call(small(2, 5, 1), dft_length=8),
    cut=Call(small(1, 3, 7, 2), dft_length=4, axis=2),
)
computes(
    "STFT",
    plain=Call(small(2, 24, 1), 4, small(8)),
    frame_length=Call(small(1, 20, 1), 3, frame_length=7),
    twosided=Call(small(1, 16, 1), 4, small(6), 6, onesided=0),
    complex=Call(small(2, 16, 2), 5, small(8), onesided=0),
)

# The runner judges these by distribution wherever a backend's draw differs from the expected one.
_CHANCES = among([0, 0.125, 0.5, 0.875, 1], 3, 5)
computes(
    "Bernoulli",
    plain=Call(_CHANCES, seed=1),
    certain=Call(among([0, 1], 3, 5), dtype=dtypes.to_code(dtypes.INT32), seed=2),
)
computes(
    "Multinomial",
    plain=Call(some(2, 4, low=-1, high=1), sample_size=6, seed=1),
    certain=Call([[-100, 100, -100], [100, -100, -100]], dtype=dtypes.to_code(dtypes.INT64), seed=2),
)
computes("RandomNormal RandomUniform", plain=Call(shape=[2, 5], dtype=element_type, seed=1))
computes("RandomNormal", shifted=Call(shape=[7], dtype=element_type, mean=5, scale=0.5, seed=2))
computes("RandomUniform", shifted=Call(shape=[7], dtype=element_type, low=-4, high=-1, seed=2))
computes("RandomNormalLike", shifted=Call(anything(2, 3), dtype=1, mean=5, scale=0.5, seed=2))
computes("RandomUniformLike", shifted=Call(anything(2, 3), dtype=1, low=-4, high=-1, seed=2))
computes("RandomNormalLike RandomUniformLike", plain=Call(some(2, 3), seed=1).only(FLOATS))
moves(
    "Dropout",
    test=Call(anything(3, 5), is_test=1, ratio=0.25),
    plain=Call(anything(3, 5)).since(7),
    ratio=Call(anything(3, 5), ratio=0.25).since(7),
    mask=Call(anything(3, 5), 0.5, False).outputs(2),
    nothing_dropped=Call(anything(3, 5), 0, True, seed=3).outputs(2),
    training=Call(some(3, 5), 0.5, True, seed=1).outputs(2),
)
