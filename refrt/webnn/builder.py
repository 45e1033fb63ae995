"""The graph builder: inputs, constants and `build`. Its operators are in `operators`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike

from refrt.errors import InvalidInputError, quoted
from refrt.values.arrays import read_only
from refrt.webnn.context import MLContext, MLGraph
from refrt.webnn.descriptors import (
    DATA_TYPES,
    Data,
    DescriptorLike,
    MLOperandDescriptor,
    ShapeOrDescriptor,
    as_array,
    cast_number,
    data_type_name,
    describe,
    fill,
)
from refrt.webnn.operators import AllOperators
from refrt.webnn.ports import Ports
from refrt.webnn.recording import MLOperand, Recording, check_name, value_of
from refrt.webnn.tensor import MLTensor, content_of, own_tensor
from refrt.webnn.tflite import TFLiteOperands, lower_into


def _natural_type(value: object) -> str:
    """An array's own type if WebNN has it. Any other is then refused as not being float32."""
    own = getattr(getattr(value, "dtype", None), "name", None)
    return str(own) if own in DATA_TYPES else "float32"


class MLGraphBuilder(AllOperators):
    """Builds one graph. An operator takes the spec's arguments by position, and its options as keywords.

    Each also takes a `label`, which names it in error messages and in the saved model.
    """

    def __init__(self, context: MLContext) -> None:
        if not isinstance(context, MLContext):
            raise InvalidInputError(
                f"a builder needs a context, not {type(context).__name__}.\nUse ML().create_context()."
            )
        super().__init__(Recording(context))
        self._recording.require_open()
        self.context = context

    def input(self, name: str, shape: ShapeOrDescriptor, data_type: DTypeLike | None = None) -> MLOperand:
        """An input, float32 by default."""
        self._recording.require_open()
        return self._recording.add_input(name, describe(shape, data_type))

    @overload
    def constant(self, tensor: MLTensor, /) -> MLOperand: ...
    @overload
    def constant(self, descriptor: DescriptorLike, buffer: Data, /) -> MLOperand: ...
    @overload
    def constant(self, data_type: str, number: float, /) -> MLOperand: ...
    @overload
    def constant(
        self, value: Data, shape: Iterable[int] | None = None, data_type: DTypeLike | None = None
    ) -> MLOperand: ...

    def constant(self, value: Any, shape: Any = None, data_type: DTypeLike | None = None) -> MLOperand:
        """A copy of an array, or any of the spec's three forms. Python's numbers and lists are float32 by default."""
        self._recording.require_open()
        if isinstance(value, MLTensor | MLOperandDescriptor | Mapping | str) and data_type is not None:
            raise InvalidInputError("constant: the first argument already gives the data type.\nLeave data_type out.")
        if isinstance(value, MLTensor):
            if not own_tensor(self.context, "constant: the tensor", value).constant or shape is not None:
                raise InvalidInputError("constant: it takes a tensor from create_constant_tensor(), and nothing else.")
            array = content_of(value)
        elif isinstance(value, MLOperandDescriptor | Mapping):
            array = fill("constant: the buffer", shape, describe(value, None))
        elif isinstance(value, str):
            array = cast_number("constant: the value", shape, data_type_name(value))
        else:
            name = _natural_type(value) if data_type is None else data_type_name(data_type)
            if shape is None:
                array = as_array("constant: the value", value, name)
            else:
                array = fill("constant: the value", value, MLOperandDescriptor(shape, name))
        return self._recording.add_constant(read_only(np.asarray(array)))

    def lower_tflite(
        self,
        model: str | os.PathLike[str] | bytes,
        inputs: Mapping[str, MLOperand] | None = None,
        *,
        signature: str | None = None,
        output_shapes: Mapping[str, Iterable[int]] | None = None,
    ) -> TFLiteOperands:
        """Add a TFLite model to the graph.

        Args:
            inputs: Operands for any of the model's inputs. The others become inputs of the graph, with size 1 on a
                dynamic axis.
            output_shapes: Needed only for outputs whose shapes depend on values, as after a loop.
        """
        return lower_into(self._recording, model, inputs or {}, signature, output_shapes or {})

    def build(self, outputs: Mapping[str, MLOperand] | MLOperand, *, compile: bool = True) -> MLGraph:
        """The graph that computes `outputs`, which ends the builder's work. One bare operand is named "output".

        Args:
            compile: False puts the compile off until the graph runs, for one that may only be saved or hashed.
        """
        self._recording.require_open()
        named = {"output": outputs} if isinstance(outputs, MLOperand) else outputs
        if not isinstance(named, Mapping) or not named:
            raise InvalidInputError("build: a graph needs at least one output.\nPass a dict from names to operands.")
        for name, operand in named.items():
            what = f"build: output {quoted(check_name('output', name))}"
            if value_of(self._recording.own(what, operand)).producer() is None:
                raise InvalidInputError(f"{what} is an input or a constant.\nPass it through identity() first.")
        model = self._recording.finish(named)
        inputs = {str(value.name): self._recording.inputs[str(value.name)].descriptor for value in model.graph.inputs}
        return MLGraph(self.context, model, Ports(inputs, {name: y.descriptor for name, y in named.items()}), compile)
