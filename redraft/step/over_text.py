"""Running a graph drafter outside the step, at many places of one text, to see how well it does."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from redraft.models.decoder import DecoderInputs, contexts_of
from redraft.models.drafters.candidates import Candidates
from redraft.models.drafters.graph_drafter import GraphDrafter, Observed, Past

_ROWS_AT_ONCE = 32  # each gets a copy of the caches


def drafts_over_text(
    drafter: GraphDrafter,
    following: Tensor,  # [T], the token after each position
    hidden: Tensor,  # [T, H]
    taps: Sequence[Tensor],
    embed: Callable[[Tensor], Tensor],
    starts: Tensor,  # the positions whose following token is a root
    shape: tuple[int, int],  # W and D
    head: Callable[[Tensor], Tensor] = lambda hidden: (
        hidden
    ),  # the model's, if the drafter has none
) -> Candidates:
    nodes, (beams, draft_len) = DecoderInputs.of_text(following.roll(1)), shape
    seen = Observed(
        nodes, hidden, taps, contexts_of(nodes, 0, [None])[None], embed, following[None]
    )
    empty = [hidden.new_zeros(1, c.heads, len(hidden), c.head_size) for c in drafter.config.caches]
    states, caches = drafter.observe(seen, empty)
    parts = []
    for at in starts.split(_ROWS_AT_ONCE):
        held = [cache.expand(len(at), -1, -1, -1) for cache in caches]
        past = Past(held, nodes.mask[0, at], at[:, None] + 1, head)
        no_noise = hidden.new_zeros(len(at), draft_len, len(drafter.vocabulary))
        parts.append(drafter.propose(states[at, None], following[at], embed, no_noise, beams, past))
    return Candidates(*map(torch.cat, zip(*parts, strict=True)))
