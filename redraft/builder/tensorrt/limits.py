"""Refusing, before anything is traced, a plan with a tensor that is too large for TensorRT.

NVIDIA's operator reference limits TopK (which ArgMax becomes), Scatter and Fill to 2^31 - 1
elements, and Gather counts in 32 bits. The builder does not check: a plan fails when it is run.
"""

from typing import NamedTuple

from redraft.errors import PlanLimitError
from redraft.format.tensors import Signature
from redraft.models.experts import ExpertsSpec
from redraft.plugins.lowering.lower_tensorrt_attention import TILE, query_axes
from redraft.step.config import StepConfig

MOST_ELEMENTS = 2**31 - 1


class Largest(NamedTuple):
    what: str
    elements: int
    flags: tuple[str, ...]  # that it grows with


def largest_tensors(config: StepConfig, signature: Signature) -> list[Largest]:
    """Of each kind of tensor that passes through a limited layer, the largest in any profile."""
    batch, chunk = signature.largest["batch"], signature.profiles["prompt"]["nodes"].max
    nodes, decoder = batch * config.max_nodes, config.decoder
    per_token = max(cache.heads * cache.slot_size for cache in config.token_caches)
    slots = next(int(spec.axes[2]) for spec in signature.inputs if spec.role == "cache")
    context = batch * config.capacity * per_token // 2
    noise = int(signature.tensors["noise"].axes[1]) * batch * decoder.vocab_size
    rows, tree, length = "--max-batch-size", "--max-nodes", "--max-seq-len"
    memory = "--cache-memory"
    trees = (rows, tree) if config.max_nodes > 1 else (rows,)
    found = [
        Largest("the logits", nodes * decoder.vocab_size, trees),
        Largest("the noise", noise, (rows, "--draft-len") if config.draft_len else (rows,)),
        Largest("a decode step's attention mask", nodes * config.capacity, (*trees, length)),
        Largest("a prompt's attention mask", chunk * config.capacity, (length,)),
    ]
    for mlp in {layer.mlp for layer in decoder.layers if isinstance(layer.mlp, ExpertsSpec)}:
        elements = mlp.count * 2 * mlp.size * decoder.hidden_size // decoder.ranks
        found.append(Largest("a layer's experts", elements, ()))
    has_int8 = any(cache.int8 for cache in config.token_caches)  # keys and values in one tensor
    if not config.cache_blocks:
        return [*found, Largest("a layer's cached keys", context, (rows, length))]
    halves = 2 if has_int8 else 1
    pool = Largest("a layer's pool of blocks", halves * slots * per_token // 2, (memory,))
    if config.block_size == TILE and not pool_is_too_large(config, signature):
        mask = Largest("the mask over the pool", _pool_mask(signature), (rows, memory))
        return [*found, pool, mask]
    return [*found, pool, Largest("a layer's gathered keys", halves * context, (rows, length))]


def pool_is_too_large(config: StepConfig, signature: Signature) -> bool:
    """To be read in place, which takes a mask over all of it."""
    return config.block_size == TILE and _pool_mask(signature) > MOST_ELEMENTS


def _pool_mask(signature: Signature) -> int:
    slots = next(int(spec.axes[2]) for spec in signature.inputs if spec.role == "cache")
    return slots * max(query_axes(axes)["packed_nodes"].max for axes in signature.profiles.values())


def check_sizes(config: StepConfig, signature: Signature) -> None:
    what, elements, flags = max(largest_tensors(config, signature), key=lambda t: t.elements)
    if elements > MOST_ELEMENTS:
        raise PlanLimitError(
            f"With these limits {what} would have {elements:,} elements, "
            f"{elements / MOST_ELEMENTS:.3g} times the {MOST_ELEMENTS:,} that TensorRT allows.",
            f"Lower {' or '.join(flags)} by that factor."
            if flags
            else "Raise --tp-size, or use --backend torch.",
        )
