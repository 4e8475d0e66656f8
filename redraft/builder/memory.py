"""The memory that a build may plan for, and an estimate of what an engine takes of it.

Every figure is for one rank. Totals are used, and not what is free, so that a machine always gets
the same engine.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from redraft import backends
from redraft.backends import BackendChoice
from redraft.builder.tensorrt.limits import MOST_ELEMENTS, largest_tensors, pool_is_too_large
from redraft.builder.tensorrt.targets import choose_targets, copying_targets
from redraft.format.recipe import Recipe
from redraft.format.sizes import largest_bytes
from redraft.format.tensors import Signature
from redraft.plugins.lowering.lower_tensorrt_attention import attention_fuses, query_axes
from redraft.progress import human_size
from redraft.step.config import StepConfig

_ASSUMED_GPU_BYTES = 24 * 10**9
# For the CUDA context and graphs, and the layers' activations. vLLM leaves the same share.
_GPU_SPARE_SHARE = 0.1
_LEAST_GPU_SPARE_BYTES = 10**9
_HOST_SHARE = 0.5  # of what the weights leave. The rest is for the machine's other work
# These two follow the scratch memory that TensorRT-RTX 1.7 reports for plans of 32,768 tokens.
_MASK_ELEMENT_BYTES = 4
_SCORE_BYTES = 8  # in fp32, before the softmax and after it


class MemoryBudget(NamedTuple):
    room: float  # the bytes beside the weights, for caches, buffers and scratch memory
    origin: str  # completes "fits in ..."


class Graph(NamedTuple):
    """The model's step or a draft model's, at the sizes that are being tried."""

    step: StepConfig
    signature: Signature


def memory_budget(recipe: Recipe, choice: BackendChoice, weight_bytes: int) -> MemoryBudget:
    if not choice.for_gpu:
        host_bytes = backends.host_memory()
        processes = recipe.ranks * choice.replicas
        room = _HOST_SHARE * (host_bytes / processes - weight_bytes)
        origin = f"half of what the weights leave of this machine's {human_size(host_bytes)}"
        return MemoryBudget(room, origin)

    targets = choose_targets(recipe, choice)
    is_for_this_gpu = not targets or backends.gpu_target() in targets
    gpu_bytes = backends.gpu_memory(recipe.ranks) if is_for_this_gpu else None
    if gpu_bytes is None:
        gpu_bytes = _ASSUMED_GPU_BYTES
        origin = f"an assumed GPU of {gpu_bytes / 1e9:.0f} GB"
    else:
        origin = f"this GPU's {human_size(gpu_bytes)}"
    spare_bytes = max(_GPU_SPARE_SHARE * gpu_bytes, _LEAST_GPU_SPARE_BYTES)
    return MemoryBudget(gpu_bytes - spare_bytes - weight_bytes, origin)


def working_bytes(graphs: Sequence[Graph], recipe: Recipe, choice: BackendChoice) -> int:
    """The most that these graphs take beside their weights."""
    return sum(_buffer_bytes(graph) + _scratch_bytes(graph, recipe, choice) for graph in graphs)


def kv_cache_bytes(graph: Graph) -> int:
    caches = [spec for spec in graph.signature.inputs if spec.role == "cache"]
    return sum(largest_bytes(spec, graph.signature) for spec in caches)


def is_within_plan_limits(graph: Graph, choice: BackendChoice) -> bool:
    """Whether TensorRT can index every tensor. Other back ends have no such limit."""
    if not choice.traits.compiles_plan:
        return True
    elements = [tensor.elements for tensor in largest_tensors(graph.step, graph.signature)]
    return max(*elements, _score_elements(graph, choice)) <= MOST_ELEMENTS


def _buffer_bytes(graph: Graph) -> int:
    """The inputs and outputs, the caches among them, and a hybrid's snapshots."""
    signature = graph.signature
    batch = signature.largest["batch"]
    total = 0
    for spec in signature.tensors.values():
        if spec.feeds and spec.role != "fresh":  # it shares the buffer of the input that it feeds
            continue
        size = largest_bytes(spec, signature)
        total += size
        if spec.role == "state":
            total += graph.step.snapshots * size // batch
    return total


def _scratch_bytes(graph: Graph, recipe: Recipe, choice: BackendChoice) -> int:
    """What one layer's attention needs. Other activations do not grow with the context."""
    step = graph.step
    score_elements = _score_elements(graph, choice)
    if score_elements:
        copy_bytes = _context_elements(graph, recipe) * torch.float32.itemsize
    elif _copies_context(graph, recipe, choice):
        copy_bytes = _context_elements(graph, recipe) * getattr(torch, step.dtype).itemsize
    else:
        copy_bytes = 0

    if step.cache_blocks and choice.traits.compiles_plan and not copy_bytes:
        # The pool is read in place, under a mask over all its slots.
        mask_elements = _most_pool_queries(graph) * step.cache_blocks * step.block_size
    else:
        mask_elements = _most_queries(graph) * step.capacity
    return mask_elements * _MASK_ELEMENT_BYTES + score_elements * _SCORE_BYTES + copy_bytes


def _most_queries(graph: Graph) -> int:
    """The tokens in the largest call, or the cells of its grid of padded rows."""
    profiles = graph.signature.profiles.values()
    return max(max(axes["tokens"].max, axes["batch"].max * axes["width"].max) for axes in profiles)


def _most_pool_queries(graph: Graph) -> int:
    """To read a pool in place, a plan leaves a gap after each request's queries."""
    return max(query_axes(axes)["spread_tokens"].max for axes in graph.signature.profiles.values())


def _score_elements(graph: Graph, choice: BackendChoice) -> int:
    """The size of a layer's attention scores, or 0 if a fused kernel never stores them."""
    decoder = graph.step.decoder
    attentions = decoder.attentions
    has_cap_or_sinks = any(attention.soft_cap or attention.sinks for attention in attentions)
    if choice.traits.compiles_plan:
        head_sizes = {attention.head_size for attention in attentions}
        fuses = all(attention_fuses(graph.step.dtype, size) for size in head_sizes)
        is_decomposed = has_cap_or_sinks or not fuses
    else:
        is_decomposed = has_cap_or_sinks and not choice.for_gpu  # the Triton kernel has both
    if not is_decomposed and not decoder.alibi:  # ALiBi's bias is as large as the scores
        return 0
    heads = max(attention.heads for attention in attentions) // decoder.ranks
    return _most_queries(graph) * heads * graph.step.capacity


def _copies_context(graph: Graph, recipe: Recipe, choice: BackendChoice) -> bool:
    """Whether fused attention reads a copy of the live context, and not the cache itself."""
    if not choice.traits.compiles_plan:
        return not choice.for_gpu and graph.step.cache_blocks > 0
    if recipe.kv_dtype or copying_targets(choose_targets(recipe, choice)):
        return True
    return graph.step.cache_blocks > 0 and pool_is_too_large(graph.step, graph.signature)


def _context_elements(graph: Graph, recipe: Recipe) -> int:
    """One layer's keys and values, for a full batch at full length."""
    assert recipe.max_batch_size is not None
    token_elements = max(cache.heads * cache.head_size for cache in graph.step.token_caches)
    return recipe.max_batch_size * graph.step.capacity * token_elements
