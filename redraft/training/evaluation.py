"""How a drafter does on held-out answers, by the engine's own search and tree."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.models.drafters.candidates import NO_TOKEN
from redraft.models.drafters.graph_drafter import GraphDrafter
from redraft.step.over_text import drafts_over_text
from redraft.step.tree import best_nodes
from redraft.training.corpus import answers_of
from redraft.training.hardware import training_device
from redraft.training.shards import Shard
from redraft.training.taps import Conversation

_BEAMS = 4
TREE_SIZES = (4, 8, 16)
_GREEDY_AGREEMENT = 0.94  # not 1, since the hidden states were rounded to bf16


class Score(NamedTuple):
    tokens_per_step: dict[int, float]  # by tree size
    acceptance_by_depth: list[float]  # with the largest tree


def as_conversations(data: Shard) -> list[Conversation]:
    """For a drafter that reads neither prompts nor taps."""
    answers = [*answers_of(data)]
    states = data.hidden.split([*map(len, answers)])
    return [Conversation(a, s, len(a)) for a, s in zip(answers, states, strict=True)]


def greedy_answers(conversations: Sequence[Conversation], head: Tensor) -> list[Conversation]:
    """Those that were written greedily, or all of them if there is none."""
    head, greedy = head.to(training_device()).float(), []
    for each in conversations:
        hidden = each.states[-each.answer_length :, -head.shape[1] :].to(head)
        agreed = (hidden @ head.T).argmax(-1).cpu() == each.tokens[-each.answer_length :]
        greedy += [each] if agreed.float().mean() >= _GREEDY_AGREEMENT else []
    return greedy or [*conversations]


@torch.no_grad()
def evaluate(
    drafter: GraphDrafter, embedding: Tensor, conversations: Sequence[Conversation], draft_len: int
) -> Score:
    drafter, embedding = drafter.to(device := training_device()), embedding.to(device)
    kept = [_kept(drafter, embedding, each, draft_len) for each in conversations]
    steps = {
        size: torch.tensor([n for own in kept for n in _walk(own[:, size - 1].tolist())] or [0])
        for size in TREE_SIZES
    }
    return Score(
        {size: 1 + float(accepted.float().mean()) for size, accepted in steps.items()},
        [float((steps[TREE_SIZES[-1]] > depth).float().mean()) for depth in range(draft_len)],
    )


def _kept(drafter: GraphDrafter, embedding: Tensor, each: Conversation, draft_len: int) -> Tensor:
    """How many guesses are right among the first 1, 2, ... nodes drafted at each answer token."""
    device = embedding.device
    tokens, states = each.tokens.to(device).long(), each.states.to(device).float()
    *taps, hidden = states.split(embedding.shape[1], dim=1)
    starts = torch.arange(len(tokens) - each.answer_length, len(tokens), device=device)
    shape = min(_BEAMS, len(drafter.vocabulary)), draft_len
    candidates = drafts_over_text(
        drafter, tokens, hidden, taps, lambda ids: embedding[ids].float(), starts, shape
    )
    guesses = best_nodes(candidates, torch.arange(TREE_SIZES[-1], device=device)).paths[:, :, 1:]
    written = torch.cat([tokens, tokens.new_full((draft_len,), NO_TOKEN - 1)])  # equals no guess
    right = (
        guesses == written[starts[:, None] + torch.arange(1, draft_len + 1, device=device)][:, None]
    )
    return ((right | (guesses < 0)).all(-1) * right.sum(-1)).cummax(1).values


def _walk(kept: list[int]) -> list[int]:
    """The guesses kept at each step of decoding. A step skips the positions that it accepts."""
    accepted, position = [], 0
    while position < len(kept) - 1:
        accepted.append(kept[position])
        position += 1 + kept[position]
    return accepted
