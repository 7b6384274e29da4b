"""The tree ensembles of the ai.onnx.ml domain. Their many attributes are columns of a table of nodes or of leaves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from graphport.errors import InvalidModel, Unsupported
from graphport.ir import Array, Tensor, concat, constant, op, where
from graphport.maths.trees import LARGEST_TABLE, Forest, Test, forest_scores, identity_of
from graphport.passes.decompose.estimators import as_rows, class_labels, post_transformed
from graphport.passes.decompose.registry import decomposition

Columns = Mapping[str, Array]  # or tuples

# In the order of TreeEnsemble's numbers
_MODES = {
    "BRANCH_LEQ": Test.AT_MOST,
    "BRANCH_LT": Test.BELOW,
    "BRANCH_GTE": Test.AT_LEAST,
    "BRANCH_GT": Test.ABOVE,
    "BRANCH_EQ": Test.AMONG,
    "BRANCH_NEQ": Test.NOT_AMONG,
    "BRANCH_MEMBER": Test.AMONG,
    "LEAF": Test.LEAF,
}
_MEMBER = list(_MODES).index("BRANCH_MEMBER")
_REDUCTIONS = {"AVERAGE": "Sum", "SUM": "Sum", "MIN": "Min", "MAX": "Max"}
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


@decomposition("ai.onnx.ml.TreeEnsembleRegressor")
def regressor(
    x: Tensor, *, n_targets: int = 1, aggregate_function: str = "SUM", post_transform: str = "NONE", **columns: Array
) -> Tensor:
    x = _features(x)
    forest = _numbered_forest(columns, "target", n_targets, aggregate_function, x.dtype)
    scores = _aggregated(x, forest, aggregate_function) + _base_values(columns)
    return post_transformed(scores, post_transform).astype(np.float32)


@decomposition("ai.onnx.ml.TreeEnsembleClassifier")
def classifier(
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **columns: Array,
) -> tuple[Tensor, Tensor]:
    x = _features(x)
    labels = class_labels(classlabels_int64s, classlabels_strings)
    count = len(classlabels_strings or classlabels_int64s)
    forest = _numbered_forest(columns, "class", count, "SUM", x.dtype)
    base = _base_values(columns)
    scored = np.unique(columns["class_ids"])
    if count != 2 or len(scored) != 1:
        scores = forest_scores(x, forest) + base
    else:  # converters give two classes one score, that of the second: a probability, or a margin
        if base.size > 1 or post_transform not in ("NONE", "LOGISTIC"):
            raise Unsupported("it has one score for two classes, and runtimes differ on what its attributes then mean")
        score = forest_scores(x, forest)[:, scored] + base
        is_probability = post_transform == "NONE" and (forest.weights >= 0).all()
        scores = concat([1 - score if is_probability else -score, score], 1)
    winners = op.ArgMax(scores, axis=1, keepdims=0)
    return labels[winners], post_transformed(scores, post_transform).astype(np.float32)


@decomposition("ai.onnx.ml.TreeEnsemble")
def ensemble(
    x: Tensor, *, n_targets: int = 1, aggregate_function: int = 1, post_transform: int = 0, **columns: Array
) -> Tensor:
    features = _features(x)
    aggregate = list(_REDUCTIONS)[aggregate_function]
    forest = _indexed_forest(columns, n_targets, aggregate, features.dtype)
    return post_transformed(_aggregated(features, forest, aggregate), _TRANSFORMS[post_transform]).astype(x.dtype)


def _features(x: Tensor) -> Tensor:
    return as_rows(x if x.dtype == np.float64 else x.astype(np.float32))


def _aggregated(x: Tensor, forest: Forest, function: str) -> Tensor:
    reduction = _REDUCTIONS[function]
    scores = forest_scores(x, forest, reduction)
    if function == "AVERAGE":
        return scores / len(forest.roots)
    if function == "SUM":
        return scores
    return where(scores.eq(constant(identity_of(reduction), scores.dtype)), 0, scores)  # no leaf scored that target


def _numbered_forest(columns: Columns, prefix: str, targets: int, aggregate: str, dtype: DTypeLike) -> Forest:
    """The older form: leaves are nodes too, and each is known by its tree's number and its own."""
    trees = np.asarray(columns["nodes_treeids"], np.int64)
    keys = (trees << 32) + columns["nodes_nodeids"]
    order = np.argsort(keys)

    def positions(tree_numbers: Array, node_numbers: Array) -> Array:
        wanted = (tree_numbers << 32) + node_numbers
        found = order[np.searchsorted(keys, wanted, sorter=order) % len(keys)]
        return np.where(keys[found] == wanted, found, -1)

    tests = np.array([_MODES[str(mode)] for mode in columns["nodes_modes"]])
    thresholds = _floats(columns, "nodes_values")
    leaves = positions(np.asarray(columns[f"{prefix}_treeids"], np.int64), np.asarray(columns[f"{prefix}_nodeids"]))
    weights = _floats(columns, f"{prefix}_weights").astype(dtype)
    return Forest(
        roots=np.unique(trees, return_index=True)[1],
        tests=tests,
        features=np.asarray(columns["nodes_featureids"]),
        thresholds=thresholds,
        members=_single_members(tests, thresholds),
        passes_nan=_passes_nan(columns, tests),
        if_true=positions(trees, np.asarray(columns["nodes_truenodeids"])),
        if_false=positions(trees, np.asarray(columns["nodes_falsenodeids"])),
        weights=_weight_table(len(tests), targets, leaves, np.asarray(columns[f"{prefix}_ids"]), weights, aggregate),
    )


def _indexed_forest(columns: Columns, targets: int, aggregate: str, dtype: DTypeLike) -> Forest:
    """The form of TreeEnsemble: leaves are listed apart. Here they follow the other nodes."""
    modes = np.asarray(columns["nodes_modes"])
    tests = np.array(list(_MODES.values()))[modes]
    thresholds = np.asarray(columns["nodes_splits"], np.float64)
    weights = np.asarray(columns["leaf_weights"], dtype)
    members = _single_members(tests, thresholds)
    listed = np.asarray(columns.get("membership_values", ()), np.float64)
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)))
    for node, values in zip(np.flatnonzero(modes == _MEMBER), sets):
        members[int(node)] = values[~np.isnan(values)].tolist()

    def with_leaves(column: Array, filler: int = 0) -> Array:
        return np.pad(column, (0, len(weights)), constant_values=filler)

    def children(side: str) -> Array:
        is_leaf = np.asarray(columns[f"nodes_{side}leafs"])
        return with_leaves(np.asarray(columns[f"nodes_{side}nodeids"]) + is_leaf * len(tests))

    count = len(tests) + len(weights)
    leaves = np.arange(len(tests), count)
    return Forest(
        roots=np.asarray(columns["tree_roots"]),
        tests=with_leaves(tests, Test.LEAF),
        features=with_leaves(np.asarray(columns["nodes_featureids"])),
        thresholds=with_leaves(thresholds),
        members=members,
        passes_nan=with_leaves(_passes_nan(columns, tests)),
        if_true=children("true"),
        if_false=children("false"),
        weights=_weight_table(count, targets, leaves, np.asarray(columns["leaf_targetids"]), weights, aggregate),
    )


def _single_members(tests: Array, thresholds: Array) -> dict[int, list[float]]:
    nodes = np.flatnonzero(np.isin(tests, (Test.AMONG, Test.NOT_AMONG)))
    return {int(node): [thresholds[node]] for node in nodes}


def _passes_nan(columns: Columns, tests: Array) -> Array:
    stated = np.asarray(columns.get("nodes_missing_value_tracks_true", ()), bool)
    return (tests == Test.NOT_AMONG) | (stated if stated.size else False)


def _weight_table(nodes: int, targets: int, leaves: Array, scored: Array, weights: Array, aggregate: str) -> Array:
    if nodes * targets > LARGEST_TABLE:
        raise Unsupported(f"its {nodes:,} nodes times {targets:,} targets are more than {LARGEST_TABLE:,}")
    if (leaves < 0).any() or not ((scored >= 0) & (scored < targets)).all():
        raise InvalidModel("a weight belongs to a leaf or a target that does not exist")
    reduction = _REDUCTIONS[aggregate]
    table = np.full((nodes, targets), identity_of(reduction), weights.dtype)
    combine = {"Sum": np.add, "Min": np.minimum, "Max": np.maximum}[reduction]
    combine.at(table, (leaves, scored), weights)
    return table


def _floats(columns: Columns, name: str) -> Array:
    return np.asarray(columns.get(f"{name}_as_tensor", columns.get(name, ())), np.float64)


def _base_values(columns: Columns) -> Array:
    base = _floats(columns, "base_values")
    return base if base.size else np.zeros(1)
