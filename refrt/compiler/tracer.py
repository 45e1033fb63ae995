"""Follows a partition's nodes for one set of inputs, and makes a trace that holds for all that pass its guards."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from refrt import limits
from refrt.compiler import shape_arithmetic
from refrt.compiler.backend import Backend
from refrt.compiler.claims import is_dequantized_weight
from refrt.compiler.ir.anchors import Scattered
from refrt.compiler.ir.assembly import Assembled, Symbolic, from_sizes, sizes_in
from refrt.compiler.ir.sizes import Dim, Shape, Size, Sizes, hint, product, same
from refrt.compiler.ir.tensors import HALVES, MAX_FOLDED, Apply, Constant, Moved, Source, Tensor, need
from refrt.compiler.ir.views import Buffer, View, dense_strides
from refrt.compiler.lowering.quantization import dequantized_weights
from refrt.compiler.lowering.table import LOWERINGS, Site
from refrt.compiler.region import Region
from refrt.compiler.scheduler import Scheduler
from refrt.compiler.weights import constant_of
from refrt.errors import LimitError
from refrt.model import graphs
from refrt.ops.failures import located
from refrt.ops.kernel import Kernel
from refrt.passes.nodes import Semantics
from refrt.values import dtypes
from refrt.values.arrays import Array

_MAKE_SIZES = frozenset({"Expand", "ConstantOfShape", "Range", "Tile", "Pad"})


class Offer(NamedTuple):
    """A caller's buffer for an output: its place among the run's arrays, and the input that it also holds."""

    position: int
    aliases: int | None
    may_overwrite: bool = False


@dataclass(frozen=True)
class Output:
    dtype: dtypes.DType
    shape: Shape
    offer: Offer | None
    """The caller's buffer if it is written there. Otherwise the run allocates it, after its other arrays."""
    content: Sequence[Dim] | None = None
    """Its elements, if the host knows them. It then has no array among the run's."""


class _Widened(Apply):
    """A 16-bit float as float32. A view of it is taken of the narrow tensor, so that the wide one needs no memory."""

    def __init__(self, narrow: Tensor) -> None:
        super().__init__("cast", [narrow], dtypes.FLOAT32)

    def moved(self, shape: Shape, move: Callable[[View], View | None]) -> Tensor:
        return _Widened(self.inputs[0].moved(shape, move))


class Tracer:
    """`arrays` are the region's inputs, followed by the buffers that `offers` name."""

    def __init__(self, backend: Backend, arrays: Sequence[Array]) -> None:
        self.sizes = Sizes()
        self._backend, self._arrays = backend, arrays
        self._tensors: dict[Tensor, None] = {}  # Each after those that it reads.
        self._values: dict[ir.Value, Tensor] = {}
        self._wide: dict[Tensor, Tensor] = {}
        self._named_sizes: dict[str, Dim] = {}

    def trace(self, region: Region, offers: Sequence[Offer | None]) -> list[Output]:
        """The back end is left holding the commands."""
        by_value = set(region.inputs_read_as_sizes())
        for position, value in enumerate(region.inputs):
            need(self._arrays[position].dtype == graphs.dtype_of(value), "an input has another type than was inferred")
            if (producer := value.producer()) and is_dequantized_weight(producer):  # Another partition shares it.
                (tensor,) = self._lower(producer, Semantics().kernel(producer))
            else:
                tensor = self._content(position) if position in by_value else Source(self._external(position, value))
            self._define(value, tensor, ("", ""))
        for output, offer in zip(region.outputs, offers, strict=True):
            if offer and offer.may_overwrite and offer.aliases is not None:
                held, writer = region.inputs[offer.aliases], output.producer()
                self._values[held].is_overwritable = graphs.is_read_once(held) and writer in held.consumers()
        for node, kernel in region.nodes:
            try:
                self._follow(node, kernel)
            except LimitError as error:
                raise located(error, graphs.describe_node(node)) from error
        return self._schedule(region, offers)

    def _schedule(self, region: Region, offers: Sequence[Offer | None]) -> list[Output]:
        results = [self._values[value] for value in region.outputs]
        known = {t: content for t in results if self._backend.has_own_memory and (content := _known_content(t))}
        scheduler = Scheduler(self._backend, list(self._tensors), [t for t in results if t not in known])
        targets = [
            self._target(scheduler, region, t, offer) if offer and t not in known else None
            for t, offer in zip(results, offers, strict=True)
        ]
        scheduler.run()
        outputs: list[Output] = []
        fresh = itertools.count(len(self._arrays))
        for tensor, offer, target in zip(results, offers, targets, strict=True):
            if tensor in known:
                outputs.append(Output(tensor.dtype, tensor.shape, None, known[tensor]))
                continue
            self._backend.commands.label = tensor.label or ("", "")
            self._deliver(scheduler.view(tensor), target or _dense_view(Buffer(external=next(fresh)), tensor))
            outputs.append(Output(tensor.dtype, tensor.shape, offer if target else None))
        return outputs

    # Inputs

    def _external(self, position: int, value: ir.Value | None) -> View:
        array, source = self._arrays[position], f"x[{position}]"
        declared = value.shape if value is not None and value.producer() is None else None
        known = declared if declared is not None and len(declared) == array.ndim else [None] * array.ndim
        shape = tuple(
            self._size(f"{source}.shape[{axis}]", size, named, is_first=axis == 0)
            for axis, (size, named) in enumerate(zip(array.shape, known, strict=True))
        )
        strides = dense_strides(shape)
        if not self.sizes.symbol(f"int({source}.flags.c_contiguous)", int(array.flags.c_contiguous)):
            steps = [stride // array.itemsize for stride in array.strides]
            symbols = [self.sizes.symbol(f"{source}.strides[{a}]//{array.itemsize}", s) for a, s in enumerate(steps)]
            strides = tuple(step if step in (0, 1) and s == step else s for step, s in zip(steps, symbols, strict=True))
        return View(Buffer(external=position), array.dtype, shape, strides)

    def _size(self, source: str, size: int, declared: int | ir.SymbolicDim | None, is_first: bool) -> Dim:
        """A size stays symbolic unless it is declared, is 0, or is a 1 that is likely there to broadcast."""
        symbol = self.sizes.symbol(source, size)
        is_fixed = isinstance(declared, int) or size == 0 or (size == 1 and declared is None and not is_first)
        if is_fixed and symbol == size:
            return size
        need(symbol > 0, "a size is 0")
        name = declared.value if isinstance(declared, ir.SymbolicDim) else None
        namesake = self._named_sizes.setdefault(name, symbol) if name else symbol
        return namesake if namesake == symbol else symbol

    def _content(self, position: int) -> Tensor:
        array = self._arrays[position]
        need(array.size <= shape_arithmetic.MAX_ELEMENTS, "an input that decides shapes is large")
        for axis, size in enumerate(array.shape):
            self._size(f"x[{position}].shape[{axis}]", size, size, is_first=False)
        elements = np.empty(array.size, object)
        for index, element in enumerate(array.flat):
            symbol = self.sizes.symbol(f"int(x[{position}].item({index}))", int(element))
            elements[index] = bool(symbol) if array.dtype == dtypes.BOOL else symbol
        return from_sizes(elements.reshape(array.shape), array.dtype)

    # Nodes

    def _follow(self, node: ir.Node, kernel: Kernel) -> None:
        label = graphs.node_name(node), graphs.operator_name(node)
        for value, result in zip(node.outputs, self._lower(node, kernel), strict=False):
            tensor = self._stored_as(result, graphs.dtype_of(value) or result.dtype)
            tensor.is_shared |= not graphs.is_read_once(value)
            self._define(value, tensor, label)

    def _stored_as(self, result: Tensor, dtype: dtypes.DType) -> Tensor:
        narrows = dtype in HALVES and dtype != result.dtype and self._backend.stores_halves
        if narrows and isinstance(result, Moved) and result.inputs[0] not in self._tensors:
            return self._stored_as(result.inputs[0], dtype).moved(result.shape, result.move)
        return result.cast(dtype)

    def _widened(self, x: Tensor) -> Tensor:
        if self._backend.stores_halves and not isinstance(x, Constant):
            return _Widened(x)
        if not (isinstance(x, Apply) and x.op == "cast" and x.is_shared):
            return x.cast(dtypes.FLOAT32)
        if x not in self._wide:  # With one reader, the kernel that rounds a result also widens it.
            self._wide[x] = x.cast(dtypes.FLOAT32)
            self._wide[x].is_shared = True
        return self._wide[x]

    def _define(self, value: ir.Value, tensor: Tensor, label: tuple[str, str]) -> None:
        limits.check_tensor_size(map(hint, tensor.shape), tensor.dtype.itemsize)
        # As a guard too: a broadcast tensor takes no memory, but a kernel would range over it for days.
        need(product(tensor.shape) * tensor.dtype.itemsize <= limits.MAX_TENSOR_BYTES, "a tensor is too large")
        self._values[value] = tensor
        pending = [(tensor, False)]
        while pending:
            current, expanded = pending.pop()
            if expanded:
                current.label = current.label or label
                self._tensors[current] = None
            elif current not in self._tensors:
                pending += [(current, True), *((source, False) for source in reversed(current.inputs))]

    def _operand(self, value: ir.Value | None) -> Tensor | None:
        if value is not None and value not in self._values:
            assert value.const_value is not None
            self._values[value] = constant_of(value.const_value)
        return None if value is None else self._values[value]

    def _lower(self, node: ir.Node, kernel: Kernel) -> Sequence[Tensor]:
        inputs = [self._operand(value) for value in node.inputs]
        given = [tensor for tensor in inputs if tensor is not None]
        constants = [tensor for tensor in given if isinstance(tensor, Constant)]
        if is_dequantized_weight(node):
            return [dequantized_weights(node, kernel, constants)]
        if len(constants) == len(given) and node.op_type not in _MAKE_SIZES and _is_small(constants, MAX_FOLDED):
            contents = [tensor.load() if isinstance(tensor, Constant) else None for tensor in inputs]
            return [Constant.of(result) for result in kernel(*contents)]
        known = all(isinstance(tensor, Constant | Symbolic) for tensor in given)
        if known and shape_arithmetic.covers(node) and _is_small(given, shape_arithmetic.MAX_ELEMENTS):
            return shape_arithmetic.evaluate(node, kernel, inputs)
        return self._call_lowering(node, kernel, inputs)

    def _call_lowering(self, node: ir.Node, kernel: Kernel, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        lowering = LOWERINGS[node.domain, node.op_type]
        arguments: list[Any] = []
        for position, tensor in enumerate(inputs):
            name = lowering.input_name(position)
            if tensor is not None and name in lowering.sizes:
                need(sum(size != 1 for size in tensor.shape) <= 1, f"{name} is no list")
                arguments.append(list(sizes_in(tensor).flat))
                continue
            need(tensor is None or name not in lowering.constants or isinstance(tensor, Constant), f"{name} varies")
            widens = tensor is not None and lowering.widen and tensor.dtype in HALVES
            arguments.append(self._widened(tensor) if tensor is not None and widens else tensor)
        site = Site(node, kernel.signature.version, self._backend)
        offered = kernel.attributes | {"site": site, "prepared": kernel.bound}
        keywords = {name: value for name, value in offered.items() if name in lowering.parameters}
        result = lowering.function(*arguments, **keywords)
        return result if isinstance(result, tuple) else (result,)

    # Outputs

    def _target(self, scheduler: Scheduler, region: Region, tensor: Tensor, offer: Offer) -> View | None:
        """The corner of the caller's buffer that the output goes to, if it fits and no input suffers."""
        array = self._arrays[offer.position]
        if array.dtype != tensor.dtype or array.ndim != tensor.rank or tensor.is_empty:
            return None
        room = self._external(offer.position, None)
        if any(size > capacity for size, capacity in zip(tensor.shape, room.shape, strict=True)):
            return None
        target = replace(room, shape=tensor.shape)
        placeable = (
            isinstance(tensor, Assembled | Scattered)
            and not isinstance(tensor, Symbolic)
            and not scheduler.is_placed(tensor)
        )
        held = None if offer.aliases is None else self._values[region.inputs[offer.aliases]]
        if held is None or held.is_empty:
            if placeable:
                scheduler.place(tensor, target)
            return target
        overwrites = isinstance(tensor, Scattered) and tensor.may_overwrite and held.is_overwritable
        base = tensor.inputs[0] if overwrites else tensor
        if not placeable or not _starts_with(base, target, held):
            return None
        scheduler.place(tensor, target)
        scheduler.place(base, target, holds_first_part=True)
        return target

    def _deliver(self, view: View, target: View) -> None:
        """An output that fills a buffer of the arena is computed in the target's memory instead."""
        buffer = view.buffer
        if any(same(size, 0) for size in view.shape) or buffer is target.buffer:
            return
        if buffer and buffer.array is None and buffer.external is None and not (buffer.overread or buffer.is_fixed):
            whole = same(view.offset, 0) and same(buffer.size, product(view.shape) * view.dtype.itemsize)
            if whole and view.is_contiguous and target.is_contiguous and target.buffer is not None:
                buffer.external = target.buffer.external
                return
        self._backend.launch_copy(view, target)


def _known_content(tensor: Tensor) -> list[Dim]:
    is_shape = tensor.dtype in shape_arithmetic.TYPES and _is_small([tensor], shape_arithmetic.MAX_ELEMENTS)
    elements = sizes_in(tensor).flat if is_shape and isinstance(tensor, Constant | Symbolic) else ()
    return [element if isinstance(element, Size) else int(element) for element in elements]


def _dense_view(buffer: Buffer, tensor: Tensor) -> View:
    return View(buffer, tensor.dtype, tensor.shape, dense_strides(tensor.shape))


def _starts_with(tensor: Tensor, target: View, held: Tensor) -> bool:
    """Whether the input `held`, which starts where the target does, is the tensor or its first part, in its place."""
    first, place = (tensor.inputs[0], tensor.places[0](target)) if isinstance(tensor, Assembled) else (tensor, target)
    if not isinstance(held, Source) or first is not held:
        return False
    steps = zip(place.shape, place.strides, held.view.strides, strict=True)
    return same(place.offset, 0) and all(ours == theirs or size == 1 for size, ours, theirs in steps)


def _is_small(tensors: Sequence[Tensor], most: int) -> bool:
    return math.prod(max(hint(product(tensor.shape)), 1) for tensor in tensors) <= most**2 and all(
        hint(product(tensor.shape)) <= most for tensor in tensors
    )
