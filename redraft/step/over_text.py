"""Running a graph drafter outside the step, at many places of one text, to see how well it does."""

from collections.abc import Callable, Sequence

from torch import Tensor

from redraft.models.drafters.candidates import Candidates, concatenate
from redraft.models.drafters.graph_drafter import GraphDrafter, Observed, Past
from redraft.models.forward_context import DecoderInputs, full_attention_context

_ROWS_AT_ONCE = 32  # each gets a copy of the caches


def _unchanged(hidden: Tensor) -> Tensor:
    return hidden


def drafts_over_text(
    drafter: GraphDrafter,
    following: Tensor,  # [T], the token after each position
    hidden: Tensor,  # [T, H], the model's final hidden states
    taps: Sequence[Tensor],  # each [T, H]
    embed: Callable[[Tensor], Tensor],  # the model's embedding
    starts: Tensor,  # the positions whose following token is a root
    shape: tuple[int, int],  # the beams and the length of a draft
    lm_head: Callable[[Tensor], Tensor] = _unchanged,  # the model's, if the drafter has none
) -> Candidates:
    """Return a row of candidates for each of `starts`, drafted from the text up to there."""
    beams, draft_len = shape
    nodes = DecoderInputs.of_text(following.roll(1))
    observed = Observed(
        nodes=nodes,
        hidden=hidden,
        taps=taps,
        context=full_attention_context(nodes),
        embed=embed,
        next_tokens=following,
    )
    empty_caches = [spec.empty(hidden, 1, len(hidden)) for spec in drafter.config.caches]
    states, caches = drafter.observe(observed, empty_caches)

    drafts = []
    for positions in starts.split(_ROWS_AT_ONCE):
        rows = len(positions)
        past = Past(
            keys_values=[cache.expand(rows, -1, -1, -1) for cache in caches],
            visible=nodes.mask[positions],
            root_position=positions[:, None] + 1,
            lm_head=lm_head,
        )
        no_noise = hidden.new_zeros(rows, draft_len, len(drafter.vocabulary))
        roots = following[positions]
        drafts.append(drafter.propose(states[positions, None], roots, embed, no_noise, beams, past))
    return concatenate(drafts, dim=0)
