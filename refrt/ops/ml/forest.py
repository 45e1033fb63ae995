"""Decision trees as flat arrays, walked for all samples and all trees at once."""

from typing import NamedTuple

import numpy as np

from refrt import _forks, limits
from refrt.errors import InvalidModelError
from refrt.ops.checks import require
from refrt.ops.ml.common import samples
from refrt.values import dtypes
from refrt.values.arrays import Array

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
"""In the order of TreeEnsemble's numbers for them."""
NEQ, MEMBER, LEAF = map(MODES.index, ("BRANCH_NEQ", "BRANCH_MEMBER", "LEAF"))

AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")

# Whether each mode's test holds for a feature below, at and above the threshold. A member counts as "at".
_HOLDS = np.array([[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 1, 0], [0, 0, 0]], bool)
_MISSING, _OUTCOMES = 3, 4
_BLOCK = 1 << 16
"""Walks in flight at a time, so that their state stays in the cache."""


class Nodes(NamedTuple):
    """An entry for each node of each tree. Children are positions in these arrays; only `modes` counts for a leaf."""

    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array


class Votes(NamedTuple):
    """Each adds a weight to one target when a walk ends at its node."""

    nodes: Array
    targets: Array
    weights: Array


class Forest:
    """`members` lists the set of each MEMBER node in turn, with a NaN after each."""

    def __init__(self, nodes: Nodes, roots: Array, votes: Votes, targets: int, members: Array | None = None) -> None:
        self._branches = nodes.modes != LEAF
        _check_links(nodes, roots)
        self.roots, self.targets = roots, targets
        self._features = np.where(self._branches, nodes.features, 0)
        if (self._features < 0).any():
            raise InvalidModelError("nodes_featureids must not be negative.")
        self.feature_count = int(self._features[self._branches].max(initial=-1)) + 1
        self.nodes = nodes
        self._sets = _Sets(nodes.modes == MEMBER, members) if (nodes.modes == MEMBER).any() else None
        self.vote_targets, self.vote_weights = _vote_tables(votes, len(nodes.modes), targets)

    @_forks.cached_property
    def _next(self) -> Array:
        return _transitions(self.nodes).reshape(-1)

    def members_of(self, node: int) -> Array:
        """The set of a MEMBER node."""
        assert self._sets is not None
        return self._sets.members_of(node)

    def __call__(self, x: Array, aggregate: str = "SUM") -> Array:
        x = samples(_comparable(x) if x.dtype == dtypes.INT64 else x)
        require(x.shape[1] >= self.feature_count, f"the trees read {self.feature_count} features.")
        limits.check_tensor_size((len(x), self.targets), 8)
        scores = np.empty((len(x), self.targets))
        step = max(_BLOCK // len(self.roots), 1)
        for start in range(0, len(x), step):
            scores[start : start + step] = self._tally(self._leaves(x[start : start + step]), aggregate)
        return scores / len(self.roots) if aggregate == "AVERAGE" else scores

    def _leaves(self, x: Array) -> Array:
        """The node at which each sample ends in each tree."""
        values, any_missing = x.reshape(-1), np.isnan(x).any()
        ends = np.tile(self.roots, len(x))
        walking = np.flatnonzero(self._branches[ends])
        at, row_starts = ends[walking], walking // len(self.roots) * x.shape[1]
        while len(at):
            value, threshold = values.take(row_starts + self._features.take(at)), self.nodes.thresholds.take(at)
            outcome = (value >= threshold).view(np.int8) + (value > threshold).view(np.int8)
            if self._sets is not None:
                self._sets.decide(at, value, outcome)
            if any_missing:
                outcome[np.isnan(value)] = _MISSING
            at = self._next.take(at * _OUTCOMES + outcome)
            going = self._branches.take(at)
            # A leaf leads to itself, so finished walks are dropped only once that pays.
            if np.count_nonzero(going) <= 0.75 * len(at):
                ends[walking] = at
                walking, at, row_starts = walking[going], at[going], row_starts[going]
        return ends.reshape(len(x), -1)

    def _tally(self, leaves: Array, aggregate: str) -> Array:
        width = self.targets + 1  # The last column takes the padding of the vote tables.
        cells = (self.vote_targets[leaves] + width * np.arange(len(leaves))[:, None, None]).reshape(-1)
        weights = self.vote_weights[leaves].reshape(-1)
        if aggregate in ("SUM", "AVERAGE"):
            return np.bincount(cells, weights, len(leaves) * width).reshape(-1, width)[:, :-1]
        scores = np.zeros(len(leaves) * width)
        scores[cells] = weights
        (np.minimum if aggregate == "MIN" else np.maximum).at(scores, cells, weights)
        return scores.reshape(-1, width)[:, :-1]


def _comparable(x: Array) -> Array:
    """int64 as float64. An inexact result is odd, so it never lands on, or beyond, a threshold of float32's."""
    low = x & 0x7FF
    high = (x - low).astype(np.float64)
    nearest = high + low
    error = low - (nearest - high)
    moves = (error != 0) & (nearest.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(nearest, np.copysign(np.inf, error)), nearest)


class _Sets:
    """The sets of the MEMBER nodes, as sorted codes of (node, value) pairs."""

    def __init__(self, tests_membership: Array, members: Array | None) -> None:
        owners = np.flatnonzero(tests_membership)
        members = np.empty(0) if members is None else members
        ends = np.isnan(members)
        if ends.sum() + (len(ends) > 0 and not ends[-1]) != len(owners):
            raise InvalidModelError(f"membership_values must hold {len(owners)} sets, one for each BRANCH_MEMBER node.")
        self._tests_membership = tests_membership
        self._values = np.append(np.unique(members[~ends]), np.nan)
        codes = owners[np.cumsum(ends)[~ends]] * len(self._values) + np.searchsorted(self._values, members[~ends])
        self._codes = np.append(np.sort(codes), np.iinfo(np.int64).max)

    def members_of(self, node: int) -> Array:
        first = node * len(self._values)
        start, stop = self._codes.searchsorted([first, first + len(self._values)])
        return self._values[self._codes[start:stop] - first]

    def decide(self, at: Array, value: Array, outcome: Array) -> None:
        asked = self._tests_membership[at]
        rank = np.searchsorted(self._values, value[asked])
        codes = at[asked] * len(self._values) + rank
        outcome[asked] = (self._values[rank] == value[asked]) & (self._codes[self._codes.searchsorted(codes)] == codes)


def _transitions(nodes: Nodes) -> Array:
    """The node that follows each node, for each outcome of its test."""
    unordered = np.isnan(nodes.thresholds) & (nodes.modes != MEMBER)
    holds = np.where(unordered[:, None], (nodes.modes == NEQ)[:, None], _HOLDS[nodes.modes])
    holds = np.column_stack([holds, nodes.missing_is_true != 0])
    following = np.where(holds, nodes.if_true[:, None], nodes.if_false[:, None])
    return np.where((nodes.modes == LEAF)[:, None], np.arange(len(holds))[:, None], following)


def _check_links(nodes: Nodes, roots: Array) -> None:
    """Every walk must stay among the nodes, and end."""
    count, branches = len(nodes.modes), nodes.modes != LEAF
    children = np.column_stack([nodes.if_true, nodes.if_false])
    linked = np.append(children[branches], roots)
    if not len(roots) or linked.min() < 0 or linked.max() >= count:
        raise InvalidModelError("a tree's root or a node's child does not exist.")
    parents = np.bincount(children[branches].reshape(-1), minlength=count)
    level = np.flatnonzero(parents == 0)
    while len(level):
        below = children[level[branches[level]]].reshape(-1)
        np.subtract.at(parents, below, 1)
        level = np.unique(below[parents[below] == 0])
    if parents.any():
        raise InvalidModelError("a tree's nodes form a cycle.")


def _vote_tables(votes: Votes, node_count: int, targets: int) -> tuple[Array, Array]:
    """The targets and weights of each node's votes, in rows padded with votes for one target too many."""
    if targets < 1 or ((votes.targets < 0) | (votes.targets >= targets)).any():
        raise InvalidModelError(f"a leaf votes for a target or class outside the {targets} that the model has.")
    order = np.argsort(votes.nodes, kind="stable")
    counts = np.bincount(votes.nodes, minlength=node_count)
    limits.check_tensor_size((node_count, counts.max()), 16)
    used = np.arange(counts.max()) < counts[:, None]
    vote_targets, vote_weights = np.full(used.shape, targets), np.zeros(used.shape)
    vote_targets[used], vote_weights[used] = votes.targets[order], votes.weights[order]
    return vote_targets, vote_weights
