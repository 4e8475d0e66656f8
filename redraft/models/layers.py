"""A layer's attention, with the spec that describes it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from redraft.models.forward_context import ForwardContext
from redraft.models.indexing import over_rows
from redraft.models.norms import NO_NORM, scaled
from redraft.models.spec import CacheSpec, Indivisible, ModuleSpec, Spec, per_rank
from redraft.plugins.ops.attention import cached_attention, shared_attention
from redraft.plugins.ops.collectives import AllReduce
from redraft.plugins.ops.int8_cache import int8_attention, shared_int8_attention
from redraft.plugins.ops.rotary import rotate


class JoinedLinear(nn.Linear):
    """Several of a checkpoint's linear maps fused into one, with their rows laid end to end."""

    def __init__(self, width: int, sizes: list[int], bias: bool) -> None:
        super().__init__(width, sum(sizes), bias)
        self.sizes = sizes  # the rows of each of the checkpoint's maps
        self.segments = sizes  # the runs of rows that are each divided among the ranks


class GateLinear(JoinedLinear):
    """A router's or a gate's matrix, which is small, and too sensitive to be quantized."""


@dataclass(frozen=True)
class AttentionSpec(Spec, kind="attention"):
    """Grouped-query attention."""

    norm: ModuleSpec
    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None  # None sees the whole context
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: ModuleSpec | None = None  # of each head of the queries and the keys
    norms_heads_together: bool = False  # `head_norm` is of all the queries, and of all the keys
    output_norm: ModuleSpec = NO_NORM
    scale: float | None = None  # of the scores. None is 1 / sqrt(head size)
    soft_cap: float | None = None  # a score s becomes cap * tanh(s / cap)
    rotary: bool = True
    # If the model has several rotary tables side by side, the index of the queries' and the keys'.
    rotary_tables: tuple[int, int] | None = None
    sinks: bool = False
    gated: bool = False  # each head's query is followed by a gate on that head's result
    int8_cache: bool = False
    rotary_start: int = 0  # the columns before `rotary_tables`, which are for another head size
    value_norm: ModuleSpec = NO_NORM  # of each head of the values
    values_from_keys: bool = False  # one matrix gives both, before their norms and the rotation
    # The earlier layer whose cache this one reads, if it has no keys and values of its own.
    shares_layer: int | None = None

    @property
    def cache(self) -> CacheSpec:
        """The cache that it reads, which is its own unless it `shares_layer`."""
        return CacheSpec(2 * self.kv_heads, self.head_size, self.int8_cache)

    @property
    def rotary_columns(self) -> tuple[slice, slice] | tuple[None, None]:
        """Of the model's cosines and sines, the queries' columns and the keys'. None is all."""
        if self.rotary_tables is None:
            return None, None
        half = self.head_size // 2
        query_start, key_start = (self.rotary_start + half * table for table in self.rotary_tables)
        return slice(query_start, query_start + half), slice(key_start, key_start + half)

    def build(self, width: int) -> nn.Module:
        return Attention(self, width) if self.shares_layer is None else SharedAttention(self, width)

    def split(self, ranks: int) -> "AttentionSpec":
        """One rank's part. If there are fewer key-value heads than ranks, each is repeated."""
        if self.norms_heads_together:
            raise Indivisible("its norms, which are over all heads at once")
        heads = per_rank(self.heads, ranks, "heads")
        is_repeated = ranks % self.kv_heads == 0
        kv_heads = 1 if is_repeated else per_rank(self.kv_heads, ranks, "key-value heads")
        return replace(self, heads=heads, kv_heads=kv_heads)


class Projections(NamedTuple):
    query: Tensor  # [T, heads, head size]
    keys_values: Tensor  # [T, 2 * key-value heads, head size], the keys first
    gates: Tensor | None  # [T, heads * head size], if the attention is gated


class Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, width: int) -> None:
        super().__init__()
        self.spec = spec
        query_size = spec.heads * spec.head_size
        kv_size = spec.kv_heads * spec.head_size
        query_rows = 2 * query_size if spec.gated else query_size
        kv_rows = [kv_size] if spec.values_from_keys else [kv_size, kv_size]
        head_norm = spec.head_norm or NO_NORM

        self.norm = spec.norm.build(width)
        self.qkv = JoinedLinear(width, [query_rows, *kv_rows], spec.qkv_bias)
        self.sinks = nn.Parameter(torch.empty(spec.heads)) if spec.sinks else None
        self.output = nn.Linear(query_size, width, spec.output_bias)
        if spec.norms_heads_together:
            self.query_norm = head_norm.build(query_size)
            self.key_norm = head_norm.build(kv_size)
        else:
            self.query_norm = head_norm.build(spec.head_size)
            self.key_norm = head_norm.build(spec.head_size)
        self.value_norm = spec.value_norm.build(spec.head_size)
        self.all_reduce = AllReduce()
        self.output_norm = spec.output_norm.build(width)

    def forward(self, x: Tensor, context: ForwardContext, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Return x [T, H] with the attention's output added, and the updated cache."""
        spec = self.spec
        query, keys_values, gates = self.project(x, context)
        attend = int8_attention if spec.int8_cache else cached_attention
        attended, cache = attend(
            query, keys_values, cache, context.attention, spec.soft_cap, self.sinks
        )
        attended = attended.reshape(-1, spec.heads * spec.head_size)
        if gates is not None:
            attended = attended * gates
        return x + over_rows(context.skippable_rows, self._project_output, attended), cache

    def project(self, x: Tensor, context: ForwardContext) -> Projections:
        """All the work before the attention kernel. On a GPU, torch compiles this method."""
        spec = self.spec
        qkv = over_rows(context.skippable_rows, self._project_qkv, x)
        gates = None
        if spec.gated:
            qkv, gates = self._split_off_gates(qkv)
        if spec.norms_heads_together:
            qkv = self._norm_heads_together(qkv)

        query, key, value = self._split_heads(qkv)
        if not spec.norms_heads_together:
            query = self.query_norm(query)
            key = self.key_norm(key)
        if spec.rotary and context.cos is not None and context.sin is not None:
            query_columns, key_columns = spec.rotary_columns
            query = _rotate(query, context.cos, context.sin, query_columns)
            key = _rotate(key, context.cos, context.sin, key_columns)
        query = _with_scale(query, spec)
        return Projections(query, torch.cat([key, self.value_norm(value)], dim=1), gates)

    def _split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """The queries, the keys and the values, each [T, its heads, head size]."""
        spec = self.spec
        if spec.values_from_keys:
            qk = qkv.view(-1, spec.heads + spec.kv_heads, spec.head_size)
            query, key = qk.split([spec.heads, spec.kv_heads], dim=1)
            return query, key, key
        qkv = qkv.view(-1, spec.heads + 2 * spec.kv_heads, spec.head_size)
        return tuple(qkv.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1))

    def _project_qkv(self, x: Tensor) -> Tensor:
        return self.qkv(self.norm(x))

    def _project_output(self, attended: Tensor) -> Tensor:
        return self.output_norm(self.all_reduce(self.output(attended)))

    def _split_off_gates(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """Return `qkv` without the gate that follows each head's query, and the gates' sigmoids."""
        heads = self.spec.heads
        size = self.spec.head_size
        paired, keys_values = qkv.split([2 * heads * size, 2 * self.spec.kv_heads * size], dim=1)
        query, gates = paired.reshape(-1, heads, 2 * size).split([size, size], dim=2)
        return torch.cat([query.flatten(1), keys_values], dim=1), gates.flatten(1).sigmoid()

    def _norm_heads_together(self, qkv: Tensor) -> Tensor:
        query_size = self.spec.heads * self.spec.head_size
        kv_size = self.spec.kv_heads * self.spec.head_size
        query, key, value = qkv.split([query_size, kv_size, kv_size], dim=1)
        return torch.cat([self.query_norm(query), self.key_norm(key), value], dim=1)


class SharedAttention(nn.Module):
    """Attention that has only queries. It reads a cache that an earlier layer has just updated."""

    def __init__(self, spec: AttentionSpec, width: int) -> None:
        super().__init__()
        assert spec.rotary and not (spec.gated or spec.sinks or spec.norms_heads_together)
        self.spec = spec
        query_size = spec.heads * spec.head_size
        self.norm = spec.norm.build(width)
        self.qkv = JoinedLinear(width, [query_size], spec.qkv_bias)  # named as in other layers
        self.output = nn.Linear(query_size, width, spec.output_bias)
        self.query_norm = (spec.head_norm or NO_NORM).build(spec.head_size)
        self.all_reduce = AllReduce()
        self.output_norm = spec.output_norm.build(width)

    def forward(self, x: Tensor, context: ForwardContext, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Return x [T, H] with the attention's output added, and the cache as it was."""
        spec = self.spec
        query = self.project(x, context)
        if context.shared_codes is None:
            attended = shared_attention(query, cache, context.attention, spec.soft_cap)
        else:
            attended = shared_int8_attention(
                query, context.shared_codes, cache, context.attention, spec.soft_cap
            )
        attended = attended.reshape(-1, spec.heads * spec.head_size)
        return x + over_rows(context.skippable_rows, self.project_output, attended), cache

    def project(self, x: Tensor, context: ForwardContext) -> Tensor:
        """The queries, [T, heads, head size]. On a GPU, torch compiles this method."""
        spec = self.spec
        assert context.cos is not None and context.sin is not None
        query = over_rows(context.skippable_rows, self.project_query, x)
        query = self.query_norm(query.view(-1, spec.heads, spec.head_size))
        query_columns, _ = spec.rotary_columns
        return _with_scale(_rotate(query, context.cos, context.sin, query_columns), spec)

    def project_query(self, x: Tensor) -> Tensor:
        return self.qkv(self.norm(x))

    def project_output(self, attended: Tensor) -> Tensor:
        return self.output_norm(self.all_reduce(self.output(attended)))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, columns: slice | None) -> Tensor:
    """Apply rotary positions. `columns` picks one of several tables that lie side by side."""
    if columns is None:
        return rotate(x, cos, sin)
    return rotate(x, cos[..., columns], sin[..., columns])


def _with_scale(query: Tensor, spec: AttentionSpec) -> Tensor:
    """Every kernel divides the scores by sqrt(head size), so undo that if the scale is another."""
    if spec.scale is None:
        return query
    return scaled(query, round(spec.scale * spec.head_size**0.5, 12))
