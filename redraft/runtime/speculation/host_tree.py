"""The draft tree of a request that has a constraint or logits processors.

The host must know such a tree node by node, so it merges the drafts itself. A constraint cuts the
nodes that it forbids, and adds the tokens that it forces, which are drafts that are always right.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from redraft.runtime.constraints.constraint import Constraint
from redraft.runtime.worker.batch import HostTree, TokenPath

# A drafter that puts nearly all its probability on forbidden tokens says little about the others.
# So their probabilities are never divided by less than this.
_MIN_ALLOWED_MASS = 0.1


class HostNode(NamedTuple):
    path: TokenPath  # the tokens that lead to it from the root
    score: float  # the log-probability of that path
    constraint: Constraint | None  # its state after that path


def merge(
    path_scores: Mapping[TokenPath, float], root: Constraint | None, depth: int
) -> list[HostNode]:
    """The root and the drafted nodes, best first, so that any first few of them are a tree.

    `root` is the constraint's state at the root, and `depth` is as deep as forced tokens may go.
    """
    if root is None:
        nodes = [HostNode((), 0.0, None)]
        nodes += [HostNode(path, score, None) for path, score in path_scores.items()]
    else:
        nodes = _constrained_nodes(path_scores, root, depth)
    return sorted(nodes, key=lambda node: (-node.score, len(node.path)))


def host_tree(root_token: int, nodes: Sequence[HostNode]) -> HostTree:
    """The nodes as a worker takes them: their tokens, their parents' indexes and their masks."""
    index_of = {node.path: index for index, node in enumerate(nodes)}
    tokens = [root_token]
    parents = [-1]
    for node in nodes[1:]:
        tokens.append(node.path[-1])
        parents.append(index_of[node.path[:-1]])
    masks = [node.constraint.mask() for node in nodes if node.constraint]
    return HostTree(tokens, parents, masks)


def _constrained_nodes(
    path_scores: Mapping[TokenPath, float], root: Constraint, depth: int
) -> list[HostNode]:
    # By a parent's path: the probability of each drafted token, given that path.
    drafted_after: defaultdict[TokenPath, dict[int, float]] = defaultdict(dict)
    for path, score in path_scores.items():
        parent_path = path[:-1]
        parent_score = path_scores.get(parent_path, 0.0)
        drafted_after[parent_path][path[-1]] = math.exp(min(score - parent_score, 0.0))

    nodes = [HostNode((), 0.0, root)]
    for node in nodes:  # The list grows as it is read, which makes this a breadth-first walk.
        if len(node.path) < depth:
            nodes += _children(node, drafted_after[node.path])
    return nodes


def _children(parent: HostNode, drafted: Mapping[int, float]) -> list[HostNode]:
    """The token that the constraint forces here, or else the drafted tokens that it allows."""
    assert parent.constraint is not None
    probabilities = parent.constraint.forced_token() or drafted
    allowed: dict[int, Constraint] = {}
    for token, probability in probabilities.items():
        constraint = parent.constraint.after_draft(token) if probability else None
        if constraint is not None:
            allowed[token] = constraint

    # The probability of the forbidden tokens is shared out among all the others.
    undrafted_mass = 1 - sum(probabilities.values())
    allowed_mass = undrafted_mass + sum(probabilities[token] for token in allowed)
    allowed_mass = max(allowed_mass, _MIN_ALLOWED_MASS)
    children = []
    for token, constraint in allowed.items():
        score = parent.score + math.log(min(probabilities[token] / allowed_mass, 1.0))
        children.append(HostNode((*parent.path, token), score, constraint))
    return children
