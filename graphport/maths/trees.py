"""Decision forests as gathers: every row walks many trees at once, one level at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.ir import Array, Iteration, Tensor, any_of, arange, concat, constant, full, loop, op, where
from graphport.maths.signs import assume_never_negative

DEEPEST = 4096
LARGEST_TABLE = 1 << 28  # nodes times targets

_WALKS_AT_ONCE = 1 << 16  # rows times trees: few enough to stay in the cache, and enough to repay an op's overhead


class Test(IntEnum):
    """What a node asks of its feature."""

    AT_MOST = 0
    BELOW = 1
    AT_LEAST = 2
    ABOVE = 3
    AMONG = 4
    NOT_AMONG = 5
    LEAF = 6


@dataclass(frozen=True)
class Forest:
    """Each array but `roots` has an entry for each node."""

    roots: Array
    tests: Array
    features: Array
    thresholds: Array
    members: Mapping[int, Sequence[float]]  # by node, for the tests of membership
    passes_nan: Array
    if_true: Array
    if_false: Array
    weights: Array  # [nodes, targets]; a target that a leaf does not score holds the reduction's identity


def forest_scores(x: Tensor, forest: Forest, reduction: str = "Sum") -> Tensor:
    """For each row of `x`, the Sum, Min or Max over the trees of the weights of the leaf that it reaches."""
    columns, column_of, limits, is_swapped = _one_kind_of_test(x, forest)
    children = _children(forest, is_swapped)
    depths = _heights(children)[forest.roots]
    order = np.argsort(-depths, kind="stable")  # so that the first tree of a group is its deepest

    # A node's number is doubled, so that adding the test's result picks its child.
    roots = constant(2 * forest.roots[order], np.int32)
    depth_of = constant(depths[order])
    column_table = constant(np.repeat(column_of, 2), np.int32)
    limit_table = constant(np.repeat(limits, 2), x.dtype)
    child_table = constant(2 * children.ravel(), np.int32)
    weights = constant(forest.weights)

    rows = x.dim(0)
    cells = columns.reshape(-1)
    row_starts = (arange(rows) * columns.dim(1)).astype(np.int32)
    group = op.Max(_WALKS_AT_ONCE / op.Max(rows, 1), 1)

    def descend(_: Tensor, nodes: Tensor) -> Iteration:
        cell = _take(cells, _take(column_table, nodes) + row_starts)
        says_yes = cell <= _take(limit_table, nodes)
        return None, [_take(child_table, nodes + says_yes.astype(np.int32))], []

    def add_group(number: Tensor, total: Tensor) -> Iteration:
        first = number * group
        starts = roots[first : first + group][:, None].expand(1, rows)
        (leaves,) = loop(descend, [starts], trips=depth_of[first])
        scores = _take(weights, leaves / 2).reduce(f"Reduce{reduction}", 0)
        return None, [getattr(op, reduction)(total, scores).assume(total.shape)], []

    empty = full([rows, forest.weights.shape[1]], identity_of(reduction), forest.weights.dtype)
    (total,) = loop(add_group, [empty], trips=(len(order) + group - 1) / group)
    return total


def _take(table: Tensor, indices: Tensor) -> Tensor:
    """A gather that spares writers the ops for negative indices."""
    assume_never_negative(indices)
    return table[indices]


def identity_of(reduction: str) -> float:
    return {"Sum": 0.0, "Min": np.inf, "Max": -np.inf}[reduction]


def _one_kind_of_test(x: Tensor, forest: Forest) -> tuple[Tensor, Array, Array, Array]:
    """Derive columns from `x` such that every node only asks whether one of them is at most a limit.

    Returns the columns, and for each node its column, its limit, and whether a yes means that its own test fails.
    """
    tests = forest.tests
    is_negated = np.isin(tests, (Test.BELOW, Test.AT_LEAST))  # x < t is the opposite of -x <= -t
    is_swapped = np.isin(tests, (Test.BELOW, Test.ABOVE, Test.NOT_AMONG))
    nan_says_yes = forest.passes_nan != is_swapped
    features = np.where(tests == Test.LEAF, 0, forest.features)
    limits = np.where(is_negated, -forest.thresholds, forest.thresholds)

    kinds, column_of = np.unique(np.stack([features, is_negated, nan_says_yes], 1), axis=0, return_inverse=True)
    compared = x[:, kinds[:, 0]] * constant(1 - 2 * kinds[:, 1], x.dtype)
    columns = [where(op.IsNaN(compared) & constant(kinds[:, 2], bool), -np.inf, compared)]

    questions: dict[tuple[int, bool, tuple[float, ...]], int] = {}
    for node, members in forest.members.items():
        question = (features[node], nan_says_yes[node], tuple(members))
        column_of[node] = len(kinds) + questions.setdefault(question, len(questions))
        limits[node] = 0
    if questions:
        columns.append((~_is_member(x, *zip(*questions))).astype(x.dtype))
    return concat(columns, 1), column_of, limits, is_swapped


def _is_member(x: Tensor, features: Sequence[int], nan_is: Sequence[bool], sets: Sequence[Sequence[float]]) -> Tensor:
    table = np.full((len(sets), max(1, *map(len, sets))), np.nan, x.dtype)
    for row, members in zip(table, sets):
        row[: len(members)] = members
    asked = x[:, np.array(features)]
    return any_of(asked[:, :, None].eq(constant(table)), 2) | (op.IsNaN(asked) & constant(nan_is, bool))


def _children(forest: Forest, is_swapped: Array) -> Array:
    """For each node, where a no and a yes lead. A leaf leads to itself."""
    children = np.stack([forest.if_false, forest.if_true], 1)
    children[is_swapped] = children[is_swapped, ::-1]
    leaves = np.flatnonzero(forest.tests == Test.LEAF)
    children[leaves] = leaves[:, None]
    if not all(((numbers >= 0) & (numbers < len(children))).all() for numbers in (children, forest.roots)):
        raise InvalidModel("a tree refers to a node that does not exist")
    return children


def _heights(children: Array) -> Array:
    """How many steps may lie between each node and a leaf."""
    heights = np.zeros(len(children), np.int64)
    is_settled = (children == np.arange(len(children))[:, None]).all(1)
    pending = np.flatnonzero(~is_settled)
    for height in range(1, DEEPEST + 1):
        ready = is_settled[children[pending]].all(1)
        if not ready.any():
            break
        heights[pending[ready]] = height
        is_settled[pending[ready]] = True
        pending = pending[~ready]
    if pending.size:
        raise Unsupported(f"a tree has a cycle, or is more than {DEEPEST} levels deep")
    return heights
