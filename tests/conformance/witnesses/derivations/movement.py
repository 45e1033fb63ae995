"""Operators that pick and place elements. Each says from where an element of the output comes."""

import itertools
import math

import numpy as np
from onnx import numpy_helper

from tests.conformance.witnesses.derivations.evaluator import LeftOpen, NotDerived, build, derives, replaced, typed


def _zero(context):
    if context.dtype(0).hasobject:
        raise LeftOpen("which string is zero")
    return 0


@derives("Identity Optional")
def identity(x=None, *, context, type=None):
    return None if x is None else context.raw_inputs()[0]


@derives("Dropout", until=6)
def dropout(x, *, is_test, ratio):
    if not is_test:
        raise NotDerived("training")
    return x


@derives("Constant")
def constant(*, value=None, sparse_value=None, **others):
    if others:
        raise NotDerived("plain numbers")
    if sparse_value is None:
        return value
    values = numpy_helper.to_array(sparse_value.values)
    stored = dict(zip(numpy_helper.to_array(sparse_value.indices).tolist(), values.tolist(), strict=True))
    flat = build([math.prod(sparse_value.dims)], lambda place: stored.get(place, 0))
    return typed(flat.reshape(sparse_value.dims), values.dtype)


@derives("Flatten")
def flatten(x, *, axis):
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@derives("Unsqueeze", until=12)
def unsqueeze(x, *, axes):
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    return x.reshape([1 if axis in axes or axis - rank in axes else next(sizes) for axis in range(rank)])


def along(x, axis, places):
    return build(replaced(x.shape, axis, len(places)), lambda *index: x[replaced(index, axis, places[index[axis]])])


@derives("Concat", until=3)
def concat(*parts, axis=1):
    sources = [(part, place) for part in parts for place in range(part.shape[axis])]

    def element(*index):
        part, place = sources[index[axis]]
        return part[replaced(index, axis, place)]

    return build(replaced(parts[0].shape, axis, len(sources)), element)


@derives("Split", until=1)
def split(x, lengths=None, *, axis, context, split=None):
    count = len(context.node.output)
    lengths = split or ([x.shape[axis] // count] * count if lengths is None else map(int, lengths))
    edges = itertools.accumulate(lengths, initial=0)
    return tuple(along(x, axis, range(start, end)) for start, end in itertools.pairwise(edges))


@derives("Tile", until=5)
def tile(x, tiles, axis):
    return along(x, int(axis), [*range(x.shape[int(axis)])] * int(tiles))


@derives("Gather")
def gather(x, indices, *, axis):
    start = axis % x.ndim
    end = start + indices.ndim
    shape = x.shape[:start] + indices.shape + x.shape[start + 1 :]
    return build(shape, lambda *index: x[(*index[:start], indices[index[start:end]], *index[end:])])


@derives("Scatter")
def scatter(x, indices, updates, *, axis):
    y = x.copy()
    for index in np.ndindex(*indices.shape):
        y[replaced(index, axis, indices[index])] = updates[index]
    return y


@derives("OneHot")
def one_hot(indices, depth, values, *, axis):
    depth, axis = int(depth.item()), axis % (indices.ndim + 1)

    def element(*index):
        return values[int(int(indices[index[:axis] + index[axis + 1 :]]) in (index[axis], index[axis] - depth))]

    return build((*indices.shape[:axis], depth, *indices.shape[axis:]), element)


def _shifted(x, shape, starts, filler):
    """x placed at `starts` within a tensor of this shape."""

    def element(*index):
        source = tuple(place - start for place, start in zip(index, starts, strict=True))
        return x[source] if all(0 <= place < size for place, size in zip(source, x.shape, strict=True)) else filler()

    return build(shape, element)


@derives("Pad", since=11)
def pad(x, pads, value=None, axes=None, *, mode, context):
    if mode != "constant" or axes is not None:
        raise NotDerived("other modes, and axes")
    filler = value.item() if value is not None else "" if context.dtype(0).hasobject else 0
    shape = [size + pads[axis] + pads[axis + x.ndim] for axis, size in enumerate(x.shape)]
    return _shifted(x, shape, pads[: x.ndim], lambda: filler)


@derives("CenterCropPad")
def center_crop_pad(x, sizes, *, context, axes=None):
    shape = list(x.shape)
    for axis, size in zip(axes or range(x.ndim), sizes, strict=True):
        shape[axis] = size
    starts = [int((after - before) / 2) for before, after in zip(x.shape, shape, strict=True)]
    return _shifted(x, shape, starts, lambda: _zero(context))


@derives("Trilu")
def trilu(x, k=0, *, upper, context):
    def element(*index):
        diagonal = index[-1] - index[-2]
        return x[index] if (diagonal >= int(k) if upper else diagonal <= int(k)) else _zero(context)

    return build(x.shape, element)


@derives("Col2Im")
def col2im(x, image, block, *, context, strides=None, dilations=None, pads=None):
    rank = len(image)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    padded = [image[a] + pads[a] + pads[a + rank] for a in range(rank)]
    counts = [(padded[a] - dilations[a] * (block[a] - 1) - 1) // strides[a] + 1 for a in range(rank)]
    columns, landed = x.reshape(len(x), -1, *block, *counts), {}
    for n, c, *rest in np.ndindex(*columns.shape):
        pixel = [rest[rank + a] * strides[a] + rest[a] * dilations[a] - pads[a] for a in range(rank)]
        landed.setdefault((n, c, *pixel), []).append(columns[n, c, *rest])

    def element(*index):
        terms = landed.get(index, [])
        return terms[0] if len(terms) == 1 else sum(terms, _zero(context))

    return build((*columns.shape[:2], *image), element)
