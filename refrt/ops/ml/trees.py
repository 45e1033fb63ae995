"""The tree ensemble operators: each reads its own encoding into a `Forest`.

`nodes_hitrates` only tells how often each node is reached, and has no bearing on a result.
"""

from collections.abc import Sequence

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops.checks import one_of
from refrt.ops.ml.categories import KeyIndex
from refrt.ops.ml.common import (
    TRANSFORMS,
    OptionalFloats,
    OptionalInts,
    OptionalStrings,
    Transform,
    both_classes,
    check_length,
    doubles,
    exactly_one,
    ml_op,
)
from refrt.ops.ml.forest import AGGREGATES, LEAF, MEMBER, MODES, Forest, Nodes, Votes
from refrt.values.arrays import Array

_LISTED_MODES = {name: number for number, name in enumerate(MODES) if number != MEMBER}


@ml_op("TreeEnsemble", since=5)
class TreeEnsemble:
    def __init__(
        self,
        *,
        aggregate_function: int,
        leaf_targetids: Sequence[int],
        leaf_weights: Array,
        membership_values: Array | None,
        n_targets: int | None,
        nodes_falseleafs: Sequence[int],
        nodes_falsenodeids: Sequence[int],
        nodes_featureids: Sequence[int],
        nodes_hitrates: Array | None,
        nodes_missing_value_tracks_true: OptionalInts,
        nodes_modes: Array,
        nodes_splits: Array,
        nodes_trueleafs: Sequence[int],
        nodes_truenodeids: Sequence[int],
        post_transform: int,
        tree_roots: Sequence[int],
    ) -> None:
        self.aggregate = AGGREGATES[one_of("aggregate_function", aggregate_function, range(len(AGGREGATES)))]
        self.transform = Transform(list(TRANSFORMS)[one_of("post_transform", post_transform, range(len(TRANSFORMS)))])
        modes, weights = nodes_modes.reshape(-1).astype(np.int64), doubles(leaf_weights)
        branches, leaves = len(modes), len(weights)
        for mode in np.unique(modes).tolist():
            one_of("nodes_modes", mode, range(LEAF))

        def column(name: str, values: Sequence[float] | Array, dtype: type = np.int64) -> Array:
            """The leaves follow the branches, in one numbering."""
            return np.pad(_column(name, values, branches, dtype), (0, leaves))

        def children(side: str, ids: Sequence[int], are_leaves: Sequence[int]) -> Array:
            child, is_leaf = column(f"nodes_{side}nodeids", ids), column(f"nodes_{side}leafs", are_leaves) != 0
            exists = (child >= 0) & (child < np.where(is_leaf, leaves, branches))
            return np.where(exists, child + branches * is_leaf, -1)

        nodes = Nodes(
            np.pad(modes, (0, leaves), constant_values=LEAF),
            column("nodes_featureids", nodes_featureids),
            column("nodes_splits", nodes_splits, np.float64),
            children("true", nodes_truenodeids, nodes_trueleafs),
            children("false", nodes_falsenodeids, nodes_falseleafs),
            column("nodes_missing_value_tracks_true", nodes_missing_value_tracks_true or [0] * branches),
        )
        votes = Votes(branches + np.arange(leaves), _column("leaf_targetids", leaf_targetids, leaves), weights)
        roots = np.array([root if root < branches else -1 for root in tree_roots], np.int64)
        self.forest = Forest(nodes, roots, votes, _target_count(n_targets, votes), doubles(membership_values))

    def __call__(self, x: Array) -> Array:
        return self.transform(self.forest(x, self.aggregate))


@ml_op("TreeEnsembleRegressor")
class TreeEnsembleRegressor:
    def __init__(
        self,
        *,
        aggregate_function: str,
        base_values: OptionalFloats,
        n_targets: int | None,
        nodes_falsenodeids: OptionalInts,
        nodes_featureids: OptionalInts,
        nodes_hitrates: OptionalFloats,
        nodes_missing_value_tracks_true: OptionalInts,
        nodes_modes: OptionalStrings,
        nodes_nodeids: OptionalInts,
        nodes_treeids: OptionalInts,
        nodes_truenodeids: OptionalInts,
        nodes_values: OptionalFloats,
        post_transform: str,
        target_ids: OptionalInts,
        target_nodeids: OptionalInts,
        target_treeids: OptionalInts,
        target_weights: OptionalFloats,
        base_values_as_tensor: Array | None = None,
        nodes_hitrates_as_tensor: Array | None = None,
        nodes_values_as_tensor: Array | None = None,
        target_weights_as_tensor: Array | None = None,
    ) -> None:
        self.aggregate = one_of("aggregate_function", aggregate_function, AGGREGATES)
        self.transform = Transform(post_transform)
        listing = _Listing(nodes_treeids, nodes_nodeids, nodes_modes, nodes_truenodeids, nodes_falsenodeids)
        thresholds = _either("nodes_values", nodes_values, nodes_values_as_tensor)
        nodes = listing.nodes(nodes_featureids, thresholds, nodes_missing_value_tracks_true)
        weights = _either("target_weights", target_weights, target_weights_as_tensor)
        votes = listing.votes("target", target_treeids, target_nodeids, target_ids, weights)
        targets = _target_count(n_targets, votes)
        self.forest = Forest(nodes, listing.roots(), votes, targets)
        self.base = _either("base_values", base_values, base_values_as_tensor)
        check_length("base_values", self.base, 0, targets)

    def __call__(self, x: Array) -> Array:
        scores = self.forest(x, self.aggregate)
        return self.transform(scores + self.base if len(self.base) else scores)


@ml_op("TreeEnsembleClassifier")
class TreeEnsembleClassifier:
    """Exporters write a model of two classes with votes for one class id only, which then speak for the second class.

    They are probabilities if none is negative and no transform but PROBIT follows, and margins otherwise.
    """

    def __init__(
        self,
        *,
        base_values: OptionalFloats,
        class_ids: OptionalInts,
        class_nodeids: OptionalInts,
        class_treeids: OptionalInts,
        class_weights: OptionalFloats,
        classlabels_int64s: OptionalInts,
        classlabels_strings: OptionalStrings,
        nodes_falsenodeids: OptionalInts,
        nodes_featureids: OptionalInts,
        nodes_hitrates: OptionalFloats,
        nodes_missing_value_tracks_true: OptionalInts,
        nodes_modes: OptionalStrings,
        nodes_nodeids: OptionalInts,
        nodes_treeids: OptionalInts,
        nodes_truenodeids: OptionalInts,
        nodes_values: OptionalFloats,
        post_transform: str,
        base_values_as_tensor: Array | None = None,
        class_weights_as_tensor: Array | None = None,
        nodes_hitrates_as_tensor: Array | None = None,
        nodes_values_as_tensor: Array | None = None,
    ) -> None:
        self.labels = exactly_one(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
        self.transform = Transform(post_transform)
        listing = _Listing(nodes_treeids, nodes_nodeids, nodes_modes, nodes_truenodeids, nodes_falsenodeids)
        thresholds = _either("nodes_values", nodes_values, nodes_values_as_tensor)
        nodes = listing.nodes(nodes_featureids, thresholds, nodes_missing_value_tracks_true)
        weights = _either("class_weights", class_weights, class_weights_as_tensor)
        votes = listing.votes("class", class_treeids, class_nodeids, class_ids, weights)
        classes = len(self.labels)
        self.forest = Forest(nodes, listing.roots(), votes, classes)
        self.weight_type = np.float32 if class_weights_as_tensor is None else class_weights_as_tensor.dtype
        self.one_column = classes == 2 and len(np.unique(votes.targets)) == 1
        self.votes_are_probabilities = post_transform in ("NONE", "PROBIT") and bool((weights >= 0).all())
        base = _either("base_values", base_values, base_values_as_tensor)
        check_length("base_values", base, 0, classes, *[1] * self.one_column)
        self.base = base if len(base) else np.zeros(classes)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        scores = self.forest(x)
        scores = scores.sum(1, keepdims=True) + self.base[-1] if self.one_column else scores + self.base
        # Weights such as 1/30 are rounded in the model. That must not break a tie, which the first class wins.
        best = self._all_classes(scores.astype(self.weight_type)).argmax(1)
        return self.labels[best], self.transform(self._all_classes(scores))

    def _all_classes(self, scores: Array) -> Array:
        if not self.one_column:
            return scores
        return np.concatenate([1 - scores, scores], axis=1) if self.votes_are_probabilities else both_classes(scores)


class _Listing:
    """The encoding before opset 5, in which a node is named by a tree id and a node id."""

    def __init__(
        self,
        tree_ids: OptionalInts,
        node_ids: OptionalInts,
        modes: OptionalStrings,
        true_ids: OptionalInts,
        false_ids: OptionalInts,
    ) -> None:
        self._trees = exactly_one(nodes_treeids=tree_ids)
        self._count = len(self._trees)
        ids = self._column("nodes_nodeids", node_ids)
        self._tree_ranks, self._id_ranks = KeyIndex(np.unique(self._trees)), KeyIndex(np.unique(ids))
        names = self._names(self._trees, ids)
        self._positions = KeyIndex(names)
        if len(np.unique(names)) != self._count:
            raise InvalidModelError("a tree has two nodes with one id.")
        numbers = {mode: _LISTED_MODES[one_of("nodes_modes", mode, _LISTED_MODES)] for mode in set(modes or ())}
        self._modes = self._column("nodes_modes", list(map(numbers.__getitem__, modes or ())))
        self._if_true = self._find(self._trees, self._column("nodes_truenodeids", true_ids))
        self._if_false = self._find(self._trees, self._column("nodes_falsenodeids", false_ids))

    def _column(self, name: str, values: OptionalInts) -> Array:
        return _column(name, values, self._count)

    def _names(self, trees: Array, ids: Array) -> Array:
        """One number for each pair, which is negative if the tree or the id is unknown."""
        tree_ranks, id_ranks = self._tree_ranks.find(trees), self._id_ranks.find(ids)
        return np.where(id_ranks < 0, -1, tree_ranks * self._count + id_ranks)

    def _find(self, trees: Array, ids: Array) -> Array:
        return self._positions.find(self._names(trees, ids))

    def nodes(self, features: OptionalInts, thresholds: Array, missing_is_true: OptionalInts) -> Nodes:
        return Nodes(
            self._modes,
            self._column("nodes_featureids", features),
            _column("nodes_values", thresholds, self._count, np.float64),
            self._if_true,
            self._if_false,
            self._column("nodes_missing_value_tracks_true", missing_is_true or [0] * self._count),
        )

    def roots(self) -> Array:
        """In each tree, the first node that is no other's child."""
        branches = self._modes != LEAF
        is_child = np.zeros(self._count + 1, bool)  # The last takes the -1 of a child that does not exist.
        is_child[self._if_true[branches]] = is_child[self._if_false[branches]] = True
        orphans = np.flatnonzero(~is_child[:-1])
        roots: Array = orphans[np.unique(self._trees[orphans], return_index=True)[1]]
        if len(roots) != len(np.unique(self._trees)):
            raise InvalidModelError("a tree's nodes form a cycle.")
        return roots

    def votes(
        self, prefix: str, tree_ids: OptionalInts, node_ids: OptionalInts, targets: OptionalInts, weights: Array
    ) -> Votes:
        count = len(weights)
        nodes = self._find(_column(f"{prefix}_treeids", tree_ids, count), _column(f"{prefix}_nodeids", node_ids, count))
        if (nodes < 0).any():
            raise InvalidModelError(f"{prefix}_nodeids names a node that does not exist.")
        return Votes(nodes, _column(f"{prefix}_ids", targets, count), weights)


def _column(name: str, values: Sequence[float] | Array | None, length: int, dtype: type = np.int64) -> Array:
    column: Array = np.array(() if values is None else values, dtype).reshape(-1)
    check_length(name, column, length)
    return column


def _either(name: str, floats: OptionalFloats, tensor: Array | None) -> Array:
    if floats and tensor is not None:
        raise InvalidModelError(f"only one of {name} and {name}_as_tensor may be set.")
    return doubles(floats or tensor)


def _target_count(declared: int | None, votes: Votes) -> int:
    return int(votes.targets.max(initial=0)) + 1 if declared is None else declared
