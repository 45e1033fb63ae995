"""The three ways in which shapes meet: in both directions, in one, and by the attributes of opsets 1 to 6."""

from collections.abc import Callable

import numpy as np

from refrt import limits
from refrt.errors import InvalidInputError
from refrt.ops.checks import require
from refrt.ops.operands import require_broadcast
from refrt.ops.registry import op
from refrt.values.arrays import Array

_Binary = Callable[[Array, Array], Array]


def broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        shown = " and ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise InvalidInputError(f"the shapes {shown} do not broadcast.") from None


def check_broadcast(*inputs: Array) -> None:
    """Refuse shapes that do not broadcast, or that broadcast to a result too large to hold."""
    shapes = {x.shape for x in inputs if x.size != 1}
    if len(shapes) > 1:
        shape = broadcast_shape(*(x.shape for x in inputs))
        limits.check_tensor_size(shape, inputs[-1].itemsize)


def require_same_shape(first: Array, *others: Array) -> None:
    for x in others:
        require(
            x.shape == first.shape,
            f"it does not broadcast here, so the shapes {list(first.shape)} and {list(x.shape)} must be equal.",
        )


def _aligned(a: Array, b: Array, axis: int | None, broadcast: int) -> Array:
    """`b`, reshaped so that NumPy lines it up with `a` as opsets 1 to 6 do: from `axis` on, or else at the end."""
    if not broadcast:
        require_same_shape(a, b)
        return b
    if axis is not None and b.size != 1:
        trailing = a.ndim - b.ndim - (axis + a.ndim if axis < 0 else axis)
        require(
            0 <= trailing <= a.ndim - b.ndim,
            f"the shape {list(b.shape)} does not fit into {list(a.shape)} from axis {axis} on.",
        )
        b = b.reshape(b.shape + (1,) * trailing)
    require_broadcast("the second input", b, a.shape)
    return b


def binary_op(name: str, *, since: int = 1) -> Callable[[_Binary], _Binary]:
    """Register a function of two arrays as an operator that broadcasts in the way of each of its versions."""

    def register(function: _Binary) -> _Binary:
        def multidirectional(a: Array, b: Array) -> Array:
            # The usual cases are told apart first: the full check would cost more than most of these operators do.
            if b.size != 1 and a.shape[a.ndim - b.ndim :] != b.shape:
                check_broadcast(a, b)
            return function(a, b)

        def by_attributes(a: Array, b: Array, *, axis: int | None, broadcast: int) -> Array:
            return function(a, _aligned(a, b, axis, broadcast))

        op(name, since=max(since, 7))(multidirectional)
        if since < 7:
            op(name, since=since, until=6)(by_attributes)
        return function

    return register
