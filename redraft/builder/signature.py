"""The step's declarations, with this engine's sizes and optimisation profiles."""

from typing import Any, get_type_hints

from redraft.models.step import StepConfig
from redraft.models.step_io import StepInputs, StepOutputs
from redraft.tensors import MAX_LOGPROBS, Bounds, Profile, Signature, TensorSpec

_STAGE_AXES = ("controlled", "sampled", "top_k_cut", "top_p_cut", "reported", "drafted", "chained")
_SCORED_PROMPT_ROWS = 16  # for `verify`; generating needs one


def declare(config: StepConfig, max_batch_size: int, prompt_chunk: int) -> Signature:
    decoder = config.decoder
    fixed = {
        "SLOTS": max_batch_size,
        "RING": 2 * config.draft_len + 1,
        "V": decoder.vocab_size,
        "H": decoder.hidden_size,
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

    present = {"drafted": config.drafter is not None, "chained": config.chains > 0}
    inputs = [spec for spec in specs(StepInputs) if present.get(str(spec.axes[0]), True)]
    outputs = specs(StepOutputs)
    cache_axes = ("batch", decoder.kv_heads, config.capacity, decoder.head_size)
    for layer in range(decoder.layers):
        for kind in ("key", "value"):
            past, updated = f"past_{kind}_{layer}", f"present_{kind}_{layer}"
            inputs.append(TensorSpec(past, config.dtype, cache_axes, "cache"))
            outputs.append(TensorSpec(updated, config.dtype, cache_axes, "cache", past))
    profiles = {
        "prompt": _profile(config, 1, prompt_chunk, Bounds(1, 1, _SCORED_PROMPT_ROWS)),
        "generation": _profile(
            config, max_batch_size, config.max_nodes, Bounds(1, config.max_nodes, config.max_nodes)
        ),
    }
    return Signature(tuple(inputs), tuple(outputs), profiles)


def _profile(config: StepConfig, batch: int, width: int, scored: Bounds) -> Profile:
    """Tuned for one request, where speculation gains most."""
    return {
        "batch": Bounds(1, 1, batch),
        "width": Bounds(width, width, width),
        "nodes": Bounds(1, width, width),
        "scored": scored,
        "context": Bounds(1, min(1024, config.capacity), config.capacity),
        **dict.fromkeys(_STAGE_AXES, Bounds(0, 1, batch)),
    }
