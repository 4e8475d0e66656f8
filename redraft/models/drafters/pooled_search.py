"""The tree search of EAGLE-3 and DFlash, which keeps every path that it scores as a candidate."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.models.drafters.candidates import NO_TOKEN, Candidates
from redraft.models.indexing import take

# From the depth, the live nodes' tokens [R, T] and their parents among the last live nodes [R, T],
# each one's W best children: log-probabilities and tokens, [R, T, W]. At first the root is alone.
Expand = Callable[[int, Tensor, Tensor | None], tuple[Tensor, Tensor]]


def pooled_search(expand: Expand, root: Tensor, beams: int, draft_len: int) -> Candidates:
    """The root, the W * D best of all the paths that were scored, and then the W final beams."""
    paths, scores = root[:, None, None], torch.zeros_like(root[:, None], dtype=torch.float32)
    alone, parents, pool = Candidates(_padded(paths, draft_len), scores), None, []
    for depth in range(draft_len):
        logprobs, tokens = expand(depth, paths[:, :, -1], parents)
        stems = paths[:, :, None].expand(-1, -1, beams, -1)
        children = torch.cat([stems, tokens[..., None]], dim=3).flatten(1, 2)
        child_scores = (scores[:, :, None] + logprobs).flatten(1)
        pool.append(Candidates(_padded(children, draft_len), child_scores))
        scores, best = child_scores.topk(beams)
        paths, parents = take(children, best), best.div(beams, rounding_mode="trunc")
    # No tree is larger, and ordering the nodes compares every pair of candidates.
    every = _joined(pool)
    best_scores, best = every.scores.topk(beams * draft_len)
    kept = Candidates(take(every.paths, best), best_scores)
    return _joined([alone, kept, Candidates(paths, scores)])


def best_tokens(logits: Tensor, vocabulary: Tensor, beams: int) -> tuple[Tensor, Tensor]:
    """[R, T, U] -> the log-probabilities and the tokens of the W best, [R, T, W]."""
    logprobs, best = F.log_softmax(logits, dim=-1).topk(beams)
    return logprobs, F.embedding(best, vocabulary[:, None])[..., 0]


def _padded(paths: Tensor, draft_len: int) -> Tensor:
    return F.pad(paths, (0, draft_len + 1 - paths.shape[2]), value=NO_TOKEN)


def _joined(parts: list[Candidates]) -> Candidates:
    return Candidates(*(torch.cat(field, dim=1) for field in zip(*parts, strict=True)))
