"""How fast the memory can be read, and how much of it a step must read."""

import time

import torch
from torch import nn

from redraft.format.manifest import Manifest
from redraft.models.experts import Experts
from redraft.models.spec import from_json
from redraft.models.states import StateSpec
from redraft.step.config import StepConfig
from redraft.step.step import Step

_PROBE_BYTES = {"cpu": 1 << 29, "cuda": 1 << 30}  # These far exceed any last-level cache.
_TRIALS = 12


def measure_bandwidth(device: torch.device) -> float:
    """The bytes a second that the device reads, in the best of several sums over a large buffer."""
    elements = _PROBE_BYTES[device.type] // torch.float32.itemsize
    probe = torch.ones(elements, device=device)
    best_seconds = float("inf")
    for _ in range(_TRIALS):
        started = time.perf_counter()
        float(probe.sum())
        best_seconds = min(best_seconds, time.perf_counter() - started)
    return probe.nbytes / best_seconds


def step_bytes(manifest: Manifest, context: int) -> int:
    """The bytes of weights and KV cache that decoding one token of one request must read."""
    step: StepConfig = from_json(manifest.step)
    weights = manifest.weight_bytes - manifest.narrowed_bytes
    idle_experts = sum(idle_expert_bytes(module, tokens=1) for module in Step(step).modules())
    return weights - _lookup_table_bytes(step) - idle_experts + live_cache_bytes(step, context)


def live_cache_bytes(step: StepConfig, context: int) -> int:
    """The bytes of cache that the layers read for one request of `context` tokens."""
    item_size = getattr(torch, step.dtype).itemsize
    total = 0
    for layer in step.decoder.layers:
        cache = layer.attention.cache
        if isinstance(cache, StateSpec):  # A recurrent state has a fixed size, and is in fp32.
            total += cache.heads * cache.size * torch.float32.itemsize
        else:
            tokens = min(context, layer.attention.window or context)
            value_size = 1 if cache.int8 else item_size
            total += tokens * cache.heads * cache.slot_size * value_size
    return total


def idle_expert_bytes(module: nn.Module, tokens: int) -> int:
    """The expected bytes of the experts that none of `tokens` tokens is routed to.

    The tokens are taken to choose independently. It is 0 for any module but a mixture of experts.
    """
    if not isinstance(module, Experts):
        return 0
    all_experts = weight_bytes(module.experts_in) + weight_bytes(module.experts_out)
    unchosen = module.spec.count - module.spec.active
    return all_experts * unchosen**tokens // module.spec.count**tokens


def weight_bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.state_dict().values())


def _lookup_table_bytes(step: StepConfig) -> int:
    """The bytes of the position and embedding tables, of which a step reads only a few rows."""
    decoder = step.decoder
    values = step.capacity * decoder.rotary_size + decoder.learned_positions * decoder.hidden_size
    if tables := decoder.layer_embeddings:
        values += len(decoder.layers) * tables.rows * tables.size
    # A tied LM head reads the whole embedding table, unless it has a quantized copy.
    has_separate_lm_head = not decoder.tied_head or (step.quantize and step.quantize_head)
    if has_separate_lm_head:
        values += decoder.vocab_size * decoder.hidden_size
    return values * getattr(torch, step.dtype).itemsize
