"""Which setting to lower, and how far, when an engine does not fit in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from redraft.errors import EngineError
from redraft.format.manifest import Manifest
from redraft.format.sizes import cache_bytes, memory_needed
from redraft.progress import human_size
from redraft.runtime.worker.device import Device

_SPARE_SHARE = 0.1  # of the free memory, left for the libraries and the CUDA graphs


@contextmanager
def memory_advice(manifest: Manifest, folder: Path, device: Device, free: int) -> Iterator[None]:
    """Turn a lack of memory within the block into an error that says what to change."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as cause:
        raise out_of_memory(manifest, folder, free, device.scratch_bytes) from cause


def out_of_memory(manifest: Manifest, folder: Path, free: int, scratch: int = 0) -> EngineError:
    """Return the error for an engine that does not fit.

    `free` is the bytes that were free before it was loaded, and `scratch` what its plans ask for.
    """
    needed = memory_needed(manifest)
    weights = needed["weights"]
    cache = needed["cache"]
    working = scratch + needed["buffers"]
    room = free * (1 - _SPARE_SHARE) - weights
    if room <= 0:
        remedy = _remedy_for_weights(manifest)
    else:
        remedy = _remedy_for_cache(manifest, room, cache, working)
    return EngineError(
        f"{folder} does not fit in memory: its weights take {human_size(weights)}, its cache "
        f"{human_size(cache)} and its scratch memory and buffers {human_size(working)}, and "
        f"{human_size(free)} was free. Rebuild it, and {remedy}."
    )


def _remedy_for_weights(manifest: Manifest) -> str:
    if manifest.recipe.quantize == "int4":
        return "take a smaller model"
    return "use --quantize int4" if manifest.recipe.quantize else "use --quantize"


def _remedy_for_cache(manifest: Manifest, room: float, cache: int, working: int) -> str:
    """Say how to fit the cache and the working memory in the `room` that the weights leave."""
    is_paged = manifest.cache_blocks > 0
    # Each share is the factor by which that setting alone would have to shrink.
    if cache + working < room:
        # It should have fitted, so something else took the room. Half is then a fair step.
        cache_share = 0.5
        batch_share = 0.5
    else:
        cache_share = (room - working) / cache
        # The working memory grows with the batch. So does a linear cache, but not a paged one.
        batch_share = (room - cache) / working if is_paged else room / (cache + working)

    if is_paged and cache_share > 0:
        return f"lower --cache-memory to {cache_bytes(manifest) * cache_share / 1e9:.2g}"
    remedies = []
    batch = int(manifest.max_batch_size * batch_share)
    if batch > 0:
        remedies.append(f"lower --max-batch-size from {manifest.max_batch_size} to {batch}")
    length = int(manifest.max_seq_len * cache_share)
    if length > 0:
        remedies.append(f"lower --max-seq-len from {manifest.max_seq_len} to {length}")
    return " or ".join(remedies) or "lower both --max-batch-size and --max-seq-len"
