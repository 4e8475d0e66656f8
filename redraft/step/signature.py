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

_STAGE_AXES = (
    *("controlled", "sampled", "top_k_cut", "top_p_cut"),
    *("reported", "masked", "drafted", "chained"),
)
_FEWEST_SCORED = 16  # of the tokens in a chunk of a prompt that is scored
# About where a GPU's 16-bit products become compute-bound, so where the policy stops adding nodes.
_NODES_OF_A_FULL_BATCH = 256


def declare(
    config: StepConfig, max_batch_size: int, prompt_chunk: int, draft_len: int
) -> Signature:
    """`draft_len` is the engine's. It sizes the noise, which a draft model's graph shares."""
    decoder = config.decoder
    fixed = {
        "SLOTS": max_batch_size,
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

    def specs(record: Any) -> list[TensorSpec]:
        found = []
        for name, hint in get_type_hints(record, include_extras=True).items():
            dtype, axes, role, feeds = hint.__metadata__[0]
            sized = tuple(fixed.get(axis, axis) for axis in axes.split())
            found.append(
                TensorSpec(name, config.dtype if dtype == "model" else dtype, sized, role, feeds)
            )
        return found

    has = {
        "drafted": config.drafter is not None,
        "chained": config.chains > 0,
        "blocks": config.cache_blocks > 0,
        "unskipped": bool(decoder.skippable),
    }
    inputs = [s for s in specs(StepInputs) if all(has.get(str(a), True) for a in s.axes)]
    if not (config.drafter and config.drafter.reads_next_token):
        inputs = [spec for spec in inputs if spec.name != "next_tokens"]
    outputs = specs(StepOutputs)
    most = config.max_nodes
    # A prompt is scored in as many logits as a full decode step needs room for.
    scored = Bounds(1, 1, min(max(max_batch_size * most, _FEWEST_SCORED), prompt_chunk))
    profiles = {
        "prompt": _profile(config, 1, prompt_chunk, prompt_chunk, scored),
        "generation": _profile(config, max_batch_size, most, most, Bounds(1, most, most)),
    }
    if most > 1:
        profiles["plain"] = _profile(config, max_batch_size, most, 1, Bounds(1, 1, 1))
    if max_batch_size > 1:
        profiles["batch"] = _for_a_full_batch(profiles["generation"])
    # A paged cache's pool begins with room for the nodes of the largest call.
    blocks = math.ceil(max(prompt_chunk, max_batch_size * most) / config.block_size)
    pool = (1, (blocks + config.cache_blocks) * config.block_size)
    rows, slots = pool if config.cache_blocks else ("batch", config.capacity)
    for name, cache in config.caches.items():
        held, result = cache_tensors(name, cache, config.dtype, rows, slots)
        inputs.append(held)
        outputs.append(result)
    return Signature(tuple(inputs), tuple(outputs), profiles)


def with_separate_caches(signature: Signature) -> Signature:
    """A plan's signature, in which a cache that the graph updates is two: keys, and values."""
    updated = {spec.feeds for spec in signature.outputs if spec.role == "cache"}

    def separated(spec: TensorSpec) -> list[TensorSpec]:
        if spec.name not in updated and spec.feeds not in updated:
            return [spec]
        rows, heads, *others = spec.axes
        half = replace(spec, axes=(rows, int(heads) // 2, *others))
        feeds = separate_names(spec.feeds) if spec.feeds else (None, None)
        pairs = zip(separate_names(spec.name), feeds, strict=True)
        return [replace(half, name=name, feeds=fed) for name, fed in pairs]

    inputs = tuple(part for spec in signature.inputs for part in separated(spec))
    outputs = tuple(part for spec in signature.outputs for part in separated(spec))
    return replace(signature, inputs=inputs, outputs=outputs)


def cache_tensors(
    name: str, cache: CacheSpec | StateSpec, dtype: str, rows: int | str, slots: int | str
) -> tuple[TensorSpec, TensorSpec]:
    """A cache's input, and its output: the same tensor, or else what the nodes add to it."""
    if isinstance(cache, StateSpec):
        held = TensorSpec(name, "float32", ("batch", cache.heads, cache.size), "state")
        size = sum(cache.record)
    else:
        size = cache.slot_size
        axes = (rows, cache.heads, slots, size)
        held = TensorSpec(name, "int8" if cache.int8 else dtype, axes, "cache")
        if not cache.int8:
            return held, replace(held, name=name.replace("past", "present"), feeds=name)
    axes = ("batch", cache.heads, "nodes", size)
    return held, TensorSpec(name.replace("past", "new"), held.dtype, axes, "fresh", name)


def _profile(config: StepConfig, batch: int, width: int, nodes: int, scored: Bounds) -> Profile:
    """Tuned for one request, where speculation gains most."""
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


def _for_a_full_batch(generation: Profile) -> Profile:
    batch, most_nodes = generation["batch"].max, generation["nodes"].max
    nodes = min(max(_NODES_OF_A_FULL_BATCH // batch, 1), most_nodes)
    typical = dict.fromkeys(("batch", *_STAGE_AXES), batch)
    typical |= {"nodes": nodes, "scored": nodes, "unskipped": batch * nodes}
    return {axis: b._replace(opt=typical.get(axis, b.opt)) for axis, b in generation.items()}
