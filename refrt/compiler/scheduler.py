"""Gives tensors their memory and their commands, in order."""

from collections.abc import Sequence
from dataclasses import replace

from refrt.compiler.backend import Backend, Scoring
from refrt.compiler.fusion import Group, find_users, form_groups
from refrt.compiler.ir.anchors import Scattered, ValueProduct
from refrt.compiler.ir.assembly import Assembled, Symbolic
from refrt.compiler.ir.formula import FormulaTerm, Sink
from refrt.compiler.ir.sizes import Dim, same, shapes_match
from refrt.compiler.ir.tensors import (
    Apply,
    Constant,
    Moved,
    Number,
    Order,
    Reduce,
    Source,
    Take,
    Tensor,
    need,
)
from refrt.compiler.ir.views import View, dense_strides
from refrt.values import dtypes


class Scheduler:
    """It serves the back end as its `Operands`."""

    def __init__(self, backend: Backend, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """`tensors` has each tensor after those that it reads."""
        self._backend, self._commands = backend, backend.commands
        self._users = find_users(tensors, outputs)
        self._tensors = [tensor for tensor in tensors if tensor in self._users]
        self._groups = form_groups(self._tensors, self._users, backend)
        self._views: dict[Tensor, View] = {}
        self._copies: dict[tuple[Tensor, tuple[int, ...]], View] = {}
        self._in_place: set[tuple[Tensor, int]] = set()

    def is_placed(self, tensor: Tensor) -> bool:
        return tensor in self._views

    def place(self, tensor: Tensor, view: View, holds_first_part: bool = False) -> None:
        """Assemble or scatter a tensor in the given memory."""
        self._views[tensor] = view
        if holds_first_part:
            self._in_place.add((tensor, 0))

    def run(self) -> None:
        for tensor in reversed(self._tensors):
            if isinstance(tensor, Assembled):
                self._nest(tensor)
        for tensor in self._tensors:
            need(tensor.is_empty or not any(t.is_empty for t in tensor.inputs), "an operand is empty")
            group = self._groups.get(tensor)
            self._commands.label = ((group and group.anchor) or tensor).label or ("", "")
            if tensor.is_empty:
                self._views.setdefault(tensor, self._commands.allocate(tensor.dtype, tensor.shape))
            elif isinstance(tensor, Moved):
                self._views[tensor] = self._move(tensor)
            elif isinstance(tensor, Assembled) and not (isinstance(tensor, Symbolic) and not tensor.rank):
                self._assemble(tensor)
            elif group is not None and group.root is tensor and not group.is_attention:
                self._compute(group)

    def _nest(self, whole: Assembled) -> None:
        """Parts that are assembled for it alone are assembled within it, or a chain would copy all it has each time."""
        for index, part in enumerate(whole.inputs):
            nests = type(part) is type(whole) is Assembled and part.order == whole.order and not whole.is_empty
            if nests and self._users[part] == [whole] and not self.is_placed(part):
                place = whole.places[index](self.view(whole))
                if shapes_match(place.shape, part.shape):
                    self._views[part] = place
                    self._in_place.add((whole, index))

    def view(self, tensor: Tensor) -> View:
        if tensor not in self._views:
            if isinstance(tensor, Constant):
                self._views[tensor] = self._backend.constant(tensor)
            elif isinstance(tensor, Symbolic) and not tensor.rank:
                return self.view(tensor.inputs[0])
            elif isinstance(tensor, Source):
                return tensor.view
            else:
                is_output = None in self._users[tensor] and isinstance(tensor, Assembled | Scattered)
                self._views[tensor] = self._commands.allocate(
                    tensor.dtype, tensor.shape, None if is_output else tensor.order
                )
        return self._views[tensor]

    def stored(self, tensor: Tensor) -> View:
        view = self.view(tensor)
        return view if view.buffer is not None else self.copy(tensor, range(tensor.rank))

    def dense(self, tensor: Tensor, order: Order) -> View:
        view = self.view(tensor)
        return view if view.buffer is not None and view.is_dense_along(order[-1]) else self.copy(tensor, order)

    def copy(self, tensor: Tensor, order: Order) -> View:
        key = tensor, tuple(order)
        if key not in self._copies:
            self._copies[key] = self._commands.allocate(tensor.dtype, tensor.shape, order)
            self._backend.launch_copy(self.view(tensor), self._copies[key])
        return self._copies[key]

    def scoring(self, product: ValueProduct) -> Scoring | None:
        group = self._groups.get(product.left)
        if group is None or not group.is_attention:
            return None
        assert isinstance(group.anchor, ValueProduct)
        return Scoring(
            group.anchor, self._sink(group, View(None, product.dtype, group.shape, dense_strides(group.shape)))
        )

    def _sink(self, group: Group, out: View) -> Sink:
        return _FormulaWriter(self, group).finish(out)

    def _move(self, tensor: Moved) -> View:
        (source,) = tensor.inputs
        view = tensor.move(self.view(source)) or tensor.move(self.copy(source, range(source.rank)))
        assert view is not None
        return view

    def _assemble(self, tensor: Assembled) -> None:
        whole = self.view(tensor)
        for index, (part, place) in enumerate(zip(tensor.inputs, tensor.places, strict=True)):
            target = place(whole)
            if (tensor, index) not in self._in_place and not any(same(size, 0) for size in target.shape):
                self._backend.launch_copy(self.view(part).broadcast(target.shape), target)

    def _compute(self, group: Group) -> None:
        sink = self._sink(group, self._destination(group))
        if group.anchor is not None:
            self._backend.launch_anchor(group.anchor, self, sink)
        else:
            self._backend.launch_formula(sink, group.axis)

    def _destination(self, group: Group) -> View:
        """A part of an assembled tensor, or what updates are scattered over, is computed straight into its place."""
        root = group.root
        user, *others = self._users[root]
        underlies = isinstance(user, Scattered) and user.inputs[0] is root and self._groups[user].root is user
        if user and underlies and not others and _suits(group, self.view(user)):
            self._views[root] = self.view(user)
        if root in self._views:
            return self._views[root]
        if isinstance(user, Assembled) and not others and root.rank:
            index = user.positions[root]
            place = user.places[index](self.view(user))
            if _suits(group, place):
                self._in_place.add((user, index))
                self._views[root] = place
                return place
        plain = self._commands.allocate(root.dtype, root.shape)
        is_result = user is None and not others and group.anchor is None and _suits(group, plain)
        order = (group.anchor or root).order
        self._views[root] = plain if is_result else self._commands.allocate(root.dtype, root.shape, order)
        return self._views[root]


def _suits(group: Group, view: View) -> bool:
    """Whether the group can write there in whole vectors. Otherwise a transposing copy afterwards is quicker."""
    order = (group.anchor or group.root).order
    along = [axis for axis in order if not same(view.shape[axis], 1)]
    return not along or view.is_dense_along(order[-1] if group.anchor else along[-1])


class _FormulaWriter:
    """Spells a group as a formula and its operands."""

    def __init__(self, scheduler: Scheduler, group: Group) -> None:
        self._scheduler, self._group = scheduler, group
        self._terms: list[FormulaTerm] = []
        self._operands: list[View] = []
        self._numbers: dict[Tensor, int] = {}

    def finish(self, out: View) -> Sink:
        self._term(self._group.root)
        return Sink(tuple(self._terms), tuple(self._operands), out.broadcast(self._group.shape))

    def _add(self, term: FormulaTerm) -> int:
        self._terms.append(term)
        return len(self._terms) - 1

    def _operand(self, view: View) -> int:
        self._operands.append(view.broadcast(self._group.shape))
        return len(self._operands) - 1

    def _size(self, size: Dim) -> int:
        return self._add(FormulaTerm("load", "int64", detail=self._operand(View(None, dtypes.INT64, (), (), size))))

    def _term(self, tensor: Tensor) -> int:
        if tensor not in self._numbers:
            self._numbers[tensor] = self._add(self._spell(tensor))
        return self._numbers[tensor]

    def _spell(self, tensor: Tensor) -> FormulaTerm:
        dtype = tensor.dtype.name
        if isinstance(tensor, Number) and tensor.text:
            return FormulaTerm("number", dtype, detail=tensor.text)
        if tensor not in self._group.members:
            return FormulaTerm("load", dtype, detail=self._operand(self._scheduler.view(tensor)))
        if isinstance(tensor, Apply | Reduce):
            return FormulaTerm(tensor.op, dtype, tuple(map(self._term, tensor.inputs)))
        return self._take(tensor) if isinstance(tensor, Take) else FormulaTerm("given", dtype)

    def _take(self, tensor: Take) -> FormulaTerm:
        table = self._scheduler.stored(tensor.inputs[0])
        shift = None
        for axis, indices in zip(tensor.axes, tensor.inputs[1:], strict=True):
            index = self._add(FormulaTerm("index", "int64", (self._term(indices), self._size(table.shape[axis]))))
            part = self._add(FormulaTerm("mul", "int64", (index, self._size(table.strides[axis]))))
            shift = part if shift is None else self._add(FormulaTerm("add", "int64", (shift, part)))
        assert shift is not None
        strides = tuple(0 if axis is None else table.strides[axis] for axis in tensor.kept)
        operand = self._operand(replace(table, shape=tensor.shape, strides=strides))
        return FormulaTerm("take", tensor.dtype.name, (shift,), operand)
