"""Beam search over any recurrent drafter, for R requests at once."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.models.drafters.candidates import NO_TOKEN, Candidates
from redraft.models.indexing import take

# From each beam's state [R, W, H] and last token [R, W], its next state and logits [R, W, U].
Advance = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def beam_search(
    advance: Advance,
    state: Tensor,  # [R, 1, H]
    root: Tensor,  # [R]
    vocabulary: Tensor,  # [U], the token that each logit stands for
    noise: Tensor,  # [R, D, U], added to the logits of each depth
    beams: int,
) -> Candidates:
    """The root, then the W survivors of each depth. The last W are the final beams."""
    draft_len, size = noise.shape[1:]
    paths, scores = root[:, None, None], torch.zeros_like(root[:, None], dtype=torch.float32)
    survivors = [Candidates(paths, scores)]
    for depth in range(draft_len):
        state, logits = advance(state, paths[:, :, -1])
        logprobs = F.log_softmax(logits.float() + noise[:, depth : depth + 1], dim=-1)
        scores, best = (scores[:, :, None] + logprobs).flatten(1).topk(beams)
        parent = best.div(size, rounding_mode="trunc")  # one op, where // exports seven
        tokens = F.embedding(best % size, vocabulary[:, None])
        paths, state = torch.cat([take(paths, parent), tokens], dim=2), take(state, parent)
        survivors.append(Candidates(paths, scores))
    padded = [F.pad(p, (0, draft_len + 1 - p.shape[2]), value=NO_TOKEN) for p, _ in survivors]
    return Candidates(torch.cat(padded, dim=1), torch.cat([s for _, s in survivors], dim=1))
