"""The tree search of the draft heads, which keeps every path that it scores as a candidate."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.models.drafters.candidates import Candidates, concatenate, pad_paths
from redraft.models.indexing import take


class Children(NamedTuple):
    """The W likeliest tokens after each of T nodes, in each of R requests."""

    logprobs: Tensor  # [R, T, W]
    tokens: Tensor  # [R, T, W]


# Takes the depth, the live nodes' tokens [R, T], and the index of each one's parent among the last
# live nodes [R, T]. At depth 0 the root is the only live node, and the parents are None.
Expand = Callable[[int, Tensor, Tensor | None], Children]


def pooled_search(expand: Expand, root: Tensor, beams: int, draft_len: int) -> Candidates:
    """Return the root, the W * D best of all the paths that were scored, and the W final beams."""
    paths = root[:, None, None]
    scores = torch.zeros_like(root[:, None], dtype=torch.float32)
    root_alone = Candidates(pad_paths(paths, draft_len), scores)
    parents = None
    scored_by_depth = []
    for depth in range(draft_len):
        children = expand(depth, paths[:, :, -1], parents)
        prefixes = paths[:, :, None].expand(-1, -1, beams, -1)
        child_paths = torch.cat([prefixes, children.tokens[..., None]], dim=3).flatten(1, 2)
        child_scores = (scores[:, :, None] + children.logprobs).flatten(1)
        scored_by_depth.append(Candidates(pad_paths(child_paths, draft_len), child_scores))
        scores, best = child_scores.topk(beams)
        paths = take(child_paths, best)
        parents = best.div(beams, rounding_mode="trunc")
    # The pool is cut to the largest tree's size, as ordering the nodes compares every pair of them.
    pool = concatenate(scored_by_depth, dim=1)
    best_scores, best = pool.scores.topk(beams * draft_len)
    kept = Candidates(take(pool.paths, best), best_scores)
    return concatenate([root_alone, kept, Candidates(paths, scores)], dim=1)


def best_children(logits: Tensor, vocabulary: Tensor, beams: int) -> Children:
    """The likeliest tokens by `logits` [R, T, U]. `vocabulary` [U] has each logit's token."""
    logprobs, best = F.log_softmax(logits, dim=-1).topk(beams)
    return Children(logprobs, F.embedding(best, vocabulary[:, None])[..., 0])
