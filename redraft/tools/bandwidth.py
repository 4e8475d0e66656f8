"""How fast the memory can be read, and how much of it a step must read."""

import time

import torch

from redraft.format.manifest import Manifest
from redraft.models.experts import Experts
from redraft.models.spec import from_json
from redraft.models.states import StateSpec
from redraft.step.config import StepConfig
from redraft.step.step import Step

_PROBE_BYTES = {"cpu": 1 << 29, "cuda": 1 << 30}  # well past any last-level cache
_TRIALS = 12


def measure_bandwidth(device: torch.device) -> float:
    """In bytes a second: the best of several sums over a large buffer."""
    probe, best = torch.ones(_PROBE_BYTES[device.type] // 4, device=device), float("inf")
    for _ in range(_TRIALS):
        started = time.perf_counter()
        float(probe.sum())
        best = min(best, time.perf_counter() - started)
    return probe.nbytes / best


def step_bytes(manifest: Manifest, context: int) -> int:
    """The graph's weights, less the tables that it only looks rows up in, and one row's cache."""
    step: StepConfig = from_json(manifest.step)
    shape, size = step.decoder, getattr(torch, step.dtype).itemsize
    looked_up = step.capacity * shape.rotary_size + shape.learned_positions * shape.hidden_size
    if (step.quantize and step.quantize_head) or not shape.tied_head:
        looked_up += shape.vocab_size * shape.hidden_size
    weights = manifest.weight_bytes - manifest.narrowed_bytes
    return weights + live_cache_bytes(step, context) - looked_up * size - _idle_expert_bytes(step)


def live_cache_bytes(step: StepConfig, context: int) -> int:
    """That the layers must read for one request."""
    item_size = getattr(torch, step.dtype).itemsize
    total = 0
    for attention in (layer.attention for layer in step.decoder.layers):
        cache = attention.cache
        if isinstance(cache, StateSpec):
            total += 4 * cache.heads * cache.size
        else:
            tokens = min(context, attention.window or context)
            total += tokens * cache.heads * cache.slot_size * (1 if cache.int8 else item_size)
    return total


def _idle_expert_bytes(step: StepConfig) -> int:
    """That one token does not wake."""
    idle = 0
    for module in Step(step).modules():
        if isinstance(module, Experts):
            own = (x for name, x in module.state_dict().items() if name.startswith("experts_"))
            spec = module.spec
            idle += sum(x.nbytes for x in own) * (spec.count - spec.active) // spec.count
    return idle
