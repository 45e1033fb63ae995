"""Other values for a module's inputs, to make its branches on data go the other way."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from refrt.errors import quoted
from refrt.values import dtypes
from refrt.values.arrays import Array

_Change = Callable[[Array], Array]
_SHIFT = 3


def _zeroed_in_part(x: Array) -> Array:
    """As padding does to tokens and to their mask."""
    return x * (np.arange(x.shape[-1]) < (x.shape[-1] + 1) // 2) if x.ndim else x * 0


_OF_FLOATS: dict[str, _Change] = {
    "negated": np.negative,
    "made positive": np.abs,
    "made negative": lambda x: -np.abs(x),
    "shifted up": lambda x: x + _SHIFT * np.abs(x).max() + 1,
    "shifted down": lambda x: x - _SHIFT * np.abs(x).max() - 1,
    "divided by 100": lambda x: x / 100,
    "multiplied by 10": lambda x: x * 10,
    "multiplied by 1,000": lambda x: x * 1000,
    "zeroed in part": _zeroed_in_part,
}
_OF_OTHERS: dict[str, _Change] = {
    "zeroed in part": _zeroed_in_part,
    "raised by 1": lambda x: np.logical_not(x) if x.dtype == dtypes.BOOL else x + 1,
    "set to 1": np.ones_like,
    "set to 0": np.zeros_like,
}


def variations(tensors: Mapping[str, Array]) -> Iterator[tuple[str, dict[str, Array]]]:
    """Each changes one input, and comes with words for that."""
    for name, x in tensors.items():
        for deed, change in (_OF_FLOATS if x.dtype in dtypes.FLOATS else _OF_OTHERS).items() if x.size else ():
            with np.errstate(all="ignore"):
                changed = np.asarray(change(x)).astype(x.dtype)
            if (changed != x).any():
                yield f"with {quoted(name)} {deed}", {name: changed}
