"""A forest as the tables that `trees` walks.

A feature becomes a *key*: an integer in the same order, with NaN as the least or the greatest one. A *slot* is a
feature together with that choice. Every test is then "is the slot's key above a bound?", whatever the node's mode,
and a test for equality or membership becomes a small tree of those.
"""

from typing import NamedTuple

import numpy as np

from refrt.compiler.ir.tensors import need
from refrt.ops.ml.forest import LEAF, MEMBER, MODES, NEQ, Forest
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

WALKERS = 8
"""The walks that a thread keeps in flight, so that each hides the others' waits for memory."""
_LEQ, _LT, _GTE, _GT = map(MODES.index, ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT"))

VOTE = np.dtype([("weight", np.float64), ("target", np.int64)])
SLOT = np.dtype([("feature", np.int64), ("missing", np.int64)])


def record_type(key_bytes: int) -> DType:
    """A node. The fields other than `bound` are offsets in bytes, and a branch's `votes` is negative.

    A branch's two children lie side by side from `child` on. A leaf is its own child, and no key is above its bound.
    """
    names, formats = ["slot", "child", "votes", "bound"], ["i4", "i4", "i4", f"i{key_bytes}"]
    offsets = [0, 4, 8, 8 + key_bytes]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": 4 * key_bytes})


def step_type(key_bytes: int) -> DType:
    """A branch. It names another one by a negative number, and a leaf by the offset of its votes."""
    return np.dtype([("bound", f"i{key_bytes}"), *((name, "i4") for name in ("slot", "name", "low", "high"))])


class TreeTables(NamedTuple):
    records: Array
    """The roots come first. Trees without a vote fill their number up to a multiple of `WALKERS`."""
    depths: Array
    """For each root, how many steps most walks take."""
    slots: Array
    votes: Array
    """[leaves, votes of each]. The padding votes for one target too many."""
    steps: Array
    """Every branch, tree by tree and each after its parents. It is empty if two trees share a branch."""
    spans: Array
    """For each tree, its root as a `step_type` names it, and the position after its last step."""


class _Splits(NamedTuple):
    """An entry for each node. A walk goes to `high` if the key is above `bound`."""

    feature: Array
    bound: Array
    low: Array
    high: Array
    missing_is_high: Array


def pack(forest: Forest, dtype: DType, drops_zeros: bool) -> TreeTables:
    """For features of that type."""
    splits, limits = _splits(forest, dtype), np.iinfo(f"i{dtype.itemsize}")
    is_leaf = np.pad(forest.nodes.modes == LEAF, (0, len(splits.bound) - len(forest.nodes.modes)))
    branches, leaves = np.flatnonzero(~is_leaf), np.flatnonzero(is_leaf)
    votes = _votes(forest, leaves, drops_zeros)
    codes, slot_numbers = np.unique(
        2 * splits.feature[branches] + splits.missing_is_high[branches], return_inverse=True
    )
    slots = np.empty(len(codes), SLOT)
    slots["feature"], slots["missing"] = codes // 2, np.where(codes % 2, limits.max, limits.min)

    record, idle = record_type(dtype.itemsize), -len(forest.roots) % WALKERS
    first_pair = len(forest.roots) + idle
    need(max((first_pair + 2 * len(branches)) * record.itemsize, votes.nbytes) < 2**31, "the forest is too large")
    by_node = np.zeros(len(is_leaf) + 1, record)  # The last is the leaf without a vote.
    by_node["bound"], by_node["votes"][-1] = limits.max, len(leaves) * votes.strides[0]
    by_node["votes"][leaves] = np.arange(len(leaves)) * votes.strides[0]
    by_node["slot"][branches], by_node["bound"][branches] = slot_numbers * dtype.itemsize, splits.bound[branches]
    by_node["child"][branches], by_node["votes"][branches] = (
        (first_pair + 2 * np.arange(len(branches))) * record.itemsize,
        -1,
    )
    pairs = np.column_stack([splits.low[branches], splits.high[branches]]).reshape(-1)
    records = by_node[np.concatenate([forest.roots, np.full(idle, -1), pairs])]
    ends = np.flatnonzero(records["votes"] >= 0)
    records["child"][ends] = ends * record.itemsize

    tree, depth = _positions(forest.roots, splits, is_leaf)
    counted = is_leaf & (tree >= 0)
    totals, counts = (np.bincount(tree[counted], weights, first_pair) for weights in (depth[counted], None))
    depths = np.ceil(totals / np.maximum(counts, 1)).astype(np.int64)

    names = np.where(is_leaf, by_node["votes"][:-1], -1 - np.arange(len(is_leaf)))
    order = _order_of_steps(forest.roots, splits, is_leaf, tree, depth)
    steps = np.empty(len(order), step_type(dtype.itemsize))
    steps["bound"], steps["slot"], steps["name"] = splits.bound[order], by_node["slot"][order], names[order]
    steps["low"], steps["high"] = names[splits.low[order]], names[splits.high[order]]
    spans = np.column_stack([names[forest.roots], np.bincount(tree[order], minlength=len(forest.roots)).cumsum()])
    return TreeTables(records, depths, slots, votes, steps, spans)


def _keys(values: Array) -> Array:
    bits = values.view(f"i{values.itemsize}")
    return np.where(bits < 0, np.iinfo(bits.dtype).min - bits, bits).astype(np.int64)


def _splits(forest: Forest, dtype: DType) -> _Splits:
    nodes = forest.nodes
    modes, near = nodes.modes, nodes.thresholds.astype(dtype)
    strict = np.isin(modes, (_LT, _GTE))  # The threshold itself counts as high.
    bound = _keys(near) - np.where(strict, near >= nodes.thresholds, near > nodes.thresholds)
    true_is_high = np.isin(modes, (_GTE, _GT))
    low, high = np.where(true_is_high, [nodes.if_false, nodes.if_true], [nodes.if_true, nodes.if_false])
    splits = _Splits(nodes.features.copy(), bound, low, high, (nodes.missing_is_true != 0) == true_is_high)
    searches = _Searches(len(modes), int(_keys(np.array([np.inf], dtype))[0]))
    ordered = np.isin(modes, (_LEQ, _LT, _GTE, _GT)) & ~np.isnan(nodes.thresholds)
    others = np.flatnonzero(~ordered & (modes != LEAF))
    entries = []
    for node in others.tolist():
        members = forest.members_of(node) if modes[node] == MEMBER else nodes.thresholds[node : node + 1]
        keys = _keys(members.astype(dtype))[members.astype(dtype) == members].tolist()
        yes, no = int(nodes.if_true[node]), int(nodes.if_false[node])
        inside, outside = (no, yes) if modes[node] == NEQ else (yes, no)
        missing = yes if nodes.missing_is_true[node] else no
        entries.append(searches.among(int(nodes.features[node]), keys, inside, outside, missing))
    for column, values in zip(splits, zip(*entries, strict=True), strict=False):
        column[others] = values
    added = np.array(searches.added, np.int64).reshape(-1, len(splits)).T
    return _Splits(*map(np.append, splits, added))


class _Searches:
    """Spells tests for membership as binary searches, whose further nodes it numbers from `first` on."""

    def __init__(self, first: int, greatest_key: int) -> None:
        self._first, self._greatest_key = first, greatest_key
        self.added: list[tuple[int, ...]] = []

    def among(self, feature: int, keys: list[int], inside: int, outside: int, missing: int) -> tuple[int, ...]:
        """The entry of `_Splits` that begins the search."""
        bounds = [bound for key in sorted(set(keys)) for bound in (key - 1, key)]
        ends = [*[outside, inside] * (len(bounds) // 2), outside]
        if missing != outside or not bounds:
            bounds, ends = [*bounds, self._greatest_key], [*ends, missing]
        return self._entry(feature, bounds, ends)

    def _entry(self, feature: int, bounds: list[int], ends: list[int]) -> tuple[int, ...]:
        middle = len(bounds) // 2
        low = self._node(feature, bounds[:middle], ends[: middle + 1])
        return feature, bounds[middle], low, self._node(feature, bounds[middle + 1 :], ends[middle + 1 :]), True

    def _node(self, feature: int, bounds: list[int], ends: list[int]) -> int:
        if not bounds:
            return ends[0]
        self.added.append(self._entry(feature, bounds, ends))
        return self._first + len(self.added) - 1


def _votes(forest: Forest, leaves: Array, drops_zeros: bool) -> Array:
    """A row for each leaf, and one more without a vote. A grown tree's leaves mostly vote 0 for all classes but one."""
    targets, weights = forest.vote_targets[leaves], forest.vote_weights[leaves]
    counts = (targets < forest.targets) & ((weights != 0) | (not drops_zeros))
    lengths = counts.sum(1)
    votes = np.zeros((len(leaves) + 1, max(lengths.max(initial=0), 1)), VOTE)
    votes["target"] = forest.targets
    used = np.arange(votes.shape[1]) < np.append(lengths, 0)[:, None]
    votes["weight"][used], votes["target"][used] = weights[counts], targets[counts]
    return votes


def _positions(roots: Array, splits: _Splits, is_leaf: Array) -> tuple[Array, Array]:
    """For each node, a tree that it belongs to or else -1, and the length of the longest walk to it."""
    tree, depth = np.full(len(is_leaf), -1), np.zeros(len(is_leaf), np.int64)
    tree[roots], level, steps = np.arange(len(roots)), roots, 0
    while len(level := level[~is_leaf[level]]):
        below, steps = np.append(splits.low[level], splits.high[level]), steps + 1
        tree[below], depth[below] = np.tile(tree[level], 2), steps
        level = np.unique(below)
    return tree, depth


def _order_of_steps(roots: Array, splits: _Splits, is_leaf: Array, tree: Array, depth: Array) -> Array:
    branches = np.flatnonzero(~is_leaf & (tree >= 0))
    linked = np.concatenate([roots, splits.low[branches], splits.high[branches]])
    owners = np.concatenate([np.arange(len(roots)), tree[branches], tree[branches]])
    are_apart = (is_leaf[linked] | (tree[linked] == owners)).all()
    order: Array = branches[np.lexsort((depth[branches], tree[branches]))]
    return order if are_apart else order[:0]
