"""Beam search over any recurrent drafter, for R requests at once."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.models.drafters.candidates import Candidates, pad_paths
from redraft.models.indexing import take

# Takes each beam's state [R, W, H] and last token [R, W]. Returns its next state, and its logits
# [R, W, U]. At the first depth there is only one beam.
Advance = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def beam_search(
    advance: Advance,
    state: Tensor,  # [R, 1, H]
    root: Tensor,  # [R]
    vocabulary: Tensor,  # [U], the token that each logit stands for
    noise: Tensor,  # [R, D, U], added to the logits of each depth
    beams: int,  # W
) -> Candidates:
    """Return the root, and then the W survivors of each depth. The last W are the final beams."""
    draft_len, vocab_size = noise.shape[1:]
    paths = root[:, None, None]
    scores = torch.zeros_like(root[:, None], dtype=torch.float32)
    paths_by_depth = [paths]
    scores_by_depth = [scores]
    for depth in range(draft_len):
        state, logits = advance(state, paths[:, :, -1])
        logprobs = F.log_softmax(logits.float() + noise[:, depth : depth + 1], dim=-1)
        scores, best = (scores[:, :, None] + logprobs).flatten(1).topk(beams)
        parents = best.div(vocab_size, rounding_mode="trunc")  # one op, where // exports seven
        tokens = F.embedding(best % vocab_size, vocabulary[:, None])
        paths = torch.cat([take(paths, parents), tokens], dim=2)
        state = take(state, parents)
        paths_by_depth.append(paths)
        scores_by_depth.append(scores)
    padded = [pad_paths(survivors, draft_len) for survivors in paths_by_depth]
    return Candidates(torch.cat(padded, dim=1), torch.cat(scores_by_depth, dim=1))
