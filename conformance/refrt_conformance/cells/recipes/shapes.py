"""Operators that rearrange, pick and place elements."""

import numpy as np

from refrt.ops.cast import FLOAT8E8M0
from refrt.values import dtypes
from refrt_conformance.cells.sources import NUMBERS, SIGNED, among, anything, given, huge, some
from refrt_conformance.cells.variants import Given, computes, moves

_X = anything(2, 3, 5)
_EMPTY = anything(2, 0, 3)
_WITH_ZERO = [dtype for dtype in dtypes.ALL if dtype != FLOAT8E8M0]
_END = 2**31 - 1

moves("Identity Shape Size Transpose", plain=Given(_X), scalar=Given(anything()), empty=Given(_EMPTY))
moves("Shape", part=Given(_X, start=-2, end=-1), clamped=Given(_X, start=-9, end=9), none=Given(_X, start=2, end=1))
moves("Transpose", perm=Given(anything(2, 3, 1, 5), perm=[2, 0, 3, 1]), matrix=Given(anything(17, 19), perm=[1, 0]))
moves(
    "Reshape",
    plain=Given(_X, shape=[5, -1, 2]),
    copied=Given(_X, shape=[0, 0, 1, -1]),
    to_scalar=Given(anything(1, 1), shape=[]).since(5),
    allowzero=Given(_EMPTY, shape=[0, 4], allowzero=1),
)
moves(
    "Flatten",
    plain=Given(_X),
    first_axis=Given(_X, axis=0),
    past_the_last=Given(_X, axis=3),
    negative_axis=Given(_X, axis=-1).since(11),
    empty=Given(_EMPTY, axis=2),
)
moves(
    "Squeeze",
    plain=Given(anything(1, 3, 1, 5, 1), axes=[0, 2]),
    all_axes=Given(anything(1, 3, 1, 5)),
    negative_axis=Given(anything(1, 3, 1), axes=[-1]).since(11),
    to_scalar=Given(anything(1, 1), axes=[0, 1]),
)
moves(
    "Unsqueeze",
    plain=Given(_X, axes=[0, 3]),
    unsorted=Given(_X, axes=[-1, 2, 0]).since(11),
    scalar=Given(anything(), axes=[0]),
)
moves(
    "Expand",
    plain=Given(anything(3, 1), [2, 1, 5]),
    shorter=Given(_X, [1]),
    scalar=Given(anything(), [2, 3]),
    empty=Given(anything(1, 3), [0, 1]),
)
moves(
    "Tile",
    plain=Given(_X, repeats=[2, 1, 3]),
    empty=Given(_X, repeats=[1, 0, 2]),
    one_axis=Given(_X, tiles=3, axis=1),
)
moves(
    "Concat",
    plain=Given(_X, anything(2, 1, 5), anything(2, 4, 5), axis=1),
    default_axis=Given(_X, _X),
    negative_axis=Given(_X, anything(2, 3, 2), axis=-1).since(11),
    single=Given(_X, axis=0),
    with_empty=Given(_EMPTY, anything(2, 2, 3), _EMPTY, axis=1),
)
moves(
    "Split",
    plain=Given(_X, axis=2, split=[1, 4]).outputs(2),
    equal=Given(anything(6, 5), axis=0).outputs(3).until(17),
    uneven=Given(anything(7, 2), num_outputs=3).outputs(3),
    empty_part=Given(_X, axis=-2, split=[2, 0, 1]).outputs(3).since(11),
    sizes_as_input=Given(_X, [3, 2], axis=2).outputs(2).until(1),
)
moves(
    "DepthToSpace",
    plain=Given(anything(2, 8, 2, 3), blocksize=2),
    crd=Given(anything(1, 18, 2, 1), blocksize=3, mode="CRD"),
    empty=Given(anything(0, 4, 1, 2), blocksize=2),
)
moves(
    "SpaceToDepth",
    plain=Given(anything(2, 3, 4, 6), blocksize=2),
    crd=Given(anything(1, 2, 3, 6), blocksize=3, mode="CRD"),
    empty=Given(anything(0, 1, 2, 2), blocksize=2),
)

moves(
    "Slice",
    plain=Given(_X, starts=[1, -4], ends=[3, -1], axes=[1, 2]),
    leading_axes=Given(_X, starts=[1, 0], ends=[_END, 2]),
    strided=Given(_X, starts=[0], ends=[99], axes=[2], steps=[2]),
    backward=Given(_X, starts=[-1, 99], ends=[-_END, 0], axes=[0, 2], steps=[-1, -3]),
    negative_axis=Given(_X, starts=[2], ends=[4], axes=[-1]).since(11),
    empty=Given(_X, starts=[2], ends=[1], axes=[1]),
)
moves(
    "Gather",
    plain=Given(_X, [[2, 0], [1, 1]], axis=1),
    scalar_index=Given(_X, 1),
    negative=Given(_X, [-1, 3, -5], axis=-1).since(11),
    to_scalar=Given(anything(4), 2),
    no_indices=Given(_X, [], axis=2),
)
moves(
    "GatherElements",
    plain=Given(_X, some(2, 4, 5, low=0, high=2), axis=1),
    negative=Given(_X, some(1, 2, 7, low=-5, high=4), axis=-1),
    first_axis=Given(_X, some(3, 3, 2, low=0, high=1)),
)
moves(
    "GatherND",
    plain=Given(_X, [[1, 2], [0, 0], [-1, -2]]),
    elements=Given(_X, [[[1, 2, 4]], [[0, 1, 0]]]),
    batch_dims=Given(_X, [[[2], [0]], [[1], [-1]]], batch_dims=1),
    no_indices=Given(_X, some(0, 2, low=0, high=1)),
)
moves(
    "Compress",
    plain=Given(_X, [True, False, True], axis=1),
    flattened=Given(_X, [False, True, False, False, True, True, False]),
    negative_axis=Given(_X, [False, True], axis=-1).since(11),
    none=Given(_X, [False, False], axis=0),
)
moves(
    "NonZero",
    plain=Given(among([0, 0, 1, -2], 2, 3, 5)).only(set(dtypes.ALL) - {dtypes.STRING}),
    words=Given(among(["", "a", "0"], 2, 5)).only([dtypes.STRING]),
    empty=Given(_EMPTY),
)
moves(
    "ReverseSequence",
    plain=Given(anything(4, 3, 2), [4, 1, 3]),
    batch_first=Given(anything(3, 5), [2, 5, 1], batch_axis=0, time_axis=1),
)

_ROWS = [[1, 0, 2], [0, 2, 1]]
moves(
    "Scatter ScatterElements",
    plain=Given(anything(3, 4), _ROWS, anything(2, 3)),
    second_axis=Given(anything(2, 5), [[4, 1], [0, 3]], anything(2, 2), axis=1),
)
moves(
    "ScatterElements",
    negative=Given(anything(2, 5), [[-1, 1], [-5, -2]], anything(2, 2), axis=-1),
    no_updates=Given(anything(3, 4), some(0, 4), anything(0, 4)),
)
moves(
    "ScatterND",
    plain=Given(_X, [[1, 2], [0, 0]], anything(2, 5)),
    elements=Given(_X, [[[1, -1, 4]], [[0, 1, -5]]], anything(2, 1)),
    no_updates=Given(_X, some(0, 1), anything(0, 3, 5)),
)
for _reduction, _since in {"add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}.items():
    _values = [-6, 0, 6, 12] if _reduction == "mean" else [-2, 1, 2, 3]
    for _operator, _indices in ("ScatterElements", [[0, 1], [2, 1], [0, 2]]), ("ScatterND", [[0], [2], [0]]):
        _call = Given(among(_values, 4, 2), _indices, among(_values, 3, 2), reduction=_reduction)
        computes(_operator, **{_reduction: _call.since(_since).only(NUMBERS)})
moves(
    "TensorScatter",
    plain=Given(anything(2, 2, 5, 3), anything(2, 2, 2, 3), [3, 1]),
    from_the_start=Given(anything(2, 4, 3), anything(2, 3, 3)),
    circular=Given(anything(2, 4, 1, 3), anything(2, 3, 1, 3), [3, 6], axis=1, mode="circular"),
)

moves(
    "Pad",
    plain=Given(_X, pads=[0, 1, 2, 1, 0, 3], constant_value=anything()),
    value=Given(_X, pads=[0, 1, 2, 1, 0, 3], value=1.5),
    zeros=Given(_X, pads=[1, 0, 0, 0, 2, 1]).only(_WITH_ZERO),
    reflect=Given(_X, pads=[0, 2, 1, 1, 0, 4], mode="reflect"),
    edge=Given(_X, pads=[1, 0, 6, 0, 2, 1], mode="edge"),
    wrap=Given(_X, pads=[0, 2, 1, 1, 0, 3], mode="wrap").since(19),
    crop=Given(_X, pads=[0, -1, 2, 0, 0, -3], constant_value=anything()),
    axes=Given(_X, pads=[2, 0, 1, 1], constant_value=anything(), axes=given([-1, 0]).of(np.int64)),
    empty=Given(_EMPTY, pads=[0, 1, 0, 0, 1, 0], constant_value=anything()),
    paddings=Given(_X, paddings=[1, 1, 1, 1, 1, 1], value=1.5),
    paddings_edge=Given(_X, paddings=[2, 2, 2, 2, 2, 2], mode="edge"),
)
moves(
    "CenterCropPad",
    plain=Given(anything(5, 2, 6), [2, 5, 6]),
    axes=Given(anything(3, 4, 5), [8, 1], axes=[-1, 0]),
)
moves(
    "Trilu",
    plain=Given(anything(2, 3, 5)),
    lower=Given(anything(4, 3), -1, upper=0),
    shifted=Given(anything(3, 5), 2),
    beyond=Given(anything(3, 3), 7),
    empty=Given(anything(0, 3), 1),
)
moves(
    "OneHot",
    plain=Given(among([0, 1, 2, 3], 2, 3), 4, anything(2).of(np.float32)),
    integers=Given(among([0, 1, 2], 2, 3), among([3]).of(np.int64), huge(2).of(np.int64), axis=1),
    out_of_range=Given([1, 3, 9], [3], among([2, 5], 2).of(np.int32), axis=0),
    negative=Given([-1, -3, 1, -4], 3, anything(2).of(np.float32)).since(11).only(SIGNED),
    words=Given([2, 0], 3, anything(2).of(object)),
)
