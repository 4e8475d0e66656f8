"""The step's inputs and outputs, each declared once: dtype, axes and role.

A lower-case axis is dynamic. An upper-case one is fixed when the engine is built. docs/engine.md
gives the meaning of each tensor and axis.
"""

from typing import Annotated, NamedTuple

from torch import Tensor

from redraft.format.tensors import Role


class Declared(NamedTuple):
    dtype: str  # "model" stands for the engine's dtype
    axes: str  # their names, with spaces between
    role: Role  # who reads and writes it
    feeds: str | None = None  # for an output, the input that it becomes in the next step


class StepInputs(NamedTuple):
    flat_tokens: Annotated[Tensor, Declared("int64", "batch width", "tree")]
    position_offsets: Annotated[Tensor, Declared("int64", "batch width", "tree")]
    tree_mask: Annotated[Tensor, Declared("bool", "batch width width", "tree")]
    node_range: Annotated[Tensor, Declared("int64", "nodes", "range")]
    context_slots: Annotated[Tensor, Declared("int64", "context", "range")]

    cache_lengths: Annotated[Tensor, Declared("int64", "batch", "upload")]
    tree_sizes: Annotated[Tensor, Declared("int64", "batch", "upload")]
    logit_rows: Annotated[Tensor, Declared("int64", "batch scored", "upload")]
    # Each request's seq_slot, which is its row in the settings below. It is no place in a cache.
    slots: Annotated[Tensor, Declared("int64", "batch", "upload")]
    # Only with a paged cache.
    block_table: Annotated[Tensor, Declared("int64", "batch blocks", "upload")]
    # Only for a drafter that reads it: the prompt's token after this chunk, or -1 to take the pick.
    next_tokens: Annotated[Tensor, Declared("int64", "batch", "upload")]
    # These two index the B * N nodes. The first is only for self-speculation.
    skippable_rows: Annotated[Tensor, Declared("int64", "unskipped", "range")]
    watched_rows: Annotated[Tensor, Declared("int64", "watched", "range")]
    # How many of a prompt's nodes take their embeddings from prompt_embeds, and not from tokens.
    embedded_nodes: Annotated[Tensor, Declared("int64", "batch", "upload")]
    prompt_embeds: Annotated[Tensor, Declared("model", "CHUNK H", "table")]

    # The batch rows that each optional stage runs over. The two truncations index sample_rows.
    control_rows: Annotated[Tensor, Declared("int64", "controlled", "upload")]
    sample_rows: Annotated[Tensor, Declared("int64", "sampled", "upload")]
    top_k_rows: Annotated[Tensor, Declared("int64", "top_k_cut", "upload")]
    top_p_rows: Annotated[Tensor, Declared("int64", "top_p_cut", "upload")]
    logprob_rows: Annotated[Tensor, Declared("int64", "reported", "upload")]
    mask_rows: Annotated[Tensor, Declared("int64", "masked", "upload")]
    # For each node of mask_rows, its row of token_masks, whose bits ban tokens.
    mask_entries: Annotated[Tensor, Declared("int64", "masked scored", "upload")]
    token_masks: Annotated[Tensor, Declared("int32", "MASKS V/32", "table")]
    # Only with a drafter inside the graph.
    draft_rows: Annotated[Tensor, Declared("int64", "drafted", "upload")]

    # The host's own guesses, to be merged into some rows' trees. Not with --drafter none.
    chain_rows: Annotated[Tensor, Declared("int64", "chained", "upload")]
    chain_tokens: Annotated[Tensor, Declared("int64", "chained CHAINS D", "upload")]
    chain_scores: Annotated[Tensor, Declared("float32", "chained CHAINS D", "upload")]
    node_scores: Annotated[Tensor, Declared("float32", "chained nodes", "upload")]

    temperature: Annotated[Tensor, Declared("float32", "SEQ_SLOTS", "setting")]
    top_k: Annotated[Tensor, Declared("float32", "SEQ_SLOTS", "setting")]
    top_p: Annotated[Tensor, Declared("float32", "SEQ_SLOTS", "setting")]
    min_p: Annotated[Tensor, Declared("float32", "SEQ_SLOTS", "setting")]
    noise: Annotated[Tensor, Declared("float32", "SEQ_SLOTS RING V", "setting")]
    repetition_penalty: Annotated[Tensor, Declared("float32", "SEQ_SLOTS", "setting")]
    frequency_penalty: Annotated[Tensor, Declared("float32", "SEQ_SLOTS", "setting")]
    presence_penalty: Annotated[Tensor, Declared("float32", "SEQ_SLOTS", "setting")]
    logit_bias: Annotated[Tensor, Declared("float32", "SEQ_SLOTS V", "setting")]
    token_counts: Annotated[Tensor, Declared("float32", "SEQ_SLOTS V", "setting")]
    in_prompt: Annotated[Tensor, Declared("bool", "SEQ_SLOTS V", "setting")]
    ends_text: Annotated[Tensor, Declared("bool", "SEQ_SLOTS V", "setting")]
    first_end_position: Annotated[Tensor, Declared("int64", "SEQ_SLOTS", "setting")]
    forced_position: Annotated[Tensor, Declared("int64", "SEQ_SLOTS", "setting")]
    forced_token: Annotated[Tensor, Declared("int64", "SEQ_SLOTS", "setting")]


class StepOutputs(NamedTuple):
    num_accepted_tokens: Annotated[Tensor, Declared("int64", "batch", "readback")]
    accepted_tokens: Annotated[Tensor, Declared("int64", "batch D+1", "readback")]
    accepted_path: Annotated[Tensor, Declared("int64", "batch D+1", "readback")]
    logits_finite: Annotated[Tensor, Declared("bool", "batch", "readback")]
    token_logprobs: Annotated[Tensor, Declared("float32", "batch D+1", "readback")]
    top_logprobs: Annotated[Tensor, Declared("float32", "batch D+1 TOP", "readback")]
    top_tokens: Annotated[Tensor, Declared("int64", "batch D+1 TOP", "readback")]

    next_draft_tokens: Annotated[Tensor, Declared("int64", "batch W D+1", "result")]
    next_draft_indices: Annotated[Tensor, Declared("int64", "batch W D+1", "result")]
    next_flat_tokens: Annotated[Tensor, Declared("int64", "batch M", "tree", "flat_tokens")]
    next_spec_decoding_position_offsets: Annotated[
        Tensor, Declared("int64", "batch M", "tree", "position_offsets")
    ]
    spec_decoding_mask: Annotated[Tensor, Declared("bool", "batch M M", "tree", "tree_mask")]
    next_node_scores: Annotated[Tensor, Declared("float32", "batch M", "readback")]

    logits: Annotated[Tensor, Declared("float32", "batch scored V", "result")]
    hidden_states: Annotated[Tensor, Declared("model", "batch scored H", "result")]
    layer_states: Annotated[Tensor, Declared("model", "L+1 watched H", "result")]
