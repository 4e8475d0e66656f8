"""Scoring a drafter on held-out answers, with the engine's own beam search and tree."""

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
from redraft.training.taps import TappedConversation

_BEAMS = 4
TREE_SIZES = (4, 8, 16)
_GREEDY_AGREEMENT = 0.94  # It is below 1 because the stored hidden states are rounded to bf16.
_PAST_THE_END = NO_TOKEN - 1  # It pads a text, and equals no draft token and no padding of a path.


class HeldOutScore(NamedTuple):
    tokens_per_step: dict[int, float]  # by tree size
    acceptance_by_depth: list[float]  # with the largest tree


def as_conversations(data: Shard) -> list[TappedConversation]:
    """Each answer as a conversation with no prompt, for a drafter that reads no prompts or taps."""
    answers = list(answers_of(data))
    hidden_by_answer = data.hidden.split([len(answer) for answer in answers])
    return [
        TappedConversation(answer, hidden, len(answer))
        for answer, hidden in zip(answers, hidden_by_answer, strict=True)
    ]


def greedy_answers(
    conversations: Sequence[TappedConversation], lm_head: Tensor
) -> list[TappedConversation]:
    """The conversations whose answers were decoded greedily, or all of them if there are none."""
    lm_head = lm_head.to(training_device()).float()
    hidden_size = lm_head.shape[1]
    greedy = []
    for conversation in conversations:
        answer = slice(-conversation.answer_length, None)
        hidden = conversation.states[answer, -hidden_size:].to(lm_head)  # Any taps come first.
        is_argmax = (hidden @ lm_head.T).argmax(-1).cpu() == conversation.tokens[answer]
        if is_argmax.float().mean() >= _GREEDY_AGREEMENT:
            greedy.append(conversation)
    return greedy or list(conversations)


@torch.no_grad()
def evaluate(
    drafter: GraphDrafter,
    embedding: Tensor,
    conversations: Sequence[TappedConversation],
    draft_len: int,
) -> HeldOutScore:
    """Replay speculative decoding of each answer, once for each of TREE_SIZES."""
    device = training_device()
    drafter = drafter.to(device)
    embedding = embedding.to(device)
    tables = [
        _accepted_lengths(drafter, embedding, conversation, draft_len)
        for conversation in conversations
    ]

    accepted_by_size = {}  # For each tree size, the draft tokens that each step accepts.
    for size in TREE_SIZES:
        steps = []
        for table in tables:
            steps += _replay_steps(table[:, size - 1].tolist())
        accepted_by_size[size] = torch.tensor(steps or [0])

    with_largest_tree = accepted_by_size[TREE_SIZES[-1]]
    return HeldOutScore(
        tokens_per_step={
            size: 1 + float(accepted.float().mean()) for size, accepted in accepted_by_size.items()
        },
        acceptance_by_depth=[
            float((with_largest_tree > depth).float().mean()) for depth in range(draft_len)
        ],
    )


def _accepted_lengths(
    drafter: GraphDrafter, embedding: Tensor, conversation: TappedConversation, draft_len: int
) -> Tensor:
    """Draft a tree at each of the answer's A tokens, and count the draft tokens that are right.

    The result is [A, largest tree size]. Column n is for the tree of the best n + 1 nodes.
    """
    device = embedding.device
    tokens = conversation.tokens.to(device).long()
    states = conversation.states.to(device).float()
    *taps, hidden = states.split(embedding.shape[1], dim=1)
    starts = torch.arange(len(tokens) - conversation.answer_length, len(tokens), device=device)
    beams = min(_BEAMS, len(drafter.vocabulary))

    def embed(token_ids: Tensor) -> Tensor:
        return embedding[token_ids].float()

    candidates = drafts_over_text(drafter, tokens, hidden, taps, embed, starts, (beams, draft_len))
    nodes = best_nodes(candidates, torch.arange(TREE_SIZES[-1], device=device))
    paths = nodes.paths[:, :, 1:]  # [A, nodes, D], without the root, and negative past the node

    padded_text = torch.cat([tokens, tokens.new_full((draft_len,), _PAST_THE_END)])
    true_tokens = padded_text[starts[:, None] + torch.arange(1, draft_len + 1, device=device)]
    matches = paths == true_tokens[:, None]
    is_accepted = (matches | (paths < 0)).all(-1)
    accepted_depths = torch.where(is_accepted, matches.sum(-1), 0)
    return accepted_depths.cummax(1).values


def _replay_steps(accepted_at: list[int]) -> list[int]:
    """The draft tokens that each decoding step accepts, from the count at every position.

    A step skips the positions that it accepts, so no draft starts from those.
    """
    steps = []
    position = 0
    while position < len(accepted_at) - 1:
        steps.append(accepted_at[position])
        position += 1 + accepted_at[position]
    return steps
