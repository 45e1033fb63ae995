"""Recipes for sequences and strings. Fast providers leave them to others, so they cut a graph into partitions."""

from refrt.values import dtypes
from refrt_conformance.fuzz.builder import Builder
from refrt_conformance.fuzz.elementwise import epilogue
from refrt_conformance.fuzz.terms import FuzzTerm, require

_MAX_ITEMS = 12
_WORDS = ("", "a", "b", "ab", "two words", "größe", "7")


def sequence(b: Builder) -> FuzzTerm:
    """A tensor is taken apart or gathered into a sequence, which is edited, and then read."""
    x = b.pick(range(1, 5), floats=False, fits=lambda x: min(map(min, x.shape)) > 0)
    axis = b.axis(x)
    if b.chance(0.5):
        require(max(x.shape[axis]) <= _MAX_ITEMS)
        items = b.node("SplitToSequence", x, b.constant(b.between(1, 3)) if b.chance(0.5) else None, axis=axis)
    else:
        items = b.node("SequenceConstruct", *(_alike(b, x) for _ in range(b.between(1, 3))))
    for _ in range(b.between(0, 2)):
        if b.chance(0.7):
            items = b.node("SequenceInsert", items, _alike(b, x), _position(b, items) if b.chance(0.5) else None)
        elif min(map(len, items.arrays)) > 1:
            items = b.node("SequenceErase", items, _position(b, items) if b.chance(0.5) else None)
    match b.between(0, 4):
        case 0:
            return b.node("Add", x, b.cast(b.node("SequenceLength", items), x.dtype))
        case 1 | 2:
            return epilogue(b, b.node("SequenceAt", items, _position(b, items)))
    return epilogue(b, b.node("ConcatFromSequence", items, axis=axis, new_axis=1 if b.chance(0.2) else None))


def _alike(b: Builder, x: FuzzTerm) -> FuzzTerm:
    """A value of x's type and shape. It may be x itself, which a runtime must then not free or overwrite."""
    return b.existing(lambda y: (y.dtype, y.shape) == (x.dtype, x.shape)) or b.weights(x.shape, x.dtype, fed=0.5)


def _position(b: Builder, items: FuzzTerm) -> FuzzTerm:
    length = min(map(len, items.arrays))
    return b.constant(b.between(-length, length - 1))


def text(b: Builder) -> FuzzTerm:
    """Numbers choose among words. Those are joined and moved, and come back as a mask or stay as an output."""
    x = b.pick(range(1, 4), floats=False)
    words = b.constant(b.random.sample(_WORDS, 4), dtypes.STRING)
    chosen = b.node("Gather", words, b.indices(x.shape, b.as_size(4)))
    if x.dtype in dtypes.INTEGERS and b.chance(0.6):
        chosen = b.cast(x, dtypes.STRING)
        if b.chance(0.5):
            return b.cast(chosen, x.dtype)
    if b.chance(0.4):
        chosen = b.node("Where", b.input(x.shape, bool), chosen, _word(b))
    if b.opset >= 20 and b.chance(0.5):
        chosen = b.node("StringConcat", chosen, _word(b))
    if b.opset < 19 or b.chance(0.3):
        b.node("Concat", chosen, chosen, axis=b.axis(x))
        return x
    return b.node("Where", b.node("Equal", chosen, _word(b)), x, b.weights([], x.dtype))


def _word(b: Builder) -> FuzzTerm:
    return b.constant(b.choice(_WORDS), dtypes.STRING)
