"""Between the rows' trees, [B, N], and the T packed tokens that the model runs over."""

import torch
from torch import Tensor

from redraft.models.forward_context import DecoderInputs
from redraft.models.indexing import rows_of
from redraft.plugins.context import Packing
from redraft.step.io import StepInputs
from redraft.step.sampling import ScoredNodes
from redraft.step.tree import Tree


def pack(tree: Tree, inputs: StepInputs) -> DecoderInputs:
    """Lay the rows' tokens side by side: the nodes of a tree, or a chain of `input_ids`."""
    places = inputs.query_range
    packing = Packing.of(inputs.query_starts, inputs.query_lengths, inputs.token_rows, places)
    in_tree = rows_of(inputs.tree_sizes, packing.rows) > 0

    nodes = tree.tokens.shape[1]
    ancestors = at_tokens(tree.mask, packing).index_select(1, places.clamp(max=nodes - 1).long())
    ancestors = ancestors & (places < nodes)
    earlier = places <= packing.offsets[:, None]
    return DecoderInputs(
        tokens=torch.where(in_tree, at_tokens(tree.tokens, packing), inputs.input_ids),
        depths=torch.where(in_tree, at_tokens(tree.depths, packing), packing.offsets),
        mask=(in_tree[:, None] & ancestors) | (~in_tree[:, None] & earlier),
        packing=packing,
        cache_lengths=inputs.cache_lengths,
        context_slots=inputs.context_slots,
        block_table=inputs.block_table,
        skippable_rows=inputs.skippable_rows,
        watched_rows=inputs.watched_rows,
        embedded_nodes=inputs.embedded_nodes,
        prompt_embeds=inputs.prompt_embeds,
    )


def at_tokens(x: Tensor, packing: Packing) -> Tensor:
    """[B, N, ...] -> [T, ...]. A token of a prompt gets what some node of its row has."""
    nodes = x.shape[1]
    cells = packing.rows * nodes + packing.offsets.clamp(max=nodes - 1).long()
    return rows_of(x.flatten(0, 1), cells)


def scored_nodes(tree: Tree, packed: DecoderInputs, inputs: StepInputs) -> ScoredNodes:
    """What the sampler needs to know of the K tokens that have logits."""
    tokens = inputs.logit_rows
    rows = rows_of(packed.packing.rows, tokens)
    ancestors = rows_of(at_tokens(tree.mask, packed.packing), tokens)
    return ScoredNodes(
        seq_slots=rows_of(inputs.slots, rows),
        positions=rows_of(packed.positions, tokens) + 1,
        tree_tokens=rows_of(tree.tokens, rows),
        drafted=ancestors & (rows_of(tree.depths, rows) > 0),
    )


def node_logit_rows(inputs: StepInputs) -> Tensor:
    """Which of the K has each node's logits, [B, N]. It is -1 in a row that has none.

    Padding takes the root's. A prompt's row is all padding, and its root is its last token.
    """
    is_real = inputs.node_range < inputs.tree_sizes[:, None]
    return inputs.root_logits[:, None] + torch.where(is_real, inputs.node_range, 0)


def at_nodes(x: Tensor, logit_rows: Tensor) -> Tensor:
    """x [K] at `logit_rows` [B, J], and zero where that is -1. K may be 0."""
    with_zero = torch.cat([x.new_zeros(1), x])
    return rows_of(with_zero, logit_rows.flatten() + 1).view(logit_rows.shape)


def token_of_node(node: Tensor, packing: Packing, tree_sizes: Tensor) -> Tensor:
    """Which of the T is each row's `node` [B]. In a prompt's row, it is the last token."""
    offsets = torch.where(tree_sizes > 0, node, packing.sizes - 1)
    return (packing.starts + offsets).clamp(min=0)
