"""Decides which tensors are computed together, in one kernel, without being stored."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence

from refrt.compiler.backend import Backend
from refrt.compiler.ir.sizes import same, shapes_match
from refrt.compiler.ir.tensors import HALVES, Anchor, Apply, Reduce, Take, Tensor

_MAX_MEMBERS = 48


class Group:
    """One kernel's tensors. Only `root` is stored; each of the others is read within the group alone."""

    def __init__(self, root: Tensor, reader: Tensor | None) -> None:
        self.root = root
        self.members = {root}
        self.shape = root.shape
        """What the kernel ranges over: the shape before any reduction."""
        self.axis: int | None = None
        self.anchor = root if isinstance(root, Anchor) else None
        self._reader = reader
        if isinstance(root, Reduce):
            self._join_reduction(root)

    @property
    def is_attention(self) -> bool:
        """Whether the anchor that reads the root computes the group too."""
        return self.anchor is not None and self.axis is not None

    def admit(self, tensor: Tensor, backend: Backend) -> bool:
        fusions = backend.fusions
        if len(self.members) >= _MAX_MEMBERS:
            return False
        if isinstance(tensor, Anchor):
            fits = self._takes_anchor(tensor, fusions)
            self.anchor = tensor if fits else self.anchor
        elif "fuse_elementwise" not in fusions:
            fits = False
        elif isinstance(tensor, Reduce) or (tensor.reduced and not shapes_match(tensor.shape, self.shape)):
            fits = "fuse_rows" in fusions and self._join_reduction(tensor)
        else:
            fits = shapes_match(tensor.shape, self.shape) or (backend.stores_halves and _widens(tensor))
        if fits:
            self.members.add(tensor)
        return fits

    def _takes_anchor(self, anchor: Anchor, fusions: Collection[str]) -> bool:
        if self.anchor is not None or not shapes_match(anchor.shape, self.shape):
            return False
        if self.axis is None:
            return "fuse_epilogue" in fusions
        along_rows = self.axis == len(self.shape) - 1 and shapes_match(self.root.shape, self.shape)
        return "fuse_attention" in fusions and self._reader is not None and anchor.can_score and along_rows

    def _join_reduction(self, tensor: Tensor) -> bool:
        assert tensor.reduced is not None
        axis, full = tensor.reduced
        if self.axis is not None:
            return axis == self.axis and shapes_match(full, self.shape)
        if self.anchor is not None or not (shapes_match(full, self.shape) or shapes_match(tensor.shape, self.shape)):
            return False
        self.axis, self.shape = axis, full
        return True


def find_users(tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> dict[Tensor, list[Tensor | None]]:
    """Who reads each tensor that an output depends on. None stands for the caller."""
    users: dict[Tensor, list[Tensor | None]] = defaultdict(list)
    for output in outputs:
        users[output].append(None)
    for tensor in reversed(tensors):
        if tensor in users and not tensor.is_empty:
            for source in tensor.inputs:
                users[source].append(tensor)
    return dict(users)


def form_groups(
    tensors: Sequence[Tensor], users: dict[Tensor, list[Tensor | None]], backend: Backend
) -> dict[Tensor, Group]:
    """From the outputs backwards, each tensor joins the one group that reads it, if there is one and it fits."""
    groups: dict[Tensor, Group] = {}
    ends = _epilogue_ends(tensors, users, backend)
    for tensor in reversed(tensors):
        if not isinstance(tensor, Apply | Reduce | Take | Anchor) or tensor.is_empty:
            continue
        first, *rest = users[tensor]
        group = groups.get(first) if first is not None else None
        inlined = all(_reads_elementwise(user, tensor) and groups[user] is group for user in users[tensor] if user)
        if group is None or None in rest or not inlined or tensor in ends or not group.admit(tensor, backend):
            attends = isinstance(first, Anchor) and not rest and first.attends_to(tensor)
            reader = first if first and attends and not groups[first].is_attention else None
            group = Group(tensor, reader)
        groups[tensor] = group
    return groups


def _epilogue_ends(
    tensors: Sequence[Tensor], users: dict[Tensor, list[Tensor | None]], backend: Backend
) -> set[Tensor]:
    """What is stored because an anchor's kernel can go no further. The later of two anchors chooses first."""
    ends: set[Tensor] = set()
    taken: set[Tensor] = set()
    fused: set[Tensor] = set()
    for anchor in (tensor for tensor in reversed(tensors) if isinstance(tensor, Anchor)):
        chain: list[Apply] = []
        reader, *others = users[anchor]
        while isinstance(reader, Apply) and not others and reader not in taken and len(chain) < _MAX_MEMBERS:
            if len(reader.shape) != anchor.rank or not all(map(same, reader.shape, anchor.shape)):
                break
            chain.append(reader)
            reader, *others = users[reader]
        if (end := backend.epilogue_end(anchor, chain)) is not None:
            ends.add(end)
            taken.update(chain[: chain.index(end) + 1] if isinstance(end, Apply) else ())
        else:  # If it flows into the kernel of a later anchor, it is stored where it is narrowest.
            narrowest = min(
                [anchor, *itertools.takewhile(lambda t: t not in fused, chain)], key=lambda t: t.dtype.itemsize
            )
            if narrowest is not anchor and not fused.isdisjoint(chain):
                ends.add(narrowest)
            fused.update(chain)
    return ends


def _widens(tensor: Tensor) -> bool:
    """That costs so little that a kernel may repeat it for each element that the result is broadcast to."""
    return isinstance(tensor, Apply) and tensor.op == "cast" and tensor.is_float and tensor.inputs[0].dtype in HALVES


def _reads_elementwise(user: Tensor, tensor: Tensor) -> bool:
    return isinstance(user, Apply | Reduce) or (isinstance(user, Take) and user.inputs[0] is not tensor)
