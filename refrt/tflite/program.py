"""What the lowerings of a model's operators share: the graph, and the variables that carry state from call to call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from refrt.errors import UnsupportedError, quoted
from refrt.tflite.graph import Graph, Term
from refrt.tflite.inference import Shape
from refrt.tflite.operand import Operand, common_shape, expect


class Program(ABC):
    """One attempt at lowering. `state_shapes` overrides the shapes of variables that are known to change theirs."""

    def __init__(self, state_shapes: Mapping[str, Shape | None], reference_rounding: bool) -> None:
        self.graph = Graph()
        self.reference_rounding = reference_rounding
        """Rescale in fixed point like LiteRT's reference kernels, even where ONNX has a quicker operator."""
        self.variables: dict[str, Term] = {}
        """The present value of each variable that has been assigned in this call."""
        self.initial: dict[str, Term] = {}
        """Each variable's constant value before the first call."""
        self.state: dict[str, Term] = {}
        """The graph input of each variable that is read before it is assigned."""
        self._state_shapes = state_shapes

    @abstractmethod
    def run(self, subgraph: int, arguments: Sequence[Operand]) -> list[Operand]:
        """Lower a subgraph on these inputs, for its outputs."""

    def initialize(self, subgraph: int) -> None:
        """Run a subgraph that gives variables their first values. It runs now, so that no call has to."""
        outer, self.variables = self.variables, {}
        folder = self.graph.folder
        folded_weights, folder.folds_weights = folder.folds_weights, True
        self.run(subgraph, [])
        folder.folds_weights = folded_weights
        assigned, self.variables = self.variables, outer
        for name, value in assigned.items():
            if value.constant is None:
                raise UnsupportedError(f"the first value of variable {quoted(name)} is not a constant.")
            self.initial.setdefault(name, value)

    def has_value(self, variable: str) -> bool:
        return variable in self.variables or variable in self.initial

    def read(self, variable: str) -> Term:
        expect(self.has_value(variable), f"it reads variable {quoted(variable)} before anything is assigned to it.")
        if variable in self.variables:
            return self.variables[variable]
        if variable not in self.state:
            self.state[variable] = Term(self.graph, self.initial[variable].dtype, self._assumed_shape(variable))
        return self.state[variable]

    def loosened_shapes(self) -> dict[str, Shape | None]:
        """For each variable that leaves the call with a shape that it was not assumed to have, one that fits both."""
        loosened = {}
        for variable, entering in self.state.items():
            # Not the term's own shape, which the file's declarations may have narrowed again.
            assumed = self._assumed_shape(variable)
            if (shape := common_shape(Term(self.graph, entering.dtype, assumed), self.read(variable))) != assumed:
                loosened[variable] = shape
        return loosened

    def _assumed_shape(self, variable: str) -> Shape | None:
        return self._state_shapes.get(variable, self.initial[variable].shape)
