"""Choosing the length of the context, the kind of cache and its size, where the user has not."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from redraft.backends import BackendChoice
from redraft.builder import memory
from redraft.builder.memory import Graph, MemoryBudget
from redraft.builder.tensorrt.limits import pool_is_too_large
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.errors import OptionError
from redraft.format.recipe import MAX_GIGABYTES, Recipe
from redraft.format.tensors import lookahead
from redraft.progress import human_size
from redraft.step.config import StepConfig

_LONGEST_DEFAULT = 32_768
_LENGTH_MULTIPLE = 256  # of a context that memory has cut short
# A CPU's cache takes memory only as it fills, so there it is safe to promise more than fits.
_SHORTEST_ON_CPU = 2048
_SHORTEST_ON_GPU = 512
# If not even the shortest context fits, the engine is presumably for a larger machine.
_FALLBACK_ON_CPU = 2048
_FALLBACK_ON_GPU = 4096
_RESERVED_BLOCKS = 1  # block 0 pads the block tables, so no request is given it


class Length(NamedTuple):
    tokens: int
    reason: str  # completes "Context: 4,096 tokens, ..."


class Sizes(NamedTuple):
    recipe: Recipe  # with max_seq_len and kv_cache, and with cache_memory if memory limits the pool
    summary: str  # the choice and its reasons, for the user


def wanted_length(asked: int | None, checkpoint: Checkpoint) -> Length:
    """The context that the engine gets if its drafter and the memory allow it."""
    config = checkpoint.config
    if asked is not None:
        if asked > config.max_positions:
            raise OptionError(
                f"max_seq_len is {asked}, but {checkpoint.source.name} was made for "
                f"{config.max_positions} positions (max_position_embeddings). Lower --max-seq-len."
            )
        return Length(asked, "as asked")
    limits = [
        Length(config.max_positions, "all that the model was made for"),
        Length(_LONGEST_DEFAULT, "the most that is given unless --max-seq-len asks"),
    ]
    if config.rescaled_after is not None:
        reason = "since with more the model's rotary scaling would change short answers"
        limits.append(Length(config.rescaled_after, reason))
    return min(limits, key=lambda limit: limit.tokens)


def cache_blocks(recipe: Recipe, step: StepConfig) -> int:
    """The blocks in a paged cache: what --cache-memory buys, or a full batch at full length."""
    if recipe.kv_cache != "paged":
        return 0
    assert recipe.max_batch_size is not None
    request_blocks = _request_blocks(recipe, step)
    if recipe.cache_memory is None:
        return _RESERVED_BLOCKS + request_blocks * recipe.max_batch_size
    block_bytes = step.block_size * step.token_bytes
    blocks = int(recipe.cache_memory * 1e9 / block_bytes)
    fewest_blocks = _RESERVED_BLOCKS + request_blocks
    if blocks < fewest_blocks:
        needed = 1.01 * fewest_blocks * block_bytes / 1e9  # so that it is not rounded down
        raise _PoolTooSmall(
            f"--cache-memory is {recipe.cache_memory:g} GB, but a request of {recipe.max_seq_len} "
            f"tokens needs {needed:.3g}. Raise it, or lower --max-seq-len."
        )
    return blocks


class _PoolTooSmall(OptionError):
    """A paged cache cannot hold one request of the full length."""


def _request_blocks(recipe: Recipe, step: StepConfig) -> int:
    assert recipe.max_seq_len is not None
    tokens = recipe.max_seq_len + lookahead(step.max_nodes, step.draft_len)
    return math.ceil(tokens / step.block_size)


@dataclass(frozen=True)
class Sizer:
    """Tries recipes against the memory and TensorRT's limits. It changes no size that was given."""

    asked: Recipe
    graphs_of: Callable[[Recipe], list[Graph]]  # the model's, and then any draft model's
    budget: MemoryBudget
    choice: BackendChoice

    def choose(self, wanted: Length) -> Sizes:
        """A linear cache if a full batch fits. Otherwise a paged one, or a shorter context."""
        asked = self.asked
        needs_paged = asked.cache_memory is not None or asked.kv_dtype is not None
        kv_cache = asked.kv_cache or ("paged" if needs_paged else "linear")
        recipe = replace(asked, max_seq_len=wanted.tokens, kv_cache=kv_cache)
        if self._fits(recipe):
            return self._described(recipe, wanted.reason, f"which fits in {self.budget.origin}")

        if asked.max_seq_len is not None:
            fitted = self._longest_that_fits(recipe, [asked.max_seq_len])
        else:
            candidate = replace(recipe, kv_cache=asked.kv_cache or "paged")
            fitted = self._longest_that_fits(candidate, self._lengths_up_to(wanted.tokens))
        if fitted is None:
            return self._oversized(recipe, wanted)

        length_reason = wanted.reason
        if fitted.max_seq_len != wanted.tokens:
            length_reason = "the most that there is room for"
        if fitted.cache_memory == asked.cache_memory:
            cache_reason = f"which fits in {self.budget.origin}"
        else:
            cache_reason = f"since that is all that fits in {self.budget.origin}"
        return self._described(fitted, length_reason, cache_reason)

    def _lengths_up_to(self, longest: int) -> list[int]:
        shortest = _SHORTEST_ON_GPU if self.choice.for_gpu else _SHORTEST_ON_CPU
        return [*range(shortest, longest, _LENGTH_MULTIPLE), longest]

    def _longest_that_fits(self, recipe: Recipe, lengths: list[int]) -> Recipe | None:
        """The recipe at the longest of `lengths` that fits, and then with the largest pool."""
        chooses_pool = recipe.kv_cache == "paged" and recipe.cache_memory is None

        def fits_at(length: int) -> bool:
            candidate = replace(recipe, max_seq_len=length)
            if chooses_pool:
                return self._fits(_with_pool(candidate, self._pool_sizes(candidate)[0]))
            return self._fits(candidate)

        length = _last_where(fits_at, lengths)
        if length is None:
            return None
        fitted = replace(recipe, max_seq_len=length)
        if not chooses_pool or self._fits(fitted):
            return fitted
        pool_sizes = self._pool_sizes(fitted)
        megabytes = _last_where(lambda size: self._fits(_with_pool(fitted, size)), pool_sizes)
        assert megabytes is not None
        return _with_pool(fitted, megabytes)

    def _pool_sizes(self, recipe: Recipe) -> range:
        """In MB, from room for one request at full length to room for a full batch."""
        step = self.graphs_of(recipe)[0].step
        block_bytes = step.block_size * step.token_bytes
        fewest_blocks = _RESERVED_BLOCKS + _request_blocks(recipe, step)
        smallest = fewest_blocks * block_bytes // 10**6 + 1
        largest = min(step.cache_blocks * block_bytes // 10**6, MAX_GIGABYTES * 1000)
        return range(smallest, max(smallest, largest) + 1)

    def _fits(self, recipe: Recipe) -> bool:
        try:
            graphs = self.graphs_of(recipe)
        except _PoolTooSmall:
            return False
        if not all(memory.is_within_plan_limits(graph, self.choice) for graph in graphs):
            return False
        step, signature = graphs[0]
        chooses_pool = step.cache_blocks > 0 and self.asked.cache_memory is None
        if chooses_pool and pool_is_too_large(step, signature):
            return False
        return memory.working_bytes(graphs, recipe, self.choice) <= self.budget.room

    def _oversized(self, recipe: Recipe, wanted: Length) -> Sizes:
        """Sizes for an engine that this machine could not hold, whatever was chosen."""
        length = wanted
        fallback = _FALLBACK_ON_GPU if self.choice.for_gpu else _FALLBACK_ON_CPU
        if self.asked.max_seq_len is None and fallback < wanted.tokens:
            length = Length(fallback, "for lack of memory")
        recipe = replace(recipe, max_seq_len=length.tokens)
        working_bytes = memory.working_bytes(self.graphs_of(recipe), recipe, self.choice)
        excess = working_bytes - self.budget.room
        if excess <= 0:  # it is TensorRT's limits that are passed, and their checks will say so
            return self._described(recipe, length.reason, "as asked")
        cache_reason = f"with which the engine may need {human_size(excess)} more than there is in"
        return self._described(recipe, length.reason, f"{cache_reason} {self.budget.origin}")

    def _described(self, recipe: Recipe, length_reason: str, cache_reason: str) -> Sizes:
        cache_size = human_size(memory.kv_cache_bytes(self.graphs_of(recipe)[0]))
        summary = (
            f"Context: {recipe.max_seq_len:,} tokens, {length_reason}. "
            f"Cache: {recipe.kv_cache}, of {cache_size}, {cache_reason}."
        )
        return Sizes(recipe, summary)


def _with_pool(recipe: Recipe, megabytes: int) -> Recipe:
    """The size goes in as --cache-memory, so that the stored recipe builds the same pool again."""
    return replace(recipe, cache_memory=megabytes / 1000)


def _last_where(holds: Callable[[int], bool], values: list[int] | range) -> int | None:
    """The last of `values` for which it `holds`, given that it holds for all before that one."""
    count = bisect_left(values, True, key=lambda value: not holds(value))
    return values[count - 1] if count else None
