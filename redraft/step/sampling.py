"""The model's own next token at every node: controls, truncation and the draw.

Each stage runs over the rows that an index input names, so it costs nothing when none asks for it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.format.tensors import MAX_LOGPROBS
from redraft.models.indexing import count, has_rows, quotient, rows_of, take, with_rows
from redraft.plugins import exporting, triton
from redraft.plugins.ops.cutoff import (
    DEEPEST_LEVEL,
    best_draw,
    levels_of,
    top_k_cutoff,
    top_p_cutoff,
)
from redraft.step.io import StepInputs


class PathLogprobs(NamedTuple):
    chosen: Tensor  # [B, D+1]
    top: Tensor  # [B, D+1, TOP]
    top_tokens: Tensor


class ScoredNodes(NamedTuple):
    """The K tokens that have logits."""

    seq_slots: Tensor  # [K], of their requests
    positions: Tensor  # [K], where each pick would stand in its text
    tree_tokens: Tensor  # [K, N], all of the tree that each lies in
    drafted: Tensor  # [K, N], which of those are on its path, below the root


def pick_tokens(logits: Tensor, nodes: ScoredNodes, inputs: StepInputs) -> Tensor:
    """[K, V] -> [K]."""
    logits = _adjusted(logits, nodes, inputs)
    picks = logits.argmax(-1)
    rows = inputs.sample_rows
    if has_rows(rows) and not exporting() and triton.has_kernels(logits):
        from redraft.plugins.triton.sampling import draw

        settings = (inputs.temperature, inputs.top_k, inputs.top_p, inputs.min_p, inputs.noise)
        draw(logits[:, None], picks, nodes.positions, rows, nodes.seq_slots, *settings)
    elif has_rows(rows):
        picks = with_rows(picks, rows, _drawn(logits, picks, nodes, inputs))
    is_forced = nodes.positions == rows_of(inputs.forced_position, nodes.seq_slots)
    return torch.where(is_forced, rows_of(inputs.forced_token, nodes.seq_slots), picks)


def draft_noise(positions: Tensor, vocabulary: Tensor, inputs: StepInputs) -> Tensor:
    """The noise of the coming draws, [B, D, U], in units of logits. Zero in greedy rows."""
    rows = inputs.noise_rows
    if not has_rows(rows):
        return inputs.noise.new_zeros(*positions.shape, vocabulary.shape[0])
    seq_slots = rows_of(inputs.slots, rows)
    noise = _noise_at(rows_of(positions, rows), seq_slots, inputs)
    noise = noise.index_select(2, vocabulary)
    noise = noise * rows_of(inputs.temperature, seq_slots)[:, None, None]
    return with_rows(noise.new_zeros(*positions.shape, noise.shape[2]), rows, noise)


def report_logprobs(logits: Tensor, path: Tensor, tokens: Tensor, rows: Tensor) -> PathLogprobs:
    """The raw log-probabilities of `tokens`, picked from the rows `path` [B, D+1] of `logits`.

    They are zero outside the batch rows `rows`.
    """
    if not has_rows(rows):
        top = (*path.shape, min(MAX_LOGPROBS, logits.shape[1]))
        return PathLogprobs(
            logits.new_zeros(path.shape), logits.new_zeros(top), path.new_zeros(top)
        )
    logprobs = F.log_softmax(F.embedding(rows_of(path, rows), logits), dim=-1)
    chosen = logprobs.gather(2, rows_of(tokens, rows)[:, :, None])[:, :, 0]
    parts = (chosen, *logprobs.topk(min(MAX_LOGPROBS, logits.shape[1])))
    return PathLogprobs(
        *(with_rows(p.new_zeros(path.shape[0], *p.shape[1:]), rows, p) for p in parts)
    )


def _adjusted(logits: Tensor, nodes: ScoredNodes, inputs: StepInputs) -> Tensor:
    """The logits after masks and controls. Both start from the raw ones, so one copy is enough."""
    adjusted = logits
    entries = None
    # A graph of format 1 has no masks, and the host may run this with its inputs.
    if inputs.token_masks is not None and has_rows(inputs.mask_rows):
        masked = _masked(rows_of(logits, inputs.mask_rows), inputs.mask_entries, inputs.token_masks)
        adjusted = with_rows(adjusted, inputs.mask_rows, masked)
        entries = with_rows(
            torch.zeros_like(nodes.positions), inputs.mask_rows, inputs.mask_entries
        )
    if has_rows(inputs.control_rows):
        controlled = _controlled(logits, nodes, inputs)
        if entries is not None:
            controlled = _masked(
                controlled, rows_of(entries, inputs.control_rows), inputs.token_masks
            )
        adjusted = with_rows(adjusted, inputs.control_rows, controlled)
    return adjusted


def _masked(logits: Tensor, entries: Tensor, token_masks: Tensor) -> Tensor:
    """Set to -inf the logits of the tokens that a grammar bans.

    TensorRT has no bitwise ops, so a word of the mask is cut into its bytes by division, and a
    table gives each byte's eight bits.
    """
    device = logits.device
    words = F.embedding(entries, token_masks)
    byte = quotient(words.long()[..., None] + 2**32, 256 ** torch.arange(4, device=device)) % 256
    every = torch.arange(256, device=device)[:, None]
    bits = quotient(every, 2 ** torch.arange(8, device=device)) % 2
    bias = F.embedding(byte, torch.where(bits > 0, -torch.inf, 0.0))
    return logits + bias.flatten(1)[:, : logits.shape[1]]


def _controlled(logits: Tensor, nodes: ScoredNodes, inputs: StepInputs) -> Tensor:
    """Bias, min_tokens and the penalties, with each node's own path as its history."""
    logits = rows_of(logits, inputs.control_rows)
    nodes = ScoredNodes._make(rows_of(part, inputs.control_rows) for part in nodes)

    def setting(table: Tensor) -> Tensor:
        return rows_of(table if table.dim() == 2 else table[:, None], nodes.seq_slots)

    too_early = nodes.positions[:, None] < setting(inputs.first_end_position)
    logits = logits + setting(inputs.logit_bias)
    logits = torch.where(too_early & setting(inputs.ends_text), -torch.inf, logits)

    # The host has counted the text up to and including the root. TensorRT cannot scatter with a
    # sum, so equal tokens of a tree each write their whole new count.
    counts = setting(inputs.token_counts)
    tokens = nodes.tree_tokens
    on_path = count((tokens[:, :, None] == tokens[:, None]) & nodes.drafted[:, None])
    counts = counts.scatter(1, tokens, counts.gather(1, tokens) + on_path.float())
    written = counts > 0
    factor = setting(inputs.repetition_penalty)
    penalised = torch.where(logits > 0, logits / factor, logits * factor)
    logits = torch.where(written | setting(inputs.in_prompt), penalised, logits)
    logits = logits - counts * setting(inputs.frequency_penalty)
    return logits - written.float() * setting(inputs.presence_penalty)


def _drawn(logits: Tensor, greedy: Tensor, nodes: ScoredNodes, inputs: StepInputs) -> Tensor:
    """For `sample_rows`: Gumbel-max over the tokens that top_k, then top_p, then min_p leave."""
    rows = inputs.sample_rows
    largest = logits.gather(1, greedy[:, None])[:, None]

    def setting(table: Tensor, rows: Tensor) -> Tensor:
        return rows_of(table, rows_of(nodes.seq_slots, rows))[:, None, None]

    def distance(rows: Tensor) -> Tensor:
        """How far each token lies below the likeliest, in nats. Every truncation limits this."""
        below = rows_of(largest, rows) - rows_of(logits, rows)[:, None]
        return below / setting(inputs.temperature, rows)

    limit = torch.full_like(rows_of(largest, rows), DEEPEST_LEVEL)
    if has_rows(inputs.top_k_rows):
        cut = rows_of(rows, inputs.top_k_rows)
        top_k = setting(inputs.top_k, cut)
        temperature = setting(inputs.temperature, cut)
        cutoff = top_k_cutoff(levels_of(distance(cut)), top_k, temperature)
        limit = with_rows(limit, inputs.top_k_rows, cutoff)
    if has_rows(inputs.top_p_rows):
        cut = rows_of(rows, inputs.top_p_rows)
        before = rows_of(limit, inputs.top_p_rows)
        top_p = setting(inputs.top_p, cut)
        temperature = setting(inputs.temperature, cut)
        cutoff = top_p_cutoff(levels_of(distance(cut)), top_p, temperature, before)
        limit = with_rows(limit, inputs.top_p_rows, torch.minimum(before, cutoff))
    limit = torch.minimum(limit, -setting(inputs.min_p, rows).log())
    levels = distance(rows)
    positions = rows_of(nodes.positions, rows)[:, None]
    scores = _noise_at(positions, rows_of(nodes.seq_slots, rows), inputs) - levels
    return best_draw(torch.where(levels <= limit, scores, -torch.inf)).squeeze(1)


def _noise_at(positions: Tensor, seq_slots: Tensor, inputs: StepInputs) -> Tensor:
    """Each request's Gumbel noise for `positions`, from its ring buffer."""
    return take(inputs.noise, positions % inputs.noise.shape[1], seq_slots)
