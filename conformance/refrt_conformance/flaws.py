"""How wrong a wrong result is, output by output, so that a known fault cannot hide a new one."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refrt.errors import quoted
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt_conformance.case import Content, Tolerance
from refrt_conformance.comparison import StructureError, close, paired_tensors, widened
from refrt_conformance.distance import distances, l2_norm
from refrt_conformance.results import Flaw, Flaws, printable

_MUCH = 4
"""The factor by which a measure must grow to count. Processors and thread counts move it a little."""
_LARGEST_ERROR = 1e300


def measure(content: Content, number: int, outputs: Sequence[Any]) -> dict[str, Flaw]:
    """The flaws of the outputs that miss their tolerance in the data set of that number."""
    expected, suffix = content.data_sets[number].expected, f" in data set {number}" if number else ""
    places = [printable(str(value.name)) + suffix for value in content.model.graph.output]
    if len(outputs) != len(expected):
        return dict.fromkeys(places, Flaw(form=True))
    found = (_of_output(got, wanted, content.tolerance) for got, wanted in zip(outputs, expected, strict=True))
    return {place: flaw for place, flaw in zip(places, found, strict=True) if flaw != Flaw()}


def _of_output(got: Any, wanted: Any, tolerance: Tolerance) -> Flaw:
    try:
        parts = [_of_tensor(own, due, tolerance) for _, own, due in paired_tensors([got], [wanted])]
    except StructureError:
        if not (_holds_reals(got) and _holds_reals(wanted) and got.size == wanted.size):
            return Flaw(form=True)
        own, due = widened(got).ravel(), widened(wanted).ravel()
        return dataclasses.replace(_of_output(own, due, tolerance), mislabeled=True)
    error = max((part.error for part in parts), default=0.0)
    return Flaw(sum(part.wrong for part in parts), float(f"{error:.2g}"), sum(part.not_finite for part in parts))


def _holds_reals(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype in {*dtypes.FLOATS, *dtypes.INTEGERS, dtypes.BOOL}


def _of_tensor(got: Array, wanted: Array, tolerance: Tolerance) -> Flaw:
    wrong = ~close(got, wanted, tolerance)
    apart = distances(got[wrong], wanted[wrong])
    finite = np.isfinite(apart)
    due = np.ones(wanted.shape) if wanted.dtype == dtypes.STRING else widened(wanted)
    error = min(l2_norm(apart[finite]), _LARGEST_ERROR) / (l2_norm(due[np.isfinite(due)]) or 1.0)
    return Flaw(int(wrong.sum()), min(error, _LARGEST_ERROR), int((~finite).sum()))


def worsening(before: Flaws | None, now: Flaws | None) -> str:
    """The first way in which `now` is much worse. It is empty if there is none, or if either is not measured."""
    if before is None or now is None:
        return ""
    found = ((place, _growth(before.get(place), flaw)) for place, flaw in now.items())
    return next((f"output {quoted(place)} {words}" for place, words in found if words), "")


def _growth(before: Flaw | None, now: Flaw) -> str:
    if before is None:
        return "was right before"
    if before.form:
        return ""
    if now.form and before.mislabeled:
        return "had the right number of elements before"
    if now.form or now.mislabeled > before.mislabeled:
        return "had the right type and shape before"
    if now.not_finite > _MUCH * before.not_finite:
        return f"has {now.not_finite:,} elements that are wrong by a NaN or an infinity, up from {before.not_finite:,}"
    if now.wrong > _MUCH * before.wrong:
        return f"has {now.wrong:,} wrong elements, up from {before.wrong:,}"
    # A NaN that has become a wrong number adds to the error, but is no worse.
    if now.error > _MUCH * before.error and now.not_finite >= before.not_finite:
        return f"has the relative error {now.error:g}, up from {before.error:g}"
    return ""


def as_data(flaws: Flaws) -> dict[str, dict[str, Any]]:
    """For JSON and TOML. Measures that are zero are left out."""
    return {place: {key: value for key, value in vars(flaw).items() if value} for place, flaw in flaws.items()}


def from_data(data: Any) -> dict[str, Flaw]:
    """Raises a ValueError for what `as_data` could not have given."""
    keys = {field.name for field in dataclasses.fields(Flaw)}
    if not isinstance(data, Mapping) or not all(isinstance(entry, Mapping) for entry in data.values()):
        raise ValueError("it does not give a table for each wrong output")
    for entry in data.values():
        for key, value in entry.items():
            if key not in keys or not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise ValueError(f"{quoted(key)} is no measure with a finite value of 0 or more")
    return {place: Flaw(**entry) for place, entry in data.items()}
