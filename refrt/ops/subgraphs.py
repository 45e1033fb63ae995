"""How a kernel sees the graphs among its attributes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from refrt.values.arrays import Value
from refrt.values.dtypes import DType


class DeclaredInput(NamedTuple):
    """What a subgraph says of one of its inputs. None stands for a type, a rank or a size that it leaves open."""

    name: str
    dtype: DType | None
    shape: tuple[int | None, ...] | None


class Subgraph(Protocol):
    """How a graph attribute reaches a kernel. Values from enclosing scopes are already bound."""

    @property
    def declared_inputs(self) -> Sequence[DeclaredInput]:
        """Each input's declaration. A body that is a Python function has none."""

    @property
    def declared_outputs(self) -> Sequence[tuple[DType | None, tuple[int | None, ...] | None]]:
        """Each output's element type and shape, as far as they are known without running."""

    def __call__(self, *inputs: Value) -> Sequence[Value]: ...
