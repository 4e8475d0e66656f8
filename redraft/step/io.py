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
    # Each row's tree, as the last step drafted it.
    flat_tokens: Annotated[Tensor, Declared("int64", "batch M", "tree")]
    position_offsets: Annotated[Tensor, Declared("int64", "batch M", "tree")]
    tree_mask: Annotated[Tensor, Declared("bool", "batch M M", "tree")]
    node_range: Annotated[Tensor, Declared("int64", "nodes", "range")]
    query_range: Annotated[Tensor, Declared("int64", "width", "range")]
    context_slots: Annotated[Tensor, Declared("int64", "context", "range")]

    # The call's T tokens. A row's lie together, and are either its tree or a part of `input_ids`.
    input_ids: Annotated[Tensor, Declared("int64", "tokens", "upload")]
    token_rows: Annotated[Tensor, Declared("int64", "tokens", "upload")]
    query_starts: Annotated[Tensor, Declared("int64", "batch", "upload")]
    query_lengths: Annotated[Tensor, Declared("int64", "batch", "upload")]
    tree_sizes: Annotated[Tensor, Declared("int64", "batch", "upload")]  # 0 if it is no tree
    cache_lengths: Annotated[Tensor, Declared("int64", "batch", "upload")]
    # The K tokens that get logits, and where among those each row's root is. -1 if it has none.
    logit_rows: Annotated[Tensor, Declared("int64", "scored", "upload")]
    root_logits: Annotated[Tensor, Declared("int64", "batch", "upload")]
    # Each request's seq_slot, which is its row in the settings below. It is no place in a cache.
    slots: Annotated[Tensor, Declared("int64", "batch", "upload")]
    # Only with a paged cache.
    block_table: Annotated[Tensor, Declared("int64", "batch blocks", "upload")]
    # Only for a drafter that reads it: the token after each of the T, or -1 to take the pick.
    next_tokens: Annotated[Tensor, Declared("int64", "tokens", "upload")]
    # These two index the T tokens. The first is only for self-speculation.
    skippable_rows: Annotated[Tensor, Declared("int64", "unskipped", "range")]
    watched_rows: Annotated[Tensor, Declared("int64", "watched", "range")]
    # How many of a prompt's nodes take their embeddings from prompt_embeds, and not from tokens.
    embedded_nodes: Annotated[Tensor, Declared("int64", "batch", "upload")]
    prompt_embeds: Annotated[Tensor, Declared("model", "CHUNK H", "table")]

    # Those of the K that each stage of sampling runs over. The two truncations index sample_rows.
    control_rows: Annotated[Tensor, Declared("int64", "controlled", "upload")]
    sample_rows: Annotated[Tensor, Declared("int64", "sampled", "upload")]
    top_k_rows: Annotated[Tensor, Declared("int64", "top_k_cut", "upload")]
    top_p_rows: Annotated[Tensor, Declared("int64", "top_p_cut", "upload")]
    mask_rows: Annotated[Tensor, Declared("int64", "masked", "upload")]
    # For each of mask_rows, its row of token_masks, whose bits ban tokens.
    mask_entries: Annotated[Tensor, Declared("int64", "masked", "upload")]
    token_masks: Annotated[Tensor, Declared("int32", "MASKS V/32", "table")]

    # The batch rows that each later stage runs over.
    logprob_rows: Annotated[Tensor, Declared("int64", "reported", "upload")]
    # Only with a drafter inside the graph. In `noise_rows` it is shown the noise of the draws.
    draft_rows: Annotated[Tensor, Declared("int64", "drafted", "upload")]
    noise_rows: Annotated[Tensor, Declared("int64", "noised", "upload")]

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
    # Only for token recycling: the likeliest tokens after each of the K, by the raw logits.
    likely_tokens: Annotated[Tensor | None, Declared("int64", "scored LIKELY", "readback")]
    likely_logits: Annotated[Tensor | None, Declared("float32", "scored LIKELY", "readback")]

    logits: Annotated[Tensor, Declared("float32", "scored V", "result")]
    hidden_states: Annotated[Tensor, Declared("model", "scored H", "result")]
    layer_states: Annotated[Tensor, Declared("model", "L+1 watched H", "result")]
