"""From candidate paths to a tree: merge equal prefixes, order the nodes, build the mask.

Three beams from the root 7, with the score of each prefix:

    beams        scores                node:   0  1     2     3     4     5
    7 3 5        0 -0.2 -0.7           token:  7  3     5     8     4     5
    7 3 8        0 -0.2 -1.5           depth:  0  1     2     2     1     2
    7 4 5        0 -1.8 -2.0           score:  0 -0.2  -0.7  -1.5  -1.8  -2.0

Node 3 sees nodes 0, 1 and 3. No child scores above its parent, so any first N nodes are a tree.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from redraft.models.drafters.candidates import NO_TOKEN, Candidates
from redraft.models.indexing import count, take


class Tree(NamedTuple):
    """A padding node repeats the root's token at depth 0, and so has no parent."""

    tokens: Tensor  # [B, N]
    depths: Tensor  # [B, N]
    mask: Tensor  # [B, N, N]; mask[b, i, j] says that j is i or an ancestor of i


def root_alone(root: Tensor, paths: int, draft_len: int) -> Candidates:
    """Candidates in which nothing is drafted. Every path is the root, and only the first counts."""
    column = torch.arange(draft_len + 1, device=root.device)
    later = torch.arange(paths, device=root.device) > 0
    return Candidates(
        torch.where(column == 0, root[:, None, None], NO_TOKEN).expand(-1, paths, -1),
        later.float().masked_fill(later, -torch.inf).expand(root.shape[0], -1),
    )


def best_nodes(candidates: Candidates, node_range: Tensor) -> Candidates:
    """The N likeliest distinct paths, ties by depth and then by index; the rest is padding."""
    paths, scores = candidates
    index = torch.arange(paths.shape[1], device=paths.device)
    order = count(paths >= 0) * paths.shape[1] + index
    # Ranks are counted, since TopK leaves the order of ties open. before[b, i, j]: j precedes i.
    mine, theirs = scores[:, :, None], scores[:, None]
    before = (theirs > mine) | ((theirs == mine) & (order[:, None] < order[:, :, None]))
    same = count(paths[:, :, None] != paths[:, None]) == 0
    live = (scores > -torch.inf) & (count(before & same) == 0)
    rank = count(before & live[:, None])
    chosen = live[:, None] & (rank[:, None] == node_range[:, None])  # [B, N, C]
    source, filled = (chosen.long() * index).sum(-1), count(chosen) > 0
    return Candidates(
        take(paths, source), torch.where(filled, scores.gather(1, source), -torch.inf)
    )


def to_tree(nodes: Candidates) -> Tree:
    """The tokens, depths and ancestor mask of the paths that `best_nodes` chose."""
    paths, real = nodes.paths, nodes.scores > -torch.inf
    depths = count(paths >= 0) - 1
    prefix = count((paths[:, None] >= 0) & (paths[:, None] != paths[:, :, None])) == 0
    node = torch.arange(paths.shape[1], device=paths.device)
    mask = (prefix & real[:, None] & real[:, :, None]) | (node[:, None] == node)
    return Tree(paths.gather(2, depths[:, :, None])[:, :, 0], depths, mask)


def locate_cells(beams: Tensor, nodes: Candidates) -> Tensor:
    """The node of each cell of `beams` [B, W, D+1], or -1 where it was cut from the tree."""
    paths = nodes.paths[:, None]  # [B, 1, M, D+1]
    on_beam = count((paths >= 0) & (paths != beams[:, :, None])) == 0  # [B, W, M]
    on_beam = on_beam & (nodes.scores[:, None] > -torch.inf)
    column = torch.arange(beams.shape[2], device=beams.device)
    is_cell = on_beam[..., None] & (count(paths >= 0)[..., None] == column + 1)
    number = torch.arange(1, nodes.paths.shape[1] + 1, device=beams.device)
    return (is_cell.long() * number[:, None]).sum(2) - 1


def first_nodes(tree: Tree, node_range: Tensor) -> Tree:
    tokens, depths, mask = (part.index_select(1, node_range) for part in tree)
    return Tree(tokens, depths, mask.index_select(2, node_range))


def pad_from(tree: Tree, node_range: Tensor, sizes: Tensor) -> Tree:
    """In row b, turn the nodes from sizes[b] on into padding."""
    live = node_range < sizes[:, None]
    return Tree(
        torch.where(live, tree.tokens, tree.tokens[:, :1]),
        torch.where(live, tree.depths, 0),
        (tree.mask & live[:, :, None]) | (node_range[:, None] == node_range),
    )


def with_chains(tree: Tree, scores: Tensor, chains: Tensor, chain_scores: Tensor) -> Candidates:
    """The tree's N paths, with their `scores`, and every prefix of `chains` [B, chains, D]."""
    column = torch.arange(chains.shape[2] + 1, device=chains.device)
    in_column = tree.mask[:, :, None] & (tree.depths[:, None] == column[:, None])[:, None]
    paths = (in_column.long() * (tree.tokens[:, None, None] - NO_TOKEN)).sum(-1) + NO_TOKEN
    root = tree.tokens[:, :1, None].expand(-1, chains.shape[1], -1)
    rooted = torch.cat([root, chains], dim=2)[:, :, None]
    prefixes = torch.where(column <= column[1:, None], rooted, NO_TOKEN).flatten(1, 2)
    return Candidates(
        torch.cat([paths, prefixes], 1), torch.cat([scores, chain_scores.flatten(1)], 1)
    )
