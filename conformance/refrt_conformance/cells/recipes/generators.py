"""Operators that make tensors: constants, ranges, windows, spectra and random draws."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from refrt.values import dtypes
from refrt_conformance.cells.grid import Cell
from refrt_conformance.cells.sources import FLOATS, LONG, SIGNED, among, anything, small, some, typed
from refrt_conformance.cells.variants import Given, computes, moves


def element_type(cell: Cell) -> int:
    return dtypes.to_code(cell.dtype)


def _sparse(cell: Cell) -> onnx.SparseTensorProto:
    values, places = typed([1, 2, 3], cell.dtype), np.array([0, 4, 5], np.int64)
    return helper.make_sparse_tensor(numpy_helper.from_array(values, "values"), numpy_helper.from_array(places), [2, 3])


_FLOAT32, _INT64, _STRING = [dtypes.FLOAT32], [dtypes.INT64], [dtypes.STRING]
moves(
    "Constant",
    plain=Given(value=anything(3, 5)),
    scalar=Given(value=anything()),
    empty=Given(value=anything(0, 2)),
    sparse=Given(sparse_value=_sparse).only(_FLOAT32 + _INT64),
    float=Given(value_float=1.25).only(_FLOAT32),
    floats=Given(value_floats=[0.1, -2]).only(_FLOAT32),
    int=Given(value_int=2**55 + 1).only(_INT64),
    ints=Given(value_ints=[-1, 2**62]).only(_INT64),
    string=Given(value_string="größe").only(_STRING),
    strings=Given(value_strings=["", "two words"]).only(_STRING),
)
moves("ConstantOfShape", plain=Given([2, 3]), scalar=Given([]), empty=Given([2, 0]))
for _dtype in dtypes.ALL:
    if _dtype.kind not in "cO" and not _dtype.name.startswith("float6"):
        moves("ConstantOfShape", **{f"of_{_dtype.name}": Given([3, 5], value=anything(1).of(_dtype)).giving(_dtype)})
moves(
    "EyeLike",
    plain=Given(anything(3, 5)),
    above=Given(anything(3, 5), k=2, dtype=dtypes.to_code(dtypes.INT64)),
    below=Given(anything(4, 3), k=-1, dtype=1),
    beyond=Given(anything(2, 2), k=5),
)
computes(
    "Range",
    plain=Given(1, 20, 3),
    downward=Given(10, -4, -2).only(SIGNED),
    fractional=Given(-1, 1.1, 0.25).only(FLOATS),
    empty=Given(5, 1, 1),
    stash_type=Given(0, 3, 0.25, stash_type=dtypes.to_code(dtypes.FLOAT64)).only(FLOATS),
    huge=Given(2**55 + 1, 2**55 + 8, 2).only(LONG),
)

computes(
    "BlackmanWindow HammingWindow HannWindow",
    plain=Given(12),
    symmetric=Given(9, periodic=0),
    double=Given(7, output_datatype=dtypes.to_code(dtypes.FLOAT64)),
)
computes("HammingWindow", coefficients=Given(8, alpha=0.6, beta=0.4))
computes(
    "MelWeightMatrix",
    plain=Given(6, 64, 8000, 100, 3900),
    double=Given(4, 32, 16000, 0, 7000, output_datatype=dtypes.to_code(dtypes.FLOAT64)),
)
computes(
    "DFT",
    plain=Given(small(2, 8, 1)),
    complex_odd=Given(small(2, 7, 2)),
    default_axis=Given(small(2, 3, 4, 2)),
    inverse=Given(small(1, 6, 2), inverse=1),
    onesided=Given(small(2, 9, 1), onesided=1),
    onesided_inverse=Given(small(2, 5, 2), onesided=1, inverse=1),
    padded=Given(small(2, 5, 1), dft_length=8),
    cut=Given(small(1, 3, 7, 2), dft_length=4, axis=2),
)
computes(
    "STFT",
    plain=Given(small(2, 24, 1), 4, small(8)),
    frame_length=Given(small(1, 20, 1), 3, frame_length=7),
    twosided=Given(small(1, 16, 1), 4, small(6), 6, onesided=0),
    complex=Given(small(2, 16, 2), 5, small(8), onesided=0),
)

# The runner judges these by distribution wherever a backend's draw differs from the expected one.
_CHANCES = among([0, 0.125, 0.5, 0.875, 1], 3, 5)
computes(
    "Bernoulli",
    plain=Given(_CHANCES, seed=1),
    certain=Given(among([0, 1], 3, 5), dtype=dtypes.to_code(dtypes.INT32), seed=2),
)
computes(
    "Multinomial",
    plain=Given(some(2, 4, low=-1, high=1), sample_size=6, seed=1),
    certain=Given([[-100, 100, -100], [100, -100, -100]], dtype=dtypes.to_code(dtypes.INT64), seed=2),
)
computes("RandomNormal RandomUniform", plain=Given(shape=[2, 5], dtype=element_type, seed=1))
computes("RandomNormal", shifted=Given(shape=[7], dtype=element_type, mean=5, scale=0.5, seed=2))
computes("RandomUniform", shifted=Given(shape=[7], dtype=element_type, low=-4, high=-1, seed=2))
computes("RandomNormalLike", shifted=Given(anything(2, 3), dtype=1, mean=5, scale=0.5, seed=2))
computes("RandomUniformLike", shifted=Given(anything(2, 3), dtype=1, low=-4, high=-1, seed=2))
computes("RandomNormalLike RandomUniformLike", plain=Given(some(2, 3), seed=1).only(FLOATS))
moves(
    "Dropout",
    test=Given(anything(3, 5), is_test=1, ratio=0.25),
    plain=Given(anything(3, 5)).since(7),
    ratio=Given(anything(3, 5), ratio=0.25).since(7),
    mask=Given(anything(3, 5), 0.5, False).outputs(2),
    nothing_dropped=Given(anything(3, 5), 0, True, seed=3).outputs(2),
    training=Given(some(3, 5), 0.5, True, seed=1).outputs(2),
)
