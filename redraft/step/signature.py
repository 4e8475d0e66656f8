"""The step's declarations, with this engine's sizes and optimisation profiles."""

import math
from dataclasses import replace
from typing import Any, get_type_hints

from redraft.format.tensors import (
    MAX_LOGPROBS,
    Bounds,
    Profile,
    Signature,
    TensorSpec,
    separate_names,
)
from redraft.models.spec import CacheSpec
from redraft.models.states import StateSpec
from redraft.step.config import StepConfig
from redraft.step.io import StepInputs, StepOutputs

# The axes that count what each optional stage runs over: tokens that have logits, or batch rows.
_TOKEN_STAGE_AXES = ("controlled", "sampled", "top_k_cut", "top_p_cut", "masked")
_ROW_STAGE_AXES = ("reported", "drafted", "noised", "chained")
_FEWEST_SCORED = 16  # of the tokens in a chunk of a prompt that is scored
# About where a GPU's 16-bit products become compute-bound, so where the policy stops adding nodes.
_NODES_OF_A_FULL_BATCH = 256


def declare(
    config: StepConfig,
    max_batch_size: int,
    prompt_chunk: int,
    draft_len: int,
    shared_chunk: int | None = None,
) -> Signature:
    """The inputs, the outputs and the profiles of this step.

    `draft_len` is the engine's. It differs from `config.draft_len` in a draft model's graph, which
    shares the engine's noise. `shared_chunk` is the most tokens of one prompt in a call that has
    other requests too, if that is less than `prompt_chunk`.
    """
    sizes = _fixed_sizes(config, max_batch_size, prompt_chunk, draft_len)
    declared_inputs = _tensor_specs(StepInputs, sizes, config.dtype)
    inputs = [spec for spec in declared_inputs if _has_input(config, spec)]
    declared_outputs = _tensor_specs(StepOutputs, sizes, config.dtype)
    outputs = [spec for spec in declared_outputs if _has_output(config, spec)]
    profiles = _profiles(config, max_batch_size, prompt_chunk, shared_chunk or prompt_chunk)
    most_tokens = max(profile["tokens"].max for profile in profiles.values())
    rows, slots = _cache_axes(config, most_tokens)
    for name, cache in config.caches.items():
        cache_input, cache_output = cache_tensors(name, cache, config.dtype, rows, slots)
        inputs.append(cache_input)
        outputs.append(cache_output)
    return Signature(tuple(inputs), tuple(outputs), profiles)


def _fixed_sizes(
    config: StepConfig, max_batch_size: int, prompt_chunk: int, draft_len: int
) -> dict[str, int]:
    """The size of each axis that is fixed when the engine is built."""
    decoder = config.decoder
    return {
        "SEQ_SLOTS": max_batch_size,
        # A step reads 2D + 1 positions. D more let the runtime make the next step's in advance.
        "RING": 3 * draft_len + 1,
        "V": decoder.vocab_size,
        "V/32": math.ceil(decoder.vocab_size / 32),
        "MASKS": 1 + max_batch_size * config.max_nodes,
        "H": decoder.hidden_size,
        "L+1": len(decoder.layers) + 1,
        "CHUNK": prompt_chunk,
        "W": config.beams,
        "CHAINS": config.chains,
        "D": config.draft_len,
        "D+1": config.draft_len + 1,
        "M": config.max_nodes,
        "TOP": min(MAX_LOGPROBS, decoder.vocab_size),
        "LIKELY": config.likely_tokens,
    }


def _tensor_specs(record: Any, sizes: dict[str, int], model_dtype: str) -> list[TensorSpec]:
    """A spec for each annotated field of StepInputs or StepOutputs, with its fixed axes sized."""
    specs = []
    for name, hint in get_type_hints(record, include_extras=True).items():
        declared = hint.__metadata__[0]
        dtype = model_dtype if declared.dtype == "model" else declared.dtype
        axes = tuple(sizes.get(axis, axis) for axis in declared.axes.split())
        specs.append(TensorSpec(name, dtype, axes, declared.role, declared.feeds))
    return specs


def _has_input(config: StepConfig, spec: TensorSpec) -> bool:
    """Whether this step takes the input. One that only a missing feature reads is left out."""
    if spec.name == "next_tokens":
        return config.drafter is not None and config.drafter.reads_next_token
    if spec.name in ("draft_rows", "noise_rows"):
        return config.drafter is not None
    if "chained" in spec.axes:
        return config.chains > 0
    if "blocks" in spec.axes:
        return config.cache_blocks > 0
    if "unskipped" in spec.axes:
        return bool(config.decoder.skippable)
    return True


def _has_output(config: StepConfig, spec: TensorSpec) -> bool:
    return config.likely_tokens > 0 or not spec.name.startswith("likely_")


def _cache_axes(config: StepConfig, most_tokens: int) -> tuple[int | str, int]:
    """The rows of a KV cache, and the slots in each row."""
    if not config.cache_blocks:
        return "batch", config.capacity
    # A paged cache is one pool, which begins with room for the tokens of the largest call.
    node_blocks = math.ceil(most_tokens / config.block_size)
    return 1, (node_blocks + config.cache_blocks) * config.block_size


def cache_tensors(
    name: str, cache: CacheSpec | StateSpec, dtype: str, rows: int | str, slots: int | str
) -> tuple[TensorSpec, TensorSpec]:
    """The input and the output of one cache.

    The graph updates a KV cache in place, so its output is the same tensor. It only reads a
    recurrent state or an int8 cache, and the output is then what the tokens would add to it.
    """
    if isinstance(cache, StateSpec):
        cache_input = TensorSpec(name, "float32", ("batch", cache.heads, cache.size), "state")
        node_size = sum(cache.record)
    else:
        node_size = cache.slot_size
        cache_axes = (rows, cache.heads, slots, node_size)
        cache_input = TensorSpec(name, "int8" if cache.int8 else dtype, cache_axes, "cache")
        if not cache.int8:
            updated = replace(cache_input, name=name.replace("past", "present"), feeds=name)
            return cache_input, updated
    axes = ("tokens", cache.heads, node_size)
    added = TensorSpec(name.replace("past", "new"), cache_input.dtype, axes, "fresh", feeds=name)
    return cache_input, added


def with_separate_caches(signature: Signature) -> Signature:
    """A plan's signature, in which a cache that the graph updates is two: keys, and values."""
    updated = {spec.feeds for spec in signature.outputs if spec.role == "cache"}

    def separated(specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        result: list[TensorSpec] = []
        for spec in specs:
            if spec.name in updated or spec.feeds in updated:
                result.extend(_keys_and_values(spec))
            else:
                result.append(spec)
        return tuple(result)

    return replace(
        signature, inputs=separated(signature.inputs), outputs=separated(signature.outputs)
    )


def _keys_and_values(cache: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    """The two halves of a cache's input or output."""
    rows, heads, *other_axes = cache.axes
    axes = (rows, int(heads) // 2, *other_axes)
    key_name, value_name = separate_names(cache.name)
    key_feeds, value_feeds = separate_names(cache.feeds) if cache.feeds else (None, None)
    keys = replace(cache, name=key_name, axes=axes, feeds=key_feeds)
    values = replace(cache, name=value_name, axes=axes, feeds=value_feeds)
    return keys, values


def _profiles(
    config: StepConfig, max_batch_size: int, prompt_chunk: int, shared_chunk: int
) -> dict[str, Profile]:
    """The optimisation profiles by name, in the plan's order."""
    max_nodes = config.max_nodes
    # A prompt is scored in as many logits as a full batch of trees needs room for.
    prompt_logits = min(max(max_batch_size * max_nodes, _FEWEST_SCORED), prompt_chunk)
    one = Bounds(1, 1, 1)
    chunk = Bounds(1, prompt_chunk, prompt_chunk)
    scored = Bounds(0, 1, prompt_logits)
    prompt = _profile(config, batch=one, nodes=one, width=chunk, tokens=chunk, scored=scored)
    profiles = {
        "prompt": {**prompt, "watched": scored},
        "generation": _trees_profile(config, max_batch_size, max_nodes),
    }
    if max_nodes > 1:
        profiles["plain"] = _trees_profile(config, max_batch_size, max_nodes=1)
    if max_batch_size > 1:
        profiles["batch"] = _batch_profile(config, max_batch_size, prompt_chunk, shared_chunk)
    return profiles


def _trees_profile(config: StepConfig, max_batch_size: int, max_nodes: int) -> Profile:
    """A profile that is tuned for one request's tree, where speculation gains most."""
    nodes = Bounds(1, max_nodes, max_nodes)
    tokens = Bounds(1, max_nodes, max_batch_size * max_nodes)
    batch = Bounds(1, 1, max_batch_size)
    scored = tokens._replace(min=0)
    return _profile(config, batch=batch, nodes=nodes, width=nodes, tokens=tokens, scored=scored)


def _batch_profile(
    config: StepConfig, max_batch_size: int, prompt_chunk: int, shared_chunk: int
) -> Profile:
    """A profile that is tuned for a full batch of trees, and has room for prompts beside them."""
    max_nodes = config.max_nodes
    most_nodes = max_batch_size * max_nodes
    typical = min(max(_NODES_OF_A_FULL_BATCH, max_batch_size), most_nodes)
    return _profile(
        config,
        batch=Bounds(1, max_batch_size, max_batch_size),
        nodes=Bounds(1, max_nodes, max_nodes),
        width=Bounds(1, max_nodes, max(max_nodes, shared_chunk)),
        tokens=Bounds(1, typical, most_nodes + prompt_chunk),
        scored=Bounds(0, typical, most_nodes),
    )


def _profile(
    config: StepConfig,
    *,
    batch: Bounds,
    nodes: Bounds,
    width: Bounds,
    tokens: Bounds,
    scored: Bounds,
) -> Profile:
    """The bounds of every axis, from those of the five that the others follow."""
    context = Bounds(config.block_size, min(1024, config.capacity), config.capacity)
    return {
        "batch": batch,
        "nodes": nodes,
        "width": width,
        "tokens": tokens,
        "scored": scored,
        "context": context,
        "blocks": Bounds(*(slots // config.block_size for slots in context)),
        "unskipped": tokens._replace(min=0),
        "watched": Bounds(0, 1, 1),
        **dict.fromkeys(_TOKEN_STAGE_AXES, scored),
        **dict.fromkeys(_ROW_STAGE_AXES, batch._replace(min=0)),
    }
