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

_BATCH_FLAG = "--max-batch-size"
_NODES_FLAG = "--max-nodes"
_DEPTH_FLAG = "--draft-len"
_LENGTH_FLAG = "--max-seq-len"
_MEMORY_FLAG = "--cache-memory"


class LargeTensor(NamedTuple):
    description: str
    elements: int
    flags: tuple[str, ...]  # the options that it grows with


def check_sizes(config: StepConfig, signature: Signature) -> None:
    """Refuse the plan if its largest tensor is over the limit, and name the options to lower."""
    largest = max(largest_tensors(config, signature), key=lambda tensor: tensor.elements)
    if largest.elements <= MOST_ELEMENTS:
        return
    if largest.flags:
        remedy = f"Lower {' or '.join(largest.flags)} by that factor."
    else:
        remedy = "Raise --tp-size, or use --backend torch."
    raise PlanLimitError(
        f"With these limits {largest.description} would have {largest.elements:,} elements, "
        f"{largest.elements / MOST_ELEMENTS:.3g} times the {MOST_ELEMENTS:,} that TensorRT allows.",
        remedy,
    )


def largest_tensors(config: StepConfig, signature: Signature) -> list[LargeTensor]:
    """Of each kind of tensor that passes through a limited layer, the largest in any profile."""
    decoder = config.decoder
    batch = signature.largest["batch"]
    batch_nodes = batch * config.max_nodes
    prompt_chunk = signature.profiles["prompt"]["width"].max
    most_queries = _most_queries(config, signature)
    noise_positions = int(signature.tensors["noise"].axes[1])
    node_flags = (_BATCH_FLAG, _NODES_FLAG) if config.max_nodes > 1 else (_BATCH_FLAG,)
    noise_flags = (_BATCH_FLAG, _DEPTH_FLAG) if config.draft_len else (_BATCH_FLAG,)
    tensors = [
        LargeTensor("the logits", batch_nodes * decoder.vocab_size, node_flags),
        LargeTensor("the noise", noise_positions * batch * decoder.vocab_size, noise_flags),
        LargeTensor(
            "a batch's attention mask", most_queries * config.capacity, (*node_flags, _LENGTH_FLAG)
        ),
        LargeTensor("a prompt's attention mask", prompt_chunk * config.capacity, (_LENGTH_FLAG,)),
    ]
    for mlp in {layer.mlp for layer in decoder.layers if isinstance(layer.mlp, ExpertsSpec)}:
        gate_and_up = mlp.count * 2 * mlp.size * decoder.hidden_size // decoder.ranks
        tensors.append(LargeTensor("a layer's experts", gate_and_up, flags=()))
    return tensors + _cache_tensors(config, signature)


def _most_queries(config: StepConfig, signature: Signature) -> int:
    """The rows of attention's mask: one for each token, or for each cell of the padded grid."""
    tokens = signature.largest["tokens"]
    has_tiled_pool = config.cache_blocks > 0 and config.block_size == TILE
    if has_tiled_pool and not pool_is_too_large(config, signature):
        return tokens
    cells = [axes["batch"].max * axes["width"].max for axes in signature.profiles.values()]
    return max(tokens, *cells)


def _cache_tensors(config: StepConfig, signature: Signature) -> list[LargeTensor]:
    """A layer's cache, and what attention makes in order to read a paged one."""
    slot_elements = max(cache.heads * cache.slot_size for cache in config.token_caches)
    # Keys and values are two tensors in a plan, except in an int8 cache.
    if not any(cache.int8 for cache in config.token_caches):
        slot_elements //= 2
    batch_context = signature.largest["batch"] * config.capacity * slot_elements
    context_flags = (_BATCH_FLAG, _LENGTH_FLAG)
    if not config.cache_blocks:
        return [LargeTensor("a layer's cached keys", batch_context, context_flags)]

    pool_elements = _pool_slots(signature) * slot_elements
    pool = LargeTensor("a layer's pool of blocks", pool_elements, (_MEMORY_FLAG,))
    if config.block_size == TILE and not pool_is_too_large(config, signature):  # read in place
        mask_elements = _pool_mask_elements(signature)
        mask = LargeTensor("the mask over the pool", mask_elements, (_BATCH_FLAG, _MEMORY_FLAG))
        return [pool, mask]
    return [pool, LargeTensor("a layer's gathered keys", batch_context, context_flags)]


def pool_is_too_large(config: StepConfig, signature: Signature) -> bool:
    """Whether the mask over the whole pool, which reading it in place needs, is over the limit."""
    return config.block_size == TILE and _pool_mask_elements(signature) > MOST_ELEMENTS


def _pool_mask_elements(signature: Signature) -> int:
    queries = max(query_axes(axes)["spread_tokens"].max for axes in signature.profiles.values())
    return queries * _pool_slots(signature)


def _pool_slots(signature: Signature) -> int:
    pool = next(spec for spec in signature.inputs if spec.role == "cache")
    return int(pool.axes[2])  # of [1, heads, slots, head size]
