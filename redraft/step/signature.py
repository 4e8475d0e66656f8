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

# Each of these axes counts the batch rows that one optional stage runs over.
_STAGE_AXES = (
    "controlled",
    "sampled",
    "top_k_cut",
    "top_p_cut",
    "reported",
    "masked",
    "drafted",
    "chained",
)
_FEWEST_SCORED = 16  # of the tokens in a chunk of a prompt that is scored
# About where a GPU's 16-bit products become compute-bound, so where the policy stops adding nodes.
_NODES_OF_A_FULL_BATCH = 256


def declare(
    config: StepConfig, max_batch_size: int, prompt_chunk: int, draft_len: int
) -> Signature:
    """The inputs, the outputs and the profiles of this step.

    `draft_len` is the engine's. It differs from `config.draft_len` in a draft model's graph, which
    shares the engine's noise.
    """
    sizes = _fixed_sizes(config, max_batch_size, prompt_chunk, draft_len)
    declared_inputs = _tensor_specs(StepInputs, sizes, config.dtype)
    inputs = [spec for spec in declared_inputs if _has_input(config, spec)]
    outputs = _tensor_specs(StepOutputs, sizes, config.dtype)
    rows, slots = _cache_axes(config, max_batch_size, prompt_chunk)
    for name, cache in config.caches.items():
        cache_input, cache_output = cache_tensors(name, cache, config.dtype, rows, slots)
        inputs.append(cache_input)
        outputs.append(cache_output)
    profiles = _profiles(config, max_batch_size, prompt_chunk)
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
    if "drafted" in spec.axes:
        return config.drafter is not None
    if "chained" in spec.axes:
        return config.chains > 0
    if "blocks" in spec.axes:
        return config.cache_blocks > 0
    if "unskipped" in spec.axes:
        return bool(config.decoder.skippable)
    return True


def _cache_axes(
    config: StepConfig, max_batch_size: int, prompt_chunk: int
) -> tuple[int | str, int]:
    """The rows of a KV cache, and the slots in each row."""
    if not config.cache_blocks:
        return "batch", config.capacity
    # A paged cache is one pool, which begins with room for the nodes of the largest call.
    most_nodes = max(prompt_chunk, max_batch_size * config.max_nodes)
    node_blocks = math.ceil(most_nodes / config.block_size)
    return 1, (node_blocks + config.cache_blocks) * config.block_size


def cache_tensors(
    name: str, cache: CacheSpec | StateSpec, dtype: str, rows: int | str, slots: int | str
) -> tuple[TensorSpec, TensorSpec]:
    """The input and the output of one cache.

    The graph updates a KV cache in place, so its output is the same tensor. It only reads a
    recurrent state or an int8 cache, and the output is then what the nodes would add to it.
    """
    if isinstance(cache, StateSpec):
        cache_input = TensorSpec(name, "float32", ("batch", cache.heads, cache.size), "state")
        node_size = sum(cache.record)
    else:
        node_size = cache.slot_size
        axes = (rows, cache.heads, slots, node_size)
        cache_input = TensorSpec(name, "int8" if cache.int8 else dtype, axes, "cache")
        if not cache.int8:
            updated = replace(cache_input, name=name.replace("past", "present"), feeds=name)
            return cache_input, updated
    axes = ("batch", cache.heads, "nodes", node_size)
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


def _profiles(config: StepConfig, max_batch_size: int, prompt_chunk: int) -> dict[str, Profile]:
    """The optimisation profiles by name, in the plan's order."""
    max_nodes = config.max_nodes
    # A prompt is scored in as many logits as a full decode step needs room for.
    prompt_logits = min(max(max_batch_size * max_nodes, _FEWEST_SCORED), prompt_chunk)
    profiles = {
        "prompt": _profile(
            config,
            batch=1,
            width=prompt_chunk,
            nodes=prompt_chunk,
            scored=Bounds(1, 1, prompt_logits),
        ),
        "generation": _profile(
            config,
            batch=max_batch_size,
            width=max_nodes,
            nodes=max_nodes,
            scored=Bounds(1, max_nodes, max_nodes),
        ),
    }
    if max_nodes > 1:
        profiles["plain"] = _profile(
            config, batch=max_batch_size, width=max_nodes, nodes=1, scored=Bounds(1, 1, 1)
        )
    if max_batch_size > 1:
        profiles["batch"] = _tuned_for_a_full_batch(profiles["generation"])
    return profiles


def _profile(config: StepConfig, *, batch: int, width: int, nodes: int, scored: Bounds) -> Profile:
    """A profile up to these sizes. It is tuned for one request, where speculation gains most."""
    context = Bounds(config.block_size, min(1024, config.capacity), config.capacity)
    return {
        "batch": Bounds(1, 1, batch),
        "width": Bounds(width, width, width),
        "nodes": Bounds(1, nodes, nodes),
        "scored": scored,
        "context": context,
        "blocks": Bounds(*(slots // config.block_size for slots in context)),
        "unskipped": Bounds(0, nodes, batch * nodes),
        "watched": Bounds(0, 1, scored.max),
        **dict.fromkeys(_STAGE_AXES, Bounds(0, 1, batch)),
    }


def _tuned_for_a_full_batch(generation: Profile) -> Profile:
    """The bounds of `generation`, with the typical sizes of a step in which every row is used."""
    batch = generation["batch"].max
    nodes = min(max(_NODES_OF_A_FULL_BATCH // batch, 1), generation["nodes"].max)
    typical = {"batch": batch, "nodes": nodes, "scored": nodes, "unskipped": batch * nodes}
    typical |= dict.fromkeys(_STAGE_AXES, batch)
    return {
        axis: bounds._replace(opt=typical.get(axis, bounds.opt))
        for axis, bounds in generation.items()
    }
