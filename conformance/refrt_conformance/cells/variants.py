"""A variant is one way to call an operator. Here recipes register theirs, and each cell picks those that fit it."""

import copy
import functools
import importlib
import pkgutil
import zlib
from collections.abc import Collection, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from refrt.values import dtypes
from refrt.values.dtypes import DType
from refrt_conformance.case import EXACT, Tolerance
from refrt_conformance.cells.grid import Cell, Schema
from refrt_conformance.cells.sources import Source, as_source


class Given:
    """Inputs by position, and attributes or further inputs by their names in the schema.

    An input is a `Source`, plain values, or None. An attribute is a plain value, a `Source` for a tensor or a list, or
    a function of the cell. A keyword serves the versions in which it is an attribute and those in which it is an input.
    It is left out of every version that lacks one of its parts, or needs one more.
    """

    def __init__(self, *inputs: Any, **keywords: Any) -> None:
        self.inputs, self.keywords = inputs, keywords
        self.first_version, self.last_version = 1, 2**31
        self.types: Collection[DType] = dtypes.ALL
        self.output_count = 1
        self.output_type: DType | None = None
        self.tolerance: Tolerance | None = None
        self.is_static = False
        self.prelude: tuple[str, ...] = ()

    def since(self, version: int) -> Self:
        return self._with(first_version=version)

    def until(self, version: int) -> Self:
        return self._with(last_version=version)

    def only(self, types: Collection[DType]) -> Self:
        """For the cells of these types alone."""
        return self._with(types=frozenset(types).intersection(self.types))

    def outputs(self, count: int) -> Self:
        return self._with(output_count=count)

    def giving(self, dtype: DTypeLike) -> Self:
        """For the versions whose first output may have this type."""
        return self._with(output_type=np.dtype(dtype))

    def within(self, tolerance: Tolerance) -> Self:
        """Judged by this, and not by the precision of its types."""
        return self._with(tolerance=tolerance)

    def static(self) -> Self:
        """Always with declared sizes and constant operands, for where onnx's inference errs without them."""
        return self._with(is_static=True)

    def after(self, *nodes: str) -> Self:
        """With these nodes before it, in ONNX's text syntax. The inputs are named x0, x1 and so on."""
        return self._with(prelude=nodes)

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def sources(self, schema: Schema) -> list[Source | None]:
        """The node's inputs in this version, with None for an omitted one."""
        values = list(self.inputs)
        for position, formal in enumerate(schema.inputs):
            if formal.name in self.keywords and formal.name not in schema.attributes:
                values += [None] * (position + 1 - len(values))
                values[position] = self.keywords[formal.name]
        return [None if value is None else as_source(value) for value in values]

    def fits_version(self, schema: Schema, version: int) -> bool:
        sources = self.sources(schema)
        present = {position for position, source in enumerate(sources) if source is not None}
        return (
            self.first_version <= version <= self.last_version
            and len(sources) <= schema.max_inputs
            and self.output_count <= schema.max_outputs
            and schema.required_attributes <= self.keywords.keys()
            and self.keywords.keys() <= {*schema.attributes, *(formal.name for formal in schema.inputs)}
            and all(position in present for position, formal in enumerate(schema.inputs) if formal.required)
            and all(
                source is None or source.dtype is None or source.dtype in schema.input(position).elements
                for position, source in enumerate(sources)
            )
            and (self.output_type is None or self.output_type in schema.outputs[0].elements)
        )

    def fits_type(self, schema: Schema, dtype: DType) -> bool:
        first = self.inputs[0] if self.inputs else None
        return dtype in self.types and (not isinstance(first, Source) or first.spelling(dtype) in schema.first.types)


_VARIANTS: dict[str, list[tuple[str, Given]]] = {}
_EXCUSES: dict[str, str] = {}


def computes(operators: str, /, **variants: Given) -> None:
    """Register variants for operators, whose names are parted by spaces. The first that fits is a cell's main one."""
    for operator in operators.split():
        _VARIANTS.setdefault(operator, []).extend(variants.items())


def moves(operators: str, /, **variants: Given) -> None:
    """The same for operators that never round, so that their results must be exact."""
    computes(operators, **{name: call.within(EXACT) for name, call in variants.items()})


def excuse(operator: str, reason: str) -> None:
    """Say why the operator's variants leave some of its cells empty."""
    _EXCUSES[operator] = reason


def why_empty(cell: Cell) -> str:
    if cell.schema.deprecated:
        return "This version is deprecated, so onnx's checker refuses every model that holds it."
    return _EXCUSES.get(cell.operator, "No recipe covers this operator version and type.")


def all_variants() -> Iterator[tuple[str, str, Given]]:
    """The operator, name and call of every variant."""
    _load_recipes()
    for operator, variants in _VARIANTS.items():
        for name, call in variants:
            yield operator, name, call


def variants_for(cell: Cell) -> dict[str, Given]:
    """An operator's newest version gets every variant on every type, and an older one on its most common types.

    Each other cell gets its main variant, those made for its type alone, and one more, which keeps the suite quick.
    """
    schema = cell.schema
    if schema.deprecated:
        return {}
    fitting = [
        (name, call)
        for name, call in _for_version(schema, cell.operator, cell.version)
        if call.fits_type(schema, cell.dtype)
    ]
    if len(fitting) <= 2 or schema.newest or cell.dtype in _common_types(schema):
        return dict(fitting)
    chosen = 0, 1 + zlib.crc32(cell.name.encode()) % (len(fitting) - 1)
    return {name: call for position, (name, call) in enumerate(fitting) if position in chosen or len(call.types) == 1}


def _common_types(schema: Schema) -> tuple[DType, ...]:
    return schema.first.elements[0], dtypes.INT64  # float32 comes first wherever it is allowed.


@functools.cache
def _for_version(schema: Schema, operator: str, version: int) -> list[tuple[str, Given]]:
    _load_recipes()
    return [(name, call) for name, call in _VARIANTS.get(operator, ()) if call.fits_version(schema, version)]


@functools.cache
def _load_recipes() -> None:
    package = importlib.import_module(f"{__package__}.recipes")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
